"""Knowing files by their content, so that a copy or a touched file is the same, and an edited one is not."""

from __future__ import annotations

import hashlib
import itertools
import os
import re
from pathlib import Path
from typing import Collection, Dict, Iterator, Mapping, NamedTuple

# Of one channel. A data set of terabytes must not hold up a submission, or a job's GPUs.
MOST_BYTES = 1 << 30
MOST_FILES = 20_000
# Stands for a file that the job wrote itself, and equals anything.
JOBS_OWN = ""
_BLOCK_BYTES = 1 << 20
_SAMPLES, _SAMPLE_BYTES = 64, 1 << 16
_CLUTTER = ("__pycache__", "__macosx", "thumbs.db", "desktop.ini")
_LOG = re.compile(r"(.*/)?(.*\.log|nohup\.out|slurm-[\d_]+\.(out|err))")
# A file that shows its folder to be a run's model, a checkpoint, or a job's place in S3.
_RESULT = re.compile(
    r"(.+?/)(code/smtc_launcher\.py|sm-launch-begun|upload-[0-9a-f]{12}/.+|output/(model|output)\.tar\.gz)"
)

# Each file's size and digest, by its name.
Fingerprints = Dict[str, str]


class Change(NamedTuple):
    name: str
    # One of CHANGED, GONE and NEW.
    kind: str


CHANGED, GONE, NEW = "has changed", "is gone", "is new"


def files_in(place: Path) -> dict[str, Path]:
    """A channel's files by their names in it: one file, or those of a folder."""
    if not place.is_dir():
        return {place.name: place}
    return {path.relative_to(place).as_posix(): path for path in itertools.islice(_walk(place, ()), MOST_FILES)}


def counted(names: Collection[str]) -> list[str]:
    """Without clutter and the results of runs, which are often kept beside the data, unless there is nothing else."""
    results = tuple({match[1] for match in map(_RESULT.fullmatch, names) if match})
    data = [name for name in names if not (name.startswith(results) or any(map(_is_clutter, name.split("/"))))]
    return data or list(names)


def is_log(name: str) -> bool:
    return bool(_LOG.fullmatch(name))


def take(files: Mapping[str, Path], own: Collection[str] = ()) -> Fingerprints:
    """Every byte counts while the files fit MOST_BYTES. Past that, the largest are known by size and samples.

    ``own`` names those that the job, or the command that starts it, has written.
    """
    names = set(counted(files)).difference(own)
    sizes = {name: files[name].stat().st_size for name in sorted(names, key=lambda n: n.split("/"))[:MOST_FILES]}
    found, room = dict.fromkeys(own, JOBS_OWN), MOST_BYTES
    for done, name in enumerate(sorted(sizes, key=sizes.__getitem__)):
        share = room // (len(sizes) - done)
        found[name] = f"{sizes[name]}:{_digest(files[name], sizes[name], share)}"
        room -= min(sizes[name], share)
    return found


def of_whole(path: Path) -> str:
    """For a file that is read whole anyway."""
    size = path.stat().st_size
    return f"{size}:{_digest(path, size, size)}"


def changes(before: Fingerprints, now: Fingerprints) -> list[Change]:
    """A lone file may have another name. Among several, names give the order, and often the labels."""
    if len(before) == len(now) == 1:
        before = dict(zip(now, before.values()))
    own = {name for found in (before, now) for name in found if found[name] == JOBS_OWN}
    gone = [Change(name, GONE) for name in sorted(before.keys() - now.keys() - own)]
    logs_are_data = any(map(is_log, before.keys() - own))
    new = [Change(name, NEW) for name in sorted(now.keys() - before.keys() - own) if logs_are_data or not is_log(name)]
    edited = [name for name in (before.keys() & now.keys()) - own if before[name] != now[name]]
    # Another size shifts the shares of the files that are sampled, so the files that are sure to differ come first.
    edited.sort(key=lambda name: (before[name].partition(":")[0] == now[name].partition(":")[0], name))
    return [*gone, *new, *(Change(name, CHANGED) for name in edited)]


def told(sentences: list[str]) -> str:
    """The first few of many changes."""
    more = [f"and {len(sentences) - 3:,} more"] if len(sentences) > 3 else []
    return "; ".join([*sentences[:3], *more])


def _digest(path: Path, size: int, most: int) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        if size <= most:
            while block := file.read(_BLOCK_BYTES):
                digest.update(block)
        else:
            length = min(_SAMPLE_BYTES, most // _SAMPLES)
            for sample in range(_SAMPLES):
                file.seek((size - length) * sample // (_SAMPLES - 1))
                digest.update(file.read(length))
    return digest.hexdigest()[:24]


def _is_clutter(name: str) -> bool:
    """What systems and editors leave in a folder that is merely looked at."""
    return name.startswith((".", "~$")) or name.endswith("~") or name.lower() in _CLUTTER


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    real = folder.resolve()
    if real in above or not os.access(folder, os.R_OK | os.X_OK):
        return
    for name in sorted(os.listdir(folder)):
        path = folder / name
        if _is_clutter(name):
            continue
        if path.is_dir():
            yield from _walk(path, (*above, real))
        elif path.is_file() and os.access(path, os.R_OK):
            yield path
