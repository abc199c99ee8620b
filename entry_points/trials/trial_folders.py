"""Where each trial's files go on one host, so that no trial finds those of another."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
from pathlib import Path

from ..shared import folders
from ..shared.failure_reasons import LaunchError
from .trial_results import METRICS, RESULTS

# These are our own files, of this set of trials or another, and the marks of SageMaker's agent.
_NOT_THE_SCRIPTS = re.compile(r"\d{8}-\d{6}-\w+_\d+(\.log|\.begun)?|\.?trials(-.+)?\.json|.*\.sagemaker-upload.*")


class TrialFiles:
    def __init__(self, stamp: str) -> None:
        output, checkpoints = folders.output_data(), folders.checkpoints()
        if not (output and checkpoints):
            raise LaunchError("Trials need folders to write in. Set SM_OUTPUT_DATA_DIR and SM_LAUNCH_CHECKPOINT_DIR.")
        output.mkdir(parents=True, exist_ok=True)
        self._stamp, self.output, self.checkpoints = stamp, output, checkpoints
        self._loose_before: dict[Path, int] = {}
        # The model and the output files of the trial to fall back on.
        self._kept_model: Path | None = None
        self._kept_output: list[Path] = []

    def close(self) -> None:
        """Drop the model that was kept to fall back on."""
        if self._kept_model:
            shutil.rmtree(self._kept_model, ignore_errors=True)
            self._kept_model = None

    def log(self, number: int) -> Path:
        return self.output / f"{self._stamp}_{number}.log"

    def own_output(self, number: int) -> Path:
        return _made(self.output / f"trial-{number}")

    def own_checkpoints(self, number: int) -> Path:
        return _made(self.checkpoints / f"{self._stamp}_{number}")

    def make_room(self, last: int, keep: bool) -> None:
        """``last`` is the trial that this launcher has just finished, or 0. With ``keep``, it can be brought back."""
        model, job_output = folders.model(), folders.output()
        if last:
            ours = re.compile(rf"{re.escape(self._stamp)}_\d+\.log|trial-\d+|{RESULTS}")
            written = [path for path in self.output.iterdir() if not ours.fullmatch(path.name)]
            moved = [_move(path, self.own_output(last)) for path in written]
            if keep:
                self._kept_output = moved
                self._keep_model(model)
        # The folder itself may be a mount.
        doomed = list(model.iterdir()) if model and model.is_dir() else []
        for path in [*doomed, self.output / METRICS, *([job_output / "failure"] if job_output else [])]:
            _remove(path)
        self._loose_before = self._loose_files()

    def bring_back(self) -> None:
        """Put the kept trial's model and output files in the run's own places, which ``make_room`` has emptied."""
        model = folders.model()
        if model and self._kept_model:
            _move_contents(self._kept_model, model)
        for path in self._kept_output:
            _move(path, self.output)

    def begin(self, number: int) -> bool:
        """The leader marks the trial as begun. Returns whether an earlier attempt left something to go on from."""
        mark = self.checkpoints / f"{self._stamp}_{number}.begun"
        has_own = any(p.is_file() and folders.JOB_NOTES not in p.parts for p in self.own_checkpoints(number).rglob("*"))
        resumes = has_own or (mark.exists() and bool(self._loose_before))
        mark.write_text("This trial has begun.\n")
        return resumes

    def gather_checkpoints(self, number: int) -> None:
        """A script may have /opt/ml/checkpoints written into it, and would resume the next trial from there."""
        if self._loose_files().items() - self._loose_before.items():
            for path in self._loose():
                _move(path, self.own_checkpoints(number))

    def keep_log(self, number: int) -> None:
        shutil.copyfile(self.log(number), self.checkpoints / self.log(number).name)

    def restore_log(self, number: int) -> bool:
        kept = self.checkpoints / self.log(number).name
        if kept.is_file():
            shutil.copyfile(kept, self.log(number))
        return self.log(number).is_file()

    def _keep_model(self, model: Path | None) -> None:
        self.close()
        if model and model.is_dir():
            # Beside the folder a move is free. But a mount's parent may be the container's own small disk.
            place = None if os.path.ismount(model) or not os.access(model.parent, os.W_OK) else model.parent
            self._kept_model = Path(tempfile.mkdtemp(prefix=".kept-model-", dir=place))
            _move_contents(model, self._kept_model)

    def _loose(self) -> list[Path]:
        return [path for path in self.checkpoints.iterdir() if not _NOT_THE_SCRIPTS.fullmatch(path.name)]

    def _loose_files(self) -> dict[Path, int]:
        found = {}
        for top in self._loose():
            # Hosts may share the folder, and another may be moving the same files.
            with contextlib.suppress(FileNotFoundError):
                found.update({path: path.stat().st_mtime_ns for path in (top, *top.rglob("*")) if path.is_file()})
        return found


def _made(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _move(path: Path, folder: Path) -> Path:
    target = folder / path.name
    with contextlib.suppress(FileNotFoundError):
        while os.path.lexists(target):
            target = target.with_name(f"{target.name}~")
        os.rename(path, target)
    return target


def _move_contents(source: Path, target: Path) -> None:
    for path in list(source.iterdir()):
        shutil.move(str(path), target / path.name)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
