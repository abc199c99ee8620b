"""Starting weights from `--checkpoint`: a file of tensors, a folder that save_pretrained wrote, or its archive."""

from __future__ import annotations

import inspect
import json
import re
import tarfile
import tempfile
from pathlib import Path

import torch
from transformers import PreTrainedModel

from sm_launch.entry_points.hf.model.pretrained import unpack
from sm_launch.entry_points.hf.usage_error import UsageError

_WRAPPERS = ("model", "state_dict", "model_state_dict", "module")
_KINDS = "Give a safetensors file, a state dict from torch.save, a save_pretrained folder or its tar archive."


def load_into(model: PreTrainedModel, path: Path) -> tuple[set[str], list[str]]:
    """Returns the names of the weights that were set, and the checkpoint's names that the model has no use for."""
    if not path.exists():
        raise UsageError(f"the checkpoint {path} does not exist. Pass it as --input checkpoint=PATH.")
    targets, prefix = model.state_dict(keep_vars=True), f"{model.base_model_prefix}."
    filled, unused = set(), []
    with tempfile.TemporaryDirectory(prefix="sm-launch-checkpoint-") as scratch:
        for file in _files(path, Path(scratch)):
            for name, value in _read(file).items():
                if ".lora_A." in name:
                    raise UsageError(f"the checkpoint {path} holds unmerged adapters. Give that run's finished model.")
                name = re.sub(r"^((module|_orig_mod)\.)+", "", name)
                name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
                # A model without a head lacks the prefix.
                spellings = (name, prefix + name, name[len(prefix) :] if name.startswith(prefix) else name)
                target = next((targets[each] for each in spellings if each in targets), None)
                if target is None:
                    unused.append(name)
                elif isinstance(target, torch.nn.Parameter):
                    _set(value, target, f"{name} in the checkpoint {path}")
                    filled.add(target)
    if not filled:
        holds = f"it has {unused[0]}" if unused else "it has no tensors"
        raise UsageError(
            f"no weight in the checkpoint {path} belongs to this model: {holds}, and the model has "
            f"{next(iter(targets))}. Give the --model that it was trained from."
        )
    return {name for name, weight in model.named_parameters() if weight in filled}, unused


def _set(value: torch.Tensor, target: torch.nn.Parameter, what: str) -> None:
    if value.shape != target.shape:
        raise UsageError(
            f"{what} has the shape {list(value.shape)}, and the model's has {list(target.shape)}. "
            "Give the --model, sizes and labels that it was trained with."
        )
    # The weight takes the checkpoint's precision, and stays mapped from its file.
    target.data = value if value.is_floating_point() and value.element_size() > 1 else value.float()


def _files(path: Path, scratch: Path) -> list[Path]:
    folder = path
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(262)
        is_archive = start.startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ")) or start[257:] == b"ustar"
        if not is_archive or (start[8:9] == b"{" and not tarfile.is_tarfile(path)):
            return [path]
        unpack(path, scratch / "unpacked")
        folder = scratch = scratch / "unpacked"
    for pattern in ("model*.safetensors", "pytorch_model*.bin", "trained.safetensors"):
        files = sorted(folder.glob(pattern))
        if files:
            return _shards(folder / f"{pattern.replace('*', '')}.index.json", path) or files
    inside = [each for each in folder.iterdir() if not each.name.startswith(".")]
    # An archive may hold its folder, and a channel one file. Archives within archives are not opened without end.
    if len(inside) == 1 and not inside[0].is_symlink() and len(scratch.parts) < 20:
        return _files(inside[0], scratch)
    raise UsageError(f"the checkpoint {path} holds no model's weights. {_KINDS}")


def _shards(index: Path, path: Path) -> list[Path]:
    if not index.is_file():
        return []
    try:
        files = [index.with_name(name) for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{index.name} in the checkpoint {path} is damaged. Copy the checkpoint again.") from error
    for file in files:
        if not file.is_file():
            raise UsageError(f"the checkpoint {path} lacks {file.name}. Copy the checkpoint again.")
    return files


def _read(file: Path) -> dict[str, torch.Tensor]:
    with file.open("rb") as opened:
        is_safetensors = opened.read(9)[8:] == b"{"
    if not is_safetensors and "weights_only" not in inspect.signature(torch.load).parameters:
        raise UsageError(
            f"torch {torch.__version__} cannot read {file} without running code in it. "
            "Give a safetensors file, or choose a newer image."
        )
    found: object
    try:
        if is_safetensors:
            from safetensors.torch import load_file

            found = load_file(str(file))
        else:
            with file.open("rb") as opened:  # Given a name, a newer torch would trust its suffix.
                found = torch.load(opened, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # Each format has errors of its own.
        raise UsageError(
            f"the checkpoint {file} cannot be read: it is damaged, or holds objects other than tensors "
            f"({type(error).__name__}). {_KINDS}"
        ) from error
    for key in _WRAPPERS:
        if isinstance(found, dict) and isinstance(found.get(key), dict):
            found = found[key]
    items = found.items() if isinstance(found, dict) else ()
    tensors = {str(name): value.detach() for name, value in items if isinstance(value, torch.Tensor)}
    if not is_safetensors:  # A pickle's tensors may be views of one another.
        for value in tensors.values():
            value.data = value.clone(memory_format=torch.contiguous_format)
    return tensors
