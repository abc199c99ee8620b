"""Turn each task's examples into tokens and labels. A label stands at the position whose output must predict it."""

from __future__ import annotations

import itertools
import sys
from collections import Counter
from typing import Any, Iterable, Iterator, NamedTuple, Sequence

import numpy as np

from sm_launch.entry_points.data.examples import Example
from sm_launch.entry_points.default_handlers.sentences import windows
from sm_launch.entry_points.default_handlers.tokens import QUIET, STRETCH, Token, shortened, special_tokens, tokenise
from sm_launch.entry_points.default_handlers.trained_settings import Training
from sm_launch.entry_points.hf.dataset import words
from sm_launch.entry_points.hf.dataset.batches import IGNORED
from sm_launch.entry_points.hf.usage_error import UsageError


class Encoded(NamedTuple):
    ids: Sequence[int]
    # One for each token. For plain next-word prediction only the last, as the others are in `ids`; none for masking.
    labels: Sequence[int]
    # The labels that count, or the tokens that may be masked.
    count: int  # type: ignore[assignment]
    cut: bool
    # Further sequences of the same example, such as the later windows of a long sentence.
    more: Sequence[Any] = ()
    # The index and the label of each word of a sentence that gives no token.
    unread: Sequence[tuple[int, int]] = ()
    # Of the example as it was read: its text in any case of letters, and all of it. The default is the tokens'.
    checksums: tuple[int, int] | None = None

    @property
    def parts(self) -> list[Encoded]:
        return [self, *self.more]


class Encoder:
    """Cutting here rather than in the tokenizer lets us count, and leaves no truncation setting in its saved file."""

    def __init__(self, tokenizer: Any, max_length: int, pools_last: bool = False, first_split: bool = False) -> None:
        """With `first_split`, a sentence's first window is what a checkpoint without a record was trained on."""
        self.tokenizer, self.max_length, self.pools_last = tokenizer, max_length, pools_last
        self.first_split = first_split
        self.stride = 0 if first_split else Training().stride
        # Labels are numbered as they are met, since their final order is known only when all have been read.
        self.met: dict[str, int] = {}
        self.unseen_words = 0
        self.telling_words: Counter[str] = Counter()
        self.opening, self.closing = special_tokens(tokenizer)
        self._enough = min(max_length + 1, sys.maxsize)

    def __call__(self, texts: Sequence[str], **keywords: bool) -> Any:
        if keywords.get("return_offsets_mapping"):
            self._require_offsets()
        return self.tokenizer(list(texts), **QUIET, **keywords)

    def tokens(self, texts: Sequence[str]) -> list[Iterator[Token]]:
        """Without the special tokens. No more of a long text is tokenised than is read."""
        self._require_offsets()
        return tokenise(self.tokenizer, texts)

    def first_tokens(self, texts: Sequence[str]) -> list[list[Token]]:
        """At most one more than `max_length` of each text, which shows that it does not fit."""
        return [list(itertools.islice(tokens, self._enough)) for tokens in self.tokens(texts)]

    def first_ids(self, texts: Sequence[str], special: bool = True) -> list[list[int]]:
        """The ids of `first_tokens`, from any tokenizer, between its special tokens."""
        short = [text for text in texts if len(text) <= STRETCH]
        of_short = iter(self(short, add_special_tokens=False)["input_ids"] if short else ())
        opening, closing = (self.opening, self.closing) if special else ([], [])
        rows = (next(of_short) if len(text) <= STRETCH else self._ids_of_long(text) for text in texts)
        return [[*opening, *itertools.islice(ids, self._enough), *closing] for ids in rows]

    def _ids_of_long(self, text: str) -> Iterable[int]:
        if self.tokenizer.is_fast:
            return (token for token, _, _ in self.tokens([text])[0])
        beginning = shortened(self.tokenizer, text, self._enough)
        return self([beginning], add_special_tokens=False)["input_ids"][0]

    def _require_offsets(self) -> None:
        if not self.tokenizer.is_fast:
            raise UsageError("this task needs a tokenizer with a tokenizer.json. Choose another --model.")

    def number(self, label: str) -> int:
        return self.met.setdefault(label, len(self.met))

    def cut(self, ids: list[int]) -> bool:
        """Shorten an example in place, keeping the special tokens that close it."""
        length = len(ids)
        del ids[self.max_length - len(self.closing) : length - len(self.closing)]
        return length > self.max_length

    def unclosed(self, ids: list[int]) -> list[int]:
        """Without the end token that some tokenizers add."""
        return ids[: len(ids) - len(self.closing)]

    def ended(self, ids: list[int]) -> list[int]:
        """With one end token, from which the model learns to stop."""
        end = self.tokenizer.eos_token_id
        return ids if end is None or ids[-1:] == [end] else [*ids, end]


def mlm(encoder: Encoder, examples: Sequence[Example]) -> Iterator[Encoded]:
    special = frozenset(encoder.tokenizer.all_special_ids)
    for ids in encoder.first_ids([example.text for example in examples]):
        cut = encoder.cut(ids)
        yield Encoded(ids, (), len(ids) - sum(map(special.__contains__, ids)), cut)


def causal_lm(encoder: Encoder, examples: Sequence[Example]) -> Iterator[Encoded]:
    for ids in encoder.first_ids([example.text for example in examples]):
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
    for example, ids in zip(examples, encoder.first_ids([example.text for example in examples])):
        cut = encoder.cut(ids)
        labels = [IGNORED] * len(ids)
        if ids:
            # A decoder's head reads the last token that is not padding.
            text = np.flatnonzero(np.not_equal(ids, encoder.tokenizer.pad_token_id)) if encoder.pools_last else []
            labels[text[-1] if len(text) else 0] = encoder.number(example.label)
        yield Encoded(ids, labels, int(bool(ids)), cut)


def token_classification(encoder: Encoder, examples: Sequence[Example]) -> Iterator[Encoded]:
    # As running text, which is what an endpoint gets. Each word's tag goes to its first token.
    sentences = [
        (example.words, example.tags) if encoder.first_split else words.without_spaces(example.words, example.tags)
        for example in examples
    ]
    opening, closing = encoder.opening, encoder.closing
    room = encoder.max_length - len(opening) - len(closing)
    for (sentence, tags), tokens in zip(sentences, encoder.tokens([" ".join(sentence) for sentence, _ in sentences])):
        encoder.telling_words.update(words.telling(sentence))
        parts, is_read = [], bytearray(len(sentence))
        for window in windows(sentence, tokens, room, encoder.stride):
            ids = [*opening, *window.ids, *closing]
            labels = [IGNORED] * len(ids)
            for position, word in window.words:
                labels[len(opening) + position], is_read[word] = encoder.number(tags[word]), True
            parts.append(Encoded(ids, labels, len(window.words), False))
        unread = [(word, encoder.number(tag)) for word, tag in enumerate(tags) if not is_read[word]]
        encoder.unseen_words += len(unread)
        first = parts[0] if parts else Encoded([encoder.tokenizer.pad_token_id], [IGNORED], 0, False)
        yield first._replace(more=parts[1:], unread=unread)
