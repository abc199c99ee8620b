from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForMaskedLM

from sm_launch.entry_points.data.examples import Example, Reader
from sm_launch.entry_points.hf.dataset import tokenizing
from sm_launch.entry_points.hf.dataset.batches import IGNORED, Batches, Schedule, Share
from sm_launch.entry_points.hf.dataset.corpus import MaskedExamples
from sm_launch.entry_points.hf.loop.forward import ForwardPass
from tests.entry_points.hf.tokens import masked_corpus


@pytest.fixture(scope="module")
def examples(tokenizer, tmp_path_factory):
    lines = ["the cat sat " * (1 + index * 7 % 11) for index in range(37)]
    corpus = masked_corpus(tmp_path_factory.mktemp("tokens"), lines, tokenizer)
    return MaskedExamples(corpus, tokenizer, 0.15, seed=1)


@pytest.mark.parametrize("drop_last", [False, True])
def test_samples_are_counted_as_they_are_dealt(examples, drop_last):
    schedule = Schedule(examples, 5, drop_last=drop_last)
    seen = np.cumsum([len(share.indices) for epoch in range(3) for share in schedule.shares(epoch)]).tolist()
    assert [schedule.samples(step + 1) for step in range(len(seen))] == seen
    assert [schedule.steps_for(count) for count in range(1, 100)] == list(np.searchsorted(seen, range(1, 100)) + 1)


def test_no_example_has_more_masks_than_allowed(examples, tokenizer):
    capped = MaskedExamples(examples.corpus, tokenizer, 1, seed=1, most=5)
    counts = [(capped.example(index, 0)[1] != IGNORED).sum() for index in range(37)]
    assert counts == list(capped.label_counts(0))
    assert set(counts) == {3, 5}


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta"])
def test_the_stock_head_sees_only_as_many_positions_as_may_be_masked(examples, tokenizer, materials, family):
    model = AutoModelForMaskedLM.from_pretrained(materials.model("mlm", family))
    batch = Batches(MaskedExamples(examples.corpus, tokenizer, 0.3, seed=1, most=4))[Share([0, 1, 2])]
    batch["input_ids"] %= model.config.vocab_size
    widths, outcomes = [], []
    model.get_output_embeddings().register_forward_hook(lambda _, inputs, logits: widths.append(logits.shape[1]))
    for most in (None, 4):
        passes = ForwardPass(model, "vocabulary", False, model.device, lambda function: function, most)
        loss, predictions = passes.predict(model, batch)
        outcomes.append((loss, passes.at_labels(predictions, batch["labels"])))
    assert widths == [batch["labels"].shape[1], 4]
    torch.testing.assert_close(*outcomes)


@given(
    size=st.integers(1, 5),
    accumulation=st.integers(1, 3),
    workers=st.integers(1, 4),
    epoch=st.integers(0, 3),
    strategy=st.sampled_from(["random", "sequential", "group_by_length"]),
)
def test_workers_share_out_the_steps_of_one_process(examples, size, accumulation, workers, epoch, strategy):
    steps = list(Schedule(examples, size * accumulation * workers, strategy=strategy).shares(epoch))
    ranks = [
        list(Schedule(examples, size, accumulation, workers, rank, strategy=strategy).shares(epoch))
        for rank in range(workers)
    ]
    assert sorted(index for step in steps for index in step.indices) == list(range(37))
    assert {len(shares) for shares in ranks} == {len(steps) * accumulation}
    for number, step in enumerate(steps):
        passes = [share for shares in ranks for share in shares[number * accumulation :][:accumulation]]
        assert sorted(index for share in passes for index in share.indices) == sorted(step.indices)
        assert max(len(share.indices) for share in passes) <= size
        labelled = sum(int((Batches(examples)[share]["labels"] != IGNORED).sum()) for share in passes)
        assert {share.loss_scale for share in passes} == {len(passes) / max(labelled, 1)}


def test_each_rank_gets_nearly_the_same_number_of_tokens():
    lengths = np.random.default_rng(0).lognormal(4, 0.6, 640).astype(int)
    examples = SimpleNamespace(lengths=lengths, label_counts=lambda _: lengths)
    schedules = [Schedule(examples, 16, workers=4, rank=rank, strategy="random") for rank in range(4)]
    tokens = np.array([[lengths[share.indices].sum() for share in schedule.shares(0)] for schedule in schedules])
    assert (tokens.max(0) / tokens.mean(0)).max() < 1.03  # dealt in the order drawn, it is over 1.2


def test_each_epoch_has_an_order_and_masks_of_its_own(examples):
    schedule = Schedule(examples, 37, strategy="random")
    assert next(schedule.shares(0)).indices != next(schedule.shares(1)).indices
    first, second, again = (Batches(examples)[Share(range(37), epoch)]["input_ids"] for epoch in (0, 1, 0))
    assert first.equal(again)
    assert not first.equal(second)


def test_length_grouping_sorts(examples):
    order = next(Schedule(examples, 37, strategy="group_by_length").shares(0)).indices
    assert examples.lengths[order].tolist() == sorted(examples.lengths, reverse=True)


@pytest.mark.parametrize("indices", [[], [3], [0, 1, 2, 3]])
def test_static_batches_have_one_shape(examples, indices):
    batch = Batches(examples, (4, 48))[Share(indices)]
    assert {batch[name].shape for name in ("input_ids", "attention_mask", "labels")} == {(4, 48)}
    assert (batch["labels"][len(indices) :] == IGNORED).all()
    assert batch["attention_mask"].any(1).all()


def test_masking_follows_berts_shares_on_real_text(public_data, tokenizer, tmp_path):
    lines = [example.text for example in Reader(public_data / "wikitext2-valid.txt", "mlm")]
    corpus = masked_corpus(tmp_path, lines, tokenizer)
    tokens = np.concatenate([corpus[index][0] for index in range(len(corpus))])
    masked = MaskedExamples(corpus, tokenizer, 0.15, seed=0)
    inputs, labels = map(np.concatenate, zip(*(masked.example(index, 0) for index in range(len(corpus))), strict=True))
    chosen, special = labels != IGNORED, np.isin(tokens, tokenizer.all_special_ids)
    assert not (chosen & special).any()
    assert (np.where(chosen, labels, inputs) == tokens).all()
    assert chosen[~special].mean() == pytest.approx(0.15, abs=0.003)
    assert (inputs[chosen] == tokenizer.mask_token_id).mean() == pytest.approx(0.8, abs=0.01)
    assert (inputs[chosen] == labels[chosen]).mean() == pytest.approx(0.1, abs=0.01)


@given(st.lists(st.text("abc .", min_size=1, max_size=30), min_size=1, max_size=5), st.integers(3, 20))
def test_cutting_is_the_tokenizers_own_and_is_counted(tokenizer, lines, length):
    encoded = list(tokenizing.mlm(tokenizing.Encoder(tokenizer, length), [Example("", line) for line in lines]))
    expected = tokenizer(lines, truncation=True, max_length=length).input_ids
    assert [example.ids for example in encoded] == expected
    assert [example.cut for example in encoded] == [len(ids) > length for ids in tokenizer(lines).input_ids]


def test_padded_passes_get_examples_of_like_length(examples):
    shares = [list(Schedule(examples, 4, 2, 2, rank, padded=True).shares(0)) for rank in range(2)]
    passes = [share.indices for side_by_side in zip(*shares, strict=True) for share in side_by_side]
    assert sorted(index for indices in passes for index in indices) == list(range(37))
    assert max(map(len, passes)) == 4
    first_step = [examples.lengths[index] for indices in passes[:4] for index in indices]
    assert first_step == sorted(examples.lengths[:16], reverse=True)
