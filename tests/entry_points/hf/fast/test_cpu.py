import copy

import pytest
import torch
import torch.nn.functional as F
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from sm_launch.entry_points.hf.fast import cpu_ops
from sm_launch.entry_points.hf.fast.cpu_step import LeanAdamW


@pytest.mark.parametrize("probability", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_and_keeps_the_mean(probability):
    torch.manual_seed(0)
    values, later = (cpu_ops.dropout(torch.ones(250_001, 4), probability) for _ in range(2))
    # Each column is one quarter of a 64-bit draw.
    assert (values == 0).float().mean(0).tolist() == pytest.approx([probability] * 4, abs=0.004)
    assert values.max().item() == pytest.approx(1 / (1 - probability), rel=1e-3)
    assert ((values == 0) & (later == 0)).float().mean().item() == pytest.approx(probability**2, abs=0.004)


def test_gelu_and_its_slope_are_the_stock_ones_far_from_zero_too():
    x = torch.cat([torch.linspace(-12, 12, 2001), torch.tensor([-3e3, 3e3])]).requires_grad_()
    ours, right = cpu_ops.TanhGelu.apply(x), NewGELUActivation()(x.double()).float()
    torch.testing.assert_close(ours, right)
    torch.testing.assert_close(torch.autograd.grad(ours.sum(), x), torch.autograd.grad(right.sum(), x))


@pytest.mark.parametrize("kind", [torch.nn.Linear, lambda inputs, outputs: Conv1D(outputs, inputs)])
@pytest.mark.parametrize("sizes", [(128, 128), (128, 1100), (1100, 128)])
@pytest.mark.parametrize("count", [0, 1, 37, 300])
@pytest.mark.parametrize("mkl_lags", [False, True])
def test_a_dense_layer_is_the_same_by_either_library(monkeypatch, kind, sizes, count, mkl_lags):
    monkeypatch.setattr(cpu_ops, "_MKL_LAGS", mkl_lags)
    monkeypatch.setattr(cpu_ops, "_WIDE", 1024)
    torch.manual_seed(0)
    layer, rows = kind(*sizes), torch.randn(count, sizes[0], requires_grad=True)
    torch.nn.init.normal_(layer.bias)
    slopes, inputs = torch.randn(count, sizes[1]), [rows, *layer.parameters()]
    right = layer(rows)
    cpu_ops.quicken(layer)
    ours = layer(rows[None])[0]
    torch.testing.assert_close(ours, right, rtol=1e-4, atol=1e-4)
    gradients = (torch.autograd.grad(result, inputs, slopes) for result in (ours, right))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
@pytest.mark.parametrize("most", [0.5, 1e6, float("inf")])
def test_the_lean_step_is_clipping_and_adamw(weight_decay, most):
    torch.manual_seed(0)
    start = [torch.randn(100, 8), torch.randn(8, 3)]
    ours, right = ([weight.clone().requires_grad_() for weight in start] for _ in range(2))
    settings = {"lr": 0.05, "weight_decay": weight_decay, "fused": True}
    lean, stock = LeanAdamW(ours, **settings), torch.optim.AdamW(right, **settings)
    # Ever more of the table moves, so that the step goes from a few rows to all of them.
    for step in range(1, 25):
        ids = torch.randint(3 * step, (12,))
        for weights in (ours, right):
            (F.embedding(ids, weights[0], padding_idx=0, sparse=weights is ours) @ weights[1]).square().sum().backward()
        torch.testing.assert_close(lean.clip(ours, most), torch.nn.utils.clip_grad_norm_(right, most))
        for optimizer in (lean, stock):
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(ours, right)
        if step == 4:  # a resume, from the state of the stock optimizer
            torch.testing.assert_close(lean.state_dict()["state"], stock.state_dict()["state"])
            lean = LeanAdamW(ours, **settings)
            lean.load_state_dict(copy.deepcopy(stock.state_dict()))
