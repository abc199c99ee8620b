"""Whether a job's places in S3 are there, in its region, and how much they hold."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from botocore.exceptions import ClientError, ParamValidationError

from sm_launch.aws import probes
from sm_launch.errors import Finding


class Place(NamedTuple):
    uri: str
    # How a message names it.
    what: str
    is_input: bool

    @property
    def bucket(self) -> str:
        return self.uri.removeprefix("s3://").partition("/")[0]

    @property
    def prefix(self) -> str:
        return self.uri.removeprefix("s3://").partition("/")[2]


class Contents(NamedTuple):
    findings: list[Finding]
    size: int = 0
    is_whole: bool = True


def of_region(s3: Any, place: Place, region: str) -> list[Finding]:
    try:
        answer = s3.head_bucket(Bucket=place.bucket)
    except ParamValidationError:  # no bucket's name, which the check of its data reports
        return []
    except ClientError as error:
        if error.response["Error"].get("Code") in ("404", "NoSuchBucket"):
            return _of_missing_bucket(place, region)
        # S3 names the region even to one whom it denies.
        if not _region_in(answer := error.response):
            raise
    if _region_in(answer) in (None, region):
        return []
    message = f"{place.what} is in the bucket {place.bucket} in {_region_in(answer)}, and the job is in {region}."
    fix = f"Use a bucket in {region}, or add --region {_region_in(answer)}."
    return [Finding("error", message, fix, "bucket-region")]


def contents(s3: Any, place: Place, needs_size: bool) -> Contents:
    """As for SageMaker, the prefix is plain text. The size is of what could be listed in time."""

    def wrong(problem: str, fix: str) -> Contents:
        return Contents([Finding("error", f"{place.what}{problem}.", fix, "data")])

    look = f"Check the location: `aws s3 ls s3://{place.bucket}/{place.prefix.rstrip('/').rpartition('/')[0]}"
    look = look.rstrip("/") + "/` shows what is beside it."
    size, count, has_time = 0, 0, probes.time_left()
    try:
        for page in s3.get_paginator("list_objects_v2").paginate(Bucket=place.bucket, Prefix=place.prefix):
            rows = page.get("Contents", [])
            size, count = size + sum(row["Size"] for row in rows), count + len(rows)
            if page.get("IsTruncated") and ((size and not needs_size) or not has_time()):
                return Contents([], size, is_whole=False)
    except ParamValidationError:
        return wrong(f" is {place.uri}, which names no bucket", "Give an S3 location such as s3://bucket/prefix.")
    except s3.exceptions.NoSuchBucket:
        return wrong(f" is not at {place.uri}: there is no bucket {place.bucket}", "Check the bucket's name.")
    if size:
        return Contents([], size)
    return wrong(f", {place.uri}, is empty" if count else f" is not at {place.uri}: there are no files", look)


def _of_missing_bucket(place: Place, region: str) -> list[Finding]:
    # The SDK makes its default bucket when it is first needed.
    if place.is_input or re.fullmatch(rf"sagemaker-{region}-\d{{12}}", place.bucket):
        return []
    fix = f"Correct it, or create it: `aws s3 mb s3://{place.bucket} --region {region}`."
    return [
        Finding("error", f"{place.what} is in the bucket {place.bucket}, which does not exist.", fix, "bucket-region")
    ]


def _region_in(answer: Any) -> str | None:
    return answer.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("x-amz-bucket-region") or None
