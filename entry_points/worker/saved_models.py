"""Noting where a script saves its models, so that the launcher can keep the last one."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import sys
from pathlib import Path
from typing import Any, Callable

from ..shared import folders
from ..shared.model_files import ADAPTER, ADAPTER_BASE


def changes() -> list[tuple[str, Callable[[Any], None]]]:
    hooks: list[tuple[str, str, str, Callable[..., object]]] = [
        ("transformers.modeling_utils", "PreTrainedModel", "save_pretrained", _save_pretrained),
        ("peft.peft_model", "PeftModel", "save_pretrained", _save_pretrained),
        ("transformers.trainer", "Trainer", "save_model", _save_model),
        ("transformers.trainer", "Trainer", "train", _train),
    ]
    return [(hook[0], functools.partial(_wrap, *hook[1:])) for hook in hooks if os.environ.get("RANK", "0") == "0"]


def _wrap(class_name: str, name: str, wrapper: Callable[..., object], module: object) -> None:
    owner = getattr(module, class_name)
    method = getattr(owner, name)
    setattr(owner, name, functools.wraps(method)(lambda *args, **keywords: wrapper(method, *args, **keywords)))


def _save_pretrained(save: Any, model: Any, save_directory: str, *args: object, **keywords: object) -> object:
    result = save(model, save_directory, *args, **keywords)
    if Path(save_directory, ADAPTER).is_file() and hasattr(model, "peft_config"):
        with contextlib.suppress(OSError, ValueError, AttributeError, StopIteration):
            Path(save_directory, ADAPTER_BASE).write_text(json.dumps(_base_of(model), indent=1, default=str))
    _note(save_directory)
    return result


def _save_model(save: Any, trainer: Any, output_dir: str | None = None, *args: object, **keywords: object) -> object:
    """A module that is no Transformers model is saved without ``save_pretrained``."""
    result = save(trainer, output_dir, *args, **keywords)
    _note(output_dir or trainer.args.output_dir)
    return result


def _train(train: Any, trainer: Any, *args: object, **keywords: object) -> object:
    _forget_untrained()
    result = train(trainer, *args, **keywords)
    # A script may take the Trainer's last checkpoint for its model, or save into output_dir by other means.
    folder, state = trainer.args.output_dir, trainer.state
    best = state.best_model_checkpoint if trainer.args.load_best_model_at_end else None
    _note(best or os.path.join(folder, f"checkpoint-{state.global_step}"), is_last=True)
    _note(folder)
    return result


@functools.lru_cache(maxsize=None)
def _forget_untrained() -> None:
    """What was saved before the first training is a starting point, and must not pass for the result."""
    if notes := folders.saved_models():
        with contextlib.suppress(OSError):
            notes.unlink()


def _note(folder: str, is_last: bool = False) -> None:
    if (notes := folders.saved_models()) and (is_last or not re.search(r"checkpoint-\d+$", os.path.abspath(folder))):
        with contextlib.suppress(OSError), notes.open("ab") as file:
            file.write(os.fsencode(os.path.abspath(folder)) + b"\0")


def _base_of(model: Any) -> dict[str, object]:
    """An adapter's own files lack its model's class, labels and vocabulary, and where that model's files are."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    kind = next(each for each in type(base).__mro__ if each.__module__.startswith("transformers.models."))
    name, commit, folder = base.name_or_path, getattr(base.config, "_commit_hash", None), None
    with contextlib.suppress(OSError, ValueError, TypeError):
        find = sys.modules["transformers.utils"].cached_file
        folder = os.path.abspath(os.path.dirname(find(name, "config.json", revision=commit, local_files_only=True)))
    # A model that was fetched with a token may be private, and an endpoint has no token.
    is_public = not (os.path.isabs(name) or os.path.isdir(name) or sys.modules["huggingface_hub"].get_token())
    ends = getattr(getattr(base, "generation_config", None), "eos_token_id", None)
    place = {"folder": folder, "commit": commit, "is_public": is_public, "eos_token_id": ends}
    return {**base.config.to_dict(), "architectures": [kind.__name__], "sm_launch": place}
