import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sm_launch.entry_points.hf.fast import attention, unpadded, vocabulary
from sm_launch.entry_points.hf.fast.twin_check import fast_forward
from sm_launch.entry_points.hf.model.families import INNER_SIZES
from tests.entry_points.hf.fast.models import (
    CASES,
    DECODERS,
    FAMILIES,
    WORDS,
    fast_copy,
    fast_outcome,
    make_batch,
    make_model,
    stock_loss,
    with_gradients,
)

LAYOUTS = st.lists(st.lists(st.booleans(), min_size=1, max_size=12), min_size=1, max_size=5)
# One long example with few labels, for which the last layer makes no keys or values, and two short ones.
SPARSE = [[False] * 69 + [True], [True, False, False], [False, True]]
# Llama takes its norms and angles in fp32, whatever its own type.
TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}


def assert_matches_stock(model, head, layout, smoothing=0.0, **tolerance):
    batch = make_batch(model, head, layout)
    right = with_gradients(model, 0.3 * stock_loss(model, *batch, smoothing)[0])
    ours = fast_outcome(model, head, batch, 0.3, smoothing)
    torch.testing.assert_close(ours, right, **(tolerance or TOLERANCE))


@pytest.mark.parametrize(("variant", "head"), CASES)
@pytest.mark.parametrize("method", [attention.InBlocks, attention.VariableLength], ids=["cpu", "gpu"])
def test_loss_and_gradients_are_the_stock_models(variant, head, method, monkeypatch):
    monkeypatch.setattr(attention, "method_for", lambda device: method)
    model = make_model(variant, head)
    for layout in (SPARSE, [[False, False], [False]], [[True, True], [True]]):
        assert_matches_stock(model, head, layout)
    if variant in DECODERS:
        assert_matches_stock(model, head, [[True] * 7, [False, True] * 3], smoothing=0.1)
        return

    @settings(max_examples=3)
    @given(LAYOUTS)
    def check(layout):
        assert_matches_stock(model, head, layout, smoothing=0.1)

    check()


@pytest.mark.parametrize(("variant", "head"), CASES)
def test_predictions_are_the_stock_models(variant, head):
    model = make_model(variant, head)
    batch = make_batch(model, head, [[True] * 9, [False, True, True]])
    with torch.no_grad():
        ours = fast_copy(model, head)[1](*batch, 1.0, 0.0)
        torch.testing.assert_close(ours, stock_loss(model, *batch), **TOLERANCE)


@pytest.mark.parametrize(("family", "head"), [case for case in CASES if case[0] in FAMILIES])
def test_each_dropout_acts_where_the_stock_one_does(family, head):
    model = make_model(family, head).train()
    places = [(module, "p") for module in model.modules() if isinstance(module, torch.nn.Dropout)]
    for name in ("dropout", "attention_dropout"):
        places += [(module, name) for module in model.modules() if isinstance(getattr(module, name, None), float)]
    assert len(places) >= 3
    for chosen in places:  # dropping everything is the one setting that needs no shared random numbers
        for place in places:
            setattr(*place, float(place is chosen))
        assert_matches_stock(model, head, [[True, False, True], [False, True]])


@pytest.mark.parametrize("family", FAMILIES)
def test_recomputing_activations_draws_the_same_dropout(family):
    model = make_model(family, "vocabulary", attention_dropout=0.2).train()
    batch, outcomes, calls = make_batch(model, "vocabulary", SPARSE), [], []
    norm = next(module for name, module in model.named_modules() if ".0." in name and "Norm" in type(module).__name__)
    norm.register_forward_pre_hook(lambda *_: calls.append(len(outcomes)))
    fast = fast_forward(model, "vocabulary")
    for _ in range(2):
        torch.manual_seed(1)
        outcomes.append(with_gradients(model, fast.forward(*batch, 1.0, 0.0)[0]))
        model.activation_checkpointing_enable()
    torch.testing.assert_close(*outcomes)
    assert calls == [0, 1, 1]


@pytest.mark.parametrize("family", FAMILIES)
def test_no_example_attends_to_another(family):
    model = make_model(family, "vocabulary")
    input_ids, mask, labels = make_batch(model, "vocabulary", [[False] * 5, [True] * 4, [False] * 6])
    changed = input_ids.clone()
    changed[[0, 2], :4] += 11
    fast = fast_forward(model, "vocabulary")
    first, second = (fast.forward(ids, mask, labels, 1, 0)[0] for ids in (input_ids, changed))
    assert first == second


@pytest.mark.parametrize("family", ["bert", "gpt2", "llama", "gemma3"])
def test_long_examples_take_the_fused_kernel(family):
    assert_matches_stock(make_model(family, "vocabulary"), "vocabulary", [[False, True] * 200, [False] * 390])


@pytest.mark.parametrize("family", ["distilbert", "gpt2"])
def test_single_precision_and_wide_layers_match_too(family, monkeypatch):
    monkeypatch.setattr(vocabulary.cpu_ops, "_WIDE", 1024)
    model = make_model(family, "vocabulary", **{INNER_SIZES[family]: 1024, "vocab_size": 1100}).float()
    assert_matches_stock(model, "vocabulary", SPARSE, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("family", ["bert", "gpt2", "opt", "llama", "gemma2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_stays_near_the_stock_gradients(family, dtype, monkeypatch):
    monkeypatch.setattr(attention, "method_for", lambda device: attention.VariableLength)
    monkeypatch.setitem(vocabulary.CHUNK, "cpu", 4 * WORDS)
    model = make_model(family, "vocabulary").float()
    batch = make_batch(model, "vocabulary", [[True] * 9, [False, True, True]])
    right = with_gradients(model, stock_loss(model, *batch)[0])
    with torch.autocast("cpu", dtype):
        loss, _ = fast_forward(model, "vocabulary").forward(*batch, torch.tensor(1 / 8), 0.0)
    ours = with_gradients(model, 8 * loss)
    assert ours[0].item() == pytest.approx(right[0].item(), rel=0.02)
    found, expected = (torch.cat([gradient.flatten() for gradient in each[1]]) for each in (ours, right))
    assert (found - expected).norm() < 0.1 * expected.norm()


def test_frozen_weights_get_no_gradient_and_change_no_other():
    model = make_model("gpt2", "vocabulary")
    model.get_input_embeddings().requires_grad_(False)
    assert_matches_stock(model, "vocabulary", SPARSE)


@pytest.mark.parametrize("rows", [1, 3, 100])
def test_logits_exist_a_chunk_at_a_time(rows, monkeypatch):
    product, sizes = vocabulary.cpu_ops.product, []
    monkeypatch.setitem(vocabulary.CHUNK, "cpu", rows * WORDS)
    monkeypatch.setattr(vocabulary.cpu_ops, "product", lambda *given: sizes.append(len(given[0])) or product(*given))
    assert_matches_stock(make_model("bert", "vocabulary"), "vocabulary", [[True] * 7, [True] * 4], smoothing=0.1)
    assert sum(sizes) == 2 * 11  # the logits, and the slopes that come back from them
    assert max(sizes) <= rows


def test_dense_layers_see_no_padding_and_the_head_only_labelled_tokens():
    model, rows = make_model("distilbert", "vocabulary"), {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda _, __, out, name=name: rows.update({name: out.shape[:-1].numel()}))
    batch = make_batch(model, "vocabulary", [[False, True, False, False, False], [False, True]])
    fast_forward(model, "vocabulary").forward(*batch, 1.0, 0.0)
    last = "distilbert.transformer.layer.2."
    few = {last + name for name in ("attention.q_lin", "attention.out_lin", "ffn.lin1", "ffn.lin2")}
    few |= {"vocab_transform"}
    del rows["vocab_projector"]  # It gives the loss.
    assert len(rows) == 19
    assert rows == {name: 2 if name in few else 7 for name in rows}


@pytest.mark.parametrize(("family", "head"), [("bert", "example"), ("roberta", "vocabulary")])
def test_a_few_queries_need_no_keys_or_values(family, head, monkeypatch):
    original, calls = unpadded._attend_unprojected, []
    monkeypatch.setattr(unpadded, "_attend_unprojected", lambda *given: calls.append(1) or original(*given))
    assert_matches_stock(make_model(family, head), head, SPARSE)
    assert calls == [1]
