"""Finding presets, and putting a job's files in the order in which they are laid over each other."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from sm_launch.config.jobfile import Layer, first_comment, read_job_file
from sm_launch.errors import refusal, suggestion
from sm_launch.home import home
from sm_launch.spec import Origin, where

OURS = Path(__file__).parents[1] / "presets"
MOST_LAYERS = 64
MOST_DEPTH = 16
_SUFFIXES = (".yaml", ".yml")


class Preset(NamedTuple):
    name: str
    description: str
    path: str
    built_in: bool


def _folders(*beside: Path) -> list[Path]:
    """Where a name is looked for, in order."""
    near = [place for folder in beside for place in (folder, folder / "presets")]
    return list(dict.fromkeys([*near, Path("presets"), home() / "presets", OURS]))


def _files_in(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if path.suffix in _SUFFIXES and os.path.isfile(path))
    except OSError:
        return []


def listing(job_file: Path | None) -> list[Preset]:
    """The presets that can be named, the user's first. Of two with one name, only the one that is found."""
    found: dict[str, Preset] = {}
    if job_file:
        read_job_file(job_file)
    for folder in _folders(*[job_file.parent] if job_file else []):
        for path in _files_in(folder):
            if path.stem not in found and not (job_file and _same(path, job_file)):
                found[path.stem] = Preset(path.stem, first_comment(path), os.path.abspath(path), folder == OURS)
    return list(found.values())


class Stack:
    """The presets under a job, lowest first.

    One that several presets extend lies under the first of them. One that the job itself names lies where it is named.
    """

    def __init__(self, job_files: list[Path]) -> None:
        self.layers: list[Layer] = []
        self._job = job_files
        self._seen: set[str] = set()

    def add(self, names: object, origin: Origin | None = None, named_by: Sequence[Path] = ()) -> None:
        """``named_by`` is the chain of files that led to these names. It is empty for a flag."""
        at, chain = where(origin), list(named_by)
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
            layer = read_job_file(path, _label(path))
            self.add(layer.values.pop("extends", None), layer.origins.pop("extends", None), [*chain, path])
            self.layers.append(layer)

    def _find(self, name: str, at: str, chain: list[Path]) -> Path:
        if "/" in name or name.endswith(_SUFFIXES):
            path = (chain[-1].parent if chain else Path()) / os.path.expanduser(name)
            if os.path.isfile(path):
                return path
            fix = suggestion(path.name, (each.name for each in _files_in(path.parent)), "Check the path.")
            raise refusal(f"there is no preset file {str(path)[:300]}{at}.", fix)
        files = [*chain[-1:], *self._job]
        places = _folders(*(file.parent for file in files))
        found = [path for place in places for end in _SUFFIXES if os.path.isfile(path := place / (name + end))]
        if not found:
            known = [path.stem for place in places for path in _files_in(place)]
            fix = suggestion(name, known, "`sm-launch presets` lists them.")
            raise refusal(f"there is no preset {name[:80]}{at}.", fix)
        # A file may take the name of the preset that it extends.
        return next((path for path in found if not any(_same(path, file) for file in [*chain, *self._job])), found[0])


def split_names(texts: Iterable[str]) -> Iterator[str]:
    """``a,b`` is two presets, since make has one variable for them."""
    for text in texts:
        yield from [text] if os.path.isfile(text) else (name.strip() for name in text.split(",") if name.strip())


def _names(given: object, at: str) -> list[str]:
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
