"""The hand-over to variable-length kernels. They need a GPU, so elsewhere a stand-in keeps their contract."""

import pytest
import torch

from sm_launch.entry_points.hf.fast import attention
from sm_launch.entry_points.hf.fast.twin_check import fast_forward
from sm_launch.entry_points.hf.kernels import flash
from tests.entry_points.hf.fast.models import fast_outcome, make_batch, make_model, stock_loss, with_gradients

LAYOUT = [[True] * 9, [False, True, True], [True] * 5]


@pytest.mark.parametrize(("variant", "layers"), [("bert", 2), ("llama", 3), ("gemma2", 3)])
def test_the_kernel_gets_the_packed_rows_and_the_models_settings(variant, layers, monkeypatch):
    rows = []

    def stand_in(query, key, value, starts, longest, settings):
        assert (starts.dtype, longest) == (torch.int32, starts.diff().max())
        rows.append(len(query))
        monkeypatch.setattr(flash, "_LENGTHS", starts.diff().tolist())
        settings = settings._replace(scale=settings.scale or query.shape[-1] ** -0.5)
        return flash._written_out(settings, query, key, value)

    monkeypatch.setattr(attention, "method_for", lambda device: attention.VariableLength)
    monkeypatch.setattr(flash, "kernel_for", lambda *_: stand_in)
    model = make_model(variant, "vocabulary").float()
    batch = make_batch(model, "vocabulary", LAYOUT)
    right = with_gradients(model, stock_loss(model, *batch)[0])
    torch.testing.assert_close(fast_outcome(model, "vocabulary", batch), right, rtol=1e-3, atol=1e-3)
    assert rows == [17] * layers  # An encoder's last layer has fewer queries than keys.


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("family", ["bert", "gpt2", "opt", "llama"])
def test_on_a_gpu_half_precision_stays_near_the_stock_gradients(family):
    model = make_model(family, "vocabulary", hidden_size=64).float().cuda()
    batch = [tensor.cuda() for tensor in make_batch(model, "vocabulary", LAYOUT)]
    _, expected = with_gradients(model, stock_loss(model, *batch)[0])
    with torch.autocast("cuda", torch.float16):
        loss, _ = fast_forward(model, "vocabulary").forward(*batch, 1.0, 0.0)
    found, expected = (
        torch.cat([part.flatten() for part in each]) for each in (with_gradients(model, loss)[1], expected)
    )
    assert (found - expected).norm() < 0.1 * expected.norm()
