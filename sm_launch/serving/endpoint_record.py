"""``endpoint.json`` in a run's folder: what ``deploy`` has made, or is about to make, in an account."""

import contextlib
import dataclasses
import json
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from sm_launch.aws.s3 import split_uri
from sm_launch.errors import JobError, refusal
from sm_launch.home import home, write_atomically
from sm_launch.runs import locks, records
from sm_launch.runs.status import Run

VERSION = 1
_FILE = "endpoint.json"
Part = Literal["bucket", "archive", "model", "configuration", "endpoint"]


@dataclass
class Deployment:
    run: str
    account: str
    region: str
    endpoint: str
    # The name of the model and the configuration. It has a random part, so whatever bears it is this deployment's.
    name: str
    instance: str
    image: str
    model_data: str
    usd_per_hour: float | None
    # What may exist because of this deployment, in the order of making.
    parts: list[Part] = field(default_factory=list)
    # What ``training_of`` said of the run when its model was deployed.
    trained: str | None = None

    @property
    def bucket(self) -> str:
        return split_uri(self.model_data)[0]

    @property
    def undeploy(self) -> str:
        return f"sm-launch undeploy {shlex.quote(self.run)}"

    @property
    def file(self) -> Path:
        return _path(self.run)

    def answers_to(self, name: str) -> bool:
        """SageMaker takes two names that differ only in case for one."""
        return name in (self.run, self.name) or name.lower() == self.endpoint.lower()

    def describe(self, part: Part) -> str:
        names = {"bucket": self.bucket, "archive": self.model_data, "endpoint": self.endpoint}
        return f"the {part} {names.get(part, self.name)}"

    def add(self, part: Part) -> None:
        self.parts.append(part)
        self._save()

    def drop(self, part: Part) -> None:
        self.parts.remove(part)
        self._save()

    def _save(self) -> None:
        if self.parts:
            write_atomically(self.file, json.dumps({"version": VERSION, **dataclasses.asdict(self)}, indent=1))
        else:
            self.file.unlink(missing_ok=True)


def training_of(run: Run) -> str:
    """It changes when a run is resumed, and with it the model."""
    return run.status if run.status == "Completed" else f"{run.status} after {run.seconds} s"


def load(run: str) -> Deployment | None:
    try:
        data = json.loads(_path(run).read_text(encoding="utf-8"))
        if data.pop("version") > VERSION:
            raise ValueError("it is from a newer sm-launch")
        return Deployment(**data)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        fix = "Upgrade sm-launch, or delete the run's endpoint in SageMaker's console and then this file."
        raise refusal(f"{_path(run)} cannot be read: {error}.", fix) from None


def everything(on_damage: Callable[[JobError], None] = lambda _: None) -> list[Deployment]:
    """An endpoint is billed, and has to be found, even if its run's record can no longer be read."""
    found = []
    for path in sorted(home().glob(f"runs/*/{_FILE}")):
        try:
            if made := load(path.parent.name):
                found.append(made)
        except JobError as error:
            on_damage(error)
    return found


@contextlib.contextmanager
def locked(run: str) -> Iterator[None]:
    """Not the run's own lock: a run that is training again must not keep its endpoint from being removed."""
    folder = records.run_folder(run) / "deploying"
    folder.mkdir(exist_ok=True)
    lock = locks.take(folder, patience=0)
    if not lock:
        raise refusal(f"another sm-launch is at work on the endpoint of {run}.", "Wait for it, or interrupt it.")
    with lock:
        yield


def _path(run: str) -> Path:
    return records.run_folder(run) / _FILE
