"""Following a call: into the script's own functions and classes, or to what is known of a library."""

from __future__ import annotations

import ast
import dataclasses
import re
from typing import Any

from sm_launch.analysis import parsers_argparse, parsers_click
from sm_launch.analysis.trace_expressions import Expressions
from sm_launch.analysis.trace_values import (
    MISSING,
    MOST_ITEMS,
    UNKNOWN,
    Call,
    Class,
    Function,
    Handle,
    Instance,
    Method,
    Outside,
    Scope,
    Words,
    name_of,
)

_PURE: dict[str, Any] = {
    "str": str,
    "sorted": sorted,
    "range": lambda *limits: list(range(*limits)[: MOST_ITEMS + 1]),
    "enumerate": lambda *given: list(enumerate(*given)),
    "zip": lambda *given: list(zip(*given, strict=False)),
}
_TEXT_METHODS = ("replace", "lower", "upper", "strip", "lstrip", "rstrip", "split", "startswith", "endswith", "join")
# These only look at their arguments.
_HARMLESS = re.compile(r"print|isinstance|hasattr|repr|logging\.\w+|(os\.path|shlex)\.\w+")
_DECLARING = re.compile(r"dataclasses\.(field|dataclass)|transformers\.(.*\.)?HfArg|(click|typer)\.[A-Z]\w+")
# These reach parsers that they are not handed.
_REACHING = re.compile(r"exec|eval|globals|locals|__import__|(importlib|runpy|pkgutil)\..*")
_EXITS = ("sys.exit", "exit", "quit", "os._exit", "SystemExit")
_SEE_THROUGH = re.compile(
    r"torch\..*\b(record|no_grad|inference_mode)|functools\.(lru_)?cache|click\.pass_(context|obj)|abc\.abstractmethod"
)


class Calls(Expressions):
    def call(self, target: Any, call: Call) -> Any:
        result = MISSING
        if isinstance(target, Function) and target.style == "wrapped":
            self.lose(dataclasses.replace(target))
        elif isinstance(target, Function):
            result = self.run_function(target, call)
        elif isinstance(target, Class):
            result = self._instantiate(target, call)
        elif isinstance(target, Outside):
            result = self._call_outside(target, call)
        elif isinstance(target, Method):
            result = self._call_method(target.of, target.name, call)
        elif isinstance(target, Handle):
            result = parsers_click.start(self, target, call)
        elif isinstance(target, Instance):
            result = self.call(self.attribute(target, "__call__"), call)
        return self.lose(*call.args, *call.keywords.values()) if result is MISSING else result

    def decorate(self, decorator: Any, subject: Any) -> Any:
        name = name_of(decorator)
        if isinstance(decorator, Function | Class | Instance | Method):
            # It may well put the subject in a registry.
            self.lose(decorator)
        if isinstance(subject, Class):
            is_dataclass = name == "dataclasses.dataclass"
            subject.is_dataclass |= is_dataclass
            subject.is_changed |= not is_dataclass
            return subject
        if not isinstance(subject, Function):
            return parsers_click.decorate(self, decorator, subject) or self.lose(subject)
        if name in ("staticmethod", "classmethod", "property") and not subject.style:
            return dataclasses.replace(subject, style=name)
        if _SEE_THROUGH.fullmatch(name):
            return subject
        if made := parsers_click.decorate(self, decorator, subject):
            return made
        self.lose_sight_of(subject)
        return dataclasses.replace(subject, style="wrapped")

    def parameters(self, function: Function, call: Call) -> Scope:
        scope, given = Scope(function.scope.path, function.scope), function.node.args
        args, keywords = [*function.bound, *call.args], dict(call.keywords)
        in_order = [*given.posonlyargs, *given.args]
        for position, arg in enumerate([*in_order, *given.kwonlyargs]):
            default = function.defaults.get(arg.arg, UNKNOWN) if call.is_whole else UNKNOWN
            is_placed = position < min(len(args), len(in_order))
            self.bind(scope, arg.arg, args[position] if is_placed else keywords.pop(arg.arg, default))
        if not call.is_whole:
            self.lose(*function.defaults.values())
        for collector, rest in ((given.vararg, tuple(args[len(in_order) :])), (given.kwarg, keywords)):
            if collector:
                self.bind(scope, collector.arg, rest if call.is_whole else self.lose(rest))
        return scope

    def _instantiate(self, of: Class, call: Call) -> Any:
        instance, lineage = Instance(Scope(of.scope.path), of), of.lineage
        own = {name for each in lineage if isinstance(each, Class) for name in each.scope.names}
        others = [each for each in lineage if not isinstance(each, Class)]
        if own & {"__new__", "__getattr__", "__getattribute__", "__setattr__"}:
            return MISSING
        if len(others) == 1 and parsers_argparse.is_parser(name_of(others[0])):
            is_sure = not (of.is_changed or parsers_argparse.changes_rules(own))
            instance.handle = Handle(self.new_parser(is_sure=is_sure), name_of(others[0]))
        self.call(self.attribute(instance, "__init__"), call)
        if "__post_init__" in own:
            self.lose(self.attribute(instance, "__post_init__"))
        return instance

    def _call_outside(self, target: Outside, call: Call) -> Any:
        name, first = target.name, call.get("", 0)
        if parsers_argparse.is_parser(name):
            return parsers_argparse.initialize(self, Handle(self.new_parser(), name), call)
        if name.startswith(("click.", "typer.")) and (made := parsers_click.make(self, call)) is not MISSING:
            return made
        if _DECLARING.fullmatch(name):
            return self.decorate(target, first) if isinstance(first, Class) else call
        if _SEE_THROUGH.fullmatch(name):
            return first if isinstance(first, Function) else target
        if name in _EXITS or name.startswith("os.exec"):
            self.is_lost |= name not in _EXITS or not (isinstance(first, str | int) and first)
        elif _REACHING.fullmatch(name):
            self.lose_everything()
            self.argv.is_changed |= name == "exec"
        elif name.endswith(("patch", "patch.object")):
            self.is_lost = True
        elif name == "dict" and call.is_whole and not call.args:
            return dict(call.keywords)
        elif call.is_whole and not call.keywords:
            if name == "len" and isinstance(sized := self.spelled_out(first), list | tuple | dict):
                return len(sized)
            if name in ("list", "tuple") and isinstance(first, list | tuple | dict):
                return list(first) if name == "list" else tuple(first)
            if name in _PURE and self.is_plain(call.args):
                return self.compute(_PURE[name], *call.args)
        return UNKNOWN if _HARMLESS.fullmatch(name) or name in ("len", "str") else MISSING

    def _call_method(self, owner: Any, name: str, call: Call) -> Any:
        if isinstance(owner, Instance) and name == "__init__":
            if owner.handle:
                return parsers_argparse.initialize(self, owner.handle, call)
            if all(isinstance(each, Class) for each in owner.of.lineage):
                return MISSING
        if isinstance(owner, Handle):
            library = parsers_click if owner.role in ("click", "typer") else parsers_argparse
            return library.method(self, owner, name, call)
        if isinstance(owner, str):
            is_format = name == "format" and ":" not in owner and not re.search(r"\{\d*[.\[]", owner)
            is_known = (is_format or name in _TEXT_METHODS) and call.is_whole and not call.keywords
            return self.compute(getattr(owner, name), *call.args) if is_known else UNKNOWN
        if isinstance(self.fresh(owner), dict) and name in ("items", "keys", "values"):
            self.views.setdefault(id(owner), [owner]).append(view := list(getattr(owner, name)()))
            return view
        if not (isinstance(owner, Words) and name in ("index", "count", "copy")):
            self.lose(owner)
        return MISSING

    def assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        if isinstance(target, ast.Name):
            self.bind(scope, target.id, value)
        elif isinstance(target, ast.Tuple | ast.List):
            fits = isinstance(self.fresh(value), list | tuple) and len(value) == len(target.elts)
            items = value if fits else [self.lose(value)] * len(target.elts)
            for each, item in zip(target.elts, items, strict=True):
                self.assign(each, item, scope)
        elif isinstance(target, ast.Starred):
            self.assign(target.value, self.lose(value), scope)
        elif isinstance(target, ast.Attribute):
            self._set(self.evaluate(target.value, scope), target.attr, value)
        elif isinstance(target, ast.Subscript):
            self.lose(self.evaluate(target.value, scope), value)

    def _set(self, owner: Any, name: str, value: Any) -> None:
        handle = owner.handle if isinstance(owner, Instance) else owner
        if isinstance(handle, Handle) and (handle is owner or parsers_argparse.changes_rules({name})):
            handle.parser.is_sure &= name in ("prog", "usage", "description", "epilog", "formatter_class", "dest")
        if isinstance(owner, Instance):
            is_inherited = any(isinstance(each, Class) and name in each.scope.names for each in owner.of.lineage)
            is_doubtful = is_inherited and self.region
            self.bind(owner.scope, name, self.lose(value) if is_doubtful else value)
        elif isinstance(owner, Scope):
            self.bind(owner, name, value)
        elif isinstance(owner, Outside):
            self.argv.is_changed |= (owner.name, name) == ("sys", "argv")
            self.is_lost |= owner.name.startswith(("argparse", "click")) or "Argument" in owner.name
            self.lose(value)
        elif not isinstance(owner, Function):
            self.lose(owner, value)
