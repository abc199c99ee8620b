"""Step through a JSON document of any size, one value at a time. The standard library parses each value."""

from __future__ import annotations

import json
import re
from typing import Any, Iterator

from sm_launch.entry_points.data import DataError
from sm_launch.entry_points.data.decoding import DataFile, pieces

MAX_HELD = 64 << 20
# Not strict: a tab that was typed into a string has only one meaning.
DECODER = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"\s*")
_LOOKAHEAD = 1 << 16


def invalid(where: str, error: Exception) -> DataError:
    if isinstance(error, RecursionError):
        return DataError(f"{where} is nested too deeply. Keep only the fields that hold the example.")
    cause = re.sub(r"( starting)? at$", "", getattr(error, "msg", str(error).partition(":")[0]))
    return DataError(f"{where} is not valid JSON: {cause}. Correct it, or export the file again.")


class Scanner:
    def __init__(self, file: DataFile) -> None:
        self.consumed = 0
        self._file = file
        self._source = pieces(file)
        self._text = ""
        self._at = 0
        self._line = 1

    @property
    def where(self) -> str:
        return f"{self._file}, line {self._line}"

    def peek(self) -> str:
        """The next character that is not a space; empty at the end."""
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._fill(_LOOKAHEAD):
                return self._text[self._at : self._at + 1]

    def take(self, allowed: str) -> str:
        found = self.peek()
        if not found or found not in allowed:
            cause = f"Expecting {' or '.join(map(repr, allowed))}" if found else "The file ends too soon"
            raise invalid(self.where, json.JSONDecodeError(cause, "", 0))
        self._advance(self._at + 1)
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            held = len(self._text) - self._at
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                self.check_held(held if cut_off else 0)
                if cut_off and self._fill(held + _LOOKAHEAD):
                    continue
                self._advance(error.pos)
                raise invalid(self.where, error) from None
            except (ValueError, RecursionError) as error:
                raise invalid(self.where, error) from None
            # A number at the end of the buffer may go on.
            if len(self._text) - end > 2 or not self._fill(_LOOKAHEAD):
                self._advance(end)
                return value

    def members(self, closing: str) -> Iterator[None]:
        """Stop before each member of the array or object that was just opened."""
        if self.peek() == closing:
            self.take(closing)
            return
        yield
        while self.take("," + closing) == ",":
            self.peek()
            yield

    def check_held(self, size: int) -> None:
        if size > MAX_HELD:
            raise DataError(
                f"{self.where}: JSON that is not a list of records is read whole, up to {MAX_HELD:,} characters. "
                'Save it as JSON Lines; in pandas, to_json(orient="records", lines=True).'
            )

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self.consumed += to - self._at
        self._at = to

    def _fill(self, wanted: int) -> bool:
        more = []
        for piece in self._source:
            more.append(piece)
            wanted -= len(piece)
            if wanted <= 0:
                break
        if more:
            self._text, self._at = "".join([self._text[self._at :], *more]), 0
        return bool(more)
