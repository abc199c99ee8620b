"""One worker: the user's script, run in this process, with its rank set and its end reported."""

from __future__ import annotations

import array
import faulthandler
import os
import signal
import socket
import sys
import time
import traceback
from pathlib import Path
from typing import Sequence

from . import reasons
from .archive import finish_model, what_is_saved
from .channel import encode
from .cluster import Cluster
from .commands import network_variables
from .job import Job
from .progress import watch_progress
from .report import FailureFile, say
from .script import run_script

SOCKET_VARIABLE = "SM_LAUNCH_SOCKET"
# Not SIGUSR1 or SIGUSR2 where there is a choice: Slurm users' scripts handle those.
STACK_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR2 + 1) - 1


def run_supervised(code: Path, script: str, arguments: Sequence[str], index: int | None, xla: bool) -> int:
    local_rank = _local_rank(index)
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
            what, where = _explain(error)
            if os.getpid() == pid:
                tell("raised", what=what, where=where)
            return 1
    return 0


def run_alone(job: Job, cluster: Cluster, index: int | None, xla: bool, failure: FailureFile) -> int:
    """Be the worker that AWS's runner (mpirun, torchrun or the XLA spawner) has started."""
    environment = os.environ
    if "OMPI_COMM_WORLD_RANK" in environment:
        for ours, theirs in (
            ("RANK",) * 2,
            ("LOCAL_RANK",) * 2,
            ("WORLD_SIZE", "SIZE"),
            ("LOCAL_WORLD_SIZE", "LOCAL_SIZE"),
        ):
            if f"OMPI_COMM_WORLD_{theirs}" in environment:
                environment[ours] = environment[f"OMPI_COMM_WORLD_{theirs}"]
        environment.setdefault("MASTER_ADDR", environment.get("SMDATAPARALLEL_SERVER_ADDR", cluster.leader))
        environment.setdefault("MASTER_PORT", str(cluster.port))
    for name, value in network_variables(cluster).items():
        environment.setdefault(name, value)
    local_rank = _local_rank(index)
    per_host = int(environment.get("GPU_NUM_DEVICES") or 1)
    rank = int(environment.get("RANK") or environment.get("XRT_SHARD_ORDINAL") or cluster.index * per_host + local_rank)
    if local_rank == 0:
        cluster.unresolved()
        say(cluster.describe())
    faulthandler.enable()
    who, started = f"{cluster.current}, rank {rank}", time.monotonic()
    try:
        run_script(job.launcher.parent, job.script, job.arguments, local_rank, xla)
    except Exception as error:
        reason = reasons.raised(who, *_explain(error))
        if not failure.exists:
            failure.write(reason.text)
        return 1
    except SystemExit as stop:
        if stop.code:
            status, lines = (stop.code, []) if isinstance(stop.code, int) else (1, [str(stop.code)])
            if not failure.exists:
                failure.write(reasons.ended(who, status, time.monotonic() - started, lines).text)
            raise
    if rank == 0:
        finish_model(job, what_is_saved(), leads=True)
    return 0


def _local_rank(index: int | None) -> int:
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


def _explain(error: Exception) -> tuple[str, str]:
    """Print the traceback as Python would have. Returns the exception, and the user's line nearest to it."""
    trace, ours = error.__traceback__, os.path.dirname(__file__)
    while trace and os.path.dirname(trace.tb_frame.f_code.co_filename) == ours:
        trace = trace.tb_next
    traceback.print_exception(type(error), error, trace)
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(trace)]
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno))
    own = [place for place in places if not reasons.is_library(place[0])]
    where = ""
    if places:
        file, line = (own or places)[-1]
        inside = os.path.abspath(file).startswith(os.getcwd() + os.sep)
        where = f"{os.path.relpath(file) if inside else file}, line {line}"
    lines = traceback.format_exception_only(type(error), error)
    # A syntax error's first lines only quote the source.
    what = lines[-1] if isinstance(error, SyntaxError) else "".join(lines)
    sys.stderr.flush()
    return reasons.shorten(what), where[-200:]
