"""Show a run's progress: on standard output, in TensorBoard's event files, and to trackers."""

from __future__ import annotations

import importlib
import math
import time
from pathlib import Path
from typing import Any, Mapping

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from sm_launch.entry_points.hf import devices
from sm_launch.entry_points.hf.options.renames import eval_strategy
from sm_launch.entry_points.hf.trainer_log import Metrics, Report
from sm_launch.entry_points.shared.wording import ProgressLines


class ProgressLog(TrainerCallback):
    def __init__(self, report: Report, last_step: int) -> None:
        self._report, self._last_step = report, last_step
        self._lines, self._last_progress = ProgressLines(), -math.inf
        self._compilations = 0

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        # Training may end at any evaluation, and the mean loss is read from the log.
        by_epoch = eval_strategy(args) == "epoch"
        evaluates = control.should_evaluate or (by_epoch and float(state.epoch).is_integer())
        control.should_log |= evaluates or state.global_step >= self._last_step

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: Metrics, **_: object
    ) -> None:
        # Each compilation takes seconds or minutes, so a count that keeps growing is what to look for in a slow job.
        compilations = devices.compilations(args.device) if "loss" in logs else 0
        if compilations > self._compilations:
            self._compilations = compilations
            compiler = "XLA" if args.device.type == "xla" else "torch.compile"
            self._report.say(f"{compiler} has compiled {compilations} graphs by step {state.global_step}.")
        now = time.monotonic()
        if "loss" in logs and (now - self._last_progress >= 1 or state.global_step >= self._last_step):
            self._last_progress = now
            self._report.say(self._lines.line(state.global_step, self._last_step, logs["loss"]))

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, metrics: Metrics, **_: object
    ) -> None:
        for name, value in metrics.items():
            self._report.metric(name, value)


class TensorBoardLog(TrainerCallback):
    """The same on every release, and with the evaluations before and after training. Without a folder it is off."""

    def __init__(self, folder: Path | None, report: Report) -> None:
        self._writer = _open_writer(folder) if folder else None
        if folder and not self._writer:
            report.say("No TensorBoard logs: neither tensorboard nor tensorboardX is installed.")

    def write(self, values: Mapping[str, object], step: int) -> None:
        for name, value in values.items():
            if self._writer and isinstance(value, (int, float)):
                tag = name.replace("_", "/", 1) if name.startswith("eval_") else f"train/{name}"
                self._writer.add_scalar(tag, value, step)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: Metrics, **_: object
    ) -> None:
        self.write(logs, state.global_step)

    def close(self) -> None:
        if self._writer:
            self._writer.close()


def tell_trackers(trainer: Trainer, metrics: Metrics, report: Report) -> None:
    """The final scores do not pass through the Trainer's log, from which MLflow and Weights & Biases get the rest."""
    scores = {name: value for name, value in metrics.items() if isinstance(value, (int, float))}
    for callback in trainer.callback_handler.callbacks:
        if type(callback).__name__ in ("MLflowCallback", "WandbCallback"):
            try:
                callback.on_log(trainer.args, trainer.state, trainer.control, model=trainer.model, logs=scores)
            except Exception as error:  # The model is saved, which no tracker's fault may undo.
                report.say(f"warning: {type(callback).__name__} did not take the final scores: {error}")


def _open_writer(folder: Path) -> Any:
    for module in ("torch.utils.tensorboard", "tensorboardX"):
        try:
            summary_writer = importlib.import_module(module).SummaryWriter
        except (ImportError, AttributeError, TypeError):  # The last two mean an unfitting setuptools or protobuf.
            continue
        return summary_writer(str(folder), flush_secs=10)
    return None
