"""Who is working on a run. The system lets go of a lock when its holders end, however they end."""

import os
import sys
import time
from pathlib import Path
from typing import BinaryIO

NAME = "lock"


def take(folder: Path, patience: float) -> BinaryIO | None:
    """Hold the folder until the file is closed, here and in any process that inherits it. None if another holds it."""
    deadline = time.monotonic() + patience
    while True:
        file = open(folder / NAME, "ab", buffering=0)  # noqa: SIM115
        # Whoever held it may have deleted it, and a lock on a deleted file keeps no one out.
        if _try(file, shared=False) and os.fstat(file.fileno()).st_nlink:
            return file
        file.close()
        if time.monotonic() >= deadline:
            return None
        time.sleep(0.05)


def is_held(folder: Path) -> bool:
    """Looking holds the lock for an instant, so whoever takes it needs some patience."""
    try:
        with open(folder / NAME, "rb", buffering=0) as file:
            return not _try(file, shared=True)
    except (FileNotFoundError, NotADirectoryError):
        return False


def _try(file: BinaryIO, shared: bool) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True
