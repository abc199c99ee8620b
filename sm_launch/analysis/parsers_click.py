"""What click's decorators and typer's commands declare, for the trace of a script."""

import ast
import dataclasses

from sm_launch.analysis.parsers import Kind, Option
from sm_launch.analysis.program import parameters
from sm_launch.analysis.trace_state import (
    MISSING,
    UNKNOWN,
    Call,
    Function,
    Handle,
    Outside,
    State,
    name_of,
    without_none,
)

_KINDS: dict[str, Kind] = {
    "str": "str", "int": "int", "float": "float", "bool": "yes-no", "click.STRING": "str", "click.INT": "int",
    "click.FLOAT": "float", "click.BOOL": "yes-no", "click.IntRange": "int", "click.FloatRange": "float",
}  # fmt: skip
# With any other keyword, an option may take its value from elsewhere, or in another way.
_PLAIN = {"type", "default", "required", "help", "show_default", "is_flag", "count", "multiple", "metavar", "hidden"}
_TEXTS = {"name", "help", "short_help", "epilog", "no_args_is_help", "add_completion", "pretty_exceptions_enable"}


def make(state: State, call: Call) -> object:
    if call.name in ("click.command", "click.option", "click.argument"):
        return call
    if call.name in ("typer.Typer", "typer.run"):
        handle = _command(state, call, "typer")
        if call.name == "typer.Typer":
            return handle
        decorate(state, Call("typer.command", [handle], {}), call.get("function", 0))
        return start(state, handle, Call("", [], {}))
    return MISSING


def method(state: State, handle: Handle, name: str, call: Call) -> object:
    if name == "main":
        return start(state, handle, call)
    if (handle.role, name) == ("typer", "command"):
        _apply_settings(handle, call)
        return Call("typer.command", [handle], {})
    handle.parser.is_sure = False
    return MISSING


def start(state: State, handle: Handle, call: Call) -> object:
    # With several commands, the first word has to name one.
    handle.parser.is_sure &= handle.commands == 1 and not call.keywords.keys() - {"obj", "prog_name", "args"}
    state.parse(handle.parser, call.get("args", 0), handle.is_strict)
    return UNKNOWN


def decorate(state: State, decorator: object, subject: object) -> object:
    """The decorated function or command, or None if the decorator is not one of these libraries'."""
    name = name_of(decorator)
    call = decorator if isinstance(decorator, Call) else Call(name, [], {})
    if not isinstance(subject, Function):
        return None
    if name in ("click.option", "click.argument"):
        return dataclasses.replace(subject, options=(*subject.options, _option(state, call)))
    if name == "click.command":
        handle, options = _command(state, call, "click"), subject.options
    elif name == "typer.command" and isinstance(subject.node, ast.FunctionDef) and isinstance(call.args[0], Handle):
        handle = call.args[0]
        options = tuple(_parameter(state, subject, arg) for arg in parameters(subject.node.args))
        handle.parser.is_sure &= subject.style != "wrapped" and not state.region
    else:
        return None
    handle.commands += 1
    handle.parser.options += filter(None, options)
    handle.parser.is_open |= not all(options) or subject.style == "wrapped"
    return handle if name == "click.command" else subject


def _command(state: State, call: Call, role: str) -> Handle:
    handle = Handle(state.new_parser(), role)
    handle.parser.abbreviates = False
    _apply_settings(handle, call)
    return handle


def _apply_settings(handle: Handle, call: Call) -> None:
    settings = call.get("context_settings", default={})
    keys = {*call.keywords, *(settings if isinstance(settings, dict) else ["?"])}
    keys -= {*_TEXTS, "context_settings", "help_option_names", "show_default", "max_content_width"}
    handle.is_strict &= not keys
    handle.parser.is_sure &= call.is_whole and len(call.args) <= 1 and not keys


def _option(state: State, call: Call) -> Option | None:
    names = [name for name in call.args if isinstance(name, str) and name]
    if not (call.is_whole and names and len(names) == len(call.args)):
        return None
    halves = [[half.strip() for half in name.split("/")] for name in names if name.strip().startswith(("-", "/"))]
    flags, off_flags = [each[0] for each in halves if each[0]], [each[1] for each in halves if each[1:]]
    default, given = call.get("default"), call.get("type")
    if call.name == "click.argument":
        is_required = call.get("required") is not False and call.keywords.keys() <= {"type", "required"}
        return Option((names[0],), required=is_required, place=call.place)
    if not flags or "cls" in call.keywords:
        return None
    option = Option((*flags, *off_flags[1:]), off_flag=next(iter(off_flags), None), place=call.place)
    option.kind = _KINDS.get(name_of(given) if given else type(default).__name__, "any")
    option.required = call.get("required") is True and "default" not in call.keywords
    switches = [call.get(key, default=MISSING) for key in ("is_flag", "count")]
    option.is_read = call.keywords.keys() <= _PLAIN and all(each is True or each is MISSING for each in switches)
    # A tuple of types, or a type that cannot be read, may take several words.
    option.is_read &= isinstance(given, Outside | Call) or (
        given is None and isinstance(default, str | int | float | None)
    )
    if off_flags or True in switches:
        option.nargs = 0
    elif isinstance(given, Call) and given.name == "click.Choice" and len(given.args) == 1 and not given.keywords:
        listed = state.fresh(given.args[0])
        if isinstance(listed, list | tuple) and all(isinstance(each, str) for each in listed):
            option.kind, option.choices = "str", tuple(listed)
    option.is_read &= name_of(given) != "click.Tuple"
    return option


def _parameter(state: State, function: Function, arg: ast.arg) -> Option | None:
    annotation, default = state.evaluate(arg.annotation, function.scope), function.defaults.get(arg.arg, MISSING)
    info: object = None
    names: list[object] = []
    if isinstance(annotation, Call) and annotation.name == "Annotated" and annotation.args:
        info, annotation = annotation.args[-1], annotation.args[0]
        names = info.args if isinstance(info, Call) else []
    elif isinstance(default, Call):
        info, names, default = default, default.args[1:], default.get("default", 0, MISSING)
    is_read = info is None or (isinstance(info, Call) and info.is_whole and info.keywords.keys() <= _PLAIN - {"count"})
    is_typed = isinstance(annotation, Outside | Call | None) and not name_of(annotation).endswith("Context")
    if default is UNKNOWN or not all(isinstance(name, str) for name in names) or not (info is None or name_of(info)):
        return None
    place, required = state.program.place(function.scope.path, arg.lineno), default is MISSING or default is ...
    if name_of(info) == "typer.Argument" or (info is None and required):
        return Option((arg.arg,), required=required and is_typed, place=place, is_read=is_read)
    inner = without_none(annotation) if annotation else Outside(type(default).__name__)
    flag = arg.arg.lower().replace("_", "-").strip("-")
    is_switch = name_of(inner) == "bool"
    implied = f"--{flag}/--no-{flag}" if is_switch else f"--{flag}"
    texts = [name for name in names if str(name).startswith("-")] or [implied]
    option = _option(state, Call("click.option", texts, {"is_flag": True} if is_switch else {"type": inner}))
    if option:
        option.place, option.required = place, required
        option.is_read = is_read and name_of(inner) in _KINDS and (bool(annotation) or is_switch)
    return option
