"""What another machine needs to know of a run, and SageMaker does not tell. It is in S3, beside the bundle."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from sm_launch.backends.sagemaker import s3_results
from sm_launch.errors import refusal
from sm_launch.plan import Plan
from sm_launch.redaction import HIDDEN, hide_secrets, secrets_in
from sm_launch.runs import data_changes
from sm_launch.runs.records import Record

VERSION = 1
ENDING = ".run.json"
_MOST_BYTES = 64 << 20
# These name one machine's paths and programs, hold its user's consent, or may quote a secret. They are neither
# written nor read, since whoever may write to the bucket can change the file.
_PRIVATE = (
    *("source_dir", "dependencies", "output_dir", "channels", "rehearsal", "allocation", "skip_checks"),
    *("as_typed", "generated", "notes", "findings"),
)


class SharedRecord(BaseModel):
    version: int = VERSION
    plan: Plan
    # Of the channels that were in S3 already.
    fingerprints: data_changes.Channels = {}


def write(record: Record) -> Path:
    """The file to upload."""
    assert record.request
    plan, path = _public(record.plan), record.folder / f".shared{ENDING}"
    options = {key: HIDDEN if any(secrets_in(key, value)) else value for key, value in plan.options.items()}
    environment = hide_secrets(record.request.get("Environment", {}))
    plan = plan.model_copy(update={"options": options, "environment": environment})
    in_s3 = [name for name, place in record.plan.channels.items() if place.startswith("s3://")]
    prints = {name: each for name, each in (data_changes.remembered(record) or {}).items() if name in in_s3}
    path.write_text(SharedRecord(plan=plan, fingerprints=prints).model_dump_json(), encoding="utf-8")
    return path


def read(bundle: str, region: str) -> SharedRecord | None:
    """None for a job that an estimator or release 43fb70c submitted, or that has been cleaned with its model."""
    uri = bundle + ENDING
    if not (content := s3_results.read(region, uri, _MOST_BYTES)):
        return None
    try:
        found = SharedRecord.model_validate_json(content)
    except ValidationError:
        found = None
    if not found or found.version > VERSION:
        raise refusal(f"{uri} is damaged, or from a newer sm-launch.", "Upgrade sm-launch, or delete that file.")
    return found.model_copy(update={"plan": _public(found.plan)})


def _public(plan: Plan) -> Plan:
    data = {name: found.model_copy(update={"notes": ()}) for name, found in plan.data.items()}
    return plan.model_copy(update={name: Plan.model_fields[name].default for name in _PRIVATE} | {"data": data})
