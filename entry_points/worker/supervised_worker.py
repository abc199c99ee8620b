"""One worker: the user's script, run in this process, with its rank set and its end reported.

Every import here delays the first step.
"""

from __future__ import annotations

import array
import faulthandler
import os
import socket
import sys
import traceback
from pathlib import Path
from typing import Sequence

from ..shared.messages import SOCKET_VARIABLE, STACK_SIGNAL, encode
from ..shared.printable import printable
from .progress import watch_progress
from .run_script import run_script


def run_supervised(code: Path, script: str, arguments: Sequence[str], index: int | None, xla: bool) -> int:
    local_rank = own_local_rank(index)
    rank = int(os.environ.pop("SM_LAUNCH_FIRST_RANK", "0")) + local_rank
    seconds = float(os.environ.pop("SM_LAUNCH_PROGRESS_SECONDS", "0"))
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL)
    supervisor = _join_supervisor(rank, local_rank)

    def tell(kind: str, **fields: str) -> None:
        if supervisor is not None:
            os.write(supervisor, encode(kind, **fields))

    pid = os.getpid()
    with watch_progress(seconds, lambda: tell("progress")):
        try:
            run_script(code, script, arguments, local_rank, xla)
        except Exception as error:
            what, where = explain(error)
            if os.getpid() == pid:
                tell("raised", what=what, where=where)
            return 1
    return 0


def own_local_rank(index: int | None) -> int:
    if index is not None:
        return index
    return int(os.environ.get("LOCAL_RANK") or os.environ.get("XRT_SHARD_LOCAL_ORDINAL") or 0)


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


def explain(error: Exception) -> tuple[str, str]:
    """Print the traceback as Python would have. Returns the exception, and the user's line nearest to it."""
    from ..shared import failure_reasons, folders, write_errors

    root = os.path.dirname(os.path.dirname(__file__))
    ours = [os.path.join(root, name) for name in ("startup", "worker", "checkpoints", "shared")]
    trace = error.__traceback__
    while trace and os.path.dirname(trace.tb_frame.f_code.co_filename) in ours:
        trace = trace.tb_next
    # An exception may quote data.
    sys.stderr.write(printable("".join(traceback.format_exception(type(error), error, trace))))
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(trace)]
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno))
    own = [
        place for place in places if not failure_reasons.is_library(place[0]) and os.path.dirname(place[0]) not in ours
    ]
    where = ""
    if places:
        file, line = (own or places)[-1]
        inside = os.path.abspath(file).startswith(os.getcwd() + os.sep)
        where = f"{os.path.relpath(file) if inside else file}, line {line}"
    # torch's "unexpected pos" says nothing of a full disk.
    plain = write_errors.cause(error, folders.written()) or error
    lines = traceback.format_exception_only(type(plain), plain)
    # A syntax error's first lines only quote the source.
    what = lines[-1] if isinstance(error, SyntaxError) else "".join(lines)
    sys.stderr.flush()
    return failure_reasons.shorten(what), where[-200:]
