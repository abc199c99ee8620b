"""Starting a job on SageMaker, so that no crash leaves one without a record or starts one twice.

The record is written before the job is asked for, and a job that may exist is only ever asked for under the same name,
which SageMaker gives out once.
"""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from botocore import exceptions
from botocore.exceptions import BotoCoreError, ClientError

from sm_launch import costs
from sm_launch.aws import clients, s3
from sm_launch.backends import Interrupted
from sm_launch.backends.sagemaker import s3_results, shared_record, training_jobs
from sm_launch.backends.sagemaker.training_jobs import CloudJobs, is_job_of, new_run
from sm_launch.bundle import packing
from sm_launch.bundle.selection import data_files
from sm_launch.console import Console
from sm_launch.entry_points.host.deadline import LIMIT_VARIABLE
from sm_launch.errors import JobError, refusal
from sm_launch.plan import Plan
from sm_launch.runs import bills, data_changes, records
from sm_launch.runs.records import Record

_MOST_ATTEMPTS = 5
_BEFORE_SENDING = (
    exceptions.EndpointConnectionError,
    exceptions.ConnectTimeoutError,
    exceptions.ParamValidationError,
    exceptions.NoCredentialsError,
    exceptions.SSOError,
    exceptions.TokenRetrievalError,
)


def submit(plan: Plan, contents: packing.Bundle, console: Console) -> Record:
    # These are slow to import, and no other verb needs them.
    from sm_launch.estimators.request import render
    from sm_launch.estimators.sdk import import_sdk, quiet

    with records.reserved(plan.name) as lock:
        try:
            with clients.refusing("the job was not submitted"):
                import_sdk()
                from sm_launch.estimators.session import make_session

                folder = s3.new_upload_folder()
                with quiet():
                    session = make_session(plan.region)
                    request = render(plan, session, folder)
                record = Record(new_run(plan.name, request, records.timestamp()), plan, request, lock=lock)
                record.jobs.is_shared = True
                packing.pack(contents, record.bundle)
                cloud = CloudJobs(plan.region, console.say)
                # A name that is taken is refused now, rather than after a long upload.
                if cloud.describe(plan.name):
                    raise _taken(plan.name)
                data_changes.refuse_others_checkpoints(record)
                data_changes.remember(record)
                _upload(session, record, folder, console)
        except KeyboardInterrupt:
            console.say("Interrupted. Nothing was submitted.")
            raise
        _create(record, cloud, console, undo=lambda: records.forget(record), sent=False)
    record.release()
    return record


def restart(record: Record, console: Console, budget: float | None) -> None:
    """Start a new job with the same bundle, data and checkpoint location, or the one that never started."""
    assert record.request
    with clients.refusing("the run was not resumed"):
        cloud = CloudJobs(record.plan.region, console.say)
        cloud.refresh(record)
        if record.run.status == "InProgress":
            raise record.still_going()
        record.refuse_if_completed()
        if s3_results.is_gone(record.plan.region, training_jobs.bundle_of(record.request)):
            raise record.cleaned()
    data_changes.check_resume(record, console)
    before = dataclasses.replace(record)
    limits = record.request["StoppingCondition"]
    if total := budget or record.jobs.budget or record.plan.budget:
        limits = {**limits, **_next_limits(record, total)}
        console.say(f"The budget of {costs.dollars(total)} allows this job {limits['MaxRuntimeInSeconds']:,} s.")
    name = training_jobs.next_job_name(record) if record.jobs.confirmed else record.job_name
    record.jobs = record.jobs.next(record.job_name, budget)
    record.request = {
        **record.request,
        "TrainingJobName": name,
        "HyperParameters": {**record.request["HyperParameters"], "sagemaker_job_name": json.dumps(name)},
        "StoppingCondition": limits,
    }
    if total:
        limit = {LIMIT_VARIABLE: str(limits["MaxRuntimeInSeconds"]), training_jobs.BUDGET_VARIABLE: f"{total:f}"}
        record.request["Environment"] = {**record.request.get("Environment", {}), **limit}
    fresh = new_run(record.run.name, record.request, record.run.created)
    record.run = dataclasses.replace(fresh, trials=record.run.trials)
    _create(record, cloud, console, undo=before.update, sent=not before.jobs.confirmed)
    record.release()


def _next_limits(record: Record, budget: float) -> dict[str, int]:
    """The time limits that keep all of the run's jobs together within the budget."""
    plan, price = record.plan.dearest, record.plan.dearest.price
    if not price:
        message = f"the price of {plan.instance} was not known when the run began, so no budget can be kept."
        raise refusal(message, "Resume without --budget.")
    spent = bills.spent(record)
    seconds = costs.seconds_within(budget - spent, price, plan)
    if seconds < 1:
        raise refusal(
            f"the run {record.run.name} has spent {costs.dollars(spent)} of its budget of {costs.dollars(budget)}, "
            "which leaves no time to train.",
            f"Give a larger total for all of its jobs: {record.command('resume')} --budget USD",
        )
    first_run, first_wait = plan.sagemaker.max_run, plan.sagemaker.max_wait
    # A limit below the one that the first budget allowed is the user's own, and so is a wait that is not the default.
    if plan.budget is None or first_run < costs.seconds_within(plan.budget, price, plan):
        seconds = min(seconds, first_run)
    if not first_wait:
        return {"MaxRuntimeInSeconds": seconds}
    wait = max(first_wait, 2 * seconds) if first_wait == 2 * first_run else first_wait
    return {"MaxRuntimeInSeconds": min(seconds, wait), "MaxWaitTimeInSeconds": wait}


def _upload(session: Any, record: Record, folder: str, console: Console) -> None:
    assert record.request
    config, plan = record.request["OutputDataConfig"], record.plan
    root = config["S3OutputPath"]
    prefix, _, file_name = s3.bundle_uri(root, plan.name, folder).rpartition("/")
    own = {file_name: record.bundle, file_name + shared_record.ENDING: shared_record.write(record)}
    uploads = [("the bundle", f"{prefix}/", own)]
    for name, place in plan.channels.items():
        if not place.startswith("s3://"):
            uploads.append((name, s3.channel_uri(root, plan.name, folder, name), data_files(Path(place))))
    for label, uri, files in uploads:
        s3.upload(session, files, uri, config.get("KmsKeyId"), f"uploading {label}", console)


def _taken(name: str) -> JobError:
    return refusal(f"SageMaker already has a job named {name}.", "Choose another --name.")


def _create(record: Record, cloud: CloudJobs, console: Console, undo: Callable[[], object], sent: bool) -> None:
    """``sent`` says that an earlier request for this job may have arrived."""
    try:
        record.update()
        _ask(record, cloud, undo, sent)
        record.jobs.confirmed = True
        record.note(stage="Starting")
    except KeyboardInterrupt:
        console.say(f"Interrupted while submitting, so the job may have started: `{record.command('status')}` tells.")
        raise Interrupted(record) from None
    console.say(f"Submitted {record.job_name} to SageMaker in {record.plan.region}.")


def _ask(record: Record, cloud: CloudJobs, undo: Callable[[], object], sent: bool) -> None:
    assert record.request
    for attempt in range(1, _MOST_ATTEMPTS + 1):
        try:
            cloud.client.create_training_job(**record.request)
            return
        except (BotoCoreError, ClientError, RuntimeError) as error:
            failure = error
        is_taken = clients.code(failure) == "ResourceInUse"
        if is_taken and not sent and record.jobs.earlier:
            undo()
            fix = f"Follow it with `{record.command('logs -f')}`."
            raise refusal(f"the run {record.run.name} has just been resumed from another machine.", fix)
        sent = sent or _may_have_started(failure)
        again = clients.is_passing(failure) and attempt < _MOST_ATTEMPTS
        if again:
            clients.pause(attempt)
        try:
            job = cloud.describe(record.job_name) if sent else None
        except (BotoCoreError, ClientError, RuntimeError) as error:
            if is_taken:
                return
            raise _unanswered(record, error) from None
        if job and not is_job_of(record, job):
            undo()
            raise _taken(record.job_name)
        if job or (sent and is_taken):
            return
        if not again:
            break
    refused = isinstance(failure, ClientError) and not clients.is_passing(failure)
    if not sent:
        undo()
    elif not refused:
        raise _unanswered(record, failure)
    raise clients.as_refusal("SageMaker refused the job" if refused else "the job was not submitted", failure)


def _may_have_started(failure: Exception) -> bool:
    """Only a plain no from SageMaker, or a failure before the request left, says that it has not."""
    if isinstance(failure, ClientError):
        return clients.is_passing(failure) and not clients.is_throttled(failure)
    return not isinstance(failure, _BEFORE_SENDING)


def _unanswered(record: Record, error: Exception) -> JobError:
    return refusal(
        f"SageMaker did not answer the submission, so the job may have started: {clients.explain(error)[0]}.",
        f"`{record.command('status')}` tells, and if it has not, `{record.command('resume')}` starts it.",
    )
