"""Whether a job's places in S3 are there, in its region, and how much they hold."""

from typing import NamedTuple

from botocore.client import BaseClient
from botocore.exceptions import ClientError, ParamValidationError

from sm_launch.aws import clients, probes
from sm_launch.aws.s3 import default_owner, split_uri
from sm_launch.errors import Finding


class Place(NamedTuple):
    uri: str
    # How a message names it.
    what: str
    is_input: bool


class Contents(NamedTuple):
    findings: list[Finding]
    size: int = 0
    is_whole: bool = True


def of_region(s3: BaseClient, place: Place, region: str) -> list[Finding]:
    bucket, _ = split_uri(place.uri)
    try:
        actual = _region_in(s3.head_bucket(Bucket=bucket))
    except ParamValidationError:
        # This is no bucket's name, which the check of the data reports.
        return []
    except ClientError as error:
        if clients.code(error) in ("404", "NoSuchBucket"):
            # The SDK makes its default bucket when it is first needed.
            if place.is_input or default_owner(bucket, region):
                return []
            message = f"{place.what} is in the bucket {bucket}, which does not exist."
            fix = f"Correct it, or create it: `aws s3 mb s3://{bucket} --region {region}`."
            return [Finding("error", message, fix, "bucket-region")]
        # S3 names the region even when it denies access.
        if not (actual := _region_in(error.response)):
            raise
    if actual in (None, region):
        return []
    message = f"{place.what} is in the bucket {bucket} in {actual}, and the job is in {region}."
    return [Finding("error", message, f"Use a bucket in {region}, or add --region {actual}.", "bucket-region")]


def contents(s3: BaseClient, place: Place, needs_size: bool) -> Contents:
    """Like SageMaker, this takes every key that begins with the prefix. The size is of what was listed in time."""

    def wrong(problem: str, fix: str) -> Contents:
        return Contents([Finding("error", f"{place.what}{problem}.", fix, "data")])

    bucket, prefix = split_uri(place.uri)
    look = f"Check the location: `aws s3 ls s3://{bucket}/{prefix.rstrip('/').rpartition('/')[0]}"
    look = look.rstrip("/") + "/` shows what is beside it."
    size, count, has_time = 0, 0, probes.time_left()
    try:
        for page in s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
            rows = page.get("Contents", [])
            size, count = size + sum(row["Size"] for row in rows), count + len(rows)
            if page.get("IsTruncated") and ((size and not needs_size) or not has_time()):
                return Contents([], size, is_whole=False)
    except ParamValidationError:
        return wrong(f" is {place.uri}, which names no bucket", "Give an S3 location such as s3://bucket/prefix.")
    except s3.exceptions.NoSuchBucket:
        return wrong(f" is not at {place.uri}: there is no bucket {bucket}", "Check the bucket's name.")
    if size:
        return Contents([], size)
    return wrong(f", {place.uri}, is empty" if count else f" is not at {place.uri}: there are no files", look)


def _region_in(answer: dict[str, dict[str, dict[str, str]]]) -> str | None:
    return answer.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("x-amz-bucket-region") or None
