"""The requests that make a run's endpoint. Nothing here contacts AWS."""

import contextlib
import posixpath
import re
from dataclasses import dataclass
from typing import NamedTuple

from sm_launch import names
from sm_launch.aws import configuration, s3
from sm_launch.catalog import images
from sm_launch.catalog.endpoint_sizes import EndpointSize, endpoint_size
from sm_launch.errors import JobError, refusal, suggestion
from sm_launch.estimators.sdk import image_uri
from sm_launch.runs.records import Record
from sm_launch.serving.archive_check import Contents
from sm_launch.serving.endpoint_record import Deployment, training_of

_CODE = "/opt/ml/model/code"
# Graviton, Inferentia, Trainium and Gaudi need images of their own.
_OTHER_CHIPS = re.compile(r"ml\.([cmr]\dg|inf|trn|dl1|p6e-gb)")


@dataclass(frozen=True)
class Wishes:
    """The flags of ``deploy``."""

    instance: str | None = None
    role: str | None = None
    region: str | None = None
    name: str | None = None
    subnets: tuple[str, ...] = ()


class JobSettings(NamedTuple):
    """What an endpoint takes over from the job that trained its model."""

    role: str | None
    vpc: dict[str, list[str]] | None
    tags: object
    output_key: str | None
    volume_key: str | None
    is_isolated: bool = False


@dataclass(frozen=True)
class Proposal:
    """A deployment as it is decided before AWS has been asked for the account."""

    record: Record
    contents: Contents
    endpoint: str
    size: EndpointSize
    image: images.Image
    role: str
    region: str
    job: JobSettings
    # The deployment whose endpoint is to be updated.
    predecessor: Deployment | None

    @property
    def instance(self) -> str:
        return self.size.instance

    @property
    def uploads(self) -> bool:
        """An endpoint reads its archive from S3 in its own region."""
        return not (self.record.plan.traits.keeps_files_in_s3 and self.region == self.record.plan.region)

    @property
    def output_path(self) -> str | None:
        """The job's own place in S3, if the endpoint can use it."""
        plan = self.record.plan
        return plan.sagemaker.output_path if plan.region in (None, self.region) else None

    def deployment(self, account: str, usd_per_hour: float | None) -> Deployment:
        run = self.record.run
        name = names.stamped(names.unstamped(self.endpoint), names.new_stamp())
        root = self.output_path or f"s3://{s3.default_bucket(self.region, account)}"
        model_data = posixpath.join(root, name, "model.tar.gz") if self.uploads else run.model_dir
        image = image_uri(self.image, self.region, self.instance, "inference")
        place = account, self.region, self.endpoint, name
        return Deployment(
            run.name,
            *place,
            self.instance,
            image,
            model_data,
            usd_per_hour,
            trained=training_of(self.record),
            source=run.model_dir if self.record.scratch else None,
            is_unproven=True,
            takes=None if self.contents.loading == "unknown" else self.contents.model.takes,
            startup_seconds=self.size.startup_seconds,
            replaces=self.predecessor.name if self.predecessor else None,
        )

    def requests(self, deployment: Deployment, role: str) -> dict[str, dict[str, object]]:
        environment = {
            "SAGEMAKER_PROGRAM": self.contents.program,
            "SAGEMAKER_SUBMIT_DIRECTORY": _CODE,
            "SAGEMAKER_CONTAINER_LOG_LEVEL": "20",
            "SAGEMAKER_REGION": self.region,
            **self.size.environment,
        }
        if self.contents.extra_path:
            environment["PYTHONPATH"] = f"{_CODE}/{self.contents.extra_path}"
        container = {"Image": deployment.image, "ModelDataUrl": deployment.model_data, "Environment": environment}
        variant = {
            "VariantName": "AllTraffic",
            "ModelName": deployment.name,
            "InstanceType": self.instance,
            "InitialInstanceCount": 1,
            "ModelDataDownloadTimeoutInSeconds": self.size.download_seconds,
            "ContainerStartupHealthCheckTimeoutInSeconds": self.size.startup_seconds,
            "VolumeSizeInGB": self.size.volume_gb,
            "InferenceAmiVersion": self.size.ami,
        }
        first_endpoint = deployment.name if self.predecessor else self.endpoint
        requests: dict[str, dict[str, object]] = {
            "CreateModel": {
                "ModelName": deployment.name,
                "ExecutionRoleArn": role,
                "PrimaryContainer": container,
                "VpcConfig": self.job.vpc,
                "EnableNetworkIsolation": self.job.is_isolated,
            },
            "CreateEndpointConfig": {
                "EndpointConfigName": deployment.name,
                "ProductionVariants": [{key: value for key, value in variant.items() if value}],
                "KmsKeyId": self.job.volume_key,
            },
            "CreateEndpoint": {"EndpointName": first_endpoint, "EndpointConfigName": deployment.name},
        }
        return {
            operation: {key: value for key, value in {**request, "Tags": self.job.tags}.items() if value}
            for operation, request in requests.items()
        }


def propose(record: Record, contents: Contents, wishes: Wishes, predecessor: Deployment | None = None) -> Proposal:
    plan, job = record.plan, _job_settings(record)
    version = contents.model.saved_by or plan.transformers
    if contents.framework == "pytorch":
        is_known = plan.image and plan.image.framework == "pytorch" and not plan.sagemaker.image_uri
        version = plan.image.torch if plan.image and is_known else None
    image = images.endpoint_image(contents.framework, version, bool(plan.task))
    role = wishes.role or job.role or configuration.configured_role()
    region = wishes.region or plan.region or configuration.configured_region()
    endpoint = names.tidy(record.run.name) if wishes.name is None else wishes.name
    if predecessor:
        region, endpoint = predecessor.region, predecessor.endpoint
    if not role:
        raise refusal("an endpoint needs an execution role.", "Give --role, or set SAGEMAKER_ROLE.")
    if not names.ROLE.fullmatch(role):
        raise refusal(f"{role[:80]!r} is not an execution role.", names.ROLE_FIX)
    if not region:
        raise refusal("no AWS region is set.", "Give --region, or set AWS_DEFAULT_REGION.")
    if not names.is_region(region):
        raise refusal(f"{region!r} is not the name of a region.", "Give one such as --region us-east-1.")
    if not names.is_job_name(endpoint):
        message = f"an endpoint's name has up to 63 letters, digits and inner hyphens, and {endpoint!r} does not."
        raise refusal(message, f"Use --name {names.tidy(endpoint)}.")
    if plan.region not in (None, region) and (job.output_key or job.volume_key or job.vpc):
        message = f"the job's VPC or KMS key is in {plan.region}, and an endpoint in {region} could not keep it."
        raise refusal(message, "Drop --region.")
    job = job._replace(vpc=_vpc(job.vpc, wishes.subnets))
    weights = contents.model.weights
    if plan.task and contents.loading == "unknown":
        # The trainer chose 16 bits, not the handlers' author, and Transformers 4 widens them unless told otherwise.
        weights = weights._replace(width=4)
    sizing = weights, contents.loading, image, bool(plan.gpus)
    size = endpoint_size(*sizing, hosting_type(wishes.instance) if wishes.instance else None)
    if predecessor and not wishes.instance:
        # An endpoint keeps its type of instance, unless the new model needs another.
        with contextlib.suppress(JobError):
            kept = endpoint_size(*sizing, predecessor.instance)
            loses_gpu = images.instance_named(size.instance).gpus and not images.instance_named(kept.instance).gpus
            if not loses_gpu:
                size = kept
    return Proposal(record, contents, endpoint, size, image, role, region, job, predecessor)


def _vpc(of_job: dict[str, list[str]] | None, added: tuple[str, ...]) -> dict[str, list[str]] | None:
    if not of_job:
        if added:
            raise refusal("the job ran in no VPC, so there is none to add a subnet to.", "Drop --subnet.")
        return None
    subnets = list(dict.fromkeys([*of_job["Subnets"], *added]))
    if len(subnets) < 2:
        message = f"an endpoint needs subnets in two availability zones, and the job has only {subnets[0]}."
        raise refusal(message, "Add one of the same VPC in another zone: --subnet ID")
    return {**of_job, "Subnets": subnets}


def _job_settings(record: Record) -> JobSettings:
    """A stored request outranks the plan, because SageMaker's defaults file may have added to it."""
    if sent := record.request:
        role, is_isolated = sent.get("RoleArn") or record.plan.role, bool(sent.get("EnableNetworkIsolation"))
        keys = sent["OutputDataConfig"].get("KmsKeyId"), sent["ResourceConfig"].get("VolumeKmsKeyId")
        return JobSettings(role, sent.get("VpcConfig"), sent.get("Tags"), *keys, is_isolated)
    given = record.plan.sagemaker
    vpc = {"Subnets": list(given.subnets or ()), "SecurityGroupIds": list(given.security_group_ids or ())}
    keys = given.output_kms_key, given.volume_kms_key
    return JobSettings(record.plan.role, vpc if all(vpc.values()) else None, given.tags, *keys)


def hosting_type(given: str) -> str:
    name = images.instance_named(given).name
    known = configuration.sagemaker_api().shape_for("ProductionVariantInstanceType").enum
    if name not in known:
        fix = suggestion(name, known, "Give one such as --instance ml.g4dn.xlarge.")
        raise refusal(f"{given} is not an instance type for endpoints.", fix)
    if _OTHER_CHIPS.match(name):
        raise refusal(f"{name} needs another kind of image.", "Choose a type with an x86 CPU, or an NVIDIA GPU.")
    return name
