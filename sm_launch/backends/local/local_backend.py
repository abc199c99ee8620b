"""A rehearsal's verbs. The process that follows a rehearsal also runs it."""

import contextlib
import dataclasses
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable

from sm_launch.backends import Request
from sm_launch.backends.disk import disk_runs
from sm_launch.backends.disk.disk_runs import archive as archive
from sm_launch.backends.disk.disk_runs import finished_trials as finished_trials
from sm_launch.backends.disk.disk_runs import log_end as log_end
from sm_launch.backends.disk.disk_runs import output_files as output_files
from sm_launch.backends.local import image_releases, overlay
from sm_launch.backends.local.hosts import Ending, Hosts, Signals
from sm_launch.backends.sagemaker import rendering
from sm_launch.bundle import packing
from sm_launch.console import Console
from sm_launch.describe_plans import describe_commands
from sm_launch.entry_points.shared.wording import plural
from sm_launch.errors import JobError, refusal
from sm_launch.plan import Plan
from sm_launch.runs import data_changes, locks, records
from sm_launch.runs.records import Record

POLL_SECONDS = 0.1
_STOP = "stop"
_KILLED = "The sm-launch process that ran it was killed, or the machine went down."
_CXX = "clang++" if sys.platform == "darwin" else "g++"


def check(plan: Plan) -> None:
    """Refuse what a rehearsal could not start."""
    assert plan.rehearsal
    if os.name != "posix":
        raise refusal("a rehearsal needs Linux or macOS.", "Run it under WSL, or submit with --backend sagemaker.")
    for name, place in plan.channels.items():
        if place.startswith("s3://"):
            flag = next((f"--input {key}" for key in plan.inputs if plan.inputs[key] == name), f"--data {name}")
            fix = f"Rehearse on a local sample with {flag}=PATH, or submit with --instance and --role."
            raise refusal(f"the channel {name} is in S3, and a rehearsal never contacts AWS.", fix)
    disk_runs.refuse_missing_data(plan)
    if plan.task and plan.compile and not plan.rehearsal.gpus:
        compiler = plan.environment.get("CXX") or os.environ.get("CXX") or _CXX
        if not shutil.which(compiler):
            fix = "Install it, name another in CXX, or rehearse with --no-compile."
            raise refusal(f"torch.compile on the CPU needs the C++ compiler {compiler}, which is not here.", fix)
    disk_runs.refuse_missing_modules(plan, plan.rehearsal.python, "a rehearsal")


def render(plan: Plan, contents: packing.Bundle, briefly: bool) -> Request:
    """A job with an instance has its request made too, so that the rehearsal finds what SageMaker would refuse."""
    assert plan.rehearsal
    if plan.instance:
        request = rendering.render(plan, contents, briefly)
    else:
        cost = "none on this machine; the budget applies with --instance" if plan.budget else "none on this machine"
        request = Request([("cost", cost)], describe_commands(plan))
    hosts, workers = plural(plan.rehearsal.hosts, "host"), plural(plan.rehearsal.workers, "worker")
    size = f"{hosts}, {workers} each, {'on GPUs' if plan.rehearsal.gpus else 'on the CPU'}"
    return dataclasses.replace(
        request, rows=[*request.rows, ("rehearsal", size), ("runs on", image_releases.describe(plan))]
    )


def submit(plan: Plan, contents: packing.Bundle, console: Console) -> Record:
    plan = image_releases.provide(plan, console)
    with records.reserved(plan.name) as lock:
        record = disk_runs.new_record(plan, contents, lock)
        record.update()
    return record


def restart(record: Record, console: Console, budget: float | None) -> None:
    record.plan = image_releases.provide(record.plan, console)
    check(record.plan)
    data_changes.check_resume(record, console)
    assert record.plan.rehearsal
    if budget:
        console.say("warning: --budget does nothing for a rehearsal, which costs nothing.")
    unbroken = record.plan.rehearsal.model_copy(update={"interrupt_after": None})
    record.plan = record.plan.model_copy(update={"rehearsal": unbroken})
    disk_runs.forget_metrics(record)
    (record.folder / _STOP).unlink(missing_ok=True)
    record.update(status="InProgress", failure_reason=None)


def detach(record: Record, console: Console) -> None:
    """Leave the rehearsal to a process of its own. That inherits the lock, so the run is never without a holder."""
    assert record.lock
    subprocess.Popen(
        [sys.executable, "-m", __name__, record.run.name, str(record.lock.fileno())],
        env={**os.environ, **record.secrets},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=[record.lock.fileno()],
        start_new_session=True,
    )


def follow(record: Record, console: Console) -> None:
    """Run the rehearsal to its end. After Ctrl-C the run is recorded as stopped, and then KeyboardInterrupt goes on."""
    signals = Signals()
    with signals.caught(), signals.asked_by(record.folder / _STOP), open(record.log, "ab", buffering=0) as file:

        def log(lines: bytes) -> None:
            with contextlib.suppress(OSError, ValueError):
                file.write(lines)
            console.relay(lines)

        try:
            ending = Hosts(record, log, signals).run()
        except (overlay.InstallError, OSError) as error:
            ending = signals.ending() or Ending(f"The rehearsal could not be set up: {error}")
        try:
            record.run = disk_runs.collect(record, log, completed=not ending.failure)
        except OSError as error:
            ending = Ending(ending.failure or f"The job's results could not be stored: {error}")
        status = "Stopped" if ending.stopped else "Failed" if ending.failure else "Completed"
        record.update(status=status, failure_reason=ending.failure, interruption=ending.interruption)
    if signal.SIGINT in signals.received:
        raise KeyboardInterrupt


def refresh(record: Record) -> None:
    """Whoever runs a rehearsal holds its lock, and records its end unless it is killed."""
    if record.run.status != "InProgress":
        return
    if locks.is_held(record.folder):
        record.reload()
        return
    try:
        record.hold(patience=0.2)
        if record.run.status == "InProgress":
            disk_runs.sync_checkpoints(record)
            record.update(status="Failed", failure_reason=_KILLED)
    except JobError:
        record.reload()
    finally:
        record.release()


def logs(record: Record, write: Callable[[bytes], None], console: Console, following: bool) -> None:
    disk_runs.tail(record, write, refresh if following else None, POLL_SECONDS)


def stop(record: Record) -> None:
    """The request is a file and not a signal, since the process's id may have passed to another."""
    (record.folder / _STOP).touch()


if __name__ == "__main__":
    detached = records.load(sys.argv[1])
    detached.lock = os.fdopen(int(sys.argv[2]), "ab", buffering=0)
    detached.restore_secrets()
    follow(detached, Console())
