"""What a rehearsal and a Slurm job have in common: their data, interpreter, log and results are on this disk.

Each host writes into a folder of its own under the run's ``hosts``, and these are merged when the job ends.
"""

import contextlib
import dataclasses
import json
import math
import os
import shutil
import subprocess
import tarfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from sm_launch.analysis.program import located
from sm_launch.bundle import archives, packing
from sm_launch.console import Console
from sm_launch.entry_points.hf.options import extra_packages
from sm_launch.entry_points.host.deadline import PROGRESS_FILE
from sm_launch.entry_points.host.launcher_log import MOST_REASON
from sm_launch.entry_points.shared import model_files
from sm_launch.entry_points.shared.cluster import in_order
from sm_launch.errors import refusal
from sm_launch.plan import Plan
from sm_launch.runs import data_changes, metrics, records
from sm_launch.runs.finished_trials import Trial, in_folders
from sm_launch.runs.records import Record
from sm_launch.runs.status import Run

_MOST_METRICS_BYTES, _LOG_END_BYTES = 1 << 20, 1 << 20
_FIND_MISSING = "import importlib.util, sys; print(*[n for n in sys.argv[1:] if not importlib.util.find_spec(n)])"


def refuse_missing_data(plan: Plan) -> None:
    for name, place in plan.channels.items():
        if not os.path.exists(place):
            raise refusal(f"the data of the channel {name} is no longer at {place}.", "Put it back.")


def needed_modules(plan: Plan) -> list[str]:
    needed = ["torch", "transformers", "accelerate", *extra_packages.modules(plan.options)] if plan.task else ["torch"]
    return needed if plan.zero is None else [*needed, "deepspeed"]


def refuse_missing_modules(plan: Plan, python: str, who: str) -> None:
    installed = (located(n, Path(plan.source_dir or ""), plan.dependencies) for n in ("requirements.txt", "setup.py"))
    if plan.source_dir and any(path.exists() for path in installed):
        return
    # The oldest Transformers trains without Accelerate.
    needed = [name for name in needed_modules(plan) if name != "accelerate"]
    try:
        probe = subprocess.run([python, "-c", _FIND_MISSING, *needed], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        raise refusal(f"{python} does not run as a Python 3 interpreter.", "Give another with --python.") from None
    if missing := probe.stdout.split():
        extra = "extras `local` and `deepspeed`" if "deepspeed" in missing else "extra `local`"
        fix = f"Install sm-launch with its {extra}, or name another interpreter with --python."
        if set(missing) <= set(extra_packages.trackers(plan.options)):
            fix = f"Run `{python} -m pip install {' '.join(missing)}`."
        raise refusal(f"{who} needs {' and '.join(missing)}, which {python} lacks.", fix)


def new_record(plan: Plan, contents: packing.Bundle, lock: BinaryIO) -> Record:
    """Pack the bundle of a new run, and make a record that is not stored yet."""
    model, output, checkpoints = (str(records.run_folder(plan.name) / n) for n in ("model", "output", "checkpoints"))
    run = Run(plan.name, plan.backend, "InProgress", None, model, output, checkpoints, created=records.timestamp())
    record = Record(run, plan, lock=lock)
    packing.pack(contents, record.bundle)
    data_changes.remember(record)
    return record


def forget_metrics(record: Record) -> None:
    """Left there, an earlier attempt's divergence would pass for the next one's."""
    if record.plan.task:
        Path(record.run.output_dir, "metrics.json").unlink(missing_ok=True)


def tail(
    record: Record,
    write: Callable[[bytes], None],
    refresh: Callable[[Record], None] | None,
    pause: float,
    place: int = 0,
) -> None:
    """Write the log from ``place`` on and, given ``refresh``, follow it until the run ends."""
    while True:
        last = record.run.status != "InProgress"
        with contextlib.suppress(FileNotFoundError), open(record.log, "rb") as file:
            file.seek(place)
            while chunk := b"".join(file.readlines(1 << 16)):
                write(chunk)
            place = file.tell()
        if last or not refresh:
            return
        time.sleep(pause)
        refresh(record)


def log_end(record: Record) -> str:
    with contextlib.suppress(FileNotFoundError), open(record.log, "rb") as file:
        file.seek(max(record.log.stat().st_size - _LOG_END_BYTES, 0))
        return file.read().decode(errors="replace")
    return ""


def _hosts(record: Record) -> list[Path]:
    names = [path.name for path in record.folder.glob("hosts/*") if not path.name.startswith(".")]
    return [record.folder / "hosts" / name for name in in_order(names)]


def first_failure(record: Record) -> str | None:
    files = [path for host in _hosts(record) if (path := host / "output" / "failure").is_file()]
    if not files:
        return None
    first = min(files, key=lambda path: path.stat().st_mtime_ns)
    return first.read_bytes()[: 4 * MOST_REASON].decode(errors="replace")[:MOST_REASON]


def progress(record: Record) -> str:
    """How far a stopped job got and what it left, in its leader's words."""
    return "".join(path.read_text() for path in record.folder.glob(f"hosts/*/output/{PROGRESS_FILE}"))


def sync_checkpoints(record: Record) -> None:
    # A Slurm node has only a link to the run's own folder.
    copies = [host / "checkpoints" for host in _hosts(record) if not (host / "checkpoints").is_symlink()]
    archives.merge(copies, Path(record.run.checkpoint_dir), newest_wins=True)


def collect(record: Record, log: Callable[[bytes], object], completed: bool) -> Run:
    """Merge the hosts' folders, as SageMaker does when a job ends, and return the run with its results.

    If this is cut short, it can be done again.
    """
    sync_checkpoints(record)
    hosts, model_dir = _hosts(record), record.run.model_dir
    model, output, fresh = record.folder / "model", Path(record.run.output_dir), record.folder / "hosts" / ".model"
    archives.merge([host / "output" / "data" for host in hosts], output, newest_wins=True)
    replaces = completed and any((host / "model").exists() for host in hosts)
    if clashes := archives.merge([host / "model" for host in hosts], fresh):
        warning = f"several hosts saved {', '.join(clashes[:5])}, and SageMaker keeps only one. Save on rank 0."
        log(f"sm-launch: warning: {warning}\n".encode())
    # What a failed save has left never takes the place of an earlier attempt's model.
    if replaces or not model.exists() or (any(fresh.iterdir()) and (_has_weights(fresh) or not _has_weights(model))):
        record.archive.unlink(missing_ok=True)
        shutil.rmtree(model, ignore_errors=True)
        os.rename(fresh, model)
        model_dir = str(model)
    # Packing would hold a Slurm job's GPUs, so there it waits until the archive is wanted or the model is moved.
    if record.plan.rehearsal or record.plan.output_dir:
        archive(record)
    found = _read_metrics(output / "metrics.json")
    diverged = record.plan.task and found.get("diverged") is not None and _has_weights(model)
    if (completed or diverged) and record.plan.output_dir and any(model.iterdir()):
        model_dir = str(archives.hand_over(model, Path(record.plan.output_dir), record.run.name))
    for name in ("hosts", "environment"):
        shutil.rmtree(record.folder / name, ignore_errors=True)
    return dataclasses.replace(
        record.run,
        lacks_model=completed and not (record.plan.is_throughput_run or _has_weights(model)),
        model_dir=model_dir,
        metrics=metrics.typed(found, None) if record.plan.task else found,
        trials=in_folders(record.plan, record.run.checkpoint_dir, output),
    )


def archive(record: Record, console: Console | None = None) -> Path | None:
    """The run's ``model.tar.gz``, made now if its model has not been packed yet."""
    model, partial = record.folder / "model", record.folder / f".model-{os.getpid()}.tar.gz"
    if not record.archive.is_file() and model.is_dir():
        try:
            with tarfile.open(partial, "w:gz", compresslevel=1) as tar:
                for path in sorted(model.iterdir()):
                    tar.add(path, path.name)
            os.replace(partial, record.archive)
        finally:
            partial.unlink(missing_ok=True)
    return record.archive if record.archive.is_file() else None


def _has_weights(folder: Path) -> bool:
    return not model_files.fault(model_files.in_folder(folder), is_finished=False)


def _read_metrics(path: Path) -> dict[str, object]:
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
