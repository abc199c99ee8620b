"""A run that has been started: following, resuming and stopping it, and its model. The same on each backend."""

import contextlib
import dataclasses
import filecmp
import os
import tarfile
import tempfile
import time
from pathlib import Path

from sm_launch import names
from sm_launch.backends import Unreachable, backend_of
from sm_launch.console import Console
from sm_launch.entry_points.shared import model_files, unpacking
from sm_launch.errors import JobError, refusal
from sm_launch.runs import bills, data_changes, locks, metrics, records
from sm_launch.runs.records import Record
from sm_launch.runs.status import Run

# A job has two minutes to save, and then its files are stored.
STOP_SECONDS = 300.0
_UNASKED = "As last recorded: its backend could not be asked"


def recorded(name: str) -> Record:
    """The run's record. For a name that this machine does not know, SageMaker is asked."""
    if names.is_job_name(name) and name not in records.all_names() and not locks.is_held(records.run_folder(name)):
        # boto3 is slow to import.
        from sm_launch.backends.sagemaker import account_runs

        account_runs.adopt(name)
    return records.load(name)


def current(name: str) -> Record:
    """The run's record, brought up to date from its backend."""
    record = recorded(name)
    try:
        backend_of(record.plan).refresh(record)
    except Unreachable:
        if not record.has_ended:
            raise
    return record


def with_progress(record: Record) -> Record:
    """A run that is going gets its cost so far, and the progress that its log ends with. They are not stored."""
    if record.run.status == "InProgress":
        latest = metrics.in_log(backend_of(record.plan).log_end(record))
        seconds, cost = bills.so_far(record)
        record.run = dataclasses.replace(record.run, metrics=latest, billed_seconds=seconds, cost_usd=cost)
    return record


def everything(console: Console) -> list[Record]:
    """All runs, newest first. A record that cannot be read or brought up to date gets a warning."""
    found, unreachable = [], set()
    for name in records.all_names():
        try:
            found.append(records.load(name))
        except JobError as error:
            console.warn(error)
    for record in found:
        place = record.plan.backend, record.plan.region
        try:
            if place not in unreachable:
                backend_of(record.plan).refresh(record)
                continue
        except (JobError, OSError) as error:
            console.warn(error)
            if isinstance(error, Unreachable):
                unreachable.add(place)
        if record.run.status == "InProgress":
            record.run = dataclasses.replace(record.run, stage=_UNASKED)
    return sorted(found, key=lambda record: record.run.created or "", reverse=True)


def restart(
    name: str,
    console: Console,
    budget: float | None = None,
    secrets: dict[str, str] | None = None,
    allow_changed_data: bool = False,
) -> Record:
    record = recorded(name)
    record.refuse_if_completed()
    try:
        # The hosts of a rehearsal whose sm-launch was killed take a few seconds to save and end.
        record.hold(patience=12)
        record.refuse_if_completed()
        if record.jobs.is_cleaned:
            raise record.cleaned()
        record.restore_secrets(secrets)
        data_changes.allow(record, allow_changed_data)
        backend_of(record.plan).restart(record, console, budget)
    except BaseException:
        record.release()
        raise
    console.say(f"Resuming {name} from the checkpoints in {record.run.checkpoint_dir}")
    return record


def finish(record: Record, console: Console, wait: bool) -> Run:
    backend = backend_of(record.plan)
    try:
        if wait:
            backend.follow(record, console)
        else:
            backend.detach(record, console)
    except KeyboardInterrupt:
        console.end_progress()
        if record.run.status == "InProgress" and not record.lock:
            follow, stop = record.command("logs -f"), record.command("stop")
            billed = ", and is billed" if record.plan.traits.is_billed else ""
            console.say(f"\nDetached. The job goes on{billed}: `{follow}` follows it, and `{stop}` stops it.")
        raise
    finally:
        console.end_progress()
        record.release()
    return record.run


def stop(record: Record, console: Console, wait: bool) -> None:
    backend = backend_of(record.plan)
    if record.run.status != "InProgress":
        console.say(f"{record.run.name} has already ended.")
        return
    backend.stop(record)
    console.say(f"Asked {record.run.name} to stop. It gets time to save.")
    deadline = time.monotonic() + (STOP_SECONDS if wait else 0)
    # It stops whether or not anyone waits.
    with contextlib.suppress(KeyboardInterrupt):
        try:
            backend.refresh(record)
            while record.run.status == "InProgress" and time.monotonic() < deadline:
                time.sleep(backend.POLL_SECONDS)
                backend.refresh(record)
        except JobError as error:
            console.warn(error)
    if record.run.status == "InProgress":
        record.run = dataclasses.replace(record.run, stage="Stopping")


def archive(record: Record, console: Console) -> Path:
    """The run's ``model.tar.gz`` on this machine. A run that was stopped or has failed may have one too."""
    run = record.run
    if run.status == "InProgress":
        fix = f"Wait for it with `{record.command('logs -f')}`."
        raise refusal(f"the run {run.name} is still going, so it has no model yet.", fix)
    if record.plan.is_throughput_run:
        raise refusal(f"the run {run.name} only measured throughput, so it has no model.", "Train without that flag.")
    path = backend_of(record.plan).archive(record, console)
    if path:
        # Whoever unpacks a damaged archive says so.
        with contextlib.suppress(tarfile.TarError):
            if run.status != "Completed":
                _refuse_without_weights(record, _saved_in(path))
        return path
    if record.scratch:
        raise refusal(f"there is no archive at {run.model_dir}.", "Correct the address.")
    if record.jobs.is_cleaned:
        raise refusal(f"the run {run.name} has been cleaned, and has no model.", "Train again.")
    if run.status == "Completed":
        place = run.model_dir if record.plan.traits.keeps_files_in_s3 else record.archive
        raise refusal(f"the run {run.name} has no model at {place}.", "Check that the script saves to SM_MODEL_DIR.")
    fix = f"Continue it with `{record.command('resume')}`."
    raise refusal(f"the run {run.name} ended as {run.status}, with no model.", fix)


def fetch(record: Record, folder: Path, console: Console) -> None:
    """Unpack the model beside its place, and move it there only if it is whole and replaces nothing."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise refusal(f"{nearest} is not a folder.", f"Name another: {record.command('fetch')} DIR")
    packed = archive(record, console)
    with tempfile.TemporaryDirectory(prefix=".sm-launch-", dir=nearest) as scratch:
        model = Path(scratch, "model")
        try:
            unpacking.unpack(packed, model)
        except tarfile.TarError as error:
            again = f", or delete {packed} to download it again" if record.plan.traits.keeps_files_in_s3 else ""
            fix = f"Check the free space and what the script saves{again}."
            raise refusal(f"the model of {record.run.name} cannot be unpacked: {error}.", fix) from None
        if not (model.exists() and any(model.iterdir())):
            raise refusal(f"the run {record.run.name} saved no model.", "Have the script save to SM_MODEL_DIR.")
        saved = model_files.in_folder(model)
        _refuse_without_weights(record, saved)
        for flaw in dict.fromkeys(model_files.flaws(saved, record.run.status == "Completed").values()):
            console.say(f"warning: {flaw}. The model's other files are whole.")
        moves = _moves(record, model, folder)
        folder.parent.mkdir(parents=True, exist_ok=True)
        try:
            for source, target in moves:
                os.rename(source, target)
        except BaseException:
            for source, target in moves:
                if not os.path.lexists(source):
                    os.rename(target, source)
            raise


def _refuse_without_weights(record: Record, saved: list[model_files.File]) -> None:
    """A save that failed or was cut off leaves the small files, and part of the weights at most."""
    run, is_finished = record.run, record.run.status == "Completed"
    # A script can swallow the error of its save, and the run then completes.
    if fault := model_files.fault(saved, is_finished and not model_files.promises_weights(saved)):
        fix = f"`{record.command('status')}` says why. Continue it with `{record.command('resume')}`."
        if is_finished:
            fix = "Check that the script lets its save finish or fail, and train again."
        raise refusal(f"the run {run.name} ended as {run.status}, with no model: {fault}.", fix)


def _saved_in(packed: Path) -> list[model_files.File]:
    with unpacking.opened(packed) as tar:
        entries = unpacking.entries(tar)
        return [model_files.in_archive(tar, str(path), member) for path, member in entries if not member.isdir()]


def _moves(record: Record, source: Path, target: Path) -> list[tuple[Path, Path]]:
    """What is missing at the target. A file that is there with the same content is no clash."""
    if not os.path.lexists(target):
        return [(source, target)]
    if source.is_dir() and target.is_dir():
        return [move for path in sorted(source.iterdir()) for move in _moves(record, path, target / path.name)]
    if source.is_file() and target.is_file() and filecmp.cmp(source, target, shallow=False):
        return []
    fix = f"Move it, or name another folder: {record.command('fetch')} DIR"
    raise refusal(f"{target} is in the way, and differs from the model's. Nothing was written.", fix)
