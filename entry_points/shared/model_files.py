"""Whether a model's files hold weights, and hold them whole. A form that is not known here is taken at its word."""

from __future__ import annotations

import json
import re
import tarfile
from pathlib import Path, PurePosixPath
from typing import IO, Iterable, NamedTuple

_TEXT = (".json", ".jsonl", ".txt", ".md", ".log", ".csv", ".yaml", ".yml", ".jinja", ".py")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
# What is saved beside weights, and is no model without them.
_BESIDE = re.compile(
    r"\..*|events\.out\..*|sm-launch-.*|.*\.(md|log|jinja|png|tmp|index\.json)|training_args\.bin|adapter_base\..*"
    r"|(tokenizer|spiece|sentencepiece|spm).*|(optimizer|scheduler|scaler|rng_state).*\.(pt|pth|bin)"
    r"|.*(config|token|vocab|merges|args|hparams|hyperparam|label|metric|result|history|trainer|training)"
    r".*\.(json|txt|csv|ya?ml)"
)
# PEFT's file, ours that describes the model under the adapter, and the folder for that model's files.
ADAPTER, ADAPTER_BASE, BASE_FOLDER = "adapter_config.json", "adapter_base.json", "base_model"
_CONFIGS = ("config.json", ADAPTER)
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.(safetensors|bin)")
# A zip archive, which is what torch.save writes, ends with a record that lies within its last 64 KiB.
_ZIP_START, _ZIP_END, _ZIP_TAIL_BYTES = b"PK\x03\x04", b"PK\x05\x06", (1 << 16) + 22
_HEAD_BYTES = 1 << 17
_MOST_HEADER_BYTES = 100_000_000


class File(NamedTuple):
    # Its path in the model's folder.
    name: str
    size: int
    # Whether it begins in a known format, and ends before that format does.
    is_cut: bool = False
    # Whether it is the configuration of a Transformers model or an adapter, which promises weights.
    wants_weights: bool = False


def in_folder(folder: Path) -> list[File]:
    files = []
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if path.is_file() and not name.startswith("code/"):
            with path.open("rb") as content:
                files.append(_examine(name, path.stat().st_size, content))
    return files


def in_archive(tar: tarfile.TarFile, name: str, member: tarfile.TarInfo) -> File:
    content = tar.extractfile(member) if member.isfile() else None
    # A link is taken at its word.
    return _examine(name, member.size, content) if content else File(name, len(member.linkname))


def is_beside_weights(name: str) -> bool:
    return bool(_BESIDE.fullmatch(name.lower()))


def is_weights(name: str) -> bool:
    """By its name, this is surely a model, which ``labels.pkl`` is not."""
    is_named_so = name.startswith("model.") and not name.endswith(_TEXT)
    return (is_named_so or name.endswith((*_WEIGHTS, ".onnx", ".gguf", ".h5", ".pt2"))) and not is_beside_weights(name)


def promises_weights(files: Iterable[File]) -> bool:
    return any(file.wants_weights or _SHARD.fullmatch(file.name) for file in files)


def fault(files: Iterable[File], is_finished: bool) -> str | None:
    """Why these files are no model. What a job that finished has saved is one, unless its weights are broken."""
    saved = [file for file in files if not file.name.startswith("code/")]
    broken = flaws(saved, is_finished)
    weights = [file for file in saved if file.size and not is_beside_weights(PurePosixPath(file.name).name)]
    if broken or promises_weights(saved):
        weights = [file for file in weights if not file.name.endswith(_TEXT)]
    if any(file.name not in broken for file in weights):
        return None
    if broken:
        return next(iter(broken.values()))
    if is_finished:
        return None
    names = ", ".join(file.name for file in saved[:4])
    return f"no weights were saved beside {names}" if saved else "nothing was saved"


def flaws(files: list[File], is_finished: bool) -> dict[str, str]:
    """What is wrong with each file that cannot be loaded."""
    found = {}
    shards = [match for match in (_SHARD.fullmatch(file.name) for file in files) if match]
    for shard in shards:
        count, wanted = sum(other.groups() == shard.groups() for other in shards), int(shard[2])
        if count < wanted and not is_finished:
            found[shard[0]] = f"only {count} of the {wanted} shards of {shard[1]} were saved"
    for file in files:
        is_empty = not file.size and file.name.endswith(_WEIGHTS)
        if file.is_cut or (is_empty and not is_finished):
            flaw, shard_name = f"{file.name} is cut short at {file.size:,} bytes", _SHARD.fullmatch(file.name)
            found[file.name] = flaw
            # The other shards are of no use without this one.
            found.update({each[0]: flaw for each in shards if shard_name and each.groups() == shard_name.groups()})
    return found


def _examine(name: str, size: int, content: IO[bytes]) -> File:
    """It never seeks backwards, which would unpack a compressed archive again from its start."""
    if PurePosixPath(name).name in _CONFIGS:
        return File(name, size, wants_weights=bool(re.search(rb'"(model|peft)_type"', content.read(_HEAD_BYTES))))
    if name.endswith(_TEXT):
        return File(name, size)
    head = content.read(_HEAD_BYTES)
    if head.startswith(_ZIP_START):
        content.seek(max(len(head), size - _ZIP_TAIL_BYTES))
        return File(name, size, is_cut=_ZIP_END not in (head + content.read())[-_ZIP_TAIL_BYTES:])
    if name.endswith(".safetensors") and head[8:9] == b"{":
        return File(name, size, is_cut=_lacks_tensors(head, content, size))
    return File(name, size)


def _lacks_tensors(head: bytes, content: IO[bytes], size: int) -> bool:
    """A safetensors file begins with its header's length, and the header says where each tensor ends."""
    end = 8 + int.from_bytes(head[:8], "little")
    if end > _MOST_HEADER_BYTES:
        return False
    if end > size:
        return True
    try:
        header = json.loads((head + content.read(max(end - len(head), 0)))[8:end])
        return any(end + tensor["data_offsets"][1] > size for name, tensor in header.items() if name != "__metadata__")
    except (ValueError, LookupError, TypeError):
        return False
