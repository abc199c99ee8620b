"""Which layer each of a job's values came from."""

import json
import re
from collections.abc import Iterator

from sm_launch.plan import Plan
from sm_launch.redaction import hide_secrets, scrub
from sm_launch.spec import MAPPINGS, JobSpec

_MOST_SHOWN = 40


def origins_of(spec: JobSpec, plan: Plan) -> dict[str, str]:
    """The origin of each value by its dotted key. A value that is not listed is a default."""
    return {key: origin for key, _, origin in _rows(spec, plan)}


def describe_origins(spec: JobSpec, plan: Plan) -> str:
    rows = [(f"{key}: {_shown(value, spec)}", origin) for key, value, origin in _rows(spec, plan)]
    width = max((len(text) for text, _ in rows), default=0)
    return "\n".join(["Where each value is from:", *(f"  {text:<{width}}  {origin}" for text, origin in rows)])


def _rows(spec: JobSpec, plan: Plan) -> Iterator[tuple[str, object, str]]:
    values = spec.model_dump(mode="json", exclude_unset=True) | {"environment": _environment(spec)}
    rates = (spec.scale_lr.lr_key, spec.scale_lr.min_lr_key) if spec.scale_lr else ()
    scaled = {f"hyperparameters.{key}": plan.options[key] for key in rates if key in plan.options}
    for key, value in values.items():
        entries = {f"{key}.{name}": each for name, each in value.items()} if key in MAPPINGS else {key: value}
        for name, each in entries.items():
            if each is not None or name not in scaled:
                scaled.pop(name, None)
                yield name, each, spec._origins[name].text if name in spec._origins else "a flag"
    yield from ((name, rate, "scale_lr") for name, rate in scaled.items())


def _environment(spec: JobSpec) -> dict[str, str | None]:
    return {**spec.environment, **hide_secrets({k: v for k, v in spec.environment.items() if v is not None})}


def _shown(value: object, spec: JobSpec) -> str:
    text = value if isinstance(value, str) and value.isprintable() else json.dumps(value, ensure_ascii=False)
    environment = {name: each for name, each in spec.environment.items() if each is not None}
    # The query of a signed URL is a secret.
    text = scrub(re.sub(r"^(https?://[^?]*)\?.*", r"\1?...", text), environment, spec.hyperparameters)
    return text if len(text) <= _MOST_SHOWN else "..." + text[3 - _MOST_SHOWN :]
