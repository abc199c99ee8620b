"""A run's results: the last metric lines, and metrics.json, curves.json and evaluation.json."""

from __future__ import annotations

import hashlib
import json
import math
from pathlib import Path

from sm_launch.entry_points.hf.loop.trainer import BuiltinTrainer
from sm_launch.entry_points.hf.preparation import Prepared
from sm_launch.entry_points.hf.trainer_log import Metrics


def write(trainer: BuiltinTrainer, metrics: Metrics, folder: Path) -> None:
    curves = _curves(metrics, trainer)
    metrics = {**metrics, **trainer.zero_metrics(), **_lowest(metrics, curves["validation"])}
    if skipped := [entry["skipped_steps"] for entry in trainer.state.log_history if "skipped_steps" in entry]:
        metrics["skipped_steps"] = skipped[-1]
    for name, value in metrics.items():
        trainer.report.metric(name, value)
    if trainer.report.speaks:
        strict = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "metrics.json").write_text(json.dumps(strict, indent=2) + "\n")
        (folder / "curves.json").write_text(json.dumps(curves) + "\n")
        if "eval_loss" in metrics:
            (folder / "evaluation.json").write_text(json.dumps(_evaluation(trainer.data)) + "\n")


def _curves(metrics: Metrics, trainer: BuiltinTrainer) -> dict[str, list[tuple[float, float]]]:
    """Each finite loss with its epoch. The Trainer's log is in every checkpoint, so it spans resumes."""
    history = trainer.state.log_history
    train, validation = ({row["step"]: row[key] for row in history if key in row} for key in ("loss", "eval_loss"))
    if "eval_loss_before" in metrics:  # A throughput run has none.
        validation[0] = metrics["eval_loss_before"]
    if "eval_loss" in metrics and "diverged" not in metrics:
        validation.setdefault(trainer.state.global_step, metrics["eval_loss"])
    steps = trainer.schedule.steps_per_epoch
    return {
        name: [(step / steps, loss) for step, loss in sorted(losses.items()) if math.isfinite(loss)]
        for name, losses in (("train", train), ("validation", validation))
    }


def _evaluation(data: Prepared) -> dict[str, object]:
    """What was scored, so that a report ranks only runs that took the same test."""
    examples, tokens = data.validation, 0
    for index in range(len(examples.lengths)):
        ids, labels = examples.example(index, 0)
        # A sum, since the order of the examples changes no score.
        tokens += int.from_bytes(hashlib.sha256(ids.tobytes() + labels.tobytes()).digest()[:8], "big")
    return {"examples": data.validation_digest, "tokens": f"{tokens:x}", "labels": data.label_names}


def _lowest(metrics: Metrics, validation: list[tuple[float, float]]) -> Metrics:
    # Only a run that diverged can end with its starting model.
    points = [(loss, epoch) for epoch, loss in validation if epoch or "diverged" in metrics]
    if not points:
        return {}
    loss, epoch = min(points)
    if metrics.get("eval_loss", loss) < loss and not math.isclose(metrics["eval_loss"], loss, rel_tol=1e-5):
        # It was rescued from a checkpoint between two evaluations, whose step the failure reason gives.
        return {"lowest_eval_loss": metrics["eval_loss"]}
    return {"lowest_eval_loss": loss, "lowest_eval_epoch": epoch}
