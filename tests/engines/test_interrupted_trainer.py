"""The built-in trainer, killed or stopped in a rehearsal and then resumed."""

import json
import os
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support import run_json, start, wait_until, write
from tests.tiny_model import WORDS, make_tiny_model

pytestmark = pytest.mark.usefixtures("nothing_left")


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
    assert run["metrics"]["global_step"] == steps[-1]
    saved = load_file(Path(run["checkpoint_dir"], f"checkpoint-{steps[-1]}", "model.safetensors"))
    torch.testing.assert_close(weights(run), saved, rtol=0, atol=0)
    assert Path(run["model_dir"], "code", "inference.py").is_file()
