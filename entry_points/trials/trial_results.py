"""What a finished trial measured, and ``trials.json``, which holds that for a whole set."""

from __future__ import annotations

import contextlib
import json
import math
import os
from pathlib import Path
from typing import Any, Dict

from ..shared.failure_reasons import LaunchError
from ..shared.secret_values import own_mask

VERSION = 1
RESULTS, METRICS = "trials.json", "metrics.json"
_MOST_BYTES = 1 << 20
_MOST_METRICS = _MOST_TEXT = 200
_LOSSES = ("loss", "train_loss", "eval_loss", "val_loss", "validation_loss")
_EVENT = b":::MLLOG "

Result = Dict[str, Any]


def read_metrics(output: Path) -> dict[str, Any]:
    """The single values in a script's metrics.json, and `diverged` if a loss is not finite. The file is kept whole."""
    found = {}
    with contextlib.suppress(OSError), open(output / METRICS, "rb") as file:
        found = _parse(own_mask().data(file.read(_MOST_BYTES)))
    single = [
        (key, None if isinstance(value, float) and not math.isfinite(value) else value)
        for key, value in found.items()
        if not isinstance(value, (dict, list)) and max(len(key), len(str(value))) <= _MOST_TEXT
        if f"{key}{value}".isprintable()
    ]
    metrics = dict(single[:_MOST_METRICS])
    if any(name in metrics and metrics[name] is None and found[name] is not None for name in _LOSSES):
        metrics.setdefault("diverged", True)
    return metrics


def has_diverged(metrics: dict[str, object]) -> bool:
    return metrics.get("diverged") is not None and metrics["diverged"] is not False


def outcome(metrics: dict[str, Any], events: Path | None, resumed: bool) -> Result:
    """``events`` is a log in which to look for MLPerf's events, if the metrics do not tell of a target."""
    told = metrics if isinstance(metrics.get("target_reached"), bool) or not events else _from_events(events)
    reached = told.get("target_reached")
    status = "reached" if reached is True else "missed" if reached is False else "completed"
    status = "diverged" if has_diverged(metrics) else status
    seconds, samples = (_amount(told.get(key)) for key in ("time_to_target", "samples_to_target"))
    return {
        "status": status,
        "resumed": resumed,
        # The clock of a trial that went on from a checkpoint has seen only a part of it.
        "time_to_target": seconds if status == "reached" and not resumed else None,
        "samples_to_target": samples if status == "reached" else None,
        "metrics": {key: value for key, value in metrics.items() if not (resumed and key == "time_to_target")},
    }


def drop_partial_time(output: Path) -> None:
    with contextlib.suppress(OSError):
        with open(output / METRICS, "rb") as file:
            metrics = _parse(file.read(_MOST_BYTES))
        if metrics.pop("time_to_target", None) is not None:
            (output / METRICS).write_text(json.dumps(metrics, indent=2) + "\n")


def load(folder: Path, stamp: str) -> list[Result]:
    """The finished trials of this set. Another set's results, as under a shared checkpoint_s3_uri, are set aside."""
    path, aside = folder / RESULTS, folder / f"trials-{stamp}.json"
    try:
        if path.exists() and (other := json.loads(path.read_bytes())["stamp"]) != stamp:
            os.replace(path, folder / f"trials-{os.path.basename(other)}.json")
        if aside.exists() and not path.exists():
            os.replace(aside, path)
        if not path.exists():
            return []
        stored = json.loads(path.read_bytes())
        if stored["version"] != VERSION:
            raise ValueError("it is of another format version")
        if [each["trial"] for each in stored["trials"]] != list(range(1, len(stored["trials"]) + 1)):
            raise ValueError("its trials are not numbered from 1")
        return list(stored["trials"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise LaunchError(f"{path} cannot be read: {error!r}. Restore it, or remove it to start again.") from None


def store(folder: Path, stamp: str, seeds: list[int], finished: list[Result]) -> None:
    partial = folder / f".{RESULTS}"
    with open(partial, "w") as file:
        json.dump({"version": VERSION, "stamp": stamp, "seeds": seeds, "trials": finished}, file, indent=1)
        file.flush()
        os.fsync(file.fileno())
    os.replace(partial, folder / RESULTS)


def _from_events(log: Path) -> dict[str, object]:
    """Time the trial as MLPerf does, from run_start to a run_stop whose status is success."""
    start = samples = None
    with contextlib.suppress(OSError), open(log, "rb") as lines:
        for event in (_parse(line.partition(_EVENT)[2]) for line in lines if _EVENT in line):
            key, now, metadata = event.get("key"), _amount(event.get("time_ms")), event.get("metadata")
            metadata = metadata if isinstance(metadata, dict) else {}
            if key == "run_start" and start is None:
                start = now
            elif key in ("eval_accuracy", "run_stop"):
                samples = metadata.get("samples_count", samples)
            if key == "run_stop":
                seconds = None if now is None or start is None else (now - start) / 1000
                reached = metadata.get("status") == "success"
                return {"target_reached": reached, "time_to_target": seconds, "samples_to_target": samples}
    return {} if start is None else {"target_reached": False}


def _parse(data: bytes) -> dict[str, Any]:
    try:
        found = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def _amount(value: object) -> float | None:
    return value if isinstance(value, (int, float)) and not isinstance(value, bool) and 0 <= value < 1e18 else None
