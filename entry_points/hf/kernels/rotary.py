"""Liger's rotary embedding, in place of the function that a model's attention finds in its own file."""

from __future__ import annotations

import functools
import inspect
from typing import Callable

import torch
from torch import Tensor, nn

from sm_launch.entry_points.hf.kernels import agreement

FUNCTION = "apply_rotary_pos_emb"
Rotate = Callable[..., "tuple[Tensor, Tensor]"]


def namespaces(model: nn.Module) -> list[dict[str, Rotate]]:
    """The globals of each file in which a module of this model calls that function."""
    found = {}
    for kind in {type(module) for module in model.modules()}:
        forward = inspect.unwrap(kind.forward)
        if inspect.isfunction(forward) and FUNCTION in forward.__code__.co_names and FUNCTION in forward.__globals__:
            found[forward.__module__] = forward.__globals__
    return list(found.values())


def fault(stock: Rotate, device: torch.device, dtype: torch.dtype, head_size: int, turned: int) -> str | None:
    """The check, for heads of which the first `turned` numbers are rotated."""
    angles = agreement.numbers(2, 5, turned // 2, device=device).repeat(1, 1, 2)

    def run(rotate: Rotate, query: Tensor, key: Tensor) -> Tensor:
        return torch.cat(rotate(query.transpose(1, 2), key.transpose(1, 2), angles.cos(), angles.sin()), 1)

    for each in (torch.float32, dtype):
        inputs = [agreement.numbers(2, 5, heads, head_size, device=device, dtype=each, seed=heads) for heads in (6, 2)]
        if found := agreement.fault(functools.partial(run, _liger), functools.partial(run, stock), inputs):
            return found
    return None


def replacement(stock: Rotate, device: torch.device, in_part: bool) -> Rotate:
    """A function that leaves to `stock` every call of another kind than those that were checked."""

    def rotate(*tensors: Tensor, **keywords: object) -> tuple[Tensor, Tensor]:
        if keywords or len(tensors) != 4:
            return stock(*tensors, **keywords)
        query, key, cosines, _ = tensors
        is_usual = query.dim() == key.dim() == 4 and cosines.dim() == 3 and query.shape[2:] == key.shape[2:]
        fits = is_usual and cosines.shape[1] == query.shape[2] and (in_part or cosines.shape[2] == query.shape[3])
        return (_liger if fits and query.device.type == device.type else stock)(*tensors)

    return rotate


def _liger(query: Tensor, key: Tensor, cosines: Tensor, sines: Tensor) -> tuple[Tensor, Tensor]:
    # Liger's usual function writes over its inputs, which the model may read again.
    from liger_kernel.ops.rope import LigerStridedRopeFunction

    # This one wants a single row of tokens.
    heads = (each.transpose(1, 2).flatten(0, 1)[None] for each in (query, key))
    tables = (each.expand(len(query), -1, -1).flatten(0, 1) for each in (cosines, sines))
    turned = LigerStridedRopeFunction.apply(*heads, *tables, cosines.shape[-1], 1)
    query, key = (each.view(len(query), -1, *each.shape[2:]).transpose(1, 2) for each in turned)
    return query, key
