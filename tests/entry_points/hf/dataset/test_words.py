"""How an endpoint finds the words of running text, given those of the training data."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sm_launch.entry_points.default_handlers.sentences import entities
from sm_launch.entry_points.hf.dataset import words
from sm_launch.entry_points.hf.dataset.scores import Scores, Sentence


def split(text, train, validation=()):
    splitter = words.splitter(Counter(words.telling(train)), words.telling(validation))
    return [text[start:end] for start, end, _ in splitter.spans(text)]


@pytest.mark.parametrize(
    ("data", "text", "expected"),
    [
        ("lima . Inc. Inc. Inc.", "rome. (Inc.), U.K.", "rome . ( Inc. ) , U.K."),
        ("lima. oslo.", "rome. rome,", "rome. rome ,"),
        ("$ 5 % lima 's", "$12.50 7% rome's", "$ 12.50 7 % rome 's"),
        ("$5 McDonald's #tag", "$12.50 Wendy's #other C++", "$12.50 Wendy's #other C++"),
        ("北 京 。", "在上海。", "在 上 海 。"),
        ("北京 在 。", "在 上海。", "在 上海 。"),
    ],
)
def test_punctuation_is_split_off_as_the_data_does(data, text, expected):
    assert split(text, data.split()) == expected.split()


SOME_WORDS = st.lists(st.text("aB1.,'s(-北", min_size=1, max_size=5), max_size=12)


@settings(derandomize=True)
@given(SOME_WORDS, SOME_WORDS)
def test_every_word_of_the_data_stays_one_word(train, validation):
    assert split(" ".join(train + validation), train, validation) == train + validation


@pytest.mark.parametrize("tags", [["B-X", "I-X"], ["B-X", "E-X"], ["S-X", "U-X"], ["B_X", "L_X"], ["X", "O"]])
def test_words_with_spaces_keep_their_entities(tags):
    parts, new_tags = words.without_spaces(["a b c", "d\u00a0e"], tags)
    assert parts == list("abcde")
    assert entities(new_tags) == {((0, 3)[start], (3, 5)[end - 1], kind) for start, end, kind in entities(tags)}


def test_an_entity_is_whole_across_windows_that_different_workers_read():
    # Its third word gives no token, and neither does the last entity's only one.
    sentence = Sentence({4: 2, 5: 1}, tags=np.array([0, 1, 2, 2, 1]), read=np.array([0, 1, 3]))
    workers = [Scores("token", ["O", "B-X", "I-X"], [sentence]) for _ in range(2)]
    workers[0].add(0.0, np.array([2]), np.array([2]), np.array([1]), rows=[5])
    workers[1].add(0.0, np.array([0, 1]), np.array([0, 1]), np.array([2, 0]), rows=[4])
    metrics = workers[0].metrics(np.sum([worker.counts() for worker in workers], 0))
    assert (metrics["eval_precision"], metrics["eval_recall"]) == (1, 0.5)
