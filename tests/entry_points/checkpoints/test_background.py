import errno
import os
import signal
import threading

import pytest

from sm_launch import Checkpoints
from sm_launch.entry_points.checkpoints.background import BackgroundCheckpoints
from tests.entry_points.checkpoints.test_checkpoints import own_sigterm_handler  # noqa: F401
from tests.support import make_hosts, wait_until, write


def save_later(checkpoints, step, before=lambda: None):
    with checkpoints.saving(step) as folder:
        checkpoints.write_later(folder / "weights", lambda: (before(), (folder / "weights").write_text("weights")))


def test_a_checkpoint_counts_and_prunes_only_once_it_is_written(tmp_path, monkeypatch):
    reports, go = [], threading.Event()
    monkeypatch.setattr("sys.sm_launch_listener", reports.append, raising=False)
    checkpoints = BackgroundCheckpoints(tmp_path)
    for step in (1, 2):
        save_later(checkpoints, step)
        checkpoints.finish()
    save_later(checkpoints, 3, lambda: go.wait(30))
    checkpoints.due(4)
    assert Checkpoints(tmp_path).latest().name == "checkpoint-2"
    assert reports[-1]["saved_step"] == 2 and (tmp_path / "checkpoint-1").exists()
    go.set()
    wait_until(lambda: checkpoints.due(5) or reports[-1]["saved_step"] == 3)
    assert Checkpoints(tmp_path).latest().name == "checkpoint-3"
    wait_until(lambda: sorted(os.listdir(tmp_path)) == ["checkpoint-2", "checkpoint-3"])


def test_a_write_that_fails_is_raised_where_training_is(tmp_path):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    checkpoints = BackgroundCheckpoints(tmp_path)
    save_later(checkpoints, 1, fail)
    with pytest.raises(OSError, match=r"No space left.*checkpoint-1/weights"):
        wait_until(checkpoints.due)
    assert Checkpoints(tmp_path).latest() is None


def test_a_stop_and_a_lone_workers_error_wait_for_the_seal(tmp_path):
    checkpoints = BackgroundCheckpoints(tmp_path)
    with pytest.raises(KeyError), checkpoints.finishing(shared=ValueError):
        save_later(checkpoints, 1)
        raise KeyError
    signal.raise_signal(signal.SIGTERM)
    assert checkpoints.due()
    assert Checkpoints(tmp_path).latest().name == "checkpoint-1"
    with pytest.raises(SystemExit):
        save_later(checkpoints, 2)
    assert Checkpoints(tmp_path).latest().name == "checkpoint-2"


SCRIPT = """
import json, threading, torch.distributed as dist
from sm_launch.entry_points.checkpoints.background import BackgroundCheckpoints
dist.init_process_group("gloo")
checkpoints, rank, go = BackgroundCheckpoints(), dist.get_rank(), threading.Event()
with checkpoints.saving(1) as folder:
    (folder / f"now-{rank}").write_text("now")
    file = folder / f"later-{rank}"
    checkpoints.write_later(file, lambda: (rank == 0 or go.wait(30)) and file.write_text("later"))
for _ in range(100):
    checkpoints.due()
assert not (folder / "sm-launch-seal.json").exists()
go.set()
while checkpoints.unsealed_step:
    checkpoints.due()
print(*json.loads((folder / "sm-launch-seal.json").read_text())["files"])
dist.destroy_process_group()
"""


def test_no_host_seals_until_the_slowest_has_written(tmp_path, nothing_left):
    hosts, code = make_hosts(tmp_path), write(tmp_path / "src" / "train.py", SCRIPT).parent
    assert [host.wait() for host in [host.start(cwd=code) for host in hosts]] == [0, 0], hosts[0].log
    assert all("later-0 later-1 now-0 now-1" in host.log for host in hosts)
