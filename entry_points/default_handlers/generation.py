"""Answers with generated text."""

from __future__ import annotations

import collections
from typing import TYPE_CHECKING, Any, Collection, NamedTuple

from .chat_prompt import CHAT_PARAMETERS, Message, as_message, chat_text, continues
from .payloads import BadRequest, texts_of, whole_number
from .tokens import QUIET, ending_of, padded, special_tokens
from .trained_settings import training_of

if TYPE_CHECKING:
    from transformers import Pipeline

_MOST_NEW_TOKENS = 256
TEXT_PARAMETERS = (
    *("return_full_text", "return_text", "return_tensors", "skip_special_tokens", "clean_up_tokenization_spaces"),
    *("prefix", "add_special_tokens", "continue_final_message", "stop_sequence", "batch_size", "num_workers"),
    # Prompts are always padded, and cut where they have to be.
    *("padding", "truncation", "handle_long_generation"),
    *CHAT_PARAMETERS,
)
SAMPLING_PARAMETERS = ("temperature", "top_k", "top_p", "min_p", "typical_p")


class _Prompt(NamedTuple):
    given: str | list[Message]
    ids: list[int]
    new_tokens: int


def generate(pipeline: Pipeline, inputs: Any, parameters: dict[str, object]) -> object:
    """The pipeline's answers. Its releases differ in how they pad, sample, tokenise and decode, so it is not called."""
    is_one = isinstance(inputs, str) or (isinstance(inputs, list) and inputs and isinstance(inputs[0], dict))
    prompts = [_prompt(pipeline, given, parameters) for given in ([inputs] if is_one else texts_of(inputs, list))]
    settings, size = _generation_settings(pipeline, parameters), whole_number(parameters, "batch_size", 1)
    ends = settings["eos_token_id"] if isinstance(settings["eos_token_id"], list) else [settings["eos_token_id"]]
    # Only prompts with the same room for an answer share a batch, so that none depends on its neighbours.
    by_room = collections.defaultdict(list)
    for number, prompt in enumerate(prompts):
        by_room[prompt.new_tokens].append(number)
    answers: list[list[dict[str, object]]] = [[] for _ in prompts]
    for new_tokens, numbers in by_room.items():
        for batch in (numbers[at : at + size] for at in range(0, len(numbers), size)):
            tensors = padded(pipeline, [prompts[number].ids for number in batch], left=True)
            rows = pipeline.model.generate(**tensors, **settings, max_new_tokens=new_tokens)
            for at, row in enumerate(rows[:, tensors["input_ids"].shape[1] :].tolist()):
                number = batch[at * len(batch) // len(rows)]
                length = next((place + 1 for place, token in enumerate(row) if token in ends), len(row))
                answers[number].append(_answer(pipeline, prompts[number], row[:length], ends, parameters))
    return answers[0] if is_one else answers


def _generation_settings(pipeline: Pipeline, parameters: dict[str, object]) -> dict[str, object]:
    """A score counts the likeliest tokens, so those are the answer unless the request asks for sampling."""
    model, tokenizer = pipeline.model, pipeline.tokenizer
    saved = getattr(model, "generation_config", None) or model.config
    # Each prompt has a length of its own.
    ours = (*TEXT_PARAMETERS, "max_length", "max_new_tokens")
    settings = {name: value for name, value in parameters.items() if name not in ours}
    if settings.get("temperature") == 0:
        settings.update(temperature=None, do_sample=False)
    settings.setdefault("do_sample", any(settings.get(name) is not None for name in SAMPLING_PARAMETERS))
    if parameters.get("stop_sequence"):
        settings["stop_strings"] = parameters["stop_sequence"]
    if settings.get("stop_strings"):
        settings["tokenizer"] = tokenizer
    settings.setdefault("eos_token_id", tokenizer.eos_token_id if saved.eos_token_id is None else saved.eos_token_id)
    padding = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    return {"pad_token_id": padding, **settings, "return_dict_in_generate": False}


def _prompt(pipeline: Pipeline, given: str | list[Message], parameters: dict[str, Any]) -> _Prompt:
    tokenizer, trained = pipeline.tokenizer, training_of(pipeline)
    context, opening = min(tokenizer.model_max_length, 1 << 30), []
    if isinstance(given, str):
        if any(parameters.get(name) for name in CHAT_PARAMETERS):
            raise BadRequest(f"Only a chat takes {', '.join(CHAT_PARAMETERS)}. Send the prompt as a list of messages.")
        text = (parameters.get("prefix") or "") + (given.lstrip() if trained.continues_prose else given)
        # Not the end token that some tokenizers add: in training, the answer follows the prompt at once.
        opening = special_tokens(tokenizer)[0] if parameters.get("add_special_tokens", True) else []
    else:
        given = [as_message(message, is_ours=bool(trained.task)) for message in given]
        text = chat_text(tokenizer, given, parameters)
    ids = opening + tokenizer(ending_of(tokenizer, text, context), add_special_tokens=False, **QUIET)["input_ids"]
    if not ids and tokenizer.bos_token_id is None:
        raise BadRequest("The prompt is empty. Send some text.")
    ids = ids or [tokenizer.bos_token_id]

    saved = getattr(getattr(pipeline.model, "generation_config", None), "max_new_tokens", None)
    usual = max(min(saved or _MOST_NEW_TOKENS, context // 4), trained.longest_answer)
    if parameters.get("max_length") is not None and parameters.get("max_new_tokens") is None:
        usual = whole_number(parameters, "max_length", 0, len(ids) + 1) - len(ids)
    wanted = whole_number(parameters, "max_new_tokens", usual)
    # A prompt that training would have kept whole stays so. A longer one gives its beginning for the answer's room.
    kept = context - min(wanted, context // 2)
    if len(ids) > kept and len(ids) >= trained.max_length:
        ids = opening + ids[len(ids) - kept + len(opening) :]
    return _Prompt(given, ids, min(wanted, context - len(ids)))


def _answer(
    pipeline: Pipeline, prompt: _Prompt, new: list[int], ends: Collection[object], parameters: dict[str, object]
) -> dict[str, object]:
    if parameters.get("return_tensors"):
        return {"generated_token_ids": prompt.ids + new}
    tokenizer, skips = pipeline.tokenizer, parameters.get("skip_special_tokens")
    if skips is not False:
        # Other special tokens, such as the one that opens a tool call, are part of the answer.
        named = (getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
        hidden = {*ends, *named}
        new = [token for token in new if token not in hidden]
    cleans = bool(parameters.get("clean_up_tokenization_spaces"))
    # Decoded after the prompt, since a tokenizer may leave out the space before a text's first word.
    before, whole = (
        tokenizer.decode(ids, skip_special_tokens=bool(skips), clean_up_tokenization_spaces=cleans)
        for ids in (prompt.ids, prompt.ids + new)
    )
    text = whole[len(before) :]
    # A template may close an answer with text that is no token to stop at.
    ending = getattr(pipeline.model.config, "answer_ending", "")
    if ending and text.endswith(ending) and not isinstance(prompt.given, str):
        text = text[: -len(ending)]
    is_new_message = not isinstance(prompt.given, str) and not continues(prompt.given, parameters)
    if is_new_message and text.startswith(" ") and not before[-1:].isspace():
        text = text[1:]  # the template's space, as in "Assistant: ..."
    if parameters.get("return_full_text") is False:
        return {"generated_text": text}
    if isinstance(prompt.given, str):
        return {"generated_text": prompt.given + text}
    if is_new_message:
        return {"generated_text": [*prompt.given, {"role": "assistant", "content": text}]}
    *earlier, last = prompt.given
    return {"generated_text": [*earlier, {**last, "content": last["content"] + text}]}
