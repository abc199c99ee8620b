"""Names of runs, training jobs, roles and regions."""

import os
import re
import time

MOST_LENGTH = 63
# As a bare name or an ARN, with or without a path. Anything else is refused offline.
ROLE = re.compile(r"(arn:aws[a-z-]*:iam::(?P<account>\d{12}):role/([\w+=,.@/-]*/)?)?(?P<name>[\w+=,.@-]+)")
ROLE_FIX = "Give its name, or an ARN such as arn:aws:iam::123456789012:role/SageMakerRole."


def is_job_name(name: str) -> bool:
    return len(name) <= MOST_LENGTH and bool(re.fullmatch(r"[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?", name))


def is_run_name(name: str) -> bool:
    """Whether the name can be a folder's, everywhere."""
    return name.isprintable() and len(name.encode()) <= 200 and bool(re.fullmatch(r"[^./\\ -][^/\\]*", name))


def is_region(name: str) -> bool:
    return bool(re.fullmatch(r"[a-z]+(-[a-z]+)+-\d+", name))


def tidy(text: str) -> str:
    """The nearest valid job name."""
    return re.sub(r"[^a-zA-Z0-9]+", "-", text).strip("-")[:MOST_LENGTH].rstrip("-") or "job"


def new_stamp() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(3).hex()}"


def stamped(base: str, stamp: str) -> str:
    return f"{tidy(base)[: MOST_LENGTH - len(stamp) - 1].rstrip('-')}-{stamp}"


def unstamped(name: str) -> str:
    return re.sub(r"-\d{8}-\d{6}-[0-9a-f]{6}$", "", name)
