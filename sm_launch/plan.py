"""``Plan``: everything decided about a job. Run records store it, so a new field needs a default."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, computed_field, field_serializer

from sm_launch.catalog.images import Image, instance_named
from sm_launch.catalog.prices import Price
from sm_launch.entry_points.host.commands import ddp_command, worker_words, xla_command
from sm_launch.entry_points.manifest import LAUNCHERS, PACKAGE
from sm_launch.entry_points.shared.arguments import SCRIPT_KEY, Declared, mirror, to_words
from sm_launch.entry_points.shared.cluster import Cluster
from sm_launch.entry_points.shared.instances import Instance
from sm_launch.errors import CheckName, Finding, JobError
from sm_launch.redaction import hide_secrets, scrub
from sm_launch.spec import BackendName, Launcher, SdkKeys
from sm_launch.traits import Traits, traits_of

TRAINER = f"{PACKAGE}/hf/train.py"
MODEL_CHANNEL = "model"
Offload = Literal["none", "optimizer", "all"]


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class SdkSettings(SdkKeys):
    """Keywords for the SDK's estimator, by the SDK's names. Those that were not set are left to the SDK."""

    use_spot_instances: bool = False
    image_uri: str | None = None
    tags: list[dict[Literal["Key", "Value"], str]] = Field(default_factory=list)
    metric_definitions: list[dict[Literal["Name", "Regex"], str]] = Field(default_factory=list)

    def keywords(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)


class Rehearsal(_Frozen):
    """The size to which a job is scaled down on this machine."""

    hosts: int
    workers: int
    python: str
    # The ids of the GPUs that the workers get, in rank order. With none they run on the CPU.
    gpus: tuple[str, ...] = ()
    interrupt_after: float | None = None
    # The image whose releases it should run on. An interpreter that the user has named is taken as it is.
    image: Image | None = None
    is_python_given: bool = False
    # A job that names neither an instance nor `max_run` is meant for this machine, where time costs nothing.
    has_time_limit: bool = False
    # A torch-xla without AWS's spawners can run no more than one process.
    is_single_process: bool = False


class Allocation(_Frozen):
    """The nodes that a job asks a cluster's scheduler for."""

    # The scheduler's options by their long names. None is a bare flag.
    options: dict[str, str | None]
    # The interpreter's path, which is inside the image if there is one.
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
    # Each trial has its own.
    seeds: tuple[int, ...]
    # The script's option that takes the seed, if it has one.
    seed_option: str | None = None
    clears_caches: bool = False


class Fallback(_Frozen):
    """Instances that SageMaker may give a job when those before them have no capacity."""

    instance: str
    nodes: int
    price: Price | None = None


class OneProcess(_Frozen):
    """Why a script is started once a host, and not once a GPU."""

    cause: Literal["no-group", "spreads", "spawns", "pinned", "asked"]
    # A clause that names the place in the script.
    reason: str
    # Whether that process still gets a rank, to join the other hosts' or because the script demands one.
    has_rank: bool = False


class ChannelData(_Frozen):
    """What a check found in one of the built-in trainer's channels."""

    # This is None if the channel was not read.
    examples: int | None = None
    dropped: int = 0
    labels: int = 0
    has_chats: bool = False
    notes: tuple[str, ...] = ()


class Tokens(_Frozen):
    """The lengths of a channel's examples, once they are cut to the job's limit."""

    examples: int
    mean: float
    # The longest example of a usual batch, the mean of the heaviest batch, and the longest of all.
    padded: int
    heaviest: int
    longest: int
    # The share of the tokens whose outputs the loss reads.
    learnt: float
    by_tokenizer: bool


class Modelled(_Frozen):
    """A job's seconds before any correction, against which its run is held to correct later forecasts."""

    samples: int
    training: float
    # The evaluations before and after training.
    evaluating: float
    # Starting, loading and saving.
    around: float
    # The report's sample answers. They end at a time limit, so no run corrects this.
    answering: float = 0


class Forecast(_Frozen):
    # None on this machine, and on a cluster that names no type.
    instance: str | None = None
    # Runs on hardware of one kind correct each other's forecasts.
    kind: str = ""
    # The low and the high end. Without them, the basis says what is lacking.
    seconds: tuple[float, float] | None = None
    basis: str
    modelled: Modelled | None = None


class Plan(_Frozen):
    name: str
    backend: BackendName
    launcher: Literal["ddp", "smtc"]
    task: str | None = None
    # The script and the handlers are paths in the bundle. No handlers means ours.
    source_dir: str | None = None
    # More files and folders to ship: each one's path, and its name in the bundle, which is empty for the top.
    dependencies: dict[str, str] = {}
    # The address and the commit that the source is from.
    repository: str | None = None
    script: str
    handlers: str | None = None
    # Of the script and the files that it uses. Only a run that had the same tells a forecast anything.
    source_digest: str | None = None
    # The names of our launchers that files of the user's have too.
    taken_names: tuple[str, ...] = ()
    requirements: tuple[str, ...] = ()
    options: dict[str, str | tuple[str, ...] | None] = {}
    declared: dict[str, Declared] = {}
    # The script's command line, if the job gave one. Its options are among the others too.
    as_typed: tuple[str, ...] = ()
    environment: dict[str, str] = {}
    # Variables whose values the job fetches itself: each one's name, and its id in Secrets Manager.
    secrets: dict[str, str] = {}
    channels: dict[str, str] = {}
    data: dict[str, ChannelData] = {}
    tokens: dict[str, Tokens] = {}
    compile: bool = False
    # With a stage, DeepSpeed runs.
    zero: int | None = None
    offload: Offload = "none"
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
    fallbacks: tuple[Fallback, ...] = ()
    procs: int | None = None
    one_process: OneProcess | None = None
    image: Image | None = None
    smddp: bool = False
    role: str | None = None
    region: str | None = None
    sagemaker: SdkSettings = SdkSettings()
    # Whether it runs in a VPC or in isolation, by its own keys or by SageMaker's defaults file.
    has_closed_network: bool = False
    # The release that a script's requirements.txt puts in place of the image's.
    required_transformers: str | None = None
    # The lines of that file that keep a package from being new, such as peft==0.3.0, and what the script imports.
    pinned: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    price: Price | None = None
    budget: float | None = None
    # Those of max_run and max_wait that the job names, which a larger budget does not lift.
    given_limits: dict[str, int] = {}
    # That of the rehearsal, if it is one, and then one for each instance type.
    forecasts: tuple[Forecast, ...] = ()
    # What is allowed for packing and uploading the model, which is billed after the time limit.
    upload_seconds: int = 0
    skip_checks: tuple[str, ...] = ()
    rehearsal: Rehearsal | None = None
    allocation: Allocation | None = Field(
        default=None, validation_alias=AliasChoices("allocation", "slurm"), serialization_alias="slurm"
    )
    # Whether an instance and a role would not be enough to submit it.
    is_kept_local: bool = False
    uses_sample: bool = False
    is_default_job: bool = False
    notes: tuple[str, ...] = ()
    # A plan with an error is refused, so one that is stored or printed as JSON has only warnings.
    findings: tuple[Finding, ...] = Field(
        default=(), validation_alias=AliasChoices("findings", "warnings"), serialization_alias="warnings"
    )

    @field_serializer("sagemaker")
    def _only_what_is_set(self, settings: SdkSettings) -> dict[str, object]:
        return settings.keywords()

    @property
    def traits(self) -> Traits:
        return traits_of(self.backend)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def arguments(self) -> list[str]:
        return to_words(self.options, self.declared, self.as_typed)

    @property
    def entry_point(self) -> str:
        name = LAUNCHERS[self.launcher]
        return f"sm_launch_{name}" if name in self.taken_names else name

    @property
    def is_throughput_run(self) -> bool:
        return bool(self.task and self.options.get("throughput_run"))

    @property
    def hardware(self) -> Instance | None:
        name = self.allocation.instance if self.allocation else self.instance
        return instance_named(name) if name else None

    @property
    def choices(self) -> tuple[Plan, ...]:
        """The job as it would run on each of its instance types. A training plan reserves only the first."""
        if not self.fallbacks:
            return (self,)
        first = self.model_copy(update={"fallbacks": ()})
        on_demand = {"sagemaker": self.sagemaker.model_copy(update={"training_plan": None})}
        return (first, *(first.model_copy(update=dict(each) | on_demand) for each in self.fallbacks))

    @property
    def dearest(self) -> Plan:
        """The choice that costs most an hour, or one whose price is not known."""
        return max(self.choices, key=lambda each: each.nodes * each.price.usd_per_hour if each.price else math.inf)

    def on(self, instance: str | None) -> Plan:
        """The choice with that type, or else the dearest."""
        return next((each for each in self.choices if each.instance == instance), self.dearest)

    @property
    def python(self) -> str | None:
        """The interpreter that runs the job, if it is one of this machine's."""
        if self.allocation:
            return None if self.allocation.image else self.allocation.python
        return self.rehearsal.python if self.rehearsal else None

    @property
    def transformers(self) -> str | None:
        """The release that the job gets on one of AWS's images."""
        if self.required_transformers:
            return self.required_transformers
        pins = (line.removeprefix("transformers==") for line in self.requirements if line.startswith("transformers=="))
        return next(pins, self.image.transformers if self.image and not self.sagemaker.image_uri else None)

    @property
    def gpus(self) -> int:
        """GPUs a host at full size."""
        if self.allocation:
            return self.allocation.gpus
        return self.hardware.gpus if self.hardware else 0

    @property
    def workers(self) -> int:
        """Workers a host at full size."""
        return self.procs or self.gpus or 1

    @property
    def running_size(self) -> tuple[int, int]:
        """The hosts, and the workers on each, that really run: fewer than at full size in a rehearsal."""
        return (self.rehearsal.hosts, self.rehearsal.workers) if self.rehearsal else (self.nodes, self.workers)

    @property
    def has_full_size(self) -> bool:
        """Whether the job is meant for other machines than this one, even if it is only rehearsed now."""
        return bool(self.instance or self.allocation)

    @property
    def is_rehearsed_on_cpu(self) -> bool:
        return bool(self.rehearsal and not self.rehearsal.gpus)

    @property
    def may_restart(self) -> bool:
        """Whether the job can be interrupted and started again with nobody asking for that."""
        return "requeue" in self.allocation.options if self.allocation else self.sagemaker.use_spot_instances

    @property
    def is_ungrouped(self) -> bool:
        """Whether the script runs as under plain ``python``, with no rank."""
        return self.one_process is not None and not self.one_process.has_rank

    def hyperparameters(self) -> dict[str, object]:
        return mirror({SCRIPT_KEY: self.script, **self.options})

    def commands(self) -> dict[str, str]:
        """What each host's launcher runs: at full size if the job has one, and otherwise as it is rehearsed."""
        nodes, workers = (self.nodes, self.workers) if self.has_full_size else self.running_size
        interface = "eth0" if self.has_full_size else "lo"
        hosts = host_names(nodes, self.traits.host_stem)
        worker = worker_words(self.entry_point, self.script, self.arguments)
        commands, torch = {}, self.image.torch if self.image else None
        for host in hosts:
            cluster = Cluster(hosts, host, interface, self.instance, on_slurm=bool(self.allocation))
            if self.image and self.image.xla_spawner:
                command = xla_command("python", cluster, workers, worker, self.image.xla_spawner, torch)
            else:
                command = ddp_command("python", cluster, workers, worker, torch)
            if self.is_ungrouped:
                command = command.ungrouped(cluster, worker)
            if self.smddp and self.instance:
                # AWS's mpirun starts this once a GPU.
                command = command._replace(words=["python", "-m", "mpi4py", self.entry_point])
            commands[host] = command.with_choices(self.environment).as_shell()
        return commands

    def adding(self, **more: Mapping[str, object] | Iterable[object]) -> Plan:
        """The plan with more entries in some of its tuples and mappings."""
        now = {key: getattr(self, key) for key in more}
        merged = {k: {**now[k], **v} if isinstance(v, Mapping) else (*now[k], *v) for k, v in more.items()}
        return self.model_copy(update=merged)

    def with_error(self, message: str, fix: str, check: CheckName | None = None) -> Plan:
        return self.adding(findings=[Finding("error", message, fix, check)])

    def with_warning(self, message: str, fix: str, check: CheckName | None = None) -> Plan:
        return self.adding(findings=[Finding("warning", message, fix, check)])

    def with_findings(self, findings: Iterable[Finding]) -> Plan:
        """The plan with these findings alone, errors first, less those of the checks that are turned off."""
        # A message may quote a value, so its secrets are taken out.
        clean = functools.partial(scrub, environment=self.environment, options=self.options)
        wanted = (finding for finding in findings if finding.check not in self.skip_checks)
        kept = dict.fromkeys(dataclasses.replace(f, message=clean(f.message), fix=clean(f.fix)) for f in wanted)
        return self.model_copy(update={"findings": tuple(sorted(kept, key=lambda finding: finding.severity))})

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    def unless_refused(self) -> Plan:
        """The plan, if it has no errors. A refusal carries the warnings too."""
        if self.errors:
            raise JobError(*self.findings)
        return self

    def as_json(self) -> dict[str, object]:
        """The plan as it is stored and printed."""
        return self.without_secrets().model_dump(mode="json", by_alias=True)

    def without_secrets(self) -> Plan:
        return self.model_copy(update={"environment": hide_secrets(self.environment)})


def host_names(count: int, stem: str = "algo") -> tuple[str, ...]:
    return tuple(f"{stem}-{number}" for number in range(1, count + 1))


def without_secrets(request: dict[str, Any]) -> dict[str, Any]:
    """A CreateTrainingJob body, fit to be shown or stored."""
    return {key: hide_secrets(value) if key == "Environment" else value for key, value in request.items()}
