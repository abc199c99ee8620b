"""A tokenizer as the tasks use it, and the form in which they give back an example."""

from __future__ import annotations

import itertools
import sys
from collections import Counter
from typing import Iterable, Iterator, NamedTuple, Sequence

from transformers import PreTrainedTokenizerBase

from sm_launch.entry_points.default_handlers.tokens import QUIET, STRETCH, Token, shortened, special_tokens, tokenise
from sm_launch.entry_points.default_handlers.trained_settings import Training
from sm_launch.entry_points.hf.usage_error import UsageError


class Encoded(NamedTuple):
    ids: Sequence[int]
    # One for each token. For plain next-word prediction only the last, as the others are in `ids`; none for masking.
    labels: Sequence[int]
    # The labels that count, or the tokens that may be masked.
    count: int  # type: ignore[assignment]
    cut: bool
    # Further sequences of the same example, such as the later windows of a long sentence.
    more: Sequence[Encoded] = ()
    # The index and the label of each word of a sentence that gives no token.
    unread: Sequence[tuple[int, int]] = ()
    # Two checksums of the example as it was read: one of its text, whatever the case, and one of its text and labels.
    # Without them, a checksum of the tokens stands for both.
    checksums: tuple[int, int] | None = None
    # Where a pair's second text starts, if the tokenizer marks it with a token type of its own.
    second: int = 0
    # A regression's number, or the labels of a text that has several. A text with none has -1.
    targets: Sequence[float] = ()

    @property
    def parts(self) -> list[Encoded]:
        return [self, *self.more]


class Encoder:
    """Cutting here rather than in the tokenizer lets us count, and leaves no truncation setting in its saved file."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, max_length: int, pools_last: bool = False, first_split: bool = False
    ) -> None:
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

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        return self.tokenizer(list(texts), add_special_tokens=False, **QUIET)["input_ids"] if texts else []

    def tokens(self, texts: Sequence[str]) -> list[Iterator[Token]]:
        """Without the special tokens. No more of a long text is tokenised than is read."""
        if not self.tokenizer.is_fast:
            raise UsageError("this task needs a tokenizer with a tokenizer.json. Choose another --model.")
        return tokenise(self.tokenizer, texts)

    def first_ids(self, texts: Sequence[str], special: bool = True) -> list[list[int]]:
        """At most one id more than `max_length` of each text, which is enough to show that it does not fit."""
        of_short = iter(self([text for text in texts if len(text) <= STRETCH]))
        opening, closing = (self.opening, self.closing) if special else ([], [])
        rows = (next(of_short) if len(text) <= STRETCH else self._ids_of_long(text) for text in texts)
        return [[*opening, *itertools.islice(ids, self._enough), *closing] for ids in rows]

    def pair(self, first: str, second: str) -> tuple[list[int], int, bool]:
        """The ids, where the second token type starts, and whether the longer text was cut, as an endpoint cuts it."""
        tokenizer, settings = self.tokenizer, {**QUIET, "return_token_type_ids": True}
        texts = [shortened(tokenizer, text, self._enough) for text in (first, second)]
        encoded = tokenizer(*texts, **settings)
        if cut := len(encoded["input_ids"]) > self.max_length:
            if self.max_length < tokenizer.num_special_tokens_to_add(pair=True) + 2:
                raise UsageError(f"{self.max_length} tokens cannot hold a pair of texts. Raise --max_seq_length.")
            tokenizer.truncation_side = "right"
            encoded = tokenizer(*texts, truncation=True, max_length=self.max_length, **settings)
            self([""])  # This takes the setting out of the tokenizer again.
        types = encoded["token_type_ids"]
        return encoded["input_ids"], types.index(1) if 1 in types else 0, cut

    def _ids_of_long(self, text: str) -> Iterable[int]:
        if self.tokenizer.is_fast:
            return (token for token, _, _ in self.tokens([text])[0])
        return self([shortened(self.tokenizer, text, self._enough)])[0]

    def number(self, label: str) -> int:
        return self.met.setdefault(label, len(self.met))

    def cut(self, ids: list[int]) -> bool:
        """Shorten an example in place, keeping the special tokens that close it."""
        length = len(ids)
        del ids[self.max_length - len(self.closing) : length - len(self.closing)]
        return length > self.max_length
