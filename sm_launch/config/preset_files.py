"""Finding presets, and putting a job's files in the order in which they are laid over each other."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sm_launch.config.jobfile import first_comment, read_job_file
from sm_launch.errors import refusal, suggestion
from sm_launch.home import home

OURS = Path(__file__).parents[1] / "presets"
MOST_LAYERS = 64
MOST_DEPTH = 16
# How the origin of a value begins when it is from a file that the job extends.
PRESET = "preset "
_SUFFIXES = (".yaml", ".yml")


@dataclass
class Layer:
    values: dict[str, Any]
    # Dotted key -> where it was written. Flags and keywords have none.
    origins: dict[str, str] = field(default_factory=dict)


def folders(*beside: Path) -> list[Path]:
    """Where a name is looked for, in order."""
    near = [place for folder in beside for place in (folder, folder / "presets")]
    return list(dict.fromkeys([*near, Path("presets"), home() / "presets", OURS]))


def files_in(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if path.suffix in _SUFFIXES and os.path.isfile(path))
    except OSError:
        return []


def listing(job_file: Path | None) -> list[dict[str, Any]]:
    """The presets that can be named, the user's first. Of two with one name, only the one that is found."""
    found: dict[str, dict[str, Any]] = {}
    if job_file:
        read_job_file(job_file)
    for folder in folders(*[job_file.parent] if job_file else []):
        for path in files_in(folder):
            if path.stem not in found and not (job_file and _same(path, job_file)):
                place = {"path": os.path.abspath(path), "built_in": folder == OURS}
                found[path.stem] = {"name": path.stem, "description": first_comment(path), **place}
    return list(found.values())


class Stack:
    """The presets under a job, lowest first.

    One that several presets extend lies under the first of them. One that the job itself names lies where it is named.
    """

    def __init__(self, job_file: Path | None) -> None:
        self.layers: list[Layer] = []
        self._job = [job_file] if job_file else []
        self._seen: set[str] = set()

    def add(self, names: Any, where: str | None, by_job_file: bool = False) -> None:
        self._add(names, where, self._job if by_job_file else [])

    def _add(self, names: Any, where: str | None, chain: list[Path]) -> None:
        at = f" ({where})" if where else ""
        for name in _names(names, at):
            path = self._find(name, at, chain)
            if any(_same(path, each) for each in chain):
                circle = " -> ".join(map(_label, [*chain, path]))
                raise refusal(f"presets extend each other in a cycle: {circle}{at}.", "Take one out of its extends.")
            if os.path.realpath(path) in self._seen and chain not in ([], self._job):
                continue
            self._seen.add(os.path.realpath(path))
            if len(chain) >= MOST_DEPTH or max(len(self._seen), len(self.layers) + 1) > MOST_LAYERS:
                message = f"a job has at most {MOST_LAYERS} presets, {MOST_DEPTH} deep, and {name}{at} is past that."
                raise refusal(message, "Merge some of them.")
            values, origins = read_job_file(path, PRESET + _label(path))
            self._add(values.pop("extends", None), origins.pop("extends", None), [*chain, path])
            self.layers.append(Layer(values, origins))

    def _find(self, name: str, at: str, chain: list[Path]) -> Path:
        if "/" in name or name.endswith(_SUFFIXES):
            path = (chain[-1].parent if chain else Path()) / os.path.expanduser(name)
            if os.path.isfile(path):
                return path
            fix = suggestion(path.name, (each.name for each in files_in(path.parent)), "Check the path.")
            raise refusal(f"there is no preset file {str(path)[:300]}{at}.", fix)
        files = [*chain[-1:], *self._job]
        places = folders(*(file.parent for file in files))
        found = [path for place in places for end in _SUFFIXES if os.path.isfile(path := place / (name + end))]
        if not found:
            known = [path.stem for place in places for path in files_in(place)]
            fix = suggestion(name, known, "`sm-launch presets` lists them.")
            raise refusal(f"there is no preset {name[:80]}{at}.", fix)
        # A file may take the name of the preset that it extends.
        return next((path for path in found if not any(_same(path, file) for file in [*chain, *self._job])), found[0])


def split_names(texts: Iterable[str]) -> Iterator[str]:
    """``a,b`` is two presets, since make has one variable for them."""
    for text in texts:
        yield from [text] if os.path.isfile(text) else (name.strip() for name in text.split(",") if name.strip())


def _names(given: Any, at: str) -> list[str]:
    names = [] if given is None else given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(name, str | os.PathLike) and str(name).isprintable() and str(name) for name in names):
        raise refusal(f"extends cannot be {str(given)[:80]!r}{at}.", "Give a preset's name, a path, or a list of them.")
    if len(names) > MOST_LAYERS:
        raise refusal(f"a job has at most {MOST_LAYERS} presets, not {len(names)}{at}.", "Merge some of them.")
    # Of a name that is given twice, the later counts.
    return list(dict.fromkeys(map(str, reversed(names))))[::-1]


def _same(one: Path, other: Path) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def _label(path: Path) -> str:
    return path.stem if path.parent == OURS else str(path)
