"""A worker with no supervisor, because AWS's own runner has started one process a GPU."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import sys
import threading
import time
from typing import Iterator

from ..host.attempt import STOPPED
from ..host.commands import installed_torch, network_variables
from ..host.deadline import Deadline
from ..host.launcher_log import FailureFile, say
from ..host.model_folder import finish_failed_model, finish_model, remove_credentials, what_is_saved
from ..host.script_call import ScriptCall
from ..host.shell_script import run_shell_script
from ..shared import failure_reasons
from ..shared.cluster import Cluster
from ..shared.secret_values import MaskedStream, own_mask
from ..shared.socket_messages import Message, listen_to_script
from ..worker.run_script import explain, own_local_rank, run_script

_MPI_NAMES = {"RANK": "RANK", "LOCAL_RANK": "LOCAL_RANK", "WORLD_SIZE": "SIZE", "LOCAL_WORLD_SIZE": "LOCAL_SIZE"}


def run_unsupervised(job: ScriptCall, cluster: Cluster, index: int | None, xla: bool, failure: FailureFile) -> int:
    """Be the worker that AWS's runner (mpirun, torchrun or the XLA spawner) has started."""
    environment = os.environ
    if "OMPI_COMM_WORLD_RANK" in environment:
        for ours, theirs in _MPI_NAMES.items():
            if f"OMPI_COMM_WORLD_{theirs}" in environment:
                environment[ours] = environment[f"OMPI_COMM_WORLD_{theirs}"]
        environment.setdefault("MASTER_ADDR", environment.get("SMDATAPARALLEL_SERVER_ADDR", cluster.leader))
        environment.setdefault("MASTER_PORT", str(cluster.port))
    for name, value in network_variables(cluster, installed_torch()).items():
        environment.setdefault(name, value)
    local_rank = own_local_rank(index)
    per_host = int(environment.get("GPU_NUM_DEVICES") or 1)
    rank = int(environment.get("RANK") or environment.get("XRT_SHARD_ORDINAL") or cluster.index * per_host + local_rank)
    if local_rank == 0:
        cluster.unresolved()
        say(cluster.describe())
    faulthandler.enable()
    if own_mask():
        sys.stdout, sys.stderr = MaskedStream(sys.stdout), MaskedStream(sys.stderr)
    who, started = f"{cluster.current}, rank {rank}", time.monotonic()
    deadline = Deadline(job, cluster, leads=rank == 0)
    try:
        with _stopping_in_time(deadline) if rank == 0 else contextlib.nullcontext():
            run = run_shell_script if job.script.endswith(".sh") else run_script
            run(job.launcher.parent, job.script, job.arguments, local_rank, xla)
    except Exception as error:
        failure.write_if_first(failure_reasons.raised(who, *explain(error)).text)
        # Not left to rank 0, since AWS's runner kills all ranks when the first has failed.
        if cluster.leads:
            finish_failed_model(job)
        return 1
    except SystemExit as stop:
        if stop.code == STOPPED and deadline.on_sagemaker:
            # AWS's runner would kill rank 0 as soon as another had ended with that status.
            if rank:
                return 0
            finish_model(job, what_is_saved(), leads=True)
            if deadline.end_stop(failure):
                return 0
        if stop.code:
            status, lines = (stop.code, []) if isinstance(stop.code, int) else (1, [str(stop.code)])
            failure.write_if_first(failure_reasons.ended(who, status, time.monotonic() - started, lines).text)
            raise
    finally:
        deadline.close()
        # Each host's model folder goes into the archive, however the job has ended.
        if local_rank == 0:
            remove_credentials(job)
    if rank == 0:
        finish_model(job, what_is_saved(), leads=True)
    return 0


@contextlib.contextmanager
def _stopping_in_time(deadline: Deadline) -> Iterator[None]:
    """Only this rank gets the signal, so only a script with `Checkpoints`, which tells the others, is sent one."""
    over, reporting = threading.Event(), threading.Event()

    def hear(report: Message) -> None:
        reporting.set()
        deadline.hear(report)

    def watch() -> None:
        while not over.wait(0.2):
            reason = deadline.reason_to_stop(reporting.is_set)
            if reason and reporting.is_set():
                deadline.begin_stop(reason)
                os.kill(os.getpid(), signal.SIGTERM)
                return

    listen_to_script(hear)
    threading.Thread(target=watch, daemon=True, name="sm-launch deadline").start()
    try:
        yield
    finally:
        over.set()
