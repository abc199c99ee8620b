"""How a job ends when the trainer refuses."""

import pytest

from sm_launch.entry_points.data import DataError
from sm_launch.entry_points.hf.usage_error import UsageError
from tests.support import run_json, write

pytestmark = pytest.mark.usefixtures("nothing_left")


@pytest.mark.parametrize("kind", [UsageError, DataError])
def test_the_message_alone_is_the_reason(tmp_path, kind):
    script = f"""
    from {kind.__module__} import {kind.__name__}
    raise {kind.__name__}("a.csv has no labels. Add them.")
    """
    run = run_json("train", write(tmp_path / "train.py", script), "--procs", 2, status=1)
    assert run["failure_reason"] == "a.csv has no labels. Add them."
    assert "Traceback" not in run["log"]
    assert kind.__name__ not in run["log"]
