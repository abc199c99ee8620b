"""Find the data files under a path, and tell their form by name."""

from __future__ import annotations

import re
from pathlib import Path, PurePath
from typing import Iterator

from sm_launch.entry_points.data import DataError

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
# What publishers, the datasets library, Spark and an open Excel leave beside the data.
_COMPANION = re.compile(
    r"(readme|licen[cs]e|copying|citation|changelog)([.-]\w{2})?(\.(md|txt|rst|cff|pdf|html))?"
    r"|.*[-_](readme|licen[cs]e)\.(md|txt)|dataset_(infos?|dict)\.json|state\.json|_success|_(common_)?metadata|~\$.*"
)


def suffix_of(name: str) -> str:
    """The suffix under any gzip suffix, in lower case."""
    path = PurePath(name.lower())
    return PurePath(path.stem).suffix if path.suffix in (".gz", ".gzip") else path.suffix


def form_of(name: str) -> str:
    return _FORMS.get(suffix_of(name), "text")


def _visible_files(path: Path) -> list[Path]:
    """The file itself, or a folder's files in sorted order without the hidden ones."""
    if not path.exists():
        raise DataError(f"{path} does not exist. Name a data file or a folder of them.")
    return list(_walk(path, ())) if path.is_dir() else [path]


def data_files(path: Path) -> tuple[list[Path], list[Path]]:
    """The files to read, and those that only accompany them."""
    files = _visible_files(path)
    # A lone file is the data whatever its name: in a container it arrives inside a folder.
    data = [file for file in files if not _COMPANION.fullmatch(file.name.lower())] or files
    for file in data:
        fix = _FIXES.get(form_of(file.name))
        if fix:
            raise DataError(f"{file}: {suffix_of(file.name)} files are not read. {fix}")
    return data, sorted(set(files) - set(data))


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
