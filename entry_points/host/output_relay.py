"""Copying the output of processes to the log, each line marked with its origin, without secrets, in bounded memory."""

from __future__ import annotations

import os
import re
import threading
import time
from typing import Callable

from ..shared.secret_values import own_mask

_CHUNK = 1 << 16
_TAIL_BYTES = 1 << 14
_REDRAWN = re.compile(rb"^[^\n]*\r(?=[^\r\n])|\r+$", re.MULTILINE)
_REDRAW_SECONDS = 2.0


class Relay:
    """Reads one pipe to its end, in a thread, so that a slow log never holds up the supervisor."""

    def __init__(self, descriptor: int, prefix: str, write: Callable[[bytes], object]) -> None:
        self.active = time.monotonic()
        self._descriptor, self._prefix, self._write = descriptor, prefix.encode(), write
        self._tail = b""
        self._thread = threading.Thread(target=self._copy, daemon=True)
        self._thread.start()

    def wait(self, seconds: float | None) -> None:
        self._thread.join(seconds)

    def last_lines(self, count: int) -> list[str]:
        lines = self._tail.decode(errors="replace").splitlines()
        return [line for line in lines if line.strip()][-count:]

    def _copy(self) -> None:
        partial, redrawn, mask = b"", 0.0, own_mask()
        while chunk := os.read(self._descriptor, _CHUNK):
            self.active = time.monotonic()
            # A secret may have begun in the unfinished line, which is also the end of the tail.
            data, before = mask.data(partial + chunk), self._tail[: -len(partial) or None]
            self._tail = (before + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
            lines, ending, partial = data.rpartition(b"\n")
            if ending:
                self._send(lines)
            # A progress bar redraws one line for ever. The log gets a picture of it now and then.
            redraws = b"\r" in partial[:-1]
            if redraws:
                partial = partial[partial.rindex(b"\r", 0, -1) + 1 :]
            if len(partial) >= _CHUNK or (redraws and self.active - redrawn > _REDRAW_SECONDS):
                sent = len(partial) - mask.unfinished(partial)
                self._send(partial[:sent])
                partial, redrawn = partial[sent:], self.active
        if partial:
            self._send(partial)
        os.close(self._descriptor)

    def _send(self, lines: bytes) -> None:
        if b"\r" in lines:
            lines = _REDRAWN.sub(b"", lines)
        self._write(self._prefix + lines.replace(b"\n", b"\n" + self._prefix) + b"\n")
