"""The trainer's checkpoints: when to save, what to resume from, and the best model at the end.

Rank 0 alone writes whole weights, and hosts share no disk while they run, so nothing here expects another host's file.
"""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, Callable

from transformers import TrainerCallback, TrainerState, TrainingArguments

from sm_launch.entry_points import seals
from sm_launch.entry_points.checkpoints import Checkpoints
from sm_launch.entry_points.hf.best import Best
from sm_launch.entry_points.hf.errors import UsageError
from sm_launch.entry_points.hf.renames import eval_strategy
from sm_launch.entry_points.hf.report import Report

_SPOT_SECONDS, _OTHER_SECONDS = 300, 1800
_KEPT = 3
_WEIGHTS = (".safetensors", "pytorch_model.bin", ".index.json", "config.json")


def spot_save_steps(total_steps: int) -> int:
    return min(math.ceil(total_steps / 10), 500)


def timer_seconds(wanted: float | None, given: dict[str, Any], spot: bool) -> float | None:
    if wanted or spot:
        return wanted or _SPOT_SECONDS
    return None if given.get("save_strategy") == "no" else _OTHER_SECONDS


class _Checkpoints(Checkpoints):
    def save_once(self, step: int, best: int | None, write: Callable[[], None]) -> None:
        self._spared = best
        if step not in self._good:
            with self.saving(step):
                write()

    def fault_of_weights(self, step: int) -> str | None:
        """What is wrong with rank 0's copy of a checkpoint's weights."""
        fault = seals.fault(self._path(step), only=_WEIGHTS) if self._ranks.rank == 0 else None
        return self._ranks.gather(fault)[0]

    def with_whole_weights(self) -> dict[int, Path]:
        steps = self._ranks.gather(sorted(self._steps()))[0]
        return {step: self._path(step) for step in steps if not self.fault_of_weights(step)}


class Saver(TrainerCallback):
    """Takes over the Trainer's pruning, which trusts any folder that it sees."""

    def __init__(
        self, args: TrainingArguments, seconds: float | None, steps_per_epoch: int, best: Best, report: Report
    ) -> None:
        self._args, self._steps_per_epoch, self._best, self._report = args, steps_per_epoch, best, report
        self._checkpoints = _Checkpoints(args.output_dir, every_seconds=seconds, keep=args.save_total_limit or _KEPT)
        args.save_total_limit = None

    def resume_point(self) -> Path | None:
        """The job's own newest checkpoint, or else the one that the user named."""
        named = str(self._args.resume_from_checkpoint or "false")
        own = self._checkpoints.latest()
        if own or named.lower() in ("true", "false"):
            return own
        if not any(file.name.endswith(_WEIGHTS) for file in Path(named).glob("*")):
            raise UsageError(f"{named} holds no checkpoint. Give --resume_from_checkpoint a checkpoint-<step> folder.")
        return Path(named)

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        control.should_save |= self._checkpoints.due()
        if control.should_save:
            # A resumed run would lack the losses since the last log, and the evaluation that ends this epoch.
            control.should_log = True
            by_epoch = eval_strategy(args) == "epoch"
            control.should_evaluate |= by_epoch and state.global_step % self._steps_per_epoch == 0

    def save(self, state: TrainerState, write: Callable[[], None]) -> None:
        self._checkpoints.save_once(state.global_step, self._best.step(state) if self._best.wanted else None, write)

    def with_whole_weights(self) -> dict[int, Path]:
        return self._checkpoints.with_whole_weights()

    def load_best(self, trainer: Any) -> None:
        """Put the best evaluated weights into every rank's model, if the user asked for that."""
        for step, value in self._best.ranking(trainer.state) if self._best.wanted else ():
            if step == trainer.state.global_step:
                return
            fault = self._checkpoints.fault_of_weights(step)
            if fault:
                self._report.say(f"warning: the best model, checkpoint-{step}, cannot be used: {fault}")
                continue
            trainer.load_checkpoint_weights(Path(self._args.output_dir, f"checkpoint-{step}"))
            self._report.say(f"Keeping the best model, from step {step} ({self._best.metric}={value:.4f}).")
            return
