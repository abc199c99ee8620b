"""The value of an expression, as far as the source alone decides it."""

from __future__ import annotations

import ast
import dataclasses
import operator
import re
from typing import Any

from sm_launch.analysis.trace_state import State
from sm_launch.analysis.trace_values import (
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
    Super,
    Words,
    name_of,
)

_COMPARISONS: dict[type, Any] = {
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt,
    ast.GtE: operator.ge, ast.In: lambda a, b: a in b, ast.NotIn: lambda a, b: a not in b,
}  # fmt: skip
_CONSTANTS = {"argparse.REMAINDER": "...", "argparse.OPTIONAL": "?", "argparse.ONE_OR_MORE": "+"}
_PARSER_TEXTS = ("prog", "usage", "description", "epilog", "title")
MOST_CHARACTERS = 2000


def truth(value: Any) -> bool | None:
    if isinstance(value, Handle | Function):
        return True
    return bool(value) if isinstance(value, (*SCALARS, list, tuple, dict)) else None


class Expressions(State):
    def call(self, target: Any, call: Call) -> Any:
        raise NotImplementedError

    def assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        raise NotImplementedError

    def evaluate(self, node: ast.expr | None, scope: Scope) -> Any:
        self.step()
        return self.fresh(self._evaluate(node, scope)) if node else None

    def _evaluate(self, node: ast.expr, scope: Scope) -> Any:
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
        given = node.args
        pairs = [*zip([*given.posonlyargs, *given.args][::-1], given.defaults[::-1], strict=False)]
        pairs += [(arg, each) for arg, each in zip(given.kwonlyargs, given.kw_defaults, strict=True) if each]
        return Function(node, scope, {arg.arg: self.evaluate(default, scope) for arg, default in pairs})

    def attribute(self, owner: Any, name: str) -> Any:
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

    def _member(self, owner: Class | Instance | Super, name: str) -> Any:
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
        return (
            self.attribute(instance.handle, name)
            if instance and instance.handle and name != "__init__"
            else (Method(subject, name))
        )

    def compute(self, function: Any, *values: Any) -> Any:
        """One of Python's own pure functions, on known data."""
        is_long = any(isinstance(value, str) and len(value) > MOST_CHARACTERS for value in values)
        if is_long or not all(isinstance(value, slice) or self.is_plain(value) for value in values):
            return UNKNOWN
        try:
            result = function(*values)
            if isinstance(result, str | list | tuple):
                self.step(len(result) // 100)
                return (
                    result if len(result) <= (MOST_CHARACTERS if isinstance(result, str) else MOST_ITEMS) else UNKNOWN
                )
            return result
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            return UNKNOWN

    def _arguments(self, node: ast.Call, name: str, scope: Scope) -> Call:
        args, is_whole = self._items(node.args, scope)
        call = Call(name, args, {}, self.program.place(scope.path, node.lineno), is_whole)
        for keyword in node.keywords:
            value = self.evaluate(keyword.value, scope)
            call.is_whole &= bool(keyword.arg) or isinstance(value, dict)
            call.keywords.update({keyword.arg: value} if keyword.arg else value if isinstance(value, dict) else {})
        return call

    def _items(self, nodes: list[ast.expr], scope: Scope) -> tuple[list[Any], bool]:
        """Those up to the first whose position is unknown, and whether that is all."""
        items: list[Any] = []
        is_whole = True
        for node in nodes:
            more = self.evaluate(node.value, scope) if isinstance(node, ast.Starred) else [self.evaluate(node, scope)]
            is_whole &= isinstance(more, list | tuple) and len(items) < MOST_ITEMS
            if is_whole:
                items += map(self.fresh, more)
            else:
                self.lose(more)
        return items, is_whole

    def _combine(self, left: Any, sign: ast.operator, right: Any) -> Any:
        if isinstance(sign, ast.BitOr) and isinstance(left, Outside | Call | Class):
            return Call("Union", [left, right], {})
        if isinstance(sign, ast.Add) and self.is_plain([left, right]):
            return self.compute(operator.add, left, right)
        if isinstance(sign, ast.Mod) and isinstance(left, str) and not re.search(r"%[^sd]", left):
            return self.compute(operator.mod, left, right)
        return self.lose(*(each for each in (left, right) if not isinstance(each, Words)))

    def _compare(self, left: Any, sign: ast.cmpop, right: Any) -> Any:
        if isinstance(sign, ast.Is | ast.IsNot):
            is_known = right is None and (truth(left) is not None or isinstance(left, Words | Instance))
            return (left is None) == isinstance(sign, ast.Is) if is_known else UNKNOWN
        return self.compute(_COMPARISONS[type(sign)], left, self.spelled_out(right))

    def spelled_out(self, value: Any) -> Any:
        if not isinstance(value, Words):
            return value
        is_known = self.words is not None and not (value.is_changed or value.earlier)
        return [UNKNOWN] * value.has_script + list(self.words or ()) if is_known else UNKNOWN

    def _item(self, owner: Any, index: Any) -> Any:
        if isinstance(owner, Outside):
            return Call(owner.last, list(index) if isinstance(index, tuple) else [index], {})
        if isinstance(owner, Words) and owner.has_script and index == slice(1, None):
            return Words(False, is_changed=owner.is_changed)
        owner = self.spelled_out(owner)
        if isinstance(owner, str | list | tuple | dict) and isinstance(index, (*SCALARS, slice)):
            try:
                return owner[index]  # type: ignore[index]
            except (LookupError, TypeError, ValueError):
                return UNKNOWN
        return self.lose(owner)

    def _comprehension(self, node: ast.ListComp | ast.GeneratorExp | ast.SetComp | ast.DictComp, scope: Scope) -> Any:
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
