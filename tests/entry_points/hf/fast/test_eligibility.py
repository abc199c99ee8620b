from types import SimpleNamespace

import pytest
import torch

from sm_launch.entry_points.hf.fast import attention, twins
from sm_launch.entry_points.hf.loop.forward import fast_path_verdict as verdict
from sm_launch.entry_points.hf.model.families import ENCODERS
from sm_launch.entry_points.hf.usage_error import UsageError
from tests.entry_points.hf.fast.models import (
    CASES,
    GROUPED,
    fast_outcome,
    make_batch,
    make_model,
    stock_loss,
    with_gradients,
)

ARGS = SimpleNamespace(device=torch.device("cpu"), neftune_noise_alpha=None)


def reason(variant, mode="auto", **changes):
    return verdict(make_model(variant, "vocabulary", **changes), "vocabulary", mode, ARGS, static_shapes=False).obstacle


@pytest.mark.parametrize(("variant", "head"), CASES)
def test_the_twin_passes_and_leaves_the_random_state_alone(variant, head):
    model = make_model(variant, head)
    state = torch.get_rng_state()
    assert verdict(model, head, "on", ARGS, static_shapes=False).obstacle is None
    assert torch.equal(torch.get_rng_state(), state)


def test_an_unknown_architecture_falls_back_or_is_refused():
    assert "this model is electra" in reason("electra")
    with pytest.raises(UsageError, match="this model is electra"):
        reason("electra", "on")


def test_a_setting_that_the_fast_path_lacks_means_a_fallback():
    assert "its loss is" in reason("bert", is_decoder=True)


@pytest.mark.parametrize(
    ("variant", "changes", "expected"),
    [
        ("lfm2", {**GROUPED, "full_attn_idxs": [1]}, "carry one example over into the next"),
        (
            "jamba",
            {**GROUPED, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False},
            "carry one example",
        ),
        ("mamba", {}, "no attention that can be replaced"),
        ("gpt_oss", {**GROUPED, "num_local_experts": 4}, "has sinks"),
    ],
)
def test_a_decoder_that_cannot_be_packed_says_why_and_keeps_the_loss(variant, changes, expected):
    model = make_model(variant, "vocabulary", **changes)
    found = verdict(model, "vocabulary", "auto", ARGS, static_shapes=False)
    assert expected in found.line
    assert found.loss_only
    batch = make_batch(model, "vocabulary", [[False, True, True, False], [True, True]])
    right = with_gradients(model, stock_loss(model, *batch)[0])
    torch.testing.assert_close(
        fast_outcome(model, "vocabulary", batch, packs=False), right, rtol=1e-3, atol=1e-3, check_dtype=False
    )


@pytest.mark.parametrize("lost", ["window", "cap", "scale"])
def test_the_twin_shows_what_acts_only_on_long_examples_or_large_scores(lost, monkeypatch):
    class Forgetful(attention.InBlocks):
        def __call__(self, query, key, value, settings):
            return super().__call__(query, key, value, settings._replace(**{lost: None}))

    monkeypatch.setattr(attention, "method_for", lambda device: Forgetful)
    assert "on a tiny twin its" in reason("gemma2", sliding_window=4096, attn_logit_softcapping=50.0)


def test_a_models_cap_and_factor_are_read_from_its_own_code():
    assert twins.logits_of(make_model("gemma2", "vocabulary")) == (1, 2)
    assert twins.logits_of(make_model("granite", "vocabulary")) == (0.25, None)


def test_ddp_looks_for_unused_weights_only_where_there_may_be_some():
    models = [("llama", {}), ("opt", {"layerdrop": 0.1}), ("bert", {"tie_word_embeddings": False})]
    found = (
        verdict(make_model(name, "vocabulary", **changes), "vocabulary", "on", ARGS, False) for name, changes in models
    )
    assert [each.uses_every_weight for each in found] == [True, None, False]


def test_the_twin_catches_a_wrong_gradient_under_a_right_loss(monkeypatch):
    class HalvedKeyGradient(attention.InBlocks):
        def __call__(self, query, key, *rest):
            return super().__call__(query, (key + key.detach()) / 2, *rest)

    monkeypatch.setattr(attention, "method_for", lambda device: HalvedKeyGradient)
    assert "its gradient of" in reason("bert")


def test_a_module_that_a_release_has_moved_means_a_fallback(monkeypatch):
    monkeypatch.setitem(ENCODERS, "bert", ENCODERS["roberta"])
    assert "raised AttributeError" in reason("bert")
