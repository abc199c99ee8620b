"""Tokenised data on disk: one worker of a host writes it, and the others wait and read."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import shutil
import time
from pathlib import Path
from typing import Callable, Iterable

from sm_launch.entry_points.hf.usage_error import UsageError
from sm_launch.entry_points.shared import fingerprints

_KEPT_SECONDS = 7 * 24 * 3600
_USED = "used"


def fingerprint(settings: Iterable[object], files: Iterable[Path]) -> str:
    """By content, since each run gets a new copy of its data."""
    contents = [(file.name, fingerprints.of_whole(file)) for file in files]
    return hashlib.sha256(repr([*settings, *contents]).encode()).hexdigest()[:32]


def entry(cache: Path, key: str, write: Callable[[Path], None]) -> tuple[Path, bool]:
    """The folder for `key`, and whether this call had to write it."""
    folder = cache / key
    try:
        cache.mkdir(parents=True, exist_ok=True, mode=0o700)
        with (cache / f"{key}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            fresh = not (folder / _USED).exists()
            if fresh:
                _prune(cache)
                shutil.rmtree(folder, ignore_errors=True)  # what a killed writer left
                folder.mkdir()
                try:
                    write(folder)
                except BaseException:
                    shutil.rmtree(folder, ignore_errors=True)
                    raise
                for file in folder.iterdir():
                    with file.open("rb") as written:
                        os.fsync(written.fileno())
            (folder / _USED).touch()
    except OSError as error:
        raise UsageError(
            f"the tokenised data cannot be kept in {cache}: {error.strerror}. "
            "Raise volume_size, or set SM_LAUNCH_CACHE_DIR to a folder with room."
        ) from error
    return folder, fresh


def _prune(cache: Path) -> None:
    """A running job has its files open, so it outlives their removal."""
    for lock in cache.glob("?" * 32 + ".lock"):
        with contextlib.suppress(OSError), lock.open() as held:
            if time.time() - lock.stat().st_mtime > _KEPT_SECONDS:
                fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
                lock.unlink()
