"""Tokenised examples in a file. Memory holds a few numbers for each example, and none of its tokens."""

from __future__ import annotations

import hashlib
import os
import weakref
import zlib
from array import array
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Iterable, Iterator, Sequence

import numpy as np

from sm_launch.entry_points.hf.dataset.batches import IGNORED
from sm_launch.entry_points.hf.dataset.encoder import Encoded
from sm_launch.entry_points.hf.dataset.scores import Sentence

_TOKENS, _INDEX = "tokens.bin", "index.bin"


def write(folder: Path, examples: Iterable[Encoded]) -> None:
    with (folder / _TOKENS).open("wb") as tokens, (folder / _INDEX).open("wb") as index:
        for example in examples:
            for number, part in enumerate([part for part in example.parts if part.count] or [example]):
                ids, unread = array("i", part.ids), array("i", [each for pair in part.unread for each in pair])
                tokens.write(ids + array("i", part.labels) + unread)
                sizes = (len(ids), len(part.labels), len(unread), part.count)
                checksums = (each >> 1 for each in example.checksums or [zlib.crc32(ids)] * 2)
                index.write(array("i", (*sizes, number, *checksums, max(part.labels, default=0))))


class _Numbers:
    """Read rather than mapped, so that the process does not seem to grow to the corpus's size."""

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def __reduce__(self) -> tuple[object, ...]:  # for loader workers that are spawned, not forked
        return _Numbers, (self._path,)

    def read(self, start: int, count: int) -> np.ndarray:
        return np.frombuffer(os.pread(self._descriptor, 4 * count, 4 * start), np.int32).astype(np.int64)


@dataclass(frozen=True)
class Corpus:
    """A row for each sequence. Most examples are one, and the others have their rows together."""

    numbers: _Numbers
    starts: np.ndarray
    lengths: np.ndarray
    stored_labels: np.ndarray
    stored_unread: np.ndarray
    counts: np.ndarray
    # Which of its example's sequences a row is, from 0.
    parts: np.ndarray
    # Checksums that no tokenizer changes: one that copies of a text share, and one that also covers the labels.
    texts: np.ndarray
    contents: np.ndarray
    # For classification, the row's class.
    highest_labels: np.ndarray

    @classmethod
    def open(cls, folder: Path) -> Corpus:
        columns = np.fromfile(folder / _INDEX, np.int32).reshape(-1, len(fields(cls)) - 2).T
        sizes = columns[:3].sum(0)
        return cls(_Numbers(folder / _TOKENS), np.cumsum(sizes, dtype=np.int64) - sizes, *columns)

    @property
    def first_rows(self) -> np.ndarray:
        """The row at which each example starts."""
        return np.flatnonzero(self.parts == 0)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """The ids and the stored labels."""
        length = int(self.lengths[index])
        numbers = self.numbers.read(int(self.starts[index]), length + int(self.stored_labels[index]))
        return numbers[:length], numbers[length:]

    def digest(self) -> str:
        """It depends on the examples as they were read, and not on their order or the tokenizer."""
        return hashlib.sha256(np.sort(self.contents[self.first_rows]).tobytes()).hexdigest()[:16]

    def unread(self, index: int) -> np.ndarray:
        """Pairs of an index and a stored label, for the words that give no token."""
        start = int(self.starts[index]) + int(self.lengths[index]) + int(self.stored_labels[index])
        return self.numbers.read(start, int(self.stored_unread[index])).reshape(-1, 2)

    def rows(self, first: int) -> range:
        """The rows of the example that starts at row `first`."""
        end = first + 1
        while end < len(self) and self.parts[end]:
            end += 1
        return range(first, end)

    def select(self, wanted: np.ndarray) -> Corpus:
        """`wanted` is true or false for each row."""
        return replace(self, **{field.name: getattr(self, field.name)[wanted] for field in fields(self)[1:]})

    def select_examples(self, numbers: np.ndarray) -> Corpus:
        return self.select(np.isin(np.cumsum(self.parts == 0) - 1, numbers))

    def pieced_sentences(self, classes: np.ndarray) -> Iterator[Sentence]:
        """The tagged sentences of which no one row has all the words. `classes` gives each stored tag's final id."""
        is_continued = np.append(self.parts[1:] > 0, False)
        for first in np.flatnonzero((self.parts == 0) & (is_continued | (self.stored_unread > 0))).tolist():
            rows, unread = self.rows(first), self.unread(first)
            labels = np.concatenate([self[row][1] for row in rows])
            labels = labels[labels != IGNORED]
            read = np.delete(np.arange(len(labels) + len(unread)), unread[:, 0])
            tags = np.empty(len(labels) + len(unread), np.int64)
            tags[read], tags[unread[:, 0]] = labels, unread[:, 1]
            yield Sentence({row: int(self.counts[row]) for row in rows}, classes[tags], read)


class LabelledExamples:
    """Examples whose labels are the same in every epoch. `classes` gives the final id of each stored one."""

    def __init__(self, corpus: Corpus, pad_id: int, classes: Sequence[int] = ()) -> None:
        self.corpus, self.lengths, self.pad_id = corpus, corpus.lengths, pad_id
        self.classes = np.array(classes, dtype=np.int64)

    def label_counts(self, epoch: int) -> np.ndarray:
        return self.corpus.counts

    def example(self, index: int, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        ids, labels = self.corpus[index]
        if len(labels) < len(ids):
            labels = np.concatenate([ids[1:], labels])
        if len(self.classes):
            labels = np.where(labels == IGNORED, IGNORED, self.classes[labels.clip(0)])
        return ids, labels
