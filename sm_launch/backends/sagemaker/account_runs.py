"""The runs that the account has, whichever machine submitted them.

A run's request and its places in S3 come from its job's description, which nobody can change.
"""

import contextlib
import json
import re

from sm_launch import names
from sm_launch.aws import clients, configuration
from sm_launch.backends.sagemaker import shared_record
from sm_launch.backends.sagemaker.training_jobs import (
    CloudJobs,
    Job,
    bundle_of,
    channels_of,
    move_on,
    new_run,
    uploaded_for,
)
from sm_launch.catalog import images, prices
from sm_launch.console import Console
from sm_launch.entry_points.manifest import LAUNCHERS
from sm_launch.entry_points.shared.arguments import SCRIPT_KEY
from sm_launch.entry_points.shared.tasks import TASKS
from sm_launch.errors import JobError, refusal, suggestion
from sm_launch.plan import TRAINER, Plan, SdkSettings
from sm_launch.redaction import hide_secrets
from sm_launch.runs import data_changes, records
from sm_launch.runs.records import Record
from sm_launch.runs.status import Jobs

_IMAGE = re.compile(r"pytorch[a-z-]*:(\d[\d.]*)(?:-transformers([\d.]+))?-.*(py3\d+)")


def adopt(name: str) -> None:
    """Give this machine a record of the run of that name, if the configured region has one."""
    region = configuration.configured_region()
    if not region:
        return
    guess = suggestion(name, records.all_names(), "")
    with clients.refusing(f"there is no run named {name} here{guess and f' ({guess})'}, and SageMaker did not tell"):
        cloud = CloudJobs(region)
        job = cloud.describe(name)
        if not (job and _launcher(job)):
            return
        if (run := run_of(job, cloud)) != name:
            raise refusal(f"{name} is one of the jobs of the run {run}.", f"Give the run's name, {run}.")
        record, fingerprints = _record(job, region)
        assert record.request
        # AWS refuses a request that has the tags which it added itself.
        tags = cloud.client.list_tags(ResourceArn=job["TrainingJobArn"])["Tags"]
        if own := [tag for tag in tags if not tag["Key"].startswith("aws:")]:
            record.request["Tags"] = own
        if not record.jobs.is_shared and job["TrainingJobStatus"] != "InProgress":
            _add_later_jobs(record, job, cloud)
    try:
        with records.reserved(name) as lock, lock:
            data_changes.store(record, fingerprints)
            record.update()
    except JobError:
        # Another command on this machine may have done the same meanwhile.
        if name not in records.all_names():
            raise


def everything(console: Console) -> list[Record]:
    """Those of the configured region, newest first. Nothing is stored."""
    region = configuration.configured_region()
    if not region:
        raise refusal("no AWS region is set.", "Set AWS_DEFAULT_REGION, or use an AWS profile that has one.")
    found: dict[str, tuple[Record, Job]] = {}
    with clients.refusing(f"the jobs in {region} could not be listed"):
        cloud = CloudJobs(region, console.say)
        for job in filter(_launcher, cloud.jobs()):
            first, _ = found.get(uploaded_for(job), (None, None))
            try:
                if first and first.request and bundle_of(first.request) == bundle_of(job):
                    move_on(first, job)
                    found[first.run.name] = first, job
                else:
                    found[job["TrainingJobName"]] = _record(job, region)[0], job
            except JobError as error:
                console.warn(error)
        for record, job in found.values():
            cloud.learn(record, job)
    return [record for record, _ in reversed(found.values())]


def run_of(job: Job, cloud: CloudJobs) -> str:
    """A resumed job has the bundle of its run's first."""
    name, owner = str(job["TrainingJobName"]), uploaded_for(job)
    first = cloud.describe(owner) if owner not in ("", name) else None
    return owner if first and bundle_of(first) == bundle_of(job) else name


def _add_later_jobs(record: Record, first: Job, cloud: CloudJobs) -> None:
    """Release 43fb70c drew a resumed job's name at random, so it can only be searched for."""
    stem = names.unstamped(record.run.name)[:40].rstrip("-")
    for job in cloud.jobs(since=first["CreationTime"], NameContains=stem):
        if job["TrainingJobName"] != record.run.name and run_of(job, cloud) == record.run.name:
            move_on(record, job)


def _setting(job: Job, name: str) -> str:
    text = job.get("HyperParameters", {}).get(name, "")
    with contextlib.suppress(ValueError):
        return str(json.loads(text))
    return str(text)


def _launcher(job: Job) -> str | None:
    """Scripts of AWS's samples have the launchers' names too, but a job that is ours has a place for checkpoints."""
    program = _setting(job, "sagemaker_program").removeprefix("sm_launch_")
    is_ours = bundle_of(job) and job.get("CheckpointConfig")
    return next((kind for kind, file in LAUNCHERS.items() if is_ours and file == program), None)


def _record(job: Job, region: str) -> tuple[Record, data_changes.Channels]:
    name, shared = job["TrainingJobName"], shared_record.read(bundle_of(job), region)
    plan = shared.plan if shared else _presumed_plan(job, region)
    keys = configuration.sagemaker_api().shape_for("CreateTrainingJobRequest").members
    request = {key: job[key] for key in keys if job.get(key)}
    unsendable = ["SelectedInstanceType", "SelectedInstanceCount"]
    if job["ResourceConfig"].get("InstancePreferences"):
        unsendable += ["InstanceType", "InstanceCount"] if plan.fallbacks else ["InstanceType"]
    for key in ("ResourceConfig", "OutputDataConfig"):
        request[key] = {part: value for part, value in job[key].items() if value and part not in unsendable}
    if environment := hide_secrets(job.get("Environment", plan.environment)):
        request["Environment"] = environment
    described = {"name": name, "backend": "sagemaker", "region": region, "role": job["RoleArn"]}
    plan = plan.model_copy(update={**described, "environment": environment, "channels": channels_of(job)})
    run = new_run(name, request, records.timestamp(job["CreationTime"].timestamp()))
    record = Record(run, plan, request, Jobs(confirmed=True, is_shared=bool(shared)))
    return record, shared.fingerprints if shared else {}


def _presumed_plan(job: Job, region: str) -> Plan:
    """What the description tells. A budget is not among it, but the time limit that it gave is."""
    resources, limits, script = job["ResourceConfig"], job["StoppingCondition"], _setting(job, SCRIPT_KEY)
    instance = resources.get("SelectedInstanceType") or resources.get("InstanceType", "")
    task, image = _setting(job, "task"), _IMAGE.search(job["AlgorithmSpecification"].get("TrainingImage", ""))
    options = (key for key in job["HyperParameters"] if key != SCRIPT_KEY and not key.startswith("sagemaker_"))
    return Plan(
        name=job["TrainingJobName"],
        backend="sagemaker",
        launcher="smtc" if _launcher(job) == "smtc" else "ddp",
        task=task if script == TRAINER and task in TASKS else None,
        script=script,
        taken_names=tuple(LAUNCHERS.values()) if _setting(job, "sagemaker_program").startswith("sm_launch_") else (),
        options={key: _setting(job, key) for key in options},
        instance=instance,
        nodes=resources.get("SelectedInstanceCount") or resources.get("InstanceCount", 1),
        image=images.Image(image[2], image[1], image[3]) if image else None,
        price=prices.find(instance, region, "training", online=False),
        sagemaker=SdkSettings(
            use_spot_instances=bool(job.get("EnableManagedSpotTraining")),
            max_run=limits["MaxRuntimeInSeconds"],
            max_wait=limits.get("MaxWaitTimeInSeconds"),
            keep_alive_period_in_seconds=resources.get("KeepAlivePeriodInSeconds"),
        ),
    )
