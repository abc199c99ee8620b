"""One start of the workers, and how it ends. A plain job has one round, and a job with trials has one a trial."""

from __future__ import annotations

import signal
from typing import Callable, NamedTuple

from ..shared.messages import Message
from .commands import Command
from .model_folder import Saved
from .script_call import ScriptCall

STOPPED = 128 + signal.SIGTERM


class Verdict(NamedTuple):
    status: int
    reason: str = ""
    saved: Saved = Saved.NOTHING
    # A trial's loss diverged. That is a result, and the job goes on even if the workers failed.
    is_result: bool = False


class Round:
    # What this host tells the leader as it joins.
    note = ""

    def __init__(self, job: ScriptCall, build_command: Callable[[ScriptCall], Command]) -> None:
        self.job, self._build_command = job, build_command

    def order(self, notes: dict[str, str]) -> Message:
        """What the leader tells all hosts once they have joined, given each one's note."""
        return {}

    def begin(self, order: Message) -> Command:
        return self._build_command(self.job)

    def failure_is_result(self) -> bool:
        """Asked of the leader."""
        return False
