"""Running every check on a job, and gathering all that they find."""

import dataclasses

from sm_launch.bundle import packing
from sm_launch.checks import options, pretrained_model
from sm_launch.checks.account import api_limits
from sm_launch.checks.hardware import gpus, storage
from sm_launch.checks.leaks import exposed_secrets, shipped_credentials
from sm_launch.checks.script import bundle_contents, imports, syntax, tracking, training_practice
from sm_launch.console import Console
from sm_launch.errors import Finding, collecting
from sm_launch.planning import builtin_trainer
from sm_launch.planning.draft import Draft, downloaded
from sm_launch.planning.steps import time_limit
from sm_launch.planning.survey import may_ask_aws
from sm_launch.redaction import from_shell
from sm_launch.runs import records

# Each is a module with a function `findings(job)` that uses no network.
OFFLINE_CHECKS = (
    syntax,
    options,
    training_practice,
    exposed_secrets,
    shipped_credentials,
    bundle_contents,
    imports,
    tracking,
    pretrained_model,
    api_limits,
)
# These run once for each of a job's instance types.
_OF_HARDWARE = (gpus, storage)


def review(job: Draft, console: Console) -> Draft:
    """The job with every finding in its plan. The checks that take time come last."""
    is_online = job.plan.traits.has_sagemaker_containers and may_ask_aws(job.purpose, job.plan.traits)
    if is_online:
        job = pretrained_model.ask_hub(job)
        if job.plan.task and job.hub_config:
            plan = time_limit.for_larger_model(job.plan, job.shape)
            job = dataclasses.replace(job, plan=plan, contents=job.contents and packing.collect(plan))
    plan, is_starting, s3, in_s3 = job.plan, job.purpose == "start", None, 0
    found = [*plan.findings, *offline_findings(job)]
    with collecting(found):
        builtin_trainer.refuse_without_data(plan)
    with collecting(found):
        if job.purpose != "dry-run":
            records.refuse_taken(plan.name)
    with collecting(found):
        if is_starting and not plan.traits.fetches_secrets:
            from_shell(plan.secrets)
    if is_online:
        from sm_launch.checks.account import online_checks

        answers = online_checks.ask(job)
        found += answers.findings
        plan, s3, in_s3 = plan.adding(notes=answers.notes), answers.s3, answers.bytes_in_s3
    plan = plan.adding(notes=training_practice.notes(job)).with_findings(found)
    if job.urls and is_starting and not plan.errors:
        with collecting(found):
            plan = downloaded(plan, job, console)
            found += (f for each in dataclasses.replace(job, plan=plan).choices for f in storage.findings(each))
        plan = plan.with_findings(found)
    plan = storage.with_volume(dataclasses.replace(job, plan=plan), in_s3)
    if plan.task and "data" not in plan.skip_checks:
        from sm_launch.checks.data.data_check import DataCheck

        with collecting(found):
            plan = DataCheck(console).run(plan, plan.channels, s3, briefly=bool(plan.errors))
            found = list(plan.findings)
            # The data decides which packages are installed.
            job = dataclasses.replace(job, contents=job.contents and packing.collect(plan))
    found += gpus.of_memory(dataclasses.replace(job, plan=plan))
    return dataclasses.replace(job, plan=plan.with_findings(found))


def offline_findings(job: Draft) -> list[Finding]:
    found = [finding for check in OFFLINE_CHECKS for finding in check.findings(job)]
    return found + [finding for each in job.choices for check in _OF_HARDWARE for finding in check.findings(each)]
