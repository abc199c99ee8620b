"""``predict --file``: a copy of a table with the model's answer to each row."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from sm_launch.console import Console
from sm_launch.entry_points.data.decoding import DataFile
from sm_launch.entry_points.data.discovery import data_files
from sm_launch.entry_points.shared.wording import plural
from sm_launch.errors import refusal
from sm_launch.runs.records import Record
from sm_launch.scoring import asking, table_writing
from sm_launch.scoring.asking import Asker, Prediction
from sm_launch.scoring.table_reading import Table
from sm_launch.serving import model_process


@asking.refusing_bad_data()
def label(record: Record, source: Path, target: Path, given: Sequence[str], console: Console) -> dict[str, object]:
    if target.suffix.lower() not in table_writing.SUFFIXES:
        raise refusal(f"{target} has no ending that can be written.", f"Use {', '.join(table_writing.SUFFIXES)}.")
    if not target.parent.is_dir():
        raise refusal(f"the folder {target.parent} does not exist.", "Make it, or give --output another path.")
    if source.is_dir():
        raise refusal(f"{source} is a folder.", "Give --file one table.")
    _refuse_existing(target)
    data_files(source, "test")  # It refuses a file that is missing, or of a form that is not read.
    with model_process.unpacked(record, console) as saved:
        task, columns = asking.reading(record.plan, saved, given)
        table = Table(DataFile(source, columns.encoding), task, columns, asking.trained_shape(record.plan, saved))
        count, empty, width = _survey(table, console)
        if target.suffix.lower() == ".xlsx" and count >= table_writing.EXCEL_ROWS:
            raise refusal(f"{count:,} rows are more than Excel holds.", "Write CSV, JSON Lines or Parquet.")
        # The table gets its name only once it is whole.
        with saved.model() as model, tempfile.TemporaryDirectory(prefix=".predicting-", dir=target.parent) as scratch:
            asker = Asker(model, saved, record.plan, task)
            first = next(filter(None, (table.example(*row) for row in table.rows())))
            new = ["prediction"] if asker.predictions([first])[0].score is None else ["prediction", "score"]
            added = table_writing.unique(new, table.names)
            answered = console.counting(_answered(table, asker), f"Labelling {count:,} rows", "rows")
            rows = ([*cells, *[...] * (width - len(cells)), *answer[: len(new)]] for cells, answer in answered)
            started = next(rows)  # Reading the header anew has reset the names.
            table.names += [""] * (width - len(table.names))
            table_writing.write(Path(scratch, target.name), table, added, chain([started], rows))
            _refuse_existing(target)
            Path(scratch, target.name).rename(target)
    console.say(f"Wrote {plural(count, 'row')} to {target}, and added {' and '.join(added)}.")
    if empty:
        console.say(f"{plural(empty, 'row')} had no text, and got no prediction.")
    return {"output": str(target.absolute()), "rows": count, "empty": empty, "columns": added}


def _refuse_existing(target: Path) -> None:
    if os.path.lexists(target):
        raise refusal(f"{target} exists, and is not overwritten.", "Remove it, or give --output another name.")


def _survey(table: Table, console: Console) -> tuple[int, int, int]:
    """How many rows there are, how many have no text, and the most cells. So a bad last row costs no model's time."""
    count = empty = width = 0
    for where, cells in console.counting(table.rows(), f"Reading {table.file}", "rows"):
        count, width = count + 1, max(width, len(table.names), len(cells))
        empty += table.example(where, cells) is None
    if count == empty:
        raise refusal(f"{table.file} has no row with text.", "Check the file, or set --hp text_column=NAME.")
    console.say("\n".join(table.notes.sentences()) or "Asking about each line.")
    if (charset := table.file.charset) and charset.is_guess:
        guess = f"Guessed the encoding {charset.name}, in which a line reads {charset.line!r}."
        console.say(f"warning: {guess} If that is wrong, set --hp encoding=NAME.")
    return count, empty, width


def _answered(table: Table, asker: Asker) -> Iterator[tuple[Sequence[object], Prediction]]:
    rows = table.rows()
    while batch := list(islice(rows, asker.size)):
        examples = [table.example(where, cells) for where, cells in batch]
        predictions = iter(asker.predictions([example for example in examples if example]))
        for (_, cells), example in zip(batch, examples, strict=True):
            yield cells, next(predictions) if example else Prediction()
