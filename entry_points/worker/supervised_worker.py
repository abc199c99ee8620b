"""One worker: the user's script, run in this process, with its rank set and its progress and end reported.

Every import here delays the first step.
"""

from __future__ import annotations

import array
import collections
import contextlib
import faulthandler
import itertools
import os
import socket
import sys
import threading
from pathlib import Path
from typing import Any, Callable, Hashable, Iterator, Sequence

from ..shared import folders
from ..shared.socket_messages import SOCKET_VARIABLE, STACK_SIGNAL, encode, listen_to_script
from .run_script import explain, own_local_rank, run_script

# A loop that only waits for something visits a few places over and over. Work keeps reaching others.
_PLACES_OF_A_WAIT = 4
_MOST_FILES = 5000
# Python's audit events that change files. The first two arguments have the paths.
_CHANGES = {"open", "os.mkdir", "os.remove", "os.rmdir", "os.truncate", "os.rename", "shutil.rmtree", "sqlite3.connect"}


def run_supervised(
    code: Path,
    script: str,
    arguments: Sequence[str],
    index: int | None,
    xla: bool,
    run: Callable[..., None] = run_script,
) -> int:
    local_rank = own_local_rank(index)
    rank = int(os.environ.pop("SM_LAUNCH_FIRST_RANK", "0")) + local_rank
    seconds = float(os.environ.pop("SM_LAUNCH_PROGRESS_SECONDS", "0"))
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL)
    if folders.GUARD_VARIABLE in os.environ:
        sys.addaudithook(refuse_real_opt_ml)
    supervisor = _join_supervisor(rank, local_rank)

    def tell(kind: str, **fields: object) -> None:
        if supervisor is not None and os.getpid() == pid:
            with contextlib.suppress(OSError):
                os.write(supervisor, encode(kind, **fields))

    pid = os.getpid()
    listen_to_script(lambda report: tell("step", **report))
    with _watch_progress(seconds, lambda: tell("progress")):
        try:
            run(code, script, arguments, local_rank, xla)
        except Exception as error:
            tell("raised", **explain(error)._asdict())
            return 1
    return 0


def refuse_real_opt_ml(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _CHANGES and (event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)):
        for path in (os.fsdecode(each) for each in arguments[:2] if isinstance(each, (str, bytes, os.PathLike))):
            if f"{os.path.normpath(path)}/".startswith(f"{folders.OPT_ML}/"):
                fix = "Write it as one text, which is translated, or read SM_MODEL_DIR and the other SM_* variables."
                raise PermissionError(f"{path} is this machine's own, where a rehearsal never writes. {fix}")


def _join_supervisor(rank: int, local_rank: int) -> int | None:
    """Send this process's output through the supervisor. Returns a descriptor that closes only as the process ends."""
    path = os.environ.pop(SOCKET_VARIABLE, None)
    if path is None:
        return None
    read_end, write_end = os.pipe()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        hello = encode("hello", rank=rank, local_rank=local_rank, pid=os.getpid(), group=os.getpgrp())
        connection.sendmsg([hello], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [read_end]))])
        connection.recv(64)
        descriptor = connection.detach()
    for stream in (1, 2):
        os.dup2(write_end, stream)
    os.close(read_end)
    os.close(write_end)
    # Dataloader workers would otherwise hold the line open after this process has died.
    unclosed = [descriptor]
    os.register_at_fork(after_in_child=lambda: os.close(unclosed.pop()) if unclosed else None)
    return descriptor


@contextlib.contextmanager
def _watch_progress(seconds: float, on_progress: Callable[[], None]) -> Iterator[None]:
    """Look every ``seconds`` (0: never) for completed collectives, written files, or a move of the calling thread."""
    done, watched = threading.Event(), threading.get_ident()

    def watch() -> None:
        counts = None
        places: collections.deque[Hashable] = collections.deque(maxlen=_PLACES_OF_A_WAIT)
        while not done.wait(seconds):
            now, place = (_collectives(), _last_write()), _place(watched)
            if now != counts or place not in places:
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
