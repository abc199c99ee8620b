"""Linear layers with weights in fp32 and passes in bf16, whose weights' gradients come out of the product in fp32.

Autocast has the product write bf16, and then reads and writes each gradient once more to widen it.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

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


def autocasts_to_bf16(device: torch.device) -> bool:
    kind = "cpu" if device.type == "cpu" else "cuda"
    return bool(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.bfloat16)


def candidates(model: nn.Module) -> list[nn.Linear]:
    named = [module for name, module in model.named_modules() if ".lora_" not in name]
    plain = [module for module in named if type(module) is nn.Linear and "forward" not in vars(module)]
    return [each for each in plain if _WIDENS and each.weight.requires_grad and each.weight.dtype == torch.float32]


def fault(device: torch.device) -> str | None:
    shapes = ((5, 16), (24, 16), (24,))
    rows, weight, bias = (agreement.numbers(*shape, device=device, seed=seed) for seed, shape in enumerate(shapes))
    return agreement.fault(
        _Projection.apply, lambda rows, *weights: F.linear(rows.float(), *weights), [rows.bfloat16(), weight, bias]
    )


def forward(module: nn.Linear, hidden: Tensor) -> Tensor:
    # DeepSpeed narrows the weights themselves, and a model may turn autocast off around a layer.
    if module.weight.dtype != torch.float32 or not autocasts_to_bf16(hidden.device):
        return F.linear(hidden, module.weight, module.bias)
    output = _Projection.apply(hidden.bfloat16().reshape(-1, module.in_features), module.weight, module.bias)
    return output.view(*hidden.shape[:-1], module.out_features)


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        narrow = weight.bfloat16()
        ctx.save_for_backward(rows, narrow)
        return F.linear(rows, narrow, None if bias is None else bias.bfloat16())

    @staticmethod
    def backward(ctx: FunctionCtx, slopes: Tensor) -> tuple[Tensor | None, ...]:
        (rows, narrow), (for_rows, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            slopes @ narrow if for_rows else None,
            add_product(None, slopes.t(), rows) if for_weight else None,
            slopes.sum(0, dtype=torch.float32) if for_bias else None,
        )
