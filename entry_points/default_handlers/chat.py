"""A request's messages, as the prompt that the model's template writes for them."""

from __future__ import annotations

import contextlib
import copy
import json
from typing import Any, Iterable, Sequence

from .request import BadRequest, keywords_of

OF_CHATS = ("tools", "documents", "chat_template_kwargs")
_ROLES = {"human": "user", "gpt": "assistant"}


def as_message(given: Any) -> dict[str, Any]:
    """In the form that the trainer gives to the template, from OpenAI's or ShareGPT's."""
    pairs: Iterable[tuple[str, Any]] = given.items() if isinstance(given, dict) else ()
    message = {{"from": "role", "value": "content"}.get(key, key): value for key, value in pairs if value is not None}
    if not isinstance(message.get("role"), str) or not message.keys() & {"content", "tool_calls"}:
        raise BadRequest('A message lacks its role or its content. Send each as {"role": ..., "content": ...}.')
    message.update(role=_ROLES.get(message["role"], message["role"]), content=message.get("content", ""))
    try:
        if isinstance(message["content"], list):
            message["content"] = "".join(part["text"] for part in message["content"])
        calls = [_as_function(call) for call in message.pop("tool_calls", ())]
        return _with_arguments({**message, "tool_calls": calls}, as_text=False) if calls else message
    except (AttributeError, LookupError, TypeError, ValueError):
        raise BadRequest("A message has a part that is not text, or a call whose arguments are not JSON.") from None


def _as_function(given: dict[str, Any]) -> dict[str, Any]:
    """A tool or a call, which some give without its wrapping."""
    if "function" in given:
        return {"type": "function", **given}
    around = {key: value for key, value in given.items() if key in ("id", "type")}
    return {"type": "function", **around, "function": {key: given[key] for key in given if key not in around}}


def _with_arguments(message: dict[str, Any], as_text: bool) -> dict[str, Any]:
    """With the arguments of its calls as JSON text, or else as a mapping."""
    message = copy.deepcopy(message)
    for function in (call["function"] for call in message.get("tool_calls", ())):
        arguments = function.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        function["arguments"] = json.dumps(arguments, ensure_ascii=False) if as_text else arguments
    return message


def continues(messages: Sequence[dict[str, Any]], parameters: dict[str, Any]) -> bool:
    """Whether the model goes on with the last message, rather than answering it."""
    return bool(parameters.get("continue_final_message", messages[-1]["role"] == "assistant"))


def chat_text(tokenizer: Any, messages: list[dict[str, Any]], parameters: dict[str, Any]) -> str:
    if not getattr(tokenizer, "chat_template", None):
        raise BadRequest("This model has no chat template, so it cannot take messages. Send the prompt as a string.")

    options = dict(parameters.get("chat_template_kwargs") or {})
    for name in options.keys() & set(keywords_of(tokenizer.apply_chat_template)):
        raise BadRequest(f'"chat_template_kwargs" has "{name}", which is no variable of a template. Leave it out.')
    options["continue_final_message" if continues(messages, parameters) else "add_generation_prompt"] = True
    calls = [call["function"]["arguments"] for message in messages for call in message.get("tool_calls", ())]

    def write(**extras: Any) -> str:
        # A template that wants a call's arguments as JSON text fails on a mapping, or spells it as Python does.
        with contextlib.suppress(Exception):
            text = tokenizer.apply_chat_template(messages, tokenize=False, **options, **extras)
            if not any(arguments and repr(arguments) in text for arguments in calls):
                return text
        spelled = [_with_arguments(message, as_text=True) for message in messages]
        return tokenizer.apply_chat_template(spelled, tokenize=False, **options, **extras)

    try:
        extras = {name: parameters[name] for name in ("tools", "documents") if parameters.get(name)}
        if "tools" in extras:
            extras["tools"] = [_as_function(tool) for tool in extras["tools"]]
        text = write(**extras)
        is_ignored = extras and text == write()
    except ImportError:
        raise
    except Exception as error:  # a template is a program, and may raise anything
        raise BadRequest(f"The model's chat template cannot write this conversation: {error}") from error
    if is_ignored:
        raise BadRequest(f"The model's chat template has no place for {' or '.join(extras)}. Leave them out.")
    return text
