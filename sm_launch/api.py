"""A job's way from a spec to its end, for the command line and for ``train``."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sm_launch.backends import backend_of
from sm_launch.bundle import packing
from sm_launch.checks.account import api_limits
from sm_launch.checks.review import Purpose, refuse_errors, review, with_findings
from sm_launch.config.layers import combine
from sm_launch.console import Console
from sm_launch.describe_plans import describe_plan, headline
from sm_launch.plan import Plan
from sm_launch.runs import data_changes, records
from sm_launch.runs.records import Record, Run
from sm_launch.spec import JobSpec


@dataclass(frozen=True)
class Prepared:
    plan: Plan
    contents: packing.Bundle
    request: dict[str, Any] | None
    batch_script: str | None = None


def train(spec: JobSpec | None = None, /, *, wait: bool = True, **keywords: Any) -> Run:
    """Run a job as ``sm-launch train`` does, printing to standard error. Keywords are job keys, and outrank ``spec``.

    A job that fails is returned with the status ``Failed``. One that cannot start raises ``JobError``.
    """
    console = Console()
    return finish(start(combine(spec, keywords), console), console, wait)


def prepare(spec: JobSpec, console: Console | None = None, purpose: Purpose = "dry-run") -> Prepared:
    """Check and decide everything, and start nothing. A job with an instance has its request made even to rehearse."""
    job = review(spec, purpose, console or Console())
    plan = refuse_errors(job.plan)
    if purpose == "start":
        backend_of(plan).check(plan)
    if plan.slurm:
        from sm_launch.backends.slurm import batch_script

        return Prepared(plan, job.contents, None, batch_script.render(plan, job.contents))
    if not plan.instance or purpose == "check":
        return Prepared(plan, job.contents, None)
    from sm_launch.estimators.request import render

    request = render(plan)
    # The SDK adds to it, from its defaults file too.
    refuse_errors(with_findings(plan, [*plan.warnings, *api_limits.of_request(request)]))
    return Prepared(plan, job.contents, request)


def start(spec: JobSpec, console: Console, confirm: Callable[[Plan], None] | None = None) -> Record:
    """``confirm`` is given the checked plan before anything is uploaded, and may refuse it."""
    prepared = prepare(spec, console, "start")
    plan, backend = prepared.plan, backend_of(prepared.plan)
    console.say(headline(plan, dry_run=False))
    console.say(describe_plan(plan, prepared.contents, prepared.request))
    if confirm:
        confirm(plan)
    record: Record = backend.submit(plan, prepared.contents, console)
    return record


def restart(
    name: str,
    console: Console,
    budget: float | None = None,
    secrets: dict[str, str] | None = None,
    allow_changed_data: bool = False,
) -> Record:
    record = records.load(name)
    record.refuse_if_completed()
    try:
        # The hosts of a rehearsal whose sm-launch was killed take a few seconds to save and end.
        record.hold(patience=12)
        record.refuse_if_completed()
        record.restore_secrets(secrets)
        data_changes.allow(record, allow_changed_data)
        backend_of(record.plan).restart(record, console, budget)
    except BaseException:
        record.release()
        raise
    console.say(f"Resuming {name} from the checkpoints in {record.run.checkpoint_dir}")
    return record


def finish(record: Record, console: Console, wait: bool) -> Run:
    backend = backend_of(record.plan)
    try:
        if wait:
            backend.follow(record, console)
        else:
            backend.detach(record, console)
    except KeyboardInterrupt:
        if record.run.status == "InProgress" and not record.lock:
            follow, stop = record.command("logs -f"), record.command("stop")
            billed = ", and is billed" * bool(record.request)
            console.say(f"\nDetached. The job goes on{billed}: `{follow}` follows it, and `{stop}` stops it.")
        raise
    finally:
        record.release()
    return record.run
