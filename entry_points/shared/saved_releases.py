"""Which releases saved a model. They are pinned in its ``code/requirements.txt``, which an endpoint installs.

Another release of Transformers may read the same files as another model, and say nothing.
"""

from __future__ import annotations

import contextlib
import json
import re
import shutil
from pathlib import Path
from typing import Any, Mapping

from .model_files import ADAPTER, ADAPTER_BASE

# endpoint_sitecustomize.py puts this folder of code/ on the path.
_PACKED = "_releases"
_MARK = "  # saved this model"
_PINNED = ("transformers", "tokenizers")
_WRITTEN_BY_TRANSFORMERS = (ADAPTER, "tokenizer_config.json")
# The tokenizers of earlier releases have no build for the Python of today's inference images.
_OLDEST_PINNED = (4, 34)


def in_config(config: Mapping[str, object]) -> str | None:
    """The release of Transformers that wrote a ``config.json``."""
    version = str(config.get("transformers_version"))
    return version if re.fullmatch(r"[0-9]{1,4}\.[0-9]{1,4}\.[a-z0-9.]{1,20}", version) else None


def of_model(model: Path) -> str | None:
    return in_config(read_config(model / "config.json") or read_config(model / ADAPTER_BASE))


def read_config(file: Path) -> dict[str, Any]:
    try:
        config = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return config if isinstance(config, dict) else {}


def can_be_installed(version: str) -> bool:
    """A release from git, such as 5.1.0.dev0, is on no index."""
    return bool(re.fullmatch(r"\d+(\.\d+)+", version)) and tuple(map(int, version.split("."))) >= _OLDEST_PINNED


def read_requirements(model: Path) -> tuple[list[str], bool]:
    """Our pins, and whether the user has requirements beside them."""
    file = model / "code" / "requirements.txt"
    lines = file.read_text(encoding="utf-8", errors="replace").splitlines() if file.is_file() else []
    ours = [line[: -len(_MARK)] for line in lines if re.fullmatch(rf"\w+==[\w.]+{_MARK}", line)]
    return ours, len(list(filter(None, lines))) > len(ours)


def pin(model: Path, may_lack_index: bool = False) -> None:
    """Add the releases of this interpreter, if it is they that saved the model.

    An endpoint that cannot install a requirement does not start, so one that ``may_lack_index`` gets the packages.
    """
    stated = of_model(model)
    if not (stated or any((model / name).is_file() for name in _WRITTEN_BY_TRANSFORMERS)):
        return
    from importlib import metadata

    try:
        versions = {name: metadata.version(name) for name in _PINNED}
    except metadata.PackageNotFoundError:
        return
    if stated not in (None, versions["transformers"]) or not can_be_installed(versions["transformers"]):
        return
    is_quantized = "bitsandbytes" in str(read_config(model / ADAPTER_BASE).get("quantization_config")).lower()
    for name, is_needed in (("peft", (model / ADAPTER).is_file()), ("bitsandbytes", is_quantized)):
        with contextlib.suppress(metadata.PackageNotFoundError):
            if is_needed and re.fullmatch(r"[\d.]+", metadata.version(name)):
                versions[name] = metadata.version(name)
    if may_lack_index:
        _pack(model / "code" / _PACKED, [*_PINNED, "huggingface_hub", *versions.keys() & {"peft"}])
        return
    file = model / "code" / "requirements.txt"
    theirs = file.read_bytes() if file.is_file() else b""
    # pip refuses a line without a hash beside lines with one, and a file in UTF-16 cannot take these bytes.
    if _MARK.encode() in theirs or b"--hash" in theirs or b"\0" in theirs:
        return
    ours = "".join(f"{name}=={version}{_MARK}\n" for name, version in versions.items())
    file.parent.mkdir(exist_ok=True)
    # The copy of a read-only file is read-only too.
    file.unlink(missing_ok=True)
    file.write_bytes(ours.encode() + theirs.replace(b"\xef\xbb\xbf", b"", 1))


def _pack(folder: Path, packages: list[str]) -> None:
    from importlib import metadata

    files = [file for name in packages for file in metadata.files(name) or ()]
    # Compiled code that is made for one Python may not load in the endpoint's.
    if any(file.suffix == ".so" and ".abi3" not in file.suffixes for file in files):
        return
    for file in files:
        if file.suffix != ".pyc" and ".." not in file.parts and Path(str(file.locate())).is_file():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(str(file.locate()), folder / file)
