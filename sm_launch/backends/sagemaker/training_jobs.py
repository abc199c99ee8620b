"""Asking SageMaker about a run's jobs, and recording how they stand and what they have cost."""

import contextlib
import hashlib
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime
from typing import Any

from botocore.exceptions import ClientError

from sm_launch import names
from sm_launch.aws import clients, s3
from sm_launch.backends import Unreachable
from sm_launch.backends.sagemaker import s3_results
from sm_launch.entry_points.host.deadline import AT_LIMIT
from sm_launch.errors import refusal
from sm_launch.runs import bills, metrics
from sm_launch.runs.records import Record
from sm_launch.runs.status import Bill, Run

# A request for a training job, or its description, which has the same keys and more.
Job = dict[str, Any]
# By this other machines learn of `resume --budget`.
BUDGET_VARIABLE = "SM_LAUNCH_BUDGET"
NEVER_STARTED = "The job never started: its submission was cut short, and this AWS account does not have it."
# A trial reports these only if they happen, so they may be left over from an earlier trial.
_OF_ONE_TRIAL = ("diverged", "stopped_early", "time_to_target", "samples_to_target")
ENDED = ("Completed", "Failed", "Stopped")
_NO_CAPACITY = re.compile(r"CapacityError|Insufficient ?(Instance)?capacity|waiting for capacity", re.IGNORECASE)


def channels_of(job: Job) -> dict[str, str]:
    sources = {each["ChannelName"]: each["DataSource"].get("S3DataSource") for each in job.get("InputDataConfig", [])}
    return {name: source["S3Uri"] for name, source in sources.items() if source}


def bundle_of(job: Job) -> str:
    """A job without a network gets its bundle as a channel."""
    named = job.get("HyperParameters", {}).get("sagemaker_submit_directory", "").strip('"')
    places = named, channels_of(job).get("code", "") if named else ""
    return next((place for place in places if place.startswith("s3://")), "")


def uploaded_for(job: Job) -> str:
    """The name of the job for which this one's bundle was uploaded. Empty if its place does not tell."""
    match = re.search(r"[^/]/([A-Za-z0-9-]+?)(/upload-[0-9a-f]{12})?/source/sourcedir\.tar\.gz$", bundle_of(job))
    return match[1] if match and names.is_job_name(match[1]) else ""


def lacks_model(job: Job) -> bool:
    return any(row["MetricName"] == "saved_models" and not row["Value"] for row in job.get("FinalMetricDataList", []))


def next_job_name(record: Record) -> str:
    """It is the same on every machine, so each finds the others' resumes, and of two at once only one starts."""
    assert record.request
    digest = hashlib.sha256(f"{bundle_of(record.request)} {record.job_name}".encode()).hexdigest()
    return names.stamped(names.unstamped(record.run.name), f"resumed-{digest[:12]}")


def new_run(name: str, request: Job, created: str | None) -> Run:
    output = s3.job_place(request["OutputDataConfig"]["S3OutputPath"], request["TrainingJobName"], "output")
    places = f"{output}/model.tar.gz", f"{output}/output.tar.gz", request["CheckpointConfig"]["S3Uri"]
    return Run(name, "sagemaker", "InProgress", None, *places, created=created, stage="Submitting")


def move_on(record: Record, job: Job) -> None:
    """Make a job that another machine has started the run's latest."""
    assert record.request
    budget = job.get("Environment", {}).get(BUDGET_VARIABLE, "")
    record.jobs = record.jobs.next(record.job_name, float(budget) if re.fullmatch(r"\d+\.\d+", budget) else None)
    record.jobs.confirmed = True
    record.request = record.request | {key: job[key] for key in ("TrainingJobName", "StoppingCondition")}
    record.run = replace(new_run(record.run.name, record.request, record.run.created), trials=record.run.trials)


def is_job_of(record: Record, job: Job) -> bool:
    """Another machine may have got the name first. Its job has another bundle, since each upload has its own place."""
    assert record.request
    return bundle_of(job) in ("", bundle_of(record.request))


class CloudJobs:
    def __init__(self, region: str | None, say: Callable[[str], None] | None = None, following: bool = False) -> None:
        # botocore would send CreateTrainingJob again without knowing what became of it.
        self.client = clients.client("sagemaker", region, retries=0)
        self._say, self._following = say, following

    def describe(self, name: str) -> Job | None:
        try:
            return dict(self.call(self.client.describe_training_job, name))
        except ClientError as error:
            if clients.code(error) in ("ValidationException", "ResourceNotFound"):
                return None
            raise

    def call(self, operation: Callable[..., Any], name: str, key: str = "TrainingJobName") -> Any:
        return clients.patiently(lambda: operation(**{key: name}), self._say, self._following)

    def jobs(self, since: datetime | None = None, **filters: str) -> Iterator[Job]:
        """The region's jobs, oldest first, less those that were over before ``since``."""
        paginator = clients.client("sagemaker", self.client.meta.region_name).get_paginator("list_training_jobs")
        listed = paginator.paginate(**filters, PaginationConfig={"PageSize": 100}).search("TrainingJobSummaries")
        for each in sorted(listed, key=lambda each: each["CreationTime"]):
            end = each.get("TrainingEndTime") or each.get("LastModifiedTime")
            is_over = since and end and end < since and each["TrainingJobStatus"] in ENDED
            if not is_over and (job := self.describe(each["TrainingJobName"])):
                yield job

    def refresh(self, record: Record) -> None:
        self.learn(record, self.describe(record.job_name))
        self.follow_resumes(record)

    def follow_resumes(self, record: Record) -> None:
        while record.jobs.confirmed and record.run.status in ("Failed", "Stopped"):
            job = self.describe(next_job_name(record))
            if not (job and is_job_of(record, job)):
                return
            move_on(record, job)
            self.learn(record, job)

    def learn(self, record: Record, job: Job | None) -> None:
        """Record how the run's latest job stands, by its description."""
        if job and (record.jobs.confirmed or is_job_of(record, job)):
            record.jobs.confirmed, record.jobs.instance = True, _bill(job).instance
            record.jobs.billed_since = job["TrainingStartTime"].timestamp() if job.get("TrainingStartTime") else None
            if _status(job) == "InProgress":
                record.note(status="InProgress", failure_reason=None, stage=_stage(job, record))
            else:
                self._ended(record, job)
        elif record.jobs.confirmed:
            if record.run.status == "InProgress":
                raise refusal(
                    f"SageMaker has no job {record.job_name} in {record.plan.region} for these credentials.",
                    "Use the AWS profile that submitted it.",
                )
        elif record.is_abandoned():
            # This is not final while the job is unconfirmed, since the request may have been on its way.
            record.note(status="Failed", failure_reason=NEVER_STARTED, stage=None, **bills.totals(record))
        else:
            record.reload()

    def _ended(self, record: Record, job: Job) -> None:
        known = record.jobs.bills
        known[record.job_name] = _bill(job)
        for name in record.jobs.earlier:
            if (name not in known or known[name].still_warm) and (earlier := self.describe(name)):
                known[name] = _bill(earlier)
        # A job that saved before its limit and could not have itself stopped may be Completed to SageMaker.
        stop_reason = "" if _status(job) == "Failed" else s3_results.stop_reason(record)
        if stop_reason.startswith(AT_LIMIT):
            stop_reason += f"\n{_more_time(record)}"
        record.note(
            status="Stopped" if stop_reason else _status(job),
            stage=None,
            failure_reason=stop_reason or _reason(job, record),
            model_dir=job.get("ModelArtifacts", {}).get("S3ModelArtifacts") or record.run.model_dir,
            lacks_model=lacks_model(job),
            **_results(job, record),
            **bills.totals(record),
        )


def _status(job: Job) -> str:
    status = job["TrainingJobStatus"]
    if status == "Deleting":
        return job["SecondaryStatus"] if job.get("SecondaryStatus") in ENDED else "Stopped"
    return status if status in ENDED else "InProgress"


def _secondary_status(job: Job) -> str:
    message = (job.get("SecondaryStatusTransitions") or [{}])[-1].get("StatusMessage")
    return ": ".join(filter(None, [job.get("SecondaryStatus"), message]))


def _stage(job: Job, record: Record) -> str:
    if job["TrainingJobStatus"] == "Stopping":
        return "Stopping"
    if not _NO_CAPACITY.search(said := _secondary_status(job)):
        return said
    return (
        f"{said.rstrip('.')}. {_shortage(record)}, and the job waits for some. "
        f"Or `{record.command('stop')}`, and train with another --instance or --region."
    )


def _reason(job: Job, record: Record) -> str | None:
    """SageMaker's reason, with the fix where the cause is not the script."""
    if _status(job) == "Completed":
        return None
    reason: str = job.get("FailureReason") or f"{_status(job)}: {_secondary_status(job).removeprefix('Stopped: ')}"
    stage, resume = job.get("SecondaryStatus"), record.command("resume")
    if reason.startswith("AlgorithmError"):
        return reason
    if _NO_CAPACITY.search(reason):
        fix = f"{_shortage(record)}. Try `{resume}` later, or train with another --instance or --region."
    elif "ResourceLimitExceeded" in reason:
        fix = f"The account's quota of {record.plan.instance} is used up. Ask for more in Service Quotas."
    elif stage == "MaxWaitTimeExceeded":
        fix = f"Spot instances were not to be had for long enough. Try `{resume}` later, or train without --spot."
    elif stage == "MaxRuntimeExceeded":
        fix = f"It reached its time limit. {_more_time(record)}"
    else:
        return reason
    return f"{reason}\n{fix}"


def _more_time(record: Record) -> str:
    if record.jobs.budget or record.plan.budget:
        return f"If that was the budget's, raise it with `{record.command('resume')} --budget USD`."
    return f"That is max_run, and `{record.command('resume')}` gives it as long again."


def _shortage(record: Record) -> str:
    spot = "spot " if record.plan.sagemaker.use_spot_instances else ""
    types = " or ".join(str(each.instance) for each in record.plan.choices)
    return f"AWS has too few {spot}{types} instances free in {record.plan.region}"


def _results(job: Job, record: Record) -> dict[str, object]:
    planned, finished = record.plan.trials, record.run.trials
    values = {row["MetricName"]: float(row["Value"]) for row in job.get("FinalMetricDataList", [])}
    found = {name: value if math.isfinite(value) else None for name, value in values.items()}
    found = metrics.typed(found, job.get("FailureReason") if record.plan.task else None)
    found.pop("saved_models", None)
    if not planned:
        return {"metrics": found}
    # The job's end is worth recording without them, and the report asks again.
    with contextlib.suppress(Unreachable):
        finished = max(s3_results.finished_trials(record, has_ended=True), finished, key=len)
    # SageMaker keeps each metric's last value, from whichever trial that was.
    found = {name: value for name, value in found.items() if name not in _OF_ONE_TRIAL}
    last = finished[-1].metrics if len(finished) == len(planned.seeds) else {}
    return {"metrics": {**found, **last}, "trials": finished}


def _bill(job: Job) -> Bill:
    start, end = job.get("TrainingStartTime"), job.get("TrainingEndTime")
    trained = job.get("TrainingTimeInSeconds", round((end - start).total_seconds()) if start and end else 0)
    pool = job.get("WarmPoolStatus", {})
    return Bill(
        billed=job.get("BillableTimeInSeconds", trained),
        trained=trained,
        warm_pool=pool.get("ResourceRetainedBillableTimeInSeconds", 0),
        still_warm=pool.get("Status") in ("Available", "InUse"),
        instance=job.get("ResourceConfig", {}).get("SelectedInstanceType"),
    )
