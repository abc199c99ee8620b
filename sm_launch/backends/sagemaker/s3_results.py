"""Reading the small files that a job has left in S3."""

import contextlib
import io
import tarfile

from botocore.exceptions import ClientError

from sm_launch.aws import clients, s3
from sm_launch.backends import Unreachable
from sm_launch.entry_points.host.launcher_log import MOST_REASON
from sm_launch.entry_points.shared.folders import JOB_NOTES
from sm_launch.entry_points.shared.wording import printable
from sm_launch.entry_points.trials.trial_results import RESULTS
from sm_launch.runs.finished_trials import MOST_BYTES, Trial, parse
from sm_launch.runs.records import Record

MOST_OUTPUT_BYTES = 64 << 20


def output_files(record: Record, names: tuple[str, ...], most_bytes: int) -> dict[str, bytes]:
    """The start of each of these files that the latest job left in its output folder."""
    output = record.run.output_dir
    if not output.endswith(".tar.gz"):
        return {
            name: data
            for name in names
            if (data := read(record.plan.region, f"{output.rstrip('/')}/{name}", most_bytes))
        }
    packed, found = read(record.plan.region, output, MOST_OUTPUT_BYTES), {}
    # An archive that was cut off still gives the files before the cut.
    with contextlib.suppress(tarfile.TarError, EOFError), tarfile.open(fileobj=io.BytesIO(packed), mode="r|gz") as tar:
        for member in tar:
            name = member.name.removeprefix("./")
            if name in names and member.isfile() and (file := tar.extractfile(member)):
                found[name] = file.read(most_bytes)
    return found


def finished_trials(record: Record, has_ended: bool = False) -> list[Trial]:
    """The copy among the checkpoints is there while the job runs, and may lag behind the output's when it has ended."""
    if not record.plan.trials:
        return []
    kept = f"{record.run.checkpoint_dir.rstrip('/')}/{RESULTS}"
    found = parse(read(record.plan.region, kept, MOST_BYTES), record.plan)
    if (has_ended or record.run.status != "InProgress") and len(found) < len(record.plan.trials.seeds):
        final = output_files(record, (RESULTS,), MOST_BYTES).get(RESULTS, b"")
        return max(found, parse(final, record.plan), key=len)
    return found


def stop_reason(record: Record) -> str:
    """What the latest job said as it saved and stopped. Empty if it did not, or if that cannot be read."""
    uri = f"{record.run.checkpoint_dir.rstrip('/')}/{JOB_NOTES}/{record.job_name}.stopped"
    try:
        return printable(read(record.plan.region, uri, MOST_REASON).decode(errors="replace"))
    except Unreachable:
        return ""


def is_gone(region: str | None, uri: str) -> bool:
    """Only S3's word that there is no such object counts. A job's role may read what these credentials may not."""
    bucket, key = s3.split_uri(uri)
    try:
        clients.client("s3", region).get_object(Bucket=bucket, Key=key, Range="bytes=0-0")["Body"].close()
    except ClientError as error:
        return clients.code(error) == "NoSuchKey"
    return False


def read(region: str | None, uri: str, most_bytes: int) -> bytes:
    bucket, key = s3.split_uri(uri)
    with clients.refusing(f"{uri} was not read", Unreachable):
        try:
            with clients.client("s3", region).get_object(Bucket=bucket, Key=key)["Body"] as body:
                return bytes(body.read(most_bytes))
        except ClientError as error:
            if clients.code(error) in ("NoSuchKey", "NoSuchBucket"):
                return b""
            raise
