"""Read CSV and TSV."""

from __future__ import annotations

import csv
import re
from itertools import islice
from typing import Any, Iterable, Iterator

from sm_launch.entry_points.data import DataError
from sm_launch.entry_points.data.columns import REPEATED, SEARCHED_ROWS, TITLE, Picker, Rows, filled, find_header
from sm_launch.entry_points.data.decoding import MAX_LINE, DataFile, head, lines
from sm_launch.entry_points.data.discovery import suffix_of
from sm_launch.entry_points.shared.wording import plural

_DECLARED = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
_QUOTED = re.compile(r'"[^"]*(""[^"]*)*"')
# A file of one column has no separator, so its commas belong to the text. This one stands for none.
_NO_DELIMITER = "\x1e"


def rows(file: DataFile, picker: Picker) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    layout = _layout(file, picker)
    if layout is None:
        return
    skipped, dialect = layout
    records = _records(file, skipped, dialect)
    where, names = next(records)
    picked, picker.delimiter = picker.pick(where, names), dialect["delimiter"]
    width = widest = len(names)
    least = max(at for at, name in enumerate(names) if name.strip()) + 1
    first = True
    for where, cells in records:
        if not "".join(cells).strip() and (width > 1 or not cells):
            if picker.keeps_rows and len(cells) > 1:
                yield where, cells[:width]
            continue
        if len(cells) != width:
            # Some programs end every row with a separator. On one row alone it suggests cells that have shifted.
            widest = max(width, len(cells)) if first else widest
            if not least <= len(cells) <= widest or filled(cells[width:]):
                raise _misshapen(where, len(cells), width, dialect["delimiter"])
        first = False
        if cells == names and width > 1:
            picker.notes.count(REPEATED, where)
        else:
            yield where, cells[:width] if picker.keeps_rows else [cells[at] for at in picked]


def _layout(file: DataFile, picker: Picker) -> tuple[int, dict[str, Any]] | None:
    """The count of lines above the header, and the arguments for ``csv.reader``."""
    start = head(file, SEARCHED_ROWS)
    delimiters = ",;\t|" if suffix_of(file.name) == ".csv" else "\t,;|"
    declared = _DECLARED.fullmatch(start[0]) if start else None
    if declared:
        delimiters, start[0] = declared[1], ""
    headers = [(find_header([_split(line, mark) for line in start], picker), mark) for mark in delimiters]
    found = [(header, mark) for header, mark in headers if header]
    if not found:
        if any(line.strip(" \n" + delimiters) for line in islice(lines(file), len(start), None)):
            raise DataError(f"{file} has no header in its first {SEARCHED_ROWS} lines. Remove the lines above it.")
        return None
    header, delimiter = max(found, key=lambda pair: (pair[0].known, pair[0].width))
    for number, line in enumerate(start[: header.at], 1):
        if filled(_split(line, delimiter)):
            picker.notes.count(TITLE, f"{file}, line {number}")
    names = _split(start[header.at], delimiter)
    dialect: dict[str, Any] = {"delimiter": delimiter if len(names) > 1 else _NO_DELIMITER}
    # A prompt's or a completion's leading space is part of it.
    dialect["skipinitialspace"] = not picker.task.reads_chats and len(names) > 1 and f"{delimiter} " in start[header.at]
    if delimiter == "\t" and _quotes_are_text(islice(lines(file), header.at, None), len(names)):
        dialect["quoting"] = csv.QUOTE_NONE
        picker.notes.count("Read quotes as part of the text in {n} tab-separated file{s}", str(file))
    return header.at, dialect


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True), [])


def _quotes_are_text(source: Iterable[str], width: int) -> bool:
    """Spreadsheets quote a TSV file's cells; most published TSV files do not. The first evidence decides."""
    stray = False
    for line in source:
        whole = line.count("\t") == width - 1
        if stray and line.strip():
            return whole  # otherwise this line continues a quoted cell
        if '"' not in line:
            continue
        for cell in line.rstrip("\n").split("\t"):
            if not cell.startswith('"'):
                continue
            if _QUOTED.fullmatch(cell):
                if '"' in cell[1:-1]:
                    return False
            elif not whole or (width == 1 and cell.count('"') % 2):
                return False
            else:
                stray = True
    return stray


def _records(file: DataFile, skipped: int, dialect: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(islice(lines(file), skipped, None), strict=True, **dialect)
    prefix, number = f"{file}, line ", skipped + 1
    try:
        for cells in reader:
            yield f"{prefix}{number}", cells
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        cause = "a quote that is not closed at the end of its cell"
        if "limit" in str(error):
            cause = f"a cell of more than {MAX_LINE:,} characters, or {cause}"
        raise DataError(
            f'{prefix}{number} has {cause}. Put the whole cell in quotes, and write a quote inside it as "".'
        ) from None


def _misshapen(where: str, count: int, width: int, delimiter: str) -> DataError:
    fix = "Add what is missing, and put a cell that spans lines in quotes."
    if count > width:
        fix = f"Put a cell that holds {delimiter!r} in quotes."
    return DataError(f"{where} has {plural(count, 'cell')} where the header has {width}. {fix}")
