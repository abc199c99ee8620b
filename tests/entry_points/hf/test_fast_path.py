from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForMaskedLM

from sm_launch.entry_points.hf import attend, fast_path, unpadded
from sm_launch.entry_points.hf.cpu_ops import dropout
from sm_launch.entry_points.hf.errors import UsageError
from sm_launch.entry_points.hf.families import FAMILIES

ARGS = SimpleNamespace(device=torch.device("cpu"), torch_compile=False, neftune_noise_alpha=None)
# For each token of each example, whether it is labelled.
LAYOUTS = st.lists(st.lists(st.booleans(), min_size=1, max_size=12), min_size=1, max_size=5)


def make_model(model_type, **changes):
    inner = FAMILIES[model_type].inner_size if model_type in FAMILIES else "intermediate_size"
    sizes = {"vocab_size": 40, "hidden_size": 12, "num_attention_heads": 3, "num_hidden_layers": 3, inner: 20}
    torch.manual_seed(0)
    model = AutoModelForMaskedLM.from_config(AutoConfig.for_model(model_type, **sizes, **changes))
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.3)
    return model.double().eval()


def assert_matches_stock(model, layout):
    width = max(map(len, layout))
    real = torch.arange(width) < torch.tensor([[len(row)] for row in layout])
    wanted = torch.tensor([row + [False] * (width - len(row)) for row in layout])
    # The padding token occurs within the text too, where RoBERTa gives it no position.
    input_ids = torch.randint(8, real.shape).masked_fill(~real, model.config.pad_token_id)
    labels = torch.randint(40, (int(wanted.sum()),))

    def outcome(logits):
        loss = F.cross_entropy(logits, labels, reduction="sum")
        # allow_unused is left off: DDP waits for a gradient of every weight.
        return logits, torch.autograd.grad(loss, list(model.parameters()))

    stock = outcome(model(input_ids=input_ids, attention_mask=real.long()).logits[wanted])
    torch.testing.assert_close(outcome(unpadded.forward(model, input_ids, real.long(), wanted)), stock)


@pytest.mark.parametrize("model_type", FAMILIES)
@pytest.mark.parametrize("method", [attend.one_by_one, attend.padded_together], ids=["cpu", "gpu"])
def test_logits_and_gradients_are_the_stock_models(model_type, method, monkeypatch):
    monkeypatch.setattr(unpadded, "attend", method)
    model = make_model(model_type)
    assert_matches_stock(model, [[False, False], [False]])

    @settings(max_examples=20)
    @given(LAYOUTS)
    def check(layout):
        assert_matches_stock(model, layout)

    check()


@pytest.mark.parametrize("model_type", FAMILIES)
def test_each_dropout_acts_where_the_stock_one_does(model_type):
    model = make_model(model_type).train()
    dropouts = [module for module in model.modules() if isinstance(module, torch.nn.Dropout)]
    assert len(dropouts) >= 7
    for chosen in dropouts:  # dropping everything is the one setting that needs no shared random numbers
        for module in dropouts:
            module.p = float(module is chosen)
        assert_matches_stock(model, [[True, False, True], [False, True]])


def test_a_head_with_weights_of_its_own_matches_too():
    assert_matches_stock(make_model("distilbert", tie_word_embeddings=False), [[True, False, True], [False, True]])


def test_dense_layers_see_no_padding_and_the_head_only_labelled_tokens():
    model, rows = make_model("distilbert"), {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda _, __, out, name=name: rows.update({name: out.shape[:-1].numel()}))
    ids = torch.tensor([[5, 6, 7, 8, 9], [5, 6, 0, 0, 0]])
    assert unpadded.forward(model, ids, (ids != 0).long(), ids == 6).shape == (2, 40)
    last = "distilbert.transformer.layer.2."
    few = {last + name for name in ("attention.q_lin", "attention.out_lin", "ffn.lin1", "ffn.lin2")}
    few |= {"vocab_transform"}
    assert len(rows) == 19
    assert rows == {name: 2 if name in few else 7 for name in rows}


@pytest.mark.parametrize("probability", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_and_keeps_the_mean(probability):
    torch.manual_seed(0)
    values = dropout(torch.ones(250_001, 4), probability)
    # Each column is one quarter of a 64-bit draw.
    assert (values == 0).float().mean(0).tolist() == pytest.approx([probability] * 4, abs=0.004)
    assert values.max().item() == pytest.approx(1 / (1 - probability), rel=1e-3)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_the_twin_passes_and_leaves_the_random_state_alone(model_type):
    model = make_model(model_type)
    state = torch.get_rng_state()
    assert fast_path.enable(model, "on", ARGS, static_shapes=False) is None
    assert torch.equal(torch.get_rng_state(), state)


def test_an_unknown_architecture_falls_back_or_is_refused():
    model = make_model("electra")
    assert "this model is electra" in fast_path.enable(model, "auto", ARGS, static_shapes=False)
    assert "forward" not in vars(model)
    with pytest.raises(UsageError, match="this model is electra"):
        fast_path.enable(model, "on", ARGS, static_shapes=False)


def test_the_twin_catches_a_configuration_that_changes_attention():
    assert "its loss is" in fast_path.enable(make_model("bert", is_decoder=True), "auto", ARGS, static_shapes=False)


def test_the_twin_catches_a_wrong_gradient_under_a_right_loss(monkeypatch):
    def halved_key_gradient(query, key, *rest):
        return attend.one_by_one(query, (key + key.detach()) / 2, *rest)

    monkeypatch.setattr(unpadded, "attend", halved_key_gradient)
    assert "its gradient of" in fast_path.enable(make_model("bert"), "auto", ARGS, static_shapes=False)


def test_a_module_that_a_release_has_moved_means_a_fallback(monkeypatch):
    monkeypatch.setitem(FAMILIES, "bert", FAMILIES["roberta"])
    assert "raised AttributeError" in fast_path.enable(make_model("bert"), "auto", ARGS, static_shapes=False)
