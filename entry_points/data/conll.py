"""Read CoNLL: a word and its tags on each line, and an empty line after each sentence."""

from __future__ import annotations

import re
from typing import NamedTuple

from sm_launch.entry_points.data import DataError, listed, shown
from sm_launch.entry_points.data.columns import Picker, Rows, plain
from sm_launch.entry_points.data.decoding import DataFile, lines

MAX_WORDS = 100_000
_TAG = re.compile(r"[BIESLU]-\S+|[^a-z]+")


class _Layout(NamedTuple):
    width: int
    word: int
    tag: int
    header: int  # the number of the line that names the columns, or 0


def rows(file: DataFile, picker: Picker) -> Rows:
    layout = _layout(file, picker)
    if layout is None:
        return
    picker.roles = ("tokens", "tags")
    picker.notes.say(f"Took CoNLL column {layout.word + 1} as the tokens and column {layout.tag + 1} as the tags.")
    words: list[str] = []
    tags: list[str] = []
    start = 0
    for number, line in enumerate(lines(file), 1):
        cells = _cells(line)
        if not cells or cells[0] == "-DOCSTART-":
            if words:
                yield f"{file}, line {start}", (words, tags)
                words, tags = [], []
        elif number == layout.header:
            continue
        elif not words and _is_comment(line, cells, layout):
            picker.notes.count("Skipped {n} comment line{s}", f"{file}, line {number}")
        elif len(cells) != layout.width or not cells[layout.tag]:
            raise DataError(
                f"{file}, line {number} does not have the {layout.width} columns of the file's first word: "
                f"{shown(line.rstrip())}. Write one word and its tag on each line."
            )
        elif len(words) == MAX_WORDS:
            raise DataError(
                f"{file}, line {start} starts a sentence of over {MAX_WORDS:,} words. End each with an empty line."
            )
        else:
            start = start if words else number
            words.append(cells[layout.word])
            tags.append(cells[layout.tag])
    if words:
        yield f"{file}, line {start}", (words, tags)


def _cells(line: str) -> list[str]:
    line = line.rstrip()
    if "\t" in line:
        return [cell.strip(" ") for cell in line.split("\t")]
    # Not split(): a word may hold a no-break space.
    return [cell for cell in line.split(" ") if cell]


def _is_comment(line: str, cells: list[str], layout: _Layout) -> bool:
    """A sentence can also start with the word ``#`` or with a hashtag."""
    if not line.startswith("#"):
        return False
    if len(cells) != layout.width or layout.word > 0:
        return True
    return "\t" not in line and ("=" in cells or not _TAG.fullmatch(cells[layout.tag]))


def _layout(file: DataFile, picker: Picker) -> _Layout | None:
    sample = []
    for number, line in enumerate(lines(file), 1):
        cells = _cells(line)
        if cells and cells[0] != "-DOCSTART-":
            sample.append((number, cells))
            if len(sample) == 200:
                break
    sample = [(number, cells) for number, cells in sample if not cells[0].startswith("#")] or sample
    if not sample:
        return None
    number, first = sample[0]
    where, width = f"{file}, line {number}", len(first)
    if width < 2:
        raise DataError(f"{where} has a word but no tag. Write a word, a tab and its tag on each line.")
    if sum(map(picker.knows, first)) >= 2 and not any(cell.isdigit() for cell in first):
        word, tag = picker.pick(where, first)
        return _Layout(width, word, tag, number)
    numbered = width > 2 and first[0] == "1" and all(cells[0][:1].isdigit() for _, cells in sample)
    if numbered and width > 3 and not picker.columns.label_column:
        raise DataError(
            f"{where} has several columns that could be the tags: {listed(first)}. "
            "Set --hp label_column=NUMBER, counting from 1."
        )
    word = _position(where, first, "text_column", picker.columns.text_column, int(numbered))
    return _Layout(width, word, _position(where, first, "label_column", picker.columns.label_column, width - 1), 0)


def _position(where: str, cells: list[str], option: str, value: str | None, default: int) -> int:
    if not value:
        return default
    if plain(value) not in [str(at + 1) for at in range(len(cells))]:
        raise DataError(
            f"{where} has no column {shown(value)}: CoNLL columns have no names. They hold {listed(cells)}. "
            f"Set --hp {option}=NUMBER, counting from 1, or leave it out."
        )
    return int(value) - 1
