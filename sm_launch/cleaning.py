"""``clean``: removing what a run keeps on disk and in S3, except what is wanted or in use."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from sm_launch import control
from sm_launch.backends import backend_of
from sm_launch.runs import records
from sm_launch.runs.holdings import Holding, Use
from sm_launch.runs.records import Record
from sm_launch.serving import endpoint_record

# Nothing else on disk is ever removed. The paths in a record are not used, since they may lead to the user's folders.
_WORKING_FILES = {
    "code": ("bundle.tar.gz", "code", "environment"),
    "checkpoints": ("checkpoints", "hosts/*/checkpoints", "output/checkpoints"),
}
_RESULTS = {"model": ("model", "model*.tar.gz", "hosts"), "output": ("output", records.LOG, "code")}


def clean(name: str, with_model: bool, ask: Callable[[list[Holding]], None] | None) -> list[Holding]:
    """What the run kept, of which all is removed that has no reason to stay. ``ask`` is shown it, and may refuse."""
    record = control.current(name)
    with contextlib.ExitStack() as locks:
        locks.enter_context(endpoint_record.locked(name))
        record.hold(patience=0.2)
        locks.callback(record.release)
        shown = _survey(record, with_model)
        if ask and not all(each.kept for each in shown):
            ask(shown)
            # While the question was open, another machine may have resumed the run, or begun to use its files.
            free = {file for each in _survey(record, with_model) if not each.kept for file in each.files}
            shown = [h if h.kept or free >= h.files.keys() else replace(h, kept="in use since") for h in shown]
        for holding in (each for each in shown if not each.kept):
            record.jobs.is_cleaned = True
            record.update()
            _remove(record, holding)
        return shown


def _survey(record: Record, with_model: bool) -> list[Holding]:
    backend_of(record.plan).refresh(record)
    if record.run.status == "InProgress":
        raise record.still_going()
    holdings, uses = list(_on_disk(record)), list[Use]()
    if record.plan.traits.keeps_files_in_s3:
        from sm_launch.backends.sagemaker import s3_holdings

        in_s3, uses = s3_holdings.survey(record)
        holdings = [*in_s3, *holdings]
    uses = [*_uses_here(record, holdings), *uses]
    holdings = [replace(each, kept=_user_of(each, uses)) for each in holdings if each.files]
    # A model that stays is of little use without its settings and its scores.
    reason = next((each.kept for each in holdings if each.is_result and each.kept), None)
    has_model = not record.run.lacks_model and any(each.kind == "model" for each in holdings)
    if record.run.status == "Completed" and not has_model and any(each.kind == "checkpoints" for each in holdings):
        # What the run has trained is then only there. Its bundle in S3 tells other runs that it still needs them.
        holdings = [replace(each, is_result=True) if _is_checkpoints_or_bundle(each) else each for each in holdings]
    if deployed := endpoint_record.of_run(record.run.name):
        reason = f"deployed, until `{deployed[0].undeploy}`"
    if not with_model:
        reason = reason or "goes only with --model"
    return [replace(each, kept=each.kept or reason) if each.is_result else each for each in holdings]


def _is_checkpoints_or_bundle(holding: Holding) -> bool:
    return holding.kind == "checkpoints" or (holding.kind == "code" and holding.place.startswith("s3://"))


def _user_of(holding: Holding, uses: list[Use]) -> str | None:
    """Half a checkpoint is none, so a holding stays whole."""
    return next((f"used by {use.who}" for use in uses if holding.is_touched_by(use.prefix)), None)


def _on_disk(record: Record) -> Iterator[Holding]:
    top, counted = record.folder.resolve(), set[str]()
    for kind, patterns in (_WORKING_FILES | _RESULTS).items():
        for path in sorted(path for pattern in patterns for path in top.glob(pattern)):
            # What a link leads to is not the run's own.
            if path.resolve() == path:
                within = [Path(folder, name) for folder, _, names in os.walk(path) for name in names]
                files = [path] if path.is_file() else within
                if kind == "code" and path.name == "code":
                    files = _as_unpacked(files, top / "batch.sh")
                sizes = {str(file): file.lstat().st_size for file in files if str(file) not in counted}
                counted.update(sizes)
                yield Holding(kind, str(path), sizes, kind in _RESULTS)


def _as_unpacked(files: list[Path], batch_script: Path) -> list[Path]:
    """A Slurm job works in its code's folder, so what has been written there since its batch script is its output."""
    submitted = batch_script.stat().st_mtime_ns if batch_script.exists() else 0
    return [file for file in files if file.suffix == ".pyc" or file.lstat().st_ctime_ns <= submitted]


def _uses_here(record: Record, holdings: list[Holding]) -> Iterator[Use]:
    """This machine's other runs name their inputs in their plans, and a model may be a link to a checkpoint."""
    top = record.folder.resolve()
    for link in top.glob("model/**/*"):
        if link.is_symlink() and not link.resolve().is_relative_to(top / "model"):
            yield Use("the model, through a link", f"{link.resolve()}/")
    for name in records.all_names():
        other = records.load(name)
        if name == record.run.name or (other.jobs.is_cleaned and other.run.status != "InProgress"):
            continue
        plan = other.plan
        yield from (Use(f"the run {name}", place) for place in plan.channels.values() if place.startswith("s3://"))
        # A setting may have a place anywhere in it, as in Hydra's overrides, a list or JSON.
        settings = [*plan.arguments, *plan.environment.values()]
        for place in (each.place for each in holdings):
            if any(place.rstrip("/") in text for text in settings):
                yield Use(f"the run {name}", place)
        for text in (
            *plan.channels.values(),
            *plan.dependencies,
            *settings,
            plan.source_dir or "",
            other.run.model_dir,
        ):
            path = Path(os.path.realpath(text.rpartition("=")[2] if text.startswith("-") else text))
            if path.is_relative_to(top):
                yield Use(f"the run {name}", f"{path}/")


def _remove(record: Record, holding: Holding) -> None:
    path = Path(holding.place)
    if holding.place.startswith("s3://"):
        from sm_launch.backends.sagemaker import s3_holdings

        s3_holdings.remove(record, holding)
    elif path.is_file():
        path.unlink()
    else:
        # A folder may have another holding within it, which stays.
        for file in holding.files:
            os.unlink(file)
        if not any(names for _, _, names in os.walk(path)):
            shutil.rmtree(path)
