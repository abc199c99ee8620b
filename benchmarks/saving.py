"""How long a checkpoint holds up training, against a blocking save in the same run, and how large LoRA's is.

The blocking save writes every file, checksums it on one thread and prunes, all before the next step.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

from safetensors.torch import load_file

from benchmarks import common, generated
from sm_launch.entry_points.checkpoints import seals
from sm_launch.entry_points.data.examples import Example
from sm_launch.entry_points.hf import train, trainer_log
from sm_launch.entry_points.hf.fast import allocator
from sm_launch.entry_points.hf.loop import saved_state, snapshots

# The run takes these in turn, one for each stretch of steps.
WAYS = ("none", "blocking", "background")
MOST_STALL, MOST_SIZE = 1 / 3, 0.05
# The presets' rank, and at that rank Llama 2 7B's adapters, in weights, and its base in 16 bits, in bytes.
RANK, ADAPTERS_OF_7B, BASE_OF_7B = 16, 39_976_960, 13_476_831_232


def run(work: common.Workload, name: str, **options: object) -> Path:
    """Train in this process, and return the folder of checkpoints."""
    folder = work.folder / name
    (folder / "scratch").mkdir(parents=True)
    environment = {
        "SM_CHANNEL_TRAIN": work.path("train"),
        "SM_CHANNEL_VALIDATION": work.path("validation"),
        "SM_MODEL_DIR": folder / "model",
        "SM_OUTPUT_DATA_DIR": folder / "output",
        "SM_LAUNCH_CHECKPOINT_DIR": folder / "checkpoints",
        "SM_LAUNCH_CACHE_DIR": folder / "cache",
    }
    options = {"task": work.task, "model": work.model, "per_device_train_batch_size": 2, **options}
    variables = mock.patch.dict(os.environ, {name: str(place) for name, place in environment.items()})
    with variables, contextlib.redirect_stdout(io.StringIO()):
        train.train([f"--{name}={value}" for name, value in options.items()], folder / "scratch")
    return folder / "checkpoints"


def time_saves(work: common.Workload, rounds: int, steps: int) -> dict[str, dict[str, float]]:
    """For each way, the median seconds that training stands still, and that a save and the steps after it take."""
    starts: list[float] = []
    stalls: list[float] = []

    class Timed(train.TrainerCheckpoints):
        _buffers: snapshots.Buffers

        def save_once(self, step: int, best: int | None, write: Callable[[], None]) -> None:
            if step != (len(starts) + 1) * steps:  # The Trainer asks again at an epoch's end.
                return
            # What the last save has left undone counts towards it.
            self._timing(self.finish)
            way = WAYS[len(starts) % len(WAYS)]
            starts.append(time.perf_counter())
            stalls.append(0.0)
            if way == "blocking":
                # A real run has no blocking save between two others, which would free their buffers.
                kept, self._buffers = self._buffers, snapshots.Buffers()
                with mock.patch.object(seals, "THREADS", 1), mock.patch.object(snapshots, "room", return_value=0):
                    super().save_once(step, best, write)
                    self.finish()
                self._buffers = kept
            elif way == "background":
                super().save_once(step, best, write)
            stalls[-1] = time.perf_counter() - starts[-1]

        def on_step_end(self, *args: object, **keywords: object) -> None:
            self._timing(lambda: super(Timed, self).on_step_end(*args, **keywords))

        def _timing(self, call: Callable[[], None]) -> None:
            began = time.perf_counter()
            call()
            if stalls:
                stalls[-1] += time.perf_counter() - began

    with mock.patch.object(train, "TrainerCheckpoints", Timed):
        run(work, "timed", max_steps=(rounds * len(WAYS) + 1) * steps, save_steps=steps, save_total_limit=2)
    stretches = [end - start for start, end in itertools.pairwise(starts)]
    return {
        way: {
            "stall": statistics.median(stalls[at : -1 : len(WAYS)]),
            "stretch": statistics.median(stretches[at :: len(WAYS)]),
        }
        for at, way in enumerate(WAYS)
    }


def size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def main() -> int:
    allocator.ask_for_huge_pages()  # The trainer does so when it is the program.
    parser = common.argument_parser(__doc__)
    parser.add_argument("--model", choices=("smollm2", "qwen3", "distilgpt2"), default="smollm2")
    parser.add_argument("--rounds", type=common.positive, default=5)
    parser.add_argument("--steps", type=common.positive, default=6, help="between two saves")
    parser.add_argument("--tiny", action="store_true", help="only show that it runs")
    args = parser.parse_args()
    trainer_log.silence_libraries()
    machine = common.Machine.detect(args.threads)
    with tempfile.TemporaryDirectory() as scratch:
        work = common.Workload("sft", Path(scratch, "model"), 128, Path(scratch))
        words = generated.write_model(args.model, work.model, args.tiny)
        # Every step does the same work, so that the stretches compare.
        examples = [Example("generated", text=" ".join(words[:32]), completion=" ".join(words[32:64]))] * 1000
        work.write(examples, examples[:2])
        base = size(work.model)
        saved = run(work, "lora", lora_r=RANK, max_steps=1, save_steps=1) / "checkpoint-1"
        adapter, trained = size(saved), sum(each.numel() for each in load_file(saved / saved_state.TRAINED).values())
        ways = time_saves(work, args.rounds, args.steps)
        whole = size(next((work.folder / "timed" / "checkpoints").iterdir()))

    print(f"{args.model}, {machine}. A checkpoint has {whole / 1e6:,.0f} MB.")
    print(f"{'':12}{'stall':>9}{'time lost':>12}")
    for way in WAYS[1:]:
        print(f"{way:12}{ways[way]['stall']:8.2f}s{ways[way]['stretch'] - ways['none']['stretch']:11.2f}s")
    print("The time lost also counts what the writing thread takes from the steps that follow.")
    print(
        f"A LoRA checkpoint of rank {RANK} has {adapter / 1e6:,.1f} MB, {adapter / base:.1%} of this base, "
        f"or {adapter / trained:.2f} bytes for each trained weight."
    )
    ratio = ways["background"]["stall"] / ways["blocking"]["stall"]
    share = adapter / trained * ADAPTERS_OF_7B / BASE_OF_7B
    targets = {
        f"the stall is at most a third of a blocking save's: {ratio:.2f}": ratio <= MOST_STALL,
        f"scaled to Llama 2 7B, a LoRA checkpoint is under {MOST_SIZE:.0%} of the base: {share:.1%}": share < MOST_SIZE,
    }
    common.save_results(args.json, {"machine": str(machine), "ways": ways, "lora": share, "targets": targets})
    return common.judge(targets)


if __name__ == "__main__":
    sys.exit(main())
