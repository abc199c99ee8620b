"""What a launcher tells the outside: lines of log, and the failure file."""

from __future__ import annotations

import contextlib
import os
import select
import sys
import threading
from pathlib import Path
from typing import BinaryIO

from ..shared import folders
from ..shared.printable import printable
from ..shared.secret_values import own_mask

# SageMaker shows this much of the failure file.
MOST_REASON = 1024
REASON_MARK = "sm-launch: failure: "
# More than is shown, since a secret that is cut in two is no longer recognised.
_MOST_READ = 1 << 16

_writing = threading.Lock()
_copies: list[BinaryIO] = []


def copy_log_to(path: Path | None) -> None:
    """From now on the log goes into this file as well, and no longer into the one before."""
    with _writing:
        while _copies:
            _copies.pop().close()
        if path:
            _copies.append(path.open("wb", buffering=0))


def _copy(data: bytes) -> None:
    for file in _copies:
        with contextlib.suppress(OSError):
            file.write(data)


def emit(data: bytes) -> None:
    """Write whole lines to standard output. A reader that went away is no reason to stop the job."""
    with _writing, contextlib.suppress(OSError):
        _copy(data)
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
    output = folders.output()
    with contextlib.suppress(OSError), open(output / "failure" if output else os.devnull, errors="replace") as file:
        return [text] if (text := own_mask().text(file.read(_MOST_READ))[: MOST_REASON // 2].strip()) else []
    return []


class FailureFile:
    """``output/failure``. Its space is taken at the start, so that a full disk can be reported."""

    def __init__(self, reserve: bool) -> None:
        output = folders.output()
        # Put before each reason.
        self.heading = ""
        self._path = output / "failure" if output else None
        self._reserve = output / f".failure-{os.getpid()}" if output else None
        if reserve and output and self._reserve:
            with contextlib.suppress(OSError):
                output.mkdir(parents=True, exist_ok=True)
                self._reserve.write_bytes(b" " * 4096)

    def write_if_first(self, reason: str) -> None:
        """What the script or another rank has written stays, less its secrets."""
        if not (self._path and self._path.exists()):
            self.write(reason)
            return
        with contextlib.suppress(OSError), open(self._path, errors="replace") as file:
            told = file.read(_MOST_READ)
            if own_mask().text(told) != told:
                self.write(told)

    def write(self, reason: str) -> None:
        reason = own_mask().text(self.heading + reason)[:MOST_REASON]
        line = _defused(" ".join(_quoted(reason).splitlines()).encode(errors="replace")).decode()
        if self._path and self._reserve:
            with contextlib.suppress(OSError):
                with open(os.open(self._reserve, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
                    file.write(reason.encode(errors="replace"))
                    file.truncate()
                os.replace(self._reserve, self._path)
        with _writing, contextlib.suppress(OSError):
            _copy(f"{REASON_MARK}{line}\n".encode())
            print(REASON_MARK + line, file=sys.stderr, flush=True)

    def release(self) -> None:
        if self._reserve:
            with contextlib.suppress(OSError):
                self._reserve.unlink()
