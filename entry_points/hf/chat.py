"""A conversation as the model's template writes it, and where in that text the answers lie."""

from __future__ import annotations

import functools
from typing import Any, Sequence

from sm_launch.entry_points.data import DataError
from sm_launch.entry_points.data.examples import Example
from sm_launch.entry_points.hf.errors import UsageError

# For a base model, which has no template. It is saved with the model, so an endpoint writes prompts the same way.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% for message in messages %}"
    "{{ ('' if loop.first else '\\n') + message['role'] | capitalize + ': ' + (message['content'] or '') }}"
    "{{ (eos_token or '') if message['role'] == 'assistant' else '' }}"
    "{% endfor %}"
    "{{ '\\nAssistant:' if add_generation_prompt else '' }}"
)


def own_template(tokenizer: Any) -> Any:
    return getattr(tokenizer, "chat_template", None) or tokenizer.init_kwargs.get("chat_template")


def adopt_template(tokenizer: Any) -> list[str]:
    """Make the tokenizer that will be saved write chats as they are trained. Returns lines to say."""
    if own_template(tokenizer):
        return []
    tokenizer.chat_template = tokenizer.init_kwargs["chat_template"] = PLAIN_TEMPLATE
    return ["The model has no chat template, so it gets a plain one: 'User: ...' and 'Assistant: ...'."]


def render(tokenizer: Any, example: Example) -> tuple[str, list[tuple[int, int]]]:
    """The text, and the start and end of each assistant's turn in it, with the token that ends the turn."""
    messages = list(example.messages)
    try:
        text = _write(tokenizer, messages, False)
        spans = _by_prefixes(tokenizer, messages, text) or _by_search(tokenizer, messages, text)
    except ImportError as error:
        raise UsageError(f"chats cannot be written: {error}. Add jinja2 to the image.") from error
    except Exception as error:  # a template is a program, and may raise anything
        cause = " ".join(str(error).split()).rstrip(".")
        raise DataError(
            f"{example.where}: the model's chat template cannot write this conversation ({cause}). "
            "Give it the roles and the order that the template expects."
        ) from error
    return text, spans


def _by_prefixes(tokenizer: Any, messages: Sequence[dict], text: str) -> list[tuple[int, int]] | None:
    """An answer is what its turn adds to the prompt for it, if the template leaves earlier turns as they were."""
    spans = []
    for turn, message in enumerate(messages):
        if message["role"] == "assistant":
            if turn == 0:
                return None
            prompt, answered = _write(tokenizer, messages[:turn], True), _write(tokenizer, messages[: turn + 1], False)
            if not (answered.startswith(prompt) and text.startswith(answered)):
                return None
            spans.append((len(prompt), len(answered.rstrip())))
    return spans


def _by_search(tokenizer: Any, messages: Sequence[dict], text: str) -> list[tuple[int, int]]:
    """Find each answer by writing the conversation with that answer replaced, and seeing what differs."""
    endings = sorted({*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()}, key=len, reverse=True)
    spans = []
    for turn, message in enumerate(messages):
        if message["role"] == "assistant":
            marked = [*messages[:turn], {**message, "content": "\0"}, *messages[turn + 1 :]]
            before, mark, after = _write(tokenizer, marked, False).partition("\0")
            if not (mark and text.endswith(after)):
                raise ValueError(f"message {turn + 1} cannot be found in its text")
            start = next((at for at, pair in enumerate(zip(before, text)) if pair[0] != pair[1]), len(before))
            closing = next((token for token in endings if after.lstrip().startswith(token)), None)
            spans.append((start, len(text) - len(after) + (after.index(closing) + len(closing) if closing else 0)))
    return spans


def _write(tokenizer: Any, messages: Sequence[dict], prompts: bool) -> str:
    template = own_template(tokenizer)
    if hasattr(tokenizer, "apply_chat_template"):
        fallback = None if template else PLAIN_TEMPLATE
        return tokenizer.apply_chat_template(
            messages, chat_template=fallback, tokenize=False, add_generation_prompt=prompts
        )
    return _compiled(template or PLAIN_TEMPLATE).render(
        messages=messages, add_generation_prompt=prompts, **tokenizer.special_tokens_map
    )


@functools.lru_cache(maxsize=None)
def _compiled(template: str) -> Any:
    """The Training Compiler's Transformers is older than chat templates."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> None:
        raise ValueError(message)

    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(template, globals={"raise_exception": refuse})
