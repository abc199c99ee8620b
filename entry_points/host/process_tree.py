"""Finding and ending every process of a job, wherever it has moved in the process tree.

A job's processes inherit a mark in their environment. One that clears its environment is still found through its
parent or its process group.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path
from typing import Iterable, Iterator, NamedTuple


class _Process(NamedTuple):
    pid: int
    parent: int
    group: int
    marked: bool


def new_mark() -> str:
    """The name of an environment variable that no other job has."""
    return f"SM_LAUNCH_MARK_{os.urandom(8).hex()}"


def send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def handles(pid: int, number: int) -> bool:
    """Whether the process has a handler for the signal. Where the system does not tell, it is taken to have one."""
    try:
        return bool(int(_stat(pid)[31]) >> (number - 1) & 1)
    except (OSError, ValueError, IndexError):
        return True


def is_alive(pid: int) -> bool:
    """A zombie is not. macOS has no /proc, and refuses to tell a zombie's group."""
    with contextlib.suppress(OSError):
        return _stat(pid)[0] != b"Z" if os.path.exists("/proc/self/stat") else os.getpgid(pid) >= 0
    return False


def shells_above(pid: int) -> Iterator[int]:
    """The shells between this process and one of its descendants, where the system tells."""
    with contextlib.suppress(OSError):
        above = []
        while (pid := int(_stat(pid)[1])) != os.getpid():
            above.append(pid)
        yield from (each for each in above if os.readlink(f"/proc/{each}/exe").endswith("sh"))


def kill_marked(mark: str, groups: Iterable[int] = ()) -> None:
    """Kill what has the mark or is in one of the process groups, and their descendants. Wait until they are gone."""
    known = set(groups)
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline:
        table = list(_table(mark.encode()))
        known = (known | {process.group for process in table if process.marked}) - {os.getpgrp()}
        found = {process.pid for process in table if process.marked or process.group in known}
        while children := {process.pid for process in table if process.parent in found} - found:
            found |= children
        if not found:
            return
        # All are stopped first, so that none lives to report another's end as a failure.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in found:
                send(pid, number)
        time.sleep(0.02)


class Reaper:
    """A forked process that outlives this one just long enough to end the job, should this one be killed.

    Create it before any thread or socket.
    """

    def __init__(self, mark: str, folder: str) -> None:
        read_end, self._write_end = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                os.setsid()
                for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                    signal.signal(number, signal.SIG_IGN)
                os.close(self._write_end)
                with open(read_end, "rb") as pipe:
                    groups = [int(line) for line in pipe]
                kill_marked(mark, groups)
                shutil.rmtree(folder)
            finally:
                os._exit(0)
        os.close(read_end)

    def watch_group(self, group: int) -> None:
        with contextlib.suppress(OSError):
            os.write(self._write_end, b"%d\n" % group)

    def reap(self) -> None:
        os.close(self._write_end)
        os.waitpid(self._pid, 0)


def exit_status(pid: int) -> int | None:
    """How a process that is not our child is ending (negative for a signal), where Linux still has the record."""
    try:
        status = int(_stat(pid)[49])
    except (OSError, ValueError, IndexError):
        return None
    return -(status & 0x7F) or status >> 8 or None


def _table(mark: bytes) -> Iterator[_Process]:
    """Every live process. Zombies are dead already."""
    if not os.path.exists("/proc/self/stat"):
        listing = subprocess.run(["ps", "-AEww", "-o", "pid=,ppid=,pgid=,state=,command="], capture_output=True).stdout
        for row in (line.split(None, 4) for line in listing.splitlines()):
            if len(row) == 5 and b"".join(row[:3]).isdigit() and not row[3].startswith(b"Z"):
                yield _Process(int(row[0]), int(row[1]), int(row[2]), mark in row[4])
        return
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError, ValueError):
            state, parent, group = _stat(pid)[:3]
            if state != b"Z":
                yield _Process(pid, int(parent), int(group), mark in Path(f"/proc/{pid}/environ").read_bytes())


def _stat(pid: int) -> list[bytes]:
    """The fields after the program's name, which may itself hold spaces and brackets."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
