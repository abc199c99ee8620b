"""Making the model folder into what an endpoint needs: the model, the handlers, and no checkpoints or keys."""

from __future__ import annotations

import contextlib
import enum
import re
import shutil
from pathlib import Path

from ..manifest import OURS
from ..shared import folders, saved_releases
from .launcher_log import say
from .script_call import ScriptCall

_CHECKPOINT = r"checkpoint-\d+"
_NOT_THE_MODEL = re.compile(rf"{_CHECKPOINT}|runs|logs|events\.out\..*")
_NOT_WEIGHTS = (".json", ".txt", ".md", ".log", ".csv", ".yaml", ".jinja")


class Saved(enum.IntEnum):
    NOTHING = 0
    # Checkpoints, logs or settings, and no weights beside them.
    NO_FINAL_MODEL = 1
    MODEL = 2


def what_is_saved() -> Saved:
    model = folders.model()
    files = [path.relative_to(model) for path in model.rglob("*") if path.is_file()] if model else []
    weights = (f for f in files if not (_NOT_THE_MODEL.fullmatch(f.parts[0]) or f.suffix in _NOT_WEIGHTS))
    return Saved.MODEL if any(weights) else Saved.NO_FINAL_MODEL if files else Saved.NOTHING


def finish_model(job: ScriptCall, saved: Saved, leads: bool) -> None:
    """``saved`` is the most that any host has. A hand-written estimator's folder is left as its script wrote it."""
    model, output = folders.model(), folders.output_data()
    if not (job.bundled and model and model.is_dir() and saved):
        return
    remove_credentials(job)
    checkpoints = [path for path in model.iterdir() if path.is_dir() and re.fullmatch(_CHECKPOINT, path.name)]
    if checkpoints and output and saved == Saved.MODEL:
        (output / "checkpoints").mkdir(parents=True, exist_ok=True)
        for path in checkpoints:
            shutil.move(str(path), str(output / "checkpoints" / path.name))
        say(f"moved {len(checkpoints)} checkpoint folders from the model to the output's checkpoints/")
    elif checkpoints and leads:
        say("warning: the model folder holds checkpoints and no final model, so they stay. Save one at its top.")
    if leads:
        _add_handlers(job, model)


def finish_failed_model(job: ScriptCall) -> None:
    """A job can fail and still leave a model, as after divergence. Workers may be running, so nothing is moved."""
    model = folders.model()
    remove_credentials(job)
    with contextlib.suppress(OSError):
        if job.bundled and model and what_is_saved() == Saved.MODEL:
            _add_handlers(job, model)


def remove_credentials(job: ScriptCall) -> None:
    """People share ``model.tar.gz``, and a script may have saved its settings there, or a copy of a folder."""
    model = folders.model()
    if job.bundled and model:
        from .credential_removal import purge

        purge(model, job.manifest.brought_back)


def _add_handlers(job: ScriptCall, model: Path) -> None:
    # In training the launcher puts our package on the path. An endpoint has only code/ there.
    files = {re.sub(f"^{OURS}/", "", name): job.launcher.parent / at for name, at in job.manifest.serving_files.items()}
    if files:
        files.setdefault("sitecustomize.py", Path(__file__).with_name("endpoint_sitecustomize.py"))
    for name, source in files.items():
        target = model / "code" / name
        # Handlers that the script saved itself win.
        if source.is_file() and not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target)
    if files:
        saved_releases.pin(model, may_lack_index=job.manifest.has_closed_network)
