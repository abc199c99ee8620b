"""A request's messages, as the prompt that the model's template writes for them."""

from __future__ import annotations

import contextlib
import copy
import json
from typing import TYPE_CHECKING, Any, Dict, Sequence

from .payloads import BadRequest, keywords_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A template may read any key, so a message, a tool and a call stay the mappings that were given.
Message = Dict[str, Any]
CHAT_PARAMETERS = ("tools", "documents", "chat_template_kwargs")
# Each role's spellings in the data sets that the trainer reads.
ROLES = {role: role for role in "system developer user assistant tool ipython".split()}
ROLES.update(human="user", gpt="assistant", bot="assistant", model="assistant", chatgpt="assistant")
ROLES.update(dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool"))
# ShareGPT gives a call a turn of its own, with the call as its text.
CALLING_ROLES = ("function_call", "tool_call")
KEYS = {"role": "role", "from": "role", "content": "content", "value": "content"}
ARGUMENT_KEYS = ("arguments", "parameters", "args")
_PART_TYPES = ("text", "image", "image_url", "audio", "input_audio", "video")


def as_message(given: object, is_ours: bool) -> Message:
    """Turn a message in OpenAI's or ShareGPT's form into the form that the trainer gives to the template.

    The template of a model that is not the built-in trainer's may have a use of its own for a role such as "function".
    """
    pairs = given.items() if isinstance(given, dict) else ()
    message: Message = {KEYS.get(key.strip().lower()) or key: value for key, value in pairs if value is not None}
    if not isinstance(message.get("role"), str) or not message.keys() & {"content", "tool_calls", "function_call"}:
        raise BadRequest('A message lacks its role or its content. Send each as {"role": ..., "content": ...}.')
    role = message["role"].strip().lower().replace("-", "_")
    if role in CALLING_ROLES:
        message.update(role="assistant", tool_calls=message.pop("content", ""))
    elif is_ours or role in ("human", "gpt"):
        message["role"] = ROLES.get(role, message["role"])
    content = message.setdefault("content", "")
    try:
        if message["role"] == "tool" and is_json_result(content):
            message["content"] = json.dumps(content, ensure_ascii=False)
        elif isinstance(content, list):
            message["content"] = "".join(part["text"] for part in content)
        calls = _functions(message.pop("tool_calls", None)) or _functions(message.pop("function_call", None))
        return with_arguments({**message, "tool_calls": calls}, as_text=False) if calls else message
    except (AttributeError, LookupError, TypeError, ValueError):
        raise BadRequest("A message has a part that is not text, or a call whose arguments are not JSON.") from None


def is_json_result(content: object) -> bool:
    """Whether a tool's content is JSON data, and not the list of typed parts that any message may have."""
    if isinstance(content, list):
        return not content or not all(isinstance(part, dict) and part.get("type") in _PART_TYPES for part in content)
    return isinstance(content, dict)


def _parsed(value: object) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _functions(given: object) -> list[dict[str, object]]:
    """From one tool or call, or a list of them, any of which may be JSON text."""
    found = _parsed(given or [])
    return [_as_function(_parsed(each)) for each in (found if isinstance(found, list) else [found])]


def _as_function(given: dict[str, object]) -> dict[str, object]:
    """A tool or a call, which some give without its wrapping."""
    if "function" in given:
        return {"type": "function", **given}
    around = {key: value for key, value in given.items() if key in ("id", "type")}
    return {"type": "function", **around, "function": {key: given[key] for key in given if key not in around}}


def with_arguments(message: Message, as_text: bool) -> Message:
    """With the arguments of its calls as JSON text, or else as a mapping."""
    message = copy.deepcopy(message)
    for call in message.get("tool_calls", ()):
        function = call["function"]
        arguments = _parsed(next((function[key] for key in ARGUMENT_KEYS if function.get(key)), {}))
        spelled = json.dumps(arguments, ensure_ascii=False) if as_text else arguments
        # Some templates write this mapping whole, so the order of its keys is part of the prompt.
        call["function"] = {"name": function["name"], "arguments": spelled}
    return message


def continues(messages: Sequence[Message], parameters: dict[str, object]) -> bool:
    """Whether the model goes on with the last message, rather than answering it."""
    return bool(parameters.get("continue_final_message", messages[-1]["role"] == "assistant"))


def chat_text(tokenizer: PreTrainedTokenizerBase, messages: list[Message], parameters: dict[str, Any]) -> str:
    if not getattr(tokenizer, "chat_template", None):
        raise BadRequest("This model has no chat template, so it cannot take messages. Send the prompt as a string.")

    options = dict(parameters.get("chat_template_kwargs") or {})
    for name in options.keys() & set(keywords_of(tokenizer.apply_chat_template)):
        raise BadRequest(f'"chat_template_kwargs" has "{name}", which is no variable of a template. Leave it out.')
    options["continue_final_message" if continues(messages, parameters) else "add_generation_prompt"] = True
    calls = [call["function"]["arguments"] for message in messages for call in message.get("tool_calls", ())]

    def write(**extras: object) -> str:
        # A template that wants a call's arguments as JSON text fails on a mapping, or spells it as Python does.
        with contextlib.suppress(Exception):
            text = tokenizer.apply_chat_template(messages, tokenize=False, **options, **extras)
            if not any(arguments and repr(arguments) in text for arguments in calls):
                return text
        spelled = [with_arguments(message, as_text=True) for message in messages]
        return tokenizer.apply_chat_template(spelled, tokenize=False, **options, **extras)

    try:
        extras = {name: parameters[name] for name in ("tools", "documents") if parameters.get(name)}
        if "tools" in extras:
            extras["tools"] = _functions(extras["tools"])
        text = write(**extras)
        is_ignored = any(extras.values()) and text == write()
    except ImportError:
        raise
    except Exception as error:  # a template is a program, and may raise anything
        raise BadRequest(f"The model's chat template cannot write this conversation: {error}") from error
    if is_ignored:
        raise BadRequest(f"The model's chat template has no place for {' or '.join(extras)}. Leave them out.")
    return text
