"""Whole rehearsals on the oldest Python and torch that we support, and on real torch-xla."""

import random
import re

import pytest

from tests.engines.environments import python_for
from tests.support import EXAMPLE, run_json, write
from tests.tiny_model import WORDS, make_tiny_model

pytestmark = pytest.mark.usefixtures("nothing_left")


@pytest.fixture
def trainer_job(tmp_path):
    draw = random.Random(0)
    lines = (" ".join(draw.choices(WORDS[:6], k=draw.randint(3, 20))) for _ in range(150))
    text, model = write(tmp_path / "text.txt", "\n".join(lines)), make_tiny_model(tmp_path / "tiny", dropout=0.1)
    return ["train", "--model", model, "--data", text, "--hp=learning_rate=1e-2", "--hp=max_seq_length=24"]


@pytest.mark.parametrize("launcher", ["--no-smtc", "--smtc"])
def test_both_launchers_train_on_python_3_8_and_torch_1_11(trainer_job, launcher):
    python = python_for("transformers-4.21.1")
    run = run_json(*trainer_job, launcher, "--python", python, "--nodes", 2, "--spot", "--hp=max_steps=20")
    assert "on 2 x cpu" in run["log"]
    assert run["metrics"]["eval_loss"] < run["metrics"]["eval_loss_before"] - 0.3


def test_the_example_and_a_failure_on_torch_1_11(tmp_path):
    old = ["--python", python_for("transformers-4.21.1"), "--procs", 2]
    assert run_json("train", EXAMPLE / "train.py", "--hp=save_seconds=0.1", *old)["metrics"]["accuracy"] > 0.95
    script = """
    import argparse, os, time
    parser = argparse.ArgumentParser()
    parser.add_argument("--local-rank", type=int)
    parser.add_argument("--n")
    os.kill(os.getpid(), 9) if parser.parse_args().local_rank == 1 else time.sleep(600)
    """
    failed = run_json("train", write(tmp_path / "train.py", script), "--hp=n=1", *old, status=1)
    assert failed["failure_reason"].startswith("algo-1, rank 1 was killed by SIGKILL")


def test_real_xla_trains_and_stops_compiling(trainer_job):
    job = [*trainer_job, "--smtc", "--instance", "ml.p3.8xlarge", "--python", python_for("xla")]
    run = run_json(*job, "--hp=max_steps=45", "--hp=logging_steps=1", "--hp=optim=adamw_torch")
    assert "not rehearsed" not in run["log"]
    assert "on 1 x xla" in run["log"]
    assert run["metrics"]["eval_loss"] < run["metrics"]["eval_loss_before"] - 0.3
    # A line is printed whenever the count grows. 45 steps cross two ends of an epoch, with their short batches.
    grown = [int(step) for step in re.findall(r"XLA has compiled \d+ graphs by step (\d+)", run["log"])]
    assert grown
    assert max(grown) <= 5
