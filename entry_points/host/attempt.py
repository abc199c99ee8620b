"""One start of the workers, and what ends it. A plain job has one attempt, and a job with trials has one a trial."""

from __future__ import annotations

import os
import select
import signal
from typing import Callable, NamedTuple

from ..shared.failure_reasons import signal_name
from ..shared.socket_messages import Message
from .commands import Command
from .model_folder import Saved
from .script_call import ScriptCall

STOPPED = 128 + signal.SIGTERM
BuildCommand = Callable[[ScriptCall], Command]


class Verdict(NamedTuple):
    status: int
    reason: str = ""
    saved: Saved = Saved.NOTHING
    # A trial's loss diverged. That is a result, and the job goes on even if the workers failed.
    is_result: bool = False
    # Set for a stop that the deadline has called for. After a signal the workers have stop_timeout.
    seconds_to_save: float = 0.0


class Attempt:
    # What this host tells the leader as it joins.
    note = ""

    def __init__(self, job: ScriptCall, build_command: BuildCommand) -> None:
        self.job, self._build_command = job, build_command

    def order(self, notes: dict[str, str]) -> Message:
        """What the leader tells all hosts once they have joined, given each one's note."""
        return {}

    def begin(self, order: Message) -> Command:
        return self._build_command(self.job)

    def failure_is_result(self) -> bool:
        """Whether the workers' failure is a result, after which the job goes on. Only the leader is asked."""
        return False


class Interruptions:
    """What asks a launcher to stop: a signal, or the end of whoever started it."""

    def __init__(self, host: str) -> None:
        self._host = host
        # A pipe that whoever started us holds open for as long as they live.
        self._lifeline = int(os.environ.pop("SM_LAUNCH_LIFELINE", "-1"))
        self._signals: list[int] = []
        self.orphaned = False
        for each in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(each, lambda received, frame: self._signals.append(received))

    def reason(self) -> str | None:
        """Why to stop, if anything has asked for that."""
        if self._lifeline >= 0 and not self.orphaned:
            watch = select.poll()
            watch.register(self._lifeline, select.POLLIN)
            self.orphaned = bool(watch.poll(0))
        if self.orphaned:
            return "Stopped because sm-launch itself ended."
        return f"Stopped by {signal_name(self._signals[0])} on {self._host}." if self._signals else None
