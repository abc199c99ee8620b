"""The built-in trainer's metrics: how SageMaker finds them in the log, and their types."""

from __future__ import annotations

import re
from typing import Any

_NUMBER = "(-?[0-9][-+0-9.eE]*)"
_KINDS: dict[str, type] = {
    **dict.fromkeys("eval_loss_before eval_loss eval_accuracy eval_f1 eval_precision eval_recall".split(), float),
    **dict.fromkeys("lowest_eval_loss lowest_eval_epoch epochs train_samples_per_second".split(), float),
    "train_loss": float,
    "train_runtime": float,
    "prepare_runtime": float,
    "train_examples": int,
    "global_step": int,
    "fast_path": bool,
    "diverged": int,
    "stopped_early": int,
    "skipped_steps": int,
    "target_reached": bool,
    **dict.fromkeys("eval_mlm_accuracy_before eval_mlm_accuracy time_to_target".split(), float),
    **dict.fromkeys("samples_trained samples_to_target".split(), int),
    "throughput_samples_per_second": float,
}
# Each metric's name and pattern. The curve `loss` comes from the progress line.
DEFINITIONS = {**{name: f"metric {name}={_NUMBER}" for name in _KINDS}, "loss": f"[0-9] steps loss={_NUMBER}"}


def typed(metrics: dict[str, Any], failure_reason: str | None) -> dict[str, Any]:
    """SageMaker makes floats of all metrics, and may miss the last lines of a job that fails."""
    metrics = {k: _KINDS.get(k, float)(value) if isinstance(value, float) else value for k, value in metrics.items()}
    if step := re.search(r"the loss became \S+ at step (\d[\d,]*)", failure_reason or ""):
        metrics["diverged"] = int(step[1].replace(",", ""))
    return metrics
