"""A model that no run has made, in a folder or an archive. For one command it passes for a completed run's."""

import contextlib
import dataclasses
import hashlib
import os
import re
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

from sm_launch import control, entry_points, names
from sm_launch.aws import configuration
from sm_launch.bundle import selection
from sm_launch.console import Console
from sm_launch.entry_points.shared import unpacking
from sm_launch.errors import refusal
from sm_launch.home import home
from sm_launch.plan import Plan
from sm_launch.runs.records import Record, timestamp
from sm_launch.runs.status import Jobs, Run
from sm_launch.serving import archive_check

_ENTRY_POINTS = Path(entry_points.__file__).parent
_HANDLERS = "code/inference.py"


@contextlib.contextmanager
def as_run(place: str, console: Console) -> Iterator[Record]:
    """The record is never stored, and its archive is gone after the block."""
    is_in_s3 = place.startswith("s3://")
    if is_in_s3 and not place.endswith(".tar.gz"):
        raise refusal(f"{place} is not a model's archive.", "Give the whole address of a model.tar.gz.")
    place = place if is_in_s3 else os.path.abspath(os.path.expanduser(place))
    (home() / "cache").mkdir(parents=True, exist_ok=True)
    # Not in the system's temporary folder, which is often in memory.
    with tempfile.TemporaryDirectory(prefix="model-", dir=home() / "cache") as scratch:
        record = _record(place, Path(scratch), is_in_s3)
        source = control.archive(record, console) if is_in_s3 else Path(place)
        if source.is_dir():
            times = {name: path.stat().st_mtime for name, path in _files(source, place).items()}
        else:
            with archive_check.reading(source), unpacking.opened(source) as tar:
                times = {str(path): member.mtime for path, member in unpacking.entries(tar)}
                if _HANDLERS not in times:
                    unpacking.unpack(source, Path(scratch, "unpacked"))
                    source = Path(scratch, "unpacked")
        if source.is_dir():
            # An endpoint has to get the archive with the handlers, and not the one in S3.
            record = _record(place, Path(scratch), is_in_s3=False)
            _pack(_files(source, place), record.archive)
        elif not is_in_s3:
            record.archive.symlink_to(source)
        # By this a second deploy knows whether the model has changed.
        record.run = dataclasses.replace(record.run, created=timestamp(max(times.values(), default=0)))
        yield record


def _record(place: str, folder: Path, is_in_s3: bool) -> Record:
    # The name is an endpoint's too, so it must not be that of a run or of another place.
    stem = re.sub(r"(/output)?(/model)?\.tar\.gz$", "", place).rpartition("/")[2]
    name = names.stamped(stem, hashlib.sha256(os.fsencode(place)).hexdigest()[:6])
    backend, region = ("sagemaker", configuration.configured_region()) if is_in_s3 else ("local", None)
    plan = Plan(name=name, backend=backend, launcher="ddp", script="", region=region)
    run = Run(name, backend, "Completed", None, place, "", "")
    return Record(run, plan, jobs=Jobs(confirmed=True), scratch=folder)


def _files(folder: Path, place: str) -> dict[str, Path]:
    """What a job's archive would have: neither credentials nor checkpoints."""
    # A project's folder that is named by mistake would be packed whole.
    if not any(map(Path.is_file, (folder / name for name in (_HANDLERS, *archive_check.MODELS)))):
        fix = "Name the folder that has the model's own files, as save_pretrained writes them."
        raise refusal(f"{place} has neither {', '.join(archive_check.MODELS)} nor {_HANDLERS}.", fix)
    chosen = selection.data_folder(folder).files
    return {name: path for name, path in chosen.items() if not re.match(r"checkpoint-\d+/", name)}


def _pack(files: dict[str, Path], archive: Path) -> None:
    if _HANDLERS not in files:
        for path in (_ENTRY_POINTS / "inference.py", *_ENTRY_POINTS.glob("default_handlers/*.py")):
            files[f"code/{path.relative_to(_ENTRY_POINTS).as_posix()}"] = path
    # Weights hardly shrink, and compressing them would take most of the command's time.
    with tarfile.open(archive, "w:gz", compresslevel=0, dereference=True) as tar:
        for name, path in files.items():
            tar.add(path, name)
