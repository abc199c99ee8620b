import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from seqeval.metrics.sequence_labeling import get_entities

from sm_launch.entry_points.hf.dataset.scores import Scores, entities

TAGS = ["O", *(f"{prefix}-{kind}" for prefix in "BIES" for kind in ("PER", "creative-work"))]


@given(st.lists(st.sampled_from(TAGS), max_size=12))
def test_entities_are_seqevals(tags):
    assert entities(tags) == {(start, last + 1, kind) for kind, start, last in get_entities(tags)}


def test_an_entity_ends_with_its_sentence():
    scores = Scores("token", ["O", "I-PER"])
    scores.add(0.0, predictions=np.array([1, 1, 0]), labels=np.array([1, 1, 1]), counts=np.array([1, 2]))
    assert scores.metrics(scores.counts())["eval_f1"] == pytest.approx(0.5)
