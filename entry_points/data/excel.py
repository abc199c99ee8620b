"""Read one sheet of an Excel workbook."""

from __future__ import annotations

import warnings
import zipfile
from contextlib import closing
from itertools import islice
from typing import IO, TYPE_CHECKING

from sm_launch.entry_points.data import DataError, one_line, shown
from sm_launch.entry_points.data.columns import (
    REPEATED,
    SEARCHED_ROWS,
    TITLE,
    Header,
    Picker,
    Rows,
    filled,
    find_header,
)
from sm_launch.entry_points.data.decoding import MAX_RATIO, MAX_UNPACKED, DataFile, seekable
from sm_launch.entry_points.data.discovery import import_reader, splits_named

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.worksheet.worksheet import Worksheet

# Sheets stream, but the rest of a workbook, above all its table of distinct texts, is held in memory.
MAX_HELD = 256 << 20
_MAX_ROWS = 1 << 20
_ERRORS = frozenset("#DIV/0! #N/A #NAME? #NULL! #NUM! #REF! #VALUE!".split())


def rows(file: DataFile, picker: Picker) -> Rows:
    openpyxl = import_reader("openpyxl", file.path)
    try:
        with seekable(file) as raw:
            _check_size(file, raw)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about styles and extensions, which hold no data
                book = openpyxl.load_workbook(raw, read_only=True, data_only=True, keep_links=False)
            with closing(book):
                chosen = _choose_sheet(file, book, picker)
                if chosen:
                    yield from _sheet_rows(file, *chosen, picker)
    except DataError:
        raise
    except Exception as error:  # openpyxl lets through whatever its zip and XML parsers raise
        raise DataError(
            f"{file} cannot be read as an Excel workbook: {one_line(error)}. "
            "Save it again as .xlsx with no password, or as CSV."
        ) from error


def _check_size(file: DataFile, raw: IO[bytes]) -> None:
    with zipfile.ZipFile(raw) as archive:
        parts = [part for part in archive.infolist() if "/media/" not in part.filename]
    size = sum(part.file_size for part in parts)
    held = sum(part.file_size for part in parts if "/worksheets/" not in part.filename)
    packed = max(sum(part.compress_size for part in parts), 1 << 16)
    if held > MAX_HELD or size > min(MAX_UNPACKED, MAX_RATIO * packed):
        raise DataError(f"{file} unpacks to {size >> 20:,} MiB, too much for a workbook. Save the sheet as CSV.")


def _choose_sheet(file: DataFile, book: Workbook, picker: Picker) -> tuple[Worksheet, Header] | None:
    found = []
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some programs record a wrong size, which would cut rows off
        header = find_header(list(islice(sheet.iter_rows(values_only=True), SEARCHED_ROWS)), picker)
        if header:
            found.append((sheet, header))
    if not found:
        return None

    def merit(pair: tuple[Worksheet, Header]) -> tuple[bool, int, bool, bool]:
        splits = splits_named(pair[0].title)
        return pair[0].sheet_state == "visible", min(pair[1].known, 2), splits == [picker.channel], not splits

    chosen = max(found, key=merit)
    for sheet, _ in found:
        if sheet is not chosen[0]:
            picker.notes.count(
                "Read one sheet of a workbook, and skipped {n} other{s}", f"{file}, sheet {shown(sheet.title)}"
            )
    return chosen


def _sheet_rows(file: DataFile, sheet: Worksheet, header: Header, picker: Picker) -> Rows:
    prefix = f"{file}, sheet {shown(sheet.title)}, row "
    names: list[str] = []
    picked: list[int] = []
    last = header.at
    for at, row in enumerate(sheet.iter_rows(values_only=True)):
        where = f"{prefix}{at + 1}"
        if at > _MAX_ROWS:
            raise DataError(f"{where} is past Excel's last row. Save the data as CSV.")
        if not filled(row):
            continue
        if at < header.at:
            picker.notes.count(TITLE, where)
        elif at == header.at:
            names = ["" if cell is None else str(cell) for cell in row]
            picked = picker.pick(where, names)
        elif picker.keeps_rows:
            yield from [(where, ())] * (at - last - 1)
            yield where, [cell if cell in _ERRORS else _value(cell, where) for cell in row]
            last = at
        else:
            values = [_value(row[column], where) if column < len(row) else None for column in picked]
            if filled(row[len(names) :]):
                picker.notes.count("Did not use the cells to the right of the header in {n} row{s}", where)
            if len(picked) > 1 and values == [names[column] for column in picked]:
                picker.notes.count(REPEATED, where)
            else:
                yield where, values


def _value(cell: object, where: str) -> object:
    if not isinstance(cell, str):
        return cell
    if cell in _ERRORS:
        raise DataError(f"{where} holds the formula error {cell}. Correct the cell, or remove the row.")
    # Excel stores a carriage return as this escape.
    return cell.replace("_x000D_", "\r").replace("\r\n", "\n").replace("\r", "\n")
