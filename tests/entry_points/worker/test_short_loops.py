import ast
import builtins
import itertools
import sys
from types import SimpleNamespace

import pytest

from sm_launch.entry_points.worker import short_loops


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Each call is one worker of one start, whose clock goes on by a second whenever it is read."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(builtins, short_loops._WRAPPER, None, raising=False)
    monkeypatch.chdir(tmp_path)

    def run(source, seconds=1):
        monkeypatch.setattr(short_loops, "time", SimpleNamespace(monotonic=itertools.count(0, seconds).__next__))
        names = {"steps": [], "seen": []}
        loops = short_loops.ShortLoops(str(tmp_path), lambda: len(names["steps"]), lambda place: None)
        exec(compile(loops.rewrite(ast.parse(source), str(tmp_path / "train.py")), "train.py", "exec"), names)
        return names["seen"]

    return run


def test_every_worker_and_every_call_prepares_the_same_data(run):
    source = "def read():\n  for row in range(999): pass\n  return row\nseen += [read(), read()]"
    first = run(source)
    assert 2 < first[0] == first[1] < 998
    assert run(source, seconds=0.001) == first


def test_a_loop_of_steps_takes_two_turns_once_it_was_cut(run):
    source = "for epoch in (1, 2, 3):\n  for step in range(999): steps.append(1)\n  seen.append(step + 1)"
    assert run(source) == [7, 2, 2]


def test_what_is_done_every_so_many_steps_is_done_early(run):
    source = """
for step in range(1, 6):
    if step % 500 == 0 and step: seen.append(("evaluate", step))
    if step % 5 == 0: seen.append(("other", step))
"""
    assert run(source) == [("evaluate", 2), ("other", 5)]


def test_a_loop_that_accumulates_gradients_is_left_only_after_a_step(run):
    source = "for turn in range(1, 999):\n  if turn % 5 == 0: steps.append(1)\nseen.append(turn)"
    assert run(source) == [10]
