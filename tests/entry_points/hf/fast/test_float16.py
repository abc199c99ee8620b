"""The vocabulary's gradients in fp16 under a loss scale, against exact ones and the stock code's."""

import pytest
import torch
import torch.nn.functional as F

from sm_launch.entry_points.hf.fast import attention, vocabulary
from sm_launch.entry_points.hf.fast.twin_check import fast_forward
from tests.entry_points.hf.fast.models import make_batch, make_model, stock_loss


def stock(hidden, table, bias, labels, scale, smoothing):
    logits = F.linear(hidden, table, bias)
    return F.cross_entropy(logits.double(), labels, reduction="sum", label_smoothing=smoothing) * scale


def ours(*given):
    return vocabulary.vocabulary_loss(*given)[0]


def gradients(loss_of, operands, labels, smoothing=0.0, loss_scale=None):
    """As the optimizer gets them. Without a loss scale, exact."""
    operands = [each.to(torch.float32 if loss_scale else torch.float64).requires_grad_() for each in operands]
    with torch.autocast("cpu", torch.float16, enabled=bool(loss_scale)):
        loss = loss_of(*operands, labels, torch.tensor(1 / max(len(labels), 1)), smoothing)
    return [each.double() / (loss_scale or 1) for each in torch.autograd.grad(loss * (loss_scale or 1), operands)]


def identical_rows():
    """Their sum is past fp16's 65,504, and their mean is not."""
    torch.manual_seed(0)
    row = torch.randn(16)
    row[3] = 200
    return row.half().float().expand(1024, 16).clone(), (0.005 * torch.randn(50, 16)).half().float(), torch.zeros(50)


@pytest.mark.parametrize("loss_scale", [1, 128, 65536])
@pytest.mark.parametrize(("rows_in_a_chunk", "smoothing"), [(1024, 0.0), (400, 0.1)])
def test_1024_identical_rows_do_not_overflow(loss_scale, rows_in_a_chunk, smoothing, monkeypatch):
    monkeypatch.setitem(vocabulary.CHUNK, "cpu", 50 * rows_in_a_chunk)
    case = identical_rows(), torch.full((1024,), 7), smoothing
    found, exact = gradients(ours, *case, loss_scale), gradients(stock, *case)
    for each, right in zip(found, exact, strict=True):
        assert (each - right).norm() < 3e-3 * right.norm()
    if loss_scale == 128:  # where the stock code's neither overflow nor vanish
        for each, right in zip(found, gradients(stock, *case, loss_scale), strict=True):
            assert (each - right).norm() < 3e-3 * right.norm()


def test_the_small_slopes_that_a_loss_scale_saves_are_kept():
    torch.manual_seed(0)
    hidden, table = torch.randn(4, 16).half().float(), (0.01 * torch.randn(4000, 16)).half().float()
    # All words but two have a probability of 1e-8, which fp16 takes for 0. Only they have a weight in column 0.
    bias, table[:2, 0], table[2:, 0], hidden[:, 0] = torch.full((4000,), -17.75), 0, 1, 0
    bias[:2] = 0
    case = (hidden, table, bias), torch.tensor([0, 1, 0, 1])
    exact = gradients(stock, *case)
    for loss_of in (stock, ours):
        of_hidden, of_table, _ = gradients(loss_of, *case, loss_scale=65536)
        torch.testing.assert_close(of_hidden[:, 0], exact[0][:, 0], rtol=0.02, atol=0)
        assert (of_table[2:] - exact[1][2:]).norm() < 0.02 * exact[1][2:].norm()


def test_large_weights_do_not_overflow_and_no_labels_give_zeros():
    hidden, table, bias = identical_rows()
    case = (hidden[:8] * 2**-14, table * 2**14, bias), torch.arange(8)
    for each, right in zip(gradients(ours, *case, loss_scale=1), gradients(stock, *case), strict=True):
        assert (each - right).norm() < 3e-3 * right.norm()
    empty = gradients(ours, (hidden[:0], table, bias), torch.arange(0), loss_scale=65536)
    assert not any(each.any() for each in empty)


@pytest.mark.parametrize("family", ["bert", "gpt2", "opt", "llama"])
def test_a_real_scaler_skips_no_more_steps_than_with_the_stock_code(family, monkeypatch):
    monkeypatch.setattr(attention, "method_for", lambda device: attention.VariableLength)
    model = make_model(family, "vocabulary").float()
    with torch.no_grad():  # published models have such outlying dimensions
        last_norm = [each for each in model.modules() if "Norm" in type(each).__name__][-1]
        last_norm.weight[0], model.get_output_embeddings().weight[:, 0] = 1000, 1e-3
    batch = [each.expand(1024, 1) for each in make_batch(model, "vocabulary", [[True]])]

    def first_step(loss_of):
        scaler, optimizer = torch.amp.GradScaler("cpu", init_scale=512), torch.optim.SGD(model.parameters(), lr=0)
        for _ in range(16):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = loss_of()
            scale = scaler.get_scale()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            if scaler.get_scale() == scale:
                return scale, torch.cat([weight.grad.flatten() for weight in model.parameters()])
        pytest.fail("every step was skipped")

    stock_scale, right = first_step(lambda: stock_loss(model, *batch)[0].float() / 1024)
    fast = fast_forward(model, "vocabulary")
    scale, found = first_step(lambda: fast.forward(*batch, 1 / 1024, 0.0)[0])
    assert scale >= stock_scale
    assert (found - right).norm() < 0.02 * right.norm()
