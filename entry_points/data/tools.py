"""Give tools and their calls the one shape that chat templates take, whichever way a data set saved them."""

from __future__ import annotations

from typing import Any, Sequence

from sm_launch.entry_points.data import DataError
from sm_launch.entry_points.data.cells import as_structure, without_nulls
from sm_launch.entry_points.data.reader_notes import shown

# In a JSON schema, only these keys give null a meaning.
_NULLABLE = ("default", "const")


def as_tools(value: Any, where: str) -> tuple[dict[str, Any], ...]:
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


def as_calls(value: Any, where: str, tools: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    return [_call(item, where, tools) for item in _items(value, where, "tool calls")]


def _call(item: dict[str, Any], where: str, tools: Sequence[dict[str, Any]]) -> dict[str, Any]:
    call = {key: part for key, part in item.items() if part is not None}
    if "function" not in call:
        around: dict[str, Any] = {key: call.pop(key) for key in ("id", "type") if key in call}
        call = {**around, "function": call}
    function = call["function"]
    if not isinstance(function, dict) or not function.get("name"):
        raise DataError(
            f'{where} has the tool call {shown(item)}, which names no function. Write it as {{"name": ..., '
            '"arguments": {...}}.'
        )
    given = next((function[key] for key in ("arguments", "parameters", "args") if function.get(key) is not None), None)
    arguments = as_structure(given, where, "tool call's arguments") or {}
    if not isinstance(arguments, dict):
        raise DataError(f"{where} has {shown(given)} as a tool call's arguments. Write them as a JSON object.")
    # A file that was once a table gives each call, as null, every argument that any call has.
    declared = _declared(function["name"], tools)
    if declared is not None:
        arguments = {key: part for key, part in arguments.items() if part is not None or key in declared}
    return {"type": "function", **call, "function": {"name": function["name"], "arguments": arguments}}


def _declared(name: str, tools: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    """The arguments that a function takes, if a tool describes them."""
    for tool in tools:
        try:
            if tool["function"]["name"] == name:
                return dict(tool["function"]["parameters"]["properties"])
        except (KeyError, TypeError, ValueError):
            continue
    return None


def _items(value: Any, where: str, what: str) -> list[dict[str, Any]]:
    found = as_structure(value, where, what) or []
    items = [as_structure(item, where, what) for item in (found if isinstance(found, list) else [found])]
    if not all(isinstance(item, dict) for item in items):
        raise DataError(f"{where} has {shown(value)} as its {what}. Write them as a JSON list of objects.")
    return items
