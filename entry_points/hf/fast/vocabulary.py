"""The projection onto the vocabulary and its cross-entropy, a chunk of rows at a time, so full logits never exist."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from sm_launch.entry_points.hf.devices import autocast_dtype
from sm_launch.entry_points.hf.fast import cpu_ops
from sm_launch.entry_points.hf.kernels import cross_entropy

# Logits in a chunk. Each chunk reads the whole table three times, so smaller ones would wait for memory.
CHUNK = {"cpu": 1 << 25, "cuda": 1 << 27}
# The most that a product in fp16 may come to. The type ends just below 2 ** 16, and its operands are rounded.
_FP16_MOST = 2.0**15
_NEARLY_ZERO = 1e-30


def vocabulary_loss(
    hidden: Tensor,
    table: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    scale: Tensor | float,
    smoothing: float,
    cap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The summed loss times `scale`, and each row's likeliest word unless gradients are being recorded."""
    dtype = autocast_dtype(hidden.device) or hidden.dtype
    dtype = torch.float64 if hidden.dtype == torch.float64 else dtype  # Autocast leaves doubles alone.
    training = torch.is_grad_enabled()
    with torch.autocast("cpu" if hidden.device.type == "cpu" else "cuda", enabled=False):
        if training and len(labels) and dtype == torch.bfloat16 and hidden.device.type in cross_entropy.in_use:
            return cross_entropy.loss(hidden, table, bias, labels, scale, smoothing, cap), torch.zeros_like(labels)
        return _Loss.apply(hidden, table, bias, labels, scale, smoothing, cap, dtype, training)


class _Float16Gradients:
    """The two products that back-propagate the logits' gradients (slopes), scaled into fp16's range and back in fp32.

    They are taken before the loss scale is known, so that scale can neither stop an overflow nor save a small slope.
    """

    def __init__(self, hidden: Tensor, weight: Tensor) -> None:
        self._weight = weight
        # Without their signs, a row's slopes add up to 2 at most.
        self._gain = _FP16_MOST / 2 / torch.linalg.vector_norm(weight, math.inf).float().clamp(min=1)
        self._peaks = torch.linalg.vector_norm(hidden, math.inf, dim=0).float().clamp(min=_NEARLY_ZERO)

    def rows_grad(self, slopes: Tensor) -> Tensor:
        return (_in_fp16(slopes, self._gain) @ self._weight).float() / self._gain

    def add_table_grad(self, total: Tensor, slopes: Tensor, rows: Tensor, scale: Tensor | float) -> None:
        # Each word gets the whole range, since a rare word's slopes are many powers of ten below a common one's.
        gains = _FP16_MOST / torch.linalg.vector_norm(slopes, 1, dim=0).clamp(min=_NEARLY_ZERO)
        product = _in_fp16(slopes, gains).t() @ _in_fp16(rows, 1 / self._peaks)
        total.addcmul_(product / gains[:, None], self._peaks * scale)


def _in_fp16(values: Tensor, factor: Tensor) -> Tensor:
    return torch.mul(values, factor, out=torch.empty_like(values, dtype=torch.float16))


class _Loss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand, so nothing is computed twice."""

    @staticmethod
    def forward(
        ctx: FunctionCtx,
        hidden: Tensor,
        table: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        scale: Tensor | float,
        smoothing: float,
        cap: float | None,
        dtype: torch.dtype,
        training: bool,
    ) -> tuple[Tensor, Tensor]:
        wide = torch.promote_types(dtype, torch.float32)
        for_hidden, for_table, for_bias = (training and needed for needed in ctx.needs_input_grad[:3])
        hidden_grad = torch.empty_like(hidden, dtype=wide) if for_hidden else None
        table_grad = torch.empty_like(table, dtype=wide) if for_table else None
        bias_grad = torch.zeros_like(bias, dtype=wide) if for_bias else None
        weight, words = table.to(dtype), len(table)
        loss, predictions = hidden.new_zeros((), dtype=wide), torch.zeros_like(labels)
        in_fp16 = _Float16Gradients(hidden, weight) if training and dtype == torch.float16 and len(labels) else None

        chunks = max(math.ceil(len(labels) * words / CHUNK.get(hidden.device.type, CHUNK["cuda"])), 1)
        size = max(math.ceil(len(labels) / chunks), 1)
        for start in range(0, max(len(labels), 1), size):
            part = slice(start, start + size)
            rows, answers = hidden[part].to(dtype), labels[part, None]
            logits = cpu_ops.product(rows, weight, None if bias is None else bias.to(dtype)).to(wide)
            if cap:
                logits.div_(cap).tanh_()
                flatness = logits.square() if training else None
                logits.mul_(cap)
            if not training:
                predictions[part] = logits.argmax(1)
            top = logits.amax(1, keepdim=True)
            target = logits.gather(1, answers)
            if smoothing:
                target = target.lerp(logits.mean(1, keepdim=True), smoothing)
            totals = logits.sub_(top).exp_().sum(1, keepdim=True)
            loss += (top - target + totals.log()).sum()
            if not training:
                continue

            # From here the same memory holds the loss's slope by each logit, times `factor`.
            if smoothing:
                logits.sub_(totals * (smoothing / words))
            logits.scatter_add_(1, answers, totals * (smoothing - 1))
            if cap:
                logits.addcmul_(logits, flatness, value=-1)
                del flatness
            if in_fp16:
                slopes = logits.div_(totals)
                if hidden_grad is not None:
                    torch.mul(in_fp16.rows_grad(slopes), scale, out=hidden_grad[part])
                if bias_grad is not None:
                    bias_grad.add_(slopes.sum(0) * scale)
                if table_grad is not None:
                    in_fp16.add_table_grad(table_grad if start else table_grad.zero_(), slopes, rows, scale)
                del logits, slopes
                continue
            if dtype == wide:  # The small operands take the division, which saves a pass over the large one.
                slopes, factor = logits, scale / totals
                rows = rows * factor
            else:  # bf16 would round the rows a second time.
                slopes, factor = logits.div_(totals).to(dtype), scale * torch.ones_like(totals)
            if hidden_grad is not None:
                torch.mul(cpu_ops.product(slopes, weight.t()), factor, out=hidden_grad[part])
            if bias_grad is not None:
                bias_grad.addmv_(logits.t(), factor[:, 0])
            if table_grad is not None and dtype == wide:
                table_grad.addmm_(slopes.t(), rows, beta=int(start > 0))
            elif table_grad is not None:
                (table_grad if start else table_grad.zero_()).addcmul_(slopes.t() @ rows, factor.new_ones(()) * scale)
            del logits, slopes

        ctx.gradients = [hidden_grad, table_grad, bias_grad]
        ctx.mark_non_differentiable(predictions)
        return loss * scale, predictions

    @staticmethod
    def backward(ctx: FunctionCtx, loss_grad: Tensor, _: object) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients  # With no other owner, a gradient becomes the weight's own instead of being copied.
        if loss_grad.device.type != "cpu" or loss_grad != 1:
            gradients = [None if gradient is None else gradient.mul_(loss_grad) for gradient in gradients]
        return (*gradients, None, None, None, None, None, None)
