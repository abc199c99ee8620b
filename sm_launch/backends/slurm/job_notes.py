"""What a batch script notes in the run's folder, and what the run's end was by those notes and Slurm's word."""

import contextlib
import os
import re
from pathlib import Path

from sm_launch.backends.disk import disk_runs
from sm_launch.backends.slurm.slurm_commands import State
from sm_launch.entry_points.host.launcher_log import MOST_REASON, REASON_MARK
from sm_launch.runs.records import Record
from sm_launch.runs.status import Status

_NOT_REQUEUED = {
    "preempted": "It was preempted, and Slurm would not requeue it.",
    "limit": "It reached its time limit, and Slurm would not requeue it.",
    "spent": "It reached its time limit, and has had all of its time. Raise max_run for a longer job.",
    "unsaved": "It reached its time limit without saving a new checkpoint, so a requeue would only repeat it. "
    "Raise slurm.time, or save checkpoints.",
    "": "Stopped by SIGTERM.",
}
_BY_SLURM: dict[str, tuple[Status, str]] = {
    "CANCELLED": ("Stopped", "It was cancelled in Slurm."),
    "PREEMPTED": ("Stopped", "It was preempted and cancelled, with no time to requeue itself."),
    "TIMEOUT": ("Stopped", "Slurm ended it at its time limit. Raise launcher.stop_timeout for earlier notice."),
    "DEADLINE": ("Stopped", "It could not end before its deadline."),
    "NODE_FAIL": ("Failed", "One of its nodes failed."),
    "BOOT_FAIL": ("Failed", "One of its nodes did not boot."),
    "OUT_OF_MEMORY": ("Failed", "It ran out of host memory. Raise slurm.mem, or set slurm.exclusive."),
}
_NEVER_BEGAN = "Check that the nodes see the run's folder: SM_LAUNCH_HOME has to be on a shared file system."


class Notes:
    """The notes of the run's latest job: one file for each kind, named after the job's id."""

    def __init__(self, record: Record) -> None:
        self._record, self.folder = record, record.folder / "slurm"
        self.answer = self.folder / "job"
        # A site's plugin may have printed lines before the id.
        ids = re.findall(r"(?m)^(\d+)(?:;.*)?$", _text(self.answer))
        self.job: str | None = ids[-1] if ids else None

    def has(self, kind: str) -> bool:
        return (self.folder / f"{self.job}.{kind}").exists()

    def add(self, kind: str) -> None:
        (self.folder / f"{self.job}.{kind}").touch()

    def conclude(self, state: State | None) -> None:
        """Gather the results and record the end. The caller holds the run's lock."""
        record = self._record
        status, reason = self._ending(state)
        try:
            with open(record.log, "ab", buffering=0) as log:
                record.run = disk_runs.collect(record, log.write, completed=not reason)
        except OSError as error:
            if not reason:
                status, reason = "Failed", f"The results could not be stored: {error}"
        taken = [int(word) for path in self.folder.glob("*.seconds") for word in _text(path).split() if word.isdigit()]
        record.update(status=status, failure_reason=reason, stage=None, seconds=sum(taken) if taken else None)
        # Should anyone requeue the job now, it ends at once.
        self.add("end")

    def _ending(self, state: State | None) -> tuple[Status, str | None]:
        code, _, why = _text(self.folder / f"{self.job}.end").strip().partition(" ")
        if not self.job:
            return "Failed", "sm-launch was killed before Slurm had the job, or Slurm did not take it."
        if code == "0":
            return "Completed", None
        if self.has("stop"):
            return "Stopped", "Stopped by sm-launch stop."
        if code == "143" or why:
            cause = _NOT_REQUEUED.get(why, _NOT_REQUEUED[""])
            return "Stopped", f"{cause} {disk_runs.progress(self._record)}".strip()
        if code:
            reason = disk_runs.first_failure(self._record)
            return "Failed", reason or self._last_words(f"srun exited with status {code}")
        if state and state.name in _BY_SLURM:
            return _BY_SLURM[state.name]
        if self.has("signalled"):
            return "Stopped", "Slurm ended it, by a cancel, a preemption or its time limit, and no longer knows which."
        if self.has("began"):
            return "Failed", self._last_words("Its batch script was killed, or its first node went down")
        if state:
            return "Failed", f"Its batch script never began ({state.name}). {_NEVER_BEGAN}"
        return "Failed", f"It left the queue without starting. If no one cancelled it: {_NEVER_BEGAN}"

    def _last_words(self, lead: str) -> str:
        attempt = _text(self._record.log).rpartition("sm-launch: Slurm job ")[2].splitlines()[1:]
        told = [line.removeprefix(REASON_MARK) for line in attempt if line.startswith(REASON_MARK)]
        return told[0][:MOST_REASON] if told else f"{lead}:\n" + "\n".join(attempt[-5:])[-900:]


def _text(path: Path) -> str:
    """The end of a file, or nothing."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - (1 << 16)))
        return file.read().decode(errors="replace")
    return ""
