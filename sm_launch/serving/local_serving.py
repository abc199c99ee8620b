"""Unpacking a run's archive and loading it, for as long as a command needs it."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from sm_launch import control
from sm_launch.backends.local import overlay
from sm_launch.backends.local.hosts import Signals
from sm_launch.console import Console
from sm_launch.entry_points.shared.unpacking import unpack
from sm_launch.errors import refusal
from sm_launch.runs.records import Record
from sm_launch.serving import archive_check
from sm_launch.serving.model_process import Model


@contextlib.contextmanager
def loaded(record: Record, console: Console) -> Iterator[Model]:
    archive = control.archive(record, console)
    found = archive_check.check(archive, record.plan)
    # The job's interpreter may be gone, or be only on a cluster's nodes.
    python = os.path.abspath(shutil.which(record.plan.python or "") or sys.executable)
    # Not in the system's temporary folder, which is often in memory.
    with tempfile.TemporaryDirectory(prefix="serving-", dir=record.folder) as scratch:
        folder = Path(scratch, "model")
        with archive_check.reading(archive):
            unpack(archive, folder)
        if (folder / "code" / "requirements.txt").is_file():
            python = _install(python, folder / "code", Path(scratch, "environment"), console)
        with Model(folder, python, found.program, found.framework, found.extra_path) as model:
            yield model


def _install(python: str, code: Path, folder: Path, console: Console) -> str:
    def log(lines: bytes) -> None:
        if not signals.received:
            console.log(lines.decode(errors="replace"))

    signals = Signals()
    # pip has to be ended first, or it would go on writing in a folder that has been removed.
    with signals.caught():
        try:
            python = overlay.install(python, code, folder, log, signals.received)
        except overlay.InstallError as error:
            if not signals.received:
                message = f"the model's requirements cannot be installed: {error}"
                raise refusal(message, "Mend them, and train again.") from None
    if signals.received:
        raise KeyboardInterrupt
    return python
