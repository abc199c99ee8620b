"""Find a channel's data files, and tell each one's form and split from its name, as the datasets library does."""

from __future__ import annotations

import importlib
import os
import re
from pathlib import Path, PurePath
from types import ModuleType
from typing import Collection, Iterable, Iterator, NamedTuple, Sequence

from sm_launch.entry_points.data import DataError, Notes, listed, one_line

_FORMS = {
    suffix: form
    for form, suffixes in {
        "delimited": ".csv .tsv .tab",
        "json": ".json .jsonl .ndjson",
        "parquet": ".parquet .pq",
        "excel": ".xlsx .xlsm",
        "conll": ".conll .bio .iob .iob2",
        "archive": ".7z .bz2 .rar .tar .tgz .xz .zip .zst",
        "spreadsheet": ".numbers .ods .xls .xlsb",
        "other": ".arrow .conllu .doc .docx .feather .pdf .pickle .pkl .rtf",
    }.items()
    for suffix in suffixes.split()
}
_FIXES = {
    "archive": "Unpack it and name the folder, or compress each file with gzip.",
    "spreadsheet": "Save it as .xlsx or CSV.",
    "other": "Save the data as text, CSV, JSON Lines, Parquet, Excel (.xlsx) or CoNLL.",
}
_SYSTEM_FILES = frozenset({"__macosx", "desktop.ini", "thumbs.db"})
# What publishers, Kaggle, the datasets library, Spark and an open Excel leave beside the data.
_COMPANION = re.compile(
    r"(readme|licen[cs]e|copying|citation|changelog)([.-]\w{2})?(\.(md|txt|rst|cff|pdf|html))?"
    r"|.*[-_](readme|licen[cs]e)\.(md|txt)|dataset_(infos?|dict)\.json|state\.json|_success|_(common_)?metadata|~\$.*"
    r"|sample_?submission\.csv(\.zip)?"
)
# CoNLL-2003 calls its validation split testa and its test split testb.
_KEYWORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val|testa",
    "test": "test|testing|eval|evaluation|testb|holdout|heldout",
}
_PATTERNS = {split: re.compile(f"({keywords})(set|data)?") for split, keywords in _KEYWORDS.items()}
_BETWEEN_WORDS = re.compile(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
# Such a file is named for what it does, as train.py is.
_PROGRAMS = (".py", ".ipynb", ".sh", ".r", ".yaml", ".yml")
# A channel reads the first of these that has a file. None stands for the files that are named for no split.
_PREFERRED = {"train": ("train", None), "validation": ("validation", "test", None, "train")}


def suffix_of(name: str) -> str:
    """The suffix under any gzip suffix, in lower case."""
    path = PurePath(name.lower())
    return PurePath(path.stem).suffix if path.suffix in (".gz", ".gzip") else path.suffix


def form_of(name: str) -> str:
    return _FORMS.get(suffix_of(name), "text")


def is_companion(name: str) -> bool:
    """Whether the name is that of a README, a licence or the like."""
    return bool(_COMPANION.fullmatch(name.lower()))


class Selection(NamedTuple):
    """The files that a channel reads, and what the user is told about the others."""

    files: list[Path]
    notes: list[str]
    warnings: list[str]


def data_files(path: Path, channel: str = "train", only: Collection[Path] | None = None) -> Selection:
    """With ``only``, other files are taken not to be there."""
    data, companions = _data_and_companions(path, only)
    notes, warnings = Notes(), []
    for file in companions:
        notes.count("Skipped {n} file{s} that the name shows not to be data", str(file))
    if len(data) > 1:
        groups = by_split(path, data)
        chosen = split_for(channel, path, groups)
        data = groups.pop(chosen)
        if groups:
            notes.say(f"Took {_names(path, data)} as the {channel} data, going by the files' names.")
        for split, files in groups.items():
            if split is None:
                warnings.append(
                    f"Left out {_names(path, files)} in {path}, since other files are named for the {chosen} split. "
                    f"Put {chosen} in the name of each file that belongs to it."
                )
            elif channel == "train":
                notes.say(f"The {split} split is not trained on: {_names(path, files)}.")
    elif data and channel == "train" and splits_named(data[0].name) == ["test"]:
        warnings.append(
            f"{data[0]} is named as a test file, and is trained on because it is the only one. "
            "Name the training file with --data if that is not meant."
        )
    for file in data:
        fix = _FIXES.get(form_of(file.name))
        if fix:
            raise DataError(f"{file}: {suffix_of(file.name)} files are not read. {fix}")
    return Selection(data, notes.sentences(), warnings)


def holds_split(path: Path, split: str, only: Collection[Path] | None = None) -> bool:
    """Whether a folder has files that are named for the split, beside others."""
    data, _ = _data_and_companions(Path(path), only)
    groups = by_split(Path(path), data) if len(data) > 1 else {}
    return split in groups and len(groups) > 1


def _data_and_companions(path: Path, only: Collection[Path] | None) -> tuple[list[Path], list[Path]]:
    """Of the file itself, or of a folder's files in sorted order without the hidden ones."""
    if not path.exists():
        raise DataError(f"{path} does not exist. Name a data file or a folder of them.")
    files = [file for file in _walk(path, ()) if only is None or file in only] if path.is_dir() else [path]
    # A lone file is the data whatever its name: in a container it arrives inside a folder.
    data = [file for file in files if not is_companion(file.name)] or files
    return data, sorted(set(files) - set(data))


def _names(folder: Path, files: list[Path]) -> str:
    return listed((file.relative_to(folder).as_posix() for file in files), 3)


def _walk(folder: Path, parents: tuple[Path, ...]) -> Iterator[Path]:
    real = folder.resolve()
    if real in parents:  # a link back to a folder that is being read
        return
    try:
        entries = sorted(folder.iterdir(), key=lambda entry: entry.name)
    except OSError as error:
        raise DataError(f"{folder} cannot be listed: {error.strerror}.") from error
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in _SYSTEM_FILES:
            continue
        if entry.is_dir():
            yield from _walk(entry, (*parents, real))
        else:
            yield entry


def splits_named(name: str) -> list[str]:
    words = [word.lower() for word in _BETWEEN_WORDS.split(name)]
    return [split for split, pattern in _PATTERNS.items() if any(map(pattern.fullmatch, words))]


def by_split(folder: Path, files: Sequence[Path]) -> dict[str | None, list[Path]]:
    names = {file: file.relative_to(folder).as_posix() for file in files}
    title = _title([name for name in names.values() if splits_named(name) and not _is_program(name)])
    groups: dict[str | None, list[Path]] = {}
    for file, name in names.items():
        groups.setdefault(_split_of(file, name[len(title) :] if name.startswith(title) else name), []).append(file)
    return groups


def split_for(channel: str, folder: Path, groups: dict[str | None, list[Path]]) -> str | None:
    """The one of ``groups`` that the channel reads."""
    for split in _PREFERRED.get(channel, (channel, None, "test", "validation")):
        if split in groups:
            return split
    split, files = next(iter(groups.items()))
    raise DataError(
        f"{folder} has no {channel} data: {files[0].relative_to(folder)} is named for the {split} split, and no file "
        f"is left for {channel}. Add the {channel} files, or rename these if they are meant."
    )


def _title(names: Sequence[str]) -> str:
    """The start that the names of a data set's splits share, such as tweet_eval/, which says nothing of a split."""
    start = os.path.commonprefix(list(names))
    title = start[: max((gap.end() for gap in _BETWEEN_WORDS.finditer(start)), default=0)]
    splits = {split for name in names for split in splits_named(name[len(title) :])}
    return title if "train" in splits and len(splits) > 1 else ""


def _is_program(name: str) -> bool:
    return name.lower().endswith(_PROGRAMS)


def _split_of(file: Path, name: str) -> str | None:
    """A subfolder's name counts before the file's, except that nothing named as held out is trained on."""
    *folders, own = map(splits_named, name.split("/"))
    if _is_program(name):
        own = []
    named = [splits[0] for splits in folders if len(splits) == 1]
    held_out = [split for split in named if split != "train"]
    if held_out:
        return held_out[0]
    if len(own) > 1:
        raise DataError(f"{file} is named for both the {own[0]} and the {own[1]} split. Rename it, or move it away.")
    return next(iter(own + named), None)


def packages_for(file_names: Iterable[str] | None, python: tuple[int, int]) -> tuple[str, ...]:
    """The requirements.txt lines for reading files with these names; all of them if the names are unknown."""
    # Images with an older Python hold NumPy 1, so they get a pyarrow from the time when that was current.
    lines = {"excel": "openpyxl>=3.0.7", "parquet": "pyarrow>=5" if python >= (3, 11) else "pyarrow>=5,<21"}
    forms = set(lines) if file_names is None else {form_of(name) for name in file_names}
    return tuple(line for form, line in lines.items() if form in forms)


def guessing_packages(python: tuple[int, int]) -> tuple[str, ...]:
    """The requirements.txt lines for guessing the encoding of files that the user's machine has not read."""
    return ("chardet>=7.8,<8",) if python >= (3, 10) else ()


def import_reader(module: str, file: Path) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise DataError(
            f"{file} needs the package {package}, which cannot be imported ({one_line(error)}). "
            f"Run `pip install {package}`, or save the data as CSV or JSON Lines."
        ) from error
