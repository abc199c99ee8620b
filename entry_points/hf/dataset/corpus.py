"""Tokenised examples in a file, and their labels in each epoch. Memory holds a few numbers for each, and no tokens."""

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
from transformers import PreTrainedTokenizerBase

from sm_launch.entry_points.hf.dataset.batches import IGNORED
from sm_launch.entry_points.hf.dataset.encoder import Encoded
from sm_launch.entry_points.hf.dataset.objective import REGRESSION, Objective
from sm_launch.entry_points.hf.dataset.scores import Sentence
from sm_launch.entry_points.hf.usage_error import UsageError

_TOKENS, _INDEX = "tokens.bin", "index.bin"


def write(folder: Path, examples: Iterable[Encoded]) -> None:
    with (folder / _TOKENS).open("wb") as tokens, (folder / _INDEX).open("wb") as index:
        for example in examples:
            for number, part in enumerate([part for part in example.parts if part.count] or [example]):
                ids, unread = array("i", part.ids), array("i", [each for pair in part.unread for each in pair])
                targets = array("i", array("d", part.targets).tobytes())
                tokens.write(ids + array("i", part.labels) + unread + targets)
                sizes = (len(ids), len(part.labels), len(unread), len(targets), part.second, part.count)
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
    stored_targets: np.ndarray
    # Where the second text of a pair starts, or 0.
    seconds: np.ndarray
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
        sizes = columns[:4].sum(0)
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

    def targets(self, index: int) -> np.ndarray:
        before = int(self.lengths[index]) + int(self.stored_labels[index]) + int(self.stored_unread[index])
        halves = self.numbers.read(int(self.starts[index]) + before, int(self.stored_targets[index]))
        return halves.astype(np.int32).view(np.float64)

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

    def __init__(
        self,
        corpus: Corpus,
        pad_id: int,
        classes: Sequence[int] = (),
        objective: Objective = Objective(),  # noqa: B008
        token_types: bool = False,
    ) -> None:
        self.corpus, self.lengths, self.pad_id = corpus, corpus.lengths, pad_id
        self.classes = np.array(classes, dtype=np.int64)
        self.objective, self._token_types = objective, token_types

    def targets(self, index: int) -> np.ndarray:
        """What each of the head's outputs should be, if the objective has targets."""
        stored, objective = self.corpus.targets(index), self.objective
        if objective.problem_type == REGRESSION:
            return (stored - objective.mean) / objective.spread
        numbers = stored[stored >= 0].astype(np.int64) if len(stored) else self.corpus.highest_labels[[index]]
        return np.bincount(self.classes[numbers], minlength=objective.width)

    def extras(self, indices: Sequence[int], shape: tuple[int, int]) -> dict[str, np.ndarray]:
        extras = {}
        if self.objective.has_targets:
            extras["targets"] = np.zeros((shape[0], self.objective.width), np.float32)
        if self._token_types:
            extras["token_type_ids"] = np.zeros(shape, np.int64)
        for row, index in enumerate(indices if extras else ()):
            if self.objective.has_targets:
                extras["targets"][row] = self.targets(index)
            if self._token_types:
                extras["token_type_ids"][row, self.corpus.seconds[index] : self.lengths[index]] = 1
        return extras

    def label_counts(self, epoch: int) -> np.ndarray:
        return self.corpus.counts

    def example(self, index: int, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        ids, labels = self.corpus[index]
        if len(labels) < len(ids):
            labels = np.concatenate([ids[1:], labels])
        if len(self.classes):
            labels = np.where(labels == IGNORED, IGNORED, self.classes[labels.clip(0)])
        return ids, labels


class MaskedExamples:
    """BERT's masking as a pure function of the seed, the epoch and the example's index.

    Drawing how many tokens are labelled, and then which, has the same distribution as a coin for each token.
    It lets every worker know a whole step's count without masking the others' examples or asking them.
    """

    def __init__(
        self, corpus: Corpus, tokenizer: PreTrainedTokenizerBase, probability: float, seed: int, most: int | None = None
    ) -> None:
        self.corpus = corpus
        self.lengths = corpus.lengths
        self.pad_id = tokenizer.pad_token_id
        self._mask_id = tokenizer.mask_token_id
        self._probability = probability
        self._seed = seed
        self._most = most
        self._ordinary = np.ones(len(tokenizer), dtype=bool)
        self._ordinary[tokenizer.all_special_ids] = False
        self._replacements = np.flatnonzero(self._ordinary)
        if not corpus.counts.any():
            raise UsageError("the model's tokenizer knows no word of the text. Choose a --model for its language.")
        self._counts: tuple[int, np.ndarray] | None = None

    def label_counts(self, epoch: int) -> np.ndarray:
        if self._counts is None or self._counts[0] != epoch:
            counts = np.random.default_rng([self._seed, epoch, 1]).binomial(self.corpus.counts, self._probability)
            if not counts.any():  # a handful of words must still give a loss
                counts[self.corpus.counts.argmax()] = 1
            self._counts = epoch, counts.clip(0, self._most)
        return self._counts[1]

    def extras(self, indices: Sequence[int], shape: tuple[int, int]) -> dict[str, np.ndarray]:
        return {}

    def example(self, index: int, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.default_rng([self._seed, epoch, 2, index])
        inputs, _ = self.corpus[index]
        chosen = random.permutation(np.flatnonzero(self._ordinary[inputs]))[: self.label_counts(epoch)[index]]
        labels = np.full_like(inputs, IGNORED)
        labels[chosen] = inputs[chosen]
        # Of the chosen tokens, 80% are masked, 10% are replaced at random and 10% stay.
        lot = random.random(len(chosen))
        inputs[chosen[lot < 0.8]] = self._mask_id
        swapped = chosen[lot >= 0.9]
        inputs[swapped] = random.choice(self._replacements, len(swapped))
        return inputs, labels
