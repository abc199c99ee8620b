"""The options that HfArgumentParser makes of a dataclass's fields."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

from sm_launch.analysis.parsers import Kind, Option, Parser
from sm_launch.analysis.trace_state import State
from sm_launch.analysis.trace_values import MISSING, UNKNOWN, Call, Class, name_of
from sm_launch.analysis.training_arguments import TRL_CLASSES

KINDS: dict[str, Kind] = {"str": "str", "int": "int", "float": "float", "bool": "bool"}
_STOCK = re.compile(r"transformers\.(.*\.)?(Seq2Seq)?TrainingArguments")
_TRL = re.compile(rf"trl\.(.*\.)?{TRL_CLASSES}")
_PLAIN_METADATA = {"help", "choices", "aliases", "metavar"}


def add_dataclass(state: State, parser: Parser, value: Any) -> None:
    fields: dict[str, Option] = {}
    for each in reversed(value.lineage if isinstance(value, Class) else [value]):
        name = name_of(each)
        if isinstance(each, Class) and not each.is_changed:
            for key in each.scope.annotations if each.is_dataclass else ():
                fields[key] = _field(state, each, key, fields.get(key))
        elif state.release and (stock := _STOCK.fullmatch(name) or _TRL.fullmatch(name)):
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
    has_dashes = "_" in name and (not state.release or state.release.has_dashes or not state.release.is_sure)
    return (f"--{name}", f"--{name.replace('_', '-')}") if has_dashes else (f"--{name}",)


def _field(state: State, owner: Class, name: str, inherited: Option | None) -> Option:
    node, default = owner.scope.annotations[name], owner.scope.get(name)
    metadata: Any = {}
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
        option.kind, option.nargs = KINDS.get(name_of(inner.args[0]), "any"), "+"
    elif (listed := choices_of(state, inner)) is not None:
        option.kind, option.choices = "str", listed
    elif name_of(inner) in KINDS:
        option.kind = KINDS[name_of(inner)]
    else:
        option.is_read = False
    may_be_true = default is True or not (default is MISSING or state.is_plain(default))
    if may_be_true and (option.kind == "truth" or not option.is_read):
        option.off_flag = f"--no_{name}"
    return option


def without_none(annotation: Any) -> Any:
    if isinstance(annotation, Call) and annotation.name in ("Optional", "Union"):
        others = [each for each in annotation.args if each is not None]
        return others[0] if len(others) == 1 else UNKNOWN
    return annotation


def choices_of(state: State, annotation: Any) -> tuple[str, ...] | None:
    """Those of a ``Literal`` or an ``Enum``, if they are all text."""
    values: list[Any] = []
    if isinstance(annotation, Call) and annotation.name == "Literal":
        values = annotation.args
    elif isinstance(annotation, Class) and any(name_of(base).startswith("enum.") for base in annotation.bases):
        values = [value for value, _ in annotation.scope.names.values()]
    return tuple(values) if values and all(isinstance(value, str) for value in values) else None
