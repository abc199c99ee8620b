"""Cheaper equivalents of what is slow on a CPU, and the forward passes that give them to a decoder's stock modules."""

from __future__ import annotations

import functools
import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from transformers.pytorch_utils import Conv1D

from sm_launch.entry_points.hf.devices import autocast_dtype

if hasattr(getattr(torch, "compiler", None), "is_compiling"):
    from torch.compiler import is_compiling
else:
    from torch._dynamo import is_compiling

_LEVELS = 1 << 16
_HAS_ONEDNN = torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_IS_AMD = Path("/proc/cpuinfo").is_file() and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()

# On AMD's processors that have AVX-512, MKL, which is torch's choice, is a fifth slower than oneDNN at most shapes.
_MKL_LAGS = (
    _HAS_ONEDNN and _IS_AMD and hasattr(torch.backends, "cpu") and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
# On their older ones, oneDNN is up to a quarter slower at a layer's shapes, and quicker only at a vocabulary's.
_WIDE = 16_384 if _IS_AMD else 1024


def suits_onednn(rows: Tensor, weight: Tensor) -> bool:
    """Elsewhere too, MKL loses up to half its rate where a result is much wider than its input."""
    plain = rows.device.type == "cpu" and rows.dtype == weight.dtype == torch.float32
    wide = weight.is_contiguous() and weight.shape[0] >= max(2 * weight.shape[1], _WIDE)
    large = min(weight.shape) >= 128  # oneDNN prepares a kernel for each new shape.
    quicker = wide or (_MKL_LAGS and large)
    return _HAS_ONEDNN and plain and quicker and rows.numel() > 0 and not autocast_dtype(rows.device)


def product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for where no gradient is recorded."""
    # oneDNN has fast kernels only for a weight that is dense in one order or the other.
    if suits_onednn(rows, weight) and (weight.is_contiguous() or weight.t().is_contiguous()):
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return F.linear(rows, weight, bias)


def apply(module: torch.nn.Module, rows: Tensor) -> Tensor:
    """`module(rows)`, by a quicker way if it is a kind that has one."""
    on_cpu = rows.device.type == "cpu" and not is_compiling()
    if on_cpu and is_plain_linear(module) and suits_onednn(rows, module.weight):
        return Linear.apply(rows, module.weight, module.bias)
    return module(rows)


def weight_of(module: torch.nn.Module) -> Tensor:
    """A dense layer's weight, with a row for each output."""
    return module.weight.t() if type(module) is Conv1D else module.weight


def is_plain_linear(module: torch.nn.Module) -> bool:
    """Whether its weight may be read directly: an adapter or a hook would be passed over."""
    return type(module) is torch.nn.Linear and not (module._forward_hooks or module._forward_pre_hooks)


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return product(rows, weight, bias)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        shape, rows, grad, weight_grad = rows.shape, rows.flatten(0, -2), grad.flatten(0, -2), None
        if needed[1]:  # The gradient gets the weight's memory layout, which saves a copy.
            weight_grad = _outer_products(grad, rows) if weight.is_contiguous() else _outer_products(rows, grad).t()
        return (
            product(grad, weight.t()).view(shape) if needed[0] else None,
            weight_grad,
            grad.sum(0) if needed[2] else None,
        )


def _outer_products(left: Tensor, right: Tensor) -> Tensor:
    """The rows' outer products, added up. oneDNN first copies `left` transposed, which pays only if it is small."""
    return product(left.t(), right.t()) if left.shape[1] < right.shape[1] else left.t() @ right


class TanhGelu(torch.autograd.Function):
    """As x times a sigmoid, which takes a third of a tanh's time. Only the derivative is kept for later."""

    @staticmethod
    def forward(ctx: FunctionCtx, x: Tensor) -> Tensor:
        linear = x.new_tensor(2 * math.sqrt(2 / math.pi))
        cubic = float(linear) * 0.044715
        gate = torch.addcmul(linear, x, x, value=cubic).mul_(x).sigmoid_()
        result = x * gate
        if ctx.needs_input_grad[0]:
            inner = torch.addcmul(linear, x, x, value=3 * cubic).mul_(result)
            ctx.save_for_backward(inner.lerp_(x.new_ones(()), gate))  # gate + (1 - gate) * inner
        return result

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> Tensor:
        return grad * ctx.saved_tensors[0]


def dropout(values: Tensor, probability: float) -> Tensor:
    """`F.dropout`, with 16 random bits for each value, so that one draw of the generator serves four."""
    if is_compiling() or values.device.type != "cpu" or not 1 / _LEVELS < probability < 0.999:
        return F.dropout(values, probability) if probability else values
    dropped = round(probability * _LEVELS)
    count = values.numel()
    # Several times as fast as torch's generator, which still decides the seed, so resuming and recomputing work.
    words = np.random.SFC64(int(torch.randint(1 << 62, ()))).random_raw(count // 4 + 1)
    kept = np.multiply(words.view(np.uint16)[:count] >= dropped, np.float32(_LEVELS / (_LEVELS - dropped)))
    return values * torch.from_numpy(kept).view(values.shape).to(values.dtype)


def quicken(module: nn.Module) -> None:
    kind = type(module)
    if "forward" in vars(module):
        return
    if kind in (nn.Linear, Conv1D):
        module.forward = functools.partial(_dense, module)
    elif kind is nn.Dropout:
        module.forward = lambda values: dropout(values, module.p if module.training else 0.0)
    elif kind.__name__ == "NewGELUActivation":
        module.forward = TanhGelu.apply
    elif hasattr(module, "lora_A") and type(module.base_layer) in (nn.Linear, Conv1D):
        module.forward = functools.partial(_adapted, module)


def _is_exact(hidden: Tensor, *weights: Tensor) -> bool:
    """In 16 bits, the stock code decides where to round."""
    same = all(weight.dtype == hidden.dtype for weight in weights)
    return same and hidden.element_size() >= 4 and not autocast_dtype(hidden.device)


def _dense(module: nn.Module, hidden: Tensor) -> Tensor:
    weight = weight_of(module)
    if not suits_onednn(hidden, weight):
        return type(module).forward(module, hidden)
    return Linear.apply(hidden, weight, module.bias)


def _adapted(module: nn.Module, hidden: Tensor) -> Tensor:
    (name,), base = module.lora_A, module.base_layer
    down, up = module.lora_A[name].weight, module.lora_B[name].weight
    if not _is_exact(hidden, base.weight, down, up) or any(weight.requires_grad for weight in base.parameters()):
        return type(module).forward(module, hidden)
    dropped = module.lora_dropout[name](hidden)
    operands = (weight_of(base), base.bias, down, up, module.scaling[name])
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
        result = product(hidden, weight, bias).contiguous()
        result.flatten(0, -2).addmm_(narrow, up.t())
        return result

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, narrow, weight, down, up), rows = ctx.saved_tensors, grad.flatten(0, -2)
        narrow_grad, shape = (rows @ up).mul_(ctx.scaling), (*grad.shape[:-1], inputs.shape[1])
        hidden_grad = dropped_grad = None
        if ctx.needs_input_grad[0]:
            hidden_grad = product(rows, weight.t())
            if ctx.drops:
                dropped_grad = (narrow_grad @ down).view(shape)
            else:
                hidden_grad.addmm_(narrow_grad, down)
            hidden_grad = hidden_grad.view(shape)
        return hidden_grad, dropped_grad, None, None, narrow_grad.t() @ inputs, rows.t() @ narrow, None
