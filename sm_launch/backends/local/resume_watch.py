"""What a job does after a rehearsed reclaim: told by its trainer's log, or else by which checkpoint files it reads."""

import contextlib
import os
import re
from pathlib import Path

from sm_launch.entry_points.shared.folders import JOB_NOTES
from sm_launch.runs.records import Record
from sm_launch.runs.status import Interruption

# A Trainer tells the step that it really starts at, which outranks what `Checkpoints` has only found for a script.
_SIGNS = rb"training starts at step (\d+)", rb"resuming from checkpoint-(\d+)|there is no whole checkpoint"


class ResumeWatch:
    def __init__(self, record: Record) -> None:
        self._log, self._place, self._hosts = record.log, record.log.stat().st_size, record.folder / "hosts"
        self._links: dict[Path, str] = {}

    def mark_unread(self) -> None:
        """A second link keeps a file's time of access in sight after the script has removed the file."""
        files = (path for path in self._hosts.glob("*/checkpoints/**/*") if path.is_file())
        for number, path in enumerate(path for path in files if JOB_NOTES not in path.parts):
            link = self._hosts / f".kept-{number}"
            self._links[link] = str(path.relative_to(self._hosts))
            with contextlib.suppress(OSError):
                os.link(path, link)
                os.utime(link, ns=(0, link.stat().st_mtime_ns))

    def verdict(self, has_completed: bool) -> Interruption:
        with self._log.open("rb") as file:
            file.seek(self._place)
            log = file.read()
        for sign in _SIGNS:
            # Of several trainers in turn, the last that had got anywhere is the one that was interrupted.
            if steps := [int(step or 0) for step in re.findall(sign, log)]:
                step = next(filter(None, reversed(steps)), 0)
                return Interruption("resumed" if step else "started_again", step)
        if read := [name for link, name in self._links.items() if _was_read(link)]:
            named = set(re.findall(r"(?:checkpoint|step)[-_=]?(\d+)", " ".join(read)))
            return Interruption("resumed", int(named.pop()) if len(named) == 1 else None)
        if not self._links or (has_completed and self._records_reads()):
            return Interruption("started_again", 0)
        return Interruption("unknown")

    def _records_reads(self) -> bool:
        """A disk that is mounted with noatime does not."""
        link = next(iter(self._links))
        with contextlib.suppress(OSError), link.open("rb") as file:
            file.read(1)
        return _was_read(link)


def _was_read(link: Path) -> bool:
    return link.exists() and link.stat().st_atime > 0
