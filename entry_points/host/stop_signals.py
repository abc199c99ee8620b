"""What asks a launcher to stop: a signal, or the end of whoever started it."""

from __future__ import annotations

import os
import select
import signal

from ..shared import failure_reasons


class Interruptions:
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
        return f"Stopped by {failure_reasons.signal_name(self._signals[0])} on {self._host}." if self._signals else None
