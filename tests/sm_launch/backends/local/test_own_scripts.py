"""Unedited scripts, rehearsed with real processes."""

import json
from pathlib import Path

from tests.cpu_scripts import REPORT, TRAINER, TRL, assert_one_group
from tests.support import PROBE, make_hosts, run_json, sm_launch, start, wait_until, write
from tests.tiny_model import make_family_model

SPAWNS = """
import argparse, json, os, torch, torch.distributed as dist, torch.multiprocessing as mp

def work(rank, seen):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    total = torch.ones(1)
    dist.all_reduce(total)
    if rank == 0:
        with open(os.environ["SM_OUTPUT_DATA_DIR"] + "/seen.json", "w") as file:
            json.dump({**seen, "workers": total.item()}, file)
    dist.destroy_process_group()

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--local_rank", type=int, default=-1)
    ranks = [name for name in os.environ if name.endswith(("RANK", "WORLD_SIZE")) or name.startswith("TORCHELASTIC")]
    mp.spawn(work, ({"local_rank": parser.parse_args().local_rank, "variables": ranks},), nprocs=2)
"""


def test_trainer_accelerate_and_trl_train_as_one_group_on_cpus(tmp_path):
    base = make_family_model(tmp_path / "base", "llama", "AutoModelForCausalLM")
    script = write(tmp_path / "src" / "train.py", TRAINER + TRL + REPORT)
    run = run_json("train", script, "--nodes", 2, "--data", f"base={base}")
    # Three epochs of 32 rows, in batches of 8 on each of two workers.
    assert assert_one_group(run["output_dir"], 2)["sft steps"] == 6
    assert "Training in fp32 on the CPU: bf16 turned off." in run["log"]


def test_a_script_that_starts_its_own_workers_gets_no_rank_and_a_free_port(tmp_path):
    run = run_json("train", write(tmp_path / "src" / "train.py", SPAWNS))
    seen = json.loads(Path(run["output_dir"], "seen.json").read_text())
    assert seen == {"local_rank": -1, "variables": [], "workers": 2}


SHELL = """#!/bin/bash
set -e
words=("$@")
python ddp_launcher.py "${words[@]}" "$SM_NUM_GPUS" "${RANK-none}" > "$SM_OUTPUT_DATA_DIR/seen"
trap 'ls "$SM_OUTPUT_DATA_DIR" > "$SM_OUTPUT_DATA_DIR/trapped"' EXIT
(python -m steps.wait || true; touch "$SM_OUTPUT_DATA_DIR/published") || true
touch "$SM_OUTPUT_DATA_DIR/published"
"""
WAITS = """
import os, signal, sys, time
import ddp_launcher

assert (__package__, sys.argv) == ("steps", [__file__])

def save(*_):
    time.sleep(0.3)
    open(os.environ["SM_OUTPUT_DATA_DIR"] + f"/saved-{ddp_launcher.STATUS}", "w").close()
    sys.exit(143)

signal.signal(signal.SIGTERM, save)
time.sleep(0.5)
print("waiting", flush=True)
time.sleep(100)
"""


def test_a_shell_script_runs_the_users_own_launcher_and_a_stop_reaches_its_python(tmp_path):
    write(tmp_path / "src" / "ddp_launcher.py", "import sys\nSTATUS = 7\nprint(sys.argv[1:])")
    write(tmp_path / "src" / "steps" / "wait.py", WAITS)
    script, log = write(tmp_path / "src" / "run.sh", SHELL), tmp_path / "log"
    with start("train", script, "--name", "shell", "--hp", "text=a 'b' $c", log=log) as process:
        wait_until(lambda: "waiting" in log.read_text() or process.poll() is not None)
        sm_launch("stop", "shell")
        run = json.loads(process.stdout.read())
    assert run["status"] == "Stopped", log.read_text()
    assert Path(run["output_dir"], "seen").read_text() == str(["--text", "a 'b' $c", "1", "none"]) + "\n"
    assert "saved-7" in Path(run["output_dir"], "trapped").read_text()
    assert not Path(run["output_dir"], "published").exists()


def test_a_shell_script_fails_with_the_exception_that_it_did_not_forgive(tmp_path):
    write(tmp_path / "src" / "a.py", "import sys\nraise KeyError(sys.argv[1])")
    run = run_json("train", write(tmp_path / "src" / "run.sh", "python a.py first\npython a.py second"), status=1)
    assert "raised KeyError: 'second' (a.py, line 2)" in run["failure_reason"]


def test_each_of_a_tuners_jobs_has_its_own_checkpoint_folder(tmp_path):
    (host,) = make_hosts(tmp_path, 1)
    write(tmp_path / "train.py", PROBE)
    write(host.config / "hyperparameters.json", json.dumps({"_tuning_objective_metric": "loss"}))
    assert host.start(cwd=tmp_path, TRAINING_JOB_NAME="tuned-007").wait() == 0
    assert host.seen()["env"]["SM_LAUNCH_CHECKPOINT_DIR"] == str(host.root / "checkpoints" / "tuned-007")
