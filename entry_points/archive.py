"""Making the model folder into what an endpoint needs: the model, the handlers, and no checkpoints."""

from __future__ import annotations

import re
import shutil
from pathlib import Path

from . import folders
from .job import Job
from .report import say


def has_model() -> bool:
    model = folders.model()
    return bool(model and any(path.is_file() for path in model.rglob("*")))


def finish_model(job: Job, add_handlers: bool) -> None:
    """A hand-written estimator's model folder is left as its script wrote it."""
    model, output = folders.model(), folders.output_data()
    if not (job.bundled and model and model.is_dir()):
        return
    checkpoints = [path for path in model.iterdir() if path.is_dir() and re.fullmatch(r"checkpoint-\d+", path.name)]
    # Where checkpoints are all that the leader saved, they are the model.
    only_checkpoints = add_handlers and len(checkpoints) == len(list(model.iterdir()))
    if checkpoints and output and not only_checkpoints:
        (output / "checkpoints").mkdir(parents=True, exist_ok=True)
        for path in checkpoints:
            shutil.move(str(path), str(output / "checkpoints" / path.name))
        say(f"moved {len(checkpoints)} checkpoint folders from the model to the output's checkpoints/")
    if add_handlers:
        for name in job.manifest.serving_files:
            _copy_if_absent(job.launcher.parent / name, model / "code" / name)


def _copy_if_absent(source: Path, target: Path) -> None:
    """Handlers that the script saved itself win."""
    if source.is_file() and not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)
