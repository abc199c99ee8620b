"""Which parts of a program may run with a job's options, and which of them depend on the worker's rank.

Functions and attributes are matched by name alone. That is enough to choose how to start a script, and no ground for an
error.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from sm_launch.analysis.parsers import dest_of
from sm_launch.analysis.program import FUNCTIONS, Program, argument, last_name, parameters, text_of
from sm_launch.entry_points.shared.arguments import FALSE_WORDS, Value, typed

RANK_VARIABLES = frozenset({"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"})
# How torch, Transformers, Accelerate, TRL and Lightning tell a worker its place.
_RANK_ATTRIBUTES = frozenset(
    """local_rank global_rank world_size get_rank get_world_size is_initialized is_torchelastic_launched process_index
    local_process_index num_processes is_main_process is_local_main_process is_world_process_zero is_local_process_zero
    is_global_zero should_save distributed_type parallel_mode get_kbit_device_map""".split()
)
_UNKNOWN = ast.expr()
_MOST_STEPS, _MOST_DEPTH = 100, 12


class Site(NamedTuple):
    path: Path
    node: ast.AST
    # The function, class or module whose names the node sees.
    scope: ast.AST
    # False under a condition that cannot be told from here.
    is_sure: bool = True
    # True under a condition on the rank, or on whether there is one.
    by_rank: bool = False

    def at(self, node: ast.AST) -> Site:
        return Site(self.path, node, self.scope, self.is_sure, self.by_rank)


class Reachability:
    def __init__(self, program: Program, options: Mapping[str, Value]) -> None:
        self._program = program
        self._given = {dest_of(key): value for key, value in options.items() if value is not None}
        # What a name may stand for, by its scope and itself. Attributes and functions' results have no scope.
        self._bound: dict[tuple[ast.AST | None, str], list[Site]] = defaultdict(list)
        self._definitions: dict[str, list[Site]] = defaultdict(list)
        self._imported_as: dict[str, str] = {}
        self._truths: dict[ast.AST, bool | None] = {}
        self._parents: dict[ast.AST, ast.AST] = {}
        self._rank_attributes = set(_RANK_ATTRIBUTES)
        # With these a program may take its options' values from elsewhere, such as a file.
        self._defaults_hold = not program.names & {"set_defaults", "setattr"}
        for path, tree in program.trees.items():
            self._index(path, tree)

    def sites(self) -> Iterator[Site]:
        """Each node that may run. A function or class does if code that may run names it, or if it is decorated."""
        stack = [Site(path, tree, tree) for path, tree in reversed(self._program.trees.items())]
        stack += [site._replace(scope=site.node) for site in self._definitions["_mp_fn"]]
        entered: set[tuple[ast.AST, bool, bool]] = set()
        while stack:
            site = stack.pop()
            yield site
            node, called = site.node, []
            if isinstance(node, ast.Name | ast.Attribute):
                called = self._definitions.get(self._imported_as.get(last_name(node), last_name(node)), [])
            elif isinstance(node, (*FUNCTIONS, ast.ClassDef)) and node is not site.scope:
                if node.decorator_list or isinstance(site.scope, ast.ClassDef):
                    is_sure = site.is_sure and site.path == self._program.script
                    stack.append(site._replace(scope=node, is_sure=is_sure))
                continue
            for each in called:
                if (each.node, site.is_sure, site.by_rank) not in entered:
                    entered.add((each.node, site.is_sure, site.by_rank))
                    stack.append(Site(each.path, each.node, each.node, site.is_sure, site.by_rank))
            stack += reversed(list(self._children(site)))

    def values(self, site: Site, depth: int = 0) -> list[ast.AST]:
        """The expressions that this one may stand for, with names and options looked up."""
        found: list[ast.AST] = []
        waiting, seen = [site], {site.node: site}
        for each in waiting:
            sources = self._alternatives(each, depth)
            if len(seen) + len(sources) > _MOST_STEPS:
                return [*found, _UNKNOWN]
            if not sources:
                found.append(each.node)
            waiting += [seen.setdefault(more.node, more) for more in sources if more.node not in seen]
        return found or [_UNKNOWN]

    def depends_on_rank(self, site: Site) -> bool:
        waiting, seen = [site], {site.node: site}
        for each in waiting:
            node = each.node
            if text_of(node) in RANK_VARIABLES:
                return True
            if isinstance(node, ast.Attribute | ast.Call) and last_name(node) in self._rank_attributes:
                return True
            if len(seen) < _MOST_STEPS:
                # An attribute's owner is not followed, because it may hold the rank beside much else.
                inside = [] if isinstance(node, ast.Attribute) else map(each.at, ast.iter_child_nodes(node))
                sources = [*inside, *self._sources(each)[:_MOST_STEPS]]
                waiting += [seen.setdefault(more.node, more) for more in sources if more.node not in seen]
        return False

    def _alternatives(self, site: Site, depth: int) -> list[Site]:
        node = site.node
        if isinstance(node, ast.IfExp):
            truth = self._truth(site.at(node.test), depth + 1)
            return [site.at(each) for each, when in ((node.body, True), (node.orelse, False)) if truth in (when, None)]
        if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.Or):
            return [site.at(each) for each in node.values]
        if isinstance(node, ast.Call) and last_name(node) in ("get", "getenv", "getattr", "pop") and node.args[1:]:
            return [site.at(node.args[-1]), site.at(_UNKNOWN)]
        return self._sources(site)

    def _children(self, site: Site) -> Iterator[Site]:
        node = site.node
        if isinstance(node, ast.If | ast.IfExp):
            yield site.at(node.test)
            truth, inner = self._truth(site.at(node.test)), self._under(site, node.test)
            for branch, when in ((node.body, True), (node.orelse, False)):
                if truth in (when, None):
                    yield from self._block(inner, branch if isinstance(branch, list) else [branch])
        else:
            yield from self._block(site, ast.iter_child_nodes(node))

    def _block(self, site: Site, nodes: Iterable[ast.AST]) -> Iterator[Site]:
        for node in nodes:
            yield site.at(node)
            if isinstance(node, ast.If) and isinstance(node.body[-1], ast.Return):
                # After an early return, the rest of the block is in effect the else branch.
                if self._truth(site.at(node.test)):
                    return
                site = self._under(site, node.test)

    def _under(self, site: Site, test: ast.expr) -> Site:
        if self._truth(site.at(test)) is not None:
            return site
        return site._replace(is_sure=False, by_rank=site.by_rank or self.depends_on_rank(site.at(test)))

    def _truth(self, site: Site, depth: int = 0) -> bool | None:
        """Whether a condition holds, or None if that cannot be told."""
        if site.node not in self._truths and depth <= _MOST_DEPTH:
            # A condition may depend on itself.
            self._truths[site.node] = None
            self._truths[site.node] = self._evaluate(site, depth)
        return self._truths.get(site.node)

    def _evaluate(self, site: Site, depth: int) -> bool | None:
        match site.node:
            case ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]):
                return site.path == self._program.script
            case ast.UnaryOp(ast.Not(), operand):
                truth = self._truth(site.at(operand), depth + 1)
                return None if truth is None else not truth
            case ast.BoolOp(op, operands):
                truths, deciding = {self._truth(site.at(each), depth + 1) for each in operands}, isinstance(op, ast.Or)
                return deciding if deciding in truths else None if None in truths else not deciding
            case ast.Compare(left, [ast.Eq() | ast.NotEq() | ast.Is() | ast.IsNot() as op], [ast.Constant(right)]):
                if known := self._constant(site.at(left), depth):
                    is_same = known.value == right or str(known.value) == str(right)
                    return is_same == isinstance(op, ast.Eq | ast.Is)
                return None
        known = self._constant(site, depth)
        # The script's parser may or may not turn "no" into False.
        if not known or (isinstance(known.value, str) and known.value.lower() in FALSE_WORDS):
            return None
        return bool(known.value)

    def _constant(self, site: Site, depth: int) -> ast.Constant | None:
        first, *others = self.values(site, depth + 1)
        return first if isinstance(first, ast.Constant) and not others else None

    def _sources(self, site: Site) -> list[Site]:
        """What a name, an attribute or a call of the program's own function was given."""
        if isinstance(site.node, ast.Attribute | ast.Call):
            return self._bound.get((None, last_name(site.node)), [])
        if not isinstance(site.node, ast.Name):
            return []
        scope: ast.AST | None = site.scope
        while scope and (scope, site.node.id) not in self._bound:
            scope = self._parents.get(scope)
        return self._bound.get((scope, site.node.id), [])

    def _index(self, path: Path, tree: ast.Module) -> None:
        stack = [Site(path, tree, tree)]
        assigned: dict[ast.AST, ast.expr] = {}
        for site in stack:
            node, scope = site.node, site.scope
            if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr) and node.value:
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    # A part of what is unpacked is not known, but depends on all that the whole does.
                    assigned.update(dict.fromkeys(getattr(target, "elts", ()), ast.Starred(node.value)))
                    assigned[target] = node.value
            elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
                self._bind(site, assigned.get(node, _UNKNOWN))
            elif isinstance(node, ast.Global | ast.Nonlocal):
                for name in node.names:
                    self._bound[tree if isinstance(node, ast.Global) else self._parents.get(scope), name].append(site)
            elif isinstance(node, ast.Return) and node.value and isinstance(scope, FUNCTIONS):
                self._bound[None, scope.name].append(site.at(node.value))
            elif isinstance(node, ast.alias) and node.asname:
                self._imported_as[node.asname] = node.name
            elif isinstance(node, ast.Call) and last_name(node) == "add_argument":
                self._declare(site, node)
            elif isinstance(node, (*FUNCTIONS, ast.ClassDef)):
                if not isinstance(scope, ast.ClassDef):
                    self._definitions[node.name].append(site)
                self._parents[node], scope = scope, node
                if isinstance(node, FUNCTIONS):
                    self._bind_parameters(site, node)
            stack += [Site(path, child, scope) for child in ast.iter_child_nodes(node)]

    def _bind(self, site: Site, value: ast.expr) -> None:
        name = last_name(site.node)
        if isinstance(site.node, ast.Attribute):
            # The object may have come with another value.
            self._bound[None, name] += [site.at(value), site.at(_UNKNOWN)]
        elif isinstance(site.scope, ast.ClassDef):
            if isinstance(value, ast.Call) and last_name(value) == "field":
                value = argument(value, "default") or _UNKNOWN
            self._bound[None, name] += map(site.at, self._option(name) or [value, _UNKNOWN])
        else:
            self._bound[site.scope, name].append(site.at(value))
            if isinstance(site.scope, ast.Module):
                # Other modules may import it.
                self._bound[None, name] += [site.at(value), site.at(_UNKNOWN)]

    def _bind_parameters(self, site: Site, function: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        """With click, typer and Fire, a parameter is an option. Any other caller may pass what it likes."""
        for parameter, default in parameters(function.args).items():
            values = self._option(parameter.arg) or [default or _UNKNOWN]
            self._bound[function, parameter.arg] += map(site.at, [*values, _UNKNOWN])

    def _declare(self, site: Site, call: ast.Call) -> None:
        flags = [text for text in map(text_of, call.args) if text]
        keywords = {each.arg: each.value for each in call.keywords}
        longest = next((flag for flag in flags if flag.startswith("--")), flags[0] if flags else "")
        name = text_of(keywords.get("dest")) or dest_of(longest)
        action = text_of(keywords["action"]) if "action" in keywords else "store"
        default = keywords.get("default", ast.Constant(False if action == "store_true" else None))
        values = [value for flag in flags for value in self._option(dest_of(flag))]
        if action not in ("store", "store_true"):
            values = [_UNKNOWN]
        elif not values:
            is_as_written = self._defaults_hold and not (
                text_of(default) and last_name(keywords.get("type")) not in ("", "str")
            )
            values = [default] if is_as_written else [default, _UNKNOWN]
        if name != "local_rank":
            # A script's own --world_size says nothing of how it was started.
            self._rank_attributes.discard(name)
        self._bound[None, name] += map(site.at, values)

    def _option(self, name: str) -> list[ast.expr]:
        """The job's value for an option, if it gives one."""
        if name not in self._given:
            return []
        value = self._given[name]
        return [ast.Constant(typed(value)) if isinstance(value, str) else _UNKNOWN]
