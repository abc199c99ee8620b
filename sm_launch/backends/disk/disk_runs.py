"""What a rehearsal and a Slurm job have in common: their data, interpreter, log and results are on this disk."""

from __future__ import annotations

import contextlib
import os
import subprocess
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

from sm_launch.bundle import packing
from sm_launch.entry_points.hf.options import extra_packages
from sm_launch.entry_points.host.launcher_log import MOST_REASON
from sm_launch.errors import refusal
from sm_launch.plan import Plan
from sm_launch.runs import data_changes, records
from sm_launch.runs.records import Record, Run

_FIND_MISSING = "import importlib.util, sys; print(*[n for n in sys.argv[1:] if not importlib.util.find_spec(n)])"


def refuse_missing_data(plan: Plan) -> None:
    for name, place in plan.channels.items():
        if not os.path.exists(place):
            raise refusal(f"the data of the channel {name} is no longer at {place}.", "Put it back.")


def needed_modules(plan: Plan) -> list[str]:
    needed = ["torch", "transformers", "accelerate", *extra_packages.modules(plan.options)] if plan.task else ["torch"]
    return needed + ["deepspeed"] * (plan.zero is not None)


def refuse_missing_modules(plan: Plan, python: str, who: str) -> None:
    if plan.source_dir and any(Path(plan.source_dir, name).exists() for name in ("requirements.txt", "setup.py")):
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
        raise refusal(f"{who} needs {' and '.join(missing)}, which {python} lacks.", fix)


def new_record(plan: Plan, contents: packing.Bundle, lock: BinaryIO) -> Record:
    """With its bundle packed, and not yet stored."""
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


def first_failure(hosts: Iterable[Path]) -> str | None:
    files = [path for host in hosts if (path := host / "output" / "failure").is_file()]
    if not files:
        return None
    first = min(files, key=lambda path: path.stat().st_mtime_ns)
    return first.read_bytes()[: 4 * MOST_REASON].decode(errors="replace")[:MOST_REASON]
