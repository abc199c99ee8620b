"""A script and the modules of its source folder that it imports, as syntax trees. Nothing is imported or run."""

import ast
import contextlib
import functools
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

MOST_MODULES = 200
MOST_SOURCE_BYTES = 2 << 20
# Past this much source, only the modules that may declare options are read, so that a check stays quick.
THOROUGH_BYTES = 512 << 10
_DECLARES = re.compile(rb"add_argument|add_option|click|typer|HfArgumentParser")
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class Program:
    root: Path
    script: Path
    # The script first, then the nearest imports. A file that this Python cannot parse has an empty tree.
    trees: dict[Path, ast.Module]
    # The top-level names of all absolute imports.
    imported: frozenset[str]
    # False if a module was left out or could not be parsed, so that what is not found may still be there.
    is_whole: bool

    @functools.cached_property
    def folders(self) -> frozenset[Path]:
        return frozenset(folder for path in self.trees for folder in path.parents)

    @functools.cached_property
    def libraries(self) -> frozenset[str]:
        """The top-level modules that it imports from outside the source folder and the standard library."""
        local = {part.removesuffix(".py") for path in self.trees for part in path.relative_to(self.root).parts}
        return frozenset(name for node in self._nodes for name in needed_by(node)) - local - sys.stdlib_module_names

    def nodes(self) -> Iterator[ast.AST]:
        return iter(self._nodes)

    @functools.cached_property
    def _nodes(self) -> list[ast.AST]:
        return [node for tree in self.trees.values() for node in ast.walk(tree)]

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """The variables and attributes that it uses."""
        return frozenset(filter(None, map(last_name, self._nodes)))

    @functools.cached_property
    def texts(self) -> frozenset[str]:
        return frozenset(filter(None, map(text_of, self._nodes)))

    def calls(self, *names: str) -> list[ast.Call]:
        return [node for node in self._nodes if isinstance(node, ast.Call) and last_name(node) in names]

    def place(self, path: Path, line: int) -> str:
        return f"{path.relative_to(self.root).as_posix()}, line {line}"


def located(name: str | Path, root: Path, dependencies: Mapping[str, str]) -> Path:
    """Where a file of the bundle is on this machine. The last dependency that has it wins."""
    holders = [(place, at) for place, at in dependencies.items() if Path(name).is_relative_to(at)]
    paths = (Path(place, Path(name).relative_to(at)) for place, at in reversed(holders))
    return next(filter(Path.is_file, paths), root / name)


def read_program(script: Path, root: Path, dependencies: Mapping[str, str] | None = None) -> Program:
    """A module of a dependency is listed under ``root``, where the job will have it."""

    def on_disk(path: Path) -> Path:
        return located(path.relative_to(root), root, dependencies or {}) if path.is_relative_to(root) else path

    trees: dict[Path, ast.Module] = {}
    imported: set[str] = set()
    queue, is_whole, size, count = [script], True, 0, 0
    for path in queue:
        source = read_bytes(on_disk(path)) if count < MOST_MODULES else None
        is_wanted = size < THOROUGH_BYTES or _DECLARES.search(source or b"")
        tree = parse(source) if is_wanted else None
        if tree:
            size, count = size + len(source or b""), count + 1
        is_whole &= tree is not None
        trees[path] = tree or ast.Module([], [])
        for node in ast.walk(trees[path]):
            if isinstance(node, ast.Import | ast.ImportFrom):
                level = getattr(node, "level", 0)
                for module in _modules(node):
                    imported.update([] if level else [module.split(".")[0]])
                    bases = list(path.parents)[level - 1 : level] if level else [script.parent, root]
                    queue += [f for f in _files(module, bases, on_disk) if f not in queue and f.is_relative_to(root)]
    return Program(root, script, trees, frozenset(imported), is_whole)


def read_bytes(path: Path, most: int = MOST_SOURCE_BYTES) -> bytes | None:
    """None for a file that cannot be read, or is too large to be checked quickly."""
    with contextlib.suppress(OSError):
        if path.is_file() and path.stat().st_size <= most:
            return path.read_bytes()
    return None


def parse(source: bytes | None) -> ast.Module | None:
    with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return None if source is None else ast.parse(source)
    return None


def needed_by(node: ast.AST) -> set[str]:
    """The top-level modules without which an absolute import fails."""
    if not isinstance(node, ast.Import | ast.ImportFrom) or (isinstance(node, ast.ImportFrom) and node.level):
        return set()
    modules = _modules(node)
    writes_events = any(module.startswith("torch.utils.tensorboard") for module in modules)
    return {module.partition(".")[0] for module in modules} | ({"tensorboard"} if writes_events else set())


def _modules(node: ast.Import | ast.ImportFrom) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [".".join(filter(None, [node.module, alias.name])) for alias in node.names]


def _files(module: str, bases: list[Path], on_disk: Callable[[Path], Path]) -> Iterator[Path]:
    for base in bases:
        for part in module.split("."):
            base = base / part
            yield from (f for f in (base / "__init__.py", base.with_name(f"{part}.py")) if on_disk(f).is_file())


def last_name(node: ast.AST | None) -> str:
    """``c`` for ``c``, ``a.b.c`` and a call of either."""
    node = node.func if isinstance(node, ast.Call) else node
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def text_of(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def argument(call: ast.Call, keyword: str, position: int | None = None) -> ast.expr | None:
    if position is not None and position < len(call.args):
        return call.args[position]
    return next((each.value for each in call.keywords if each.arg == keyword), None)


def parameters(signature: ast.arguments) -> dict[ast.arg, ast.expr | None]:
    """Each named parameter in order, with its default if it has one."""
    positional = [*signature.posonlyargs, *signature.args]
    defaults = [None] * (len(positional) - len(signature.defaults)) + [*signature.defaults, *signature.kw_defaults]
    return dict(zip([*positional, *signature.kwonlyargs], defaults, strict=True))


def bound_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.alias):
        return node.asname or node.name
    if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
        return node.name
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return node.id
    return node.arg if isinstance(node, ast.arg) else None


def bound_names(tree: ast.AST) -> set[str]:
    return {name for name in map(bound_name, ast.walk(tree)) if name}


def is_generator(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Yield | ast.YieldFrom) for each in ast.walk(node))
