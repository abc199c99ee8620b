"""Watch for numbers that are no longer finite: a loss that diverges, and gradients that overflow in fp16."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Callable

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from sm_launch.entry_points.hf import devices
from sm_launch.entry_points.hf.callbacks.best_model import BestModel
from sm_launch.entry_points.hf.trainer_log import Metrics, Report
from sm_launch.entry_points.hf.usage_error import UsageError

# A scaler starts at 2 ** 16 and halves until the gradients fit, so a sound run may begin with this many.
_USUAL_AT_THE_START = 16
_MANY = 0.1
# In fp16 one batch can overflow with sound weights, which the scaler then spares. So many in a row are no accident.
_FP16_IN_A_ROW = 10
# A GPU's losses are read when the Trainer waits for it anyway, and after so many steps at the latest.
_MOST_UNREAD = 100
_SMALLEST_FLOAT32 = 2.0**-149


class Diverged(Exception):
    """Every worker raises it at the same step."""

    def __init__(self, step: int, loss: float) -> None:
        super().__init__(f"the loss became {loss} at step {step}")
        self.step = step


class DivergenceGuard(TrainerCallback):
    """Raises `Diverged` at a loss that is not finite. It must come last, to know whether the step will be saved."""

    def __init__(self, best: BestModel, weights: Callable[[], dict[str, torch.Tensor]], copy: Path | None) -> None:
        """The best `weights` so far are written to the file `copy`, if there is one."""
        self._best, self._weights, self._copy = best, weights, copy
        self.copied_step: int | None = None
        self._step_loss: torch.Tensor = 0
        self._unread: list[tuple[int, torch.Tensor]] = []
        self._in_a_row = 0

    def add_loss(self, loss: torch.Tensor) -> None:
        self._step_loss = self._step_loss + loss.detach()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._unread.append((state.global_step, self._step_loss))
        self._step_loss = 0
        pauses = control.should_log or control.should_save or control.should_evaluate or control.should_training_stop
        if pauses or args.device.type == "cpu":
            self._read(args)
        elif args.device.type == "xla":  # It records a step while it runs the one before.
            self._read(args, leave=1)
        elif len(self._unread) >= _MOST_UNREAD:
            self._read(args)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._read(args)  # A save by epoch is asked for only now.

    def _read(self, args: TrainingArguments, leave: int = 0) -> None:
        """This waits for the device, which then stands idle until the host has queued the next step."""
        count = len(self._unread) - leave
        if count <= 0:
            return
        if not leave:
            devices.end_graph(args.device)
        read, self._unread = self._unread[:count], self._unread[count:]
        totals = devices.sum_over_workers([loss.item() for _, loss in read], args)
        for (step, _), total in zip(read, totals):
            self._in_a_row = 0 if math.isfinite(total) else self._in_a_row + 1
            if self._in_a_row >= (_FP16_IN_A_ROW if args.fp16 else 1):
                raise Diverged(step - self._in_a_row + 1, total)

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, metrics: Metrics, **_: object
    ) -> None:
        if not math.isfinite(metrics["eval_loss"]):
            raise Diverged(state.global_step, metrics["eval_loss"])
        # With load_best_model_at_end each best is a checkpoint. Otherwise its weights alone are put aside.
        is_new_best = self._copy and self._best.step(state) == state.global_step
        if is_new_best and not self._best.load_at_end and 0 < state.global_step < state.max_steps:
            self.copied_step = state.global_step
            weights = self._weights()
            if args.process_index == 0:
                torch.save(weights, self._copy)


class SkippedSteps(TrainerCallback):
    """Counts the steps that the loss scaler left out because their gradients overflowed.

    The count is kept in the Trainer's log, which spans resumes. Reading the scale waits for the GPU, so it is read
    only when the Trainer logs.
    """

    def __init__(self, trainer: Trainer, report: Report, needs_a_model: bool) -> None:
        self._trainer, self._report, self._needs_a_model = trainer, report, needs_a_model
        self._scale: float | None = None
        self._skipped, self._next_warning = 0, _USUAL_AT_THE_START + 1

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self._scale is None and (scaler := self._scaler()):
            self._scale = scaler.get_scale()
            self._skipped = max((entry.get("skipped_steps", 0) for entry in state.log_history), default=0)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if args.fp16 and args.deepspeed:
            self._skipped = self._trainer.model_wrapped.skipped_steps
        elif self._scale is not None:
            # Each skipped step halves the scale. A fused optimizer, and XLA's, give no other sign of it.
            scale = max(self._scaler().get_scale(), _SMALLEST_FLOAT32)
            self._skipped += max(round(math.log2(self._scale / scale)), 0)
            self._scale = scale
        else:
            return
        state.log_history[-1]["skipped_steps"] = self._skipped
        if self._skipped >= self._next_warning and self._are_many(state):
            self._next_warning = 2 * self._skipped
            self._warn(state)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self._needs_a_model and self._skipped >= state.global_step > 0:
            raise UsageError(
                f"nothing was learnt: the gradients overflowed in fp16 at all {state.global_step:,} steps, so each "
                "was skipped. Give the loss scale more steps to settle, or train with --fp16 false or --bf16."
            )
        if self._are_many(state):
            self._warn(state)

    def _scaler(self) -> torch.amp.GradScaler:
        """Accelerate's, or the Trainer's own in the releases before it."""
        return getattr(getattr(self._trainer, "accelerator", self._trainer), "scaler", None)

    def _are_many(self, state: TrainerState) -> bool:
        return self._skipped > _MANY * state.global_step

    def _warn(self, state: TrainerState) -> None:
        self._report.say(
            f"warning: {self._skipped:,} of {state.global_step:,} steps were skipped, since their gradients "
            f"overflowed in fp16. Lower --learning_rate, or train with --fp16 false or, on a GPU that has it, --bf16."
        )
