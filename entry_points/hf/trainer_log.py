"""All that the trainer prints, and its files of results. The command line and SageMaker parse these lines."""

from __future__ import annotations

import hashlib
import json
import math
import time
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import huggingface_hub.utils
import transformers

from sm_launch.entry_points.hf import devices
from sm_launch.entry_points.hf.options.renames import eval_strategy
from sm_launch.entry_points.shared.printable import printable

if TYPE_CHECKING:
    from sm_launch.entry_points.hf.preparation import Prepared

_CELLS = 20


def silence_libraries() -> None:
    transformers.logging.set_verbosity_error()
    transformers.utils.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    huggingface_hub.utils.logging.set_verbosity_error()
    huggingface_hub.utils.disable_progress_bars()


def progress_line(step: int, total: int, loss: float) -> str:
    filled = _CELLS * step // total
    return f"[{'#' * filled}{'-' * (_CELLS - filled)}] {step}/{total} steps loss={loss:.4f}"


class Report(transformers.TrainerCallback):
    """Speaks on rank 0 and is silent elsewhere."""

    last_step: int

    def __init__(self, speaks: bool) -> None:
        self._speaks = speaks
        self._last_progress = -math.inf
        self._compilations = 0
        self._first_step: int | None = None

    def say(self, *lines: str) -> None:
        if self._speaks:
            for line in lines:
                print(printable(line), flush=True)

    def metric(self, name: str, value: float) -> None:
        self.say(f"metric {name}={value:.4f}" if isinstance(value, float) else f"metric {name}={int(value)}")

    def finish(self, metrics: dict[str, float], folder: Path, trainer: Any) -> None:
        curves = _curves(metrics, trainer)
        metrics = {**metrics, **self._pace(metrics, trainer), **_lowest(metrics, curves["validation"])}
        if skipped := [entry["skipped_steps"] for entry in trainer.state.log_history if "skipped_steps" in entry]:
            metrics["skipped_steps"] = skipped[-1]
        for name, value in metrics.items():
            self.metric(name, value)
        if self._speaks:
            strict = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "metrics.json").write_text(json.dumps(strict, indent=2) + "\n")
            (folder / "curves.json").write_text(json.dumps(curves) + "\n")
            if "eval_loss" in metrics:
                (folder / "evaluation.json").write_text(json.dumps(_evaluation(trainer.data)) + "\n")

    def _pace(self, metrics: dict[str, float], trainer: Any) -> dict[str, float]:
        step, schedule = trainer.state.global_step, trainer.schedule
        pace = {"epochs": step / schedule.steps_per_epoch}
        # After a resume the runtime is that of the steps since.
        if self._first_step is not None and metrics["train_runtime"] > 0:
            samples = schedule.samples(step) - schedule.samples(self._first_step)
            pace["train_samples_per_second"] = metrics.get(
                "throughput_samples_per_second", samples / metrics["train_runtime"]
            )
        return pace

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._first_step = state.global_step

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Training may end at any evaluation, and the mean loss is read from the log.
        by_epoch = eval_strategy(args) == "epoch"
        evaluates = control.should_evaluate or (by_epoch and float(state.epoch).is_integer())
        control.should_log |= evaluates or state.global_step >= self.last_step

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        # Each compilation takes seconds or minutes, so a count that keeps growing is what to look for in a slow job.
        compilations = devices.compilations(args.device) if "loss" in logs else 0
        if compilations > self._compilations:
            self._compilations = compilations
            compiler = "XLA" if args.device.type == "xla" else "torch.compile"
            self.say(f"{compiler} has compiled {compilations} graphs by step {state.global_step}.")
        now = time.monotonic()
        if "loss" in logs and (now - self._last_progress >= 1 or state.global_step >= self.last_step):
            self._last_progress = now
            self.say(progress_line(state.global_step, self.last_step, logs["loss"]))

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **_: Any) -> None:
        for name, value in metrics.items():
            self.metric(name, value)


def _curves(metrics: dict[str, float], trainer: Any) -> dict[str, list[tuple[float, float]]]:
    """Each finite loss with its epoch. The Trainer's log is in every checkpoint, so it spans resumes."""
    history = trainer.state.log_history
    train, validation = ({row["step"]: row[key] for row in history if key in row} for key in ("loss", "eval_loss"))
    if "eval_loss" in metrics:  # a throughput run has none
        validation[0] = metrics["eval_loss_before"]
    if "eval_loss" in metrics and "diverged" not in metrics:
        validation.setdefault(trainer.state.global_step, metrics["eval_loss"])
    steps = trainer.schedule.steps_per_epoch
    return {
        name: [(step / steps, loss) for step, loss in sorted(losses.items()) if math.isfinite(loss)]
        for name, losses in (("train", train), ("validation", validation))
    }


def _evaluation(data: Prepared) -> dict[str, object]:
    """What was scored, so that a report ranks only runs that took the same test."""
    examples, tokens = data.validation, 0
    for index in range(len(examples.lengths)):
        ids, labels = examples.example(index, 0)
        # A sum, since the order of the examples changes no score.
        tokens += int.from_bytes(hashlib.sha256(ids.tobytes() + labels.tobytes()).digest()[:8], "big")
    return {"examples": data.validation_digest, "tokens": f"{tokens:x}", "labels": data.label_names}


def _lowest(metrics: dict[str, float], validation: list[tuple[float, float]]) -> dict[str, float]:
    # Only a run that diverged can end with its starting model.
    points = [(loss, epoch) for epoch, loss in validation if epoch or "diverged" in metrics]
    if not points:
        return {}
    loss, epoch = min(points)
    if metrics["eval_loss"] < loss and not math.isclose(metrics["eval_loss"], loss, rel_tol=1e-5):
        # It was rescued from a checkpoint between two evaluations, whose step the failure reason gives.
        return {"lowest_eval_loss": metrics["eval_loss"]}
    return {"lowest_eval_loss": loss, "lowest_eval_epoch": epoch}
