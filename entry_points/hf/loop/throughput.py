"""A throughput run: a few steps as training takes them, timed from the end of the first."""

from __future__ import annotations

import time
from typing import Any

from transformers import TrainerCallback

from sm_launch.entry_points.hf import devices
from sm_launch.entry_points.hf.callbacks.divergence import Diverged, Watch
from sm_launch.entry_points.hf.loop.trainer import TokenTrainer
from sm_launch.entry_points.hf.trainer_log import Report
from sm_launch.entry_points.hf.usage_error import UsageError


def measure(trainer: TokenTrainer, watch: Watch, report: Report) -> dict[str, Any]:
    clock = _Clock()
    trainer.add_callback(clock)
    try:
        runtime = trainer.take_steps(watch)
    except Diverged as diverged:
        raise UsageError(f"{diverged}. Lower --learning_rate, or add --warmup_steps.") from None
    last, samples = trainer.state.global_step, trainer.schedule.samples
    pace = (samples(last) - samples(1)) / (clock.ends[last] - clock.ends[1])
    if clock.graphs[last] > clock.graphs[1]:
        report.say("warning: the timed steps include compiling, so training is faster than this. Time a longer run.")
    return {
        "throughput_samples_per_second": pace,
        "train_loss": trainer.mean_train_loss(),
        "train_runtime": runtime,
        "global_step": last,
    }


class _Clock(TrainerCallback):
    """A step's logged loss is gathered from all devices, so by then they have finished the step."""

    def __init__(self) -> None:
        self.ends: dict[int, float] = {}
        self.graphs: dict[int, int] = {}

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_log = True

    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.ends.setdefault(state.global_step, time.perf_counter())
        self.graphs.setdefault(state.global_step, devices.compilations(args.device))
