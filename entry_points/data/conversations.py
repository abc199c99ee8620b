"""Turn a row of instruction data into the messages, tools and options that chat templates take."""

from __future__ import annotations

import json
import re
from typing import Any, Dict, Mapping, NamedTuple, Sequence

from sm_launch.entry_points.data import DataError, listed, shown
from sm_launch.entry_points.data.cells import as_list, as_structure, as_text, without_nulls
from sm_launch.entry_points.default_handlers.chat_prompt import (
    ARGUMENT_KEYS,
    CALLING_ROLES,
    KEYS,
    ROLES,
    Message,
    is_json_result,
)

# Like a message, a tool stays the mapping that the file holds.
Tool = Dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_BODIES = ("content", "tool_calls", "function_call", *REASONING_KEYS)
# Other trainers' spellings of OpenAI's weight.
_WEIGHTS = ("weight", "loss", "train", "training")
# In a JSON schema, only these keys give null a meaning.
_NULLABLE = ("default", "const")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']\s*:""")


class Chat(NamedTuple):
    messages: tuple[Message, ...]
    tools: tuple[Tool, ...]
    template_options: dict[str, object]


def holds_messages(value: object) -> bool:
    """Whether a prompt or a completion is a list of messages, which a CSV file holds as text."""
    if not isinstance(value, str):
        return isinstance(value, list)
    return (
        bool(_MESSAGES_AS_TEXT.match(value)) and value.rstrip().endswith("]") and ("role" in value or "from" in value)
    )


def as_chat(row: Mapping[str, object], where: str) -> Chat | None:
    """``row`` has the values by their columns' roles. None if a question or an answer is empty."""
    tools = _tools(row.get("tools"), where)
    if "messages" in row:
        messages = _messages(row["messages"], where, tools)
    else:
        # The answers within a prompt are context: only the completion is learnt.
        prompt = [
            {**message, "weight": 0} if message["role"] == "assistant" else message
            for message in _turns(row["prompt"], "user", where, tools)
        ]
        completion = _turns(row["completion"], "assistant", where, tools)
        if not any(map(_is_trained, completion)):
            return None
        messages = [*_history(row.get("history"), where, tools), *prompt, *completion]
    if not _is_complete(messages):
        return None
    messages = _with_system(messages, _content(row.get("system"), where), where)
    return Chat(tuple(messages), tools, _template_options(row.get("template_options"), where))


def _is_complete(messages: Sequence[Message]) -> bool:
    if any(_is_empty(message) for message in messages if message["role"] == "user" or _is_trained(message)):
        return False
    asked = False
    for message in messages:
        if asked and _is_trained(message):
            return True
        asked = asked or (message["role"] != "assistant" and not _is_empty(message))
    return False


def _is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _is_empty(message: Message) -> bool:
    return not any(str(message.get(key) or "").strip() for key in _BODIES)


def _with_system(messages: list[Message], system: str, where: str) -> list[Message]:
    if not system.strip():
        return messages
    first = messages[0]
    if first["role"] not in ("system", "developer"):
        return [{"role": "system", "content": system}, *messages]
    if _is_empty(first):
        return [{**first, "content": system}, *messages[1:]]
    if system.strip() not in first["content"]:
        raise DataError(
            f"{where} has two system prompts: {shown(system)} in its column, and {shown(first['content'])} as its "
            "first message. Remove one of them."
        )
    return messages


def _history(value: object, where: str, tools: Sequence[Tool]) -> list[Message]:
    """Alpaca's earlier turns, which are pairs of a question and its answer."""
    turns = as_structure(value, where, "history") or []
    messages = []
    for turn in turns if isinstance(turns, list) else [turns]:
        if isinstance(turn, list) and len(turn) == 2:
            messages += _turns(turn[0], "user", where, tools) + _turns(turn[1], "assistant", where, tools)
        elif isinstance(turn, dict):
            messages.append(_message(turn, where, tools))
        else:
            raise DataError(f'{where} has {shown(turn)} in its history. Write each turn as ["question", "answer"].')
    return messages


def _template_options(value: object, where: str) -> dict[str, object]:
    options = as_structure(value, where, "chat_template_kwargs") or {}
    if not isinstance(options, dict):
        raise DataError(f"{where} has {shown(value)} as its chat_template_kwargs. Write them as a JSON object.")
    return {key: option for key, option in options.items() if option is not None}


def _turns(value: object, role: str, where: str, tools: Sequence[Tool]) -> list[Message]:
    """The messages of a prompt or a completion. Plain text is one message, of ``role``."""
    if holds_messages(value):
        return _messages(value, where, tools)
    return [{"role": role, "content": as_text(value, where, "prompt" if role == "user" else "completion")}]


def _messages(value: object, where: str, tools: Sequence[Tool]) -> list[Message]:
    return [_message(item, where, tools) for item in as_list(value, where, "messages")]


def _message(item: object, where: str, tools: Sequence[Tool]) -> Message:
    if isinstance(item, str) and item.startswith("{") and item.endswith("}"):
        item = as_structure(item, where, "message")
    pairs = item.items() if isinstance(item, dict) else ()
    fields = {KEYS.get(str(key).strip().lower(), str(key)): value for key, value in pairs}
    if "role" not in fields or not any(key in fields for key in _BODIES):
        raise DataError(
            f'{where} has {shown(item)} where a message is needed. Write each as {{"role": ..., "content": ...}}, '
            "or set --hp prompt_column=NAME --hp completion_column=NAME."
        )
    # Parquet gives each message every key that any has, and templates test for a key's presence.
    message = {key: value for key, value in fields.items() if value is not None}
    role = str(fields["role"]).strip().lower().replace("-", "_")
    if role in CALLING_ROLES:
        role, message["tool_calls"] = "assistant", message.pop("content", None)
    if role not in ROLES:
        usual = listed(("system", "user", "assistant", "tool"))
        raise DataError(f"{where} has a message with the role {shown(fields['role'])}. Use one of {usual}.")
    content = message.get("content")
    if ROLES[role] == "tool" and is_json_result(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    message.update(role=ROLES[role], content=_content(content, where))
    listed_calls, lone_call = message.pop("tool_calls", None), message.pop("function_call", None)
    calls = _items(listed_calls, where, "tool calls") or _items(lone_call, where, "tool calls")
    if calls:
        message["tool_calls"] = [_call(call, where, tools) for call in calls]
    for key in _WEIGHTS:
        if message.get(key, 1) not in (0, 1):
            raise DataError(f"{where} has a message whose {key} is {shown(message[key])}. Use 1 to learn it, or 0.")
        if message.get(key) == 0:
            del message[key]
            message["weight"] = 0
    return message


def _content(value: object, where: str) -> str:
    if not isinstance(value, list):
        return as_text(value, where, "message")
    for part in value:
        if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
            raise DataError(
                f"{where} has a message with a part that is not text: {shown(part)}. "
                "Remove images and sound, and give calls as tool_calls and reasoning as reasoning_content."
            )
    return as_text("".join(part["text"] for part in value), where, "message")


def _tools(value: object, where: str) -> tuple[Tool, ...]:
    tools = []
    for item in _items(value, where, "tools"):
        tool = without_nulls(item, _NULLABLE)
        if "function" not in tool and "name" in tool and tool.get("type", "function") == "function":
            tool = {"type": "function", "function": {key: part for key, part in tool.items() if key != "type"}}
        function = tool.get("function")
        if isinstance(function, dict) and isinstance(function.get("parameters"), str):
            function["parameters"] = as_structure(function["parameters"], where, "tool's parameters") or {}
        tools.append(tool)
    return tuple(tools)


def _call(item: dict[str, Any], where: str, tools: Sequence[Tool]) -> dict[str, object]:
    call = {key: part for key, part in item.items() if part is not None}
    if "function" not in call:
        around: dict[str, object] = {key: call.pop(key) for key in ("id", "type") if key in call}
        call = {**around, "function": call}
    function = call["function"]
    if not isinstance(function, dict) or not function.get("name"):
        raise DataError(
            f'{where} has the tool call {shown(item)}, which names no function. Write it as {{"name": ..., '
            '"arguments": {...}}.'
        )
    given = next((function[key] for key in ARGUMENT_KEYS if function.get(key) is not None), None)
    arguments = as_structure(given, where, "tool call's arguments") or {}
    if not isinstance(arguments, dict):
        raise DataError(f"{where} has {shown(given)} as a tool call's arguments. Write them as a JSON object.")
    # A file that was once a table gives each call, as null, every argument that any call has.
    declared = _declared(function["name"], tools)
    if declared is not None:
        arguments = {key: part for key, part in arguments.items() if part is not None or key in declared}
    return {"type": "function", **call, "function": {"name": function["name"], "arguments": arguments}}


def _declared(name: str, tools: Sequence[Tool]) -> dict[str, object] | None:
    """The arguments that a function takes, if a tool describes them."""
    for tool in tools:
        try:
            if tool["function"]["name"] == name:
                return dict(tool["function"]["parameters"]["properties"])
        except (KeyError, TypeError, ValueError):
            continue
    return None


def _items(value: object, where: str, what: str) -> list[dict[str, Any]]:
    found = as_structure(value, where, what) or []
    items = [as_structure(item, where, what) for item in (found if isinstance(found, list) else [found])]
    mappings = [item for item in items if isinstance(item, dict)]
    if len(mappings) < len(items):
        raise DataError(f"{where} has {shown(value)} as its {what}. Write them as a JSON list of objects.")
    return mappings
