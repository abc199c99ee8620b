"""What is a run's own in S3, and what the account's other jobs and its models use.

Places come from SageMaker's descriptions and this machine's record, never from a file in the bucket.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from datetime import datetime, timedelta

from botocore.exceptions import ClientError

from sm_launch.aws import clients, s3
from sm_launch.backends.sagemaker import s3_results, shared_record
from sm_launch.backends.sagemaker.training_jobs import ENDED, CloudJobs, Job, bundle_of, channels_of, uploaded_for
from sm_launch.entry_points.shared.folders import JOB_NOTES
from sm_launch.errors import refusal
from sm_launch.runs.holdings import Holding, Use
from sm_launch.runs.records import Record

# The last checkpoint may reach S3 after its job has ended.
_SYNC_LAG = timedelta(minutes=10)
_URI = re.compile(r"s3://[^\s\"'\\,]+")


def survey(record: Record) -> tuple[list[Holding], list[Use]]:
    with clients.refusing(f"nothing was removed, since it is not known what {record.run.name} keeps and who uses it"):
        cloud = CloudJobs(record.plan.region)
        described = (cloud.describe(name) for name in (*record.jobs.earlier, record.job_name))
        jobs = [job for job in described if job and bundle_of(job) == bundle_of(record.request or {})]
        if record.jobs.confirmed and not jobs:
            message = f"SageMaker has no job {record.job_name} in {record.plan.region} for these credentials."
            raise refusal(message, "Use the AWS profile that submitted it.")
        holdings = [*_uploads(record), *_checkpoints(record, jobs), *_results(record, jobs)]
        if not any(each.files for each in holdings):
            return [], []
        return holdings, [*_uses_by_jobs(record, jobs, holdings, cloud), *_uses_by_models(cloud)]


def remove(record: Record, holding: Holding) -> None:
    bucket, keys = s3.split_uri(holding.place)[0], [s3.split_uri(uri)[1] for uri in holding.files]
    with clients.refusing(f"not all of {holding.place} was removed"):
        client = clients.client("s3", record.plan.region)
        for start in range(0, len(keys), 1000):
            batch = [{"Key": key} for key in keys[start : start + 1000]]
            for error in client.delete_objects(Bucket=bucket, Delete={"Objects": batch}).get("Errors", []):
                raise ClientError({"Error": error}, "DeleteObjects")


def _uploads(record: Record) -> Iterator[Holding]:
    """An estimator's bundle may be the user's own, and is then not in a folder with the run's name."""
    assert record.request
    if uploaded_for(record.request) != record.run.name:
        return
    bundle = bundle_of(record.request)
    code, shared = _objects(record, bundle), bundle + shared_record.ENDING
    yield Holding("settings", shared, {shared: code.pop(shared)} if shared in code else {}, is_result=True)
    yield Holding("code", bundle, {uri: size for uri, size in code.items() if uri == bundle or uri.endswith(".stop")})
    folder = bundle.removesuffix("source/sourcedir.tar.gz")
    for name, uri in channels_of(record.request).items():
        # Release 43fb70c uploaded straight to the job's folder, where the user may have put data too.
        is_copy = re.search(r"/upload-\w{12}/$", folder) or not record.plan.channels.get(name, uri).startswith("s3://")
        if is_copy and uri == f"{folder}input/{name}/":
            yield Holding(f"copy of {name}", uri, _objects(record, uri))


def _checkpoints(record: Record, jobs: list[Job]) -> Iterator[Holding]:
    if not jobs:
        return
    # S3's times are whole seconds.
    place, began = _folder(record.run.checkpoint_dir), jobs[0]["CreationTime"].replace(microsecond=0)
    if not _has_named_checkpoints(record):
        yield Holding("checkpoints", place, _objects(record, place, began))
        return
    # A place that the user has named may hold anything, so only what looks like these jobs' own work is taken.
    files: dict[str, int] = {}
    for job in jobs:
        began = job["CreationTime"].replace(microsecond=0)
        saved = _objects(record, f"{place}checkpoint-", began, (job.get("TrainingEndTime") or began) + _SYNC_LAG)
        files |= {uri: size for uri, size in saved.items() if re.match(r"checkpoint-\d+/", uri.removeprefix(place))}
        files |= _objects(record, f"{place}{JOB_NOTES}/{job['TrainingJobName']}.")
    yield Holding("checkpoints", place, files)


def _results(record: Record, jobs: list[Job]) -> Iterator[Holding]:
    for job in jobs:
        for kind in ("model", "output"):
            uri = f"{_output_of(job)}{kind}.tar.gz"
            yield Holding(kind, uri, {key: size for key, size in _objects(record, uri).items() if key == uri}, True)
        if root := job.get("TensorBoardOutputConfig", {}).get("S3OutputPath"):
            uri = s3.job_place(root, job["TrainingJobName"], "tensorboard-output", "")
            yield Holding("TensorBoard", uri, _objects(record, uri), is_result=True)


def _uses_by_jobs(record: Record, own: list[Job], holdings: list[Holding], cloud: CloudJobs) -> Iterator[Use]:
    """A job that ended before this run began cannot have started from its files, but may share its checkpoints."""
    since = own[0]["CreationTime"] if own else datetime.fromisoformat(record.run.created or "")
    names = {job["TrainingJobName"] for job in own}
    folders = (_output_of(job).removesuffix("/output/") for job in own)
    ours = (*folders, *(each.place.rstrip("/") for each in holdings))
    for job in cloud.jobs(None if _has_named_checkpoints(record) else since):
        if job["TrainingJobName"] in names:
            continue
        # A setting that names the whole bucket says nothing about this run. A channel does, and is a plain prefix.
        named = _URI.findall(json.dumps([job.get("HyperParameters"), job.get("Environment")]))
        places = [uri for uri in named if uri.startswith(ours)] + list(channels_of(job).values())
        places += [_folder(job["CheckpointConfig"]["S3Uri"])] if job.get("CheckpointConfig") else []
        places = [place for place in places if any(each.is_touched_by(place) for each in holdings)]
        for place in [_output_of(job), *(places if places and not _is_cleaned(record, job) else [])]:
            yield Use(f"the job {job['TrainingJobName']}", place)


def _uses_by_models(cloud: CloudJobs) -> Iterator[Use]:
    """An endpoint reads its model's weights again whenever an instance starts."""
    for page in cloud.client.get_paginator("list_models").paginate():
        for name in (each["ModelName"] for each in page["Models"]):
            try:
                model = cloud.call(cloud.client.describe_model, name, "ModelName")
            except ClientError as error:
                if "Could not find" in str(error):
                    continue
                raise
            for uri in _URI.findall(json.dumps([model.get("PrimaryContainer"), model.get("Containers")])):
                yield Use(f"the endpoint's model {name}", uri)


def _is_cleaned(record: Record, job: Job) -> bool:
    """Without its bundle, a job that has ended can never be resumed."""
    has_ended = job["TrainingJobStatus"] in ENDED
    return bool(has_ended and uploaded_for(job) and s3_results.is_gone(record.plan.region, bundle_of(job)))


def _has_named_checkpoints(record: Record) -> bool:
    assert record.request
    usual = s3.job_place(record.request["OutputDataConfig"]["S3OutputPath"], record.run.name, "checkpoints", "")
    return bool(record.plan.sagemaker.checkpoint_s3_uri) or _folder(record.run.checkpoint_dir) != usual


def _output_of(job: Job) -> str:
    return s3.job_place(job["OutputDataConfig"]["S3OutputPath"], job["TrainingJobName"], "output", "")


def _folder(uri: str) -> str:
    return uri.rstrip("/") + "/"


def _objects(record: Record, uri: str, since: datetime | None = None, until: datetime | None = None) -> dict[str, int]:
    """The size of each object with this prefix that was written in that time."""
    (bucket, prefix), found = s3.split_uri(uri), {}
    client = clients.client("s3", record.plan.region)
    with contextlib.suppress(client.exceptions.NoSuchBucket):
        for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
            for each in page.get("Contents", []):
                if (since or each["LastModified"]) <= each["LastModified"] <= (until or each["LastModified"]):
                    found[f"s3://{bucket}/{each['Key']}"] = each["Size"]
    return found
