"""Run records: one folder a run under ``$SM_LAUNCH_HOME/runs``, with a versioned ``run.json``."""

import contextlib
import dataclasses
import json
import os
import shlex
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import TypeAdapter, ValidationError

from sm_launch import names
from sm_launch.errors import JobError, refusal, suggestion
from sm_launch.home import home, write_atomically
from sm_launch.plan import Plan, without_secrets
from sm_launch.redaction import HIDDEN, from_shell
from sm_launch.runs import locks
from sm_launch.runs.status import Jobs, Run

VERSION = 1
_RECORD, _BUNDLE, LOG = "run.json", "bundle.tar.gz", "log.txt"
_RUN = TypeAdapter(Run)


@dataclass
class Record:
    run: Run
    plan: Plan
    # The CreateTrainingJob body of the run's latest job, for a run on SageMaker.
    request: dict[str, Any] | None = None
    jobs: Jobs = field(default_factory=Jobs)
    # Held from before a run is recorded as in progress until SageMaker or Slurm has it, or the rehearsal has ended.
    lock: BinaryIO | None = field(default=None, compare=False, repr=False)
    # The folder of a record that only stands in for a run, and is never stored.
    scratch: Path | None = None
    _stored: str = field(default="", compare=False, repr=False)

    @property
    def folder(self) -> Path:
        return self.scratch or run_folder(self.run.name)

    @property
    def bundle(self) -> Path:
        return self.folder / _BUNDLE

    @property
    def log(self) -> Path:
        """The log of a run that is not on SageMaker."""
        return self.folder / LOG

    @property
    def archive(self) -> Path:
        """One name a job, so that a model from before a resume never passes for the one after."""
        return self.folder / (f"model-{len(self.jobs.earlier) + 1}.tar.gz" if self.jobs.earlier else "model.tar.gz")

    @property
    def job_name(self) -> str:
        assert self.request
        return str(self.request["TrainingJobName"])

    @property
    def secrets(self) -> dict[str, str]:
        """The variables whose values the record leaves out, for a run that is not on SageMaker."""
        hidden = self.plan.without_secrets().environment
        given = {name: value for name, value in self.plan.environment.items() if hidden[name] == HIDDEN}
        return {**given, **from_shell(self.plan.secrets)}

    @property
    def has_ended(self) -> bool:
        """Whether SageMaker has been seen to end the latest job. Another machine may have resumed the run since."""
        return self.jobs.confirmed and self.run.status != "InProgress"

    @property
    def diverged(self) -> bool:
        """Whether the built-in trainer's loss left the finite numbers. Such a run has failed, and has a model."""
        return bool(self.plan.task) and self.run.status == "Failed" and self.run.metrics.get("diverged") is not None

    @property
    def ran_as(self) -> Plan:
        """The plan on the instances that the latest job was given, or the dearest while that is not known."""
        return self.plan.on(self.jobs.instance)

    def command(self, verb: str) -> str:
        return f"sm-launch {verb} {shlex.quote(self.run.model_dir if self.scratch else self.run.name)}"

    def update(self, **changes: Any) -> None:
        """Change the run and store the record. The caller holds the lock."""
        self.run = dataclasses.replace(self.run, **changes)
        if self.run.status != "InProgress":
            self._stop_clock(time.time())
        elif self.plan.traits.is_rehearsal and self.jobs.since is None:
            self.jobs.since = time.time()
        text = self._as_json()
        write_atomically(self.folder / _RECORD, text)
        self._stored = text

    def note(self, **changes: Any) -> None:
        """Store what a watcher has learnt, unless another command has stored something since, such as a resume."""
        self.run = dataclasses.replace(self.run, **changes)
        if self._as_json() == self._stored:
            return
        # What cannot be stored is learnt again next time.
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            lock = self.lock or locks.take(self.folder, patience=0.2)
            if lock and not self.lock:
                stack.enter_context(lock)
            if lock and self._is_latest():
                self.update()

    def is_abandoned(self) -> bool:
        """Whether no other command holds the run, or has changed it since this record was read."""
        return (bool(self.lock) or not locks.is_held(self.folder)) and self._is_latest()

    def reload(self) -> None:
        stored = load(self.run.name)
        self.run, self.request, self.jobs, self._stored = stored.run, stored.request, stored.jobs, stored._stored

    def hold(self, patience: float) -> None:
        """Take the lock, and whatever its last holder stored."""
        if not self.lock:
            # Listed first, since taking the lock would make its file.
            files = [self.folder / name for name in (_RECORD, LOG, locks.NAME) if (self.folder / name).exists()]
            self.lock = locks.take(self.folder, patience)
            if not self.lock:
                raise self.still_going()
            self.reload()
            if self.jobs.since is not None:
                # Its last holder was killed, perhaps long ago. The last sign of life is the latest write.
                self._stop_clock(max(path.stat().st_mtime for path in files))

    def wait_for_submission(self) -> None:
        """Another command may be submitting the job just now, and holds the lock until the backend has it."""
        if lock := locks.take(self.folder, patience=60):
            lock.close()

    def release(self) -> None:
        if self.lock:
            self.lock.close()
            self.lock = None

    def still_going(self) -> JobError:
        fix = f"Follow it with `{self.command('logs -f')}`, or stop it with `{self.command('stop')}`."
        return refusal(f"the run {self.run.name} is still going.", fix)

    def refuse_if_completed(self) -> None:
        if self.run.status == "Completed":
            raise refusal(f"the run {self.run.name} has completed.", f"Its model is at {self.run.model_dir}.")

    def cleaned(self) -> JobError:
        message = f"the run {self.run.name} has been cleaned, and its code and checkpoints are not kept any more."
        return refusal(message, "Start a new run with `sm-launch train`.")

    def restore_secrets(self, given: dict[str, str] | None = None) -> None:
        """Take the values that the record does not hold from those given, or else this process's environment."""
        if not self.plan.traits.fetches_secrets:
            from_shell(self.plan.secrets)
        known = {**os.environ, **(given or {})}
        hidden = [name for name, value in self.plan.environment.items() if value == HIDDEN]
        missing = [name for name in hidden if name not in known]
        if missing:
            message = f"the run had the secret {', '.join(missing)}, whose value is not recorded."
            raise refusal(message, "Export it in this shell and run the command again.")
        secrets = {name: known[name] for name in hidden}
        self.plan = self.plan.model_copy(update={"environment": {**self.plan.environment, **secrets}})
        if self.request and secrets:
            self.request["Environment"].update(secrets)

    def _stop_clock(self, end: float) -> None:
        if self.jobs.since is not None:
            seconds = (self.run.seconds or 0) + max(end - self.jobs.since, 0)
            self.run, self.jobs.since = dataclasses.replace(self.run, seconds=round(seconds, 2)), None

    def _is_latest(self) -> bool:
        return (self.folder / _RECORD).read_text(encoding="utf-8") == self._stored

    def _as_json(self) -> str:
        data = {
            "version": VERSION,
            **dataclasses.asdict(self.run),
            "plan": self.plan.as_json(),
            "request": self.request and without_secrets(self.request),
            "jobs": self.jobs.model_dump(),
        }
        return json.dumps(data, indent=1)


def run_folder(name: str) -> Path:
    return home() / "runs" / name


def all_names() -> list[str]:
    return sorted(path.parent.name for path in home().glob(f"runs/*/{_RECORD}"))


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.now(timezone.utc) if seconds is None else datetime.fromtimestamp(seconds, timezone.utc)
    return moment.isoformat(timespec="milliseconds")


def refuse_taken(name: str) -> None:
    folder = run_folder(name)
    if _has_run(folder) or locks.is_held(folder):
        raise _taken(name)


@contextlib.contextmanager
def reserved(name: str) -> Iterator[BinaryIO]:
    """The lock of a new run's folder. If the block fails without a record, the name is free again."""
    folder, lock = run_folder(name), None
    try:
        for _ in range(3):
            folder.mkdir(parents=True, exist_ok=True)
            # A command that gave the name up has just removed the folder.
            with contextlib.suppress(FileNotFoundError):
                lock = locks.take(folder, patience=1)
                break
    except OSError as error:
        message = f"the run's folder {folder} cannot be made or locked: {error.strerror}."
        raise refusal(message, "Point SM_LAUNCH_HOME at a folder to write in, on a file system with flock.") from None
    if not lock:
        raise _taken(name)
    try:
        if _has_run(folder):
            raise _taken(name)
        yield lock
    except BaseException:
        with contextlib.suppress(OSError):
            if not _has_run(folder):
                for path in sorted(folder.iterdir(), key=lambda path: path.name == locks.NAME):
                    path.unlink()
                folder.rmdir()
        lock.close()
        raise


def forget(record: Record) -> None:
    """Take back the record of a job that is known not to exist."""
    (record.folder / _RECORD).unlink(missing_ok=True)


def load(name: str) -> Record:
    path = run_folder(name) / _RECORD
    if not (names.is_run_name(name) and path.is_file()):
        if names.is_run_name(name) and path.parent.is_dir() and locks.is_held(path.parent):
            raise refusal(f"the run {name} is still being packed or uploaded.", "Try again once it has started.")
        fix = suggestion(name, all_names(), "`sm-launch runs` lists them, and with --remote the account's.")
        raise refusal(f"there is no run named {name} in {home()}.", fix)
    try:
        return _parse(path)
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error).splitlines()[0]
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        raise refusal(f"{path} cannot be read: {problem}.", "Upgrade sm-launch, or restore the file.") from None


def _parse(path: Path) -> Record:
    text = path.read_text(encoding="utf-8")
    data = json.loads(text)
    if data["version"] > VERSION:
        raise ValueError(f"it has format {data['version']}, from a newer sm-launch")
    run, plan, request = _RUN.validate_python(data), Plan.model_validate(data["plan"]), data["request"]
    if run.name != path.parent.name:
        raise ValueError(f"it is the record of the run {run.name}")
    if not run.created:
        bundle = path.with_name(_BUNDLE)
        run = dataclasses.replace(run, created=timestamp((bundle if bundle.exists() else path).stat().st_mtime))
    datetime.fromisoformat(run.created or "")
    latest = request["TrainingJobName"] if plan.traits.is_billed else plan.name
    # A record without `jobs` tells of the first job and the latest.
    earlier = [] if latest == plan.name else [plan.name]
    jobs = data.get("jobs") or {"earlier": earlier, "confirmed": run.status != "InProgress"}
    return Record(run, plan, request, Jobs.model_validate(jobs), _stored=text)


def _has_run(folder: Path) -> bool:
    """Whether there is more than a crash leaves before the record is written."""
    try:
        return any(name not in (locks.NAME, _BUNDLE) and not name.startswith(".") for name in os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return False


def _taken(name: str) -> JobError:
    fix = f"Choose another --name, continue that run with `sm-launch resume`, or delete {run_folder(name)}."
    return refusal(f"there is already a run named {name}.", fix)
