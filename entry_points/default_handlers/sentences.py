"""A sentence's words, the windows in which a model reads it, and the entities that its tags make."""

from __future__ import annotations

import bisect
import itertools
import re
import zlib
from array import array
from typing import Collection, Iterable, Iterator, NamedTuple, Sequence

from .tokens import Token

_OPENS, _CLOSES = "BSU", "ELSU"
_OUTSIDE = ("O", "o", "0")
# Chinese and Japanese, which are written without spaces.
IDEOGRAPH = re.compile("[\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]")
_ABBREVIATION = re.compile(r"([^\W\d]\.){2,}|[A-Z]\.")
LEADING = (*"\"'([{\u201c\u2018\u201e\u00ab\u00bb\u00bf\u00a1\u300c\uff08",)
TRAILING = (
    *".,;:!?\"')]}\u201c\u201d\u2019\u00ab\u00bb\u2026\u3001\u3002\u300d\uff01\uff09\uff0c\uff1f",
    "'s",
    "\u2019s",
)
LONGEST_MARK = 3
_LONGEST_SPLIT_WORD = 200


class Splitter(NamedTuple):
    """Finds a text's words: at white space, and then as the training data did with the punctuation around a word."""

    leading: Collection[str] = LEADING
    trailing: Collection[str] = TRAILING
    splits_ideographs: bool = True
    # The marks that were trained as words, if that is known. The model's tag for any other means nothing.
    tagged: Collection[str] | None = None
    # The checksums of the data's words that the rules would split, such as "Inc.". The words stay out of the archive.
    whole: Collection[int] = ()

    @staticmethod
    def checksum(word: str) -> int:
        return zlib.crc32(word.encode(errors="replace"))

    def spans(self, text: str) -> Iterator[tuple[int, int, bool]]:
        """The start and end of each word, and whether it is for the model to tag."""
        for match in re.finditer(r"\S+", text):
            start, pieces = match.start(), self.split(match[0])
            for piece in pieces:
                is_mark = len(pieces) > 1 and (piece in self.leading or piece in self.trailing)
                yield start, start + len(piece), not is_mark or self.tagged is None or piece in self.tagged
                start += len(piece)

    def split(self, word: str) -> list[str]:
        if self.splits_ideographs and len(word) > 1 and IDEOGRAPH.search(word) and not self._is_whole(word):
            pieces = filter(None, re.split(f"({IDEOGRAPH.pattern})", word))
            return [part for piece in pieces for part in self.split(piece)]
        if word.isalnum() or len(word) > _LONGEST_SPLIT_WORD or self._is_whole(word):
            return [word]
        sizes = range(min(LONGEST_MARK, len(word) - 1), 0, -1)
        for size in sizes:
            if word[:size] in self.leading:
                return [word[:size], *self.split(word[size:])]
        for size in sizes:
            if word[-size:] in self.trailing:
                return [*self.split(word[:-size]), word[-size:]]
        return [word]

    def _is_whole(self, word: str) -> bool:
        return word in self.trailing or self.checksum(word) in self.whole or bool(_ABBREVIATION.fullmatch(word))


class Window(NamedTuple):
    """As much of a sentence as the model reads at once, without the special tokens."""

    ids: Sequence[int]
    # The position of the first token, and the index in the sentence, of each word that is tagged in this window.
    words: Sequence[tuple[int, int]]


def windows(words: Sequence[str], tokens: Iterable[Token], room: int, stride: int) -> Iterator[Window]:
    """`tokens` are those of the words between single spaces. A word that has any is tagged in just one window."""
    next_starts = array("q", itertools.accumulate(len(word) + 1 for word in words))
    ids, firsts, owners = array("i"), array("i"), array("i")
    for token, start, end in tokens:
        word = bisect.bisect_right(next_starts, end - 1)
        is_space = end == next_starts[word]
        if start < end and not is_space and (not owners or word > owners[-1]):
            firsts.append(len(ids))
            owners.append(word)
        ids.append(token)
    # A word near a window's edge is left to the neighbour, which sees both of its sides.
    margin, done = min(stride // 2, room // 4), 0
    while done < len(firsts):
        is_first = not done and firsts[0] < room - margin
        start = 0 if is_first else firsts[bisect.bisect_left(firsts, firsts[done] - margin)]
        upto = len(firsts) if start + room >= len(ids) else bisect.bisect_left(firsts, start + room - margin)
        yield Window(ids[start : start + room], [(firsts[at] - start, owners[at]) for at in range(done, upto)])
        done = upto


def tag_parts(tag: str) -> tuple[str, str | None]:
    """A tag's prefix, if it has one, and its type of entity, which is None outside of any."""
    if tag[:1] in _OPENS + _CLOSES + "I" and tag[1:2] in ("-", "_", ""):
        return tag[:1], tag[2:]
    return "", None if tag in _OUTSIDE else tag


def entities(tags: Sequence[str]) -> set[tuple[int, int, str]]:
    """Start, end and type of each entity, read as the CoNLL evaluation does: a stray I- opens one."""
    found, start, open_kind = set(), 0, None
    for position, tag in enumerate([*tags, "O"]):
        prefix, kind = tag_parts(tag)
        if open_kind is not None and (kind != open_kind or (prefix and prefix in _OPENS)):
            found.add((start, position, open_kind))
            open_kind = None
        if kind is not None and open_kind is None:
            start, open_kind = position, kind
        if open_kind is not None and prefix and prefix in _CLOSES:
            found.add((start, position + 1, open_kind))
            open_kind = None
    return found
