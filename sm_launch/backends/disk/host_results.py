"""Gathering what the hosts of a rehearsal or of a Slurm job have written, each in a folder of its own."""

from __future__ import annotations

import contextlib
import json
import math
import os
import shutil
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sm_launch.bundle import archives
from sm_launch.entry_points.shared import model_files
from sm_launch.runs import metrics
from sm_launch.runs.finished_trials import Trial, in_folders
from sm_launch.runs.records import Record

_MOST_METRICS_BYTES = 1 << 20


def sync_checkpoints(record: Record, hosts: list[Path]) -> Path:
    synced = Path(record.run.checkpoint_dir)
    archives.merge([host / "checkpoints" for host in hosts], synced, newest_wins=True)
    return synced


def collect(record: Record, hosts: list[Path], log: Callable[[bytes], object], completed: bool) -> dict[str, Any]:
    """Merge the hosts' folders, as SageMaker does when a job ends. If this is cut short, it can be done again."""
    sync_checkpoints(record, hosts)
    model, output, fresh = record.folder / "model", Path(record.run.output_dir), record.folder / "hosts" / ".model"
    archives.merge([host / "output" / "data" for host in hosts], output, newest_wins=True)
    replaces = completed and any((host / "model").exists() for host in hosts)
    if clashes := archives.merge([host / "model" for host in hosts], fresh):
        names = ", ".join(clashes[:5])
        log(
            f"sm-launch: warning: several hosts saved {names}, and SageMaker keeps only one. Save on rank 0.\n".encode()
        )
    found = _read_metrics(output / "metrics.json")
    results: dict[str, Any] = {"metrics": metrics.typed(found, None) if record.plan.task else found}
    # What a failed save has left never takes the place of an earlier attempt's model.
    if replaces or not model.exists() or (any(fresh.iterdir()) and (_has_weights(fresh) or not _has_weights(model))):
        record.archive.unlink(missing_ok=True)
        shutil.rmtree(model, ignore_errors=True)
        os.rename(fresh, model)
        results["model_dir"] = str(model)
    # Packing would hold a Slurm job's GPUs, so there it waits until the archive is wanted or the model is moved.
    if record.plan.rehearsal or record.plan.output_dir:
        packed(record)
    results["trials"] = in_folders(record.plan, record.run.checkpoint_dir, output)
    diverged = record.plan.task and found.get("diverged") is not None and _has_weights(model)
    if (completed or diverged) and record.plan.output_dir and any(model.iterdir()):
        results["model_dir"] = str(archives.hand_over(model, Path(record.plan.output_dir), record.run.name))
    for name in ("hosts", "environment"):
        shutil.rmtree(record.folder / name, ignore_errors=True)
    return results


def packed(record: Record) -> Path | None:
    """The run's ``model.tar.gz``, made now if its model has not been packed yet."""
    model, partial = record.folder / "model", record.folder / f".model-{os.getpid()}.tar.gz"
    if not record.archive.is_file() and model.is_dir():
        try:
            with tarfile.open(partial, "w:gz", compresslevel=1) as archive:
                for path in sorted(model.iterdir()):
                    archive.add(path, path.name)
            os.replace(partial, record.archive)
        finally:
            partial.unlink(missing_ok=True)
    return record.archive if record.archive.is_file() else None


def _has_weights(folder: Path) -> bool:
    return not model_files.fault(model_files.in_folder(folder), is_finished=False)


def _read_metrics(path: Path) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            found = json.loads(file.read(_MOST_METRICS_BYTES), parse_constant=_finite, parse_float=_finite)
    except (OSError, ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def _finite(text: str) -> float | None:
    """NaN and infinity are not JSON, and would break whoever reads --json."""
    return float(text) if math.isfinite(float(text)) else None


def finished_trials(record: Record) -> list[Trial]:
    return in_folders(record.plan, record.run.checkpoint_dir, *record.folder.glob("hosts/*/checkpoints"))


def output_files(record: Record, names: tuple[str, ...], most_bytes: int) -> dict[str, bytes]:
    files = {}
    for name in names:
        with contextlib.suppress(OSError), Path(record.run.output_dir, name).open("rb") as file:
            files[name] = file.read(most_bytes)
    return files
