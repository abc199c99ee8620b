"""Holding a request against the API's own limits. botocore knows them, but checks no maximum and no pattern."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from sm_launch.errors import Finding, JobError

# Java's classes of letters, separators and numbers, as the pattern for tags has them.
_JAVA_CLASSES = {r"\p{L}": r"\w", r"\p{Z}": r" \u00a0\u2000-\u200a\u3000", r"\p{N}": r"\d"}


def refuse_past_limits(request: dict[str, Any], service_model: Any) -> None:
    shape = service_model.operation_model("CreateTrainingJob").input_shape
    findings = [
        Finding("error", fault, "SageMaker would refuse it: change it.") for fault in _faults(request, shape, "")
    ]
    if findings:
        raise JobError(*findings)


def _faults(value: Any, shape: Any, path: str) -> Iterator[str]:
    """Values are left out of the messages, since one may be a secret."""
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
