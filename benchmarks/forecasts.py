"""Holds the forecast against published runs on GPUs, and against jobs on this machine after one short run.

python -m benchmarks.forecasts [--only published|here]
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.published_runs import CALIBRATION, HELD_OUT, Published
from sm_launch.catalog import model_shapes
from sm_launch.entry_points.shared.instances import INSTANCES
from sm_launch.forecasts.forecaster import PUBLISHED_SPREAD
from sm_launch.forecasts.step_time import Training, gpu_of
from sm_launch.forecasts.trainer_time import start_and_end
from sm_launch.planning.memory_estimate import Step

BERT, GPT, SMOL = "distilbert/distilbert-base-uncased", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"
# Each job's task, model, data and options. The first calibrates. None of them was used to fit a constant.
JOBS = (
    ("classification", BERT, "banking77-train.csv", "max_steps=30 per_device_train_batch_size=16"),
    ("token-classification", BERT, "wnut17-train.conll", "max_steps=50 per_device_train_batch_size=16"),
    ("causal-lm", GPT, "wikitext2-valid.txt", "max_steps=30 per_device_train_batch_size=4 max_seq_length=128"),
    ("sft", SMOL, "gsm8k-train-1000.jsonl", "max_steps=24 per_device_train_batch_size=2 lora_r=8"),
)
EVALUATED, TOLERANCE = 32, 0.25


def likely_seconds(run: Published) -> float:
    traits, world = run.traits.split(), run.nodes * run.workers
    if isinstance(run.model, str):
        config = model_shapes.known_config(run.model)
    else:
        config = dict(zip(model_shapes.KEYS, run.model, strict=False))
    shape, device = model_shapes.shape_of(config), gpu_of(INSTANCES[run.instance], run.nodes)
    assert shape and device
    generates = "classifies" not in traits
    step = Step(
        tokens=run.batch * run.length,
        language_head=generates,
        fast=False,
        whole_logits=True,
        kernels="kernels" in traits,
        precision="fp32" if "fp32" in traits else "bf16",
        checkpointing="checkpointing" in traits,
        lora_r=run.lora_r,
        quantized="4bit" in traits,
        world=world,
        stage=3 if "sharded" in traits else None,
    )
    training = Training(shape, step, run.length, 1, generates, "scores" in traits, run.accumulation)
    seconds = run.examples / (run.batch * run.accumulation * world) * training.step_seconds(device)
    seconds += run.evaluated / run.batch * training.forward_seconds(device)
    return seconds + (start_and_end(4 * shape.parameters(generates), is_billed=True) if "billed" in traits else 0)


def published() -> bool:
    held = 0
    for title, runs in (("Calibration", CALIBRATION), ("Held out", HELD_OUT)):
        print(f"\n| {title} | GPUs | Published, s | Forecast, s | Likely / published | In range |\n|{'---|' * 6}")
        for run in runs:
            likely, gpu = likely_seconds(run), INSTANCES[run.instance].gpu
            low, high = likely / PUBLISHED_SPREAD, likely * PUBLISHED_SPREAD
            holds = low <= run.seconds <= high
            held += holds and runs is HELD_OUT
            ends = " to ".join(f"{each:,.{2 if high < 10 else 0}f}" for each in (low, high))
            cells = [run.name, f"{run.nodes * run.workers} x {gpu and gpu.name}", f"{run.seconds:,.0f}", ends]
            print(f"| {' | '.join(cells)} | {likely / run.seconds:.2f} | {'yes' if holds else 'no'} |")
    print(f"\nA range spans a factor of {PUBLISHED_SPREAD**2:.2f}, and holds {held} of {len(HELD_OUT)} held-out runs.")
    return held >= 5


def here(data: Path) -> bool:
    from huggingface_hub import snapshot_download

    for model in (BERT, GPT, SMOL):  # A download would count as start-up.
        snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns=["*/*"])
    jobs = [
        ["--task", task, "--model", model, "--data", str(data / file), "--json"]
        + [f"--hp={option}" for option in (*options.split(), f"max_eval_examples={EVALUATED}")]
        for task, model, file, options in JOBS
    ]
    with tempfile.TemporaryDirectory() as home:

        def command(*words: str) -> dict:
            environment = {**os.environ, "SM_LAUNCH_HOME": home, "HF_HUB_OFFLINE": "1"}
            ended = subprocess.run([sys.executable, "-m", "sm_launch", *words], env=environment, capture_output=True)
            if ended.returncode:
                sys.exit(ended.stderr.decode())
            return json.loads(ended.stdout)

        print(f"\nThe calibrating run, {JOBS[0][0]}, took {command('train', *jobs[0])['seconds']:.1f} s.")
        # All are forecast before any runs, so that only the one run corrects them.
        ranges = [command("check", *job)["plan"]["forecasts"][0]["seconds"] for job in jobs[1:]]
        print(f"\n| Task | Model | Forecast, s | Likely, s | Measured, s | Error |\n|{'---|' * 6}")
        errors = []
        for (task, model, *_), job, (low, high) in zip(JOBS[1:], jobs[1:], ranges, strict=True):
            likely, measured = math.sqrt(low * high), command("train", *job)["seconds"]
            errors.append(likely / measured - 1)
            cells = f"{task} | {model} | {low:.0f} to {high:.0f} | {likely:.1f} | {measured:.1f} | {errors[-1]:+.0%}"
            print(f"| {cells} |", flush=True)
    return max(map(abs, errors)) <= TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["published", "here"])
    parser.add_argument("--data", type=Path, default=os.environ.get("SM_LAUNCH_TEST_DATA"))
    given = parser.parse_args()
    if given.only != "published" and not given.data:
        parser.error("give --data, or SM_LAUNCH_TEST_DATA, the folder of the public data sets")
    passed = [given.only == "here" or published(), given.only == "published" or here(given.data)]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
