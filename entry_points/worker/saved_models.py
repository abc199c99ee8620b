"""Noting where a script saves its models, so that the launcher can keep the last one."""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import os
import re
import sys
from pathlib import Path
from typing import Any, Callable

from ..shared import folders
from ..shared.model_files import ADAPTER, ADAPTER_BASE

_MOST_OUTER_VALUES = 1 << 24
_saved: list[str] = []
# A script that saves no model by name may take a Trainer's last checkpoint for it, or write into output_dir itself.
_implied: list[str] = []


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
    # PEFT gives an adapter with a name of its own a folder of that name.
    name = getattr(model, "active_adapter", None)
    if isinstance(name, str) and Path(save_directory, name, ADAPTER).is_file():
        save_directory = os.path.join(save_directory, name)
    if Path(save_directory, ADAPTER).is_file() and hasattr(model, "peft_config"):
        with contextlib.suppress(OSError, ValueError, AttributeError, RuntimeError, StopIteration):
            base = model.get_base_model() if hasattr(model, "get_base_model") else model
            Path(save_directory, ADAPTER_BASE).write_text(json.dumps(_describe(base), indent=1, default=str))
            _save_outer_weights(base, Path(save_directory, ADAPTER_BASE).with_suffix(".safetensors"))
    _note(_saved, save_directory)
    return result


def _save_model(save: Any, trainer: Any, output_dir: str | None = None, *args: object, **keywords: object) -> object:
    """A module that is no Transformers model is saved without ``save_pretrained``."""
    result = save(trainer, output_dir, *args, **keywords)
    _note(_saved, output_dir or trainer.args.output_dir)
    return result


def _train(
    train: Any, trainer: Any, resume_from_checkpoint: object = None, *args: object, **keywords: object
) -> object:
    if not _implied:
        # What was saved before the first training is a starting point, and must not pass for the result.
        _saved.clear()
    _note(_implied, folder := trainer.args.output_dir)
    result = train(trainer, resume_from_checkpoint, *args, **keywords)
    # The checkpoints of our timer are not in output_dir, and a trainer that had finished before a restart saves none.
    last = f"checkpoint-{trainer.state.global_step}"
    last = next((each for each in (*reversed(_saved), str(resume_from_checkpoint)) if each.endswith(last)), folder)
    _note(_implied, (trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint) or last, folder)
    return result


def _note(kind: list[str], *places: str) -> None:
    """The launcher tries the folders from the last to the first."""
    kind.extend(map(os.path.abspath, places))
    finals = (each for each in _saved if not re.search(r"checkpoint-\d+$", each))
    if notes := folders.saved_models():
        with contextlib.suppress(OSError):
            notes.write_bytes(os.fsencode("\0".join([*_implied, *finals])))


def _save_outer_weights(base: Any, file: Path) -> None:
    """A pooler that the base's files lack is drawn at random and stays frozen, so the adapter does not hold it."""
    outer = {
        name.replace(".base_layer.", "."): weight.detach().cpu().clone().contiguous()
        for name, weight in base.named_parameters()
        if not re.search(r"\.\d+\.|embed|lm_head|wte|lora_|modules_to_save|original_module", name)
        and type(weight).__name__ == "Parameter"
        and 0 < weight.numel() <= _MOST_OUTER_VALUES
    }
    importlib.import_module("safetensors.torch").save_file(outer, str(file))


def _describe(base: Any) -> dict[str, object]:
    """An adapter's own files lack its model's class, labels and vocabulary, and where that model's files are."""
    kind = next(each for each in type(base).__mro__ if each.__module__.startswith("transformers.models."))
    name, commit, folder = base.name_or_path, getattr(base.config, "_commit_hash", None), None
    with contextlib.suppress(OSError, ValueError, TypeError):
        find = sys.modules["transformers.utils"].cached_file
        folder = os.path.abspath(os.path.dirname(find(name, "config.json", revision=commit, local_files_only=True)))
        # The hub's cache names a folder for its commit, which newer releases no longer keep in the configuration.
        commit = os.path.basename(folder) if Path(folder).parent.name == "snapshots" else commit
    # A model that was fetched with a token may be private, and an endpoint has no token.
    is_public = not (os.path.isabs(name) or os.path.isdir(name) or sys.modules["huggingface_hub"].get_token())
    ends = getattr(getattr(base, "generation_config", None), "eos_token_id", None)
    # Under ZeRO 3 a weight's own count is that of its shard.
    size = max(base.num_parameters(), sum(getattr(weight, "ds_numel", 0) for weight in base.parameters()))
    place = {"folder": folder, "commit": commit, "is_public": is_public, "eos_token_id": ends, "parameters": size}
    return {**base.config.to_dict(), "architectures": [kind.__name__], "sm_launch": place}
