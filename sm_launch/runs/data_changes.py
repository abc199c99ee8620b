"""Whether a run's data is still what it started with: its channels, a model's folder and its inputs.

The job checks a checkpoint too, but only once its hosts are running, and only if it saves through `Checkpoints`.
"""

import contextlib
import itertools
import json
import posixpath
import re
import time
from datetime import datetime
from pathlib import Path

from sm_launch.aws import s3
from sm_launch.bundle import selection
from sm_launch.console import Console
from sm_launch.entry_points.checkpoints import provenance, seals
from sm_launch.entry_points.data.discovery import is_companion
from sm_launch.entry_points.shared import fingerprints
from sm_launch.entry_points.shared.fingerprints import Change, Fingerprints
from sm_launch.entry_points.shared.folders import JOB_NOTES
from sm_launch.errors import JobError, refusal
from sm_launch.home import write_atomically
from sm_launch.plan import Plan
from sm_launch.runs.records import Record

# The fingerprints of each channel, by its name. A channel that cannot be read from here is left out.
Channels = dict[str, Fingerprints]

_STORED = ".fingerprints.json"
# A log that has been written since is this command's own, as with `| tee train.log`.
_COMMAND_BEGAN = time.time()


def take(plan: Plan, ask_aws: bool = True) -> Channels:
    ask_aws = ask_aws and plan.traits.keeps_files_in_s3
    places = {name: place for name, place in plan.channels.items() if ask_aws or not _is_in_s3(place)}
    found = {name: _in_s3(plan, place) if _is_in_s3(place) else _on_disk(plan, place) for name, place in places.items()}
    return {name: prints for name, prints in found.items() if prints is not None}


def for_next_job(record: Record) -> Channels:
    """What a resumed job would read anew. On SageMaker it keeps the copies that were uploaded for the first."""
    is_uploaded = record.plan.traits.keeps_files_in_s3
    channels = {name: place for name, place in record.plan.channels.items() if _is_in_s3(place) or not is_uploaded}
    return take(record.plan.model_copy(update={"channels": channels}))


def remember(record: Record) -> None:
    store(record, take(record.plan))


def remembered(record: Record) -> Channels | None:
    """The data that the run started with, or None if an earlier release did not record it."""
    try:
        return dict(json.loads((record.folder / _STORED).read_bytes()))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError) as error:
        fix = "Restore it, or delete it to go on without comparing the data."
        raise refusal(f"{record.folder / _STORED} cannot be read: {error}.", fix) from None


def differences(plan: Plan, before: Channels, now: Channels) -> list[str]:
    """A phrase for each file that differs, under the name that the user knows it by."""
    return [
        _told(plan.channels[channel], change)
        for channel in sorted(before.keys() & now.keys())
        for change in fingerprints.changes(before[channel], now[channel])
    ]


def since_start(record: Record, now: Channels, until: float | None = None) -> list[str]:
    """How the data differs from what the run started with. ``until`` is when it, or the last of its sweep, ended."""
    before = remembered(record) or {}
    if until is None:
        until = record.log.stat().st_mtime if record.log.exists() else 0.0
    began = datetime.fromisoformat(record.run.created).timestamp() if record.run.created else until
    return differences(record.plan, before, without_caches(record.plan, before, now, began, until))


def without_caches(plan: Plan, before: Channels, now: Channels, began: float, ended: float) -> Channels:
    """On a shared disk, what appeared in the user's folder while a script ran is taken for that script's cache."""
    if not plan.traits.shares_disk or plan.task:
        return now

    def is_cache(channel: str, name: str) -> bool:
        path = Path(plan.channels[channel], name)
        return name not in before.get(channel, {}) and path.is_file() and began <= path.stat().st_ctime <= ended

    return {
        channel: {name: each for name, each in prints.items() if not is_cache(channel, name)}
        for channel, prints in now.items()
    }


def allow(record: Record, is_allowed: bool) -> None:
    """Tell the run's next job whether it may go on with changed data. It is asked for anew at each resume."""

    def told(environment: dict[str, str]) -> dict[str, str]:
        others = {name: value for name, value in environment.items() if name != provenance.ALLOW_VARIABLE}
        return {**others, provenance.ALLOW_VARIABLE: "1"} if is_allowed else others

    record.plan = record.plan.model_copy(update={"environment": told(record.plan.environment)})
    if record.request and (is_allowed or "Environment" in record.request):
        record.request = {**record.request, "Environment": told(record.request.get("Environment", {}))}


def check_resume(record: Record, console: Console) -> None:
    """Refuse to take a run's checkpoints on to other data. One that has none starts again, on the data as it is."""
    plan, before = record.plan, remembered(record)
    if before is None:
        return
    if plan.traits.keeps_files_in_s3 and (changes := differences(plan, before, take(plan, ask_aws=False))):
        console.say(
            f"warning: {fingerprints.told(changes)}, but the job reads the copy that was uploaded when the run began. "
            "To train on the data as it is now, start a new run."
        )
    now = for_next_job(record)
    changes = since_start(record, now)
    if not changes:
        return
    has_checkpoints = _has_checkpoints(record)
    if has_checkpoints and not _is_allowed(plan):
        message = f"the checkpoints of {record.run.name} were trained on other data: {fingerprints.told(changes)}."
        again = "Put the data back as it was, or train on it from the start with `sm-launch train`."
        case = "If the examples are the same" if plan.task else "To go on regardless"
        raise refusal(message, f"{again} {case}: {record.command('resume')} --allow-changed-data")
    # The built-in trainer may yet refuse its checkpoint, and the old data has to pass again then.
    if not (has_checkpoints and plan.task):
        store(record, {**before, **now})


def refuse_others_checkpoints(record: Record) -> None:
    """A new job on SageMaker resumes from whatever is at its checkpoint location, and would pay to be refused there."""
    plan, place = record.plan, record.run.checkpoint_dir.rstrip("/") + "/"
    if _is_allowed(plan):
        return
    objects = _list(plan, place) or {}
    sealed = (re.fullmatch(rf"checkpoint-(\d+)/{re.escape(seals.SEAL)}", name) for name in objects)
    newest = f"checkpoint-{max((int(match[1]) for match in sealed if match), default='')}"
    if f"{newest}/{provenance.FILE}" not in objects:
        return
    content = _read(plan, f"{place}{newest}/{provenance.FILE}")
    try:
        saved = provenance.parse(content, place + newest).channels if content else {}
    except RuntimeError:
        # The job passes over a damaged checkpoint, and explains one that is too new.
        return
    now = take(plan, ask_aws=False)
    before = {name: _without_companions(plan, saved[name.lower()]) for name in now if name.lower() in saved}
    if changes := differences(plan, before, now):
        message = f"{place} holds {newest}, which was trained on other data: {fingerprints.told(changes)}."
        case = "If the examples are the same" if plan.task else "To go on from it regardless"
        fix = "Give that data, or start afresh with another --name or checkpoint_s3_uri."
        raise refusal(message, f"{fix} {case}, add --env {provenance.ALLOW_VARIABLE}=1.")


def store(record: Record, channels: Channels) -> None:
    write_atomically(record.folder / _STORED, json.dumps(channels))


def _is_allowed(plan: Plan) -> bool:
    return plan.environment.get(provenance.ALLOW_VARIABLE) == "1"


def _has_checkpoints(record: Record) -> bool:
    """Whether the run has kept anything to go on from: a checkpoint of any kind, or a trial's result."""
    if record.plan.traits.keeps_files_in_s3:
        names = list(_list(record.plan, record.run.checkpoint_dir.rstrip("/") + "/") or {})
    else:
        # A rehearsal that was killed has left them with its hosts.
        folders = [Path(record.run.checkpoint_dir), *record.folder.glob("hosts/*/checkpoints")]
        names = [path.relative_to(top).as_posix() for top in folders for path in top.rglob("*") if path.is_file()]
    begun, sealed = (
        {posixpath.dirname(name) for name in names if posixpath.basename(name) == mark}
        for mark in (seals.BEGUN, seals.SEAL)
    )
    no_use = tuple(f"{folder}/" for folder in {*(begun - sealed), JOB_NOTES})
    return any(not (name.startswith(no_use) or name.endswith((".begun", ".log"))) for name in names)


def _without_companions(plan: Plan, prints: Fingerprints) -> Fingerprints:
    """The built-in trainer reads no README."""
    read = {name: each for name, each in prints.items() if not is_companion(posixpath.basename(name))}
    return read if plan.task and read else prints


def _told(place: str, change: Change) -> str:
    if _is_in_s3(place):
        return f"{place[: place.rfind('/') + 1] if place.count('/') > 2 else place + '/'}{change.name} {change.kind}"
    return f"{Path(place, change.name) if Path(place).is_dir() else place} {change.kind}"


def _is_in_s3(place: str) -> bool:
    return place.startswith("s3://")


def _on_disk(plan: Plan, place: str) -> Fingerprints | None:
    if not Path(place).exists():
        return None
    try:
        files = selection.data_files(Path(place))
        logs = [name for name in files if fingerprints.is_log(name) and files[name].stat().st_mtime > _COMMAND_BEGAN]
        return _without_companions(plan, fingerprints.take(files, own=logs if len(logs) < len(files) else ()))
    except OSError as error:
        raise refusal(f"{error.filename or place} cannot be read: {error.strerror}.", "Allow it.") from None


def _in_s3(plan: Plan, place: str) -> Fingerprints | None:
    """An object's ETag follows from its content, so nothing has to be downloaded."""
    objects = _list(plan, place)
    if objects is None:
        return None
    return _without_companions(plan, {name: objects[name] for name in fingerprints.counted(objects)})


def _list(plan: Plan, uri: str) -> Fingerprints | None:
    """The objects by their names in a channel, or None if these credentials may not know. The job's role may."""
    from sm_launch.aws import clients

    bucket, prefix = s3.split_uri(uri)
    with contextlib.suppress(JobError), clients.refusing(f"{uri} was not listed"):
        paginator = clients.client("s3", plan.region).get_paginator("list_objects_v2")
        pages = paginator.paginate(Bucket=bucket, Prefix=prefix)
        objects = (each for page in pages for each in page.get("Contents", []) if not each["Key"].endswith("/"))
        counted = itertools.islice(objects, fingerprints.MOST_FILES)
        return {each["Key"][prefix.rfind("/") + 1 :]: f"{each['Size']}:{each['ETag']}" for each in counted}
    return None


def _read(plan: Plan, uri: str) -> bytes | None:
    from sm_launch.aws import clients

    bucket, key = s3.split_uri(uri)
    with contextlib.suppress(JobError), clients.refusing(f"{uri} was not read"):
        return bytes(clients.client("s3", plan.region).get_object(Bucket=bucket, Key=key)["Body"].read())
    return None
