"""Sweep records: one folder a sweep under ``$SM_LAUNCH_HOME/sweeps``, with a versioned ``sweep.json``."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, ValidationError

from sm_launch import names
from sm_launch.errors import JobError, refusal, suggestion
from sm_launch.home import home, write_atomically
from sm_launch.runs import locks, records

VERSION = 1


class Row(BaseModel):
    # The run's name. It has no record until it has been started.
    run: str
    # What the sweep sets for this run, as text, by the key that the user gave.
    settings: dict[str, str]
    # Why it was not started, if it was not.
    refusal: str | None = None
    # Digests of the row's settings, and of the job keys that its run was started with.
    identity: str = ""
    job: str = ""
    # The source folder's files that its run depends on. A row without them is judged by its run's bundle.
    source: dict[str, str] | None = None

    @property
    def has_run(self) -> bool:
        return (records.run_folder(self.run) / "run.json").is_file()


class Sweep(BaseModel):
    version: int = VERSION
    name: str
    rows: list[Row]
    # Runs that were replaced, or that the latest command left out. They count towards the budget.
    earlier: list[Row] = []
    budget: float | None = None

    @property
    def started(self) -> list[Row]:
        return [row for row in (*self.earlier, *self.rows) if row.has_run]

    @property
    def last_logged(self) -> float:
        """When one of its runs on this machine or on Slurm last wrote to its log."""
        logs = (records.run_folder(row.run) / records.LOG for row in self.started)
        return max((log.stat().st_mtime for log in logs if log.exists()), default=0.0)

    def save(self) -> None:
        write_atomically(_path(self.name), self.model_dump_json(indent=1))


def exists(name: str) -> bool:
    return names.is_run_name(name) and _path(name).is_file()


def load(name: str) -> Sweep:
    if not exists(name):
        raise refusal(f"there is no sweep named {name} in {home()}.", suggestion(name, _names(), "Check the name."))
    try:
        data = json.loads(_path(name).read_bytes())
        if isinstance(data, dict) and data.get("version", VERSION) > VERSION:
            raise ValueError(f"it has format {data['version']}, from a newer sm-launch")
        sweep = Sweep.model_validate(data)
        if sweep.name != name:
            raise ValueError(f"it is the record of the sweep {sweep.name}")
    except (OSError, ValueError, TypeError, RecursionError) as error:
        problem = str(error).splitlines()[0]
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            problem = f"{'.'.join(map(str, first['loc'])) or 'the whole'}: {first['msg']}"
        fix = "Upgrade sm-launch, or restore the file."
        raise refusal(f"{_path(name)} cannot be read: {problem}.", fix) from None
    return sweep


def of_run(run: str) -> Sweep | None:
    for name in _names():
        # A damaged record must not keep every run from being resumed.
        with contextlib.suppress(JobError):
            sweep = load(name)
            if any(row.run == run for row in sweep.started):
                return sweep
    return None


@contextlib.contextmanager
def held(name: str) -> Iterator[None]:
    """Only one command at a time starts a sweep's runs and shares out its budget."""
    folder, lock = _path(name).parent, None
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        lock = locks.take(folder, patience=0.2)
    if not lock:
        raise refusal(f"another command is running the sweep {name}.", "Wait for it, or stop it with Ctrl-C.")
    with lock:
        try:
            yield
        finally:
            if not exists(name):
                with contextlib.suppress(OSError):
                    (folder / locks.NAME).unlink()
                    folder.rmdir()


def _names() -> list[str]:
    return [path.parent.name for path in home().glob("sweeps/*/sweep.json")]


def _path(name: str) -> Path:
    return home() / "sweeps" / name / "sweep.json"
