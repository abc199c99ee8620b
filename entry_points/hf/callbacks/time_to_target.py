"""A run that is measured in samples: when it evaluates, when it ends, and how long it took to its target.

All of it follows from the step and from the Trainer's log, which each checkpoint holds. So every worker decides alike,
and a resumed run decides as an unbroken one would.
"""

from __future__ import annotations

import logging
import math
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from sm_launch.entry_points.hf import devices
from sm_launch.entry_points.hf.dataset.batches import Schedule
from sm_launch.entry_points.hf.options.parsing import Options
from sm_launch.entry_points.hf.options.renames import eval_strategy
from sm_launch.entry_points.hf.trainer_log import Metrics
from sm_launch.entry_points.hf.usage_error import import_for

# The key under which the Trainer's log holds the clock's reading.
_SECONDS = "run_seconds"


class MLPerfLog:
    """MLPerf's events, written by mlperf-logging. Making one starts the phase of initialisation."""

    def __init__(self, enabled: bool) -> None:
        self._log = None
        if enabled:
            mllog = import_for("--target_mlm_accuracy", "mlperf_logging.mllog.mllog", "mlperf-logging")
            # This logger is outside logging's tree, so that no library's handler repeats an event.
            lines = logging.Logger("mlperf")
            lines.addHandler(logging.StreamHandler(sys.stdout))
            root = re.escape(str(Path(__file__).parents[2]))
            self._log = mllog.MLLogger(lines, default_stack_offset=2, root_dir=root)
        self.write("cache_clear", os.environ.get("SM_LAUNCH_CACHES_CLEARED") == "1")
        self.write("init_start")

    def write(self, key: str, value: object = None, metadata: object = None, time_ms: int | None = None) -> None:
        """The keys that open and close an interval end in _start and _stop. Any other marks a point in time."""
        if self._log:
            intervals = {"start": self._log.start, "stop": self._log.end}
            intervals.get(key.rpartition("_")[2], self._log.event)(key, value, metadata or {}, time_ms=time_ms)

    def describe(self, trainer: Trainer, options: Options, length: int) -> None:
        args = trainer.args
        device = torch.cuda.get_device_name() if args.device.type == "cuda" else args.device.type
        warmup = args.get_warmup_steps(trainer.total_steps)
        optimizer = "lamb" if options.lamb else getattr(args.optim, "value", args.optim)
        settings = {
            "submission_benchmark": trainer.model.config.model_type,
            # This selects the checker's stricter rules. It claims nothing, since the status is unofficial.
            "submission_division": "closed",
            "submission_status": "unofficial",
            "submission_org": "none",
            "submission_platform": f"{args.world_size} x {device}",
            "seed": args.seed,
            "starting_weights": options.checkpoint or ("random" if options.from_scratch else options.model),
            "target_accuracy": options.target_mlm_accuracy,
            "global_batch_size": trainer.schedule.step_size,
            "gradient_accumulation_steps": args.gradient_accumulation_steps,
            "max_sequence_length": length,
            "max_predictions_per_seq": options.max_predictions_per_seq,
            "train_samples": len(trainer.train_dataset),
            "eval_samples": len(trainer.eval_dataset),
            "opt_name": optimizer,
            "opt_base_learning_rate": args.learning_rate,
            "opt_learning_rate_training_steps": trainer.total_steps,
            "opt_learning_rate_warmup_steps": warmup,
            "num_warmup_steps": warmup,
            "start_warmup_step": options.start_warmup_step or 0,
            "opt_gradient_clip_norm": args.max_grad_norm,
        }
        if options.lamb:
            settings.update(
                opt_lamb_beta_1=args.adam_beta1,
                opt_lamb_beta_2=args.adam_beta2,
                opt_lamb_epsilon=args.adam_epsilon,
                opt_lamb_weight_decay_rate=args.weight_decay,
            )
        for key, value in settings.items():
            self.write(key, value)


class TimeToTarget(TrainerCallback):
    """Must be added before the callbacks that ask whether the step is evaluated."""

    def __init__(
        self, options: Options, args: TrainingArguments, schedule: Schedule, last_step: int, events: MLPerfLog
    ) -> None:
        self.target, self._last_step = options.target_mlm_accuracy, last_step
        self._counts_samples = self.target or options.max_samples_termination or options.eval_iter_samples
        self._args, self._samples, self._events = args, schedule.samples, events
        self._interval = options.eval_iter_samples
        if self.target and not self._interval and eval_strategy(args) == "no":
            self._interval = schedule.samples(schedule.steps_per_epoch)
        self._first = options.eval_iter_start_samples
        self._started_ms, self._earlier_seconds = 0, 0.0
        self._in_block = self._has_stopped = False

    def start_clock(self) -> None:
        if self.target:
            devices.barrier(self._args)  # No worker may have a head start.
        self._events.write("init_stop")
        self._started_ms = int(time.time() * 1000)
        self._events.write("run_start", time_ms=self._started_ms)

    def stop_clock(self, state: TrainerState, time_ms: int | None = None) -> None:
        if not self._has_stopped:
            self._has_stopped = True
            self._end_block(state)
            status = "success" if self._entry_at_target(state) else "aborted"
            self._events.write("run_stop", metadata={"status": status, **self._position(state)}, time_ms=time_ms)

    def is_over(self, state: TrainerState) -> bool:
        return state.global_step >= self._last_step or self._entry_at_target(state) is not None

    def metrics(self, state: TrainerState, before: Metrics, after: Metrics) -> Metrics:
        found: Metrics = {}
        if self._counts_samples:
            found["samples_trained"] = self._samples(state.global_step)
        if self.target:
            reached = self._entry_at_target(state)
            found.update(
                target_reached=reached is not None,
                eval_mlm_accuracy_before=before["eval_accuracy"],
                eval_mlm_accuracy=after["eval_accuracy"],
            )
            if reached:
                found.update(samples_to_target=self._samples(reached["step"]))
            if reached and _SECONDS in reached:  # A checkpoint of a run without a target has no clock.
                found.update(time_to_target=reached[_SECONDS])
        return found

    def verdict(self, metrics: Metrics) -> list[str]:
        if not self.target:
            return []
        lines = [
            f"{'Reached' if metrics['target_reached'] else 'Missed'} the target of {self.target:g}: "
            f"the accuracy is {metrics['eval_mlm_accuracy']:.4f} after {metrics['samples_trained']:,} samples."
        ]
        if metrics["eval_mlm_accuracy_before"] >= self.target:
            lines.append("warning: the starting model met the target already. Raise it, or start from other weights.")
        return lines

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self._earlier_seconds = max((entry.get(_SECONDS, 0.0) for entry in state.log_history), default=0.0)

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if not self._in_block:
            self._in_block = True
            self._events.write("block_start", metadata=self._position(state))

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        step = state.global_step
        is_last = step >= self._last_step
        is_due = self._evaluations_due(step) > self._evaluations_due(step - 1)
        control.should_evaluate |= is_due or bool(is_last and self.target)
        control.should_training_stop |= is_last

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self.target:
            self._read_clock(state)

    def before_evaluation(self, state: TrainerState) -> None:
        self._end_block(state)
        self._events.write("eval_start", metadata=self._position(state))

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, metrics: Metrics, **_: object
    ) -> None:
        self._events.write("eval_accuracy", metrics.get("eval_accuracy"), self._position(state))
        self._events.write("eval_stop", metadata=self._position(state))
        if self._entry_at_target(state):
            control.should_training_stop = True
            self.stop_clock(state, self._read_clock(state))

    def _read_clock(self, state: TrainerState) -> int:
        now = int(time.time() * 1000)
        state.log_history[-1][_SECONDS] = self._earlier_seconds + (now - self._started_ms) / 1000
        return now

    def _evaluations_due(self, step: int) -> int:
        """How many of the sample counts that call for an evaluation lie behind this step."""
        if not (self._interval and step):
            return 0
        first = self._interval if self._first is None else self._first
        return max((self._samples(step) - first) // self._interval + 1, 0)

    def _entry_at_target(self, state: TrainerState) -> dict[str, Any] | None:
        """The log's entry for the evaluation that reached the target."""
        for entry in state.log_history if self.target else ():
            if entry["step"] and entry.get("eval_accuracy", 0) >= self.target and math.isfinite(entry["eval_loss"]):
                return entry
        return None

    def _end_block(self, state: TrainerState) -> None:
        if self._in_block:
            self._in_block = False
            self._events.write("block_stop", metadata=self._position(state))

    def _position(self, state: TrainerState) -> dict[str, int]:
        # BERT's rules count samples under the name epoch_num.
        return dict.fromkeys(("samples_count", "epoch_num"), self._samples(state.global_step))
