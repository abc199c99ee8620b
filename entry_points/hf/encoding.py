"""Turn each task's examples into tokens and labels. A label stands at the position whose output must predict it."""

from __future__ import annotations

import bisect
import itertools
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

import numpy as np

from sm_launch.entry_points.data.examples import Example
from sm_launch.entry_points.hf.batches import IGNORED
from sm_launch.entry_points.hf.errors import UsageError


class Encoded(NamedTuple):
    ids: Sequence[int]
    # One for each token. For plain next-word prediction only the last, as the others are in `ids`; none for masking.
    labels: Sequence[int]
    # The labels that count, or the tokens that may be masked.
    count: int  # type: ignore[assignment]
    cut: bool


class Encoder:
    """Cutting here rather than in the tokenizer lets us count, and leaves no truncation setting in its saved file."""

    def __init__(self, tokenizer: Any, max_length: int, pools_last: bool = False) -> None:
        self.tokenizer, self.max_length, self.pools_last = tokenizer, max_length, pools_last
        # Labels are numbered as they are met, since their final order is known only when all have been read.
        self.met: dict[str, int] = {}
        self.unseen_words = 0
        self._closing = tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"][::-1].index(0)

    def __call__(self, texts: Sequence[str], **keywords: bool) -> Any:
        if keywords.get("return_offsets_mapping") and not self.tokenizer.is_fast:
            raise UsageError("this task needs a tokenizer with a tokenizer.json. Choose another --model.")
        quiet = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}
        return self.tokenizer(list(texts), **quiet, **keywords)

    def number(self, label: str) -> int:
        return self.met.setdefault(label, len(self.met))

    def cut(self, *rows: list[int]) -> bool:
        """Shorten an example in place, keeping the special tokens that close it."""
        length = len(rows[0])
        for row in rows if length > self.max_length else ():
            del row[self.max_length - self._closing : length - self._closing]
        return length > self.max_length

    def unclosed(self, ids: list[int]) -> list[int]:
        """Without the end token that some tokenizers add."""
        return ids[: len(ids) - self._closing]

    def ended(self, ids: list[int]) -> list[int]:
        """With one end token, from which the model learns to stop."""
        end = self.tokenizer.eos_token_id
        return ids if end is None or ids[-1:] == [end] else [*ids, end]


def mlm(encoder: Encoder, examples: Sequence[Example]) -> Iterator[Encoded]:
    special = frozenset(encoder.tokenizer.all_special_ids)
    for ids in encoder([example.text for example in examples])["input_ids"]:
        cut = encoder.cut(ids)
        yield Encoded(ids, (), len(ids) - sum(map(special.__contains__, ids)), cut)


def causal_lm(encoder: Encoder, examples: Sequence[Example]) -> Iterator[Encoded]:
    for ids in encoder([example.text for example in examples])["input_ids"]:
        whole = encoder.ended(ids)
        kept = whole[: encoder.max_length]
        # The last token is only ever a label, so it is no input.
        yield Encoded(kept[:-1], kept[-1:], max(len(kept) - 1, 0), len(kept) < len(whole))


def joined(lines: Iterable[Encoded], length: int) -> Iterator[Encoded]:
    """What `causal_lm` gave, end to end and cut into full contexts. Each token but the first is a label once."""
    tokens: list[int] = []
    for line in lines:
        tokens += [*line.ids, *line.labels]
        used = (len(tokens) - 1) // length * length
        for end in range(length, used + 1, length):
            yield Encoded(tokens[end - length : end], tokens[end : end + 1], length, False)
        del tokens[:used]
    if len(tokens) > 1:
        yield Encoded(tokens[:-1], tokens[-1:], len(tokens) - 1, False)


def classification(encoder: Encoder, examples: Sequence[Example]) -> Iterator[Encoded]:
    for example, ids in zip(examples, encoder([example.text for example in examples])["input_ids"]):
        cut = encoder.cut(ids)
        labels = [IGNORED] * len(ids)
        if ids:
            # A decoder's head reads the last token that is not padding.
            text = np.flatnonzero(np.not_equal(ids, encoder.tokenizer.pad_token_id)) if encoder.pools_last else []
            labels[text[-1] if len(text) else 0] = encoder.number(example.label)
        yield Encoded(ids, labels, int(bool(ids)), cut)


def token_classification(encoder: Encoder, examples: Sequence[Example]) -> Iterator[Encoded]:
    # As running text, which is what an endpoint gets. Each word's tag goes to its first token.
    encoded = encoder([" ".join(example.words) for example in examples], return_offsets_mapping=True)
    for example, ids, offsets in zip(examples, encoded["input_ids"], encoded["offset_mapping"]):
        next_starts = list(itertools.accumulate(len(word) + 1 for word in example.words))
        labels, previous = [IGNORED] * len(ids), -1
        for position, (start, end) in enumerate(offsets):
            word = bisect.bisect_right(next_starts, end - 1)
            is_space = end == next_starts[word]
            if start < end and not is_space and word > previous:
                labels[position], previous = encoder.number(example.tags[word]), word
        encoder.unseen_words += len(example.words) - (len(labels) - labels.count(IGNORED))
        cut = encoder.cut(ids, labels)
        yield Encoded(ids, labels, len(labels) - labels.count(IGNORED), cut)
