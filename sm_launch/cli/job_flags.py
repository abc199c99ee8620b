"""The flags that describe a job, which train, check, rehearse, preview and sweep share."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from sm_launch.cli.flags import app, flag
from sm_launch.entry_points.shared.tasks import TASKS
from sm_launch.traits import BACKENDS

if TYPE_CHECKING:
    from sm_launch.spec import JobSpec

_FIRST_TASK, *_OTHER_TASKS, _LAST_TASK = TASKS
_TASKS = f"{_FIRST_TASK} (default), {', '.join(_OTHER_TASKS)} or {_LAST_TASK}"
# The job keys whose flags give one entry of a mapping each time, with the flag and its form for messages.
_PAIRS = {
    "data": ("--data", "CHANNEL=PATH"),
    "inputs": ("--input", "OPTION=PATH"),
    "hyperparameters": ("--hp", "KEY=VALUE"),
    "environment": ("--env", "KEY=VALUE"),
    "secrets": ("--secret", "KEY=SECRET_ID"),
}
_ARGUMENT = "--argument"


@dataclass(frozen=True)
class JobFlags:
    """A job as it was typed."""

    file: Path | None
    presets: tuple[str, ...]
    # The texts of --set.
    settings: tuple[str, ...]
    # The other flags by job key. None is a flag that was not given.
    flags: dict[str, object]

    def with_row(self, row: Mapping[str, object]) -> JobFlags:
        """The job with a sweep's values, by dotted job key, in place of its own flags."""
        presets, settings, flags = list(self.presets), list(self.settings), dict(self.flags)
        for key, value in row.items():
            head, _, name = key.partition(".")
            if key == "preset":
                presets += map(str, value if isinstance(value, list) else filter(None, [value]))
            elif name:
                others = flags.get(head)
                flags[head] = {**others, name: value} if isinstance(others, dict) else {name: value}
            else:
                flags[key] = value
                if value is None:
                    settings.append(f"{key}=null")
        return JobFlags(self.file, tuple(presets), tuple(settings), flags)

    def spec(self) -> JobSpec:
        from sm_launch.config.layers import combine

        return combine(self.file, self.flags, self.settings, self.presets)


def _job(
    script: Annotated[
        str | None, typer.Argument(help="Your training script, or else the built-in trainer. Its own flags follow --.")
    ] = None,
    arguments: Annotated[list[str] | None, typer.Option(_ARGUMENT, hidden=True)] = None,
    file: Annotated[Path | None, flag("A YAML job file. Flags outrank it.", "JOB.yaml", "-f", "--file")] = None,
    preset: Annotated[list[str] | None, flag("A preset, under the job file. A later one outranks.", "NAME")] = None,
    settings: Annotated[list[str] | None, flag("Set any job key.", "KEY.SUBKEY=VALUE", "--set")] = None,
    task: Annotated[str | None, flag(f"The built-in trainer's task: {_TASKS}.", "TASK")] = None,
    model: Annotated[str | None, flag("Its model: a hub name, a folder or an S3 location.", "NAME")] = None,
    name: Annotated[str | None, flag("The run's name.", "NAME", "--name")] = None,
    source_dir: Annotated[str | None, flag("The folder to ship. Default: the script's.", "DIR")] = None,
    backend: Annotated[str | None, flag("Default: sagemaker given an instance and a role.", "|".join(BACKENDS))] = None,
    instance: Annotated[str | None, flag("A SageMaker instance type, or several to fall back on.", "TYPE,...")] = None,
    nodes: Annotated[int | None, flag("How many hosts.", "N")] = None,
    procs: Annotated[int | None, flag("Workers a host. Default: one a GPU, if the script joins a group.", "N")] = None,
    role: Annotated[str | None, flag("The execution role. Default: $SAGEMAKER_ROLE.", "ARN")] = None,
    region: Annotated[str | None, flag("The AWS region.", "NAME")] = None,
    output_dir: Annotated[str | None, flag("Where the finished model is put.", "DIR")] = None,
    data: Annotated[list[str] | None, flag("A channel's data; a bare path is train.", "CHANNEL=PATH|URL")] = None,
    inputs: Annotated[
        list[str] | None, flag("A file for every host, whose path the option gets.", "OPTION=PATH|URL", "--input")
    ] = None,
    hyperparameters: Annotated[list[str] | None, flag("An option for the script.", "KEY=VALUE", "--hp")] = None,
    environment: Annotated[list[str] | None, flag("An environment variable for the job.", "KEY=VALUE", "--env")] = None,
    secrets: Annotated[
        list[str] | None, flag("A variable that the job reads from Secrets Manager.", "KEY=SECRET_ID", "--secret")
    ] = None,
    smtc: Annotated[bool | None, flag("Use the SageMaker Training Compiler.")] = None,
    smddp: Annotated[bool | None, flag("Use SageMaker's data parallel library.")] = None,
    compile: Annotated[bool | None, flag("Use torch.compile.")] = None,
    zero: Annotated[str | None, flag("DeepSpeed's ZeRO stage, or the quickest way that fits.", "0..3|auto")] = None,
    offload: Annotated[str | None, flag("What ZeRO keeps in the host's memory.", "none|optimizer|all")] = None,
    spot: Annotated[bool | None, flag("Use spot instances, with checkpoints.")] = None,
    budget: Annotated[float | None, flag("The most that the instances may cost. Sets the time limit.", "USD")] = None,
    trials: Annotated[int | None, flag("Repeat the job, each time with its own seed and log.", "N")] = None,
    clear_caches: Annotated[bool | None, flag("Clear the hosts' page caches before each trial.")] = None,
    throughput_run: Annotated[bool | None, flag("Take 4 steps, and report samples per second.")] = None,
    skip_checks: Annotated[list[str] | None, flag("Turn off the check of this name.", "NAME", "--skip-check")] = None,
    python: Annotated[str | None, flag("The interpreter for a rehearsal or for Slurm.", "PATH")] = None,
    interrupt_after: Annotated[float | None, flag("Rehearse a spot reclaim at this time.", "SECONDS")] = None,
) -> JobFlags:
    """Each parameter but ``file``, ``preset`` and ``settings`` sets the job key of its name."""
    flags = {key: value for key, value in locals().items() if key not in ("file", "preset", "settings") and value != []}
    from sm_launch.config.layers import split_pair

    # A bare path is the channel train.
    flags["data"] = [t if re.match(r"[^/=]+=", t) and not os.path.exists(t) else f"train={t}" for t in data or ()]
    for key, (name, form) in _PAIRS.items():
        flags[key] = dict(split_pair(text, name, form) for text in flags.get(key) or ()) or None
    return JobFlags(file, tuple(preset or ()), tuple(settings or ()), flags)


class _JobCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """The words after ``--`` are the script's, where click would take the first for the script's name."""
        end = args.index("--") if "--" in args else len(args)
        return super().parse_args(ctx, [*(f"{_ARGUMENT}={word}" for word in args[end + 1 :]), *args[:end]])


def job_command(command: Callable[..., int | None]) -> Callable[..., int | None]:
    """Add a command with all of a job's flags, in place of its first parameter, which gets them as ``JobFlags``."""
    shared = inspect.signature(_job, eval_str=True).parameters
    _, *own = inspect.signature(command, eval_str=True).parameters.values()

    def with_flags(**given: Any) -> int | None:
        return command(_job(**{name: given.pop(name) for name in shared}), **given)

    with_flags.__name__, with_flags.__doc__ = command.__name__, command.__doc__
    parameters = [*shared.values(), *own]
    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return app.command(cls=_JobCommand)(with_flags)
