"""What the commands that start runs do. Each returns the exit status."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Callable, Collection
from pathlib import Path

from sm_launch import control, prepare
from sm_launch.backends import Interrupted
from sm_launch.cli import consent
from sm_launch.cli.output import output
from sm_launch.console import Console
from sm_launch.describe_runs import describe_run
from sm_launch.errors import refusal
from sm_launch.redaction import HIDDEN, secrets_in
from sm_launch.runs import records
from sm_launch.runs.records import Record
from sm_launch.spec import JobSpec
from sm_launch.sweeps import resuming
from sm_launch.sweeps import sweep_record as sweep_records


def train(spec: JobSpec, wait: bool, as_json: bool, yes: bool = False) -> int:
    confirm = None if yes else lambda plan: consent.ask([plan])
    return _run(lambda console: prepare.start(spec, console, confirm), wait, as_json)


def resume(
    name: str,
    wait: bool,
    as_json: bool,
    budget: float | None = None,
    yes: bool = False,
    allow_changed_data: bool = False,
    skipped: Collection[str] = (),
) -> int:
    if "secrets" not in skipped:
        _refuse_to_send_tokens(records.load(name))
    if not (yes or budget):
        _ask_to_resume(records.load(name))
    return _run(lambda console: resuming.restart(name, console, budget, allow_changed_data), wait, as_json)


def _refuse_to_send_tokens(record: Record) -> None:
    """A new job takes the hidden variables from this shell, which may hold a newer token than the run had."""
    plan = record.plan
    if not plan.traits.fetches_secrets or record.run.status == "Completed" or "secrets" in plan.skip_checks:
        return
    hidden = [name for name, value in plan.environment.items() if value == HIDDEN and name in os.environ]
    if names := [name for name in hidden if any(secrets_in(name, os.environ[name]))]:
        raise refusal(
            f"resuming would put {', '.join(names)} into the request, for anyone who may describe the job to read.",
            "Start a new run with --secret KEY=SECRET_ID and this run's checkpoint_s3_uri, or insist with "
            f"`{record.command('resume')} --skip-check secrets`.",
        )


def _ask_to_resume(record: Record) -> None:
    if not (consent.is_needed(record.plan) and not record.jobs.budget):
        return
    sweep = sweep_records.of_run(record.run.name)
    # A run that is going or done is refused anyway, with its own reason.
    if not (sweep and sweep.budget) and control.current(record.run.name).run.status in ("Failed", "Stopped"):
        consent.ask([record.plan])


def _run(start: Callable[[Console], Record], wait: bool, as_json: bool) -> int:
    with output(as_json) as (console, out):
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
            from sm_launch.serving.demonstration import predict

            console.say(f"  prediction   {predict(plan.python, Path(run.model_dir))}")
        if as_json:
            print(json.dumps(dataclasses.asdict(run)), file=out)
    return 0 if run.status == "Completed" or (started and not wait) else 1
