"""The way of a job, from a spec to a submitted run."""

from collections.abc import Callable
from dataclasses import dataclass

from sm_launch.backends import Request, backend_of
from sm_launch.bundle.packing import Bundle
from sm_launch.checks.review import review
from sm_launch.console import Console
from sm_launch.describe_plans import describe_plan, headline
from sm_launch.forecasts.choosing import with_instance
from sm_launch.forecasts.forecaster import with_forecasts
from sm_launch.plan import Plan
from sm_launch.planning.draft import Draft, draft
from sm_launch.planning.survey import Purpose
from sm_launch.runs.records import Record
from sm_launch.spec import JobSpec


@dataclass(frozen=True)
class Prepared:
    plan: Plan
    contents: Bundle
    request: Request

    def describe(self) -> str:
        return describe_plan(self.plan, self.contents, self.request.rows)


def start(spec: JobSpec, console: Console, confirm: Callable[[Plan], None] | None = None) -> Record:
    """``confirm`` is given the checked plan before anything is uploaded, and may refuse it."""
    spec = with_instance(spec, console, "start")  # Settle `auto`.
    job = draft(spec, "start")  # Survey the disk, resolve the plan and choose the bundle's files.
    job = review(job, console)  # Run every check.
    prepared = _render(job)  # Refuse a job with errors, forecast it, and make the backend's request.
    console.say(headline(prepared.plan, dry_run=False))
    console.say(prepared.describe())
    if confirm:
        confirm(prepared.plan)
    return backend_of(prepared.plan).submit(prepared.plan, prepared.contents, console)


def prepare(spec: JobSpec, console: Console | None = None, purpose: Purpose = "dry-run") -> Prepared:
    """The steps of ``start`` that come before anything is shown or sent."""
    console = console or Console()
    return _render(review(draft(with_instance(spec, console, purpose), purpose), console))


def _render(job: Draft) -> Prepared:
    job.plan.unless_refused()
    plan, backend = with_forecasts(job), backend_of(job.plan)
    if job.purpose == "start":
        backend.check(plan)
    return Prepared(plan, job.contents, backend.render(plan, job.contents, briefly=job.purpose == "check"))
