"""Writing a table row by row, in the form that its name asks for. The cell ``...`` is a key that a record lacks."""

import codecs
import csv
import json
import re
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from pathlib import Path

from sm_launch.entry_points.data.decoding import seekable
from sm_launch.entry_points.data.discovery import form_of
from sm_launch.errors import refusal
from sm_launch.scoring.table_reading import Table

SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".xlsx", ".parquet")
EXCEL_ROWS, _EXCEL_CHARACTERS = 1 << 20, 32_767
# What a spreadsheet would run. A sign alone, as in the label -1 or in a mention, calls nothing.
_FORMULA = re.compile(r"\s*(=.|[-+@].*[(|])", re.DOTALL)
Cells = Iterable[Sequence[object]]


def unique(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """The names, with a number on each that is empty or would be there twice."""
    seen, result = {name.strip().casefold() for name in taken}, []
    for name in names:
        new, number = name or "column", 1
        while new.strip().casefold() in seen:
            number += 1
            new = f"{name or 'column'}_{number}"
        seen.add(new.strip().casefold())
        result.append(new)
    return result


def write(path: Path, source: Table, added: Sequence[str], rows: Cells) -> None:
    """Each row has the cells of ``source``, and then those of the ``added`` columns."""
    names, suffix = [*source.names, *added], path.suffix.lower()
    if suffix == ".xlsx":
        _excel(path, names, rows)
    elif suffix == ".parquet":
        _parquet(path, source, unique(names), rows)
    elif suffix in (".csv", ".tsv"):
        _delimited(path, source, names, rows)
    else:
        _json(path, names if form_of(source.file.name) == "json" else unique(names), rows)


def _text(cell: object) -> str:
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return "" if cell is None or cell is ... else str(cell)


def _delimited(path: Path, source: Table, names: list[str], rows: Cells) -> None:
    delimiter = "\t" if path.suffix.lower() == ".tsv" else source.delimiter if source.delimiter in (";", "|") else ","
    # Excel takes a file without this mark for another encoding.
    with seekable(source.file) as raw:
        is_marked = raw.read(3) == codecs.BOM_UTF8 or (source.file.charset and source.file.charset.name != "utf-8")
    # A cell of a CSV file means here what it meant there. Any other is text, and has to stay so.
    same = len(source.names) if source.delimiter else 0
    with path.open("w", encoding="utf-8-sig" if is_marked else "utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        for row in chain([names], rows):
            texts = enumerate(map(_text, row))
            writer.writerow(f"'{text}" if at >= same and _FORMULA.match(text) else text for at, text in texts)


def _json(path: Path, names: list[str], rows: Cells) -> None:
    start, between, end = ("[\n", ",\n", "\n]\n") if path.suffix.lower() == ".json" else ("", "\n", "\n")
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for number, row in enumerate(rows):
            record = {name: cell for name, cell in zip(names, row, strict=True) if cell is not ...}
            file.write((between if number else start) + json.dumps(record, ensure_ascii=False, default=str))
        file.write(end)


def _excel(path: Path, names: list[str], rows: Cells) -> None:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, KNOWN_TYPES, WriteOnlyCell

    def stored(value: object) -> object:
        # Excel keeps 15 digits of a number, and no time zone.
        is_lost = (isinstance(value, int) and abs(value) >= 10**15) or getattr(value, "tzinfo", None)
        if isinstance(value, KNOWN_TYPES) and not (isinstance(value, str | bytes) or is_lost):
            return value
        if len(text := _text(value)) > _EXCEL_CHARACTERS:
            raise refusal(f"row {number:,} has a cell that is too long for Excel.", "Write CSV or JSON Lines.")
        cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub(lambda found: f"_x{ord(found[0]):04X}_", text))
        cell.data_type = "s"  # Otherwise a text that starts with = would be a formula.
        return cell if text else None

    book = Workbook(write_only=True)
    sheet = book.create_sheet()
    try:
        for number, row in enumerate(chain([names], rows), 1):  # noqa: B007
            sheet.append([stored(value) for value in row])
    finally:
        book.save(path)  # Only this closes the sheet and removes its temporary file.


def _parquet(path: Path, source: Table, names: list[str], rows: Cells) -> None:
    """Other forms do not say what type a column has, so theirs are text."""
    import pyarrow as arrow
    from pyarrow import parquet

    schema, width = arrow.schema([]), len(source.names)
    if form_of(source.file.name) == "parquet":
        with seekable(source.file) as raw:
            schema = parquet.read_schema(raw)
    typed, rows = len(schema), iter(rows)
    first = list(islice(rows, 1 << 12))
    for at, name in enumerate(names[typed:], typed):
        is_number = at >= width and any(isinstance(row[at], float) for row in first)
        schema = schema.append(arrow.field(name, arrow.float64() if is_number else arrow.string()))
    as_text = [at >= typed and field.type == arrow.string() for at, field in enumerate(schema)]
    with parquet.ParquetWriter(path, schema) as writer:
        for batch in chain([first], iter(lambda: list(islice(rows, 1 << 12)), [])):
            columns = [
                [None if cell is None or cell is ... else _text(cell) for cell in cells] if is_text else list(cells)
                for is_text, cells in zip(as_text, zip(*batch, strict=True), strict=True)
            ]
            writer.write_table(arrow.table(columns, schema=schema))
