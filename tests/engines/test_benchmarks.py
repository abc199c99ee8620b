"""The training benchmark runs from end to end. Nothing here depends on how long anything takes."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path


def test_every_contender_trains_the_offline_lora_job(tmp_path):
    flags = ["--tiny", "--jobs=lora", "--rounds=1", "--steps=2", "--threads=1", f"--json={tmp_path / 'results.json'}"]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.training", *flags],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr

    results = json.loads((tmp_path / "results.json").read_text())
    job = results["jobs"]["lora"]
    ours, *peers = job["contenders"].values()
    assert results["offline"] and len(results["targets"]) == 2
    assert list(job["contenders"]) == ["ours", "grouped", "dynamic", "trl", "trl-packed", "trl-padding-free"]
    assert ours["runs"][0]["fast_path"]
    for contender in (ours, *peers):
        (run,) = contender["runs"]
        assert run["global_step"] == 2 and run["peak_rss_mb"] > 0
        assert contender["eval_loss"] < job["eval_loss_before"]
    assert job["speed_up"] == min(peer["speed_up"] for peer in peers)
    assert math.isfinite(job["share_of_rate"])
    assert 1 <= job["padding"]["whole file"]["grouped"] < job["padding"]["whole file"]["shuffled"]
