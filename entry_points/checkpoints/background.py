"""Checkpoints whose files are written and checksummed by a thread, while training goes on.

The thread touches only files. Whatever needs the other ranks, and so the seal, is done by the thread that trains.
"""

from __future__ import annotations

import contextlib
import functools
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Callable, ContextManager, Iterator

from ..shared import write_errors
from . import seals
from .saving import Checkpoints


class BackgroundCheckpoints(Checkpoints):
    """A checkpoint counts at a later call of ``due``, or at ``finish``, which has to come before the next save."""

    # The checkpoint that is under way. It is the same on every rank.
    unsealed_step: int | None = None
    _written: Future[tuple[seals.Listing, float]]
    _pruned: Future[None] | None = None

    def write_later(self, file: Path, write: Callable[[], object]) -> None:
        """Within ``saving``: have the thread call ``write``, which must read nothing that training changes."""
        self._writes[file] = write

    def due(self, step: int | None = None, last_step: int | None = None) -> bool:
        agreed, is_due = self._agreed, super().due(step, last_step)
        # The ranks ask one another only at the steps at which they have compared notes anyway.
        if self.unsealed_step is not None and self._agreed != agreed and all(self._ranks.gather(self._written.done())):
            self._seal_written()
        return is_due

    def finish(self) -> None:
        """Wait until the checkpoint under way is sealed, and the old ones are pruned. Every rank calls this."""
        self._seal_written()
        if self._pruned:
            self._pruned.result()

    @contextlib.contextmanager
    def finishing(self, shared: type[Exception]) -> Iterator[None]:
        """``finish`` as the block ends, unless only some ranks would: ``shared`` is an error that all of them raise."""
        try:
            yield
        except shared:
            self.finish()
            raise
        except Exception:
            if self._ranks.size == 1:
                with contextlib.suppress(Exception):  # The first error is the job's cause.
                    self.finish()
            raise
        self.finish()

    @functools.cached_property
    def _writes(self) -> dict[Path, Callable[[], object]]:
        return {}

    @functools.cached_property
    def _thread(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, thread_name_prefix="sm-launch checkpoint")

    def _complete(self, step: int, began: float) -> None:
        folder = self._path(step)
        # Each rank checksums the files that it has yet to write, and one rank a host all those that are there.
        names = [file.relative_to(folder).as_posix() for file in self._writes]
        later = {name for row in self._ranks.gather(names) for name in row}
        if self._keeps_folder:
            names += [name for name in seals.names_in(folder) if name not in later]
        self.unsealed_step, self._written = step, self._thread.submit(self._write, folder, names, began)
        if self._stopping:
            self.finish()

    def _write(self, folder: Path, names: list[str], began: float) -> tuple[seals.Listing, float]:
        for file in list(self._writes):
            try:
                self._writes.pop(file)()
            except OSError as error:
                error.filename = error.filename or str(file)
                raise
        return seals.list_files(folder, names), time.monotonic() - began

    def _seal_written(self) -> None:
        step, self.unsealed_step = self.unsealed_step, None
        if step is not None:
            with self._explained(step):
                self._seal(step, *self._written.result())
            self._pruned = self._thread.submit(self._remove, self._outdated())
            self._tell()

    def _explained(self, step: int) -> ContextManager[None]:
        return write_errors.plain_errors(self._path(step))
