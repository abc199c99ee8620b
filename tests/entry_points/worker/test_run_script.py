"""The worker knows the built-in trainer's exceptions by name, which a renaming would silently break."""

import pytest

from sm_launch.entry_points.data import DataError
from sm_launch.entry_points.hf.usage_error import UsageError
from tests.support import make_hosts, write

pytestmark = pytest.mark.usefixtures("nothing_left")


def failed_host(tmp_path, script):
    (host,) = make_hosts(tmp_path, 1)
    assert host.start(cwd=write(tmp_path / "src" / "train.py", script).parent).wait() == 1
    return host


@pytest.mark.parametrize("kind", [UsageError, DataError])
def test_a_mistake_is_told_without_a_rank_or_a_traceback(tmp_path, kind):
    host = failed_host(tmp_path, f"from {kind.__module__} import {kind.__name__} as Kind\nraise Kind('Add --model.')")
    assert host.reason == "Add --model."
    assert "rank 0] error: Add --model.\n" in host.log
    assert "Traceback" not in host.log


def test_a_scripts_own_exception_of_that_name_keeps_its_place(tmp_path):
    host = failed_host(tmp_path, "class UsageError(ValueError): pass\nraise UsageError('mine')")
    assert host.reason == "127.0.0.1, rank 0 raised UsageError: mine (train.py, line 2)"
    assert "run_script.py" not in host.log
