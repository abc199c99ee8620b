"""The last look at an estimator before a job is made of it. Its attributes may have changed since it was checked."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from sm_launch import sources
from sm_launch.checks import secrets
from sm_launch.checks.review import refuse_errors, with_findings
from sm_launch.errors import Finding
from sm_launch.plan import Plan
from sm_launch.spec import local_path


def refuse_leaks(
    plan: Plan, environment: Mapping[str, Any] | None, tags: Any, dependencies: Iterable[str] | None
) -> None:
    """A pipeline's parameters, which are not text, have no value yet."""
    pairs = tags.items() if isinstance(tags, dict) else [(tag["Key"], tag["Value"]) for tag in tags or ()]
    plain_tags = [
        {"Key": key, "Value": value} for key, value in pairs if isinstance(key, str) and isinstance(value, str)
    ]
    variables = {name: value for name, value in (environment or {}).items() if isinstance(value, str)}
    now = plan.model_copy(update={"environment": variables, "sagemaker": {**plan.sagemaker, "tags": plain_tags}})
    found = [finding for finding in secrets.of_settings(now) if finding.severity == "error"]
    refuse_errors(with_findings(now, [*found, *_of_dependencies(dependencies or ())]))


def _of_dependencies(places: Iterable[str]) -> Iterator[Finding]:
    """The SDK packs these whole, so nothing can be left out of them."""
    for place in map(local_path, map(str, places)):
        selection = sources.data_folder(place)
        held = {**selection.left_out, **selection.needed}
        if names := [name for name, found in held.items() if found != sources.HISTORY]:
            message = f"the dependency {place} holds credentials, which the SDK would upload: {', '.join(names[:20])}."
            fix = "Link to it from the source folder instead, which leaves them out, or add !NAME to its .smignore."
            yield Finding("error", message, fix)
