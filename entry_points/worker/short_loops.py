"""For `sm-launch rehearse`: ending a script's long loops early, so that it reaches whatever comes after them.

All workers have to leave a loop after the same collectives. A rehearsal's hosts share a disk, so the first worker that
runs out of time writes down that the next turn is not taken. No other can be past a collective of this turn by then.
The note holds for every start, since a checkpoint may fit only the data that a loop had prepared for it.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import os
import re
import sys
import time
import zlib
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from typing import Callable, Iterable, Iterator, Sequence

from ..manifest import OURS

LOOP_SECONDS = 6.0
SAVING_STEP = 2
# A loop that was cut short once takes this many turns from then on.
_LATER_TURNS = 2
# No collective is quicker than this, and looking at every turn would slow a tight loop down.
_LOOK_SECONDS = 2e-5
_WRAPPER = "_sm_launch_loop"
_PERIODIC_WORK = re.compile(r"eval|valid|save|checkpoint|ckpt|attr='step'")
# These libraries run the loops of training and evaluation for a script.
_LIBRARIES = ("transformers.trainer",)


class ShortLoops:
    def __init__(self, folder: str, steps: Callable[[], int], on_cut: Callable[[str], None]) -> None:
        self._folder, self._steps, self._on_cut, self._root = folder, steps, on_cut, os.getcwd()
        # The whole numbers that are written in the user's code.
        self.numbers: set[int] = set()
        self._shortened: set[str] = set()
        setattr(builtins, _WRAPPER, self._turns)
        sys.meta_path.insert(0, self)

    def rewrite(self, tree: ast.Module, path: str) -> ast.Module:
        name = os.path.basename(path)
        if path.startswith(self._root + os.sep):
            name = os.path.relpath(path, self._root)
            constants = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
            self.numbers.update(value for value in constants if isinstance(value, int))
        _Rewriter(name, is_users=path.startswith(self._root + os.sep)).visit(tree)
        return ast.fix_missing_locations(tree)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        found = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, found), None)
        if spec and isinstance(spec.loader, SourceFileLoader):
            file = os.path.abspath(spec.loader.path)
            is_users = file.startswith(self._root + os.sep) and not file.startswith(os.path.join(self._root, OURS))
            if is_users or name in _LIBRARIES:
                tree = self.rewrite(ast.parse(Path(file).read_bytes(), file), file)
                code = compile(tree, file, "exec", dont_inherit=True)
                spec.loader.get_code = lambda fullname: code  # type: ignore[method-assign]
        return spec

    def _turns(self, items: Iterable[object], place: str, must_train: bool) -> Iterator[object]:
        """A `while` loop that takes no step may be waiting for something, and must hang here as it would there."""
        note = f"{self._folder}/loop-{zlib.crc32(place.encode())}"
        end = _LATER_TURNS if place in self._shortened else None
        began = looked = time.monotonic()
        steps = steps_before_turn = self._steps()
        for turn, item in enumerate(items):
            if end is None and (now := time.monotonic()) - looked > _LOOK_SECONDS:
                looked = now
                if now - began > LOOP_SECONDS and (self._steps() > steps or not must_train):
                    # A link is made in one step, together with its content.
                    with contextlib.suppress(FileExistsError):
                        # Before the first step no collective holds the others back, so they may be well ahead.
                        os.symlink(str(turn + 1 if self._steps() else 2 * turn + 1), note)
                end = int(os.readlink(note)) if os.path.lexists(note) else None
            # While gradients accumulate there is no collective, so the workers meet only at the next step.
            if end is not None and turn >= end and not steps < self._steps() == steps_before_turn:
                self._on_cut(place)
                if self._steps():
                    self._shortened.add(place)
                return
            steps_before_turn = self._steps()
            yield item


class _Rewriter(ast.NodeTransformer):
    def __init__(self, file: str, is_users: bool) -> None:
        self._file, self._is_users = file, is_users

    def visit_If(self, node: ast.If) -> ast.AST:
        """What a script does `if step % 500 == 0` would never be reached, so it is also done at the second step."""
        if self._is_users and _PERIODIC_WORK.search(ast.dump(node)):
            for test in (each for each in ast.walk(node.test) if isinstance(each, ast.Compare)):
                left, is_zero = test.left, getattr(test.comparators[0], "value", None) == 0
                if is_zero and isinstance(left, ast.BinOp) and isinstance(left.op, ast.Mod):
                    early = ast.parse(f"lambda a, b: 0 if a == {SAVING_STEP} else a % b", mode="eval").body
                    test.left = ast.Call(early, [left.left, left.right], [])
        return self.generic_visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        # A model's loops are over its layers, and a generator is ended by the loop that reads it.
        if node.name == "forward" or any(isinstance(each, (ast.Yield, ast.YieldFrom)) for each in ast.walk(node)):
            return node
        return self.generic_visit(node)

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        # Each item that is spelled out, as in ("train", "validation", "test"), is likely to be needed.
        if isinstance(node.iter, (ast.Tuple, ast.List)):
            return node
        node.iter = ast.copy_location(self._wrapped(node.iter, node.lineno, must_train=False), node.iter)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        self.generic_visit(node)
        if node.orelse:
            return node
        endless = ast.parse("__import__('itertools').repeat(None)", mode="eval").body
        leave = ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], [])
        turns = self._wrapped(endless, node.lineno, must_train=True)
        return ast.copy_location(
            ast.For(ast.Name("_sm_launch_turn", ast.Store()), turns, [leave, *node.body], []), node
        )

    def _wrapped(self, items: ast.expr, line: int, must_train: bool) -> ast.Call:
        arguments = [items, ast.Constant(f"{self._file}, line {line}"), ast.Constant(must_train)]
        return ast.Call(ast.Name(_WRAPPER, ast.Load()), arguments, [])
