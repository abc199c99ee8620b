"""Where a command prints, and how it ends when it is interrupted."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from sm_launch.entry_points.shared.wording import printable

if TYPE_CHECKING:
    from sm_launch.console import Console


@contextlib.contextmanager
def output(as_json: bool) -> Iterator[Console]:
    """A console on standard output. With ``--json``, it and whatever a library prints go to standard error."""
    from sm_launch.console import Console

    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        yield Console(sys.stdout)


def print_result(as_json: bool, data: object, text: str = "") -> None:
    """Print the data with ``--json``, and otherwise the text, if there is any."""
    if as_json or text:
        encoding = sys.stdout.encoding or "utf-8"
        text = printable(text).encode(encoding, "backslashreplace").decode(encoding)
        with until_pipe_closes():
            print(json.dumps(data) if as_json else text, flush=True)


def print_utf8(text: str) -> None:
    """Print the text as it is, in UTF-8 whatever the locale."""
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


@contextlib.contextmanager
def until_pipe_closes() -> Iterator[None]:
    """End the block quietly when the reader has gone, as `| head` does."""
    try:
        yield
    except BrokenPipeError:
        # Python would complain as it flushes at exit.
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextlib.contextmanager
def interruptible(*names: str) -> Iterator[None]:
    """Have these signals, by default SIGTERM and SIGHUP, end a command as Ctrl-C does, so that it cleans up."""
    numbers = [getattr(signal, name) for name in names or ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    heeded = [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]
    before = {number: signal.signal(number, signal.default_int_handler) for number in heeded}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
