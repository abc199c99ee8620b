"""Signs that a worker which prints nothing is still getting on."""

from __future__ import annotations

import collections
import contextlib
import itertools
import sys
import threading
from typing import Callable, Hashable, Iterator

from ..shared import folders

# A loop that only waits for something visits a few places over and over. Work keeps reaching others.
_PLACES_OF_A_WAIT = 4
_MOST_FILES = 5000


@contextlib.contextmanager
def watch_progress(seconds: float, on_progress: Callable[[], None]) -> Iterator[None]:
    """Look every ``seconds`` (0: never) for completed collectives, written files, or a move of the calling thread."""
    done, watched = threading.Event(), threading.get_ident()

    def watch() -> None:
        counts = None
        places: collections.deque[Hashable] = collections.deque(maxlen=_PLACES_OF_A_WAIT)
        while not done.wait(seconds):
            now, place = (_collectives(), _last_write()), _place(watched)
            if now != counts or place not in places:
                with contextlib.suppress(OSError):
                    on_progress()
            if place not in places:
                places.append(place)
            counts = now

    thread = threading.Thread(target=watch, daemon=True, name="sm-launch progress")
    if seconds:
        thread.start()
    try:
        yield
    finally:
        # A thread that is inside torch when the interpreter shuts down aborts the process.
        done.set()
        if thread.is_alive():
            thread.join(5)


def _collectives() -> int | None:
    try:
        group = sys.modules["torch.distributed"].group.WORLD
        return int(group._get_sequence_number_for_group())
    except Exception:
        # No torch, no group yet, or a backend that keeps no count.
        return None


def _last_write() -> float:
    newest = 0.0
    for folder in folders.written():
        with contextlib.suppress(OSError):
            for path in itertools.islice(folder.rglob("*"), _MOST_FILES):
                newest = max(newest, path.lstat().st_mtime)
    return newest


def _place(thread: int) -> Hashable:
    frame, place = sys._current_frames().get(thread), []
    while frame is not None:
        place.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return tuple(place)
