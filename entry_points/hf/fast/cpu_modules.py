"""Give a decoder's stock modules the forward passes that are quicker on a CPU."""

from __future__ import annotations

import functools

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from transformers.pytorch_utils import Conv1D

from sm_launch.entry_points.hf.fast import cpu_ops
from sm_launch.entry_points.hf.fast.torch_releases import autocast_dtype


def quicken(module: nn.Module) -> None:
    kind = type(module)
    if "forward" in vars(module):
        return
    if kind in (nn.Linear, Conv1D):
        module.forward = functools.partial(_dense, module)
    elif kind is nn.Dropout:
        module.forward = lambda values: cpu_ops.dropout(values, module.p if module.training else 0.0)
    elif kind.__name__ == "NewGELUActivation":
        module.forward = cpu_ops.TanhGelu.apply
    elif hasattr(module, "lora_A") and type(module.base_layer) in (nn.Linear, Conv1D):
        module.forward = functools.partial(_adapted, module)


def _is_exact(hidden: Tensor, *weights: Tensor) -> bool:
    """In 16 bits, the stock code decides where to round."""
    same = all(weight.dtype == hidden.dtype for weight in weights)
    return same and hidden.element_size() >= 4 and not autocast_dtype(hidden.device)


def _dense(module: nn.Module, hidden: Tensor) -> Tensor:
    weight = cpu_ops.weight_of(module)
    if not cpu_ops.suits_onednn(hidden, weight):
        return type(module).forward(module, hidden)
    return cpu_ops.Linear.apply(hidden, weight, module.bias)


def _adapted(module: nn.Module, hidden: Tensor) -> Tensor:
    (name,), base = module.lora_A, module.base_layer
    down, up = module.lora_A[name].weight, module.lora_B[name].weight
    if not _is_exact(hidden, base.weight, down, up) or any(weight.requires_grad for weight in base.parameters()):
        return type(module).forward(module, hidden)
    dropped = module.lora_dropout[name](hidden)
    operands = (cpu_ops.weight_of(base), base.bias, down, up, module.scaling[name])
    return _Adapted.apply(hidden, None if dropped is hidden else dropped, *operands)


class _Adapted(torch.autograd.Function):
    """A frozen dense layer, with its adapter's products added in place, so that only their narrow side is scaled."""

    @staticmethod
    def forward(
        ctx: FunctionCtx,
        hidden: Tensor,
        dropped: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor,
        up: Tensor,
        scaling: float,
    ) -> Tensor:
        inputs = (hidden if dropped is None else dropped).flatten(0, -2)
        narrow = (inputs @ down.t()).mul_(scaling)
        ctx.save_for_backward(inputs, narrow, weight, down, up)
        ctx.scaling, ctx.drops = scaling, dropped is not None
        result = cpu_ops.product(hidden, weight, bias).contiguous()
        result.flatten(0, -2).addmm_(narrow, up.t())
        return result

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, narrow, weight, down, up), rows = ctx.saved_tensors, grad.flatten(0, -2)
        narrow_grad, shape = (rows @ up).mul_(ctx.scaling), (*grad.shape[:-1], inputs.shape[1])
        hidden_grad = dropped_grad = None
        if ctx.needs_input_grad[0]:
            hidden_grad = cpu_ops.product(rows, weight.t())
            if ctx.drops:
                dropped_grad = (narrow_grad @ down).view(shape)
            else:
                hidden_grad.addmm_(narrow_grad, down)
            hidden_grad = hidden_grad.view(shape)
        return hidden_grad, dropped_grad, None, None, narrow_grad.t() @ inputs, rows.t() @ narrow, None
