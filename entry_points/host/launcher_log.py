"""What a launcher tells the outside: its own lines, its processes' output without secrets, and the failure file."""

from __future__ import annotations

import contextlib
import os
import re
import select
import sys
import threading
import time
from pathlib import Path
from typing import BinaryIO, Callable

from ..shared import folders
from ..shared.secret_values import own_mask
from ..shared.wording import printable

# SageMaker shows this much of the failure file.
MOST_REASON = 1024
REASON_MARK = "sm-launch: failure: "
# More than is shown, since a secret that is cut in two is no longer recognised.
_MOST_READ = 1 << 16

_writing = threading.Lock()
_copy: BinaryIO | None = None
_CHUNK = 1 << 16
_TAIL_BYTES = 1 << 14
_REDRAWN = re.compile(rb"^[^\n]*\r(?=[^\r\n])|\r+$", re.MULTILINE)
_REDRAW_SECONDS = 2.0


def copy_log_to(path: Path | None) -> None:
    """From now on the log goes into this file as well, and no longer into the one before."""
    global _copy
    with _writing:
        if _copy:
            _copy.close()
        _copy = path.open("wb", buffering=0) if path else None


def _write_copy(data: bytes) -> None:
    if _copy:
        with contextlib.suppress(OSError):
            _copy.write(data)


def emit(data: bytes) -> None:
    """Write whole lines to standard output. A reader that went away is no reason to stop the job."""
    with _writing, contextlib.suppress(OSError):
        _write_copy(data)
        view = memoryview(_defused(data))
        while view:
            try:
                view = view[os.write(1, view) :]
            except BlockingIOError:
                select.select([], [1], [])


def _defused(data: bytes) -> bytes:
    """AWS's PyTorch toolkit reports success for a failed job if it finds this name in the output."""
    return data.replace(b"gloo::EnforceNotMet", b"gloo EnforceNotMet")


def _quoted(text: str) -> str:
    """A reason may quote a worker's last lines, and MLPerf's parser would take the events among them twice."""
    return printable(text).replace(":::MLLOG", "MLLOG")


def say(text: str) -> None:
    emit(f"sm-launch: {_quoted(own_mask().text(text))}\n".encode(errors="replace"))


def own_reason() -> list[str]:
    """What the script wrote into the failure file itself, as SageMaker's documentation tells it to."""
    text = own_mask().text(_read_failure_file() or "")[: MOST_REASON // 2].strip()
    return [text] if text else []


def _read_failure_file() -> str | None:
    output = folders.output()
    if output:
        with contextlib.suppress(OSError), open(output / "failure", errors="replace") as file:
            return file.read(_MOST_READ)
    return None


class FailureFile:
    """``output/failure``. Its space is taken at the start, so that a full disk can be reported."""

    def __init__(self, reserve: bool) -> None:
        output = folders.output()
        # This is put before each reason.
        self.heading = ""
        self._reserve = output / f".failure-{os.getpid()}" if output else None
        if reserve and self._reserve:
            with contextlib.suppress(OSError):
                self._reserve.parent.mkdir(parents=True, exist_ok=True)
                self._reserve.write_bytes(b" " * 4096)

    def write_if_first(self, reason: str) -> None:
        """What the script or another rank has written stays, less its secrets."""
        written = _read_failure_file()
        if written is None:
            self.write(reason)
        elif own_mask().text(written) != written:
            self.write(written)

    def write(self, reason: str) -> None:
        reason = own_mask().text(self.heading + reason)[:MOST_REASON]
        line = _defused(" ".join(_quoted(reason).splitlines()).encode(errors="replace")).decode()
        if self._reserve:
            with contextlib.suppress(OSError):
                with open(os.open(self._reserve, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
                    file.write(reason.encode(errors="replace"))
                    file.truncate()
                os.replace(self._reserve, self._reserve.with_name("failure"))
        with _writing, contextlib.suppress(OSError):
            _write_copy(f"{REASON_MARK}{line}\n".encode())
            print(REASON_MARK + line, file=sys.stderr, flush=True)

    def release(self) -> None:
        if self._reserve:
            with contextlib.suppress(OSError):
                self._reserve.unlink()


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
