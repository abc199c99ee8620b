"""Making the model folder into what an endpoint needs: the model, the handlers, and no checkpoints or keys."""

from __future__ import annotations

import contextlib
import enum
import os
import re
import shutil
import time
from pathlib import Path

from ..manifest import OURS
from ..shared import folders, model_files, saved_releases
from ..shared.wording import plural
from .launcher_log import say
from .script_call import ScriptCall

_CHECKPOINT = r"checkpoint-\d+"
_NOT_THE_MODEL = re.compile(rf"{_CHECKPOINT}|code|runs|logs|events\.out\..*")
_NOT_WEIGHTS = (".json", ".txt", ".md", ".log", ".csv", ".yaml", ".jinja")
# A checkpoint has these beside its model.
_STATE = re.compile(
    r"\..*|sm-launch-.*|events\.out\..*|(optimizer|scheduler|scaler|rng_state).*|latest|zero_to_fp32.py"
)
# Sentence Transformers' modules, and a tokenizer's templates.
_PARTS = re.compile(r"\d+_[A-Z]\w+|additional_chat_templates")
# Some file systems round a file's time down.
_STARTED = time.time() - 2


class Saved(enum.IntEnum):
    NOTHING = 0
    # Checkpoints, logs or settings, and no weights beside them.
    NO_FINAL_MODEL = 1
    MODEL = 2


def what_is_saved() -> Saved:
    model = folders.model()
    if any(not (name.endswith(_NOT_WEIGHTS) or model_files.is_beside_weights(name)) for name in _final_names()):
        return Saved.MODEL
    return Saved.NO_FINAL_MODEL if model and any(path.is_file() for path in model.rglob("*")) else Saved.NOTHING


def _final_names() -> list[str]:
    model = folders.model()
    files = [path.relative_to(model) for path in model.rglob("*") if path.is_file()] if model else []
    return [file.name for file in files if not _NOT_THE_MODEL.fullmatch(file.parts[0])]


def finish_model(job: ScriptCall, saved: Saved, leads: bool) -> Saved:
    """``saved`` is the most that any host has. A hand-written estimator's folder is left as its script wrote it."""
    model, output = folders.model(), folders.output_data()
    if leads:
        saved = gather_model(job, saved)
    if not (job.bundled and model and model.is_dir() and saved):
        return saved
    remove_credentials(job)
    checkpoints = [path for path in model.iterdir() if path.is_dir() and re.fullmatch(_CHECKPOINT, path.name)]
    if checkpoints and output and saved == Saved.MODEL:
        (output / "checkpoints").mkdir(parents=True, exist_ok=True)
        for path in checkpoints:
            shutil.move(str(path), str(output / "checkpoints" / path.name))
        say(f"moved {plural(len(checkpoints), 'checkpoint folder')} from the model to the output's checkpoints/")
    elif checkpoints and leads:
        say("warning: the model folder holds checkpoints and no final model, so they stay. Save one at its top.")
    if leads:
        _add_handlers(job, model)
    return saved


def gather_model(job: ScriptCall, saved: Saved) -> Saved:
    """Bring in a model that the script saved elsewhere, and an adapter's base. This may take minutes."""
    model, notes = folders.model(), folders.saved_models()
    if not (job.bundled and model and notes):
        return saved
    places = [str(job.manifest.options.get("output_dir") or "")] if saved < Saved.MODEL else []
    with contextlib.suppress(OSError):
        places += os.fsdecode(notes.read_bytes()).split("\0")
        notes.unlink()
    is_on_another_host = saved == Saved.MODEL > what_is_saved()
    for place in reversed([] if is_on_another_host or any(map(model_files.is_weights, _final_names())) else places):
        # The folder may be a shared one, with what earlier jobs have left. The Trainer's checkpoint may well be older.
        since = 0 if re.fullmatch(_CHECKPOINT, os.path.basename(place)) else _STARTED
        files = [path for path in _model_in(place) if path.stat().st_mtime >= since or path.is_dir()]
        if any(model_files.is_weights(path.name) for path in files):
            say(f"the model folder has no model, so it gets the last one that the script saved, from {place}")
            _copy(files, model)
            saved = Saved.MODEL
            break
    base = saved_releases.read_config(model / model_files.ADAPTER_BASE).get("sm_launch")
    if base and not (model / "config.json").exists() and (job.manifest.has_closed_network or not base["is_public"]):
        if files := _model_in(base["folder"]):
            say(f"the adapter's base model goes into the archive, since an endpoint may not reach {base['folder']}")
            _copy(files, model / model_files.BASE_FOLDER)
        else:
            say("warning: the files of the adapter's base model are gone, so an endpoint has to find it on the hub")
    return saved


def _model_in(place: str | None) -> list[Path]:
    paths = Path(place).iterdir() if place and os.path.isdir(place) else ()
    return [
        path for path in paths if _PARTS.fullmatch(path.name) or (path.is_file() and not _STATE.fullmatch(path.name))
    ]


def _copy(paths: list[Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # What the script put there itself wins.
    for path in (path for path in paths if not (folder / path.name).exists()):
        (shutil.copytree if path.is_dir() else shutil.copyfile)(path, folder / path.name)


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
