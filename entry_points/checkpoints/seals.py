"""The seal that makes a checkpoint count: the size and checksum of every file that any host wrote into it.

SageMaker uploads a checkpoint's files in no order, and may stop at any point. Only the contents can prove it whole.
"""

from __future__ import annotations

import json
import os
import zlib
from pathlib import Path
from typing import Dict, List

VERSION = 1
SEAL = "sm-launch-seal.json"
# Marks a folder as ours from its first moment, so that pruning never touches anyone else's.
BEGUN = "sm-launch-begun"

# Each file's [size, CRC-32]. If hosts wrote a file differently there are several, and S3 keeps any one of them.
Listing = Dict[str, List[List[int]]]


def begin(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / BEGUN).touch()


def list_files(folder: Path) -> Listing:
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): [_fingerprint(path)] for path in paths if not _is_ours(path)}


def write_seal(folder: Path, listings: list[Listing]) -> None:
    files: Listing = {}
    for listing in listings:
        for name, prints in listing.items():
            files[name] = files.get(name, []) + [each for each in prints if each not in files.get(name, [])]
    # A torn seal is no seal, so it needs no atomic write.
    (folder / SEAL).write_text(json.dumps({"version": VERSION, "files": files}, sort_keys=True))


def fault(folder: Path, only: tuple[str, ...] = ()) -> str | None:
    """What is wrong with the checkpoint, or with those of its files whose names end in one of ``only``."""
    if not folder.is_dir():
        return "it is not there"
    try:
        seal = json.loads((folder / SEAL).read_text())
        if seal["version"] > VERSION:
            raise RuntimeError(f"{folder} was saved by a newer sm-launch. Upgrade it to resume.")
        files = {name: prints for name, prints in seal["files"].items() if not only or name.endswith(only)}
        # Sizes first: they find most faults without reading anything.
        for name, prints in files.items():
            if not (folder / name).is_file():
                return f"it lacks {name}"
            size = (folder / name).stat().st_size
            if all(size != expected for expected, _ in prints):
                return f"{name} has {size:,} bytes, not {prints[0][0]:,}"
        return next((f"{n} is damaged" for n, prints in files.items() if _fingerprint(folder / n) not in prints), None)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return "its save was never completed"


def _is_ours(path: Path) -> bool:
    # SageMaker's agent puts marker files beside those that it uploads.
    return path.name in (SEAL, BEGUN) or ".sagemaker-upload" in path.name


def _fingerprint(path: Path) -> list[int]:
    checksum = 0
    with open(path, "rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
        return [os.fstat(file.fileno()).st_size, checksum]
