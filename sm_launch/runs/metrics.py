"""The built-in trainer's metrics: how SageMaker finds them in the log, and their types."""

from typing import Any

from sm_launch.runs.status import diverged_at

_NUMBER = "(-?[0-9][-+0-9.eE]*)"
_NAMES = """eval_loss_before eval_loss eval_accuracy eval_f1 eval_precision eval_recall lowest_eval_loss
    lowest_eval_epoch epochs train_samples_per_second train_loss train_runtime prepare_runtime train_examples
    global_step fast_path diverged stopped_early skipped_steps target_reached eval_mlm_accuracy_before eval_mlm_accuracy
    time_to_target samples_trained samples_to_target throughput_samples_per_second""".split()
_COUNTS = "train_examples global_step diverged stopped_early skipped_steps samples_trained samples_to_target".split()
_KINDS: dict[str, type] = {**dict.fromkeys(_COUNTS, int), "fast_path": bool, "target_reached": bool}
# Each metric's name and pattern. The curve `loss` comes from the progress line.
DEFINITIONS = {**{name: f"metric {name}={_NUMBER}" for name in _NAMES}, "loss": f"[0-9] steps loss={_NUMBER}"}


def typed(metrics: dict[str, Any], failure_reason: str | None) -> dict[str, Any]:
    """SageMaker makes floats of all metrics, and may miss the last lines of a job that fails."""
    metrics = {k: _KINDS.get(k, float)(value) if isinstance(value, float) else value for k, value in metrics.items()}
    if (step := diverged_at(failure_reason or "")) is not None:
        metrics["diverged"] = step
    return metrics
