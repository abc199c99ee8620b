"""Linear layers with weights in fp32 and passes in bf16, whose weights' gradients come out of the product in fp32.

Autocast has the product write bf16, and then reads and writes each gradient once more to widen it.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from sm_launch.entry_points.hf.devices import autocast_dtype
from sm_launch.entry_points.hf.kernels import agreement
from sm_launch.entry_points.hf.releases import release

_WIDENS = release(torch.__version__) >= (2, 8)


def add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """A sum in fp32 of products in bf16. From torch 2.8 on, a GPU needs no pass of its own for that."""
    if left.device.type == "cpu" or not _WIDENS:
        return (left @ right).float() if total is None else total.add_(left @ right)
    if total is None:
        return torch.mm(left, right, out_dtype=torch.float32)
    return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)


def candidates(model: nn.Module) -> list[nn.Linear]:
    named = [module for name, module in model.named_modules() if ".lora_" not in name]
    plain = [module for module in named if type(module) is nn.Linear and "forward" not in vars(module)]
    return [each for each in plain if _WIDENS and each.weight.requires_grad and each.weight.dtype == torch.float32]


def fault(device: torch.device) -> str | None:
    shapes = ((5, 16), (24, 16), (24,))
    rows, weight, bias = (agreement.numbers(*shape, device=device, seed=seed) for seed, shape in enumerate(shapes))

    def twice(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        first, rows = _Projection.apply(rows, weight, bias)
        return first + _Projection.apply(rows, weight, bias)[0]

    return agreement.fault(
        twice, lambda rows, *weights: 2 * F.linear(rows.float(), *weights), [rows.bfloat16(), weight, bias]
    )


class Projections:
    """Runs a model's linear layers. Those that read one tensor in turn share its cast, and one gradient for it."""

    def __init__(self) -> None:
        # The last layer's input, how often that had been written to, and the rows that the layer passed on.
        self._last: tuple[Tensor, int, Tensor] | None = None

    def forward(self, module: nn.Linear, hidden: Tensor) -> Tensor:
        last, self._last = self._last, None
        # DeepSpeed narrows the weights themselves, and a model may turn autocast off around a layer.
        trains_in_bf16 = torch.is_grad_enabled() and autocast_dtype(hidden.device) == torch.bfloat16
        if module.weight.dtype != torch.float32 or not trains_in_bf16:
            return F.linear(hidden, module.weight, module.bias)
        if last and last[0] is hidden and last[1] == hidden._version:
            rows = last[2]
        else:
            rows = hidden.bfloat16().reshape(-1, module.in_features)
        output, rows = _Projection.apply(rows, module.weight, module.bias)
        self._last = hidden, hidden._version, rows
        return output.view(*hidden.shape[:-1], module.out_features)


class _Projection(torch.autograd.Function):
    """It passes its rows on, so that their next reader's gradient comes here and the product can add to it."""

    @staticmethod
    def forward(ctx: FunctionCtx, rows: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        narrow = weight.bfloat16()
        ctx.save_for_backward(rows, narrow)
        ctx.set_materialize_grads(False)
        return F.linear(rows, narrow, None if bias is None else bias.bfloat16()), rows.view_as(rows)

    @staticmethod
    def backward(ctx: FunctionCtx, slopes: Tensor | None, rows_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        (rows, narrow), (for_rows, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        if slopes is None:
            return rows_grad, None, None
        if for_rows:
            rows_grad = slopes @ narrow if rows_grad is None else rows_grad.addmm_(slopes, narrow)
        return (
            rows_grad if for_rows else None,
            add_product(None, slopes.t(), rows) if for_weight else None,
            slopes.sum(0, dtype=torch.float32) if for_bias else None,
        )
