"""What a trace has learned so far, and how it forgets what the script may have changed out of its sight."""

from __future__ import annotations

import ast
import contextlib
import copy
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sm_launch.analysis.parsers import Option, Parse, Parser
from sm_launch.analysis.program import Program
from sm_launch.analysis.trace_values import (
    MISSING,
    SCALARS,
    UNKNOWN,
    Call,
    Class,
    Function,
    Handle,
    Instance,
    Method,
    Outside,
    Region,
    Scope,
    Super,
    Words,
)
from sm_launch.analysis.training_arguments import Release

MOST_STEPS = 60_000
MOST_PARSES = 20


class Finished(Exception):
    """A parser has had the last word on the options, or the trace has run out of steps."""


class State:
    def __init__(self, program: Program, words: Sequence[str] | None, release: Release | None) -> None:
        self.program, self.words, self.release = program, words, release
        self.argv = Words(has_script=True)
        self.parsers: list[Parser] = []
        self.parses: list[Parse] = []
        self.modules: dict[Path, Scope] = {}
        # By the id of the list that holds their choices: argparse sees what is added to it later.
        self.choosers: dict[int, list[Option]] = {}
        # By the id of their dict, with it: what ``keys()`` and the like gave, which changes with the dict.
        self.views: dict[int, list[Any]] = {}
        self.region: Region = ()
        # Once set, the script may have ended well, or changed its parsers' rules, before what follows.
        self.is_lost = False
        self._regions, self._steps = itertools.count(), 0
        # By id. They are kept so that no other value gets that id.
        self._spoiled: dict[int, Any] = {}
        # Functions that may be called at any time, each with the names that it uses.
        self._unseen: dict[ast.AST, tuple[Scope, set[str]]] = {}

    def evaluate(self, node: ast.expr | None, scope: Scope) -> Any:
        raise NotImplementedError

    def run_function(self, function: Function, call: Call) -> Any:
        raise NotImplementedError

    def step(self, count: int = 1) -> None:
        self._steps += count
        if self._steps > MOST_STEPS:
            raise Finished

    def doubt(self) -> None:
        self.region = (*self.region, next(self._regions))

    @contextlib.contextmanager
    def maybe(self, is_doubtful: bool = True) -> Iterator[None]:
        before = self.region
        if is_doubtful:
            self.doubt()
        yield
        self.region = before

    def bind(self, scope: Scope, name: str, value: Any) -> None:
        scope = scope.shared.get(name, scope)
        old, region = scope.names.get(name, (MISSING, self.region))
        if region[: len(self.region)] == self.region:
            scope.names[name] = value, self.region
        else:
            scope.names[name] = self.either([old, value]), region

    def either(self, values: list[Any]) -> Any:
        first = values[0]
        if all(v is first or (type(v) is type(first) and isinstance(v, str | Outside) and v == first) for v in values):
            return first
        return self.lose(*values)

    def fresh(self, value: Any) -> Any:
        return UNKNOWN if id(value) in self._spoiled and isinstance(value, list | dict) else value

    def is_plain(self, value: Any) -> bool:
        """Whether it is data that is known through and through."""
        self.step()
        if isinstance(self.fresh(value), list | tuple | dict):
            return all(map(self.is_plain, value.items() if isinstance(value, dict) else value))
        return isinstance(value, SCALARS)

    def lose(self, *values: Any) -> Any:
        """Code that cannot be followed has got hold of these: it may change them, add to them or call them."""
        for value in values:
            self.step()
            if isinstance(value, Handle):
                value.parser.is_open = True
                value.parser.is_sure &= not value.parser.resolves
                if value.exclusive:
                    value.exclusive.required = False
            elif isinstance(value, Option):
                value.is_read = False
            elif isinstance(value, Words):
                value.is_changed = True
            elif isinstance(value, Outside):
                self.argv.is_changed |= value.name == "sys"
            elif isinstance(value, Class):
                if not value.is_changed:
                    value.is_changed = True
                    self._lose_members(value)
            elif isinstance(value, Method | Super):
                self.lose(value.of if isinstance(value, Method) else value.instance)
            elif isinstance(value, Function) and id(value) not in self._spoiled:
                self._spoiled[id(value)] = value
                with self.maybe():
                    self.lose(self.run_function(value, Call("", [], {}, is_whole=False)))
            elif isinstance(value, Instance | Scope) and id(value) not in self._spoiled:
                self._spoiled[id(value)] = value
                scope = value.scope if isinstance(value, Instance) else value
                held = [each for each, _ in scope.names.values() if not isinstance(each, Function | Class | Scope)]
                self.lose(getattr(value, "handle", None), *held)
                if isinstance(value, Instance):
                    scope.names.update(dict.fromkeys(scope.names, (UNKNOWN, ())))
                    self._lose_members(value.of)
            elif isinstance(self.fresh(value), list | tuple | dict):
                self._spoiled[id(value)] = value
                for option in self.choosers.get(id(value), ()):
                    option.choices = None
                self.lose(*self.views.pop(id(value), ()), *(value.values() if isinstance(value, dict) else value))
        return UNKNOWN

    def lose_everything(self) -> None:
        """Code that cannot be read has run, and could reach whatever the modules hold."""
        held = [value for scope in self.modules.values() for value, _ in scope.names.values()]
        self.step(len(held))
        self.lose(*map(Handle, self.parsers), *(each for each in held if isinstance(each, list | dict | Instance)))
        for each in held:
            if isinstance(each, Class):
                self.lose(*(value for value, _ in each.scope.names.values() if isinstance(value, list | dict)))

    def lose_sight_of(self, function: Function) -> None:
        if function.node not in self._unseen:
            nodes = list(ast.walk(function.node))
            self.step(len(nodes) // 4)
            names = {node.id for node in nodes if isinstance(node, ast.Name)}
            self._unseen[function.node] = function.scope, names
            self._lose_named(function.scope, names, (list, dict))

    def _lose_members(self, of: Class) -> None:
        for each in of.lineage:
            for value, _ in list(each.scope.names.values()) if isinstance(each, Class) else ():
                if isinstance(value, Function):
                    self.lose_sight_of(value)
                elif isinstance(value, list | dict | Handle):
                    self.lose(value)

    def _lose_named(self, scope: Scope, names: set[str], kinds: tuple[type, ...]) -> None:
        held = (each.get(name) for each in scope.chain() for name in names & each.names.keys())
        self.lose(*(value for value in held if isinstance(value, kinds)))

    def new_parser(self, **keywords: Any) -> Parser:
        self.parsers.append(Parser(**keywords))
        return self.parsers[-1]

    def parse(self, parser: Parser, words: Any, is_strict: bool) -> Words:
        """Note that the parser reads these words, and give those that it leaves."""
        if words is None:
            words = Words(False, is_changed=self.argv.is_changed)
        if not isinstance(words, Words) or words.has_script:
            if self.is_plain(words):
                return Words(False, is_changed=True)
            words = Words(False, is_changed=True)
        self.step(len(parser.options) + len(self._unseen))
        for scope, names in list(self._unseen.values()):
            self._lose_named(scope, names, (Handle,))
        now = copy.copy(parser)
        now.options = list(parser.options)
        is_sure = parser.is_sure and not (self.region or self.is_lost or words.is_changed)
        self.parses.append(Parse(now, is_strict, is_sure, words.earlier))
        if (is_sure and is_strict) or len(self.parses) >= MOST_PARSES:
            raise Finished
        takes_more = parser.is_open or not parser.is_sure or any(option.is_positional for option in now.options)
        return Words(False, (*words.earlier, now), words.is_changed or takes_more)
