"""Having other signals end a command as Ctrl-C does, so that it cleans up."""

import contextlib
import signal
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def interruptible(*names: str) -> Iterator[None]:
    """By default SIGTERM, and a terminal that closes."""
    numbers = [getattr(signal, name) for name in names or ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    heeded = [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]
    before: dict[int, Any] = {number: signal.signal(number, signal.default_int_handler) for number in heeded}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
