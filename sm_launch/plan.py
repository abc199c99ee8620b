"""``Plan``: everything decided about a job. Run records store it, so a new field needs a default."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, computed_field

from sm_launch.catalog.images import Image, instance_named
from sm_launch.entry_points.host.commands import ddp_command, worker_words, xla_command
from sm_launch.entry_points.manifest import LAUNCHERS, PACKAGE
from sm_launch.entry_points.shared.arguments import SCRIPT_KEY, Declared, mirror, to_words
from sm_launch.entry_points.shared.cluster import Cluster
from sm_launch.entry_points.shared.instances import Instance
from sm_launch.errors import Finding
from sm_launch.redaction import hide_secrets
from sm_launch.spec import BackendName, Launcher

TRAINER = f"{PACKAGE}/hf/train.py"
MODEL_CHANNEL = "model"


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class Rehearsal(_Frozen):
    hosts: int
    workers: int
    python: str
    # The ids of the GPUs that the workers get, in rank order. With none they run on the CPU.
    gpus: tuple[str, ...] = ()
    interrupt_after: float | None = None


class Slurm(_Frozen):
    # sbatch's options by their long names. None is a bare flag.
    options: dict[str, str | None]
    # In the image, if there is one.
    python: str
    image: str | None = None
    # What the nodes are taken to be, if the job names an instance type.
    instance: str | None = None
    gpus: int = 0
    # Near its time limit, the job is requeued until it has run this long in all.
    most_seconds: int = 0


class Trials(_Frozen):
    """A job that its launchers repeat."""

    # The logs are named <stamp>_<n>.log.
    stamp: str
    # One a trial.
    seeds: tuple[int, ...]
    # The script's option that takes the seed, if it has one.
    seed_option: str | None = None
    clears_caches: bool = False


class OneProcess(_Frozen):
    """Why a script is started once a host, and not once a GPU."""

    cause: Literal["no-group", "spreads", "spawns", "pinned"]
    # A clause that names the place in the script.
    reason: str
    # Whether that process still gets a rank, to join the other hosts' or because the script demands one.
    has_rank: bool = False


class ChannelData(_Frozen):
    """What a check found in one of the built-in trainer's channels."""

    # None if it was not read.
    examples: int | None = None
    dropped: int = 0
    labels: int = 0
    has_chats: bool = False
    notes: tuple[str, ...] = ()


class Price(_Frozen):
    """Of one instance, on demand."""

    usd_per_hour: float
    # Where it is from, and of when, in a few words.
    source: str


class Plan(_Frozen):
    name: str
    backend: BackendName
    launcher: Literal["ddp", "smtc"]
    task: str | None = None
    # The script and the handlers are paths in the bundle. No handlers means ours.
    source_dir: str | None = None
    script: str
    handlers: str | None = None
    requirements: tuple[str, ...] = ()
    options: dict[str, str | tuple[str, ...] | None] = {}
    declared: dict[str, Declared] = {}
    environment: dict[str, str] = {}
    # Variables whose values the job fetches itself: each one's name, and its id in Secrets Manager.
    secrets: dict[str, str] = {}
    channels: dict[str, str] = {}
    data: dict[str, ChannelData] = {}
    compile: bool = False
    # With a stage, DeepSpeed runs.
    zero: int | None = None
    offload: Literal["none", "optimizer", "all"] = "none"
    # Files that are written into the bundle: each one's name and text.
    generated: dict[str, str] = {}
    # The options whose value is a staged file's path, and each one's channel.
    inputs: dict[str, str] = {}
    output_dir: str | None = None
    timeouts: Launcher = Launcher()
    trials: Trials | None = None
    # The job at full size. Without an instance there is only the rehearsal.
    instance: str | None = None
    nodes: int = 1
    procs: int | None = None
    one_process: OneProcess | None = None
    image: Image | None = None
    smddp: bool = False
    role: str | None = None
    region: str | None = None
    # Keywords for the SDK's estimator, by the SDK's names.
    sagemaker: dict[str, Any] = {}
    price: Price | None = None
    budget: float | None = None
    skip_checks: tuple[str, ...] = ()
    rehearsal: Rehearsal | None = None
    slurm: Slurm | None = None
    # Whether an instance and a role would not be enough to submit it.
    is_kept_local: bool = False
    uses_sample: bool = False
    is_default_job: bool = False
    notes: tuple[str, ...] = ()
    # Until the checks have passed the plan, errors too.
    warnings: tuple[Finding, ...] = ()

    @computed_field  # type: ignore[prop-decorator]
    @property
    def arguments(self) -> list[str]:
        return to_words(self.options, self.declared)

    @property
    def entry_point(self) -> str:
        return LAUNCHERS[self.launcher]

    @property
    def is_throughput_run(self) -> bool:
        return bool(self.task and self.options.get("throughput_run"))

    @property
    def hardware(self) -> Instance | None:
        name = self.slurm.instance if self.slurm else self.instance
        return instance_named(name) if name else None

    @property
    def python(self) -> str | None:
        """The interpreter that runs the job, if it is one of this machine's."""
        if self.slurm:
            return None if self.slurm.image else self.slurm.python
        return self.rehearsal.python if self.rehearsal else None

    @property
    def gpus(self) -> int:
        """GPUs a host at full size."""
        if self.slurm:
            return self.slurm.gpus
        return self.hardware.gpus if self.hardware else 0

    @property
    def workers(self) -> int:
        """Workers a host at full size."""
        return self.procs or self.gpus or 1

    @property
    def is_ungrouped(self) -> bool:
        """Whether the script runs as under plain ``python``, with no rank."""
        return self.one_process is not None and not self.one_process.has_rank

    def hyperparameters(self) -> dict[str, Any]:
        return mirror({SCRIPT_KEY: self.script, **self.options})

    def commands(self) -> dict[str, str]:
        """What each host's launcher runs: at full size if the job has an instance or is for Slurm, else rehearsed."""
        nodes, workers, interface = self.nodes, self.workers, "eth0"
        if self.rehearsal and not self.instance:
            nodes, workers, interface = self.rehearsal.hosts, self.rehearsal.workers, "lo"
        hosts = host_names(nodes, "node" if self.slurm else "algo")
        worker = worker_words(self.entry_point, self.script, self.arguments)
        commands = {}
        for host in hosts:
            cluster = Cluster(hosts, host, interface, self.instance, on_slurm=bool(self.slurm))
            if self.image and self.image.xla_spawner:
                command = xla_command("python", cluster, workers, worker, self.image.xla_spawner)
            else:
                command = ddp_command("python", cluster, workers, worker)
            if self.is_ungrouped:
                command = command.ungrouped(cluster, worker)
            if self.smddp and self.instance:
                # AWS's mpirun starts this once a GPU.
                command = command._replace(words=["python", "-m", "mpi4py", self.entry_point])
            commands[host] = command.with_choices(self.environment).as_shell()
        return commands

    def adding(self, **more: Any) -> Plan:
        """The plan with more entries in some of its tuples and mappings."""
        now = {key: getattr(self, key) for key in more}
        merged = {k: {**now[k], **v} if isinstance(now[k], dict) else (*now[k], *v) for k, v in more.items()}
        return self.model_copy(update=merged)

    def without_secrets(self) -> Plan:
        return self.model_copy(update={"environment": hide_secrets(self.environment)})


def host_names(count: int, stem: str = "algo") -> tuple[str, ...]:
    return tuple(f"{stem}-{number}" for number in range(1, count + 1))


def without_secrets(request: dict[str, Any]) -> dict[str, Any]:
    """A CreateTrainingJob body, fit to be shown or stored."""
    return {key: hide_secrets(value) if key == "Environment" else value for key, value in request.items()}
