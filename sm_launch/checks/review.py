"""Running every check on a job, and gathering all that they find."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable
from typing import Literal

from sm_launch.bundle import downloads, packing
from sm_launch.checks import options
from sm_launch.checks.account import api_limits
from sm_launch.checks.draft import Draft
from sm_launch.checks.hardware import gpus, storage
from sm_launch.checks.leaks import exposed_secrets, shipped_credentials
from sm_launch.checks.script import bundle_contents, syntax, training_practice
from sm_launch.console import Console
from sm_launch.errors import Finding, JobError, collecting
from sm_launch.plan import Plan
from sm_launch.planning import builtin_trainer
from sm_launch.planning.resolve import resolve
from sm_launch.planning.survey import survey
from sm_launch.redaction import from_shell, scrub
from sm_launch.runs import records
from sm_launch.spec import JobSpec

_OFFLINE = (
    syntax,
    options,
    training_practice,
    exposed_secrets,
    shipped_credentials,
    bundle_contents,
    gpus,
    storage,
    api_limits,
)
Purpose = Literal["dry-run", "check", "check-online", "start"]


def review(spec: JobSpec, purpose: Purpose, console: Console) -> Draft:
    """The job, with every finding in its plan's ``warnings``, errors first."""
    spec = builtin_trainer.settle(spec)
    job = draft(spec, ask_price=None if purpose == "start" else purpose == "check-online")
    plan, found, s3 = job.plan, [*job.plan.warnings, *offline_findings(job)], None
    with collecting(found):
        builtin_trainer.refuse_without_data(plan)
    with collecting(found):
        if purpose != "dry-run" and spec.name:
            records.refuse_taken(plan.name)
    with collecting(found):
        if purpose == "start" and plan.backend != "sagemaker":
            from_shell(plan.secrets)
    if (purpose == "check-online" and not plan.slurm) or (purpose == "start" and plan.backend == "sagemaker"):
        from sm_launch.checks.account import online_checks

        answers = online_checks.ask(job)
        found += answers.findings
        plan, s3 = plan.model_copy(update={"notes": (*plan.notes, *answers.notes)}), answers.s3
    plan = with_findings(plan, found)
    if job.urls and purpose == "start" and not errors(plan.warnings):
        with collecting(found):
            plan = downloaded(plan, job, console)
            found += storage.findings(dataclasses.replace(job, plan=plan))
        plan = with_findings(plan, found)
    if plan.task and "data" not in plan.skip_checks:
        from sm_launch.checks.data.data_check import DataCheck

        with collecting(found):
            plan = DataCheck(console).run(plan, plan.channels, s3, briefly=bool(errors(plan.warnings)))
            found = list(plan.warnings)
            # The data decides which packages are installed.
            job = dataclasses.replace(job, contents=job.contents and packing.collect(plan))
    return dataclasses.replace(job, plan=with_findings(plan, found))


def draft(spec: JobSpec, ask_price: bool | None = False) -> Draft:
    """The job as far as it can be decided. What stood in the way is in its plan's ``warnings``."""
    surveyed = survey(spec, ask_price)
    plan = resolve(spec, surveyed)
    found: list[Finding] = list(plan.warnings)
    contents: packing.Bundle = {}
    with collecting(found):
        contents = packing.collect(plan)
    return Draft(with_findings(plan, found), surveyed.program, contents, spec._where, surveyed.urls)


def downloaded(plan: Plan, job: Draft, console: Console) -> Plan:
    return plan.adding(channels={name: str(downloads.fetch(*url, console)) for name, url in job.urls.items()})


def offline_findings(job: Draft) -> list[Finding]:
    return [finding for check in _OFFLINE for finding in check.findings(job)]


def with_findings(plan: Plan, findings: Iterable[Finding]) -> Plan:
    """The plan with those that are not turned off. A message may quote a value, so its secrets are taken out."""
    clean = functools.partial(scrub, environment=plan.environment, options=plan.options)
    wanted = (finding for finding in findings if finding.check not in plan.skip_checks)
    kept = dict.fromkeys(dataclasses.replace(f, message=clean(f.message), fix=clean(f.fix)) for f in wanted)
    return plan.model_copy(update={"warnings": tuple(sorted(kept, key=lambda finding: finding.severity))})


def errors(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def refuse_errors(plan: Plan) -> Plan:
    """The plan, if it passes. A refusal carries the warnings too."""
    if errors(plan.warnings):
        raise JobError(*plan.warnings)
    return plan
