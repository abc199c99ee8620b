"""Where a job runs. Each backend ships the same bundle and starts the same launchers."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, cast

from sm_launch.bundle.packing import Bundle
from sm_launch.console import Console
from sm_launch.errors import JobError
from sm_launch.plan import Plan
from sm_launch.runs.records import Record, Run


class Unreachable(JobError):
    """The backend cannot be asked just now, whichever run it is about."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C came when the job may already have started."""

    def __init__(self, record: Record) -> None:
        self.record = record


class Backend(Protocol):
    """The verbs of a backend's module."""

    POLL_SECONDS: float

    def check(self, plan: Plan) -> None: ...

    def submit(self, plan: Plan, contents: Bundle, console: Console) -> Record: ...

    def restart(self, record: Record, console: Console, budget: float | None) -> None:
        """The caller holds the record's lock."""

    def follow(self, record: Record, console: Console) -> Run: ...

    def detach(self, record: Record, console: Console) -> None: ...

    def refresh(self, record: Record) -> None: ...

    def logs(self, record: Record, write: Callable[[bytes], None], console: Console, following: bool) -> None: ...

    def stop(self, record: Record) -> None:
        """Ask, and return."""

    def archive(self, record: Record, console: Console) -> Path | None: ...


def backend_of(plan: Plan) -> Backend:
    names = {"local": "local.rehearsal", "sagemaker": "sagemaker.sagemaker_backend", "slurm": "slurm"}
    return cast(Backend, importlib.import_module(f"sm_launch.backends.{names[plan.backend]}"))
