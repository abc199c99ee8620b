"""Which parts of a program surely run. Only those can be grounds for an error."""

import ast
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from sm_launch.analysis.program import FUNCTIONS, Program, bound_name, bound_names, is_generator, last_name

# Decorators that call their function, and let its exceptions through.
_PLAIN_DECORATORS = {"command", "option", "argument", "main", "record", "no_grad", "inference_mode", "cache", "wrap"}
Place = tuple[Path, ast.AST]
_Scope = tuple[Path, ast.Module | ast.FunctionDef]


def unconditional(body: list[ast.stmt], is_main: bool = False) -> Iterator[ast.AST]:
    """The nodes that are evaluated whenever ``body`` runs, with nothing there to catch what they raise."""
    stack: list[ast.AST] = [*reversed(body)]
    while stack:
        node = stack.pop()
        yield node
        inside = _evaluated(node, is_main)
        if isinstance(node, ast.Return | ast.Raise) or (isinstance(node, ast.Expr) and _is_exit(node.value)):
            stack.clear()
        elif isinstance(node, ast.stmt) and not isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            skipped = (child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr))
            entered = set(inside)
            if any(_may_leave(child) for child in skipped if child not in entered):
                stack.clear()
        stack += reversed(inside)


def surely_run(program: Program, through_calls: bool = True) -> Iterator[Place]:
    """The unconditional nodes of the script, of the modules that they import and of the functions that they call."""
    script = program.trees[program.script]
    queue: list[_Scope] = [(program.script, script)]
    seen: set[ast.AST] = {script}
    functions = _Functions(program)
    for path, scope in queue:
        for node in unconditional(scope.body, is_main=path == program.script):
            yield path, node
            reached: list[_Scope] = [(file, program.trees[file]) for file in _imported_files(program, path, node)]
            if through_calls and isinstance(node, ast.Call):
                reached += functions.called(path, node.func)
            queue += [each for each in reached if each[1] not in seen]
            seen.update(each[1] for each in reached)


def perhaps_run(program: Program) -> Iterator[Place]:
    """The unconditional nodes of every function that is not called only under a guard, since a library may call it."""
    called = {last_name(node) for node in program.nodes() if isinstance(node, ast.Call)}
    waiting: dict[str, list[tuple[Path, list[ast.stmt]]]] = {}
    for path, tree in program.trees.items():
        for node in ast.walk(tree):
            if isinstance(node, FUNCTIONS):
                waiting.setdefault(node.name, []).append((path, node.body))
    queue = [(path, tree.body) for path, tree in program.trees.items()]
    queue += [each for name in list(waiting) if name not in called or name == "__init__" for each in waiting.pop(name)]
    for path, body in queue:
        for node in unconditional(body, is_main=path == program.script):
            yield path, node
            if isinstance(node, ast.Call):
                queue += waiting.pop(last_name(node), [])


def surely_imported(program: Program) -> set[Path]:
    """The script, and the files that it imports before it calls anything."""
    places = surely_run(program, through_calls=False)
    return {program.script}.union(*(_imported_files(program, path, node) for path, node in places))


def _imported_files(program: Program, importer: Path, node: ast.AST) -> list[Path]:
    if isinstance(node, ast.Import):
        return [file for alias in node.names for file in _files(program, importer, alias.name, 0)]
    if not isinstance(node, ast.ImportFrom):
        return []
    files = _files(program, importer, node.module or "", node.level)
    # A name that the package binds itself is not looked for among its files.
    bound = bound_names(program.trees[files[-1]]) if files and files[-1].name == "__init__.py" else set()
    for alias in node.names:
        if alias.name not in bound:
            files += _files(program, importer, f"{node.module or ''}.{alias.name}", node.level)
    return files


def _files(program: Program, importer: Path, module: str, level: int) -> list[Path]:
    """The files that importing a module runs, outermost first."""
    parts = [part for part in module.split(".") if part]
    if not level and parts[0] in sys.stdlib_module_names:
        return []
    for base in list(importer.parents)[level - 1 : level] if level else [program.script.parent, program.root]:
        files = []
        for part in parts:
            base = base / part
            if base / "__init__.py" in program.trees:
                files.append(base / "__init__.py")
            elif base.with_name(f"{part}.py") in program.trees:
                files.append(base.with_name(f"{part}.py"))
                break
        if files:
            return files
    return []


class _Functions:
    """Finds the top-level function that a call names, where its name is bound only once."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._known: dict[Path, dict[str, ast.stmt]] = {}

    def called(self, path: Path, callee: ast.expr) -> list[tuple[Path, ast.FunctionDef]]:
        owner = callee.value if isinstance(callee, ast.Attribute) else callee
        name, binding = last_name(callee), self._bindings(path).get(getattr(owner, "id", ""))
        if isinstance(binding, ast.Import | ast.ImportFrom):
            alias = next(each for each in binding.names if bound_name(each) == last_name(owner))
            level, module = getattr(binding, "level", 0), getattr(binding, "module", None) or ""
            if owner is callee:
                name = alias.name
            else:
                module += f".{alias.name}"
            files = _files(self._program, path, module, level) if module else []
            if not files or module.rpartition(".")[2] not in (files[-1].stem, files[-1].parent.name):
                return []
            path, binding = files[-1], self._bindings(files[-1]).get(name)
        elif owner is not callee:
            return []
        if not isinstance(binding, ast.FunctionDef) or set(map(last_name, binding.decorator_list)) - _PLAIN_DECORATORS:
            return []
        return [(path, binding)]

    def _bindings(self, path: Path) -> dict[str, ast.stmt]:
        if path not in self._known:
            tree = self._program.trees[path]
            counts = Counter(map(bound_name, ast.walk(tree)))
            self._known[path] = {
                name: node
                for node in tree.body
                for name in map(bound_name, node.names if isinstance(node, ast.Import | ast.ImportFrom) else [node])
                if name and counts[name] == 1 and not is_generator(node)
            }
        return self._known[path]


def _evaluated(node: ast.AST, is_main: bool) -> list[ast.AST]:
    """The children that are evaluated whenever ``node`` is. Annotations are left out."""
    match node:
        case ast.If(test=ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")])) if is_main:
            return [*node.body]
        case ast.If() | ast.IfExp() | ast.While():
            return [node.test]
        case ast.For() | ast.AsyncFor():
            return [node.iter]
        case ast.BoolOp():
            return [node.values[0]]
        case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
            return [node.generators[0].iter]
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            return [*node.decorator_list, *node.args.defaults, *filter(None, node.args.kw_defaults)]
        case ast.AnnAssign():
            return [node.value] if node.value else []
        case ast.Try() if not node.handlers:
            return [*node.body, *node.finalbody]
        case ast.With() if not any(last_name(item.context_expr) in ("suppress", "raises") for item in node.items):
            return [*node.items, *node.body]
        case ast.Lambda() | ast.Assert() | ast.With() | ast.AsyncWith() | ast.Match():
            return []
    return [] if hasattr(node, "handlers") else list(ast.iter_child_nodes(node))


def _is_exit(node: ast.AST) -> bool:
    """Whether it may end the process with success. After any other end the job has failed anyway."""
    if not (isinstance(node, ast.Call) and last_name(node) in ("exit", "_exit", "quit", "SystemExit")):
        return False
    first = node.args[0] if node.args else None
    return not (isinstance(first, ast.JoinedStr) or (isinstance(first, ast.Constant) and first.value))


def _may_leave(node: ast.AST) -> bool:
    stack = [node]
    for each in stack:
        if isinstance(each, ast.Return) or _is_exit(each):
            return True
        if not isinstance(each, (*FUNCTIONS, ast.Lambda)):
            stack += ast.iter_child_nodes(each)
    return False
