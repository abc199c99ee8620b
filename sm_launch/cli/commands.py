"""The commands that take a job, and their flags."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from sm_launch.cli.flags import AsJson, NoWait, app, flag

Yes = Annotated[bool, flag("Do not ask before a paid job that has no budget.", None, "--yes", "-y")]


def _job(
    script: Annotated[
        str | None, typer.Argument(help="Your training script. Without one, the built-in trainer.")
    ] = None,
    file: Annotated[Path | None, flag("A YAML job file. Flags outrank it.", "JOB.yaml", "-f", "--file")] = None,
    preset: Annotated[list[str] | None, flag("A preset, under the job file. A later one outranks.", "NAME")] = None,
    settings: Annotated[list[str] | None, flag("Set any job key.", "KEY.SUBKEY=VALUE", "--set")] = None,
    task: Annotated[
        str | None,
        flag(
            "The built-in trainer's task: mlm (default), causal-lm, sft, classification or token-classification.",
            "TASK",
        ),
    ] = None,
    model: Annotated[str | None, flag("Its model: a hub name, a folder or an S3 location.", "NAME")] = None,
    name: Annotated[str | None, flag("The run's name.", "NAME", "--name")] = None,
    source_dir: Annotated[str | None, flag("The folder to ship. Default: the script's.", "DIR")] = None,
    backend: Annotated[
        str | None, flag("Default: sagemaker given an instance and a role.", "local|sagemaker|slurm")
    ] = None,
    instance: Annotated[str | None, flag("A SageMaker instance type.", "TYPE")] = None,
    nodes: Annotated[int | None, flag("How many hosts.", "N")] = None,
    procs: Annotated[int | None, flag("Workers a host. Default: one a GPU, if the script joins a group.", "N")] = None,
    role: Annotated[str | None, flag("The execution role. Default: $SAGEMAKER_ROLE.", "ARN")] = None,
    region: Annotated[str | None, flag("The AWS region.", "NAME")] = None,
    output_dir: Annotated[str | None, flag("Where the finished model is put.", "DIR")] = None,
    data: Annotated[list[str] | None, flag("A channel's data; a bare path is train.", "CHANNEL=PATH|URL")] = None,
    inputs: Annotated[
        list[str] | None, flag("A file for every host, whose path the option gets.", "OPTION=PATH|URL", "--input")
    ] = None,
    hp: Annotated[list[str] | None, flag("An option for the script.", "KEY=VALUE")] = None,
    env: Annotated[list[str] | None, flag("An environment variable for the job.", "KEY=VALUE")] = None,
    secret: Annotated[
        list[str] | None, flag("A variable that the job reads from Secrets Manager.", "KEY=SECRET_ID", "--secret")
    ] = None,
    smtc: Annotated[bool | None, flag("Use the SageMaker Training Compiler.")] = None,
    smddp: Annotated[bool | None, flag("Use SageMaker's data parallel library.")] = None,
    compile: Annotated[bool | None, flag("Use torch.compile.")] = None,
    zero: Annotated[str | None, flag("Run DeepSpeed at this ZeRO stage, or the lowest that fits.", "0..3|auto")] = None,
    offload: Annotated[str | None, flag("What ZeRO keeps in the host's memory.", "none|optimizer|all")] = None,
    spot: Annotated[bool | None, flag("Use spot instances, with checkpoints.")] = None,
    budget: Annotated[float | None, flag("The most that the instances may cost. Sets the time limit.", "USD")] = None,
    trials: Annotated[int | None, flag("Repeat the job, each time with its own seed and log.", "N")] = None,
    clear_caches: Annotated[bool | None, flag("Clear the hosts' page caches before each trial.")] = None,
    throughput_run: Annotated[bool | None, flag("Take 4 steps, and report samples per second.")] = None,
    skip_check: Annotated[list[str] | None, flag("Turn off the check of this name.", "NAME")] = None,
    python: Annotated[str | None, flag("The interpreter for a rehearsal or for Slurm.", "PATH")] = None,
    interrupt_after: Annotated[float | None, flag("Rehearse a spot reclaim at this time.", "SECONDS")] = None,
) -> Any:
    flags = dict(locals())
    from sm_launch.cli.given import Given

    return Given.from_flags(flags)


def takes_job(command: Callable[..., int]) -> Callable[..., int]:
    """Give a command all of a job's flags, in place of its first parameter, which gets a ``Given``."""
    shared = inspect.signature(_job).parameters
    _, *own = inspect.signature(command).parameters.values()

    def with_flags(**given: Any) -> int:
        return command(_job(**{name: given.pop(name) for name in shared}), **given)

    with_flags.__name__, with_flags.__doc__ = command.__name__, command.__doc__
    parameters = [*shared.values(), *own]
    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_flags


@app.command()
@takes_job
def train(
    given: Any,
    dry_run: Annotated[
        bool, flag("Show the plan and what would be submitted; start nothing.", None, "--dry-run")
    ] = False,
    no_wait: NoWait = False,
    yes: Yes = False,
    # For the Makefile, where only ROLE= and BACKEND= submit.
    rehearse_by_default: Annotated[bool, typer.Option("--rehearse-by-default", hidden=True)] = False,
    as_json: AsJson = False,
) -> int:
    """Rehearse a job on this machine, or submit it to SageMaker or Slurm."""
    from sm_launch.cli import actions, planning

    spec = planning.rehearsed_by_default(given.spec()) if rehearse_by_default else given.spec()
    return planning.dry_run(spec, as_json) if dry_run else actions.train(spec, not no_wait, as_json, yes)


@app.command()
@takes_job
def check(
    given: Any,
    online: Annotated[bool, flag("Also ask AWS: role, quota, name, price and data in S3.", None, "--online")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", hidden=True)] = False,
    no_wait: Annotated[bool, typer.Option("--no-wait", hidden=True)] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", hidden=True)] = False,
    as_json: AsJson = False,
) -> int:
    """Find a job's mistakes without running anything. Takes the flags of train."""
    from sm_launch.cli import planning

    return planning.check(given.spec(), online, as_json)
