"""Read Parquet, a few rows at a time and only the columns in use."""

from __future__ import annotations

import json
import zlib

from sm_launch.entry_points.data import DataError, one_line
from sm_launch.entry_points.data.cells import without_nulls
from sm_launch.entry_points.data.columns import Picker, Rows
from sm_launch.entry_points.data.decoding import DataFile, seekable
from sm_launch.entry_points.data.discovery import import_reader
from sm_launch.entry_points.data.labels import NO_LABEL

_BATCH = 256


def rows(file: DataFile, picker: Picker) -> Rows:
    arrow, parquet = import_reader("pyarrow", file.path), import_reader("pyarrow.parquet", file.path)
    number = 0
    try:
        with seekable(file) as raw:
            # Without a buffer a whole row group is read at once, and that is often the whole file.
            table = parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
            schema = table.schema_arrow
            names = [schema.names[at] for at in picker.pick(str(file), schema.names)]
            classes = [_class_names(schema.metadata, name) for name in names]
            for batch in table.iter_batches(_BATCH, columns=names, use_threads=False):
                columns = [batch.column(batch.schema.get_field_index(name)).to_pylist() for name in names]
                for values in zip(*columns):
                    number += 1
                    where = f"{file}, row {number}"
                    read = (_named(_as_written(value), known, where) for value, known in zip(values, classes))
                    yield where, values if picker.keeps_rows else list(read)
    except (arrow.ArrowException, OSError, EOFError, zlib.error, UnicodeError) as error:
        after = f" after row {number}" if number else ""
        raise DataError(
            f"{file} cannot be read as Parquet{after}: {one_line(error)}. Replace the file with a whole copy."
        ) from error


def _as_written(value: object) -> object:
    """Parquet gives each mapping, as null, every key that any has. A message needs its own keys, so they stay."""
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return value
    return [{key: without_nulls(part) for key, part in (item or {}).items()} for item in value]


def _class_names(metadata: dict[bytes, bytes] | None, column: str) -> list[str] | None:
    """The names that the datasets library records for a ClassLabel column, or for a list of them."""
    try:
        recorded = json.loads((metadata or {})[b"huggingface"])
        feature = recorded.get("info", recorded)["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return [str(name) for name in feature["names"]]
    except (LookupError, ValueError, TypeError, AttributeError):
        return None


def _named(value: object, names: list[str] | None, where: str) -> object:
    if not names:
        return value
    if isinstance(value, list):
        return [_named(item, names, where) for item in value]
    if not isinstance(value, (int, float)) or value != value or value in [int(mark) for mark in NO_LABEL]:
        return value
    if value not in range(len(names)):
        raise DataError(f"{where} has the label {value}, but the file names only 0 to {len(names) - 1}. Correct it.")
    return names[int(value)]
