"""What argparse's classes and methods do, and HfArgumentParser's, for the trace of a script."""

from __future__ import annotations

import argparse
import re
from typing import Any

from sm_launch.analysis.parsers import Exclusive, Option
from sm_launch.analysis.parsers_dataclasses import KINDS, add_dataclass
from sm_launch.analysis.trace_state import State
from sm_launch.analysis.trace_values import MISSING, UNKNOWN, Call, Handle, Instance, Outside, name_of

SWITCH_ACTIONS = ("store_true", "store_false", "store_const", "append_const", "count", "help", "version")
_CLASSES = re.compile(r"argparse\.ArgumentParser|transformers\.(.*\.)?HfArgumentParser|trl\.(.*\.)?TrlParser")
_STRICT = ("parse_args", "parse_intermixed_args")
_LENIENT = ("parse_known_args", "parse_known_intermixed_args")
_IDLE = re.compile(r"set_defaults|get_default|(print|format)_\w+|error|parse_(dict|json_file|yaml_file)")


def is_parser(name: str) -> bool:
    return bool(_CLASSES.fullmatch(name))


def changes_rules(names: set[str]) -> bool:
    """Whether a subclass that defines these takes the place of something that argparse itself calls or reads."""
    inner = {name for name in dir(argparse.ArgumentParser()) if not name.startswith("__")}
    inner |= {"_parse_dataclass_field", "_add_dataclass_arguments"}
    return bool(names & inner - {"parse_args", "format_help", "print_help", "description"})


def initialize(state: State, handle: Handle, call: Call) -> Handle:
    parser, is_plain = handle.parser, handle.role in ("argparse.ArgumentParser", "parser")
    parser.abbreviates = call.get("allow_abbrev") is not False
    parser.resolves = call.get("conflict_handler", default="error") != "error"
    parser.reads_files = call.get("fromfile_prefix_chars") is not None
    parser.is_sure &= call.is_whole and len(call.args) <= 3 and call.get("prefix_chars", default="-") == "-"
    parser.is_sure &= not {"exit_on_error", "argument_default"} & call.keywords.keys()
    parser.is_sure &= isinstance(call.get("allow_abbrev", default=True), bool)
    parents = state.fresh(call.get("parents", default=[]))
    for parent in parents if isinstance(parents, list | tuple) else [UNKNOWN]:
        parent = parent.handle if isinstance(parent, Instance) else parent
        if isinstance(parent, Handle):
            state.step(len(parent.parser.options))
            for option in list(parent.parser.options):
                parser.add(option)
            parser.exclusive += parent.parser.exclusive
            parser.subparsers += parent.parser.subparsers
            parser.is_sure &= parent.parser.is_sure
        parser.is_open |= not isinstance(parent, Handle) or parent.parser.is_open
    if not is_plain:
        classes = state.fresh(call.get("dataclass_types", 0, []))
        for each in classes if isinstance(classes, list | tuple) else [classes]:
            add_dataclass(state, parser, each)
        parser.reads_files |= state.program.script.with_suffix(".args").exists()
    return handle


def method(state: State, handle: Handle, name: str, call: Call) -> Any:
    parser = handle.parser
    if name == "add_argument":
        return _add_argument(state, handle, call)
    if name == "add_argument_group":
        parser.is_sure &= not {"conflict_handler", "prefix_chars", "argument_default"} & call.keywords.keys()
        return Handle(parser)
    if name == "add_mutually_exclusive_group":
        parser.exclusive.append(Exclusive(call.get("required") is True and not state.region))
        return Handle(parser, exclusive=parser.exclusive[-1])
    if name == "add_subparsers":
        is_required = call.get("required") is True
        parser.add(Option(("subcommand",), required=is_required, place=call.place, is_sure=not state.region))
        parser.is_open |= "parser_class" in call.keywords
        return Handle(parser)
    if name == "add_parser":
        parser.subparsers.append(state.new_parser())
        return initialize(state, Handle(parser.subparsers[-1]), call)
    if name in (*_STRICT, *_LENIENT):
        rest = state.parse(parser, call.get("args", 0), name in _STRICT)
        return UNKNOWN if name in _STRICT else (UNKNOWN, rest)
    if name in ("parse_args_into_dataclasses", "parse_args_and_config"):
        if name == "parse_args_and_config":
            parser.add(Option(("--config",), place="TrlParser"))
            parser.reads_files |= state.words is None or "--config" in state.words
        extra = call.keywords.keys() - {"args", "return_remaining_strings", "look_for_args_file"}
        parser.is_sure &= not extra and len(call.args) <= 2
        state.parse(parser, call.get("args", 0), call.get("return_remaining_strings", 1, False) is False)
        return UNKNOWN
    if name == "exit":
        state.is_lost |= call.get("status", 0) not in (1, 2)
    else:
        parser.is_sure &= bool(_IDLE.fullmatch(name))
    return MISSING


def _add_argument(state: State, handle: Handle, call: Call) -> Any:
    flags = tuple(flag for flag in call.args if isinstance(flag, str) and flag)
    if not flags or len(flags) < len(call.args) or (not call.is_whole and len(flags[0]) <= 2):
        state.lose(handle)
    if not flags:
        return UNKNOWN
    action, nargs, choices = call.get("action", default="store"), call.get("nargs"), call.get("choices")
    converter = call.get("type", default=Outside("str"))
    option = Option(
        flags,
        kind=KINDS.get(name_of(converter), "any"),
        nargs=nargs if isinstance(nargs, int | str) else None,
        choices=tuple(choices) if isinstance(choices, list | tuple | dict) and state.is_plain(choices) else None,
        required=call.get("required") is True,
        default=call.get("default"),
        place=call.place,
        is_sure=not state.region,
        is_read=call.is_whole and (nargs in (None, "?", "*", "+") or (type(nargs) is int and 0 < nargs < 100)),
    )
    if option.choices is not None:
        state.choosers.setdefault(id(choices), []).append(option)
    if name_of(action) == "argparse.BooleanOptionalAction":
        option.nargs, option.off_flag = 0, next((f"--no-{flag[2:]}" for flag in flags if flag[:2] == "--"), None)
        option.flags += tuple(f"--no-{flag[2:]}" for flag in flags if flag[:2] == "--")[1:]
    elif action in SWITCH_ACTIONS:
        option.nargs = 0
    elif action not in ("store", "append", "extend"):
        option.is_read = False
        # An action of the script's own may add flags, or options.
        handle.parser.is_open = True
    # What follows a remainder goes to it, and an unknown number of words may be one.
    handle.parser.is_sure &= nargs not in ("...", "A...") and not (option.is_positional and not option.is_read)
    if option.is_positional:
        option.required = nargs not in ("?", "*")
    handle.parser.add(option)
    if handle.exclusive:
        handle.exclusive.options.append(option)
    return option
