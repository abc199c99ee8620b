"""Clients for AWS, and its errors in plain words."""

from __future__ import annotations

import contextlib
import os
import random
import shlex
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import boto3
from boto3.exceptions import Boto3Error
from botocore import exceptions
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from sm_launch.errors import JobError, refusal

FIRST_PAUSE_SECONDS = 1.0
_MOST_PAUSE_SECONDS = 60.0
_T = TypeVar("_T")
_THROTTLED = ("Throttl", "TooManyRequests", "RequestLimitExceeded", "RequestThrottled", "SlowDown")
_EXPIRED = ("ExpiredToken", "RequestExpired", "TokenRefreshRequired")
_UNKNOWN_KEY = ("InvalidClientTokenId", "UnrecognizedClient", "InvalidAccessKeyId", "InvalidToken")
_BAD_SIGNATURE = ("SignatureDoesNotMatch", "InvalidSignature", "RequestTimeTooSkewed")
_NO_NETWORK = (exceptions.ConnectionError, exceptions.HTTPClientError)
_FIXES = {
    "ResourceLimitExceeded": "Ask for more in Service Quotas, wait for other jobs, or choose another instance type.",
    "ResourceInUse": "Choose another --name.",
    "AccessDenied": "Ask for that permission, or use another AWS profile.",
    "403": "Ask for that permission, or use another AWS profile.",
    "NoSuchEntity": "Check the role's name.",
    "NoSuchBucket": "Create the bucket, or correct output_path.",
}


def client(service: str, region: str | None, retries: int = 5) -> Any:
    config = Config(retries={"mode": "standard", "max_attempts": retries}, connect_timeout=5)
    try:
        return boto3.client(service, region_name=region, config=config)
    except ValueError as error:
        raise refusal(f"AWS cannot be asked: {error}.", "Check the region and AWS_ENDPOINT_URL.") from None


@contextlib.contextmanager
def refusing(outcome: str, kind: type[JobError] = JobError) -> Iterator[None]:
    try:
        yield
    except (BotoCoreError, ClientError, Boto3Error, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _has_expired(error):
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
    text = text.rstrip(". ")
    profile = os.environ.get("AWS_PROFILE")
    login = "aws sso login" + (f" --profile {shlex.quote(profile)}" if profile else "")
    if isinstance(error, exceptions.SSOError | exceptions.TokenRetrievalError):
        return "your AWS SSO session has expired, or was never begun", f"Run `{login}`, then this command again."
    if _has_expired(error):
        return "your AWS credentials have expired", f"Renew them (with SSO: `{login}`), and run this command again."
    if isinstance(error, exceptions.NoCredentialsError):
        return (
            "no AWS credentials were found",
            "Set up AWS credentials, for example with `aws configure` or AWS_PROFILE.",
        )
    if isinstance(error, exceptions.ProfileNotFound):
        return text, "Correct AWS_PROFILE; `aws configure list-profiles` lists them."
    if code(error).startswith(_UNKNOWN_KEY):
        return (
            "AWS does not know your credentials",
            "Check AWS_PROFILE and the AWS_ keys, and that the region is enabled.",
        )
    if code(error).startswith(_BAD_SIGNATURE):
        return "AWS did not accept the request's signature", "Check the secret key, and this machine's clock."
    if isinstance(error, exceptions.PartialCredentialsError | exceptions.CredentialRetrievalError):
        return text, "Correct your AWS credentials; `aws sts get-caller-identity` tries them."
    if is_throttled(error):
        return "AWS is throttling this account's requests", "Try again in a minute."
    if isinstance(error, _NO_NETWORK):
        return f"AWS cannot be reached ({text})", "Check the network, any proxy and AWS_ENDPOINT_URL, and try again."
    if is_passing(error):
        return f"AWS has a fault of its own: {text}", "Try again in a minute."
    return text, next(
        (fix for key, fix in _FIXES.items() if code(error).startswith(key)), "Correct that and run again."
    )


def code(error: Exception) -> str:
    return str(error.response.get("Error", {}).get("Code")) if isinstance(error, ClientError) else ""


def is_throttled(error: Exception) -> bool:
    return code(error).startswith(_THROTTLED)


def is_passing(error: Exception) -> bool:
    """Whether the same call may well work later."""
    status = (
        error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) if isinstance(error, ClientError) else 0
    )
    return is_throttled(error) or isinstance(error, _NO_NETWORK) or status >= 500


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


def _has_expired(error: Exception) -> bool:
    # botocore raises a bare RuntimeError for credentials that are past their date.
    stale = isinstance(error, RuntimeError) and "credentials are still expired" in str(error)
    return stale or code(error).startswith(_EXPIRED) or type(error).__name__ == "LoginRefreshRequired"
