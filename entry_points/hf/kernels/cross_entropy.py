"""The projection onto the vocabulary and its loss in bf16, around Liger's cross-entropy kernel.

Liger's own functions wait for the GPU to count the labels, and its linear loss reads the whole table again for every
few dozen rows. So the kernel is launched from here, on chunks of some thousand rows.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import FunctionCtx

from sm_launch.entry_points.hf.kernels import agreement, projections

# Logits in a chunk, which take 2 bytes each.
CHUNK = 1 << 28
_LONGEST_BLOCK = 1 << 15  # as in Liger's own launches
# The kinds of device on which a job has asked for this loss, and `fault` has passed it.
in_use: set[str] = set()


def loss(
    hidden: Tensor,
    table: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    scale: Tensor | float,
    smoothing: float,
    cap: float | None,
) -> Tensor:
    """The summed loss times `scale`, for training. There is at least one row, and every row has a label."""
    # Up to here, all the logits take no more memory than the table's gradient, which they spare until it is needed.
    is_few = table.requires_grad and len(labels) <= 2 * table.shape[1]
    size = len(labels) if is_few else math.ceil(len(labels) / math.ceil(len(labels) * len(table) / CHUNK))
    return _Loss.apply(hidden, table, bias, labels, scale, smoothing, cap, size)


def fault(device: torch.device, words: int, smoothing: float, cap: float | None) -> str | None:
    labels = torch.tensor([0, words - 1, words // 2, 0, words // 3], device=device)
    shapes = ((len(labels), 16), (words, 16), (words,))
    hidden, table, bias = (agreement.numbers(*shape, device=device, seed=seed) for seed, shape in enumerate(shapes))
    cap = cap and 2.0  # A model's own cap would hardly touch these logits.

    def stock(hidden: Tensor, table: Tensor, bias: Tensor) -> Tensor:
        logits = F.linear(hidden.float(), table, bias)
        logits = (logits / cap).tanh() * cap if cap else logits
        return F.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing) * 0.3

    def ours(hidden: Tensor, table: Tensor, bias: Tensor) -> Tensor:
        return _Loss.apply(hidden, table, bias, labels, 0.3, smoothing, cap, 3)  # Two chunks, to check their sum.

    return agreement.fault(ours, stock, [hidden.bfloat16(), table / 4, bias / 4])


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
        size: int,
    ) -> Tensor:
        for_hidden, for_table, for_bias = ctx.needs_input_grad[:3]
        all_rows, weight = hidden.bfloat16(), table.bfloat16()
        hidden_grad = torch.empty_like(all_rows) if for_hidden else None
        table_grad, bias_grad = None, torch.zeros_like(bias, dtype=torch.float32) if for_bias else None
        losses = hidden.new_zeros(len(labels), dtype=torch.float32)
        ctx.operands = None
        for start in range(0, len(labels), size):
            part = slice(start, start + size)
            slopes = F.linear(all_rows[part], weight, None if bias is None else bias.bfloat16())
            _logits_to_slopes(slopes, labels[part].contiguous(), losses[part], smoothing, cap)
            if hidden_grad is not None:
                torch.mm(slopes, weight, out=hidden_grad[part])
            if for_table and size == len(labels):
                ctx.operands = slopes, all_rows  # Once the loss's factor is known, it can go into the small one.
            elif for_table:
                table_grad = projections.add_product(table_grad, slopes.t(), all_rows[part])
            if bias_grad is not None:
                bias_grad += slopes.sum(0, dtype=torch.float32)
            del slopes
        ctx.gradients, ctx.scale = (hidden_grad, table_grad, bias_grad), scale
        return losses.sum() * scale

    @staticmethod
    def backward(ctx: FunctionCtx, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients, factor = ctx.gradients, loss_grad * ctx.scale
        del ctx.gradients  # With no other owner, a gradient becomes the weight's own instead of being copied.
        scaled = [None if each is None else each.float().mul_(factor) for each in gradients]
        if ctx.operands:
            (slopes, rows), ctx.operands = ctx.operands, None
            scaled[1] = projections.add_product(None, slopes.t(), (rows.float() * factor).bfloat16())
        return (*scaled, None, None, None, None, None)


def _logits_to_slopes(logits: Tensor, labels: Tensor, losses: Tensor, smoothing: float, cap: float | None) -> None:
    """Write each row's loss into `losses`, and over each logit that loss's slope by it."""
    from liger_kernel.ops.cross_entropy import liger_cross_entropy_kernel

    rows, words = logits.shape
    liger_cross_entropy_kernel[(rows,)](
        X_ptr=logits,
        X_stride=logits.stride(0),
        Y_ptr=labels,
        Y_stride=1,
        weight_ptr=None,
        loss_ptr=losses,
        z_loss_ptr=None,
        loss_stride=1,
        token_accuracy_ptr=None,
        token_accuracy_stride=0,
        predicted_tokens_ptr=None,
        predicted_tokens_stride=0,
        n_cols=words,
        # A sum reads neither count. Triton would compile the kernel again for some values of the true ones.
        n_non_ignore=2,
        sum_non_ignore_weight=2,
        weight_sum=0.0,
        ignore_index=-100,
        lse_square_scale=0.0,
        label_smoothing=float(smoothing),
        reduction="sum",
        softcap=float(cap) if cap else None,
        RETURN_Z_LOSS=False,
        RETURN_TOKEN_ACCURACY=False,
        RETURN_PREDICTED_TOKENS=False,
        BLOCK_SIZE=min(1 << (words - 1).bit_length(), _LONGEST_BLOCK),
        HAS_WEIGHT=False,
        HAS_SOFTCAPPING=bool(cap),
        HAS_GRADIENTS=True,
        num_warps=32,
    )
