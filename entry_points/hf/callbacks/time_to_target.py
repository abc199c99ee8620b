"""A run that is measured in samples: when it evaluates, when it ends, and how long it took to its target.

All of it follows from the step and from the Trainer's log, which each checkpoint holds. So every worker decides alike,
and a resumed run as an unbroken one.
"""

from __future__ import annotations

import math
from typing import Any, Mapping

from transformers import TrainerCallback, TrainerState

from sm_launch.entry_points.hf import devices
from sm_launch.entry_points.hf.callbacks.mlperf_log import Events, now_ms
from sm_launch.entry_points.hf.dataset.batches import Schedule
from sm_launch.entry_points.hf.options.parsing import Options
from sm_launch.entry_points.hf.options.renames import eval_strategy

# In entries of the Trainer's log: the clock's reading.
_SECONDS = "run_seconds"


class Goal(TrainerCallback):
    """Must come before the callbacks that ask whether the step is evaluated."""

    def __init__(self, options: Options, args: Any, schedule: Schedule, last_step: int, events: Events) -> None:
        self.target, self._last_step = options.target_mlm_accuracy, last_step
        self._counts_samples = self.target or options.max_samples_termination or options.eval_iter_samples
        self._args, self._samples, self._events = args, schedule.samples, events
        self._every = options.eval_iter_samples
        if self.target and not self._every and eval_strategy(args) == "no":
            self._every = schedule.samples(schedule.steps_per_epoch)
        self._first = options.eval_iter_start_samples
        self._started_ms, self._earlier_seconds = 0, 0.0
        self._in_block = self._has_stopped = False

    def start_clock(self) -> None:
        if self.target:
            devices.add_up([0], self._args)  # no worker may have a head start
        self._events.stop("init_stop")
        self._started_ms = now_ms()
        self._events.start("run_start", self._started_ms)

    def stop_clock(self, state: TrainerState, time_ms: int | None = None) -> None:
        if not self._has_stopped:
            self._has_stopped = True
            self._end_block(state)
            status = "success" if self._success(state) else "aborted"
            self._events.stop("run_stop", time_ms, status=status, **self._place(state))

    def is_over(self, state: TrainerState) -> bool:
        return state.global_step >= self._last_step or self._success(state) is not None

    def metrics(self, state: TrainerState, before: Mapping[str, float], after: Mapping[str, float]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if self._counts_samples:
            found["samples_trained"] = self._samples(state.global_step)
        if self.target:
            success = self._success(state)
            found.update(
                target_reached=success is not None,
                eval_mlm_accuracy_before=before["eval_accuracy"],
                eval_mlm_accuracy=after["eval_accuracy"],
            )
            if success:
                found.update(samples_to_target=self._samples(success["step"]))
            if success and _SECONDS in success:  # a checkpoint of a run without a target has no clock
                found.update(time_to_target=success[_SECONDS])
        return found

    def verdict(self, metrics: Mapping[str, Any]) -> list[str]:
        if not self.target:
            return []
        lines = [
            f"{'Reached' if metrics['target_reached'] else 'Missed'} the target of {self.target:g}: "
            f"the accuracy is {metrics['eval_mlm_accuracy']:.4f} after {metrics['samples_trained']:,} samples."
        ]
        if metrics["eval_mlm_accuracy_before"] >= self.target:
            lines.append("warning: the starting model met the target already. Raise it, or start from other weights.")
        return lines

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        self._earlier_seconds = max((entry.get(_SECONDS, 0.0) for entry in state.log_history), default=0.0)

    def on_step_begin(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if not self._in_block:
            self._in_block = True
            self._events.start("block_start", **self._place(state))

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        step = state.global_step
        is_last = step >= self._last_step
        control.should_evaluate |= self._marks(step) > self._marks(step - 1) or bool(is_last and self.target)
        control.should_training_stop |= is_last

    def on_log(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if self.target:
            self._read_clock(state)

    def before_evaluation(self, state: TrainerState) -> None:
        self._end_block(state)
        self._events.start("eval_start", **self._place(state))

    def on_evaluate(self, args: Any, state: TrainerState, control: Any, metrics: dict[str, float], **_: Any) -> None:
        self._events.point("eval_accuracy", metrics["eval_accuracy"], **self._place(state))
        self._events.stop("eval_stop", **self._place(state))
        if self._success(state):
            control.should_training_stop = True
            self.stop_clock(state, self._read_clock(state))

    def _read_clock(self, state: TrainerState) -> int:
        now = now_ms()
        state.log_history[-1][_SECONDS] = self._earlier_seconds + (now - self._started_ms) / 1000
        return now

    def _marks(self, step: int) -> int:
        """How many of the sample counts that call for an evaluation lie behind this step."""
        if not (self._every and step):
            return 0
        first = self._every if self._first is None else self._first
        return max((self._samples(step) - first) // self._every + 1, 0)

    def _success(self, state: TrainerState) -> dict[str, Any] | None:
        """The log's entry for the evaluation that reached the target."""
        for entry in state.log_history if self.target else ():
            if entry["step"] and entry.get("eval_accuracy", 0) >= self.target and math.isfinite(entry["eval_loss"]):
                return entry
        return None

    def _end_block(self, state: TrainerState) -> None:
        if self._in_block:
            self._in_block = False
            self._events.stop("block_stop", **self._place(state))

    def _place(self, state: TrainerState) -> dict[str, int]:
        # BERT's rules count samples under the name epoch_num.
        return dict.fromkeys(("samples_count", "epoch_num"), self._samples(state.global_step))
