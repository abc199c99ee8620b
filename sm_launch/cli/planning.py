"""From flags to a job, and the two commands that only look at one. Each returns the exit status."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

from sm_launch import costs
from sm_launch.aws import configuration
from sm_launch.cli.output import output
from sm_launch.config.origins import describe_origins, origins_of
from sm_launch.describe_plans import headline
from sm_launch.plan import Plan
from sm_launch.prepare import prepare
from sm_launch.spec import JobSpec
from sm_launch.traits import REHEARSED_ON


def rehearsed_by_default(spec: JobSpec) -> JobSpec:
    """The job, kept on this machine if only the role of the shell or of a defaults file would have submitted it."""
    if spec.instance and not (spec.backend or spec.role) and configuration.configured_role():
        return spec.model_copy(update={"backend": REHEARSED_ON})
    return spec


def dry_run(spec: JobSpec, as_json: bool) -> int:
    with output(as_json) as (console, out):
        prepared = prepare(spec, console)
        plan = prepared.plan.without_secrets()
        console.say(headline(plan, dry_run=True))
        console.say(prepared.describe())
        if spec._origins:
            console.say(f"\n{describe_origins(spec, plan)}")
        if as_json:
            print(json.dumps({"plan": _as_json(plan, spec), **prepared.request.documents}), file=out)
        else:
            console.say(f"\n{prepared.request.text}")
    return 0


def check(spec: JobSpec, online: bool, as_json: bool) -> int:
    """Errors are raised, and printed as any refusal's are."""
    with output(as_json) as (console, out):
        prepared = prepare(spec, console, "check-online" if online else "check")
        plan = prepared.plan.without_secrets()
        console.say(prepared.describe())
        verdict = f"No errors, and {len(plan.findings) or 'no'} warning{'s' * (len(plan.findings) != 1)}."
        unasked = " Add --online to check the role, the quota, the name and data in S3 too."
        console.say(verdict + unasked * bool(plan.instance and not online))
        if as_json:
            findings = [dataclasses.asdict(finding) for finding in plan.findings]
            print(json.dumps({"findings": findings, "plan": _as_json(plan, spec)}), file=out)
    return 0


def _as_json(plan: Plan, spec: JobSpec) -> dict[str, Any]:
    more = {"workers": plan.workers, "commands": plan.commands(), "max_cost": costs.ceiling(plan)}
    return {**plan.as_json(), **more, "origins": origins_of(spec, plan)}
