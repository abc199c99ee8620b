"""Running the user's script in this process as ``python script.py`` would, and giving it its local rank."""

from __future__ import annotations

import argparse
import ast
import atexit
import functools
import os
import sys
import time
import types
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any, Callable, Sequence

from ..shared.arguments import RANK_FLAGS
from . import cpu_hooks, deepspeed_hooks

# By name, since importing them would delay every other script.
_MISTAKES = {"sm_launch.entry_points.hf.usage_error.UsageError", "sm_launch.entry_points.data.DataError"}
# Python prints this as "error: message", and frames in this folder are left out of a traceback.
_Mistake = type("error", (Exception,), {"__module__": "builtins"})


def run_script(code: Path, script: str, arguments: Sequence[str], local_rank: int, xla: bool) -> None:
    path = os.path.abspath(script)
    tree = ast.parse(Path(path).read_bytes(), path)
    # The working folder stays importable, so that a nested script finds the packages at the source folder's root.
    others = [entry for entry in sys.path if entry != str(code)]
    sys.path[:] = [*dict.fromkeys([os.path.dirname(path), os.getcwd()]), *others]
    sys.argv = [script, *arguments]
    atexit.register(_let_collectives_finish)
    changes = [deepspeed_hooks.changes()]
    # The built-in trainer chooses its device itself, and needs help only with DeepSpeed.
    if changes[0] or Path(path).parent != Path(__file__).parents[1] / "hf":
        changes.insert(0, cpu_hooks.changes())
    # A process without a rank is in no group, and a script takes any value of --local_rank to say that it is.
    if xla or "LOCAL_RANK" in os.environ:
        _offer_to_argparse(local_rank, xla)
        changes.append(
            dict.fromkeys(["click.core", "typer._click.core"], functools.partial(_offer_to_click, local_rank))
        )
    sys.meta_path.insert(0, _ImportHooks(changes))

    # XLA's spawners import a script and call _mp_fn. Its main block may well spawn workers itself.
    by_function = xla and has_mp_fn(tree)
    name = Path(script).stem if by_function else "__main__"
    module = types.ModuleType(name)
    module.__file__ = path
    sys.modules["_sm_launch_main"] = sys.modules["__main__"]
    sys.modules[name] = module
    try:
        exec(compile(tree, path, "exec", dont_inherit=True), vars(module))
        if by_function:
            module._mp_fn(local_rank)
    except ValueError as error:
        if any(f"{kind.__module__}.{kind.__name__}" in _MISTAKES for kind in type(error).__mro__):
            raise _Mistake(str(error)) from None
        raise


def _let_collectives_finish() -> None:
    """gloo's threads need the GIL to drop a collective's tensors, and abort a process whose Python is shutting down.

    Destroying the group would not do, since a DDP model keeps it and its threads alive.
    """
    if "torch.distributed" in sys.modules:
        time.sleep(0.05)


def _offer_to_argparse(local_rank: int, xla: bool) -> None:
    """Make the rank the default of the option in any parser that has one. Passing it would break those that don't."""
    parse = argparse.ArgumentParser.parse_known_args

    def parse_known_args(parser: argparse.ArgumentParser, *args: Any, **keywords: Any) -> Any:
        # Transformers takes a local rank as an order to use DDP, which is wrong under XLA.
        if not (xla and hasattr(parser, "dataclass_types")):
            for action in parser._actions:
                if RANK_FLAGS.intersection(action.option_strings):
                    action.default, action.required = local_rank if action.type is int else str(local_rank), False
        return parse(parser, *args, **keywords)

    argparse.ArgumentParser.parse_known_args = parse_known_args  # type: ignore[method-assign, assignment]


class _ImportHooks:
    """Changes a module as soon as it has loaded, if the script ever imports it. Each mapping is by modules' names."""

    def __init__(self, changes: list[dict[str, Callable[[Any], None]]]) -> None:
        self._changes = changes

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        changes = [each[name] for each in self._changes if name in each]
        spec: Any = PathFinder.find_spec(name, path) if changes else None
        if not (spec and isinstance(spec.loader, SourceFileLoader)):
            return None
        spec.loader.exec_module = functools.partial(_load_and, changes, spec.loader.exec_module)  # type: ignore[method-assign]
        return spec


def _load_and(changes: list[Callable[[Any], None]], load: Any, module: Any) -> None:
    load(module)
    for change in changes:
        change(module)


def _offer_to_click(local_rank: int, module: Any) -> None:
    """Pass the rank to any command of click's, or typer's, that has the option."""
    make_context = module.Command.make_context

    def with_rank(command: Any, info_name: Any, args: list[str], *rest: Any, **keywords: Any) -> Any:
        flags = [flag for option in command.params for flag in option.opts if flag in RANK_FLAGS]
        words = [*(f"{flag}={local_rank}" for flag in flags[:1]), *args]
        return make_context(command, info_name, words, *rest, **keywords)

    module.Command.make_context = with_rank


def has_mp_fn(tree: ast.Module) -> bool:
    """Whether the script has an ``_mp_fn`` that the index alone satisfies."""
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.name == "_mp_fn":
            return len(node.args.args) - len(node.args.defaults) <= 1
        if isinstance(node, ast.ImportFrom) and any((a.asname or a.name) == "_mp_fn" for a in node.names):
            return True
        if isinstance(node, ast.Assign) and any(getattr(target, "id", "") == "_mp_fn" for target in node.targets):
            return True
    return False
