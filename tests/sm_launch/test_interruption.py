"""Stopping, killing and resuming whole rehearsals."""

import json
import os
import random
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.cloud import command
from tests.support import processes_of, run_json, start, wait_until, write
from tests.tiny_model import WORDS, make_tiny_model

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


def weights(run):
    return load_file(Path(run["model_dir"], "model.safetensors"))


@pytest.fixture
def trainer_job(tmp_path):
    draw = random.Random(0)
    text = write(tmp_path / "text.txt", "\n".join(" ".join(draw.choices(WORDS, k=12)) for _ in range(100)))
    return ["train", "--model", make_tiny_model(tmp_path / "tiny", dropout=0.1), "--data", text, "--nodes", 2]


def test_the_trainer_on_two_hosts_resumes_past_a_torn_checkpoint_to_the_same_best_model(trainer_job, tmp_path, home):
    options = {"max_steps": 30, "eval_steps": 10, "learning_rate": 0.01, "save_total_limit": 5}
    # The highest loss is the first, so the "best" model is not the last one.
    options.update(load_best_model_at_end=True, metric_for_best_model="loss", greater_is_better=True)
    job = [*trainer_job, "--spot", *(f"--hp={key}={value}" for key, value in options.items())]
    unbroken = run_json(*job, "--name", "run")
    expected, checkpoints = weights(unbroken), Path(unbroken["checkpoint_dir"])
    history = json.loads((checkpoints / "checkpoint-30" / "trainer_state.json").read_text())["log_history"]
    losses = {entry["step"]: entry["eval_loss"] for entry in history if "eval_loss" in entry}
    best = max(losses, key=losses.get)
    assert best < 30
    assert unbroken["metrics"]["eval_loss"] == pytest.approx(losses[best])
    torch.testing.assert_close(expected, load_file(checkpoints / f"checkpoint-{best}" / "model.safetensors"))
    last = load_file(checkpoints / "checkpoint-30" / "model.safetensors")

    record = home / "runs" / "run" / "run.json"
    record.write_text(record.read_text().replace('"Completed"', '"Failed"'))
    (checkpoints / "checkpoint-30" / "trainer_state.json").unlink()
    resumed = run_json("resume", "run")
    assert "checkpoint-30 cannot be used: it lacks trainer_state.json" in resumed["log"]
    assert "resuming from checkpoint-27" in resumed["log"]  # spot saves ten times in a run
    torch.testing.assert_close(weights(resumed), expected, rtol=0, atol=0)
    torch.testing.assert_close(load_file(checkpoints / "checkpoint-30" / "model.safetensors"), last, rtol=0, atol=0)


def test_the_trainer_saves_on_a_timer_and_when_stopped(trainer_job, tmp_path, home):
    job = [*trainer_job, "--spot", "--hp=max_steps=1000000", "--hp=save_steps=1000000", "--hp=save_seconds=2"]
    process = start(*job, log=tmp_path / "log")
    timed = wait_until(lambda: list(home.glob("runs/*/hosts/algo-2/checkpoints/*/sm-launch-seal.json")))[0].parent.name
    process.terminate()
    run = json.loads(process.communicate()[0])
    steps = sorted(int(name.removeprefix("checkpoint-")) for name in os.listdir(run["checkpoint_dir"]))
    assert run["status"] == "Stopped"
    assert steps[-1] > int(timed.removeprefix("checkpoint-"))
    assert f"saved checkpoint-{steps[-1]}, and stopping as asked" in (tmp_path / "log").read_text()
