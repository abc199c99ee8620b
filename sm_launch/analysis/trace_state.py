"""What names stand for while a script is traced, and how the trace forgets what unread code may have changed.

Constants, lists and dicts stand for themselves.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sm_launch.analysis.parsers import Exclusive, Option, Parse, Parser
from sm_launch.analysis.program import Program
from sm_launch.analysis.training_arguments import Release

# The undecided branches that the trace is in. Code in the empty region runs for certain.
Region = tuple[int, ...]
UNKNOWN, MISSING = object(), object()
SCALARS = (str, int, float, type(None))
MOST_ITEMS = 500
MOST_STEPS = 60_000
MOST_PARSES = 20


@dataclass(frozen=True)
class Outside:
    """A built-in, or something from outside the source folder, by its dotted name."""

    name: str


@dataclass(eq=False)
class Call:
    """A call's arguments. As a value it is a declaration, such as ``field(default=1)`` or ``Optional[int]``."""

    name: str
    args: list[object]
    keywords: dict[str, object]
    place: str = ""
    # False if there are further arguments, from a ``*`` or ``**`` that could not be read.
    is_whole: bool = True

    def get(self, keyword: str, position: int | None = None, default: object = None) -> object:
        if position is not None and position < len(self.args):
            return self.args[position]
        return self.keywords.get(keyword, default if self.is_whole else UNKNOWN)


@dataclass(eq=False)
class Scope:
    """A module, or the inside of a function, a class or an instance."""

    path: Path
    parent: Scope | None = None
    names: dict[str, tuple[object, Region]] = field(default_factory=dict)
    annotations: dict[str, ast.AnnAssign] = field(default_factory=dict)
    # Names that ``global`` or ``nonlocal`` sends elsewhere.
    shared: dict[str, Scope] = field(default_factory=dict)
    is_class: bool = False

    def get(self, name: str) -> object:
        return self.names.get(name, (MISSING,))[0]

    def chain(self) -> list[Scope]:
        return [self, *(self.parent.chain() if self.parent else ())]


@dataclass(eq=False)
class Function:
    node: ast.FunctionDef | ast.Lambda
    scope: Scope
    defaults: dict[str, object]
    owner: Class | None = None
    bound: tuple[object, ...] = ()
    # "staticmethod", "classmethod", "property", or "wrapped" by a decorator that could not be read.
    style: str = ""
    # The options that click's decorators have put on it.
    options: tuple[Option | None, ...] = ()


@dataclass(eq=False)
class Class:
    scope: Scope
    bases: list[object] = field(default_factory=list)
    is_dataclass: bool = False
    is_changed: bool = False

    @functools.cached_property
    def lineage(self) -> list[object]:
        """Itself and its ancestors, each before its own bases."""
        found: list[object] = [self]
        for base in self.bases:
            more = base.lineage if isinstance(base, Class) else [base]
            later = set(map(id, more))
            found = [each for each in found if id(each) not in later] + more
        return found

    def defines(self, name: str) -> bool:
        return any(isinstance(each, Class) and name in each.scope.names for each in self.lineage)


@dataclass(eq=False)
class Instance:
    scope: Scope
    of: Class
    # Set if the class is a subclass of a parser.
    handle: Handle | None = None


@dataclass(eq=False)
class Super:
    instance: Instance
    after: Class


@dataclass(eq=False)
class Handle:
    """A parser or one of its groups, a command of click's, or an application of typer's."""

    parser: Parser
    # It is "click", "typer" or the dotted name of the parser's class.
    role: str = "argparse.ArgumentParser"
    exclusive: Exclusive | None = None
    is_strict: bool = True
    commands: int = 0


@dataclass(eq=False)
class Method:
    of: object
    name: str


@dataclass(eq=False)
class Words:
    """``sys.argv``, a part of it, or what ``parse_known_args`` left of it."""

    has_script: bool
    earlier: tuple[Parser, ...] = ()
    is_changed: bool = False


def name_of(value: object) -> str:
    return value.name if isinstance(value, Outside | Call) else ""


def without_none(annotation: object) -> object:
    if isinstance(annotation, Call) and annotation.name in ("Optional", "Union"):
        others = [each for each in annotation.args if each is not None]
        return others[0] if len(others) == 1 else UNKNOWN
    return annotation


class Finished(Exception):
    """A parser has had the last word on the options, or the trace has run out of steps."""


class State:
    def __init__(self, program: Program, words: Sequence[str] | None, release: Release) -> None:
        self.program, self.words, self.release = program, words, release
        self.argv = Words(has_script=True)
        self.parsers: list[Parser] = []
        self.parses: list[Parse] = []
        self.modules: dict[Path, Scope] = {}
        # Options by the id of the list of their choices, because argparse sees what is added to that list later.
        self.choosers: dict[int, list[Option]] = {}
        # By a dict's id, the dict and the results of its ``keys()`` and the like, which change when it does.
        self.views: dict[int, list[object]] = {}
        self.region: Region = ()
        # Once set, the script may have ended well, or changed its parsers' rules, before what follows.
        self.is_lost = False
        self._regions, self._steps = itertools.count(), 0
        # The values that unread code may have changed, by id. They are kept so that no other value gets that id.
        self._spoiled: dict[int, object] = {}
        # Functions that may be called at any time, each with the names that it uses.
        self._unseen: dict[ast.AST, tuple[Scope, set[str]]] = {}

    def evaluate(self, node: ast.expr | None, scope: Scope) -> object:
        raise NotImplementedError

    def run_function(self, function: Function, call: Call) -> object:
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

    def bind(self, scope: Scope, name: str, value: object) -> None:
        scope = scope.shared.get(name, scope)
        old, region = scope.names.get(name, (MISSING, self.region))
        if region[: len(self.region)] == self.region:
            scope.names[name] = value, self.region
        else:
            scope.names[name] = self.either([old, value]), region

    def either(self, values: list[object]) -> object:
        """The value on which all branches agree, or else ``UNKNOWN``."""
        first = values[0]
        if all(v is first or (type(v) is type(first) and isinstance(v, str | Outside) and v == first) for v in values):
            return first
        return self.lose(*values)

    def fresh(self, value: object) -> object:
        """The value, unless it is a list or a dict that unread code may have changed."""
        return UNKNOWN if id(value) in self._spoiled and isinstance(value, list | dict) else value

    def is_plain(self, value: object) -> bool:
        """Whether it is data that is known through and through."""
        self.step()
        if isinstance(value := self.fresh(value), list | tuple | dict):
            return all(map(self.is_plain, value.items() if isinstance(value, dict) else value))
        return isinstance(value, SCALARS)

    def lose(self, *values: object) -> object:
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
            elif isinstance(value, list | tuple | dict) and self.fresh(value) is value:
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

    def new_parser(self) -> Parser:
        self.parsers.append(Parser())
        return self.parsers[-1]

    def parse(self, parser: Parser, words: object, is_strict: bool) -> Words:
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
        takes_more = parser.is_open or not parser.is_sure or parser.has_positionals
        return Words(False, (*words.earlier, now), words.is_changed or takes_more)
