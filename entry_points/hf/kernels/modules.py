"""Quicker `forward`s for a model's norms, gated MLPs and LoRA adapters.

No family is named here. A module's parts suggest what it may compute, and it gets the first of those forms that agrees
with its own code. That code runs on a shallow copy with made-up weights, so the real ones may be sharded or quantized.
"""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
from typing import Callable, Iterator, NamedTuple, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sm_launch.entry_points.hf.devices import autocast_dtype
from sm_launch.entry_points.hf.kernels import agreement

# The rows of a check in fp32 have these sizes: a norm's epsilon shows in the smallest, and a clamp in the largest.
_SIZES = (1e-3, 0.03, 1.0, 1.0, 4.0, 30.0)
_WIDTH = 32


class Form(NamedTuple):
    """Something that a module may compute."""

    forward: Callable[[nn.Module, Tensor], Tensor]
    width: int
    # The shapes of the made-up weights, and what stands in for the module's parts given such weights.
    shapes: Sequence[tuple[int, ...]]
    parts: Callable[..., dict[str, object]]
    # This is for weights that autocast does not narrow.
    weight_type: torch.dtype | None = None

    def fault(self, module: nn.Module, device: torch.device, dtype: torch.dtype) -> str | None:
        # A dropout that the form lacks has to show, however rare it is.
        dropouts = {
            name: nn.Dropout() for name, part in module.named_children() if isinstance(part, nn.Dropout) and part.p
        }

        def run(forward: Callable[[nn.Module, Tensor], Tensor], hidden: Tensor, *weights: Tensor) -> Tensor:
            twin = copy.copy(module)
            vars(twin).update(self.parts(*weights), training=True, **dropouts)
            return forward(twin, hidden)

        ours, stock = functools.partial(run, self.forward), functools.partial(run, type(module).forward)
        hidden = agreement.numbers(1, len(_SIZES), self.width, device=device)
        weights = [agreement.numbers(*shape, device=device, seed=seed) for seed, shape in enumerate(self.shapes, 1)]
        # A matrix is given flat, so that its gradient is judged as a whole and not by row.
        weights = [each if each.dim() == 1 else each.flatten() / each.shape[1] ** 0.5 for each in weights]
        in_fp32 = [hidden * torch.tensor(_SIZES, device=device)[:, None], *weights]
        as_trained = [hidden.to(dtype), *(each.to(self.weight_type or dtype) for each in weights)]
        return agreement.fault(ours, stock, in_fp32) or agreement.fault(ours, stock, as_trained)


class _Linear:
    def __init__(self, flat_weight: Tensor, inputs: int) -> None:
        self.weight = flat_weight.view(-1, inputs)

    def __call__(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.weight)


def _takes_one_input(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def norm_forms(module: nn.Module) -> Iterator[Form]:
    """RMSNorm, whose weight is either the factor or, as in Gemma, the factor less 1."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(eps, float) or isinstance(module, nn.LayerNorm) or not _takes_one_input(module):
        return
    if [name for name, _ in module.named_parameters()] != ["weight"]:
        return
    shape = getattr(module.weight, "ds_shape", module.weight.shape)
    if len(shape) == 1:
        for offset in (0.0, 1.0):
            forward = functools.partial(_rms_norm, eps=eps, offset=offset)
            yield Form(forward, shape[0], [tuple(shape)], lambda weight: {"weight": weight}, module.weight.dtype)


def _rms_norm(module: nn.Module, hidden: Tensor, eps: float, offset: float) -> Tensor:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    # Otherwise each projection that reads the output casts it for itself, and keeps its copy for the backward pass.
    hidden = hidden.bfloat16() if autocast_dtype(hidden.device) == torch.bfloat16 else hidden
    # In place, the kernel would overwrite a gradient that a residual connection may share.
    return LigerRMSNormFunction.apply(hidden, module.weight, eps, offset, "gemma" if offset else "llama", False)


def mlp_forms(module: nn.Module) -> Iterator[Form]:
    """down(activation(gate(x)) * up(x)) with SiLU or GELU. One projection may give both `gate` and `up`."""
    linear = {name: part for name, part in module.named_children() if hasattr(part, "in_features")}
    if len(linear) not in (2, 3) or not _takes_one_input(module):
        return
    for down, *others in itertools.permutations(linear):
        inner, outer = linear[down].in_features, linear[down].out_features
        outputs = inner if len(others) == 2 else 2 * inner
        if any((linear[name].in_features, linear[name].out_features) != (outer, outputs) for name in others):
            continue
        names, inputs = (down, *others), (inner, *[_WIDTH] * len(others))
        shapes = [(_WIDTH, inner), *[(outputs, _WIDTH)] * len(others)]
        for product in (_silu_product, _gelu_product):
            forward = functools.partial(_gated_mlp, product=product, down=down, others=others)
            yield Form(forward, _WIDTH, shapes, functools.partial(_projections, names, inputs))


def _projections(names: Sequence[str], inputs: Sequence[int], *weights: Tensor) -> dict[str, object]:
    return {name: _Linear(weight, count) for name, weight, count in zip(names, weights, inputs)}


def _gated_mlp(
    module: nn.Module, hidden: Tensor, product: Callable[[Tensor, Tensor], Tensor], down: str, others: Sequence[str]
) -> Tensor:
    projected = [getattr(module, name)(hidden) for name in others]
    if len(projected) == 1:
        # The kernel's backward pass writes over both halves, so each needs memory of its own.
        projected = [half.clone(memory_format=torch.contiguous_format) for half in projected[0].chunk(2, -1)]
    return getattr(module, down)(product(*projected))


def _silu_product(gate: Tensor, up: Tensor) -> Tensor:
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return LigerSiLUMulFunction.apply(gate, up)


def _gelu_product(gate: Tensor, up: Tensor) -> Tensor:
    from liger_kernel.ops.geglu import LigerGELUMulFunction

    return LigerGELUMulFunction.apply(gate, up)


def adapter_forms(module: nn.Module) -> Iterator[Form]:
    """peft's LoRA."""
    if len(getattr(module, "lora_A", ())) != 1:
        return
    (name,) = module.lora_A

    def parts(base: Tensor, down: Tensor, up: Tensor) -> dict[str, object]:
        return {
            "base_layer": _Linear(base, _WIDTH),
            "lora_A": {name: _Linear(down, _WIDTH)},
            "lora_B": {name: _Linear(up, 8)},
            "lora_dropout": {name: nn.Identity()},
        }

    yield Form(functools.partial(_adapted, name=name), _WIDTH, [(24, _WIDTH), (8, _WIDTH), (24, 8)], parts)


def _adapted(module: nn.Module, hidden: Tensor, name: str) -> Tensor:
    """peft casts the input to fp32 and back, and passes over the output twice more to scale it and to add it."""
    if hasattr(module.lora_A[name].weight, "ds_id"):  # Under ZeRO 3 a weight is whole only while its own module runs.
        return type(module).forward(module, hidden)
    rows = hidden.flatten(0, -2)
    output = module.base_layer(rows)
    down, up = (part[name].weight.to(output.dtype) for part in (module.lora_A, module.lora_B))
    low = F.linear(module.lora_dropout[name](rows).to(output.dtype), down)
    # Another kind of layer, such as a quantized one, may return a view that must not be written to.
    add = output.addmm_ if type(module.base_layer) is nn.Linear else output.addmm
    return add(low, up.t(), alpha=module.scaling[name]).view(*hidden.shape[:-1], len(up))
