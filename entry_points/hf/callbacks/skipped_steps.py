"""Count the steps that change no weight, because their gradients overflowed and the loss scaler left them out."""

from __future__ import annotations

import math
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from sm_launch.entry_points.hf.trainer_log import Report
from sm_launch.entry_points.hf.usage_error import UsageError

# A scaler starts at 2 ** 16 and halves until the gradients fit, so a sound run may begin with this many.
_USUAL_AT_THE_START = 16
_MANY = 0.1
_SMALLEST_FLOAT32 = 2.0**-149
_ADVICE = "Lower --learning_rate, or train with --fp16 false or, on a GPU that has it, --bf16."


class SkippedSteps(TrainerCallback):
    """The count is kept in the Trainer's log, which spans resumes. Only there is the GPU waited for."""

    def __init__(self, trainer: Trainer, report: Report, needs_a_model: bool) -> None:
        self._trainer, self._report, self._needs_a_model = trainer, report, needs_a_model
        self._scale: float | None = None
        self._skipped, self._next_warning = 0, _USUAL_AT_THE_START + 1

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._scale is None and (scaler := self._scaler()):
            self._scale = scaler.get_scale()
            self._skipped = max((entry.get("skipped_steps", 0) for entry in state.log_history), default=0)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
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

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._needs_a_model and self._skipped >= state.global_step > 0:
            raise UsageError(
                f"nothing was learnt: the gradients overflowed in fp16 at all {state.global_step:,} steps, so each "
                "was skipped. Give the loss scale more steps to settle, or train with --fp16 false or --bf16."
            )
        if self._are_many(state):
            self._warn(state)

    def _scaler(self) -> Any:
        """Accelerate's, or the Trainer's own in the releases before it."""
        return getattr(getattr(self._trainer, "accelerator", self._trainer), "scaler", None)

    def _are_many(self, state: TrainerState) -> bool:
        return self._skipped > _MANY * state.global_step

    def _warn(self, state: TrainerState) -> None:
        self._report.say(
            f"warning: {self._skipped:,} of {state.global_step:,} steps were skipped, since their gradients "
            f"overflowed in fp16. {_ADVICE}"
        )
