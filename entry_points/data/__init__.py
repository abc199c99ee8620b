"""The only readers of users' data files. They import no torch, so that the user's machine can check files too.

Here is how they all speak to the user: refusals, and notes on what they chose and what they left out.
"""

from __future__ import annotations

from typing import Iterable

_PLACES = 3


class DataError(ValueError):
    """A data file cannot be used. The message names the file, the cause and the fix."""


class Notes:
    """Keeps a count and the first few places of each kind, so that a large corpus gives a short report."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._places: dict[str, list[str]] = {}

    def say(self, sentence: str) -> None:
        self._counts.setdefault(sentence, 0)

    def count(self, sentence: str, place: str) -> None:
        """In the sentence, ``{n}`` stands for the count and ``{s}`` for a plural's ending."""
        self._counts[sentence] = self._counts.get(sentence, 0) + 1
        places = self._places.setdefault(sentence, [])
        if len(places) < _PLACES:
            places.append(place)

    def sentences(self) -> list[str]:
        return [self._counted(sentence, n) if n else sentence for sentence, n in self._counts.items()]

    def _counted(self, sentence: str, n: int) -> str:
        more = f"; and {n - _PLACES:,} more" if n > _PLACES else ""
        start = sentence.format(n=f"{n:,}", s="" if n == 1 else "s")
        return f"{start}: {'; '.join(self._places[sentence])}{more}."


def shown(value: object) -> str:
    """A user's value for a one-line message."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:56]}...{text[-1]}"


def listed(values: Iterable[object], most: int = 20) -> str:
    values = list(values)
    more = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(map(shown, values[:most])) + more


def one_line(error: BaseException) -> str:
    return " ".join(str(getattr(error, "strerror", None) or error).split())[:200].rstrip(".") or type(error).__name__
