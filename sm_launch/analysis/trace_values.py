"""What names stand for while a script is traced. Constants, lists and dicts stand for themselves."""

from __future__ import annotations

import ast
import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sm_launch.analysis.parsers import Exclusive, Option, Parser

# The undecided branches that the trace is in. Code in the empty region runs for certain.
Region = tuple[int, ...]
UNKNOWN: Any = type("Unknown", (), {})()
MISSING: Any = type("Missing", (), {})()
SCALARS = (str, int, float, type(None))
MOST_ITEMS = 500


@dataclass(frozen=True)
class Outside:
    """A built-in, or something from outside the source folder, by its dotted name."""

    name: str

    @property
    def last(self) -> str:
        return self.name.rpartition(".")[2]


@dataclass(eq=False)
class Call:
    """A call's arguments. As a value it is a declaration, such as ``field(default=1)`` or ``Optional[int]``."""

    name: str
    args: list[Any]
    keywords: dict[str, Any]
    place: str = ""
    # False if there are further arguments, from a ``*`` or ``**`` that could not be read.
    is_whole: bool = True

    def get(self, keyword: str, position: int | None = None, default: Any = None) -> Any:
        if position is not None and position < len(self.args):
            return self.args[position]
        return self.keywords.get(keyword, default if self.is_whole else UNKNOWN)


@dataclass(eq=False)
class Scope:
    """A module, or the inside of a function, a class or an instance."""

    path: Path
    parent: Scope | None = None
    names: dict[str, tuple[Any, Region]] = field(default_factory=dict)
    annotations: dict[str, ast.AnnAssign] = field(default_factory=dict)
    # Names that ``global`` or ``nonlocal`` sends elsewhere.
    shared: dict[str, Scope] = field(default_factory=dict)
    is_class: bool = False

    def get(self, name: str) -> Any:
        return self.names.get(name, (MISSING,))[0]

    def chain(self) -> list[Scope]:
        return [self, *(self.parent.chain() if self.parent else ())]


@dataclass(eq=False)
class Function:
    node: ast.FunctionDef | ast.Lambda
    scope: Scope
    defaults: dict[str, Any]
    owner: Class | None = None
    bound: tuple[Any, ...] = ()
    # "staticmethod", "classmethod", "property", or "wrapped" by a decorator that could not be read.
    style: str = ""
    # Those of click's decorators.
    options: tuple[Option | None, ...] = ()


@dataclass(eq=False)
class Class:
    scope: Scope
    bases: list[Any] = field(default_factory=list)
    is_dataclass: bool = False
    is_changed: bool = False

    @functools.cached_property
    def lineage(self) -> list[Any]:
        """Itself and its ancestors, each before its own bases."""
        found: list[Any] = [self]
        for base in self.bases:
            more = base.lineage if isinstance(base, Class) else [base]
            later = set(map(id, more))
            found = [each for each in found if id(each) not in later] + more
        return found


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
    role: str = "parser"
    exclusive: Exclusive | None = None
    is_strict: bool = True
    commands: int = 0


@dataclass(eq=False)
class Method:
    of: Any
    name: str


@dataclass(eq=False)
class Words:
    """``sys.argv``, a part of it, or what ``parse_known_args`` left of it."""

    has_script: bool
    earlier: tuple[Parser, ...] = ()
    is_changed: bool = False


def name_of(value: Any) -> str:
    return value.name if isinstance(value, Outside | Call) else ""
