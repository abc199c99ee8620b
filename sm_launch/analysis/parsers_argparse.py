"""What argparse's classes and methods do, and HfArgumentParser's, for the trace of a script."""

import argparse
import dataclasses
import re

from sm_launch.analysis.parsers import Exclusive, Kind, Option, Parser
from sm_launch.analysis.trace_state import MISSING, UNKNOWN, Call, Class, Handle, Instance, State, name_of, without_none
from sm_launch.analysis.training_arguments import TRL_CLASSES

SWITCH_ACTIONS = ("store_true", "store_false", "store_const", "append_const", "count", "help", "version")
_CLASSES = re.compile(r"argparse\.ArgumentParser|transformers\.(.*\.)?HfArgumentParser|trl\.(.*\.)?TrlParser")
_STRICT = ("parse_args", "parse_intermixed_args")
_LENIENT = ("parse_known_args", "parse_known_intermixed_args")
_IDLE = re.compile(r"set_defaults|get_default|(print|format)_\w+|error|parse_(dict|json_file|yaml_file)")
_KINDS: dict[str, Kind] = {"str": "str", "int": "int", "float": "float", "bool": "bool"}
_STOCK = re.compile(r"transformers\.(.*\.)?(Seq2Seq)?TrainingArguments")
_TRL = re.compile(rf"trl\.(.*\.)?{TRL_CLASSES}")
_PLAIN_METADATA = {"help", "choices", "aliases", "metavar"}


def is_parser(name: str) -> bool:
    return bool(_CLASSES.fullmatch(name))


def changes_rules(names: set[str]) -> bool:
    """Whether a subclass that defines these takes the place of something that argparse itself calls or reads."""
    inner = {name for name in dir(argparse.ArgumentParser()) if not name.startswith("__")}
    inner |= {"_parse_dataclass_field", "_add_dataclass_arguments"}
    return bool(names & inner - {"parse_args", "format_help", "print_help", "description"})


def initialize(state: State, handle: Handle, call: Call) -> Handle:
    parser, is_plain = handle.parser, handle.role == "argparse.ArgumentParser"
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
            _add_dataclass(state, parser, each)
        parser.reads_files |= state.program.script.with_suffix(".args").exists()
    return handle


def method(state: State, handle: Handle, name: str, call: Call) -> object:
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


def _add_argument(state: State, handle: Handle, call: Call) -> object:
    flags = tuple(flag for flag in call.args if isinstance(flag, str) and flag)
    if not flags or len(flags) < len(call.args) or (not call.is_whole and len(flags[0]) <= 2):
        state.lose(handle)
    if not flags:
        return UNKNOWN
    action, nargs, choices = call.get("action", default="store"), call.get("nargs"), call.get("choices")
    converter = call.get("type", default=MISSING)
    option = Option(
        flags,
        kind="str" if converter is MISSING else _KINDS.get(name_of(converter), "any"),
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
        negations = [f"--no-{flag[2:]}" for flag in flags if flag.startswith("--")]
        option.nargs, option.off_flag, option.flags = 0, next(iter(negations), None), (*flags, *negations[1:])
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


def _add_dataclass(state: State, parser: Parser, value: object) -> None:
    """Declare the options that HfArgumentParser makes of a dataclass's fields."""
    fields: dict[str, Option] = {}
    for each in reversed(value.lineage if isinstance(value, Class) else [value]):
        name = name_of(each)
        if isinstance(each, Class) and not each.is_changed:
            for key in each.scope.annotations if each.is_dataclass else ():
                fields[key] = _field(state, each, key, fields.get(key))
        elif stock := _STOCK.fullmatch(name) or _TRL.fullmatch(name):
            is_trl = name.startswith("trl.")
            for key, option in state.release.options(seq2seq=stock[2] == "Seq2Seq").items():
                fields[key] = dataclasses.replace(option, is_sure=False) if is_trl else option
            parser.has_training_arguments = True
            parser.is_open |= is_trl or not state.release.is_sure
        else:
            parser.is_open = True
            for option in fields.values():
                option.is_read = False
    for key, option in fields.items():
        negation = option.off_flag
        option.flags, option.off_flag = (*_spellings(state, key), *option.flags[1:]), None
        parser.add(option)
        if negation:
            parser.add(Option(_spellings(state, f"no_{key}"), nargs=0, place=option.place, is_sure=option.is_sure))


def _spellings(state: State, name: str) -> tuple[str, ...]:
    has_dashes = "_" in name and (state.release.has_dashes or not state.release.is_sure)
    return (f"--{name}", f"--{name.replace('_', '-')}") if has_dashes else (f"--{name}",)


def _field(state: State, owner: Class, name: str, inherited: Option | None) -> Option:
    node, default = owner.scope.annotations[name], owner.scope.get(name)
    metadata: object = {}
    option = Option((f"--{name}",), place=state.program.place(owner.scope.path, node.lineno))
    if isinstance(default, Call):
        given, default = default, default.get("default", default=MISSING)
        metadata = state.fresh(given.get("metadata", default={}))
        if isinstance(metadata, dict) and "aliases" in given.keywords:
            metadata = {**metadata, "aliases": given.keywords["aliases"]}
        option.is_read = given.is_whole and "init" not in given.keywords
        default = UNKNOWN if "default_factory" in given.keywords else default
    elif default is MISSING and (
        inherited or any(name in getattr(c, "scope", owner.scope).names for c in owner.lineage)
    ):
        default = UNKNOWN
    metadata = metadata if isinstance(metadata, dict) else {"aliases": UNKNOWN}
    aliases, choices = metadata.get("aliases", ()), metadata.get("choices")
    if state.is_plain(aliases) and isinstance(aliases, str | list | tuple):
        option.flags += (aliases,) if isinstance(aliases, str) else tuple(map(str, aliases))
    else:
        state.is_lost = True
    option.is_read &= metadata.keys() <= _PLAIN_METADATA
    option.required = default is MISSING
    option.choices = tuple(choices) if isinstance(choices, list | tuple) and state.is_plain(choices) else None
    # In a class's own scope, a field named like a type would hide it.
    annotation = state.evaluate(node.annotation, owner.scope.parent or owner.scope)
    inner = without_none(annotation)
    if name_of(inner) == "bool":
        takes_none = inner is not annotation and default in (None, MISSING)
        option.kind, option.nargs = "truth", None if takes_none else "?"
        option.required = False
    elif name_of(inner) in ("List", "list") and isinstance(inner, Call) and len(inner.args) == 1:
        option.kind, option.nargs = _KINDS.get(name_of(inner.args[0]), "any"), "+"
    elif (listed := _choices_of(state, inner)) is not None:
        option.kind, option.choices = "str", listed
    elif name_of(inner) in _KINDS:
        option.kind = _KINDS[name_of(inner)]
    else:
        option.is_read = False
    may_be_true = default is True or not (default is MISSING or state.is_plain(default))
    if may_be_true and (option.kind == "truth" or not option.is_read):
        option.off_flag = f"--no_{name}"
    return option


def _choices_of(state: State, annotation: object) -> tuple[str, ...] | None:
    """Those of a ``Literal`` or an ``Enum``, if they are all text."""
    values: list[object] = []
    if isinstance(annotation, Call) and annotation.name == "Literal":
        values = annotation.args
    elif isinstance(annotation, Class) and any(name_of(base).startswith("enum.") for base in annotation.bases):
        values = [value for value, _ in annotation.scope.names.values()]
    texts = tuple(value for value in values if isinstance(value, str))
    return texts if texts and len(texts) == len(values) else None
