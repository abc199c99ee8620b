"""Each host's command and variables. They follow from the arguments, so ``--dry-run`` shows what a host will run."""

from __future__ import annotations

import re
import shlex
from typing import Mapping, NamedTuple, Sequence

from ..shared.cluster import Cluster
from ..shared.instances import INSTANCES
from ..shared.socket_messages import WORKER_FLAG

XLA_MODULES = {"pytorchxla": "torch_xla.distributed.xla_spawn", "sm_dist": "torch_xla.distributed.sm_dist"}
# AWS's PyTorch toolkit sets these in every job, whatever the user asked for.
TOOLKIT_VARIABLES = ("NCCL_SOCKET_IFNAME", "NCCL_DEBUG", "NCCL_IB_DISABLE")
_XRT_WORKER_PORT = 43857
_XRT_MESH_PORT = 53957


class Command(NamedTuple):
    words: list[str]
    variables: dict[str, str]
    workers: int

    def with_choices(self, chosen: Mapping[str, str]) -> Command:
        """The command with the user's own values for the variables that it sets."""
        return self._replace(variables={name: chosen.get(name, value) for name, value in self.variables.items()})

    def ungrouped(self, cluster: Cluster, worker: Sequence[str]) -> Command:
        """The worker itself in the spawner's place: it gets no rank, and the port is free for a group of its own."""
        meeting = {"MASTER_ADDR": cluster.address(cluster.leader), "MASTER_PORT": str(cluster.port)}
        return Command([self.words[0], *worker], {**self.variables, **meeting}, 1)

    def as_shell(self) -> str:
        settings = [f"{name}={shlex.quote(value)}" for name, value in self.variables.items()]
        return " ".join([*settings, shlex.join(self.words)])


def worker_words(launcher: str, script: str, arguments: Sequence[str]) -> list[str]:
    return [launcher, WORKER_FLAG, script, *arguments]


def ddp_command(python: str, cluster: Cluster, workers: int, worker: Sequence[str], torch: str | None) -> Command:
    # Underscores are the spelling that every torch from 1.9 on accepts, and 1.9.0 restarts workers unless told not to.
    options = {
        "nnodes": len(cluster.hosts),
        "node_rank": cluster.index,
        "nproc_per_node": workers,
        "master_addr": cluster.address(cluster.leader),
        "master_port": cluster.port,
        "max_restarts": 0,
        "monitor_interval": 0.1,
    }
    words = [python, "-m", "torch.distributed.launch"]
    for name, value in options.items():
        words += [f"--{name}", str(value)]
    # torch reads each word as a template, in which $local_rank is the rank and $$ is one dollar sign.
    escaped = [word.replace("$", "$$") for word in worker]
    return Command([*words, "--use_env", "--", *escaped], network_variables(cluster, torch), workers)


def xla_command(
    python: str, cluster: Cluster, workers: int, worker: Sequence[str], spawner: str | None, torch: str | None
) -> Command:
    """The command for one of AWS's two XLA spawners or, with None, for a single process."""
    variables = {**network_variables(cluster, torch), "GPU_NUM_DEVICES": str(workers)}
    if spawner == "pytorchxla":
        words = ["-m", XLA_MODULES[spawner], "--num_gpus", str(workers), *worker]
        variables.update(
            NCCL_DEBUG="info",
            NCCL_PROTO="simple",
            FI_EFA_USE_DEVICE_RDMA="1",
            OFI_NCCL_NIC_DUP_CONNS=str(workers),
            XRT_HOST_ORDINAL=str(cluster.index),
            XRT_SHARD_WORLD_SIZE=str(len(cluster.hosts)),
            XRT_WORKERS="|".join(f"localservice:{i};{host}:{_XRT_WORKER_PORT}" for i, host in enumerate(cluster.hosts)),
        )
        if len(cluster.hosts) > 1:
            variables["XRT_MESH_SERVICE_ADDRESS"] = f"{cluster.leader}:{_XRT_MESH_PORT}"
    elif spawner == "sm_dist" and workers * len(cluster.hosts) > 1:
        words = ["-m", XLA_MODULES[spawner], "--training_script", *worker]
    else:
        words = list(worker)
    return Command([python, *words], variables, workers)


def installed_torch() -> str | None:
    """The version on this host, found without the seconds that an import takes."""
    from importlib import metadata

    try:
        return metadata.version("torch")
    except metadata.PackageNotFoundError:
        return None


def network_variables(cluster: Cluster, torch: str | None) -> dict[str, str]:
    """`torch` is the image's version of it, if that is known."""
    if cluster.on_slurm:
        # NCCL finds InfiniBand or EFA itself, and the cluster's own settings know better than we do.
        return {"NCCL_DEBUG": "WARN"}
    variables = {"NCCL_SOCKET_IFNAME": cluster.interface} if cluster.interface else {}
    variables["NCCL_DEBUG"] = "WARN"
    instance = INSTANCES.get(cluster.instance_type or "")
    if instance is None or not instance.efa:
        return {**variables, "NCCL_IB_DISABLE": "1"}
    variables["FI_PROVIDER"] = "efa"
    if instance.rdma:
        variables["FI_EFA_USE_DEVICE_RDMA"] = "1"
    # AWS's plug-in for NCCL needs these up to its release 1.5, which images with torch 1 or 2.0 may have. Later
    # the first rules out NCCL's quicker protocols, and the second can break a fork.
    if torch and re.match(r"1\.|2\.0\.", torch):
        variables["NCCL_PROTO"] = "simple"
        if instance.rdma:
            variables["RDMAV_FORK_SAFE"] = "1"
    return variables
