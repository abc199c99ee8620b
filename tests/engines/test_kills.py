"""A run that is killed again and again ends with the weights of one that never was."""

import contextlib
import random
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests.support import processes_of, run_json, start, wait_until, write
from tests.tiny_model import WORDS, make_tiny_model

KILLS = 20


@pytest.mark.parametrize("hosts", [1, 2])
def test_twenty_kills_change_no_weight(tmp_path, home, hosts, nothing_left):
    draw = random.Random(hosts)
    text = write(
        tmp_path / "text.txt", "\n".join(" ".join(draw.choices(WORDS, k=draw.randint(3, 20))) for _ in range(150))
    )
    job = [
        "train",
        "--model",
        make_tiny_model(tmp_path / "tiny", dropout=0.1),
        "--data",
        text,
        "--nodes",
        hosts,
        "--spot",
    ]
    job += [
        "--env=OMP_NUM_THREADS=1",
        "--hp=max_steps=500",
        "--hp=save_steps=4",
        "--hp=gradient_accumulation_steps=2",
        "--hp=learning_rate=1e-3",
    ]
    unbroken = run_json(*job)

    leader = home / "runs" / "killed" / "hosts" / "algo-1" / "checkpoints"

    def newest(mark):
        with contextlib.suppress(OSError):
            return max((int(path.parent.name[11:]) for path in leader.glob(f"*/{mark}")), default=0)
        return 0

    torn, resumed_from = 0, []
    for kill in range(KILLS):
        log = tmp_path / f"{kill}.log"
        process = start(*(["resume", "killed"] if kill else [*job, "--name", "killed"]), log=log)
        moment = draw.choice(["starting", "training", "training", "saving", "saving"]) if kill else "training"
        if moment == "starting":
            time.sleep(draw.uniform(0.2, 3))
        else:
            wait_until(lambda log=log: "Training for" in log.read_text())
            everyone, before = processes_of(home), newest("sm-launch-seal.json")
            resumed_from.append(before)
            wait_until(lambda before=before: newest("sm-launch-seal.json") > before)
            time.sleep(draw.uniform(0, 0.15))
            while moment == "saving" and newest("sm-launch-begun") <= newest("sm-launch-seal.json"):
                assert process.poll() is None
                time.sleep(0.001)
        # All are frozen before any dies, so that none gets to save or to tidy up.
        victims = processes_of(home) if moment == "starting" else everyone
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for victim in reversed(victims):
                with contextlib.suppress(psutil.Error):
                    victim.send_signal(number)
        process.communicate()
        assert process.returncode == -signal.SIGKILL, log.read_text()
        wait_until(lambda: not processes_of(home), seconds=20)
        torn += moment != "starting" and newest("sm-launch-begun") > newest("sm-launch-seal.json")

    final = run_json("resume", "killed")
    assert torn >= 3
    assert resumed_from == sorted(set(resumed_from))
    assert "resuming from checkpoint-" in final["log"]
    ours, theirs = (load_file(Path(run["model_dir"], "model.safetensors")) for run in (final, unbroken))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert final["metrics"]["eval_loss"] == unbroken["metrics"]["eval_loss"]
