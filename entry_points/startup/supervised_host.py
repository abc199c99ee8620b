"""A launcher on its host: read the job, set the environment, choose the command and supervise it."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import Callable

from ..host import model_folder
from ..host.commands import XLA_MODULES, Command, ddp_command, installed_torch, worker_words, xla_command
from ..host.launcher_log import FailureFile, say
from ..host.script_call import ScriptCall, read_script_call
from ..manifest import OURS
from ..shared import failure_reasons, folders
from ..shared.cluster import Cluster, read_cluster
from ..shared.failure_reasons import LaunchError
from ..worker import deepspeed_hooks


def run_host(launcher: str, argv: list[str], index: int | None, xla: bool) -> int:
    started_by_aws = index is not None or any(
        name in os.environ for name in ("OMPI_COMM_WORLD_RANK", "TORCHELASTIC_RUN_ID", "XRT_SHARD_ORDINAL")
    )
    failure = FailureFile(reserve=not started_by_aws)
    try:
        cluster = read_cluster()
        job = read_script_call(Path(os.path.abspath(launcher)), argv)
        _prepare_environment(job, cluster, xla, started_by_aws)
        if job.manifest.secrets:
            from ..host.secrets_manager import set_secrets

            set_secrets(job.manifest, from_shell=cluster.on_slurm or "SM_LAUNCH_REHEARSAL" in os.environ)
        if started_by_aws and job.manifest.trials:
            raise LaunchError("Trials cannot be repeated under AWS's own runner. Drop distribution=, or the trials.")
        if started_by_aws:
            from .unsupervised_worker import run_unsupervised

            return run_unsupervised(job, cluster, index, xla, failure)
        return _supervise(job, cluster, xla, failure)
    except LaunchError as error:
        failure.write(str(error))
    except OSError as error:
        failure.write(failure_reasons.os_error(os.environ.get("SM_CURRENT_HOST", "this host"), error))
    except Exception as error:
        failure.write(f"The launcher failed: {error!r}.")
        raise
    finally:
        failure.release()
    return 1


def _supervise(job: ScriptCall, cluster: Cluster, xla: bool, failure: FailureFile) -> int:
    from ..host.attempt import STOPPED, Attempt, Interruptions
    from ..host.deadline import Deadline
    from ..supervisor import Supervisor

    build, interruptions = _command_builder(job, cluster, xla), Interruptions(cluster.current)
    with contextlib.closing(Deadline(job, cluster, cluster.leads)) as deadline:
        if job.manifest.trials:
            from ..trials.series import Trials

            status = Trials(job, build, job.manifest.trials, cluster, failure).run(interruptions, deadline)
        else:
            status = Supervisor(Attempt(job, build), cluster, failure, interruptions, deadline).run().status
        if status:
            # SageMaker packs the model's folder of a job that has failed, too.
            model_folder.remove_credentials(job)
        return 0 if status == STOPPED and deadline.end_stop(failure) else status


def _prepare_environment(job: ScriptCall, cluster: Cluster, xla: bool, started_by_aws: bool) -> None:
    environment = os.environ
    under_toolkit = job.bundled or "sagemaker_pytorch_container" in environment.get("SM_FRAMEWORK_MODULE", "")
    if under_toolkit and not started_by_aws and not cluster.on_slurm:
        # These are the toolkit's choices, not the user's, and must not outrank ours.
        for name, forced in (("NCCL_IB_DISABLE", "1"), ("NCCL_DEBUG", "WARN")):
            if environment.get(name) == forced:
                del environment[name]
    environment.update(job.manifest.environment)
    environment.update(job.hyperparameter_variables())
    environment.setdefault("SM_CURRENT_HOST", cluster.current)
    environment.setdefault("PYTHONUNBUFFERED", "1")
    environment["SM_LAUNCH_STALL_TIMEOUT"] = f"{job.manifest.stall_timeout:g}"
    checkpoints = folders.checkpoints()
    if checkpoints:
        if job.is_tuned:
            # A tuner gives all of its jobs one location, and none may resume from another's.
            checkpoints /= environment["TRAINING_JOB_NAME"]
        checkpoints.mkdir(parents=True, exist_ok=True)
        environment["SM_LAUNCH_CHECKPOINT_DIR"] = str(checkpoints)
    if xla:
        environment["SM_LAUNCH_STATIC_SHAPES"] = "1"
    if job.bundled:
        ours = str(job.launcher.parent / OURS)
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [ours, environment.get("PYTHONPATH")]))
        sys.path.insert(1, ours)


def _command_builder(job: ScriptCall, cluster: Cluster, xla: bool) -> Callable[[ScriptCall], Command]:
    """Refuse now what cannot start. The command itself has to wait for the leader's address."""
    workers = _worker_count(job, xla)
    xla_folders = _xla_folders() if xla else []
    if xla and not xla_folders:
        if not os.environ.get("SM_LAUNCH_REHEARSAL"):
            raise LaunchError(
                "smtc_launcher needs torch-xla, and this container has none. Use a Training Compiler image "
                "(compiler_config, with a version that has one), or train with ddp_launcher.py."
            )
        say("torch-xla is not installed, so this trains without XLA: the compiler itself is not rehearsed")
    spawner = _xla_spawner(job, xla_folders, workers * len(cluster.hosts)) if xla_folders else None

    def build(job: ScriptCall) -> Command:
        worker = worker_words(str(job.launcher), job.script, job.arguments)
        if xla_folders:
            command = xla_command(sys.executable, cluster, workers, worker, spawner, installed_torch())
        else:
            command = ddp_command(sys.executable, cluster, workers, worker, installed_torch())
            command.variables.update(deepspeed_hooks.thread_variables(workers))
            names = {name for _, name in socket.if_nameindex()}
            interface = ("lo0" if "lo0" in names else "lo") if cluster.on_one_machine else cluster.interface
            if interface and interface in names:
                command.variables["GLOO_SOCKET_IFNAME"] = interface
        command = command.with_choices(os.environ)
        if job.manifest.ungrouped and workers == 1:
            return command.ungrouped(cluster, worker)
        return command

    return build


def _worker_count(job: ScriptCall, xla: bool) -> int:
    """One worker a GPU, and one on a CPU, unless the job says otherwise."""
    if job.manifest.workers and "SM_LAUNCH_PROCS" not in os.environ:
        return job.manifest.workers
    for name in ("SM_LAUNCH_PROCS", "GPU_NUM_DEVICES", "SM_NUM_GPUS") if xla else ("SM_LAUNCH_PROCS", "SM_NUM_GPUS"):
        if text := os.environ.get(name):
            if not text.isdecimal():
                raise LaunchError(f"{name} is {text!r}. Set it to a whole number.")
            return max(1, int(text))
    return max(1, len(visible_gpus()))


def visible_gpus() -> list[str]:
    """The ids of the GPUs that this process may use, found without importing torch."""
    try:
        listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    count = sum(line.startswith("GPU ") for line in listing.splitlines())
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
    return [name for name in allowed.split(",") if name and name != "-1"][:count]


def _xla_folders() -> list[Path]:
    # Importing torch_xla would start its runtime in the supervisor.
    spec = importlib.util.find_spec("torch_xla")
    return [Path(folder) for folder in spec.submodule_search_locations or ()] if spec else []


def xla_spawners(xla_folders: list[Path]) -> list[str]:
    """Which of AWS's spawners a torch-xla has."""
    return [
        name
        for name, module in XLA_MODULES.items()
        if any(any((folder / "distributed").glob(module.rpartition(".")[2] + "*")) for folder in xla_folders)
    ]


def _xla_spawner(job: ScriptCall, xla_folders: list[Path], world_size: int) -> str | None:
    present = xla_spawners(xla_folders)
    if job.manifest.xla_spawner in present:
        return job.manifest.xla_spawner
    if not present and world_size > 1:
        raise LaunchError(
            f"{world_size} XLA workers need AWS's xla_spawn or sm_dist, and this torch-xla has neither. "
            "Use a Training Compiler image, or one host with one worker."
        )
    return present[0] if present else None
