"""The hand-over to variable-length kernels. They need a GPU, so elsewhere a stand-in keeps their contract."""

import inspect
import itertools
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import varlen

from sm_launch.entry_points.hf.fast import attention
from sm_launch.entry_points.hf.fast.unpadded import Unpadded
from tests.entry_points.hf.fast.models import make_batch, make_model, stock_loss, with_gradients

LAYOUT = [[True] * 9, [False, True, True], [True] * 5]


def one_by_one(q, k, v, starts, causal):
    parts = ([rows[a:b].transpose(0, 1) for rows in (q, k, v)] for a, b in itertools.pairwise(starts.tolist()))
    return torch.cat([F.scaled_dot_product_attention(*part, is_causal=causal).transpose(0, 1) for part in parts])


@pytest.fixture(autouse=True)
def gpu_method(monkeypatch):
    monkeypatch.setattr(attention, "method_for", lambda device: attention.VariableLength)
    attention.sound_kernel.cache_clear()
    yield
    attention.sound_kernel.cache_clear()


def assert_matches_stock(model):
    batch = make_batch(model, "vocabulary", LAYOUT)
    ours = with_gradients(model, Unpadded(model, "vocabulary").forward(*batch, 1.0, 0.0)[0])
    torch.testing.assert_close(ours, with_gradients(model, stock_loss(model, *batch)[0]), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_torchs_kernel_gets_the_packed_rows(family, monkeypatch):
    signature, rows = inspect.signature(varlen.varlen_attn), []

    def stand_in(*words, **keywords):
        given = signature.bind(*words, **keywords).arguments
        assert given["cu_seq_q"].dtype == torch.int32
        assert given["max_q"] == given["cu_seq_q"].diff().max()
        rows.append(len(given["query"]))
        return one_by_one(*words[:4], causal=given["window_size"] == (-1, 0))

    monkeypatch.setattr(varlen, "varlen_attn", stand_in)
    assert_matches_stock(make_model(family, "vocabulary"))
    assert rows.count(17) == 2  # all layers but the last


def test_a_kernel_that_disagrees_is_left_out(monkeypatch):
    def never_causal(q, k, v, starts, *_, **__):
        return one_by_one(q, k, v, starts, causal=False)

    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_varlen_func=never_causal))
    assert_matches_stock(make_model("gpt2", "vocabulary"))


def test_the_first_use_may_lie_inside_an_activation_checkpoint(monkeypatch):
    def flash(q, k, v, starts, *_, dropout_p, causal):
        return one_by_one(q, k, v, starts, causal)

    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_varlen_func=flash))
    model = make_model("llama", "vocabulary").train()
    model.activation_checkpointing_enable()
    assert_matches_stock(model)
    assert attention.sound_kernel(torch.device("cpu"), torch.float64, 4, False) is attention._flash_attn


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("family", ["bert", "gpt2", "opt", "llama"])
def test_on_a_gpu_half_precision_stays_near_the_stock_gradients(family):
    model = make_model(family, "vocabulary", hidden_size=64).float().cuda()
    batch = [tensor.cuda() for tensor in make_batch(model, "vocabulary", LAYOUT)]
    _, expected = with_gradients(model, stock_loss(model, *batch)[0])
    with torch.autocast("cuda", torch.float16):
        loss, _ = Unpadded(model, "vocabulary").forward(*batch, 1.0, 0.0)
    found, expected = (
        torch.cat([part.flatten() for part in each]) for each in (with_gradients(model, loss)[1], expected)
    )
    assert (found - expected).norm() < 0.1 * expected.norm()
