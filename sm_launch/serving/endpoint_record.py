"""``endpoint.json`` in a run's folder: what ``deploy`` has made, or is about to make, in an account.

While an endpoint is updated, two deployments lay claim to it, and the configuration that SageMaker reports says which
one has it. A run's second deployment is in ``endpoint-<name>.json`` until its first is gone.
"""

import contextlib
import dataclasses
import json
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from sm_launch.aws.s3 import split_uri
from sm_launch.errors import JobError, refusal
from sm_launch.home import home, write_atomically
from sm_launch.runs import locks, records

VERSION = 1
_FILE = "endpoint.json"
_FILES = "endpoint*.json"
# In the order of making. The trial is an endpoint with the deployment's own name, on which a successor is checked.
Part = Literal["bucket", "archive", "model", "configuration", "trial", "endpoint"]
# What the default handlers of a text model take.
Takes = Literal["mask", "prompt", "text"]
# These are stored only until the model has answered, so that release 43fb70c can read the record from then on.
_OF_THE_CHECK = ("is_unproven", "takes", "startup_seconds", "replaces")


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
    # Whether the model has yet to answer. Only such a deployment is removed when it does not.
    is_unproven: bool = False
    takes: Takes | None = None
    startup_seconds: int = 0
    # The name of the deployment whose endpoint this one is to take over.
    replaces: str | None = None
    # The folder or archive that the model is from, if no run has made it.
    source: str | None = None

    @property
    def bucket(self) -> str:
        return split_uri(self.model_data)[0]

    @property
    def deploy(self) -> str:
        return f"sm-launch deploy {shlex.quote(self.source or self.run)}"

    @property
    def undeploy(self) -> str:
        # The run's name may mean another deployment too, as it does if the endpoint bears it and has been updated.
        is_alone = not self.replaces and all(
            each.name == self.name for each in everything() if each.answers_to(self.run)
        )
        return f"sm-launch undeploy {shlex.quote(self.run if is_alone else self.name)}"

    @property
    def file(self) -> Path:
        first = _path(self.run)
        own = first.with_name(f"endpoint-{self.name}.json")
        holder = None if own.exists() else _read(first)
        return own if own.exists() or (holder and holder.name != self.name) else first

    @property
    def place(self) -> tuple[str, str, str]:
        """Deployments with the same place are an endpoint's model and its successor."""
        return self.account, self.region, self.endpoint.lower()

    @property
    def is_billed(self) -> bool:
        return "trial" in self.parts or "endpoint" in self.parts

    @property
    def host_name(self) -> str:
        """The name of the endpoint that runs this deployment's model now."""
        return self.name if "trial" in self.parts else self.endpoint

    def answers_to(self, name: str) -> bool:
        """SageMaker takes two names that differ only in case for one."""
        return name in (self.run, self.name) or name.lower() == self.endpoint.lower()

    def describe(self, part: Part) -> str:
        if part == "trial":
            return f"the trial endpoint {self.name}"
        names = {"bucket": self.bucket, "archive": self.model_data, "endpoint": self.endpoint}
        return f"the {part} {names.get(part, self.name)}"

    def add(self, part: Part) -> None:
        self.parts = [each for each in get_args(Part) if each == part or each in self.parts]
        self._save()

    def drop(self, part: Part) -> None:
        self.parts.remove(part)
        self._save()

    def mark_proven(self) -> None:
        self.is_unproven, self.replaces = False, None
        self._save()

    def _save(self) -> None:
        file = self.file
        if self.parts:
            left_out: tuple[str, ...] = () if self.is_unproven else _OF_THE_CHECK
            left_out += () if self.source else ("source",)
            fields = {key: value for key, value in dataclasses.asdict(self).items() if key not in left_out}
            write_atomically(file, json.dumps({"version": VERSION, **fields}, indent=1))
            return
        file.unlink(missing_ok=True)
        if file.name == _FILE and (other := next(file.parent.glob(_FILES), None)):
            other.replace(file)


def training_of(record: records.Record) -> str:
    """It changes with the model: when a run is resumed, or a folder is saved anew."""
    run = record.run
    if record.scratch:
        return f"saved at {run.created}"
    return run.status if run.status == "Completed" else f"{run.status} after {run.seconds} s"


def load(run: str) -> Deployment | None:
    return _read(_path(run))


def of_run(run: str) -> list[Deployment]:
    """A successor comes first. Unlike ``everything``, it refuses a record that cannot be read."""
    found = filter(None, map(_read, sorted(records.run_folder(run).glob(_FILES))))
    return sorted(found, key=lambda each: not each.replaces)


def predecessor(made: Deployment) -> Deployment | None:
    return next((each for each in everything() if each.name == made.replaces), None)


def _read(path: Path) -> Deployment | None:
    try:
        data = json.loads(path.read_text(encoding="utf-8"))
        if data.pop("version") > VERSION:
            raise ValueError("it is from a newer sm-launch")
        return Deployment(**data)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        fix = "Upgrade sm-launch, or delete the run's endpoint in SageMaker's console and then this file."
        raise refusal(f"{path} cannot be read: {error}.", fix) from None


def everything(on_damage: Callable[[JobError], None] = lambda _: None) -> list[Deployment]:
    """An endpoint is billed, and has to be found, even if its run's record can no longer be read."""
    found = []
    for path in sorted(home().glob(f"runs/*/{_FILES}")):
        try:
            if made := _read(path):
                found.append(made)
        except JobError as error:
            on_damage(error)
    return found


@contextlib.contextmanager
def locked(run: str) -> Iterator[None]:
    """Not the run's own lock: a run that is training again must not keep its endpoint from being removed."""
    folder = records.run_folder(run) / "deploying"
    folder.mkdir(parents=True, exist_ok=True)
    lock = locks.take(folder, patience=0)
    if not lock:
        raise refusal(f"another sm-launch is at work on the endpoint of {run}.", "Wait for it, or interrupt it.")
    with lock:
        yield


def _path(run: str) -> Path:
    return records.run_folder(run) / _FILE
