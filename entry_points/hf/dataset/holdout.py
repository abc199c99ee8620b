"""Which examples are held out for evaluation, when the job has no validation data."""

from __future__ import annotations

import itertools
from collections import Counter

import numpy as np

from sm_launch.entry_points.hf.dataset.batches import IGNORED
from sm_launch.entry_points.hf.dataset.corpus import Corpus

_USUAL_SHARE, _LARGEST_SHARE = 0.05, 0.2
# An example of classification is one label, so a score needs more of them than where each token is one.
_LEAST_EXAMPLES, _LEAST_OF_A_CLASS = 200, 10
# A class with fewer examples is all trained on.
_SMALLEST_SPLIT_CLASS = 3
# A text that is repeated so often is too large a part of the data to go without.
_LARGEST_REPEATED_SHARE = 0.1


def plain(total: int, most: int | None, random: np.random.Generator) -> np.ndarray:
    """The hold-out of the checkpoints that have no record of their training."""
    return random.permutation(total)[: min(max(round(total * _USUAL_SHARE), 1), most or total)]


def choose(corpus: Corpus, head: str, most: int | None, random: np.random.Generator) -> tuple[np.ndarray, bool]:
    """A share of each class with all copies of its texts, and whether copies had to stay among the trained examples."""
    rows = corpus.first_rows
    order = random.permutation(len(rows))
    strata = corpus.highest_labels[rows] if head == "example" else np.zeros(len(rows), np.int32)
    labels = _label_counts(corpus, head, rows)
    share = _USUAL_SHARE
    if head != "vocabulary":
        share = min(max(share, max(_LEAST_EXAMPLES, _LEAST_OF_A_CLASS * len(labels)) / len(rows)), _LARGEST_SHARE)
    quotas = _quotas(np.bincount(strata), min(share, (most or len(rows)) / len(rows)), most, random)
    held = _draw(corpus, head, order, strata, quotas, corpus.texts[rows], labels)
    if len(held):
        return held, False
    return _draw(corpus, head, order, strata, quotas, np.arange(len(rows)), labels), True


def _quotas(sizes: np.ndarray, share: float, most: int | None, random: np.random.Generator) -> np.ndarray:
    quotas = np.maximum(np.round(sizes * share), sizes >= _SMALLEST_SPLIT_CLASS).astype(np.int64)
    if not quotas.any():
        quotas[sizes.argmax()] = 1
    if most and quotas.sum() > most:
        kept = random.permutation(np.repeat(np.arange(len(sizes)), quotas))[:most]
        quotas = np.bincount(kept, minlength=len(sizes))
    return quotas


def _draw(
    corpus: Corpus,
    head: str,
    order: np.ndarray,
    strata: np.ndarray,
    quotas: np.ndarray,
    keys: np.ndarray,
    labels: Counter[int],
) -> np.ndarray:
    """Go through the examples in `order`, and take each, with all of the same key, while its class has room."""
    rows, by_key = corpus.first_rows, np.argsort(keys, kind="stable")
    sorted_keys, is_first, is_held = keys[by_key], np.zeros(len(keys), bool), np.zeros(len(keys), bool)
    # A text is drawn by its first copy alone, or the often repeated ones would fill the hold-out.
    is_first[by_key] = np.append(True, sorted_keys[1:] != sorted_keys[:-1])
    room, labels, waiting = quotas.copy(), labels.copy(), int(np.count_nonzero(quotas))
    largest = np.bincount(strata) * _LARGEST_REPEATED_SHARE
    for example in order[is_first[order]]:
        if room[strata[example]] <= 0:
            continue
        copies = by_key[sorted_keys.searchsorted(keys[example]) : sorted_keys.searchsorted(keys[example], "right")]
        needs = Counter(strata[copies].tolist())
        # A class whose texts are all repeated more often than it has room for still gives one of them.
        fits = (n <= room[at] or (room[at] == quotas[at] and n <= largest[at]) for at, n in needs.items())
        if not all(fits):
            continue
        taken = _label_counts(corpus, head, rows[copies])
        if len(copies) == len(keys) or any(count >= labels[label] for label, count in taken.items()):
            continue  # the last of a label stays, or it could not be learnt
        is_held[copies] = True
        labels.subtract(taken)
        for stratum, count in needs.items():
            waiting -= 0 < room[stratum] <= count
            room[stratum] -= count
        if not waiting:
            break
    return np.flatnonzero(is_held)


def _label_counts(corpus: Corpus, head: str, first_rows: np.ndarray) -> Counter[int]:
    if head == "example":
        return Counter(corpus.highest_labels[first_rows].tolist())
    counts: Counter[int] = Counter()
    if head == "token":
        for row in itertools.chain.from_iterable(map(corpus.rows, first_rows)):
            counts.update(corpus[row][1].tolist())
        del counts[IGNORED]
    return counts
