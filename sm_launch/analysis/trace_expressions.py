"""The value of an expression, as far as the source decides it. Calls are followed into the script's own code."""

import ast
import dataclasses
import operator
import re
from collections.abc import Callable

from sm_launch.analysis import parsers_argparse, parsers_click
from sm_launch.analysis.program import parameters
from sm_launch.analysis.trace_state import (
    MISSING,
    MOST_ITEMS,
    SCALARS,
    UNKNOWN,
    Call,
    Class,
    Function,
    Handle,
    Instance,
    Method,
    Outside,
    Scope,
    State,
    Super,
    Words,
    name_of,
)

_Comprehension = ast.ListComp | ast.GeneratorExp | ast.SetComp | ast.DictComp
_COMPARISONS: dict[type, Callable[..., object]] = {
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt,
    ast.GtE: operator.ge, ast.In: lambda a, b: a in b, ast.NotIn: lambda a, b: a not in b,
}  # fmt: skip
_CONSTANTS = {"argparse.REMAINDER": "...", "argparse.OPTIONAL": "?", "argparse.ONE_OR_MORE": "+"}
_PARSER_TEXTS = ("prog", "usage", "description", "epilog", "title")
_PURE: dict[str, Callable[..., object]] = {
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
MOST_CHARACTERS = 2000


def truth(value: object) -> bool | None:
    if isinstance(value, Handle | Function):
        return True
    return bool(value) if isinstance(value, (*SCALARS, list, tuple, dict)) else None


class Expressions(State):
    def evaluate(self, node: ast.expr | None, scope: Scope) -> object:
        self.step()
        return self.fresh(self._evaluate(node, scope)) if node else None

    def _evaluate(self, node: ast.expr, scope: Scope) -> object:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                found = (each.get(name) for each in scope.chain() if each is scope or not each.is_class)
                return next((value for value in found if value is not MISSING), Outside(name))
            case ast.Attribute(owner, name):
                return self.attribute(self.evaluate(owner, scope), name)
            case ast.Call():
                target = self.evaluate(node.func, scope)
                if name_of(target) == "super":
                    return self.evaluate(ast.Name("super()"), scope)
                return self.call(target, self._arguments(node, name_of(target), scope))
            case ast.List(elements) | ast.Tuple(elements) | ast.Set(elements):
                items, is_whole = self._items(elements, scope)
                return (tuple(items) if isinstance(node, ast.Tuple) else items) if is_whole else self.lose(*items)
            case ast.Dict(key_nodes, value_nodes):
                keys = [self.evaluate(key, scope) if key else UNKNOWN for key in key_nodes]
                items = [self.evaluate(item, scope) for item in value_nodes]
                is_known = all(isinstance(key, SCALARS) for key in keys)
                return dict(zip(keys, items, strict=True)) if is_known else self.lose(*keys, *items)
            case ast.JoinedStr(parts):
                texts = [self.evaluate(part, scope) for part in parts]
                return self.compute(lambda *each: "".join(each), *texts)
            case ast.FormattedValue(inner, conversion, layout):
                item = self.evaluate(inner, scope)
                return self.compute(str, item) if conversion == -1 and not layout else UNKNOWN
            case ast.BinOp(left, sign, right):
                return self._combine(self.evaluate(left, scope), sign, self.evaluate(right, scope))
            case ast.UnaryOp(sign, operand):
                item = self.evaluate(operand, scope)
                if isinstance(sign, ast.Not):
                    return UNKNOWN if truth(item) is None else not truth(item)
                return self.compute(operator.neg, item) if isinstance(sign, ast.USub) else UNKNOWN
            case ast.Compare(left, [sign], [right]):
                return self._compare(self.evaluate(left, scope), sign, self.evaluate(right, scope))
            case ast.BoolOp(sign, [first, *rest]):
                item = self.evaluate(first, scope)
                if not rest or truth(item) is isinstance(sign, ast.Or):
                    return item
                with self.maybe(truth(item) is None):
                    other = self.evaluate(ast.BoolOp(sign, rest), scope)
                return self.lose(item, other) if truth(item) is None else other
            case ast.IfExp(test, yes, no):
                holds = truth(self.evaluate(test, scope))
                if holds is not None:
                    return self.evaluate(yes if holds else no, scope)
                with self.maybe():
                    return self.either([self.evaluate(yes, scope), self.evaluate(no, scope)])
            case ast.Subscript(owner, index):
                return self._item(self.evaluate(owner, scope), self.evaluate(index, scope))
            case ast.Slice(lower, upper, step):
                return self.compute(slice, *(self.evaluate(each, scope) for each in (lower, upper, step)))
            case ast.Lambda():
                return self.function(node, scope)
            case ast.NamedExpr(name_node, inner):
                self.assign(name_node, item := self.evaluate(inner, scope), scope)
                return item
            case ast.ListComp() | ast.GeneratorExp() | ast.SetComp() | ast.DictComp():
                return self._comprehension(node, Scope(scope.path, scope))
        with self.maybe():
            inside = (child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr))
            return self.lose(*(self.evaluate(child, scope) for child in inside))

    def function(self, node: ast.FunctionDef | ast.Lambda, scope: Scope) -> Function:
        defaults = {arg.arg: self.evaluate(each, scope) for arg, each in parameters(node.args).items() if each}
        return Function(node, scope, defaults)

    def attribute(self, owner: object, name: str) -> object:
        if isinstance(owner, Outside):
            dotted = f"{owner.name}.{name}"
            return self.argv if dotted == "sys.argv" else _CONSTANTS.get(dotted, Outside(dotted))
        if isinstance(owner, Scope):
            return UNKNOWN if owner.get(name) is MISSING else owner.get(name)
        if isinstance(owner, Class | Instance | Super):
            return self._member(owner, name)
        if isinstance(owner, Handle):
            owner.parser.is_sure &= not name.startswith("_")
            if name in _PARSER_TEXTS:
                return UNKNOWN
        return Method(owner, name) if owner is not UNKNOWN else UNKNOWN

    def _member(self, owner: Class | Instance | Super, name: str) -> object:
        subject = owner.instance if isinstance(owner, Super) else owner
        instance, of = (subject, subject.of) if isinstance(subject, Instance) else (None, subject)
        if owner is instance and instance.scope.get(name) is not MISSING:
            return instance.scope.get(name)
        lineage = of.lineage
        if isinstance(owner, Super) and owner.after in lineage:
            lineage = lineage[lineage.index(owner.after) + 1 :]
        for each in lineage:
            if not isinstance(each, Class) or (value := each.scope.get(name)) is MISSING:
                continue
            if not isinstance(value, Function):
                # A dataclass, an Enum or a library's base class makes something else of it.
                is_made_over = of.is_changed or any(not isinstance(c, Class) or c.is_dataclass for c in lineage)
                return self.lose(value) if is_made_over else value
            first = of if value.style == "classmethod" else None if value.style == "staticmethod" else instance
            method = dataclasses.replace(value, owner=each, bound=(first,) if first else ())
            return self.call(method, Call("", [], {})) if value.style == "property" else method
        if instance and instance.handle and name != "__init__":
            return self.attribute(instance.handle, name)
        return Method(subject, name)

    def compute(self, function: Callable[..., object], *values: object) -> object:
        """Call one of Python's own pure functions, if its arguments are known and small."""
        is_long = any(isinstance(value, str) and len(value) > MOST_CHARACTERS for value in values)
        if is_long or not all(isinstance(value, slice) or self.is_plain(value) for value in values):
            return UNKNOWN
        try:
            result = function(*values)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            return UNKNOWN
        if not isinstance(result, str | list | tuple):
            return result
        self.step(len(result) // 100)
        return result if len(result) <= (MOST_CHARACTERS if isinstance(result, str) else MOST_ITEMS) else UNKNOWN

    def _arguments(self, node: ast.Call, name: str, scope: Scope) -> Call:
        args, is_whole = self._items(node.args, scope)
        call = Call(name, args, {}, self.program.place(scope.path, node.lineno), is_whole)
        for keyword in node.keywords:
            value = self.evaluate(keyword.value, scope)
            call.is_whole &= bool(keyword.arg) or isinstance(value, dict)
            call.keywords.update({keyword.arg: value} if keyword.arg else value if isinstance(value, dict) else {})
        return call

    def _items(self, nodes: list[ast.expr], scope: Scope) -> tuple[list[object], bool]:
        """The values up to the first whose position is unknown, and whether they are all that there are."""
        items: list[object] = []
        is_whole = True
        for node in nodes:
            more = self.evaluate(node.value, scope) if isinstance(node, ast.Starred) else [self.evaluate(node, scope)]
            if is_whole and isinstance(more, list | tuple) and len(items) < MOST_ITEMS:
                items += map(self.fresh, more)
            else:
                is_whole = False
                self.lose(more)
        return items, is_whole

    def _combine(self, left: object, sign: ast.operator, right: object) -> object:
        if isinstance(sign, ast.BitOr) and isinstance(left, Outside | Call | Class):
            return Call("Union", [left, right], {})
        if isinstance(sign, ast.Add) and self.is_plain([left, right]):
            return self.compute(operator.add, left, right)
        if isinstance(sign, ast.Mod) and isinstance(left, str) and not re.search(r"%[^sd]", left):
            return self.compute(operator.mod, left, right)
        return self.lose(*(each for each in (left, right) if not isinstance(each, Words)))

    def _compare(self, left: object, sign: ast.cmpop, right: object) -> object:
        if isinstance(sign, ast.Is | ast.IsNot):
            is_known = right is None and (truth(left) is not None or isinstance(left, Words | Instance))
            return (left is None) == isinstance(sign, ast.Is) if is_known else UNKNOWN
        return self.compute(_COMPARISONS[type(sign)], left, self.spelled_out(right))

    def spelled_out(self, value: object) -> object:
        if not isinstance(value, Words):
            return value
        if self.words is None or value.is_changed or value.earlier:
            return UNKNOWN
        return [UNKNOWN, *self.words] if value.has_script else list(self.words)

    def _item(self, owner: object, index: object) -> object:
        if isinstance(owner, Outside):
            return Call(owner.name.rpartition(".")[2], list(index) if isinstance(index, tuple) else [index], {})
        if isinstance(owner, Words) and owner.has_script and index == slice(1, None):
            return Words(False, is_changed=owner.is_changed)
        owner = self.spelled_out(owner)
        if isinstance(owner, str | list | tuple | dict) and isinstance(index, (*SCALARS, slice)):
            try:
                return owner[index]  # type: ignore[index]
            except (LookupError, TypeError, ValueError):
                return UNKNOWN
        return self.lose(owner)

    def _comprehension(self, node: _Comprehension, scope: Scope) -> object:
        parts = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        source = self.evaluate(node.generators[0].iter, scope)
        if isinstance(node, ast.ListComp) and len(node.generators) == 1 and isinstance(source, list | tuple | dict):
            items, is_whole = [], True
            for item in list(source):
                self.assign(node.generators[0].target, item, scope)
                tests = [truth(self.evaluate(test, scope)) for test in node.generators[0].ifs]
                if False not in tests:
                    is_whole &= all(tests)
                    with self.maybe(not all(tests)):
                        items.append(self.evaluate(node.elt, scope))
            return items if is_whole else self.lose(*items)
        with self.maybe():
            for loop in node.generators:
                source = source if loop is node.generators[0] else self.evaluate(loop.iter, scope)
                self.assign(loop.target, UNKNOWN if isinstance(source, Words) else self.lose(source), scope)
                self.lose(*(self.evaluate(test, scope) for test in loop.ifs))
            return self.lose(*(self.evaluate(part, scope) for part in parts))

    def call(self, target: object, call: Call) -> object:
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

    def decorate(self, decorator: object, subject: object) -> object:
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

    def _instantiate(self, of: Class, call: Call) -> object:
        instance, lineage = Instance(Scope(of.scope.path), of), of.lineage
        own = {name for each in lineage if isinstance(each, Class) for name in each.scope.names}
        others = [each for each in lineage if not isinstance(each, Class)]
        if own & {"__new__", "__getattr__", "__getattribute__", "__setattr__"}:
            return MISSING
        if len(others) == 1 and parsers_argparse.is_parser(name_of(others[0])):
            instance.handle = Handle(self.new_parser(), name_of(others[0]))
            instance.handle.parser.is_sure = not (of.is_changed or parsers_argparse.changes_rules(own))
        self.call(self.attribute(instance, "__init__"), call)
        if "__post_init__" in own:
            self.lose(self.attribute(instance, "__post_init__"))
        return instance

    def _call_outside(self, target: Outside, call: Call) -> object:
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

    def _call_method(self, owner: object, name: str, call: Call) -> object:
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

    def assign(self, target: ast.expr, value: object, scope: Scope) -> None:
        if isinstance(target, ast.Name):
            self.bind(scope, target.id, value)
        elif isinstance(target, ast.Tuple | ast.List):
            items = self.fresh(value)
            if not (isinstance(items, list | tuple) and len(items) == len(target.elts)):
                items = [self.lose(value)] * len(target.elts)
            for each, item in zip(target.elts, items, strict=True):
                self.assign(each, item, scope)
        elif isinstance(target, ast.Starred):
            self.assign(target.value, self.lose(value), scope)
        elif isinstance(target, ast.Attribute):
            self._set(self.evaluate(target.value, scope), target.attr, value)
        elif isinstance(target, ast.Subscript):
            self.lose(self.evaluate(target.value, scope), value)

    def _set(self, owner: object, name: str, value: object) -> None:
        handle = owner.handle if isinstance(owner, Instance) else owner
        if isinstance(handle, Handle) and (handle is owner or parsers_argparse.changes_rules({name})):
            handle.parser.is_sure &= name in ("prog", "usage", "description", "epilog", "formatter_class", "dest")
        if isinstance(owner, Instance):
            is_doubtful = owner.of.defines(name) and self.region
            self.bind(owner.scope, name, self.lose(value) if is_doubtful else value)
        elif isinstance(owner, Scope):
            self.bind(owner, name, value)
        elif isinstance(owner, Outside):
            self.argv.is_changed |= (owner.name, name) == ("sys", "argv")
            self.is_lost |= owner.name.startswith(("argparse", "click")) or "Argument" in owner.name
            self.lose(value)
        elif not isinstance(owner, Function):
            self.lose(owner, value)
