"""Read JSON Lines and the usual shapes of a JSON file. The content decides which, since the suffixes get mixed up."""

from __future__ import annotations

from contextlib import closing
from itertools import chain, islice
from typing import Any, Iterator, Tuple

from sm_launch.entry_points.data import DataError
from sm_launch.entry_points.data.columns import OPTIONAL_ROLES, Picker, Rows, is_usual, plain
from sm_launch.entry_points.data.decoding import DataFile, lines, pieces
from sm_launch.entry_points.data.json_scanner import DECODER, Scanner, invalid
from sm_launch.entry_points.data.reader_notes import Notes, listed, shown

Records = Iterator[Tuple[str, Any]]
_SAMPLED = 20


def rows(file: DataFile, picker: Picker, notes: Notes) -> Rows:
    records = _records(file, picker, notes)
    sample = list(islice(records, _SAMPLED))
    if not sample:
        return
    names = list(sample[0][1])
    later = [name for _, record in sample[1:] for name in record]
    if picker.task == "sft" and len(sample) == _SAMPLED:
        # The first record with tools or a system prompt may be the file's last.
        everywhere = {name: None for _, record in _records(file, picker, notes) for name in record}
        later += [name for name in everywhere if any(is_usual(role, name) for role in OPTIONAL_ROLES)]
    seen = set(map(plain, names))
    for name in later:
        if plain(name) not in seen:
            seen.add(plain(name))
            names.append(name)
    keys = [names[at] for at in picker.pick(sample[0][0], names)]
    for where, record in chain(sample, records):
        try:
            values = [record[key] for key in keys]
        except KeyError:
            values = [_loosely(where, record, key, role) for key, role in zip(keys, picker.roles)]
        yield where, values


def _records(file: DataFile, picker: Picker, notes: Notes) -> Records:
    found = _from_lines(file) if _is_json_lines(file) else _from_document(file, picker, notes)
    return ((where, _fields(where, record)) for where, record in found if record not in (None, {}, []))


def _fields(where: str, record: Any) -> dict[str, Any]:
    if isinstance(record, dict):
        return record
    if isinstance(record, str):
        return {"text": record}
    if not isinstance(record, list):
        raise DataError(f'{where} holds {shown(record)}, not a record. Write each example as {{"text": ...}}.')
    if isinstance(record[0], dict) and ("role" in record[0] or "from" in record[0]):
        return {"messages": record}
    return {str(number): value for number, value in enumerate(record, 1)}


def _loosely(where: str, record: dict[str, Any], key: str, role: str) -> Any:
    for name, value in record.items():
        if plain(name) == plain(key) or (role in OPTIONAL_ROLES and is_usual(role, name)):
            return value
    if role not in OPTIONAL_ROLES:
        raise DataError(f"{where} has no key {shown(key)}, only {listed(record)}. Add it, or remove the record.")
    return None


def _is_json_lines(file: DataFile) -> bool:
    with closing(pieces(file)) as source:
        start = list(islice(filter(str.strip, source), 2))
    try:
        DECODER.decode(start[0])
    except (IndexError, ValueError, RecursionError):
        return False
    return len(start) == 2


def _from_lines(file: DataFile) -> Records:
    prefix = f"{file}, line "
    for number, line in enumerate(lines(file), 1):
        text = line.strip()
        if text:
            try:
                record = DECODER.decode(text)
            except (ValueError, RecursionError) as error:
                raise invalid(f"{prefix}{number}", error) from None
            yield f"{prefix}{number}", record


def _from_document(file: DataFile, picker: Picker, notes: Notes) -> Records:
    scanner = Scanner(file)
    if scanner.peek() == "{":
        yield from _from_object(file, scanner, picker, notes)
    while scanner.peek():
        if scanner.peek() == "[":
            scanner.take("[")
            yield from _from_array(scanner)
        else:
            yield scanner.where, scanner.value()


def _from_array(scanner: Scanner) -> Records:
    # The number tells records apart when the whole file is one line.
    for number, _ in enumerate(scanner.members("]"), 1):
        yield f"{scanner.where}, record {number}", scanner.value()


def _from_object(file: DataFile, scanner: Scanner, picker: Picker, notes: Notes) -> Records:
    """The first object may wrap a list of records, be a whole table, or be the first of several records."""
    where, start = scanner.where, scanner.consumed
    held: dict[str, Any] = {}
    streamed = None
    scanner.take("{")
    for _ in scanner.members("}"):
        key = str(scanner.value())
        scanner.take(":")
        if scanner.peek() != "[":
            held[key] = scanner.value()
        else:
            scanner.take("[")
            split = key == "data" and scanner.peek() == "[" and isinstance(held.get("columns"), list)
            items = _from_array(scanner)
            first = list(islice(items, 1))
            if split or (first and _wraps(key, first[0][1], picker)):
                if streamed:
                    raise DataError(
                        f"{file} holds several lists of records: {listed([streamed, key])}. Save each as its own file."
                    )
                streamed = key
                for place, item in chain(first, items):
                    yield place, _zipped(place, held["columns"], item) if split else item
                start = scanner.consumed
            else:
                held[key] = []
                for _place, item in chain(first, items):
                    held[key].append(item)
                    scanner.check_held(scanner.consumed - start)
        scanner.check_held(scanner.consumed - start)
    if streamed:
        notes.say(f"Took the records under the key {shown(streamed)}.")
    elif scanner.peek():
        yield where, held
    else:
        yield from _from_table(file, where, held, picker)


def _wraps(key: str, first: Any, picker: Picker) -> bool:
    if not isinstance(first, dict) or picker.knows(key) or "role" in first or "from" in first:
        return False
    return key.lower() in ("data", "rows", "records", "examples", "items") or any(map(picker.knows, first))


def _zipped(where: str, names: list[Any], row: Any) -> dict[str, Any]:
    if not isinstance(row, list) or len(row) != len(names):
        raise DataError(f"{where} does not have one value for each of {listed(names)}. Correct the record.")
    return dict(zip(map(str, names), row))


def _from_table(file: DataFile, where: str, table: dict[str, Any], picker: Picker) -> Records:
    values = list(table.values())
    if isinstance(table.get("columns"), list) and isinstance(table.get("data"), list):
        for number, row in enumerate(table["data"], 1):
            yield f"{file}, record {number}", _zipped(f"{file}, record {number}", table["columns"], row)
    elif values and all(isinstance(value, dict) for value in values):
        by_row = all(map(str.isdigit, table)) or any(map(picker.knows, values[0]))
        for key in table if by_row else dict.fromkeys(chain.from_iterable(values)):
            record = table[key] if by_row else {name: column.get(key) for name, column in table.items()}
            yield f"{file}, record {shown(key)}", record
    elif values and all(isinstance(value, list) and _is_column(value, picker) for value in values):
        if len(set(map(len, values))) > 1:
            sizes = ", ".join(f"{len(column):,} in {shown(name)}" for name, column in table.items())
            raise DataError(f"{file} has columns of different lengths: {sizes}. Give each a value for every row.")
        for number, row in enumerate(zip(*values), 1):
            yield f"{file}, record {number}", dict(zip(table, row))
    else:
        yield where, table


def _is_column(values: list[Any], picker: Picker) -> bool:
    """As opposed to one example's list of messages, words or tags."""
    if picker.task == "token-classification":
        return not values or isinstance(values[0], list)
    return not values or not isinstance(values[0], dict)
