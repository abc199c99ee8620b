"""Slurm's verbs."""

import contextlib
import os
import shutil
import time
from collections.abc import Callable

from sm_launch.backends import Interrupted, Request
from sm_launch.backends.disk import disk_runs
from sm_launch.backends.disk.disk_runs import archive as archive
from sm_launch.backends.disk.disk_runs import finished_trials as finished_trials
from sm_launch.backends.disk.disk_runs import log_end as log_end
from sm_launch.backends.disk.disk_runs import output_files as output_files
from sm_launch.backends.local import overlay
from sm_launch.backends.slurm import batch_script, pyxis, slurm_commands
from sm_launch.backends.slurm.job_notes import Notes
from sm_launch.bundle import packing
from sm_launch.console import Console
from sm_launch.entry_points.shared.unpacking import unpack
from sm_launch.entry_points.shared.wording import plural
from sm_launch.errors import JobError, refusal
from sm_launch.home import write_atomically
from sm_launch.plan import Plan
from sm_launch.runs import data_changes, locks, records
from sm_launch.runs.records import Record

POLL_SECONDS = 0.5
# The record and the log are files, and cheap to look at. The controller serves a whole cluster.
_ASK_SECONDS = 5.0
_SCRIPT = "batch.sh"
_FOLDERS = ("slurm", "checkpoints", "output", "code", "environment")
_asked: dict[str, float] = {}
# Where the log stood when this process submitted a run's job.
_log_starts: dict[str, int] = {}


def check(plan: Plan) -> None:
    assert plan.allocation
    slurm_commands.refuse_absent()
    disk_runs.refuse_missing_data(plan)
    if not plan.allocation.image:
        disk_runs.refuse_missing_modules(plan, plan.allocation.python, "the job")
    elif not slurm_commands.has_pyxis():
        raise refusal(batch_script.NO_PYXIS, batch_script.PYXIS_FIX)
    elif plan.allocation.image.startswith("/") and not os.path.isfile(plan.allocation.image):
        raise refusal(f"the image {plan.allocation.image} is not there.", "Check the path.")


def render(plan: Plan, contents: packing.Bundle, briefly: bool) -> Request:
    nodes = plan.allocation
    assert nodes
    each = f"{plural(nodes.gpus, 'GPU')} and {plural(plan.workers, 'worker')} each"
    named = [f"{key} {nodes.options[key]}" for key in ("partition", "account", "time") if key in nodes.options]
    size = ", ".join([plural(plan.nodes, "node"), each, *named])
    script = batch_script.render(plan, contents)
    rows = [("Slurm", size), ("image", nodes.image or ""), ("python", nodes.python)]
    return Request(rows, script, {"batch_script": script})


def submit(plan: Plan, contents: packing.Bundle, console: Console) -> Record:
    with records.reserved(plan.name) as lock:
        record = disk_runs.new_record(plan, contents, lock)
        record.update(stage="Submitting")
        try:
            _queue(record, console)
        except Interrupted:
            raise
        except BaseException:
            # Slurm has no job, so the name is given back.
            for name in _FOLDERS:
                shutil.rmtree(record.folder / name, ignore_errors=True)
            (record.folder / _SCRIPT).unlink(missing_ok=True)
            records.forget(record)
            raise
    record.release()
    return record


def restart(record: Record, console: Console, budget: float | None) -> None:
    refresh(record, at_once=True)
    record.refuse_if_completed()
    if record.run.status == "InProgress":
        raise record.still_going()
    check(record.plan)
    data_changes.check_resume(record, console)
    if budget:
        console.say("warning: --budget does nothing on Slurm.")
    before = record.run
    Notes(record).answer.unlink(missing_ok=True)
    record.update(status="InProgress", failure_reason=None, stage="Submitting")
    try:
        _queue(record, console)
    except JobError:
        record.update(status=before.status, failure_reason=before.failure_reason, stage=None)
        raise
    disk_runs.forget_metrics(record)
    record.release()


def _queue(record: Record, console: Console) -> None:
    """Lay out what the nodes need, and hand the batch script to Slurm."""
    plan, folder, script = record.plan, record.folder, record.folder / _SCRIPT
    assert plan.allocation
    assert record.lock
    try:
        for name in ("slurm", "checkpoints", "output"):
            (folder / name).mkdir(exist_ok=True)
        shutil.rmtree(folder / "code", ignore_errors=True)
        unpack(record.bundle, folder / "code")
        write_atomically(script, batch_script.render(plan, os.listdir(folder / "code")))
        if plan.allocation.image:
            pyxis.make_links(plan)
        elif not plan.task:
            # Here and not on the nodes, which often have no network and are held meanwhile.
            overlay.install(plan.allocation.python, folder / "code", folder / "environment", console.relay, ())
        _log_starts[plan.name] = record.log.stat().st_size if record.log.exists() else 0
    except (overlay.InstallError, OSError) as error:
        raise refusal(f"the job could not be set up: {error}", "Mend that, and run the command again.") from None
    try:
        slurm_commands.submit(script, plan.allocation.options, record.secrets, Notes(record).answer, record.lock)
    except KeyboardInterrupt:
        record.release()
        raise Interrupted(record) from None
    record.update(stage=f"Slurm job {Notes(record).job}: submitted")


def detach(record: Record, console: Console) -> None:
    """The job needs nothing more from this process."""


def follow(record: Record, console: Console) -> None:
    """Print the job's stages and log until it ends. Losing sight of it leaves it running, and ``InProgress``."""
    said = None

    def look(record: Record) -> None:
        nonlocal said
        refresh(record)
        if record.run.stage and record.run.stage != said:
            console.say(said := record.run.stage)

    try:
        disk_runs.tail(record, console.relay, look, POLL_SECONDS, _log_starts.pop(record.run.name, 0))
    except JobError as error:
        console.warn(error)


def refresh(record: Record, at_once: bool = False) -> None:
    record.reload()
    name = record.run.name
    if record.run.status != "InProgress" or (not record.lock and locks.is_held(record.folder)):
        return
    if not at_once and time.monotonic() < _asked.get(name, 0):
        return
    notes = Notes(record)
    state = slurm_commands.state(notes.job, record.folder) if notes.job else None
    _asked[name] = time.monotonic() + _ASK_SECONDS
    if state and not state.has_ended:
        detail = state.detail if state.detail.startswith("(") else f"on {state.detail}"
        record.note(stage=f"Slurm job {notes.job}: {state.name.lower()} {detail}".removesuffix(" (None)"))
        return
    was_held = bool(record.lock)
    with contextlib.suppress(JobError):
        record.hold(patience=0.2)
        try:
            # Another command may have concluded or resumed the run meanwhile.
            if record.run.status == "InProgress" and Notes(record).job == notes.job:
                notes.conclude(state)
        finally:
            if not was_held:
                record.release()


def logs(record: Record, write: Callable[[bytes], None], console: Console, following: bool) -> None:
    disk_runs.tail(record, write, refresh if following else None, POLL_SECONDS)


def stop(record: Record) -> None:
    """Launchers that are running see the note, and have longer to save than scancel would leave them."""
    record.wait_for_submission()
    notes = Notes(record)
    if not notes.job:
        return
    state = slurm_commands.state(notes.job, record.folder)
    notes.add("stop")
    if state and not state.has_ended and not (state.name == "RUNNING" and notes.has("training")):
        slurm_commands.cancel(notes.job)
    _asked.pop(record.run.name, None)
