"""Checking a request against the API's own limits. botocore knows them, but checks no maximum and no pattern."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from sm_launch.aws.configuration import sagemaker_api
from sm_launch.errors import Finding
from sm_launch.planning.draft import Draft

if TYPE_CHECKING:
    from botocore.model import Shape

# Java's classes of letters, separators and numbers, as the pattern for tags has them.
_JAVA_CLASSES = {r"\p{L}": r"\w", r"\p{Z}": r" \u00a0\u2000-\u200a\u3000", r"\p{N}": r"\d"}
# Which engine reads a metric's pattern is not documented. Others take these, which Python may not.
_JAVA_ONLY = re.compile(r"\\[pPhHRQEzGXek]|[*+?}]\+|\(\?>|\(\?<[=!]|.\(\?[a-z-]+\)")


def findings(job: Draft) -> Iterator[Finding]:
    """The SDK takes seconds to import, so the parts of the request that a user decides are laid out here."""
    plan, given = job.plan, job.plan.sagemaker
    for definition in given.metric_definitions:
        yield from _of_metric(definition["Name"], definition["Regex"], job.where("metric_definitions"))
    if not plan.instance or "limits" in plan.skip_checks:
        return
    channels = [
        {"ChannelName": name, "DataSource": {"S3DataSource": {"S3Uri": place if place.startswith("s3://") else None}}}
        for name, place in plan.channels.items()
    ]
    request = {
        "Environment": plan.environment,
        "Tags": given.tags or None,
        "InputDataConfig": channels or None,
        "AlgorithmSpecification": {
            "MetricDefinitions": given.metric_definitions or None,
            "TrainingImage": given.image_uri,
        },
        "OutputDataConfig": {"S3OutputPath": given.output_path, "KmsKeyId": given.output_kms_key},
        "CheckpointConfig": {"S3Uri": given.checkpoint_s3_uri},
        "ResourceConfig": {
            "VolumeKmsKeyId": given.volume_kms_key,
            "KeepAlivePeriodInSeconds": given.keep_alive_period_in_seconds,
        },
        "VpcConfig": {"Subnets": given.subnets, "SecurityGroupIds": given.security_group_ids},
    }
    yield from of_request(request)


def of_request(request: Mapping[str, object]) -> Iterator[Finding]:
    for fault in _faults(request, sagemaker_api().operation_model("CreateTrainingJob").input_shape, ""):
        yield Finding("error", fault, "SageMaker would refuse it: change it.", "limits")


def _of_metric(name: str, pattern: str, where: str) -> Iterator[Finding]:
    example = "Write one such as loss=([0-9.]+), with the number in parentheses."
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Java and Go spell a named group without the P.
            groups = re.compile(re.sub(r"\(\?<(?=[A-Za-z])", "(?P<", pattern)).groups
    except (re.error, OverflowError, RecursionError) as error:
        message = f"the pattern of the metric {name} is not valid{where}: {error}."
        yield Finding("warning" if _JAVA_ONLY.search(pattern) else "error", message, example, "metrics")
    else:
        if not groups:
            yield Finding("error", f"the pattern of the metric {name} captures nothing{where}.", example, "metrics")


def _faults(value: Any, shape: Shape, path: str) -> Iterator[str]:
    """Values are left out of the messages, since one may be a secret."""
    if value is None:
        return
    limits = shape.metadata
    if isinstance(value, str | list | dict | int) and shape.type_name not in ("structure", "boolean"):
        size = value if isinstance(value, int) else len(value)
        unit = {"string": " characters long", "list": " entries long", "map": " entries long"}.get(shape.type_name, "")
        if not limits.get("min", size) <= size <= limits.get("max", size):
            bound = f"at most {limits['max']}" if size > limits.get("max", size) else f"at least {limits['min']}"
            yield f"the request's {path} is {size}{unit}, and must be {bound}."
        elif isinstance(value, str) and not _matches(limits.get("pattern"), value):
            yield f"the request's {path} does not match {limits['pattern']}."
    if shape.type_name == "structure":
        for key in value.keys() & shape.members.keys():
            yield from _faults(value[key], shape.members[key], f"{path}.{key}".lstrip("."))
    elif shape.type_name == "list":
        for index, item in enumerate(value):
            yield from _faults(item, shape.member, f"{path}[{index}]")
    elif shape.type_name == "map":
        for key, item in value.items():
            yield from _faults(key, shape.key, f"{path} key {key[:40]}")
            yield from _faults(item, shape.value, f"{path}.{key[:40]}")


def _matches(pattern: str | None, value: str) -> bool:
    if pattern is None:
        return True
    for java, python in _JAVA_CLASSES.items():
        pattern = pattern.replace(java, python)
    try:
        return bool(re.fullmatch(pattern, value, re.DOTALL))
    except re.error:
        return True
