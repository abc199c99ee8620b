"""The words of tagged sentences, and from them the rules by which an endpoint finds the words of running text."""

from __future__ import annotations

import re
from collections import Counter
from typing import Iterable, Mapping, Sequence

from sm_launch.entry_points.default_handlers.sentences import (
    IDEOGRAPH,
    LEADING,
    LONGEST_MARK,
    TRAILING,
    Splitter,
    tag_parts,
)

_MARK = re.compile(rf"[^\w\s]{{1,{LONGEST_MARK}}}")
_CLITIC = re.compile(r"['\u2019][^\W\d]{1,2}")
# For a word's prefix: those of its first and its last part.
_ENDS = {"B": "BI", "I": "II", "E": "IE", "L": "IL", "S": "BE", "U": "BL"}


def without_spaces(words: Sequence[str], tags: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """In running text "New York" is two words, so each is trained, with tags that make them one entity."""
    if not re.search(r"\s", "".join(words)):
        return words, tags
    new_words: list[str] = []
    new_tags: list[str] = []
    for word, tag in zip(words, tags):
        parts, prefix = word.split(), tag_parts(tag)[0]
        new_words += parts
        if prefix and len(parts) > 1:
            prefixes = _ENDS[prefix][0] + "I" * (len(parts) - 2) + _ENDS[prefix][1]
            new_tags += [each + tag[1:] for each in prefixes]
        else:
            new_tags += [tag] * len(parts)
    return new_words, new_tags


def telling(words: Iterable[str]) -> Iterable[str]:
    """The words that bear on how text is split: those with punctuation at an end, or with ideographs."""
    for word in words:
        if word.isascii() and word.isalnum():
            continue
        if not (word[0].isalnum() and word[-1].isalnum()) or _CLITIC.search(word[-3:]) or IDEOGRAPH.search(word):
            yield word


def splitter(train: Mapping[str, int], validation: Iterable[str]) -> Splitter:
    """From the counts of the telling words.

    A mark is split off if it stands alone at least as often as there are different words that keep it. So a few
    abbreviations, however frequent, are exceptions to the rule.
    """
    marks = {word for word in train if _MARK.fullmatch(word)}
    clitics = {word for word in train if _CLITIC.fullmatch(word)}
    starts: Counter[str] = Counter()
    ends: Counter[str] = Counter()
    lone_ideographs = 0
    for word, count in train.items():
        if IDEOGRAPH.search(word):
            lone_ideographs += count if len(word) == 1 else -2 * count
        if word not in marks and word not in clitics:
            for size in range(1, min(LONGEST_MARK + 1, len(word))):
                starts[word[:size]] += 1
                ends[word[-size:]] += 1
    rules = Splitter(
        leading=sorted(mark for mark in {*LEADING, *marks} if train.get(mark, 0) >= starts[mark]),
        trailing=sorted(mark for mark in {*TRAILING, *marks, *clitics} if train.get(mark, 0) >= ends[mark]),
        splits_ideographs=lone_ideographs >= 0,
        tagged=sorted(marks | clitics),
    )
    # Each word of the data stays one word, so the endpoint reads the validation sentences as they were scored.
    whole = {Splitter.checksum(word) for word in {*train, *validation} if len(rules.split(word)) > 1}
    return rules._replace(whole=sorted(whole))
