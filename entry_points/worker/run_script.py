"""Running the user's script in this process as ``python script.py`` would, and explaining what it raises."""

from __future__ import annotations

import argparse
import ast
import atexit
import contextlib
import functools
import os
import re
import runpy
import sys
import time
import traceback
import types
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any, Callable, NamedTuple, Sequence

from ..checkpoints import fsdp_hooks
from ..shared.arguments import RANK_FLAGS
from ..shared.secret_values import SECRETS_VARIABLE
from ..shared.wording import printable
from . import cpu_hooks, deepspeed_hooks, saved_models, trackers, trainer_hooks, transformers_hooks

# Under `sm-launch rehearse`, this holds the order for each worker's probe.
PROBE_VARIABLE = "SM_LAUNCH_PROBE"
# The built-in trainer's exceptions for a user's mistake. Importing them would delay every other script.
_MISTAKES = ("UsageError", "DataError")
# A traceback leaves out the frames of these folders of ours, which only start the script or save for it.
_OWN_FOLDERS = ("startup", "worker", "checkpoints", "shared")


class Raised(NamedTuple):
    what: str
    # The user's line that is nearest to the exception.
    where: str = ""
    is_mistake: bool = False


class RaisedElsewhere(Exception):
    """Holds the ``Raised`` of another process, which has printed its traceback."""


def own_local_rank(index: int | None) -> int:
    if index is not None:
        return index
    return int(os.environ.get("LOCAL_RANK") or os.environ.get("XRT_SHARD_LOCAL_ORDINAL") or 0)


def run_script(code: Path, script: str, arguments: Sequence[str], local_rank: int, xla: bool, module: str = "") -> None:
    """Given a ``module``, run that as ``python -m`` would. The script is then "-m", as it is in Python's own argv."""
    path = os.path.abspath(script)
    # The working folder stays importable, so that a nested script finds the packages at the source folder's root.
    others = [entry for entry in sys.path if entry != str(code)]
    sys.path[:] = [*dict.fromkeys([os.path.dirname(path), os.getcwd()]), *others]
    sys.argv = [script, *map(_with_secret, arguments)]
    atexit.register(_let_collectives_finish)
    changes = list(deepspeed_hooks.changes().items())
    is_users = Path(path).parent != Path(__file__).parents[1] / "hf"
    # The built-in trainer chooses its device itself, and needs help only with DeepSpeed.
    if changes or is_users:
        changes = [*cpu_hooks.changes().items(), *transformers_hooks.changes().items(), *changes]
    if is_users:
        # In this order, `saved_models` sees which checkpoint a trainer is resumed from.
        changes += [*saved_models.changes(), *trainer_hooks.changes().items(), *fsdp_hooks.changes().items()]
    changes += trackers.changes().items()
    # A process without a rank is in no group, and a script takes any value of --local_rank to say that it is.
    if xla or "LOCAL_RANK" in os.environ:
        _offer_to_argparse(local_rank, xla)
        offer = functools.partial(_offer_to_click, local_rank)
        changes += [("click.core", offer), ("typer._click.core", offer)]
    sys.meta_path.insert(0, _ImportHooks(changes))
    sys.modules["_sm_launch_main"] = sys.modules["__main__"]
    probe = None
    if order := os.environ.pop(PROBE_VARIABLE, None):
        from .probe import Probe

        probe = Probe(order, local_rank, is_users)
        changes += probe.changes()
    with probe.watching() if probe else contextlib.nullcontext():
        if module:
            runpy.run_module(module, run_name="__main__", alter_sys=True)
            return
        tree = ast.parse(Path(path).read_bytes(), path)
        # XLA's spawners import a script and call _mp_fn. Its main block may well spawn workers itself.
        by_function = xla and has_mp_fn(tree)
        name = Path(script).stem if by_function else "__main__"
        main = sys.modules[name] = types.ModuleType(name)
        main.__file__ = path
        exec(compile(probe.rewrite(tree, path) if probe else tree, path, "exec", dont_inherit=True), vars(main))
        if by_function:
            main._mp_fn(local_rank)


def _with_secret(word: str) -> str:
    """A value of $KEY stands for the job's secret. It is filled in only here, where no list of processes shows it."""
    named = re.fullmatch(r"([^=]+=)?\$\{?(\w+)\}?", word)
    if named and named[2] in os.environ.get(SECRETS_VARIABLE, "").split():
        return (named[1] or "") + os.environ[named[2]]
    return word


def explain(error: Exception) -> Raised:
    """Print the traceback as Python would have, or a mistake's message alone."""
    from ..shared import failure_reasons, folders, write_errors

    if isinstance(error, RaisedElsewhere):
        return Raised(*error.args)
    classes = [kind for kind in type(error).__mro__ if kind.__module__.startswith("sm_launch.entry_points.")]
    if any(kind.__name__ in _MISTAKES for kind in classes):
        print(printable(f"error: {error}"), file=sys.stderr, flush=True)
        return Raised(failure_reasons.shorten(str(error)), is_mistake=True)
    ours = [os.path.join(os.path.dirname(os.path.dirname(__file__)), name) for name in _OWN_FOLDERS]
    trace = error.__traceback__
    while trace and os.path.dirname(trace.tb_frame.f_code.co_filename) in ours:
        trace = trace.tb_next
    # An exception may quote data.
    sys.stderr.write(printable("".join(traceback.format_exception(type(error), error, trace))))
    sys.stderr.flush()
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(trace)]
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno))
    own = [each for each in places if not (failure_reasons.is_library(each[0]) or os.path.dirname(each[0]) in ours)]
    where = ""
    if places:
        file, line = (own or places)[-1]
        inside = os.path.abspath(file).startswith(os.getcwd() + os.sep)
        where = f"{os.path.relpath(file) if inside else file}, line {line}"
    # torch's "unexpected pos" says nothing of a full disk.
    plain = write_errors.cause(error, folders.written()) or error
    lines = traceback.format_exception_only(type(plain), plain)
    # A syntax error's first lines only quote the source.
    what = lines[-1] if isinstance(error, SyntaxError) else "".join(lines)
    return Raised(failure_reasons.shorten(what), where[-200:])


def _let_collectives_finish() -> None:
    """gloo's threads need the GIL to drop a collective's tensors, and abort a process whose Python is shutting down.

    Destroying the group would not do, since a DDP model keeps it and its threads alive.
    """
    if "torch.distributed" in sys.modules:
        time.sleep(0.05)


def _offer_to_argparse(local_rank: int, xla: bool) -> None:
    """Make the rank the default of the option in any parser that has one. Passing it would break those that don't."""
    parse = argparse.ArgumentParser.parse_known_args

    def parse_known_args(parser: argparse.ArgumentParser, *args: Any, **keywords: Any) -> object:
        # Transformers takes a local rank as an order to use DDP, which is wrong under XLA.
        if not (xla and hasattr(parser, "dataclass_types")):
            for action in parser._actions:
                if RANK_FLAGS.intersection(action.option_strings):
                    action.default, action.required = local_rank if action.type is int else str(local_rank), False
        return parse(parser, *args, **keywords)

    argparse.ArgumentParser.parse_known_args = parse_known_args  # type: ignore[method-assign, assignment]


class _ImportHooks:
    """Changes a module as soon as it has loaded, if the script ever imports it."""

    def __init__(self, changes: list[tuple[str, Callable[[types.ModuleType], None]]]) -> None:
        self._changes = changes

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        changes = [change for module_name, change in self._changes if module_name == name]
        spec = PathFinder.find_spec(name, path) if changes else None
        if not (spec and isinstance(spec.loader, SourceFileLoader)):
            return None
        load = spec.loader.exec_module

        def load_and_change(module: types.ModuleType) -> None:
            for step in (load, *changes):
                step(module)

        spec.loader.exec_module = load_and_change  # type: ignore[method-assign]
        return spec


def _offer_to_click(local_rank: int, module: Any) -> None:
    """Pass the rank to any command of click's, or typer's, that has the option."""
    make_context = module.Command.make_context

    def with_rank(command: Any, info_name: str, args: list[str], *rest: object, **keywords: object) -> object:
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
