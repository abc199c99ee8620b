"""Tokenised examples, and their split into training and validation."""

from __future__ import annotations

import itertools
from array import array
from dataclasses import dataclass
from typing import Any, Iterable

import numpy as np

from sm_launch.entry_points.data.text import read_lines
from sm_launch.entry_points.hf.errors import UsageError
from sm_launch.entry_points.hf.job import Job
from sm_launch.entry_points.hf.report import Report

_HELD_OUT = 0.05


@dataclass(frozen=True)
class Corpus:
    """All tokens in one array: a list for each example would take ten times the memory."""

    tokens: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.tokens[self.starts[index] : self.starts[index] + self.lengths[index]]

    def select(self, indices: np.ndarray) -> Corpus:
        indices = np.sort(indices)
        return Corpus(self.tokens, self.starts[indices], self.lengths[indices])


def tokenize(lines: Iterable[str], tokenizer: Any, max_length: int) -> tuple[Corpus, int]:
    """The corpus, and how many of its examples were cut to `max_length`."""
    tokens, lengths, cut = array("i"), array("q"), 0
    # Cutting here rather than in the tokenizer lets us count, and leaves no truncation setting in its saved file.
    closing = _closing_tokens(tokenizer)
    remaining = iter(lines)
    while chunk := list(itertools.islice(remaining, 1000)):
        for ids in tokenizer(chunk, return_attention_mask=False, verbose=False)["input_ids"]:
            if len(ids) > max_length:
                del ids[max_length - closing : len(ids) - closing]
                cut += 1
            tokens.extend(ids)
            lengths.append(len(ids))
    sizes = np.asarray(lengths)
    return Corpus(np.asarray(tokens), np.cumsum(sizes) - sizes, sizes), cut


def _closing_tokens(tokenizer: Any) -> int:
    added = tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
    return added[::-1].index(0)


def load(
    job: Job, tokenizer: Any, max_length: int, max_eval: int | None, seed: int, report: Report
) -> tuple[Corpus, Corpus]:
    """The training and the validation examples."""

    def read(channel: str, path: Any) -> Corpus:
        corpus, cut = tokenize(read_lines(path), tokenizer, max_length)
        report.say(f"Read {len(corpus):,} examples from the {channel} channel; {cut:,} cut to {max_length} tokens.")
        return corpus

    random = np.random.default_rng(seed)
    train = read("train", job.train)
    if job.validation is not None:
        validation = read("validation", job.validation)
        if max_eval is not None and max_eval < len(validation):
            report.say(f"Evaluating on a seeded sample of {max_eval:,}.")
            validation = validation.select(random.permutation(len(validation))[:max_eval])
        return train, validation

    if len(train) < 2:
        raise UsageError(f"{job.train} holds one example. Put each example on a line of its own.")
    count = min(max(round(len(train) * _HELD_OUT), 1), max_eval or len(train))
    report.say(f"No validation channel: {count:,} examples are held out, chosen with seed {seed}.")
    order = random.permutation(len(train))
    return train.select(order[count:]), train.select(order[:count])
