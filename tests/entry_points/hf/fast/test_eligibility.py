from types import SimpleNamespace

import pytest
import torch

from sm_launch.entry_points.hf.fast import attention
from sm_launch.entry_points.hf.fast.eligibility import obstacle
from sm_launch.entry_points.hf.model.families import FAMILIES
from sm_launch.entry_points.hf.usage_error import UsageError
from tests.entry_points.hf.fast.models import CASES, make_model

ARGS = SimpleNamespace(device=torch.device("cpu"), neftune_noise_alpha=None)


def reason(variant, mode="auto", **changes):
    return obstacle(make_model(variant, "vocabulary", **changes), "vocabulary", mode, ARGS, static_shapes=False)


@pytest.mark.parametrize(("variant", "head"), CASES)
def test_the_twin_passes_and_leaves_the_random_state_alone(variant, head):
    model = make_model(variant, head)
    state = torch.get_rng_state()
    assert obstacle(model, head, "on", ARGS, static_shapes=False) is None
    assert torch.equal(torch.get_rng_state(), state)


def test_an_unknown_architecture_falls_back_or_is_refused():
    assert "this model is electra" in reason("electra")
    with pytest.raises(UsageError, match="this model is electra"):
        reason("electra", "on")


@pytest.mark.parametrize(
    ("variant", "changes", "expected"),
    [
        ("bert", {"is_decoder": True}, "its loss is"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "its loss is"),
        ("opt", {"layerdrop": 0.1}, "drop layers"),
    ],
)
def test_a_setting_that_the_fast_path_lacks_means_a_fallback(variant, changes, expected):
    assert expected in reason(variant, **changes)


def test_the_twin_catches_a_wrong_gradient_under_a_right_loss(monkeypatch):
    class HalvedKeyGradient(attention.InBlocks):
        def __call__(self, query, key, *rest):
            return super().__call__(query, (key + key.detach()) / 2, *rest)

    monkeypatch.setattr(attention, "method_for", lambda device: HalvedKeyGradient)
    assert "its gradient of" in reason("bert")


def test_a_module_that_a_release_has_moved_means_a_fallback(monkeypatch):
    monkeypatch.setitem(FAMILIES, "bert", FAMILIES["roberta"])
    assert "raised AttributeError" in reason("bert")
