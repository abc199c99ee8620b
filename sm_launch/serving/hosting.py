"""Making, watching and removing one deployment's parts in AWS."""

import contextlib
import functools
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from boto3.exceptions import Boto3Error
from botocore.client import BaseClient
from botocore.exceptions import ClientError

from sm_launch.aws import clients, s3
from sm_launch.console import Console
from sm_launch.errors import JobError, refusal
from sm_launch.serving.endpoint_record import Deployment, Part, everything

POLL_SECONDS = 5.0
# SageMaker deletes no endpoint while it is in one of these states.
BUSY = ("Creating", "Updating", "SystemUpdating", "RollingBack")
MOST_FAILED_POLLS = 12
_ENDPOINTS = ("trial", "endpoint")


class State(NamedTuple):
    """An endpoint as SageMaker describes it."""

    name: str
    status: str
    configuration: str
    failure_reason: str | None
    # In seconds since the epoch.
    created: float


def account(region: str) -> str:
    return str(clients.client("sts", region).get_caller_identity()["Account"])


def look_up(sagemaker: BaseClient, endpoint: str) -> State | None:
    try:
        found = sagemaker.describe_endpoint(EndpointName=endpoint)
        status, created = found["EndpointStatus"], found["CreationTime"].timestamp()
        return State(endpoint, status, found["EndpointConfigName"], found.get("FailureReason"), created)
    except ClientError as error:
        if _is_absent(error):
            return None
        raise


def deletion(endpoint: str, region: str | None) -> str:
    """The command for an endpoint that is not ours to remove."""
    return f"aws sagemaker delete-endpoint --region {region} --endpoint-name {endpoint}"


class Hosting:
    def __init__(self, deployment: Deployment, console: Console) -> None:
        self.deployment, self._console = deployment, console
        self._sagemaker = clients.client("sagemaker", deployment.region)

    @functools.cached_property
    def _s3(self) -> BaseClient:
        return clients.client("s3", self.deployment.region)

    def refuse_another_account(self) -> None:
        """In another account nothing would be found, and the endpoint would be forgotten while it is still billed."""
        deployment, now = self.deployment, account(self.deployment.region)
        if now != deployment.account:
            message = f"{deployment.run} was deployed in the account {deployment.account}, and this is {now}."
            raise refusal(message, "Use that account's AWS profile.")

    def named(self, name: str | None = None) -> State | None:
        """The endpoint that has this name, or else the deployment's, whoever made it."""
        return look_up(self._sagemaker, name or self.deployment.endpoint)

    def is_superseded(self, endpoint: State) -> bool:
        """Whether the endpoint is another recorded deployment's: by an update, or since this one's own was removed."""
        return endpoint.configuration in (each.name for each in everything() if each.name != self.deployment.name)

    def settled(self, name: str, passing: tuple[str, ...] = BUSY) -> State | None:
        """Wait until the endpoint is in none of these states."""
        failures = 0
        while True:
            try:
                found, failures = self.named(name), 0
                if not found or found.status not in passing:
                    return found
            except clients.aws_errors():
                failures += 1
                if failures >= MOST_FAILED_POLLS:
                    raise
            time.sleep(POLL_SECONDS)

    def upload(self, archive: Path, kms_key: str | None, is_default_bucket: bool) -> None:
        deployment = self.deployment
        extra = s3.upload_arguments(kms_key, deployment.account if is_default_bucket else None)
        if is_default_bucket:
            self._make_bucket()
        deployment.add("archive")
        try:
            with self._console.transfer("uploading the model", archive.stat().st_size) as advance:
                self._s3.upload_file(str(archive), *s3.split_uri(deployment.model_data), extra, advance)
        except Boto3Error as error:
            cause = error.__context__ if isinstance(error.__context__, ClientError) else error
            if not clients.is_passing(cause):
                # S3 refused it, and may well refuse to delete it too.
                deployment.drop("archive")
            raise cause from None

    def create(self, requests: dict[str, dict[str, object]]) -> None:
        self._make("model", self._sagemaker.create_model, requests["CreateModel"])
        self._make("configuration", self._sagemaker.create_endpoint_config, requests["CreateEndpointConfig"])
        part: Part = "trial" if self.deployment.replaces else "endpoint"
        self._make(part, self._sagemaker.create_endpoint, requests["CreateEndpoint"])

    def take_over(self) -> None:
        """Begin the update of the predecessor's endpoint."""
        self._make("endpoint", self.point_at, {"configuration": self.deployment.name})

    def point_at(self, configuration: str) -> None:
        # An endpoint that has been scaled out keeps its count of instances.
        self._sagemaker.update_endpoint(
            EndpointName=self.deployment.endpoint, EndpointConfigName=configuration, RetainAllVariantProperties=True
        )

    def remove(self, only: Part | None = None) -> bool:
        """Remove every part, the last made first. Says what is left, and returns whether nothing is."""
        deployment, cause = self.deployment, ""
        wanted = [part for part in reversed(deployment.parts) if only in (None, part)]
        with contextlib.suppress(KeyboardInterrupt):
            for part in wanted:
                try:
                    if self._delete(part):
                        self._console.say(f"Removed {deployment.describe(part)}.")
                except JobError as error:
                    cause = f"{error}\n"
                    break
                except clients.aws_errors() as error:
                    if not _is_absent(error):
                        refused = clients.as_refusal(f"{deployment.describe(part)} was not removed", error)
                        cause = cause or f"{refused}\n"
                        # An endpoint that stays needs the rest.
                        if part in _ENDPOINTS:
                            break
                        continue
                deployment.drop(part)
        left = [part for part in wanted if part in deployment.parts]
        if left:
            listed = ", ".join(map(deployment.describe, left))
            billed = " The endpoint is billed for as long as it runs." if left[0] in _ENDPOINTS else ""
            self._console.say(f"{cause}Left in {deployment.region}: {listed}.{billed} To remove: {deployment.undeploy}")
        return not left

    def _make(self, part: Part, call: Callable[..., object], request: Mapping[str, object]) -> None:
        # The record comes first, so that nothing is ever without one.
        self.deployment.add(part)
        try:
            call(**request)
        except ClientError as error:
            answer = error.response["ResponseMetadata"]
            if not answer.get("RetryAttempts") and answer.get("HTTPStatusCode", 400) < 500:
                self.deployment.drop(part)
            # On a retry, what has the name may be what the first attempt made.
            elif "already exist" in str(error) and (part != "endpoint" or self._has_endpoint()):
                return
            raise

    def _has_endpoint(self) -> bool:
        found = self.named()
        return bool(found and found.configuration == self.deployment.name)

    def _make_bucket(self) -> None:
        deployment = self.deployment
        try:
            self._s3.head_bucket(Bucket=deployment.bucket, ExpectedBucketOwner=deployment.account)
        except ClientError as error:
            if clients.code(error) != "404":
                # A user who may not list the bucket may still be allowed to upload to it.
                return
            place = {"CreateBucketConfiguration": {"LocationConstraint": deployment.region}}
            request = {"Bucket": deployment.bucket, **({} if deployment.region == "us-east-1" else place)}
            self._make("bucket", self._s3.create_bucket, request)

    def _delete(self, part: Part) -> bool:
        deployment = self.deployment
        if part in _ENDPOINTS:
            return self._delete_endpoint(deployment.name if part == "trial" else deployment.endpoint)
        if part == "configuration":
            self._sagemaker.delete_endpoint_config(EndpointConfigName=deployment.name)
        elif part == "model":
            self._sagemaker.delete_model(ModelName=deployment.name)
        elif part == "archive":
            self._s3.delete_object(Bucket=deployment.bucket, Key=s3.split_uri(deployment.model_data)[1])
        elif "archive" in deployment.parts:
            return False
        else:
            try:
                self._s3.delete_bucket(Bucket=deployment.bucket)
            except ClientError as error:
                # Other jobs have come to use it, or it is for an administrator to remove. It costs nothing.
                if clients.code(error) not in ("BucketNotEmpty", "AccessDenied"):
                    raise
                self._console.say(f"The bucket {deployment.bucket} stays ({clients.code(error)}).")
                return False
        return True

    def _delete_endpoint(self, name: str) -> bool:
        found = self.named(name)
        if not found:
            return False
        # Until an update is over, the endpoint is described with the configuration that it had before.
        if found.status in BUSY and (self.deployment.replaces or found.configuration == self.deployment.name):
            self._console.say(
                f"The endpoint {name} is {found.status}, and SageMaker cannot delete it until that is "
                "over. Waiting for that; Ctrl-C leaves it."
            )
            self.settled(name)
            return self._delete_endpoint(name)
        if self.is_superseded(found):
            self._console.say(f"The endpoint {name} serves another model than this one, and stays.")
            return False
        if found.configuration != self.deployment.name:
            raise refusal(
                f"the endpoint {name} has a configuration that this deploy did not make, so it was not removed.",
                f"If it is yours, first run `{deletion(name, self.deployment.region)}`. "
                f"If it is someone else's, delete {self.deployment.file} to forget it.",
            )
        if found.status != "Deleting":
            self._sagemaker.delete_endpoint(EndpointName=name)
        stayed = self.settled(name, (*BUSY, "Deleting"))
        if stayed and stayed.configuration == self.deployment.name:
            reason = (stayed.failure_reason or "no reason is given").rstrip(". ")
            message = f"SageMaker did not delete the endpoint {name}, which is {stayed.status}: {reason}."
            raise refusal(message, "Mend that, and try again.")
        return True


def _is_absent(error: Exception) -> bool:
    if clients.code(error).startswith("Validation"):
        return "Could not find" in str(error)
    return clients.code(error) in ("ResourceNotFound", "NoSuchBucket", "NoSuchKey")
