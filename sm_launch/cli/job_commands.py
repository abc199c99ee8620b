"""The commands for one job: train, check, rehearse, preview and presets."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sm_launch.cli.flags import AsJson, NoWait, Yes, app, flag, switch
from sm_launch.cli.job_flags import JobFlags, job_command
from sm_launch.cli.output import interruptible, output, print_result
from sm_launch.errors import refusal
from sm_launch.traits import REHEARSED_ON

if TYPE_CHECKING:
    from sm_launch.console import Console
    from sm_launch.plan import Plan
    from sm_launch.runs.records import Record
    from sm_launch.spec import JobSpec

# These are accepted and ignored, so that any command line of train can be checked or previewed as it is.
OnlyForTrain = Annotated[bool, typer.Option("--dry-run", "--no-wait", "--yes", "-y", hidden=True)]


@job_command
def train(
    job: JobFlags,
    dry_run: Annotated[bool, switch("Show the plan and what would be submitted; start nothing.", "--dry-run")] = False,
    no_wait: NoWait = False,
    yes: Yes = False,
    # This is for the Makefile, where only ROLE= and BACKEND= submit, and not a role of the shell or a defaults file.
    rehearse_by_default: Annotated[bool, typer.Option("--rehearse-by-default", hidden=True)] = False,
    as_json: AsJson = False,
) -> int:
    """Rehearse a job on this machine, or submit it to SageMaker or Slurm."""
    from sm_launch.aws.configuration import configured_role
    from sm_launch.cli import consent
    from sm_launch.prepare import start

    spec = job.spec()
    if rehearse_by_default and spec.instance and not (spec.backend or spec.role) and configured_role():
        spec = spec.model_copy(update={"backend": REHEARSED_ON})
    if dry_run:
        show_plan(spec, as_json)
        return 0
    confirm = None if yes else lambda plan: consent.ask([plan])
    return start_and_follow(lambda console: start(spec, console, confirm), not no_wait, as_json)


def start_and_follow(start: Callable[[Console], Record], wait: bool, as_json: bool) -> int:
    from sm_launch import control
    from sm_launch.backends import Interrupted
    from sm_launch.describe_runs import describe_run

    with output(as_json) as console:
        try:
            record = start(console)
        except Interrupted as interrupted:
            record, started = interrupted.record, False
        else:
            started = True
            with contextlib.suppress(KeyboardInterrupt):
                control.finish(record, console, wait)
        run, plan = record.run, record.plan
        console.say(describe_run(record))
        is_demonstration = plan.is_default_job and plan.traits.is_rehearsal and not plan.is_throughput_run
        if run.status == "Completed" and is_demonstration and plan.python:
            from sm_launch.serving.sample_prediction import predict

            console.say(f"  prediction   {predict(plan.python, Path(run.model_dir))}")
    print_result(as_json, dataclasses.asdict(run))
    return 0 if run.status == "Completed" or (started and not wait) else 1


def show_plan(spec: JobSpec, as_json: bool) -> None:
    from sm_launch.config.origins import describe_origins
    from sm_launch.describe_plans import headline
    from sm_launch.prepare import prepare

    with output(as_json) as console:
        prepared = prepare(spec, console)
        plan = prepared.plan.without_secrets()
        console.say(headline(plan, dry_run=True))
        console.say(prepared.describe())
        if spec._origins:
            console.say(f"\n{describe_origins(spec, plan)}")
    print_result(as_json, {"plan": _as_json(plan, spec), **prepared.request.documents}, f"\n{prepared.request.text}")


@job_command
def check(
    job: JobFlags,
    online: Annotated[bool, switch("Also ask AWS: role, quota, name, price and data in S3.", "--online")] = False,
    only_for_train: OnlyForTrain = False,
    as_json: AsJson = False,
) -> None:
    """Find a job's mistakes without running anything. Takes the flags of train."""
    from sm_launch.entry_points.shared.wording import plural
    from sm_launch.prepare import prepare

    spec = job.spec()
    with output(as_json) as console:
        prepared = prepare(spec, console, "check-online" if online else "check")
        plan = prepared.plan.without_secrets()
        console.say(prepared.describe())
        verdict = f"No errors, and {plural(len(plan.findings), 'warning') if plan.findings else 'no warnings'}."
        if plan.instance and not online:
            verdict += " Add --online to check the role, the quota, the name and data in S3 too."
        console.say(verdict)
    print_result(as_json, {"findings": list(map(dataclasses.asdict, plan.findings)), "plan": _as_json(plan, spec)})


def _as_json(plan: Plan, spec: JobSpec) -> dict[str, object]:
    from sm_launch import costs
    from sm_launch.config.origins import origins_of

    more = {"workers": plan.workers, "commands": plan.commands(), "max_cost": costs.ceiling(plan)}
    return {**plan.as_json(), **more, "origins": origins_of(spec, plan)}


@job_command
def rehearse(
    job: JobFlags,
    request: Annotated[str | None, flag("What to ask the model, as for predict. Default: a guess.", "INPUT")] = None,
    content_type: Annotated[str | None, flag("Send the request as it is, with this type.", "TYPE")] = None,
    patience: Annotated[
        float | None, typer.Option(help="How long each start may take. Default: 90.", metavar="SECONDS", min=1)
    ] = None,
    only_for_train: OnlyForTrain = False,
    as_json: AsJson = False,
) -> int:
    """Take a job, scaled down, through every stage of its life on this machine. Takes the flags of train."""
    from sm_launch.forecasts.choosing import with_instance
    from sm_launch.rehearsing import life
    from sm_launch.serving import predict_input

    asked = predict_input.read(request, content_type) if request else None
    with interruptible(), output(as_json) as console:
        outcome = life.rehearse(with_instance(job.spec(), console, "check"), console, asked, patience)
        console.end_progress()
        console.say(outcome.describe())
    print_result(as_json, outcome.as_json())
    return 1 if outcome.failure else 0


@job_command
def preview(
    job: JobFlags,
    rows: Annotated[int, typer.Option(help="How many of the first rows to show.", metavar="N", min=1, max=1000)] = 3,
    only_for_train: OnlyForTrain = False,
    as_json: AsJson = False,
) -> None:
    """Show the first examples as the built-in trainer will see them. Takes the flags of train."""
    from sm_launch.checks.data import example_preview
    from sm_launch.describe_plans import describe_data
    from sm_launch.entry_points.hf.dataset.marking import marked

    with output(as_json) as console:
        plan = _plan_to_preview(job.spec(), console)
        examples = example_preview.examples(plan, rows)
        console.say("\n".join([describe_data(plan), *map(str, plan.findings)]))
    lines, listed = ["The loss reads what is within [[ ]]."], []
    for example in examples:
        cut = " (cut to max_seq_length)" if example.is_cut else ""
        lines += [f"\n{example.where}{cut}:", marked(example.pieces)]
        listed.append([{k: v for k, v in piece._asdict().items() if v is not None} for piece in example.pieces])
    print_result(as_json, {"examples": listed, "rows": [example.where for example in examples]}, "\n".join(lines))


def _plan_to_preview(spec: JobSpec, console: Console) -> Plan:
    """Only what decides the examples is checked, so a job may be previewed before it has its role or its instance."""
    from sm_launch.checks import options
    from sm_launch.checks.data.data_check import DataCheck
    from sm_launch.planning import builtin_trainer
    from sm_launch.planning.draft import downloaded, draft

    if spec.script:
        raise refusal("preview shows the built-in trainer's examples, not a script's.", "Give --task and --data.")
    job = draft(spec)
    found = [finding for finding in job.plan.findings if finding.check in (None, "data")]
    plan = job.plan.with_findings([*found, *options.findings(job)]).unless_refused()
    builtin_trainer.refuse_without_data(plan)
    plan = downloaded(plan, job, console)
    return DataCheck(console).read(plan, plan.channels)


@app.command()
def presets(
    file: Annotated[Path | None, flag("Also those beside this job file.", "JOB.yaml", "-f", "--file")] = None,
    as_json: AsJson = False,
) -> None:
    """List the presets: ours, and yours in ./presets and $SM_LAUNCH_HOME/presets."""
    from sm_launch.config.preset_files import listing

    found, lines = listing(file), []
    width = max(len(preset.name) for preset in found)
    for preset in found:
        yours = "" if preset.built_in else f" ({preset.path})"
        lines.append(f"{preset.name:<{width}}  {preset.description}{yours}")
    print_result(as_json, {"presets": [preset._asdict() for preset in found]}, "\n".join(lines))
