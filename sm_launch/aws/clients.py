"""Clients for AWS, and the one table of its errors in plain words."""

import contextlib
import os
import random
import shlex
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import NamedTuple, TypeVar

from botocore import exceptions
from botocore.client import BaseClient
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from sm_launch.errors import JobError, refusal

FIRST_PAUSE_SECONDS = 1.0
_MOST_PAUSE_SECONDS = 60.0
_T = TypeVar("_T")


class Fault(NamedTuple):
    """One kind of error. In its texts, {text} stands for AWS's own words and {login} for the command that logs in."""

    # Exception classes, and the beginnings of AWS's error codes. An answer to HEAD has only its status for a code.
    signs: tuple[type[Exception] | str, ...]
    fix: str = "Correct that and run again."
    cause: str = "{text}"
    # The cause in a note that a check was skipped, where it has to read the same for every service.
    brief: str = ""


_EXPIRED = Fault(
    ("ExpiredToken", "RequestExpired", "TokenRefreshRequired"),
    "Renew them (with SSO: `{login}`), and run this command again.",
    "your AWS credentials have expired",
    "your AWS credentials have expired",
)
_THROTTLED = Fault(
    ("Throttl", "TooManyRequests", "RequestLimit", "RequestThrottled", "SlowDown", "429"),
    "Try again in a minute.",
    "AWS is throttling this account's requests",
    "AWS is throttling requests",
)
_NO_NETWORK = Fault(
    (exceptions.ConnectionError, exceptions.HTTPClientError, futures.TimeoutError),
    "Check the network, any proxy and AWS_ENDPOINT_URL, and try again.",
    "AWS cannot be reached ({text})",
    "AWS did not answer",
)
_OF_AWS = Fault((), "Try again in a minute.", "AWS has a fault of its own: {text}")
_FAULTS = (
    Fault(
        (exceptions.SSOError, exceptions.TokenRetrievalError),
        "Run `{login}`, then this command again.",
        "your AWS SSO session has expired, or was never begun",
    ),
    _EXPIRED,
    Fault(
        (exceptions.NoCredentialsError,),
        "Set up AWS credentials, for example with `aws configure` or AWS_PROFILE.",
        "no AWS credentials were found",
        "no AWS credentials were found",
    ),
    Fault((exceptions.ProfileNotFound,), "Correct AWS_PROFILE; `aws configure list-profiles` lists them."),
    Fault(
        ("InvalidClientToken", "UnrecognizedClient", "InvalidAccessKey", "InvalidToken"),
        "Check AWS_PROFILE and the AWS_ keys, and that the region is enabled.",
        "AWS does not know your credentials",
        "AWS does not accept your credentials",
    ),
    Fault(
        ("SignatureDoesNot", "InvalidSignature", "RequestTimeTooSkewed"),
        "Check the secret key, and this machine's clock.",
        "AWS did not accept the request's signature",
        "AWS does not accept your credentials",
    ),
    Fault(
        (exceptions.PartialCredentialsError, exceptions.CredentialRetrievalError),
        "Correct your AWS credentials; `aws sts get-caller-identity` tries them.",
    ),
    _THROTTLED,
    _NO_NETWORK,
    # S3 throttles a HEAD with this status. It does not count as throttling, since the call may have taken effect.
    _OF_AWS._replace(signs=("503",), brief=_THROTTLED.brief),
    Fault(
        ("AccessDenied", "AllAccessDisabled", "Unauthorized", "403"),
        "Ask for that permission, or use another AWS profile.",
        brief="AWS denied access",
    ),
    Fault(
        ("ResourceLimitExceeded",),
        "Ask for more in Service Quotas, wait for other jobs, or choose another instance type.",
    ),
    Fault(("ResourceInUse",), "Choose another --name."),
    Fault(("NoSuchEntity",), "Check the role's name."),
    Fault(("NoSuchBucket",), "Create the bucket, or correct output_path."),
)


def aws_errors() -> tuple[type[Exception], ...]:
    """What a call can raise. boto3 is imported late in this module, since an offline check has no use for it."""
    from boto3.exceptions import Boto3Error

    # botocore raises a bare RuntimeError for credentials that are past their date.
    return BotoCoreError, ClientError, Boto3Error, RuntimeError


def client(service: str, region: str | None, retries: int = 5) -> BaseClient:
    import boto3

    config = Config(retries={"mode": "standard", "max_attempts": retries}, connect_timeout=5)
    try:
        return boto3.client(service, region_name=region, config=config)
    except ValueError as error:
        raise refusal(f"AWS cannot be asked: {error}.", "Check the region and AWS_ENDPOINT_URL.") from None


@contextlib.contextmanager
def refusing(outcome: str, kind: type[JobError] = JobError) -> Iterator[None]:
    try:
        yield
    except aws_errors() as error:
        if isinstance(error, RuntimeError) and fault_of(error) is not _EXPIRED:
            raise
        raise kind(*as_refusal(outcome, error).findings) from None


def as_refusal(outcome: str, error: Exception) -> JobError:
    cause, fix = explain(error)
    return refusal(f"{outcome}: {cause}.", fix)


def explain(error: Exception) -> tuple[str, str]:
    """What went wrong, and the fix."""
    text = str(error)
    if isinstance(error, ClientError):
        message = error.response.get("Error", {}).get("Message") or "no message"
        text = f"{message.rstrip('. ')} ({code(error)} from {error.operation_name})"
    profile = os.environ.get("AWS_PROFILE")
    login = "aws sso login" + (f" --profile {shlex.quote(profile)}" if profile else "")
    fault = fault_of(error)
    return fault.cause.format(text=text.rstrip(". ")), fault.fix.format(login=login)


def fault_of(error: Exception) -> Fault:
    is_stale = isinstance(error, RuntimeError) and "credentials are still expired" in str(error)
    # Earlier releases of botocore lack that class.
    if is_stale or type(error).__name__ == "LoginRefreshRequired":
        return _EXPIRED
    for fault in _FAULTS:
        if any(code(error).startswith(s) if isinstance(s, str) else isinstance(error, s) for s in fault.signs):
            return fault
    return _OF_AWS if _status(error) >= 500 else Fault(())


def code(error: Exception) -> str:
    return str(error.response.get("Error", {}).get("Code")) if isinstance(error, ClientError) else ""


def is_throttled(error: Exception) -> bool:
    return fault_of(error) is _THROTTLED


def is_passing(error: Exception) -> bool:
    """Whether the same call may well work later."""
    return fault_of(error) in (_THROTTLED, _NO_NETWORK) or _status(error) >= 500


def pause(failures: int) -> None:
    time.sleep(min(FIRST_PAUSE_SECONDS * 2 ** (failures - 1), _MOST_PAUSE_SECONDS) * random.uniform(0.5, 1))


def patiently(call: Callable[[], _T], say: Callable[[str], None] | None = None, following: bool = False) -> _T:
    """Outlast throttling. Someone who is ``following`` a job waits longer, and for a lost network too."""
    failures = 0
    while True:
        try:
            return call()
        except (BotoCoreError, ClientError) as error:
            failures += 1
            if not is_passing(error) or failures >= (20 if following else 6 if is_throttled(error) else 2):
                raise
            if say and failures == 3:
                say(f"sm-launch: {explain(error)[0]}. Trying again.")
            pause(failures)


def _status(error: Exception) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) if isinstance(error, ClientError) else 0
