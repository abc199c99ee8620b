"""Stopping, killing and resuming whole rehearsals."""

import json
import os
import re
import signal
import time
from pathlib import Path

import pytest

from sm_launch import train
from sm_launch.entry_points.host.job_state import JobState
from tests.cloud import command
from tests.support import processes_of, run_json, start, wait_until, write

pytestmark = pytest.mark.usefixtures("nothing_left")

COUNTER = """
import os, pathlib, time
from sm_launch import Checkpoints
checkpoints = Checkpoints(every_seconds=None)
latest = checkpoints.latest()
if latest:
    pathlib.Path(os.environ["SM_MODEL_DIR"], "resumed").write_text((latest / "step").read_text())
    raise SystemExit
print("training")
for step in range(1, 10_000):
    time.sleep(0.05)
    if checkpoints.due():
        with checkpoints.saving(step) as folder:
            (folder / "step").write_text(str(step))
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL, "stop"])
def test_however_sm_launch_ends_the_job_saves_and_can_be_resumed(tmp_path, home, capsys, number):
    process = start("train", write(tmp_path / "src" / "train.py", COUNTER), "--name", "run", log=tmp_path / "log")
    wait_until(lambda: "] training" in (tmp_path / "log").read_text())
    assert "InProgress: run" in command(capsys, "status", "run")[1]
    if number == "stop":
        assert "Stopped: run" in command(capsys, "stop", "run")[1]
    else:
        process.send_signal(number)
    printed = process.communicate()[0]
    if number != signal.SIGKILL:
        assert process.returncode == 1
        assert json.loads(printed)["status"] == "Stopped"
        assert json.loads(printed)["failure_reason"] == f"Stopped by {getattr(number, 'name', 'sm-launch stop')}."
    wait_until(lambda: not processes_of(home), seconds=10)
    (listed,) = json.loads(command(capsys, "runs", "--json")[1])["runs"]
    assert listed["status"] == ("Failed" if number == signal.SIGKILL else "Stopped")
    assert os.listdir(listed["checkpoint_dir"])
    assert "to change" not in command(capsys, "status", "run")[1]

    run = run_json("resume", "run")
    assert (run["status"], run["failure_reason"]) == ("Completed", None)
    (checkpoint,) = os.listdir(run["checkpoint_dir"])
    assert checkpoint == "checkpoint-" + Path(run["model_dir"], "resumed").read_text()
    assert "has completed" in command(capsys, "resume", "run")[2]


def test_a_job_warns_of_its_time_limit_and_saves_before_it(tmp_path, home, capsys):
    weights = 'pathlib.Path(os.environ["SM_MODEL_DIR"], "weights")'
    script = COUNTER.replace("=None)", f"=None, on_stop=lambda: {weights}.write_text('w'))")
    script = write(tmp_path / "src" / "train.py", script.replace("due()", "due(step, 9_999)"))
    process = start("train", script, "--name", "run", log=tmp_path / "log")
    state = wait_until(lambda: list(home.glob("runs/run/hosts/.state.json")))[0]
    wait_until(lambda: "] training" in (tmp_path / "log").read_text())
    # However long the start took, this leaves 4 s before the last third of the job, which is kept for saving.
    JobState(ends=time.time() + 6 + (time.time() - state.stat().st_mtime) / 2).write(state)
    run = json.loads(process.communicate()[0])
    assert "at this pace the time limit comes near step" in (tmp_path / "log").read_text()
    ending = r"Stopped at its time limit. It got to step (\d+) of 9,999, and left checkpoint-\1 and a model."
    step = re.fullmatch(ending, run["failure_reason"])[1]
    assert (run["status"], Path(run["model_dir"], "weights").read_text()) == ("Stopped", "w")
    assert "as far as it was trained" in command(capsys, "status", "run")[1]
    assert Path(run_json("resume", "run")["model_dir"], "resumed").read_text() == step


def test_a_script_that_cannot_save_has_all_of_its_time_and_is_killed_after_it(tmp_path, monkeypatch):
    monkeypatch.setattr("sm_launch.backends.local.hosts.GRACE_SECONDS", 1)
    script = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(600)"
    run = train(script=write(tmp_path / "src" / "train.py", script), max_run=3)
    assert (run.status, run.seconds > 4) == ("Stopped", True)
    assert "killed 1 s later" in run.failure_reason


def test_the_life_of_a_detached_rehearsal(tmp_path, capsys):
    script = """
    import os, pathlib, time
    while not os.path.exists(os.environ["GO"]):
        time.sleep(0.05)
    pathlib.Path(os.environ["SM_MODEL_DIR"], "weights").write_text("w")
    print("the last line")
    """
    job = [
        write(tmp_path / "src" / "train.py", script),
        f"--env=GO={tmp_path / 'go'}",
        "--output-dir",
        tmp_path / "out",
    ]
    assert command(capsys, "train", *job, "--name", "my run", "--no-wait")[0] == 0
    # The detached process is still starting.
    assert "InProgress: my run" in command(capsys, "status", "my run")[1]
    assert "Stopped: my run" in command(capsys, "stop", "my run")[1]
    assert "with no model" in command(capsys, "fetch", "my run", tmp_path / "copy")[2]
    assert command(capsys, "resume", "my run", "--no-wait")[0] == 0
    (tmp_path / "go").touch()
    status, log, summary = command(capsys, "logs", "-f", "my run")
    assert (status, log.count("] the last line\n"), summary.splitlines()[0]) == (0, 1, "Completed: my run")
    assert command(capsys, "logs", "my run")[1] == log
    assert "Completed: my run" in command(capsys, "stop", "my run")[1]
    assert command(capsys, "fetch", "my run", tmp_path / "copy")[0] == 0
    assert (tmp_path / "copy" / "weights").read_text() == (tmp_path / "out" / "weights").read_text() == "w"


def test_a_reclaim_keeps_only_the_checkpoints_and_merges_them(tmp_path):
    script = """
    import os, pathlib, time
    host, synced = os.environ["SM_CURRENT_HOST"], pathlib.Path(os.environ["SM_LAUNCH_CHECKPOINT_DIR"])
    model = pathlib.Path(os.environ["SM_MODEL_DIR"])
    if os.listdir(synced):
        print("finds", sorted(os.listdir(synced)), os.listdir(model), os.path.exists("scratch"))
    else:
        for path in (synced / host, model / host, pathlib.Path("scratch")):
            path.touch()
        time.sleep(1)
        print("sees", os.listdir(synced))
        time.sleep(600)
    """
    run = run_json("train", write(tmp_path / "train.py", script), "--nodes", 2, "--interrupt-after", 20)
    assert "[algo-2 rank 1] sees ['algo-2']" in run["log"]
    assert run["log"].count("finds ['algo-1', 'algo-2'] [] False") == 2
    # It lists its checkpoints and reads none. A disk that is mounted with noatime cannot show that.
    assert run["interruption"]["verdict"] in ("started_again", "unknown")
