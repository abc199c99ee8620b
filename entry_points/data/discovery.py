"""Find a channel's data files under a path, and tell their form by name."""

from __future__ import annotations

import re
from pathlib import Path, PurePath
from typing import Collection, Iterator, NamedTuple

from sm_launch.entry_points.data import DataError
from sm_launch.entry_points.data.reader_notes import Notes, listed
from sm_launch.entry_points.data.splits import by_split, split_for, splits_named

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
