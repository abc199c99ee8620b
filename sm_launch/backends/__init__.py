"""Where a job runs. Each backend ships the same bundle and starts the same launchers."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, cast

from sm_launch.bundle.packing import Bundle
from sm_launch.console import Console
from sm_launch.errors import JobError
from sm_launch.plan import Plan
from sm_launch.runs.finished_trials import Trial
from sm_launch.runs.records import Record


class Unreachable(JobError):
    """The backend cannot be asked just now, whichever run it is about."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C came when the job may already have started."""

    def __init__(self, record: Record) -> None:
        self.record = record


@dataclass(frozen=True)
class Request:
    """What a backend would send for a job, with its secrets hidden. Making it sends nothing."""

    # The backend's rows of the plan's table: each one's label and text.
    rows: list[tuple[str, str]]
    # What a dry run prints under the plan.
    text: str = ""
    # What a dry run adds to its JSON, such as the key `request` or `batch_script`.
    documents: dict[str, object] = field(default_factory=dict)


class Backend(Protocol):
    """The verbs of a backend's module, in the order of a run's life."""

    POLL_SECONDS: float

    def check(self, plan: Plan) -> None:
        """Refuse what could not start from this machine just now."""

    def render(self, plan: Plan, contents: Bundle, briefly: bool) -> Request:
        """With ``briefly``, whatever takes seconds to make may be left out."""

    def submit(self, plan: Plan, contents: Bundle, console: Console) -> Record:
        """Store the run's record, and start the job."""

    def follow(self, record: Record, console: Console) -> None:
        """Print the job's log until it ends."""

    def detach(self, record: Record, console: Console) -> None:
        """Let the job go on after this process has ended."""

    def refresh(self, record: Record) -> None:
        """Bring the record up to date."""

    def logs(self, record: Record, write: Callable[[bytes], None], console: Console, following: bool) -> None:
        """Write the log so far and, if ``following``, the rest as it comes."""

    def log_end(self, record: Record) -> str:
        """The latest lines of the log, with the leader's among them. Empty if they cannot be read."""

    def stop(self, record: Record) -> None:
        """Ask the job to stop, and do not wait for it."""

    def restart(self, record: Record, console: Console, budget: float | None) -> None:
        """Start the job again from its checkpoints. The caller holds the record's lock."""

    def finished_trials(self, record: Record) -> list[Trial]:
        """The trials that have finished by now, of a run that may still be going."""

    def output_files(self, record: Record, names: tuple[str, ...], most_bytes: int) -> dict[str, bytes]:
        """The start of each of these files that the latest job left in its output folder."""

    def archive(self, record: Record, console: Console) -> Path | None:
        """The run's ``model.tar.gz`` on this machine, if it has one."""


def backend_of(plan: Plan) -> Backend:
    return cast(Backend, importlib.import_module(f"sm_launch.backends.{plan.backend}.{plan.backend}_backend"))
