"""SageMaker's verbs. Once a job is submitted, boto3 alone watches it, stops it and fetches its model."""

import contextlib
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from botocore.exceptions import BotoCoreError, ClientError

from sm_launch.aws import clients, s3
from sm_launch.backends import Unreachable
from sm_launch.backends.sagemaker.cloudwatch import LogReader
from sm_launch.backends.sagemaker.rendering import render as render
from sm_launch.backends.sagemaker.s3_results import finished_trials as finished_trials
from sm_launch.backends.sagemaker.s3_results import output_files as output_files
from sm_launch.backends.sagemaker.submission import restart as restart
from sm_launch.backends.sagemaker.submission import submit as submit
from sm_launch.backends.sagemaker.training_jobs import CloudJobs
from sm_launch.bundle import archives
from sm_launch.console import Console
from sm_launch.entry_points.host.job_state import stop_note
from sm_launch.entry_points.shared.unpacking import unpack
from sm_launch.errors import JobError, refusal
from sm_launch.plan import Plan
from sm_launch.runs.records import Record

POLL_SECONDS = 5.0
# The last lines can reach CloudWatch after the job has ended.
LOG_LAG_SECONDS = 2.0


def check(plan: Plan) -> None:
    if not plan.role:
        raise refusal("a job on SageMaker needs an execution role.", "Give --role, or set SAGEMAKER_ROLE.")
    if not plan.region:
        raise refusal("no AWS region is set.", "Give --region, or set AWS_DEFAULT_REGION.")


def detach(record: Record, console: Console) -> None:
    """The job needs nothing more from this machine."""
    if record.plan.output_dir:
        message = f"no one waits for the job, so its model will not be put in {record.plan.output_dir}"
        console.say(f"warning: {message}. Get it with `{record.command('fetch')} DIR`.")


def follow(record: Record, console: Console) -> None:
    """Print the job's status and log until it ends. Losing sight of it leaves it running, and ``InProgress``."""
    try:
        with clients.refusing(f"{record.run.name} cannot be followed any longer"):
            _watch(record, console.relay, console, needs_log=False)
    except JobError as error:
        console.warn(error)
    console.end_progress()
    if (record.run.status == "Completed" or record.diverged) and record.plan.output_dir:
        _hand_over(record, Path(record.plan.output_dir), console)


def log_end(record: Record) -> str:
    with contextlib.suppress(*clients.aws_errors()):
        client = clients.client("logs", record.plan.region, retries=0)
        return LogReader(client, record.job_name, lambda text: None, following=False).leaders_end()
    return ""


def refresh(record: Record) -> None:
    with clients.refusing(f"the status of {record.run.name} is not known", Unreachable):
        if not record.has_ended or record.jobs.is_still_warm:
            CloudJobs(record.plan.region).refresh(record)
        elif record.run.status != "Completed":
            CloudJobs(record.plan.region).follow_resumes(record)


def logs(record: Record, write: Callable[[bytes], None], console: Console, following: bool) -> None:
    with clients.refusing(f"the log of {record.run.name} cannot be read"):
        client = clients.client("logs", record.plan.region, retries=0)
        for name in record.jobs.earlier:
            LogReader(client, name, console.say, following=False).write_new(write, running=False)
        if following:
            _watch(record, write, console, needs_log=True)
        else:
            reader = LogReader(client, record.job_name, console.say, following=False)
            reader.write_new(write, running=record.run.status == "InProgress")


def stop(record: Record) -> None:
    with clients.refusing(f"{record.run.name} was not stopped"):
        cloud = CloudJobs(record.plan.region)
        if not record.jobs.confirmed:
            record.wait_for_submission()
            record.reload()
        try:
            cloud.call(cloud.client.stop_training_job, record.job_name)
        except ClientError as error:
            if clients.code(error) not in ("ValidationException", "ResourceNotFound"):
                raise
            cloud.refresh(record)
            if record.run.status == "InProgress" and record.run.stage != "Stopping":
                raise
        else:
            _leave_stop_note(record)


def _leave_stop_note(record: Record) -> None:
    """For a job whose role or network does not let it ask SageMaker. The stop holds whether or not this works."""
    assert record.request
    bundle = record.request["HyperParameters"].get("sagemaker_submit_directory", "").strip('"')
    if bundle.startswith("s3://"):
        bucket, key = stop_note(bundle, record.job_name)
        kms_key = record.request["OutputDataConfig"].get("KmsKeyId")
        encryption = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": kms_key} if kms_key else {}
        with contextlib.suppress(BotoCoreError, ClientError):
            clients.client("s3", record.plan.region, retries=0).put_object(Bucket=bucket, Key=key, **encryption)


def archive(record: Record, console: Console) -> Path | None:
    if record.archive.is_file():
        return record.archive
    bucket, key = s3.split_uri(record.run.model_dir)
    with clients.refusing(f"{record.run.model_dir} was not downloaded"):
        client = clients.client("s3", record.plan.region)
        try:
            size = client.head_object(Bucket=bucket, Key=key)["ContentLength"]
        except ClientError as error:
            if clients.code(error) in ("404", "NoSuchKey", "NoSuchBucket"):
                return None
            if clients.code(error) in ("400", "403"):
                # An answer to HEAD has no body to say why, be it expired credentials.
                client.get_object(Bucket=bucket, Key=key, Range="bytes=0-0")
            raise
        with console.transfer("downloading the model", size) as advance:
            # boto3 writes under another name, and renames the whole file.
            client.download_file(bucket, key, str(record.archive), Callback=advance)
    return record.archive


def _watch(record: Record, write: Callable[[bytes], None], console: Console, needs_log: bool) -> None:
    following = record.run.status == "InProgress"
    cloud = CloudJobs(record.plan.region, console.say, following)
    client = clients.client("logs", record.plan.region, retries=0)
    readers: dict[str, LogReader] = {}
    stage, warned = None, False

    def read(running: bool) -> int:
        nonlocal warned
        reader = readers.setdefault(record.job_name, LogReader(client, record.job_name, console.say, following))
        try:
            return reader.write_new(write, running)
        except ClientError as error:
            if needs_log:
                raise
            if not warned:
                warned = True
                console.say("warning: the log cannot be read: {}. {}".format(*clients.explain(error)))
            return 0

    while record.run.status == "InProgress":
        cloud.refresh(record)
        if record.run.status != "InProgress":
            break
        if record.run.stage != stage:
            stage = record.run.stage
            console.say(f"sm-launch: {stage}")
        read(running=True)
        time.sleep(POLL_SECONDS)
    read(running=False)
    # A job that was seen running has only just ended, so its last lines get longer to arrive.
    silences = 0
    while silences < (1 if stage is None else 3):
        time.sleep(LOG_LAG_SECONDS)
        silences = 0 if read(running=False) else silences + 1


def _hand_over(record: Record, output_dir: Path, console: Console) -> None:
    try:
        if not archive(record, console):
            raise FileNotFoundError(f"{record.run.model_dir} does not exist")
        with tempfile.TemporaryDirectory(dir=record.folder) as scratch:
            unpack(record.archive, model := Path(scratch, "model"))
            console.say(f"The model was downloaded to {archives.hand_over(model, output_dir, record.run.name)}")
    except (JobError, OSError, tarfile.TarError) as error:
        cause = error.findings[0].message if isinstance(error, JobError) else f"{error}."
        console.say(f"warning: the model was not put in {output_dir}: {cause} Try `{record.command('fetch')} DIR`.")
