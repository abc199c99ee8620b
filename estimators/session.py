"""SDK sessions: one that keeps every call on the configured endpoint, and one that only records a request."""

import copy
from types import SimpleNamespace
from typing import Any

import boto3
import botocore.session
from botocore.client import BaseClient
from botocore.model import OperationModel
from jsonschema import ValidationError

from sm_launch.aws import s3
from sm_launch.errors import refusal
from sm_launch.estimators import private_names
from sm_launch.estimators.sdk import CHANGE_TO_V2, major_version, sdk_module

_SdkSession: Any = sdk_module("session").Session
private_names.validate_defaults_once(major_version())


class _BotoSession(boto3.Session):
    def client(self, service_name: str, *args: object, **keywords: object) -> BaseClient:
        # The SDK spells out STS's public address, which would outrank AWS_ENDPOINT_URL. boto3 finds the same one.
        if service_name == "sts":
            keywords.pop("endpoint_url", None)
        return super().client(service_name, *args, **keywords)


class Session(_SdkSession):
    sagemaker_config: dict[str, Any]

    def __init__(self, boto_session: boto3.Session, **clients: object) -> None:
        try:
            super().__init__(boto_session, **clients)
        except (ValueError, ValidationError) as error:
            problem = str(error).splitlines()[0]
            fix = "Check AWS_ENDPOINT_URL." if "endpoint" in problem else "Check its defaults file."
            raise refusal(f"the SageMaker SDK cannot start: {problem}.", fix) from None
        # The SDK's telemetry goes straight to an AWS address with the account id. It is off unless asked for.
        settings = self.sagemaker_config
        settings.setdefault("SchemaVersion", "1.0")
        for key in ("SageMaker", "PythonSDK", "Modules"):
            settings = settings.setdefault(key, {})
        settings.setdefault("TelemetryOptOut", True)
        # The SDK has checked the rest, as it loaded it.
        private_names.valid_defaults.add(repr(self.sagemaker_config))


def _refuse_call(model: OperationModel, **_: object) -> None:
    message = f"this release of the SageMaker SDK calls AWS ({model.name}) to make a request."
    raise refusal(message, f"Change to v2: {CHANGE_TO_V2}")


class RecordingSession(Session):
    """For making a request. It never looks for credentials or calls AWS, and keeps what v2's ``fit`` would send."""

    def __init__(self, region: str, account: str, defaults: dict[str, Any] | None) -> None:
        self.request: dict[str, Any] = {}
        recorder = SimpleNamespace(create_training_job=self.request.update)
        # Each client takes a while to make, and a request needs none of these.
        unused = {f"sagemaker_{part}_client": object() for part in ("runtime", "featurestore_runtime", "metrics")}
        offline = boto3.Session("unused", "unused", region_name=region)
        offline.events.register("before-call", _refuse_call)
        super().__init__(offline, sagemaker_client=recorder, **unused)
        own = self.sagemaker_config["SageMaker"]["PythonSDK"]["Modules"].get("Session", {})
        self._bucket = own.get("DefaultS3Bucket") or s3.default_bucket(region, account)
        self.sagemaker_config = copy.deepcopy(defaults or self.sagemaker_config)
        self.sagemaker_config.setdefault("SageMaker", {})["PythonSDK"] = {"Modules": {"TelemetryOptOut": True}}
        self._account = account

    def default_bucket(self) -> str:
        return self._bucket

    def expand_role(self, role: str) -> str:
        return role if "/" in role else f"arn:aws:iam::{self._account}:role/{role}"


def make_session(region: str | None) -> Session:
    """A session with the credentials that boto3's default session has, or would have."""
    default = boto3.DEFAULT_SESSION
    region = region or (default.region_name if default else None)
    if region is None:
        raise refusal("no AWS region is set.", "Give --region (or region=), or set AWS_DEFAULT_REGION.")
    if default and default.region_name == region:
        session = copy.copy(default)
        session.__class__ = _BotoSession
    else:
        core = botocore.session.Session()
        if default:
            core.register_component("credential_provider", SimpleNamespace(load_credentials=default.get_credentials))
        session = _BotoSession(region_name=region, botocore_session=core)
    return Session(session)
