"""Tell from the names of a folder's files which split each belongs to, with the datasets library's keywords."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Sequence

from sm_launch.entry_points.data import DataError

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
