"""The last look at what an estimator hands to the SDK. Its attributes may have changed since it was checked."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from sm_launch.bundle import selection as sources
from sm_launch.checks.leaks import exposed_secrets
from sm_launch.errors import Finding, JobError
from sm_launch.plan import Plan
from sm_launch.redaction import secrets_in
from sm_launch.spec import local_path


def refuse_leaks(plan: Plan, environment: Mapping[str, Any] | None, tags: Any, packed: Iterable[object]) -> None:
    """A pipeline's parameters, which are not text, have no value yet."""
    pairs = tags.items() if isinstance(tags, dict) else [(tag["Key"], tag["Value"]) for tag in tags or ()]
    plain_tags = [
        {"Key": key, "Value": value} for key, value in pairs if isinstance(key, str) and isinstance(value, str)
    ]
    variables = {name: value for name, value in (environment or {}).items() if isinstance(value, str)}
    now = plan.model_copy(
        update={"environment": variables, "sagemaker": plan.sagemaker.model_copy(update={"tags": plain_tags})}
    )
    found = [finding for finding in exposed_secrets.of_settings(now) if finding.severity == "error"]
    now.with_findings([*found, *_of_packed(packed)]).unless_refused()


def refuse_leaks_of_model(environment: Mapping[str, Any], packed: Iterable[object], skipped: Collection[str]) -> None:
    found = list(_of_packed(packed))
    for name, value in environment.items():
        if "secrets" not in skipped and isinstance(value, str) and any(secrets_in(name, value)):
            message = (
                f"env's {name} holds a token, key or password, which anyone who may describe the model could read."
            )
            fix = 'Have your handlers read it from Secrets Manager. To send it as it is, add skip_checks=["secrets"].'
            found.append(Finding("error", message, fix, "secrets"))
    if found:
        raise JobError(*found)


def _of_packed(places: Iterable[object]) -> Iterator[Finding]:
    """The SDK packs these files and folders whole, so nothing can be left out of them."""
    for given in places:
        if not isinstance(given, str | os.PathLike) or not os.path.exists(given):
            continue
        place = local_path(str(given))
        selection = sources.data_folder(place)
        held = {**selection.left_out, **selection.needed}
        if names := [name for name, found in held.items() if found != sources.HISTORY]:
            message = f"{place} holds credentials, and the SDK would upload it whole: {', '.join(names[:20])}."
            yield Finding("error", message, "Take them out of it, or add a line !NAME to its .smignore to send one.")
