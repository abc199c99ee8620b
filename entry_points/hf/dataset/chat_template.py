"""A model's chat template, on every release of Transformers, and the plain one for a model that has none."""

from __future__ import annotations

import datetime
import functools
import json
from typing import Any, Callable, Mapping, NamedTuple, Sequence

from transformers import PreTrainedTokenizerBase

from sm_launch.entry_points.data.conversations import Tool
from sm_launch.entry_points.default_handlers.chat_prompt import Message
from sm_launch.entry_points.hf.usage_error import UsageError

# For a base model, which has no template. It is saved with the model, so an endpoint writes prompts the same way.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% if tools %}Tools: {{ tools | tojson }}{{ '\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ ('' if loop.first else '\\n') + message['role'] | capitalize + ': ' }}"
    "{% if message['reasoning_content'] %}<think>{{ message['reasoning_content'] }}</think>{% endif %}"
    "{{ message['content'] or '' }}"
    "{% for call in message['tool_calls'] or [] %}"
    "<tool_call>{{ (call['function'] or call) | tojson }}</tool_call>"
    "{% endfor %}"
    "{{ (eos_token or '') if message['role'] == 'assistant' else '' }}"
    "{% endfor %}"
    "{{ '\\nAssistant:' if add_generation_prompt else '' }}"
)


class Inexpressible(Exception):
    """The template cannot write a conversation. `cause` follows the words "the model's chat template"."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.cause, self.fix = cause, fix


class Template(NamedTuple):
    """A tokenizer's template, with what one conversation gives it beside its messages."""

    tokenizer: PreTrainedTokenizerBase
    tools: Sequence[Tool] = ()
    options: Mapping[str, object] = {}

    def prompt(self, messages: Sequence[Message]) -> str:
        """What an endpoint gives the model for these messages."""
        return self._write(messages, add_generation_prompt=True)

    def transcript(self, messages: Sequence[Message]) -> str:
        return self._write(messages, add_generation_prompt=False)

    def _write(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        own = own_template(self.tokenizer)
        given = {"tools": list(self.tools) or None, "add_generation_prompt": add_generation_prompt}
        try:
            if hasattr(self.tokenizer, "apply_chat_template"):
                fallback = None if own else PLAIN_TEMPLATE
                return self.tokenizer.apply_chat_template(
                    list(messages), chat_template=fallback, tokenize=False, **given, **self.options
                )
            variables = {**self.tokenizer.special_tokens_map, **self.options}
            return _renderer(own or PLAIN_TEMPLATE)(messages=list(messages), **given, **variables)
        except ImportError as error:
            raise UsageError(f"chats cannot be written: {error}. Add jinja2 to the image.") from error
        except Exception as error:  # A template is a program, and may raise anything.
            cause = " ".join(str(error).split()).rstrip(".")
            fix = "Give it the roles and the order that the template expects, or choose another --model."
            raise Inexpressible(f"cannot write this conversation ({cause})", fix) from error


def own_template(tokenizer: PreTrainedTokenizerBase) -> Any:
    """Its text, or a mapping of named templates, or None."""
    return getattr(tokenizer, "chat_template", None) or tokenizer.init_kwargs.get("chat_template")


def adopt_template(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Make the tokenizer that will be saved write chats as they are trained. Returns lines to say."""
    if own_template(tokenizer):
        return []
    tokenizer.chat_template = tokenizer.init_kwargs["chat_template"] = PLAIN_TEMPLATE
    return ["The model has no chat template, so it gets a plain one: 'User: ...' and 'Assistant: ...'."]


@functools.lru_cache(maxsize=None)
def _renderer(template: str) -> Callable[..., str]:
    """The Training Compiler's Transformers is older than chat templates, so this gives them what newer releases do."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> None:
        raise ValueError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    functions = {"raise_exception": refuse, "strftime_now": datetime.datetime.now().strftime}
    return environment.from_string(template, globals=functions).render
