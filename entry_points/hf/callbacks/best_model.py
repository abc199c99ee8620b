"""Which evaluation was the best, and when to stop waiting for a better one.

The Trainer's log is the record, since it is saved with each checkpoint: a resumed run decides as an unbroken one.
"""

from __future__ import annotations

import math
from typing import Mapping

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from sm_launch.entry_points.hf.usage_error import UsageError
from sm_launch.entry_points.shared.tasks import Task


class BestModel(TrainerCallback):
    """Replaces the Trainer's own choice of the best model, which would trust a half-written checkpoint."""

    def __init__(self, args: TrainingArguments, task: Task, patience: int | None, threshold: float) -> None:
        name = args.metric_for_best_model or "loss"
        self.metric = name if name.startswith("eval_") else f"eval_{name}"
        self.load_at_end = bool(args.load_best_model_at_end)
        if self.metric[len("eval_") :] not in task.metrics:
            if self.load_at_end or patience:
                choices = " or ".join(task.metrics)
                raise UsageError(f"--metric_for_best_model takes {choices} for {task.name}, not {name!r}.")
            self.metric, args.greater_is_better = "eval_loss", False
        self._sign = -1 if args.greater_is_better else 1
        self._patience, self._threshold = patience, threshold
        self._saves = self.load_at_end or args.save_strategy == "best"
        if args.save_strategy == "best":
            args.save_strategy = type(args.save_strategy)("no")
        args.load_best_model_at_end = False
        args.metric_for_best_model = self.metric if args.lr_scheduler_type == "reduce_lr_on_plateau" else None

    def badness(self, metrics: Mapping[str, float]) -> float:
        return self._sign * metrics[self.metric] if math.isfinite(metrics["eval_loss"]) else math.inf

    def ranking(self, state: TrainerState) -> list[tuple[int, float]]:
        """Each evaluated step with its metric, best first."""
        entries = sorted(self._evaluations(state), key=self.badness)
        return [(int(entry["step"]), entry[self.metric]) for entry in entries if self.badness(entry) < math.inf]

    def step(self, state: TrainerState) -> int | None:
        return next((step for step, _ in self.ranking(state)), None)

    def out_of_patience(self, state: TrainerState) -> bool:
        lowest, waited = math.inf, 0
        for badness in map(self.badness, self._evaluations(state)):
            waited = 0 if badness < lowest - self._threshold else waited + 1
            lowest = min(lowest, badness)
        return self._patience is not None and waited >= self._patience

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        control.should_evaluate |= self.load_at_end and control.should_training_stop

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        control.should_save |= self._saves and self.step(state) == state.global_step
        control.should_training_stop |= self.out_of_patience(state)

    def _evaluations(self, state: TrainerState) -> list[dict[str, float]]:
        # Step 0, which eval_on_start adds, has no checkpoint to return to.
        entries = (entry for entry in state.log_history if self.metric in entry and entry["step"])
        return list({entry["step"]: entry for entry in entries}.values())
