"""A rehearsal's verbs. The process that follows a rehearsal also runs it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from sm_launch.backends import Request
from sm_launch.backends.disk import disk_runs
from sm_launch.backends.disk.host_results import collect, packed, sync_checkpoints
from sm_launch.backends.disk.host_results import finished_trials as finished_trials
from sm_launch.backends.disk.host_results import output_files as output_files
from sm_launch.backends.local import overlay
from sm_launch.backends.local.container import Container
from sm_launch.backends.local.hosts import Ending, Signals, run_hosts
from sm_launch.backends.sagemaker import rendering
from sm_launch.bundle import packing
from sm_launch.console import Console
from sm_launch.describe_plans import describe_commands
from sm_launch.entry_points.shared.wording import plural
from sm_launch.errors import JobError, refusal
from sm_launch.plan import Plan
from sm_launch.runs import data_changes, locks, records
from sm_launch.runs.records import Record, Run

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
    return dataclasses.replace(request, rows=[*request.rows, ("rehearsal", size)])


def submit(plan: Plan, contents: packing.Bundle, console: Console) -> Record:
    with records.reserved(plan.name) as lock:
        record = disk_runs.new_record(plan, contents, lock)
        record.update()
    return record


def restart(record: Record, console: Console, budget: float | None) -> None:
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


def follow(record: Record, console: Console) -> Run:
    """Run the rehearsal to its end. After Ctrl-C the run is recorded as stopped, and then KeyboardInterrupt goes on."""
    plan, signals, containers = record.plan, Signals(), _containers(record)
    assert plan.rehearsal
    assert record.lock
    lock = record.lock.fileno()
    with signals.caught(), signals.asked_by(record.folder / _STOP), _logging(record, console) as log:
        try:
            ending = _attempt(record, containers, lock, log, signals, plan.rehearsal.interrupt_after)
            if ending.reclaimed:
                log(b"sm-launch: rehearsing a spot reclaim: all hosts were killed, and start again\n")
                ending = _attempt(record, containers, lock, log, signals, None)
        except (overlay.InstallError, OSError) as error:
            ending = signals.ending() or Ending(f"The rehearsal could not be set up: {error}")
        try:
            results = collect(record, [each.root for each in containers], log, completed=not ending.failure)
        except OSError as error:
            results, ending = {}, Ending(ending.failure or f"The job's results could not be stored: {error}")
        status = "Stopped" if ending.stopped else "Failed" if ending.failure else "Completed"
        run = record.update(status=status, failure_reason=ending.failure, **results)
    if signal.SIGINT in signals.received:
        raise KeyboardInterrupt
    return run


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
            sync_checkpoints(record, [each.root for each in _containers(record)])
            record.update(status="Failed", failure_reason=_KILLED)
    except JobError:
        record.reload()
    finally:
        record.release()


def logs(record: Record, write: Callable[[bytes], None], console: Console, following: bool) -> None:
    disk_runs.tail(record, write, refresh if following else None, POLL_SECONDS)


def stop(record: Record) -> None:
    """By a file and not a signal, since a process's number may have passed to another."""
    (record.folder / _STOP).touch()


def archive(record: Record, console: Console) -> Path | None:
    return packed(record)


def _containers(record: Record) -> list[Container]:
    rehearsal = record.plan.rehearsal
    assert rehearsal
    return [Container(record.plan, rehearsal, record.folder, index) for index in range(rehearsal.hosts)]


def _attempt(
    record: Record,
    containers: list[Container],
    lock: int,
    log: Callable[[bytes], None],
    signals: Signals,
    reclaim_after: float | None,
) -> Ending:
    assert record.plan.rehearsal
    # SageMaker keeps only the checkpoints of an interrupted job, merged in S3, and gives every new host all of them.
    synced = sync_checkpoints(record, [each.root for each in containers])
    shutil.rmtree(record.folder / "hosts", ignore_errors=True)
    for container in containers:
        container.build(record.bundle)
        shutil.copytree(synced, container.root / "arriving", symlinks=True)
        os.rename(container.root / "arriving", container.checkpoints)
    # From here the hosts' copies are the truth, so that what they delete stays deleted.
    shutil.rmtree(synced)
    synced.mkdir()
    python = record.plan.rehearsal.python
    if not record.plan.task:
        # The built-in trainer's pins are for the image, not for this machine.
        python = overlay.install(python, containers[0].code, record.folder / "environment", log, signals.received)
    return signals.ending() or run_hosts(containers, python, lock, log, signals, reclaim_after)


@contextlib.contextmanager
def _logging(record: Record, console: Console) -> Iterator[Callable[[bytes], None]]:
    with open(record.log, "ab", buffering=0) as file:

        def log(lines: bytes) -> None:
            with contextlib.suppress(OSError, ValueError):
                file.write(lines)
            console.log(lines.decode(errors="replace"))

        try:
            yield log
        finally:
            console.end_progress()


if __name__ == "__main__":
    detached = records.load(sys.argv[1])
    detached.lock = os.fdopen(int(sys.argv[2]), "ab", buffering=0)
    detached.restore_secrets()
    follow(detached, Console())
