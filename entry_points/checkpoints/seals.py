"""The seal that makes a checkpoint count: the size and checksum of every file that any host wrote into it.

SageMaker uploads a checkpoint's files in no order, and may stop at any point. Only the contents can prove it whole.
"""

from __future__ import annotations

import functools
import json
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Dict, Iterable, List

VERSION = 1
SEAL = "sm-launch-seal.json"
# Marks a folder as ours from its first moment, so that pruning never touches anyone else's.
BEGUN = "sm-launch-begun"
# More threads than this only wait for the disk.
THREADS = min(8, os.cpu_count() or 1)
# A thread checksums 2 ** 26 bytes of a file at a time, so that one large file keeps them all busy.
_PIECE_BITS = 26
_POLYNOMIAL = 0xEDB88320

# Each file's [size, CRC-32]. If hosts wrote a file differently there are several, and S3 keeps any one of them.
Listing = Dict[str, List[List[int]]]


def begin(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / BEGUN).touch()


def names_in(folder: Path) -> list[str]:
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file() and not _is_ours(path))
    return [path.relative_to(folder).as_posix() for path in paths]


def list_files(folder: Path, names: Iterable[str] | None = None) -> Listing:
    """The listing of the named files, or else of all."""
    sizes = {name: (folder / name).stat().st_size for name in (names_in(folder) if names is None else names)}
    # Only a file's first piece is short, so that each of the others shifts the checksum by the same length.
    piece = 1 << _PIECE_BITS
    pieces = [
        (name, max(end - piece, 0), end) for name, size in sizes.items() for end in reversed(range(size, 0, -piece))
    ]

    def checksum(place: tuple[str, int, int]) -> int:
        return _checksum(folder / place[0], *place[1:])

    with ThreadPoolExecutor(THREADS) as pool:
        try:
            found = pool.map(checksum, pieces)
        except RuntimeError:  # No thread can be started, as when a script saves from atexit.
            found = map(checksum, pieces)
        checksums = dict.fromkeys(sizes, 0)
        for (name, _, _), of_piece in zip(pieces, found):
            checksums[name] = _multiply(checksums[name], _shift(_PIECE_BITS + 3)) ^ of_piece
    return {name: [[size, checksums[name]]] for name, size in sizes.items()}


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
        found = list_files(folder, files)
        return next((f"{name} is damaged" for name, prints in files.items() if found[name][0] not in prints), None)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return "its save was never completed"


def _is_ours(path: Path) -> bool:
    # SageMaker's agent puts marker files beside those that it uploads.
    return path.name in (SEAL, BEGUN) or ".sagemaker-upload" in path.name


def _checksum(path: Path, start: int, end: int) -> int:
    checksum = 0
    with open(path, "rb") as file:
        file.seek(start)
        while block := file.read(min(1 << 20, end - file.tell())):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _multiply(left: int, right: int) -> int:
    """The product of two polynomials modulo CRC-32's. The highest bit is the constant term, as in a checksum."""
    product = 0
    for bit in reversed(range(32)):
        if left >> bit & 1:
            product ^= right
        right = right >> 1 ^ (_POLYNOMIAL if right & 1 else 0)
    return product


@functools.lru_cache(maxsize=None)
def _shift(doublings: int) -> int:
    """x ** (2 ** doublings), by which a checksum is multiplied when that many bits follow its data."""
    return _multiply(_shift(doublings - 1), _shift(doublings - 1)) if doublings else 1 << 30
