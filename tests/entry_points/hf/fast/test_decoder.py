import pytest
import torch

from sm_launch.entry_points.hf.dataset.batches import IGNORED, PackedRows
from sm_launch.entry_points.hf.fast import cpu_ops, twin_check
from sm_launch.entry_points.hf.loop.forward import ForwardPass
from sm_launch.entry_points.hf.model import adapters, padded_forward
from sm_launch.entry_points.hf.options.parsing import Options
from tests.entry_points.hf.fast.models import (
    DECODERS,
    FAMILIES,
    fast_copy,
    fast_outcome,
    make_batch,
    make_model,
    stock_loss,
    with_gradients,
)

LAYOUT = [[False] * 30 + [True], [False, True]]  # So few labels take every shortcut.
TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}


def adapted(variant, head, **settings):
    model = make_model(variant, head)
    adapters.restrict(model, Options(lora_r=2, **settings), head, [])
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.3)
    return model.double().eval()


@pytest.mark.parametrize(
    ("variant", "head"),
    [(variant, head) for variant in [*FAMILIES, "opt-350m", "llama-tied"] for head in ("vocabulary", "example")]
    + [(variant, "vocabulary") for variant in DECODERS if variant != "phimoe"],
)
def test_adapters_give_the_stock_loss_and_gradients_when_recomputed_and_when_merged(variant, head):
    model = adapted(variant, head, freeze_below=1)
    batch = make_batch(model, head, LAYOUT)
    right = with_gradients(model, stock_loss(model, *batch)[0])
    twin, forward = fast_copy(model, head)
    if variant in DECODERS:  # The others have dropout.
        twin.train().activation_checkpointing_enable()
    torch.testing.assert_close(with_gradients(twin, forward(*batch, 1.0, 0.0)[0]), right, **TOLERANCE)
    assert adapters.merge(twin)
    model = make_model(variant, head)
    model.load_state_dict(twin.state_dict())
    torch.testing.assert_close(stock_loss(model, *batch)[0], right[0], rtol=1e-5, atol=1e-5)


def test_an_adapters_dropout_acts_on_its_input_alone(monkeypatch):
    def drop_every_other(values, probability, *_):
        return values * 2 * (torch.arange(values.shape[-1]) % 2) if probability else values

    monkeypatch.setattr(cpu_ops, "dropout", drop_every_other)
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda module, values: drop_every_other(values, module.p))
    model = adapted("qwen3", "vocabulary", lora_dropout=0.5).train()
    batch = make_batch(model, "vocabulary", LAYOUT)
    right = with_gradients(model, stock_loss(model, *batch)[0])
    torch.testing.assert_close(fast_outcome(model, "vocabulary", batch), right, **TOLERANCE)


def test_the_twin_notices_an_adapter_that_is_passed_over(monkeypatch):
    model, cpu = adapted("gpt2", "vocabulary"), torch.device("cpu")
    assert twin_check.verdict(model, "vocabulary", cpu).obstacle is None
    monkeypatch.setattr(cpu_ops, "_adapted", lambda module, rows: module.base_layer(rows))
    assert "its loss is" in twin_check.verdict(model, "vocabulary", cpu).obstacle


def test_experts_are_balanced_as_the_stock_model_balances_them():
    model = make_model("mixtral", "vocabulary", output_router_logits=True)
    input_ids, mask, labels = batch = make_batch(model, "vocabulary", [[False, True, True, False], [True, False]])
    outputs = model(input_ids=input_ids, attention_mask=mask, labels=labels.roll(1, 1))
    assert outputs.loss > stock_loss(model, *batch)[0] / 3 + 0.5
    right = with_gradients(model, outputs.loss.double())
    torch.testing.assert_close(fast_outcome(model, "vocabulary", batch, 1 / 3), right, **TOLERANCE)
    padded = with_gradients(model, padded_forward.forward(model, *batch, 1 / 3, 0.0)[0])
    torch.testing.assert_close(padded, right, **TOLERANCE)


def test_dense_layers_see_no_padding_and_most_of_the_last_layer_only_labelled_tokens(monkeypatch):
    twin, forward = fast_copy(make_model("qwen3", "vocabulary"), "vocabulary")
    rows, stock = {}, torch.nn.Linear.forward
    names = {module: name for name, module in twin.model.named_modules()}

    def counted(module, hidden):
        rows[names[module]] = hidden.shape[:-1].numel()
        return stock(module, hidden)

    monkeypatch.setattr(torch.nn.Linear, "forward", counted)
    forward(*make_batch(twin, "vocabulary", [[False, True, False, False, False], [False, True]]), 1.0, 0.0)
    assert len(rows) == 21
    assert rows == {name: 2 if name.startswith("layers.2.") and name[-6] not in "kv" else 7 for name in rows}


@pytest.mark.parametrize("variant", ["roberta", "gpt2", "opt", "qwen3", "gemma2"])
def test_no_step_reads_a_value_back_from_the_device(variant):
    """The meta device has no values, so any such read fails."""
    model = make_model(variant, "vocabulary").float().train()
    _, mask, labels = batch = make_batch(model, "vocabulary", LAYOUT)
    twin, forward = fast_copy(model, "vocabulary")
    twin.to("meta").tie_weights()
    rows = PackedRows.of(mask.bool(), labels != IGNORED)
    forward(*(each.to("meta") for each in batch), torch.ones((), device="meta"), 0.0, rows)[0].backward()
    assert all(weight.grad is not None for weight in twin.parameters())


def test_the_quicker_modules_outlast_a_change_from_evaluation_to_training(tmp_path, monkeypatch):
    monkeypatch.setattr("sm_launch.entry_points.hf.fast.allocator.keep_freed", lambda: None)
    saved = make_model("gpt2", "vocabulary")
    saved.save_pretrained(tmp_path)
    model = type(saved).from_pretrained(tmp_path)
    ForwardPass(model, "vocabulary", True, model.device, lambda function: function, None)
    model(*make_batch(model, "vocabulary", LAYOUT), 1.0, 0.0)
    assert model.train().transformer.h[0].mlp.act.forward == cpu_ops.TanhGelu.apply
