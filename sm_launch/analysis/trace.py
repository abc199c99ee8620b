"""Following a script from its first line to where it parses its command line, on the syntax tree alone.

Nothing is imported or run. A value that the source does not decide is ``UNKNOWN``, both sides of a branch on it are
followed as doubtful, and a parser that gets out of sight counts as open to more options.
"""

import ast
import contextlib
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sm_launch.analysis.parsers import Parse
from sm_launch.analysis.program import Program, is_generator, parameters
from sm_launch.analysis.trace_expressions import Expressions, truth
from sm_launch.analysis.trace_state import (
    MISSING,
    UNKNOWN,
    Call,
    Class,
    Finished,
    Function,
    Instance,
    Outside,
    Scope,
    Super,
    Words,
    name_of,
)
from sm_launch.analysis.training_arguments import UNKNOWN_RELEASE, Release
from sm_launch.entry_points.worker.run_script import has_mp_fn

MOST_NESTED_CALLS = 12


def trace(
    program: Program, words: Sequence[str] | None = None, release: Release = UNKNOWN_RELEASE, xla: bool = False
) -> list[Parse]:
    """Each reading of the command line, up to the first that is sure to refuse unknown options."""
    tracer = _Tracer(program, words, release)
    with contextlib.suppress(Finished, RecursionError, MemoryError):
        tracer.run_script(xla and has_mp_fn(program.trees[program.script]))
    return tracer.parses


@dataclass
class _Frame:
    scope: Scope
    results: list[object] = field(default_factory=list)
    # The jumps that a doubtful branch has made, which put all that follows in doubt.
    jumps: set[type] = field(default_factory=set)


class _Tracer(Expressions):
    def __init__(self, program: Program, words: Sequence[str] | None, release: Release) -> None:
        super().__init__(program, words, release)
        self.is_lost = not program.is_whole
        self._is_generator = functools.cache(is_generator)
        self._running: list[ast.AST] = []

    def run_script(self, by_function: bool) -> None:
        script = self.program.script
        scope = self._run_module(script, script.stem if by_function else "__main__")
        if by_function:
            self.call(scope.get("_mp_fn"), Call("", [UNKNOWN], {}))

    def _run_module(self, path: Path, name: str) -> Scope:
        scope = self.modules[path] = Scope(path, names={"__name__": (name, ())})
        with self.maybe(False):
            self._block(self.program.trees[path].body, _Frame(scope))
        return scope

    def run_function(self, function: Function, call: Call) -> object:
        node = function.node
        if node in self._running or len(self._running) >= MOST_NESTED_CALLS:
            self.lose_everything()
            return self.lose(*call.args, *call.keywords.values())
        frame = _Frame(self._scope_of_call(function, call))
        if function.owner and function.bound and isinstance(function.bound[0], Instance):
            self.bind(frame.scope, "super()", Super(function.bound[0], function.owner))
        if self._is_generator(node):
            frame.results.append(UNKNOWN)
        self._running.append(node)
        with self.maybe(self._is_generator(node)):
            if not self._block([ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body, frame):
                frame.results.append(None)
        self._running.pop()
        return self.either(frame.results or [UNKNOWN])

    def _scope_of_call(self, function: Function, call: Call) -> Scope:
        scope, given = Scope(function.scope.path, function.scope), function.node.args
        args, keywords = [*function.bound, *call.args], dict(call.keywords)
        in_order = [*given.posonlyargs, *given.args]
        for position, arg in enumerate(parameters(given)):
            default = function.defaults.get(arg.arg, UNKNOWN) if call.is_whole else UNKNOWN
            is_placed = position < min(len(args), len(in_order))
            self.bind(scope, arg.arg, args[position] if is_placed else keywords.pop(arg.arg, default))
        if not call.is_whole:
            self.lose(*function.defaults.values())
        for collector, rest in ((given.vararg, tuple(args[len(in_order) :])), (given.kwarg, keywords)):
            if collector:
                self.bind(scope, collector.arg, rest if call.is_whole else self.lose(rest))
        return scope

    def _block(self, statements: list[ast.stmt], frame: _Frame) -> type | None:
        """Follow the statements, and give the kind of jump that ends them, if one does."""
        for statement in statements:
            self.step()
            before = len(frame.jumps)
            if jump := self._statement(statement, frame):
                return jump
            if len(frame.jumps) > before or (frame.jumps and not self.region):
                self.doubt()
        return None

    def _branches(self, blocks: list[list[ast.stmt]], frame: _Frame) -> type | None:
        jumps, region = set(), self.region
        for block in blocks:
            with self.maybe():
                jumps.add(self._block(block, frame))
        frame.jumps |= {jump for jump in jumps if jump and jump is not ast.Raise}
        if frame.jumps and region:
            self.doubt()
        return ast.Return if jumps <= {ast.Return, ast.Raise} else None

    def _statement(self, node: ast.stmt, frame: _Frame) -> type | None:
        scope = frame.scope
        match node:
            case ast.Expr(value):
                self.evaluate(value, scope)
            case ast.Assign(targets, value):
                result = self.evaluate(value, scope)
                for target in targets:
                    self.assign(target, result, scope)
            case ast.AnnAssign(target, _, given):
                if isinstance(target, ast.Name):
                    scope.annotations[target.id] = node
                if given:
                    self.assign(target, self.evaluate(given, scope), scope)
            case ast.AugAssign(target, _, value):
                self.assign(target, self.lose(self.evaluate(target, scope), self.evaluate(value, scope)), scope)
            case ast.Delete(targets):
                for target in targets:
                    self.assign(target, UNKNOWN, scope)
            case ast.Return(given):
                frame.results.append(self.evaluate(given, scope))
                return ast.Return
            case ast.Raise(error):
                self.is_lost |= name_of(self.evaluate(error, scope)) == "SystemExit"
                return ast.Raise
            case ast.Break() | ast.Continue():
                return type(node)
            case ast.If(test, body, orelse):
                holds = truth(self.evaluate(test, scope))
                if holds is None:
                    return self._branches([body, orelse], frame)
                return self._block(body if holds else orelse, frame)
            case ast.For() | ast.While():
                return self._loop(node, frame)
            case ast.With(items, body):
                managers = [self.evaluate(item.context_expr, scope) for item in items]
                self.lose(*managers)
                for item in items:
                    if item.optional_vars:
                        self.assign(item.optional_vars, UNKNOWN, scope)
                swallows = any("suppress" in ast.dump(item.context_expr) for item in items)
                return self._branches([body, []], frame) if swallows else self._block(body, frame)
            case ast.Try(body, handlers, orelse, last):
                if all(map(_changes_nothing, handlers)):
                    jump = self._block([*body, *orelse], frame)
                else:
                    jump = self._branches([[*body, *orelse], *(handler.body for handler in handlers)], frame)
                return self._block(last, frame) or jump
            case ast.Match(subject, cases):
                self.lose(self.evaluate(subject, scope))
                return self._branches([[], *(case.body for case in cases)], frame)
            case ast.FunctionDef() | ast.ClassDef():
                decorators = [self.evaluate(each, scope) for each in node.decorator_list]
                result = self._class(node, scope) if isinstance(node, ast.ClassDef) else self.function(node, scope)
                for decorator in reversed(decorators):
                    result = self.decorate(decorator, result)
                self.bind(scope, node.name, result)
            case ast.Import() | ast.ImportFrom():
                self._import(node, scope)
            case ast.Global(names):
                scope.shared.update(dict.fromkeys(names, scope.chain()[-1]))
            case ast.Nonlocal(names):
                scope.shared.update({n: each for each in scope.chain()[:0:-1] for n in names if n in each.names})
            case ast.Assert(test):
                self.evaluate(test, scope)
            case ast.AsyncFunctionDef(name):
                self.bind(scope, name, UNKNOWN)
                self.lose_sight_of(Function(node, scope, {}))  # type: ignore[arg-type]
            case ast.Pass():
                pass
            case _:
                self.is_lost = True
        return None

    def _loop(self, node: ast.For | ast.While, frame: _Frame) -> type | None:
        source = self.evaluate(node.iter if isinstance(node, ast.For) else node.test, frame.scope)
        items = list(source) if isinstance(node, ast.For) and isinstance(source, list | tuple | dict) else None
        is_known = items is not None
        outer, jump = frame.jumps & {ast.Break, ast.Continue}, None
        if not (is_known or isinstance(source, Words)):
            self.lose(source)
        with self.maybe(False):
            # A loop over unknown items is followed twice, so that the second round sees what the first has changed.
            for item in [UNKNOWN, UNKNOWN] if items is None else items:
                if isinstance(node, ast.For):
                    self.assign(node.target, item, frame.scope)
                jump = self._block(node.body, frame) if is_known else self._branches([node.body, []], frame)
                if jump not in (None, ast.Continue):
                    break
            if is_known and self.fresh(source) is UNKNOWN:
                self.lose_everything()
        frame.jumps = frame.jumps - {ast.Break, ast.Continue} | outer
        if jump in (ast.Return, ast.Raise):
            # An earlier round may have left the loop.
            frame.jumps.add(ast.Return)
        return self._branches([node.orelse, []], frame)

    def _class(self, node: ast.ClassDef, scope: Scope) -> Class:
        bases = [self.evaluate(base, scope) for base in node.bases]
        made = Class(Scope(scope.path, scope, is_class=True), is_changed=bool(node.keywords))
        made.bases = [base for base in bases if name_of(base) not in ("object", "abc.ABC")]
        self.step(sum(len(base.lineage) for base in bases if isinstance(base, Class)))
        self._block(node.body, _Frame(made.scope))
        # A metaclass or a base's hook may put it in a registry.
        hooked = [
            each for each in made.lineage[1:] if isinstance(each, Class) and "__init_subclass__" in each.scope.names
        ]
        self.lose(*hooked, *(self.evaluate(keyword.value, scope) for keyword in node.keywords))
        return made

    def _import(self, node: ast.Import | ast.ImportFrom, scope: Scope) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                whole, top = self._module(alias.name, 0, scope), alias.name.split(".")[0]
                self.bind(scope, alias.asname or top, whole if alias.asname else self._module(top, 0, scope))
                continue
            module = self._module(node.module or "", node.level, scope)
            if alias.name != "*":
                if isinstance(module, Scope) and module.get(alias.name) is MISSING:
                    self._module(f"{node.module or ''}.{alias.name}", node.level, scope)
                self.bind(scope, alias.asname or alias.name, self.attribute(module, alias.name))
            elif isinstance(module, Scope):
                for name, (value, _) in list(module.names.items()):
                    is_hidden = "__all__" in module.names and name in scope.names
                    if not name.startswith("_"):
                        self.bind(scope, name, self.either([value, scope.get(name)]) if is_hidden else value)

    def _module(self, dotted: str, level: int, scope: Scope) -> object:
        parts, program = [part for part in dotted.split(".") if part], self.program
        bases = list(scope.path.parents)[level - 1 : level] if level else [program.script.parent, program.root]
        for base in bases:
            module = self._load(base) if level else Scope(base)
            for count, part in enumerate(parts, 1):
                inner = self._load(base.joinpath(*parts[:count]))
                if module and inner and module.get(part) is MISSING:
                    module.names[part] = inner, ()
                module = module and inner
            if module:
                return module
        return UNKNOWN if level else Outside(dotted)

    def _load(self, stem: Path) -> Scope | None:
        for path in (stem / "__init__.py", stem.parent / f"{stem.name}.py"):
            if path in self.program.trees:
                return self.modules.get(path) or self._run_module(path, stem.name)
        # A folder without __init__.py is a package too.
        return self.modules.setdefault(stem, Scope(stem)) if stem in self.program.folders else None


def _changes_nothing(handler: ast.ExceptHandler) -> bool:
    """Whether a job that comes to this handler fails all the same."""
    last = handler.body[-1]
    is_plain = not any(isinstance(node, ast.If | ast.Return | ast.Continue) for node in ast.walk(handler))
    exits = isinstance(last, ast.Expr) and bool(re.search(r"exit\(-?[1-9]\d*\)$", ast.unparse(last)))
    raises = isinstance(last, ast.Raise) and "SystemExit" not in ast.dump(last)
    return getattr(handler.type, "id", "") == "KeyboardInterrupt" or (is_plain and (exits or raises))
