"""Time the built-in MLM trainer beside the stock `Trainer`: python -m benchmarks.mlm"""

from __future__ import annotations

import argparse
import json
import os
import platform
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from transformers.trainer_pt_utils import get_length_grouped_indices

from sm_launch.entry_points.data.text import read_lines

OURS, GROUPED, DYNAMIC = "sm-launch", "Trainer, length grouping", "Trainer, dynamic padding"
_STOCK = ["-m", "benchmarks.mlm_stock"]
COMMANDS = {OURS: ["-m", "sm_launch.entry_points.hf.train"], GROUPED: [*_STOCK, "--grouped"], DYNAMIC: _STOCK}
TARGETS = {GROUPED: 1.5, DYNAMIC: 2.8}
EVAL_EXAMPLES = 32


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="text file (default: WikiText-2 in $SM_LAUNCH_TEST_DATA)")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--max-seq-length", type=int, default=256)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    settings = parser.parse_args()
    settings.data = settings.data or Path(os.environ.get("SM_LAUNCH_TEST_DATA", ""), "wikitext2-valid.txt")
    if not settings.data.exists():
        parser.error(f"{settings.data} does not exist. Set SM_LAUNCH_TEST_DATA to its folder, or pass --data.")
    return settings


def write_sample(settings: argparse.Namespace, folder: Path) -> None:
    """Write a few batches that stand for an epoch, and validation lines from the rest.

    Length grouping needs many batches to sort, and would be a weak peer on a small file. So the whole file is
    grouped by the Trainer's own function, and whole batches are taken from that, evenly from narrow to wide.
    """
    lines = list(read_lines(settings.data))
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model)
    lengths = [len(ids) for ids in tokenizer(lines, truncation=True, max_length=settings.max_seq_length).input_ids]
    size = settings.batch_size
    order = get_length_grouped_indices(lengths, size, generator=torch.Generator().manual_seed(0))
    epoch = [order[start : start + size] for start in range(0, len(order) - size + 1, size)]
    epoch.sort(key=lambda batch: max(lengths[index] for index in batch), reverse=True)
    sample = [epoch[(2 * step + 1) * len(epoch) // (2 * settings.steps)] for step in range(settings.steps)]

    chosen = [index for batch in sample for index in batch]
    rest = sorted(set(order) - set(chosen))
    held_out = random.Random(0).sample(rest, min(EVAL_EXAMPLES, len(rest)))
    for name, indices in (("train", chosen), ("validation", held_out)):
        (folder / f"{name}.txt").write_text("".join(f"{lines[index]}\n" for index in indices), encoding="utf-8")

    for name, batches in (("whole file", epoch), ("sample", sample)):
        indices = [index for batch in batches for index in batch]
        shuffled = random.Random(0).sample(indices, len(indices))
        tokens = sum(lengths[index] for index in indices)
        grouped, dynamic = (
            sum(max(lengths[index] for index in row[at : at + size]) * size for at in range(0, len(row), size)) / tokens
            for row in (indices, shuffled)
        )
        print(
            f"{name}: {len(indices)} examples of {tokens / len(indices):.0f} tokens on average; "
            f"padded {grouped:.2f}x when grouped, {dynamic:.2f}x when shuffled"
        )


def run(contender: str, settings: argparse.Namespace, folder: Path) -> dict[str, float]:
    """One epoch over the sample, in a process of its own."""
    environment = {
        **{name: value for name, value in os.environ.items() if not name.startswith("SM_")},
        "OMP_NUM_THREADS": str(settings.threads),
        "MKL_NUM_THREADS": str(settings.threads),
        "SM_CHANNEL_TRAIN": str(folder / "train.txt"),
        "SM_CHANNEL_VALIDATION": str(folder / "validation.txt"),
        "SM_MODEL_DIR": str(folder / "model"),
        "SM_OUTPUT_DATA_DIR": str(folder),
        "SM_LAUNCH_CHECKPOINT_DIR": str(folder / "checkpoints"),
    }
    command = [
        *(sys.executable, *COMMANDS[contender]),
        f"--model={settings.model}",
        f"--max_seq_length={settings.max_seq_length}",
        f"--per_device_train_batch_size={settings.batch_size}",
        *("--num_train_epochs=1", "--optim=adamw_torch_fused", "--use_cpu"),
    ]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{contender} failed:\n{done.stdout}{done.stderr}")
    return json.loads((folder / "metrics.json").read_text())


def summarize(results: dict[str, list[dict[str, float]]]) -> bool:
    """Print the table, and return whether both targets are met."""
    seconds = {name: [metrics["train_runtime"] for metrics in runs] for name, runs in results.items()}
    print(f"\n{'':26}{'median s':>9}{'range':>14}{'eval loss':>19}   ours is faster by")
    met = True
    for name, times in seconds.items():
        losses = f"{results[name][0]['eval_loss_before']:.4f} -> {results[name][0]['eval_loss']:.4f}"
        line = f"{name:26}{statistics.median(times):9.1f}{f'{min(times):.1f}-{max(times):.1f}':>14}{losses:>19}"
        if name in TARGETS:
            ratios = [theirs / ours for theirs, ours in zip(times, seconds[OURS], strict=True)]
            ratio = statistics.median(ratios)
            met &= ratio >= TARGETS[name]
            verdict = "met" if ratio >= TARGETS[name] else "MISSED"
            line += f"   {ratio:.2f}x ({min(ratios):.2f}-{max(ratios):.2f}), target {TARGETS[name]} {verdict}"
        print(line)
    return met


def main() -> int:
    settings = parse_arguments()
    transformers.logging.set_verbosity_error()
    print(
        f"{settings.model} on {settings.data.name}: {settings.steps} steps of {settings.batch_size}, "
        f"at most {settings.max_seq_length} tokens, fp32, fused AdamW\n"
        f"{settings.threads} threads on {platform.machine()}, torch {torch.__version__}, "
        f"Transformers {transformers.__version__}"
    )
    names = list(COMMANDS)
    results: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    with tempfile.TemporaryDirectory(prefix="sm-launch-bench-") as scratch:
        write_sample(settings, Path(scratch))
        for number in range(settings.rounds):
            first = number % len(names)  # each takes its turn to go first
            for name in names[first:] + names[:first]:
                results[name].append(run(name, settings, Path(scratch)))
                print(f"round {number + 1}: {name}: {results[name][-1]['train_runtime']:.1f} s", flush=True)
    return 0 if summarize(results) else 1


if __name__ == "__main__":
    sys.exit(main())
