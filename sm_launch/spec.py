"""``JobSpec``: what the user said, checked for form and nothing else."""

import enum
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    PlainSerializer,
    PrivateAttr,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails
from pydantic_core.core_schema import literal_schema

from sm_launch.entry_points.manifest import JOIN_TIMEOUT, LAUNCHERS, STALL_TIMEOUT, STOP_TIMEOUT
from sm_launch.entry_points.shared.arguments import SCRIPT_KEY, to_value
from sm_launch.entry_points.shared.secret_values import shaped_secrets
from sm_launch.entry_points.shared.tasks import TASKS
from sm_launch.errors import CHECK_NAMES, Finding, JobError, suggestion
from sm_launch.redaction import HIDDEN, scrub
from sm_launch.traits import BACKENDS, traits_of

# Linux allows a command-line word 128 KiB, and macOS all of them together 1 MiB.
MOST_ARGUMENT_BYTES = 100_000
DAY = 24 * 3600
MOST_RUN_SECONDS = 28 * DAY
MOST_TRIALS = 100
MOST_INSTANCE_TYPES = 5
_SECRET_ID = re.compile(r"(arn:aws[\w-]*:secretsmanager:[a-z0-9-]+:\d{12}:secret:)?[\w/+=.@-]{1,512}", re.ASCII)


@dataclass(frozen=True)
class Origin:
    """Where a value was written. Flags and Python's keywords have no origin."""

    # A `warm-up share` is a preset's warm-up in tokens, turned into a ratio. A `default` is one that nobody wrote.
    kind: Literal["job file", "preset", "warm-up share", "--set", "default"]
    # This is only for display, as in "job.yaml, line 9".
    text: str

    @property
    def is_preset(self) -> bool:
        return self.kind in ("preset", "warm-up share")


def where(origin: Origin | None) -> str:
    """Text to put after a value in a message: its place in a job file, if it came from one."""
    return f" ({origin.text})" if origin else ""


class Mark(enum.Enum):
    """What a job key's type does not tell. A field carries it in ``Annotated``."""

    # In a job file it is relative to the file's folder, unless it is a URL.
    PATH = enum.auto()
    # It is such a path if that exists. Otherwise it is a name, such as a hub's model or a program on PATH.
    PATH_OR_NAME = enum.auto()
    # It does not change what a run computes, so a sweep keeps its runs when it changes.
    INCIDENTAL = enum.auto()


def _text(value: object) -> object:
    """Numbers and paths are welcome where text is meant."""
    value = str(value) if isinstance(value, int | float | os.PathLike) else value
    if isinstance(value, str) and re.search("[\0\ud800-\udfff]", value):
        raise ValueError("it holds a NUL character or bytes that are not UTF-8")
    return value


def _option(value: object) -> object:
    try:
        value = to_value(dict(value) if isinstance(value, Mapping) else value)
    except (TypeError, RecursionError) as error:
        raise ValueError(f"it cannot be written as JSON ({error})") from None
    return tuple(map(_text, value)) if isinstance(value, tuple) else _text(value)


def _list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _command_line(value: object) -> object:
    """One text is split into words as a shell would, and nothing in it is expanded."""
    words = shlex.split(value) if isinstance(value, str) else value
    if isinstance(words, list | tuple) and len(os.fsencode(" ".join(map(str, words)))) > MOST_ARGUMENT_BYTES:
        raise ValueError(f"together they are over {MOST_ARGUMENT_BYTES:,} bytes; put large values in a file")
    return words


def _instances(value: object) -> object:
    """A list of types is kept as the flag has it."""
    value = ",".join(map(str, value)) if isinstance(value, list | tuple) else value
    if isinstance(value, str) and "," in value:
        names = [name.strip() for name in value.split(",")]
        if not all(names) or "auto" in names or len(names) > MOST_INSTANCE_TYPES:
            raise ValueError(f"a list names up to {MOST_INSTANCE_TYPES} instance types, with commas between them")
        return ",".join(names)
    return value


def _training_plan(arn: str) -> str:
    if not re.fullmatch(r"arn:aws[a-z-]*:sagemaker:[a-z0-9-]+:\d{12}:training-plan/[\w-]+", arn, re.ASCII):
        raise ValueError("it takes the plan's ARN, which `aws sagemaker list-training-plans` shows")
    return arn


def _tags(value: object) -> object:
    """The SDK also takes tags as a list of ``{"Key": ..., "Value": ...}``."""
    if isinstance(value, list) and all(isinstance(tag, dict) and set(tag) == {"Key", "Value"} for tag in value):
        return {tag["Key"]: tag["Value"] for tag in value}
    return value


def _one_of(names: Iterable[str]) -> GetPydanticSchema:
    """``Literal``, for names that a table lists."""
    return GetPydanticSchema(lambda *_: literal_schema(list(names)))


def _names_like(pattern: str, meaning: str) -> AfterValidator:
    def check(mapping: dict[str, object]) -> dict[str, object]:
        for name in mapping:
            if not re.fullmatch(pattern, name, re.ASCII):
                raise ValueError(f"{scrub(name, {}, {})!r} is not {meaning}")
        return mapping

    return AfterValidator(check)


_CHANNEL_NAMES = _names_like(r"\w[\w.-]{0,63}", "a channel's name, of up to 64 letters, digits and _.-")
_INPUT_NAMES = _names_like(r"\w[\w.-]{0,57}", "an option's name, of up to 58 letters, digits and _.-")
_OPTION_NAMES = _names_like(r"[^\s=\0-][^\s=\0]*", "an option's name, which has no leading dash, space or =")
_VARIABLE_NAMES = _names_like(r"[A-Za-z_][A-Za-z0-9_]*", "a variable's name, of letters, digits and _")

Text = Annotated[str, BeforeValidator(_text)]
Word = Annotated[str, Field(min_length=1), BeforeValidator(_text)]
Words = Annotated[tuple[Word, ...], BeforeValidator(_list)]
Option = Annotated[str | tuple[str, ...] | None, BeforeValidator(_option)]
S3Uri = Annotated[str, Field(pattern=r"^s3://[a-z0-9][a-z0-9.-]+[a-z0-9](/.*)?$")]
BackendName = Annotated[str, _one_of(BACKENDS)]
TaskName = Annotated[str, _one_of(TASKS)]
Seconds = Annotated[float, Field(ge=0, le=MOST_RUN_SECONDS)]


class _Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Launcher(_Strict):
    join_timeout: Annotated[Seconds, Field(gt=0)] = JOIN_TIMEOUT
    stall_timeout: Seconds = STALL_TIMEOUT
    stop_timeout: Seconds = STOP_TIMEOUT


Rate = Annotated[float, Field(gt=0, le=1e6)]


class ScaleLr(_Strict):
    base_lr: Rate
    base_batch: Annotated[int, Field(ge=1, le=10**9)]
    rule: Literal["linear", "sqrt"] = "linear"
    # The script's own names. The defaults are those of TrainingArguments.
    batch_key: Word = "per_device_train_batch_size"
    accumulation_key: Word = "gradient_accumulation_steps"
    lr_key: Word = "learning_rate"
    min_lr_key: Word | None = None
    min_lr_ratio: Annotated[float, Field(ge=0, le=1)] | None = None


def without_login(text: str) -> str:
    return re.sub(r"(https?://)[^/\s]*@", r"\1", text)


def _revision(name: str) -> str:
    if not re.fullmatch(r"\w[^\s:]*", name):
        raise ValueError(f"{name!r} is no name of a branch, tag or commit")
    return name


Revision = Annotated[Word, AfterValidator(_revision)]


class GitConfig(_Strict):
    """The SDK's ``git_config``. Its JSON and its repr hold no credentials."""

    model_config = ConfigDict(populate_by_name=True)

    repo: Annotated[Word, Field(repr=False), PlainSerializer(without_login, when_used="json")]
    branch: Revision | None = None
    commit: Revision | None = None
    username: Word | None = None
    password: Annotated[SecretStr, BeforeValidator(_text)] | None = None
    token: Annotated[SecretStr, BeforeValidator(_text)] | None = None
    # To the SDK it means that only a token will do. A token comes first here anyway.
    has_two_factors: Annotated[bool, Field(alias="2FA_enabled")] = False


class SdkKeys(_Strict):
    """The job keys that are the SDK's keywords too. Each reaches the plan and the estimator by its name."""

    max_run: Annotated[int, Field(ge=1, le=MOST_RUN_SECONDS)] = DAY
    max_wait: Annotated[int, Field(ge=1)] | None = None
    max_pending: Annotated[int, Field(ge=1800, le=MOST_RUN_SECONDS)] | None = None
    volume_size: Annotated[int, Field(ge=1)] | None = None
    input_mode: Literal["File", "FastFile", "Pipe"] | None = None
    output_path: S3Uri | None = None
    checkpoint_s3_uri: S3Uri | None = None
    subnets: Words | None = None
    security_group_ids: Words | None = None
    volume_kms_key: Word | None = None
    output_kms_key: Word | None = None
    keep_alive_period_in_seconds: Annotated[int, Field(ge=0)] | None = None
    training_plan: Annotated[Word, AfterValidator(_training_plan)] | None = None


class JobSpec(SdkKeys):
    """A job. Each field is a key of a job file, of ``--set`` and of ``train``. ``docs/jobs.md`` describes each."""

    extends: Annotated[Words, Mark.INCIDENTAL] = ()
    script: Annotated[Word | None, Mark.PATH_OR_NAME] = None
    source_dir: Annotated[Word | None, Mark.PATH] = None
    dependencies: Annotated[Words, Mark.PATH] = ()
    git_config: GitConfig | None = None
    task: TaskName | None = None
    model: Annotated[Word | None, Mark.PATH_OR_NAME] = None
    name: Annotated[Word | None, Mark.INCIDENTAL] = None
    backend: BackendName | None = None
    instance: Annotated[Word, BeforeValidator(_instances)] | None = None
    nodes: Annotated[int, Field(ge=1, le=1000)] | None = None
    procs: Annotated[int, Field(ge=1, le=64)] | None = None
    processes: Literal["per-host", "per-gpu"] | None = None
    role: Annotated[Word | None, Mark.INCIDENTAL] = None
    region: Word | None = None
    output_dir: Annotated[Word | None, Mark.PATH] = None
    python: Annotated[Word | None, Mark.PATH_OR_NAME] = None
    interrupt_after: Annotated[Seconds, Field(gt=0)] | None = None
    data: Annotated[dict[str, Word | None], _CHANNEL_NAMES, Mark.PATH] = {}
    inputs: Annotated[dict[str, Word | None], _INPUT_NAMES, Mark.PATH] = {}
    hyperparameters: Annotated[dict[str, Option], _OPTION_NAMES] = {}
    arguments: Annotated[tuple[Text, ...], BeforeValidator(_command_line)] = ()
    environment: Annotated[dict[str, Text | None], _VARIABLE_NAMES] = {}
    secrets: Annotated[dict[str, Word | None], _VARIABLE_NAMES] = {}
    smtc: bool = False
    smddp: bool = False
    compile: bool = False
    zero: Annotated[Literal["0", "1", "2", "3", "auto"], BeforeValidator(_text)] | None = None
    offload: Literal["none", "optimizer", "all"] | None = None
    scale_lr: ScaleLr | None = None
    nccl: dict[str, Text | None] = {}
    slurm: dict[str, Text | None] = {}
    spot: bool = False
    auto_checkpoints: Annotated[bool | Seconds, Mark.INCIDENTAL] = True
    budget: Annotated[float, Field(gt=0, le=1e9), Mark.INCIDENTAL] | None = None
    trials: Annotated[int, Field(ge=1, le=MOST_TRIALS)] | None = None
    clear_caches: bool = False
    throughput_run: bool = False
    skip_checks: Annotated[Words, Mark.INCIDENTAL] = ()
    framework: Literal["huggingface", "pytorch"] | None = None
    transformers_version: Word | None = None
    pytorch_version: Word | None = None
    image: Word | None = None
    tags: Annotated[dict[str, Text], BeforeValidator(_tags)] = {}
    metric_definitions: tuple[dict[Literal["Name", "Regex"], Word], ...] = ()
    launcher: Launcher = Launcher()

    # The origin of each value that has one, by dotted key.
    _origins: dict[str, Origin] = PrivateAttr(default_factory=dict)

    @property
    def is_kept_local(self) -> bool:
        """Whether the job is to be rehearsed even if it has an instance and a role."""
        return self.backend is not None and traits_of(self.backend).is_rehearsal

    @property
    def instances(self) -> list[str]:
        """The types that ``instance`` names. A plan is made for the first."""
        return self.instance.split(",") if self.instance else []

    def _where(self, key: str) -> str:
        return where(self._origins.get(key))

    def _is_from_preset(self, key: str) -> bool:
        return key in self._origins and self._origins[key].is_preset

    @model_validator(mode="before")
    @classmethod
    def _replace_launcher(cls, values: object) -> object:
        """AWS's samples name a launcher as the entry point, and the script in an option. Ours takes over that work."""
        if not (isinstance(values, dict) and isinstance(options := values.get("hyperparameters"), Mapping)):
            return values
        folder, name = os.path.split(str(values.get("script")))
        if name not in LAUNCHERS.values() or SCRIPT_KEY not in options:
            return values
        source_dir, rest = values.get("source_dir") or folder or ".", dict(options)
        return {**values, "source_dir": source_dir, "script": rest.pop(SCRIPT_KEY), "hyperparameters": rest}

    @field_validator("hyperparameters")
    @classmethod
    def _check_options(cls, options: dict[str, Option]) -> dict[str, Option]:
        if SCRIPT_KEY in options:
            raise ValueError(f"{SCRIPT_KEY} is set by sm-launch; name the script with the key script")
        words = [word for value in options.values() for word in ([value] if isinstance(value, str) else value or ())]
        if sum(len(word.encode()) + 1 for word in [*options, *words]) > MOST_ARGUMENT_BYTES:
            raise ValueError(f"together they are over {MOST_ARGUMENT_BYTES:,} bytes; put large values in a file")
        return options

    @field_validator("skip_checks")
    @classmethod
    def _check_checks(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if name not in CHECK_NAMES:
                raise ValueError(f"{name} is not one of the checks, which are {', '.join(CHECK_NAMES)}")
        return names

    @field_validator("secrets")
    @classmethod
    def _check_secrets(cls, secrets: dict[str, str | None], known: ValidationInfo) -> dict[str, str | None]:
        """No message shows an id, since it may be the value, given by mistake."""
        for name, secret_id in secrets.items():
            if secret_id is None:
                continue
            if shaped_secrets(secret_id) or re.fullmatch(r"[0-9a-f]{32,}", secret_id) or secret_id == os.getenv(name):
                raise ValueError(f"{name} is given its value, and needs the name that it has in Secrets Manager")
            if not _SECRET_ID.fullmatch(secret_id):
                raise ValueError(f"{name} needs a secret's ARN, or its name, of letters, digits and /_+=.@-")
            if known.data.get("environment", {}).get(name) is not None:
                raise ValueError(f"{name} is under environment too, and can be only one of the two")
        return secrets


def _parts(annotation: object) -> list[object]:
    """A type, and all the types and marks within it."""
    return [annotation, *(part for inner in get_args(annotation) for part in _parts(inner))]


_PARTS = {key: [*_parts(field.annotation), *field.metadata] for key, field in JobSpec.model_fields.items()}
_NESTED = {key: part for key, parts in _PARTS.items() for part in parts if isinstance(part, type(BaseModel))}
_DICTS = {key for key, parts in _PARTS.items() if get_origin(parts[0]) is dict}
# These keys have keys of their own, which the layers of a job merge one by one.
MAPPINGS = {*_DICTS, *_NESTED}
# In these mappings a null is kept, to leave out a default too.
KEEPING_NULL = {key for key in _DICTS if type(None) in _PARTS[key]}


def keys_marked(mark: Mark) -> set[str]:
    return {key for key, parts in _PARTS.items() if mark in parts}


def make_spec(values: Mapping[str, object], origins: Mapping[str, Origin] | None = None) -> JobSpec:
    """A spec from plain data, where null means the default. Refuses with every fault at once."""
    origins = dict(origins or {})
    known = {key: value for key, value in values.items() if value is not None or key not in JobSpec.model_fields}
    try:
        spec = JobSpec.model_validate(known)
    except ValidationError as error:
        raise JobError(*dict.fromkeys(_finding(detail, origins) for detail in error.errors())) from None
    spec._origins.update(origins)
    return spec


def local_path(text: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text.removeprefix("file://"))))


def _finding(detail: ErrorDetails, origins: Mapping[str, Origin]) -> Finding:
    path = [str(part) for part in detail["loc"][:2]]
    key = ".".join(path)
    at = where(origins.get(key) or origins.get(path[0]))
    if detail["type"] == "extra_forbidden":
        keys = (_NESTED.get(path[0], JobSpec) if len(path) > 1 else JobSpec).model_fields
        fix = suggestion(path[-1], keys, "A script's own options go under hyperparameters.")
        return Finding("error", f"there is no job key {key}{at}.", fix)
    if detail["type"] == "missing":
        return Finding("error", f"{key} is not given{at}.", "Add it.")
    if detail["type"] == "value_error":
        return Finding("error", f"{key}{at}: {detail['ctx']['error']}.", "Correct it and run again.")
    advice = {
        "string_pattern_mismatch": "Give an S3 location such as s3://bucket/prefix",
        "dict_type": "Give a mapping of names to values",
        "model_type": "Give a mapping of names to values",
    }.get(detail["type"], detail["msg"].replace("Input should be", "It must be"))
    shown = scrub(without_login(str(detail["input"])), {}, {})[:80]
    if path[0] == "git_config" and path[-1] in ("git_config", "token", "password"):
        shown = HIDDEN
    return Finding("error", f"{key} cannot be {shown!r}{at}.", f"{advice}.")
