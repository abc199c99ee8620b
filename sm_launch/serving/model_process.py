"""A run's archive, unpacked and loaded on this machine as an endpoint would load it, in a process of its own."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from sm_launch import control
from sm_launch.backends.local import overlay
from sm_launch.backends.local.environments import Environment, releases_of
from sm_launch.backends.local.hosts import Signals
from sm_launch.catalog.images import serving_image
from sm_launch.catalog.model_shapes import read_config
from sm_launch.console import Console
from sm_launch.entry_points.default_handlers.trained_settings import Training
from sm_launch.entry_points.host.launcher_log import Relay
from sm_launch.entry_points.shared import saved_releases
from sm_launch.entry_points.shared.folders import OPT_ML_PATTERN
from sm_launch.entry_points.shared.model_files import ADAPTER_BASE
from sm_launch.entry_points.shared.unpacking import unpack
from sm_launch.entry_points.startup import opt_ml
from sm_launch.errors import JobError, refusal
from sm_launch.runs.records import Record
from sm_launch.serving import archive_check, handler_worker

# InvokeEndpoint's limit on a request's body, and on an answer's.
MOST_BYTES = 6 << 20
_MOST_CAUSE = 2000


class Answer(NamedTuple):
    status: int
    kind: str
    body: bytes


def failure(status: int, cause: str) -> Answer:
    return Answer(status, handler_worker.JSON, json.dumps({"error": cause[:_MOST_CAUSE]}).encode())


def too_large(what: str) -> str:
    return f"{what} is larger than SageMaker's limit of {MOST_BYTES:,} bytes (6 MB)."


class Model:
    """It answers one request at a time, and is loaded anew after one that ended its process."""

    def __init__(
        self,
        folder: Path,
        python: str,
        program: str,
        framework: str,
        extra_path: str | None = None,
        quiet: bool = False,
    ) -> None:
        self._folder, self._python, self._quiet = folder, python, quiet
        self._command = [python, "-B", "-u", handler_worker.__file__, str(folder), program, framework]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("SAGEMAKER_")}
        paths = [extra_path and str(folder / "code" / extra_path), os.environ.get("PYTHONPATH")]
        self._environment = {
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            **inherited,
            "SAGEMAKER_PROGRAM": program,
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        }
        self._process: Any = None
        self._relay: Relay | None = None
        self._lock, self._closed = threading.Lock(), False

    def __enter__(self) -> Model:
        try:
            self._load()
        except BaseException:
            self._reap()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        with self._lock:
            self._reap()

    def close(self) -> None:
        """End the request that is being answered, and take no more."""
        self._closed = True
        self._kill()

    def ask(self, body: bytes, headers: dict[str, str]) -> Answer:
        """``headers`` have lower-case names."""
        with self._lock:
            try:
                if not self._closed and (self._process is None or self._process.poll() is not None):
                    self._load()
                if self._closed:
                    return failure(503, "The server is stopping.")
                handler_worker.send(self._process.stdin, body, headers=headers)
                head, answer = handler_worker.receive(self._process.stdout)
            except JobError as error:
                return failure(503, error.findings[0].message)
            except (EOFError, OSError):
                ending = self._reap()
                return failure(503, "The server is stopping.") if self._closed else failure(500, f"The model {ending}.")
        if head["status"] != 200:
            return failure(head["status"], answer.decode())
        return failure(500, too_large("The answer")) if len(answer) > MOST_BYTES else Answer(200, head["kind"], answer)

    def _load(self) -> None:
        self._reap()
        # In a session of its own, so that Ctrl-C reaches only this process, which ends it.
        self._process = subprocess.Popen(
            self._command,
            cwd=self._folder,
            env=self._environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL if self._quiet else subprocess.PIPE,
            start_new_session=True,
        )
        if self._process.stderr:
            # What handlers print may quote a request, whose escape codes must not reach the terminal.
            console, descriptor = Console(), os.dup(self._process.stderr.fileno())
            self._relay = Relay(descriptor, "", lambda lines: console.log(lines.decode(errors="replace")))
            self._process.stderr.close()
        try:
            head, _ = handler_worker.receive(self._process.stdout)
        except EOFError:
            raise refusal(f"the model does not load: it {self._reap()}.", "Check its model_fn, and memory.") from None
        if "error" not in head:
            return
        self._reap()
        if head["missing"] in ("torch", "transformers", "numpy", "peft"):
            message = f"serving this model needs {head['missing']}, which {self._python} lacks."
            raise refusal(message, "Install sm-launch with its extra `local`.")
        fix = "Ship that module, or list it in requirements.txt" if head["missing"] else "Mend that"
        raise refusal(f"the model does not load: {head['error'][:_MOST_CAUSE]}.", f"{fix}, and train again.")

    def _kill(self) -> None:
        if (process := self._process) and process.returncode is None:
            with contextlib.suppress(OSError):
                if os.name == "posix":
                    os.killpg(process.pid, signal.SIGKILL)
                else:
                    process.kill()

    def _reap(self) -> str:
        """End the process, and return a clause that says how it ended."""
        if not (process := self._process):
            return ""
        if not self._closed:
            # Its pipes close a moment before its exit status is there.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.5)
        self._kill()
        status, self._process = process.wait(), None
        if self._relay:
            self._relay.wait(2)
        for pipe in (process.stdin, process.stdout):
            with contextlib.suppress(OSError):
                pipe.close()
        return f"was killed by signal {-status}" if status < 0 else f"ended its process with status {status}"


class Unpacked(NamedTuple):
    folder: Path
    # It has the releases and the requirements that the model needs.
    python: str
    contents: archive_check.Contents

    @property
    def config(self) -> dict[str, object]:
        return read_config(self.folder / "config.json") or read_config(self.folder / ADAPTER_BASE)

    @property
    def trained(self) -> Training:
        """Its task is empty unless the built-in trainer has noted it."""
        return Training.load(str(self.folder))

    def model(self) -> Model:
        found = self.contents
        return Model(self.folder, self.python, found.program, found.framework, found.extra_path)


@contextlib.contextmanager
def loaded(record: Record, console: Console) -> Iterator[Model]:
    with unpacked(record, console) as saved, saved.model() as model:
        yield model


@contextlib.contextmanager
def unpacked(record: Record, console: Console) -> Iterator[Unpacked]:
    archive = control.archive(record, console)
    found = archive_check.check(archive, record.plan)
    # Not in the system's temporary folder, which is often in memory.
    with tempfile.TemporaryDirectory(prefix="serving-", dir=record.folder) as scratch:
        folder = Path(scratch, "model")
        with archive_check.reading(archive):
            unpack(archive, folder)
        # An endpoint has the model in /opt/ml/model, which handlers may spell out.
        opt_ml.rewrite(folder / "code", lambda text: re.sub(OPT_ML_PATTERN, lambda _: scratch, text))
        pins, has_own_requirements = saved_releases.read_requirements(folder)
        python = _interpreter(record.plan.python, saved_releases.of_model(folder), pins, console)
        if has_own_requirements:
            python = _install(python, folder / "code", Path(scratch, "environment"), console)
        yield Unpacked(folder, python, found)


def _interpreter(jobs_own: str | None, stated: str | None, pins: list[str], console: Console) -> str:
    """One with the Transformers that saved the model. An archive without ``pins`` has it ``stated`` in its config."""
    # The job's interpreter may be gone, or be only on a cluster's nodes.
    pythons = [os.path.abspath(shutil.which(jobs_own or "") or sys.executable), sys.executable]
    saved_by = pins[0].partition("==")[2] if pins else stated
    here = {found.transformers: python for python in pythons[::-1] if saved_by and (found := releases_of(python))}
    if not saved_by or saved_by in here:
        return here.get(saved_by, pythons[0])
    if not saved_releases.can_be_installed(saved_by):
        stand_in = str(serving_image("huggingface", f"{saved_by.partition('.')[0]}.999").transformers)
        console.say(f"Transformers {saved_by} saved this model and cannot be installed here, so {stand_in} serves it.")
        saved_by = stand_in
    environment = Environment(sys.executable, tuple(pins or [f"transformers=={saved_by}"]))
    if not environment.is_built:
        console.say(f"Installing Transformers {saved_by} for this model in {environment.folder}; this happens once.")
    try:
        return environment.build(console)
    except overlay.InstallError as error:
        message = f"this model needs Transformers {saved_by}, which could not be installed: {str(error).rstrip('.')}."
        raise refusal(message, "Try again with a package index in reach.") from None


def _install(python: str, code: Path, folder: Path, console: Console) -> str:
    def log(lines: bytes) -> None:
        if not signals.received:
            console.log(lines.decode(errors="replace"))

    signals = Signals()
    # pip has to be ended first, or it would go on writing in a folder that has been removed.
    with signals.caught():
        try:
            python = overlay.install(python, code, folder, log, signals.received)
        except overlay.InstallError as error:
            if not signals.received:
                message = f"the model's requirements cannot be installed: {error}"
                raise refusal(message, "Mend them, and train again.") from None
    if signals.received:
        raise KeyboardInterrupt
    return python
