"""Masked language modelling: which tokens are hidden, and what stands in their place."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from sm_launch.entry_points.hf.dataset.batches import IGNORED
from sm_launch.entry_points.hf.dataset.corpus import Corpus
from sm_launch.entry_points.hf.usage_error import UsageError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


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
        self._maskable = corpus.counts
        if not self._maskable.any():
            raise UsageError("the model's tokenizer knows no word of the text. Choose a --model for its language.")
        self._counts: tuple[int, np.ndarray] | None = None

    def label_counts(self, epoch: int) -> np.ndarray:
        if self._counts is None or self._counts[0] != epoch:
            counts = np.random.default_rng([self._seed, epoch, 1]).binomial(self._maskable, self._probability)
            if not counts.any():  # a handful of words must still give a loss
                counts[self._maskable.argmax()] = 1
            self._counts = epoch, counts.clip(0, self._most)
        return self._counts[1]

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
