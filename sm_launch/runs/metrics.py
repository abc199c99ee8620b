"""A trainer's metrics: how SageMaker and we find them in the log, and their types."""

import re
from collections.abc import Sequence
from typing import Any

from sm_launch.runs.status import diverged_at

_NUMBER = "(-?[0-9][-+0-9.eE]*)"
_NAMES = """eval_loss_before eval_loss eval_accuracy eval_f1 eval_precision eval_recall lowest_eval_loss
    lowest_eval_epoch epochs train_samples_per_second train_loss train_runtime prepare_runtime train_examples
    global_step fast_path diverged stopped_early skipped_steps target_reached eval_mlm_accuracy_before eval_mlm_accuracy
    time_to_target samples_trained samples_to_target throughput_samples_per_second eval_f1_micro eval_mse eval_mae
    eval_pearson eval_spearman""".split()
# What a script's Trainer most often reports. SageMaker has to be told each name, and takes 40 at most.
_OF_SCRIPTS = """saved_models global_step epochs train_loss train_runtime train_samples_per_second eval_loss
    eval_accuracy eval_f1 eval_precision eval_recall eval_matthews_correlation eval_pearson eval_exact_match eval_rougeL
    eval_bleu eval_wer eval_mean_token_accuracy eval_rewards/accuracies eval_rewards/margins""".split()
_MOST_DEFINITIONS = 40
_FINITE = r"(-?\d{1,30}(?:\.\d+)?(?:e[-+]?\d\d?)?)"
_LEFT = r"(?: \((?:(\d{1,12}) h )?(?:(\d\d?) min )?(?:(\d\d?) s )?left\))?"
_LINE = re.compile(rf"\bmetric ([\w/.@-]+)={_FINITE}|\] (\d{{1,12}})/(\d{{1,12}}) steps(?: loss={_FINITE})?{_LEFT}")
_COUNTS = "train_examples global_step diverged stopped_early skipped_steps samples_trained samples_to_target".split()
_KINDS: dict[str, type] = {**dict.fromkeys(_COUNTS, int), "max_steps": int, "fast_path": bool, "target_reached": bool}
# Each metric's name and pattern. The curve `loss` comes from the progress line.
DEFINITIONS = {**{name: f"metric {name}={_NUMBER}" for name in _NAMES}, "loss": f"[0-9] steps loss={_NUMBER}"}


def definitions(for_script: bool, users: dict[str, str], tested: Sequence[str] = ()) -> dict[str, str]:
    """Ours give way to the user's, in name and in number. ``tested`` are the scores of a test channel."""
    ours = {"loss": DEFINITIONS["loss"], **{name: f"metric {name}={_NUMBER}" for name in _OF_SCRIPTS}}
    trainers = {**{f"test_{name}": f"metric test_{name}={_NUMBER}" for name in tested}, **DEFINITIONS}
    others = [each for each in (ours if for_script else trainers).items() if each[0] not in users]
    return dict(others[: max(_MOST_DEFINITIONS - len(users), 0)]) | users


def in_log(log: str) -> dict[str, Any]:
    """The last value of each metric, and the step and the time left that the last progress line has."""
    found: dict[str, float] = {}
    for name, value, step, last_step, loss, *left in _LINE.findall(log):
        line = {"global_step": step, "max_steps": last_step, "loss": loss, name: value}
        found |= {key: float(text) for key, text in line.items() if text}
        if any(left):
            found["seconds_left"] = sum(int(count or 0) * unit for count, unit in zip(left, (3600, 60, 1), strict=True))
        elif step:
            found.pop("seconds_left", None)
    return typed(found, None)


def typed(metrics: dict[str, Any], failure_reason: str | None) -> dict[str, Any]:
    """SageMaker makes floats of all metrics, and may miss the last lines of a job that fails."""
    metrics = {k: _KINDS.get(k, float)(value) if isinstance(value, float) else value for k, value in metrics.items()}
    if (step := diverged_at(failure_reason or "")) is not None:
        metrics["diverged"] = step
    return metrics
