"""When a job has to stop so that it can save before its time limit, and how a job that was stopped ends.

Only the leader keeps the time. The other hosts hear of the stop from it.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Callable

from ..shared import folders, model_files
from ..shared.cluster import Cluster
from ..shared.socket_messages import BYTES_A_SECOND, Message, number
from ..shared.wording import duration
from . import job_state, model_folder
from .job_state import GRACE_SECONDS, STATE_VARIABLE, JobState
from .launcher_log import FailureFile, say
from .script_call import ScriptCall

# A resumed job has the bundle of the first, and may have another limit.
LIMIT_VARIABLE = "SM_LAUNCH_MAX_RUN"
# Beside the failure file: how far a stopped job got, and what it saved.
PROGRESS_FILE = "stopped"
AT_LIMIT = "Stopped at its time limit."

_LEAST_MARGIN_SECONDS = 60.0
_IMAGE_SECONDS = 900.0
_PACE_SECONDS = 120.0
_NOTE_SECONDS = 30.0


class Deadline:
    def __init__(self, job: ScriptCall, cluster: Cluster, leads: bool) -> None:
        self._job, self._cluster, self._leads = job, cluster, leads
        self._name, self._began = os.environ.get("TRAINING_JOB_NAME", ""), time.time()
        given = os.environ.pop(STATE_VARIABLE, None)
        self._file = Path(given) if given else None
        self.on_sagemaker = bool(job.region and self._name and not given)
        checkpoints = folders.checkpoints()
        self._notes = checkpoints / folders.JOB_NOTES if checkpoints and self.on_sagemaker else None
        self._state, self._read_at, self._noted_at = JobState(), 0.0, 0.0
        self._watcher: subprocess.Popen[bytes] | None = None
        # The limit comes between these two moments, for all that is known without asking.
        self._earliest = self._latest = math.inf
        self._limit = float(os.environ.get(LIMIT_VARIABLE) or job.manifest.max_run or math.inf)
        self._said: set[str] = set()
        # What the script has told through `Checkpoints`.
        self._step = self._last_step = self._saved_step = 0
        self._needs = self._needs_to_finish = 0.0
        self._is_measured = False
        self._first_report: tuple[float, int] | None = None
        self._stopped_at, self._reason = 0.0, ""
        if leads and self.on_sagemaker:
            self._start_asking()
        elif leads and cluster.on_slurm and os.environ.get("SLURM_JOB_END_TIME", "").isdecimal():
            self._earliest = float(os.environ["SLURM_JOB_END_TIME"])

    def hear(self, report: Message) -> None:
        step = int(number(report, "step"))
        if step and (self._first_report is None or step < self._step):
            self._first_report = time.time(), step
        self._step, self._last_step = step, int(number(report, "last_step"))
        self._saved_step, self._needs = int(number(report, "saved_step")), number(report, "seconds_to_stop")
        self._needs_to_finish, self._is_measured = number(report, "seconds_to_finish"), bool(report.get("is_measured"))

    def reason_to_stop(self, workers_can_save: Callable[[], bool]) -> str | None:
        self._look()
        now = time.time()
        if self._state.stopping:
            return AT_LIMIT if now >= self._ends else "Stopped on request."
        if math.isinf(self._ends):
            return None
        stop_at = self._ends - self._margin()
        if now < stop_at:
            self._check_pace(stop_at)
        elif not workers_can_save():
            # It may yet finish, or begin to train, and a signal would only end it sooner.
            self._warn_once(
                "unsaved", "the time limit is near, and the script is not ready to save when it is stopped."
            )
        elif not self._finishes_in_time():
            say(f"the time limit comes in {duration(max(0, self._ends - now))}, so the job saves and stops")
            return AT_LIMIT
        return None

    def seconds_to_save(self) -> float:
        left = self._ends - time.time() if not self._state.stopping else 0.0
        return max(left, 0.0) + max(self._job.manifest.stop_timeout, 1.0)

    def begin_stop(self, reason: str) -> None:
        """Each host calls this when the job stops for a reason that `reason_to_stop` gave."""
        self._stopped_at, self._reason = time.time(), reason
        if self._leads:
            # It is written again at the end, which may be too late for the upload.
            self._note("stopped", reason)

    def end_stop(self, failure: FailureFile) -> bool:
        """Say what a stopped job leaves. Returns whether this host has to report success."""
        progress, output = self._progress() if self._leads else "", folders.output()
        if progress and output:
            with contextlib.suppress(OSError):
                (output / PROGRESS_FILE).write_text(progress)
        if not self._reason:
            return False
        reason = f"{self._reason} {progress}".strip()
        if self.on_sagemaker:
            self._end_on_sagemaker(reason)
        elif self._leads:
            failure.write(reason)
            if self._cluster.on_slurm:
                # The batch script requeues a job that has this note.
                (self._job.launcher.parents[1] / "slurm" / f"{os.environ['SLURM_JOB_ID']}.limit").touch()
        return self.on_sagemaker

    def close(self) -> None:
        if self._watcher and self._file:
            self._watcher.kill()
            self._watcher.communicate()
            shutil.rmtree(self._file.parent, ignore_errors=True)

    @property
    def _ends(self) -> float:
        return self._state.ends or self._earliest

    def _margin(self) -> float:
        """A short job keeps two thirds of its time for training, unless its saves have been seen to need more."""
        margin = min(max(self._needs, _LEAST_MARGIN_SECONDS), (self._ends - self._began) / 3)
        after_limit = 0 if self._cluster.on_slurm else GRACE_SECONDS / 2
        return max(margin, self._needs - after_limit) if self._is_measured else margin

    def _finishes_in_time(self) -> bool:
        """Whether the last steps, even at half the pace so far, and the model's save will be over before the limit."""
        if 0 < self._last_step <= self._step:
            return True
        if not (self._last_step and self._first_report and self._step > self._first_report[1]):
            return False
        (then, first_step), now = self._first_report, time.time()
        rest = (self._last_step - self._step) * (now - then) / (self._step - first_step)
        return now + 2 * rest + self._needs_to_finish < self._ends

    def _start_asking(self) -> None:
        used = 0.0
        if self._notes:
            with contextlib.suppress(OSError, ValueError):
                used = float((self._notes / f"{self._name}.seconds").read_text())
        self._latest = self._began + self._limit - used
        self._earliest = _clock_start(self._limit) + self._limit - used
        self._file = Path(tempfile.mkdtemp(prefix="sm-launch-"), "state.json")
        words = [str(self._file), self._name, str(self._job.region), os.environ.get("SM_MODULE_DIR", "")]
        self._watcher = subprocess.Popen([sys.executable, job_state.__file__, *words], stdin=subprocess.PIPE, bufsize=0)

    def _look(self) -> None:
        now = time.monotonic()
        if self._file and now - self._read_at > 0.2:
            self._state, self._read_at = job_state.read_state(self._file), now
            if self._state.warning:
                self._warn_once("unheard", self._state.warning)
        is_spot = os.environ.get("SM_LAUNCH_SPOT") == "1"
        if is_spot and math.isfinite(self._earliest) and now - self._noted_at > _NOTE_SECONDS:
            self._noted_at = now
            # Transformers' scripts refuse an `output_dir` that holds something and no checkpoint.
            if self._notes and any(self._notes.parent.glob("*")):
                self._note("seconds", str(self._limit - (self._ends - time.time()) + _NOTE_SECONDS))

    def _note(self, kind: str, text: str) -> None:
        if self._notes:
            with contextlib.suppress(OSError):
                self._notes.mkdir(exist_ok=True)
                (self._notes / f"{self._name}.{kind}").write_text(text)

    def _check_pace(self, stop_at: float) -> None:
        if not self._first_report:
            return
        (then, first_step), now = self._first_report, time.time()
        if self._step <= first_step or now - then < min(_PACE_SECONDS, (stop_at - then) / 5):
            return
        pace = (self._step - first_step) / (now - then)
        reached = int(self._step + pace * (stop_at - now))
        if reached < self._last_step:
            self._warn_once(
                "pace",
                f"at this pace the time limit comes near step {reached:,} of {self._last_step:,}, and the rest needs "
                f"{duration((self._last_step - reached) / pace)} more. The job will save there, and can be resumed.",
            )

    def _warn_once(self, subject: str, text: str) -> None:
        if subject not in self._said:
            self._said.add(subject)
            say(f"warning: {text}")

    def _progress(self) -> str:
        saved, model = [f"checkpoint-{self._saved_step}"] if self._saved_step else [], folders.model()
        has_weights = model_folder.what_is_saved() == model_folder.Saved.MODEL
        if model and has_weights and not model_files.fault(model_files.in_folder(model), is_finished=True):
            saved.append("a model")
        left = " and ".join(saved)
        if not self._step:
            return f"It left {left}." if left else ""
        out_of = f" of {self._last_step:,}" if self._last_step else ""
        return f"It got to step {self._step:,}{out_of}, and left {left or 'nothing new'}."

    def _end_on_sagemaker(self, reason: str) -> None:
        """A job that exits with 0 is `Completed` unless it is being stopped, and with any other status `Failed`."""
        if self._leads:
            self._note("stopped", reason)
            place = "with `sm-launch resume`, or with a new job that has the same checkpoint_s3_uri"
            say(f"{reason} Continue it {place}.")
        # AWS does not promise to upload what is in the checkpoint folder when the container ends.
        time.sleep(_bytes_since(self._stopped_at) / BYTES_A_SECOND)
        if not (self._watcher and self._watcher.stdin):
            return
        with contextlib.suppress(OSError):
            self._watcher.stdin.write(b"stop\n")
        # Where the job may not stop itself, SageMaker does so at the limit.
        until = (self._state.ends or self._latest) + min(60.0, self._limit / 10)
        while not self._state.stopping and time.time() < until:
            time.sleep(0.1)
            self._look()


def _clock_start(limit: float) -> float:
    """An early guess at when SageMaker's clock started: before the data and the image came, and after the boot."""
    signs, config, model = [time.time()], folders.config(), folders.model()
    channels = [Path(place) for name, place in os.environ.items() if name.startswith("SM_CHANNEL_")]
    for folder in filter(None, [config, *channels]):
        with contextlib.suppress(OSError):
            # The files of a mounted file system are older than the job.
            if model and folder.stat().st_dev == model.stat().st_dev:
                signs += [path.lstat().st_ctime for path in itertools.islice(folder.iterdir(), 1000)]
    # A host from a warm pool has booted long before, so the boot is only a bound.
    booted = time.time() - time.monotonic()
    return max(booted, min(signs) - min(_IMAGE_SECONDS, limit / 3))


def _bytes_since(moment: float) -> int:
    total, checkpoints = 0, folders.checkpoints()
    for path in checkpoints.rglob("*") if checkpoints else ():
        with contextlib.suppress(OSError):
            found = path.lstat()
            total += found.st_size if found.st_mtime >= moment else 0
    return total
