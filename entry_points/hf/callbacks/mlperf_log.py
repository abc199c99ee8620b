"""MLPerf's log events for a run with a target, written by mlperf-logging on rank 0."""

from __future__ import annotations

import logging
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

import torch

from sm_launch.entry_points.hf.options.parsing import Options
from sm_launch.entry_points.hf.usage_error import UsageError


def now_ms() -> int:
    return int(time.time() * 1000)


class Events:
    """Writes nothing unless it `speaks`."""

    def __init__(self, speaks: bool) -> None:
        self._log = _logger() if speaks else None

    def point(self, key: str, value: Any, **metadata: Any) -> None:
        if self._log:
            self._log.event(key, value, metadata)

    def start(self, key: str, time_ms: int | None = None, **metadata: Any) -> None:
        if self._log:
            self._log.start(key, None, metadata, time_ms=time_ms)

    def stop(self, key: str, time_ms: int | None = None, **metadata: Any) -> None:
        if self._log:
            self._log.end(key, None, metadata, time_ms=time_ms)

    def begin(self) -> None:
        self.point("cache_clear", os.environ.get("SM_LAUNCH_CACHES_CLEARED") == "1")
        self.start("init_start")

    def describe(self, trainer: Any, options: Options, length: int) -> None:
        args = trainer.args
        device = torch.cuda.get_device_name() if args.device.type == "cuda" else args.device.type
        warmup = args.get_warmup_steps(trainer.total_steps)
        optimizer = "lamb" if options.lamb else getattr(args.optim, "value", args.optim)
        settings = {
            "submission_benchmark": trainer.model.config.model_type,
            # It selects the checker's stricter rules, and claims nothing: see the status.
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
            self.point(key, value)


def _logger() -> Any:
    try:
        from mlperf_logging.mllog.mllog import MLLogger
    except ImportError as error:
        raise UsageError(
            f"--target_mlm_accuracy needs mlperf-logging, which cannot be imported ({error}). "
            "Run: pip install mlperf-logging"
        ) from error

    # Outside logging's tree, so that no library's handler repeats an event.
    lines = logging.Logger("mlperf")
    lines.addHandler(logging.StreamHandler(sys.stdout))
    return MLLogger(lines, default_stack_offset=2, root_dir=re.escape(str(Path(__file__).parents[2])))
