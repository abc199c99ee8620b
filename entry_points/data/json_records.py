"""Read JSON Lines and the usual shapes of a JSON file. The content decides which, since the suffixes get mixed up."""

from __future__ import annotations

import json
import re
from contextlib import closing
from itertools import chain, count, islice
from typing import Any, Iterator, Tuple

from sm_launch.entry_points.data import DataError, listed, shown
from sm_launch.entry_points.data.columns import OPTIONAL_ROLES, Picker, Rows, plain, usual
from sm_launch.entry_points.data.decoding import DataFile, lines, pieces
from sm_launch.entry_points.shared.tasks import TAGGED_WORDS

Records = Iterator[Tuple[str, object]]
MAX_HELD = 64 << 20
# The decoder is not strict, because a tab that was typed into a string has only one meaning.
_DECODER = json.JSONDecoder(strict=False)
_NOT_SPACE = re.compile(r"\S")
_LOOKAHEAD = 1 << 16
_SAMPLED = 20


def rows(file: DataFile, picker: Picker) -> Rows:
    records = _records(file, picker)
    sample = list(islice(records, _SAMPLED))
    if not sample:
        return
    names = list(sample[0][1])
    later = [name for _, record in sample[1:] for name in record]
    if picker.task.reads_chats and len(sample) == _SAMPLED:
        # The first record with tools or a system prompt may be the file's last.
        everywhere = {name: None for _, record in _records(file, picker) for name in record}
        later += [name for name in everywhere if any(usual(role, [name]) for role in OPTIONAL_ROLES)]
    if picker.keeps_rows:
        names = list({name: None for _, record in _records(file, picker) for name in record})
        picker.pick(sample[0][0], names)
        yield from ((where, [record.get(name, ...) for name in names]) for where, record in chain(sample, records))
        return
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


def _records(file: DataFile, picker: Picker) -> Iterator[tuple[str, dict[str, object]]]:
    found = _from_lines(file) if _is_json_lines(file) else _from_document(file, picker)
    return ((where, _fields(where, record)) for where, record in found if record not in (None, {}, []))


def _fields(where: str, record: object) -> dict[str, object]:
    if isinstance(record, dict):
        return record
    if isinstance(record, str):
        return {"text": record}
    if not isinstance(record, list):
        raise DataError(f'{where} holds {shown(record)}, not a record. Write each example as {{"text": ...}}.')
    if isinstance(record[0], dict) and ("role" in record[0] or "from" in record[0]):
        return {"messages": record}
    return {str(number): value for number, value in enumerate(record, 1)}


def _loosely(where: str, record: dict[str, object], key: str, role: str) -> object:
    for name, value in record.items():
        if plain(name) == plain(key) or (role in OPTIONAL_ROLES and usual(role, [name])):
            return value
    if role not in OPTIONAL_ROLES:
        raise DataError(f"{where} has no key {shown(key)}, only {listed(record)}. Add it, or remove the record.")
    return None


def _is_json_lines(file: DataFile) -> bool:
    with closing(pieces(file)) as source:
        start = list(islice(filter(str.strip, source), 2))
    try:
        _DECODER.decode(start[0])
    except (IndexError, ValueError, RecursionError):
        return False
    return len(start) == 2


def _from_lines(file: DataFile) -> Records:
    prefix = f"{file}, line "
    for number, line in enumerate(lines(file), 1):
        text = line.strip()
        if text:
            try:
                record = _DECODER.decode(text)
            except (ValueError, RecursionError) as error:
                raise _invalid(f"{prefix}{number}", error) from None
            yield f"{prefix}{number}", record


def _invalid(where: str, error: Exception) -> DataError:
    if isinstance(error, RecursionError):
        return DataError(f"{where} is nested too deeply. Keep only the fields that hold the example.")
    cause = re.sub(r"( starting)? at$", "", getattr(error, "msg", str(error).partition(":")[0]))
    return DataError(f"{where} is not valid JSON: {cause}. Correct it, or export the file again.")


class _Document:
    """A buffer that moves through a file of any size, since the json module parses only text that is in memory."""

    def __init__(self, file: DataFile) -> None:
        self._file, self._source = file, pieces(file)
        self._text, self._at, self._line = "", 0, 1
        # The characters read since a record was last handed on. What was parsed from them is still in memory.
        self.held = 0

    @property
    def where(self) -> str:
        return f"{self._file}, line {self._line}"

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def take(self, allowed: str) -> str:
        found = self.peek()
        if not found or found not in allowed:
            cause = f"Expecting {' or '.join(map(repr, allowed))}" if found else "The file ends too soon"
            raise _invalid(self.where, json.JSONDecodeError(cause, "", 0))
        self._advance(self._at + 1)
        return found

    def value(self) -> object:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16:
                    self._check_held(len(self._text))
                    if self._read_more():
                        continue
                self._advance(error.pos)
                raise _invalid(self.where, error) from None
            except (ValueError, RecursionError) as error:
                raise _invalid(self.where, error) from None
            # A number at the end of the buffer may go on.
            if len(self._text) - end > 2 or not self._read_more():
                self._advance(end)
                self._check_held(end)
                return value

    def members(self, opening: str, closing: str) -> Iterator[int]:
        """Open an array or an object, and stop before each of its members with that member's number."""
        self.take(opening)
        if self.peek() == closing:
            self.take(closing)
            return
        for number in count(1):
            self.peek()
            yield number
            if self.take("," + closing) == closing:
                return

    def items(self) -> Records:
        # The number tells records apart when the whole file is one line.
        return ((f"{self.where}, record {number}", self.value()) for number in self.members("[", "]"))

    def _check_held(self, end: int) -> None:
        if self.held + end - self._at > MAX_HELD:
            raise DataError(
                f"{self.where}: JSON that is not a list of records is read whole, up to {MAX_HELD:,} characters. "
                'Save it as JSON Lines; in pandas, to_json(orient="records", lines=True).'
            )

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self.held += to - self._at
        self._at = to

    def _read_more(self) -> bool:
        """The unread text is doubled, so that a long value is parsed only a few times."""
        more, wanted = [], len(self._text) - self._at + _LOOKAHEAD
        while wanted > 0 and (piece := next(self._source, None)) is not None:
            more.append(piece)
            wanted -= len(piece)
        if more:
            self._text, self._at = "".join([self._text[self._at :], *more]), 0
        return bool(more)


def _from_document(file: DataFile, picker: Picker) -> Records:
    document = _Document(file)
    first = _from_object(file, document, picker) if document.peek() == "{" else ()
    for record in chain(first, _from_rest(document)):
        document.held = 0
        yield record


def _from_rest(document: _Document) -> Records:
    while start := document.peek():
        yield from document.items() if start == "[" else [(document.where, document.value())]


def _from_object(file: DataFile, document: _Document, picker: Picker) -> Records:
    """The first object may wrap a list of records, be a whole table, or be the first of several records."""
    where, streamed = document.where, None
    fields: dict[str, object] = {}
    for _ in document.members("{", "}"):
        key = str(document.value())
        document.take(":")
        if document.peek() != "[":
            fields[key] = document.value()
            continue
        items = document.items()
        first = list(islice(items, 1))
        # With orient="split", pandas writes the columns' names and then a list for each row.
        names = fields.get("columns") if key == "data" and first and isinstance(first[0][1], list) else None
        if isinstance(names, list) or (first and _wraps(key, first[0][1], picker)):
            if streamed:
                raise DataError(
                    f"{file} holds several lists of records: {listed([streamed, key])}. Save each as its own file."
                )
            streamed = key
            for place, item in chain(first, items):
                yield place, _zipped(place, names, item) if isinstance(names, list) else item
        else:
            fields[key] = [item for _, item in chain(first, items)]
    if streamed:
        picker.notes.say(f"Took the records under the key {shown(streamed)}.")
    elif document.peek():
        yield where, fields
    else:
        yield from _from_table(file, where, fields, picker)


def _wraps(key: str, first: object, picker: Picker) -> bool:
    if not isinstance(first, dict) or picker.knows(key) or "role" in first or "from" in first:
        return False
    return key.lower() in ("data", "rows", "records", "examples", "items") or any(map(picker.knows, first))


def _zipped(where: str, names: list[object], row: object) -> dict[str, object]:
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


def _is_column(values: list[object], picker: Picker) -> bool:
    """As opposed to one example's list of messages, words or tags."""
    if picker.task.reads == TAGGED_WORDS:
        return not values or isinstance(values[0], list)
    return not values or not isinstance(values[0], dict)
