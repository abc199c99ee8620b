"""Cheaper equivalents of what is slow on a CPU, in a layer and in the optimizer's step, which waits for memory."""

from __future__ import annotations

import math
import mmap
from pathlib import Path
from typing import Any, Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.optim.adamw import adamw
from transformers.pytorch_utils import Conv1D

_LEVELS = 1 << 16
_HAS_ONEDNN = torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")

# On AMD's processors that have AVX-512, MKL, which is torch's choice, is a fifth slower than oneDNN at most shapes.
_MKL_LAGS = (
    _HAS_ONEDNN
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and Path("/proc/cpuinfo").is_file()
    and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
)
# Gathering and scattering a row costs about as much as updating two in place.
_SPARSE_UP_TO = 0.3


def _suits_onednn(rows: Tensor, weight: Tensor) -> bool:
    """Elsewhere too, MKL loses up to half its rate where a result is much wider than its input."""
    plain = rows.device.type == "cpu" and rows.dtype == weight.dtype == torch.float32
    wide = weight.is_contiguous() and weight.shape[0] >= max(2 * weight.shape[1], 1024)
    large = min(weight.shape) >= 128  # oneDNN prepares a kernel for each new shape.
    quicker = wide or (_MKL_LAGS and large)
    return _HAS_ONEDNN and plain and quicker and rows.numel() > 0 and not torch.is_autocast_enabled("cpu")


def product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for where no gradient is recorded."""
    # oneDNN has fast kernels only for a weight that is dense in one order or the other.
    if _suits_onednn(rows, weight) and (weight.is_contiguous() or weight.t().is_contiguous()):
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return F.linear(rows, weight, bias)


def apply(module: torch.nn.Module, rows: Tensor) -> Tensor:
    """`module(rows)`, by a quicker way if it is a kind that has one."""
    on_cpu = rows.device.type == "cpu" and not torch.compiler.is_compiling()
    if type(module).__name__ == "NewGELUActivation":  # The stock module takes eight passes over memory.
        return _TanhGelu.apply(rows) if on_cpu else F.gelu(rows, approximate="tanh")
    if on_cpu and (is_plain_linear(module) or _is_plain(module, Conv1D)):
        weight = module.weight.t() if type(module) is Conv1D else module.weight
        if _suits_onednn(rows, weight):
            return _Linear.apply(rows, weight, module.bias)
    return module(rows)


def is_plain_linear(module: torch.nn.Module) -> bool:
    return _is_plain(module, torch.nn.Linear)


def _is_plain(module: torch.nn.Module, kind: type[torch.nn.Module]) -> bool:
    """Whether its weight may be read directly: an adapter or a hook would be passed over."""
    return type(module) is kind and not (module._forward_hooks or module._forward_pre_hooks)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return product(rows, weight, bias)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        weight_grad = None
        if needed[1]:  # The gradient gets the weight's memory layout, which saves a copy.
            weight_grad = _outer_products(grad, rows) if weight.is_contiguous() else _outer_products(rows, grad).t()
        return product(grad, weight.t()) if needed[0] else None, weight_grad, grad.sum(0) if needed[2] else None


def _outer_products(left: Tensor, right: Tensor) -> Tensor:
    """The rows' outer products, added up. oneDNN first copies `left` transposed, which pays only if it is small."""
    return product(left.t(), right.t()) if left.shape[1] < right.shape[1] else left.t() @ right


class _TanhGelu(torch.autograd.Function):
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
    if torch.compiler.is_compiling() or values.device.type != "cpu" or not 1 / _LEVELS < probability < 0.999:
        return F.dropout(values, probability) if probability else values
    dropped = round(probability * _LEVELS)
    count = values.numel()
    # Several times as fast as torch's generator, which still decides the seed, so resuming and recomputing work.
    words = np.random.SFC64(int(torch.randint(1 << 62, ()))).random_raw(count // 4 + 1)
    kept = np.multiply(words.view(np.uint16)[:count] >= dropped, np.float32(_LEVELS / (_LEVELS - dropped)))
    return values * torch.from_numpy(kept).view(values.shape).to(values.dtype)


class TiedLookup(torch.autograd.Function):
    """Rows of an embedding table, and the table itself for the one projection that shares it.

    Autograd would give the look-up a gradient of the table's size, nearly all zeros, and add it to the
    projection's. Here the few rows are added straight into that one.
    """

    @staticmethod
    def forward(ctx: FunctionCtx, table: Tensor, ids: Tensor, padding_id: int | None) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(ids)
        ctx.padding_id = padding_id
        return table.index_select(0, ids), table.view_as(table)

    @staticmethod
    def backward(ctx: FunctionCtx, rows_grad: Tensor, table_grad: Tensor) -> tuple[Tensor, None, None]:
        (ids,) = ctx.saved_tensors
        if ctx.padding_id is not None:
            rows_grad = rows_grad.masked_fill((ids == ctx.padding_id)[:, None], 0)
        return table_grad.index_add_(0, ids, rows_grad), None, None


class LeanAdamW(torch.optim.AdamW):
    """Fused AdamW, with the stock state, that also takes a word table's gradient as a few rows.

    A row that has never had a gradient has no momentum, so the dense step would only decay it.
    """

    def __init__(self, groups: Iterable[object], **keywords: object) -> None:
        super().__init__(groups, **keywords)
        self._moving: dict[torch.Tensor, torch.Tensor] = {}

    def clip(self, weights: Iterable[torch.Tensor], max_norm: float) -> torch.Tensor:
        """`clip_grad_norm_`, except that the next step divides the gradients as it reads them."""
        squares = []
        for weight in weights:
            if weight.grad is not None:
                if weight.grad.is_sparse:
                    weight.grad = weight.grad.coalesce()
                numbers = (weight.grad.values() if weight.grad.is_sparse else weight.grad).flatten()
                squares += [part.dot(part) for part in numbers.split(1 << 20)]  # A longer sum would round badly.
        norm = torch.stack(squares).sum().sqrt()
        # The fused kernel divides the gradients by this attribute.
        self.grad_scale = None if norm <= max_norm else ((norm + 1e-6) / max_norm).float()
        return norm

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None and weight.grad.is_sparse:
                    self._step_rows(weight, group)
        super().step()
        self.grad_scale = None

    def _step_rows(self, table: torch.Tensor, group: dict[str, Any]) -> None:
        """Update the rows that move and take the gradient away, or make it dense if most of them do."""
        gradient, state = table.grad.coalesce(), self.state[table]
        ids = gradient.indices()[0]
        if not state:
            state.update(step=torch.zeros(()), exp_avg=_untouched_zeros(table), exp_avg_sq=_untouched_zeros(table))
            self._moving[table] = torch.zeros(len(table), dtype=torch.bool)
        elif table not in self._moving:  # The state came from a checkpoint.
            self._moving[table] = state["exp_avg"].any(1) | state["exp_avg_sq"].any(1)
        self._moving[table][ids[gradient.values().any(1)]] = True
        moving = self._moving[table].nonzero()[:, 0]
        if len(moving) > _SPARSE_UP_TO * len(table):
            table.grad = torch.zeros_like(table).index_copy_(0, ids, gradient.values())
            return

        table.grad = None
        wholes = (table, state["exp_avg"], state["exp_avg_sq"])
        rows, mean, square = (whole.index_select(0, moving) for whole in wholes)
        given = self._moving[table][ids]
        row_grads = torch.zeros_like(rows).index_copy_(
            0, torch.searchsorted(moving, ids[given]), gradient.values()[given]
        )
        settings = {name: group[name] for name in ("lr", "eps", "weight_decay", "amsgrad", "maximize", "fused")}
        settings.update(zip(("beta1", "beta2"), group["betas"]), grad_scale=getattr(self, "grad_scale", None))
        adamw([rows], [row_grads], [mean], [square], [], [state["step"]], **settings)
        if group["weight_decay"]:
            table.mul_(1 - group["lr"] * group["weight_decay"])
        for whole, part in zip(wholes, (rows, mean, square)):
            whole.index_copy_(0, moving, part)


def _untouched_zeros(like: torch.Tensor) -> torch.Tensor:
    """Takes memory only where it is written to. The heap's would be cleared, or mapped a huge page at a time."""
    pages = mmap.mmap(-1, like.numel() * like.element_size(), flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=like.dtype).view(like.shape)
