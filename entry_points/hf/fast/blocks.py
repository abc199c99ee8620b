"""One transformer layer over packed rows, made of the stock layer's own modules."""

from __future__ import annotations

from typing import Callable, NamedTuple, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from sm_launch.entry_points.hf.fast import cpu_ops
from sm_launch.entry_points.hf.model.families import Layer, find, find_all


class BeforeAttention(NamedTuple):
    """The parts before attention, found ahead so that torch.compile sees every layer as the same function."""

    norm: list[Callable | float]
    projections: list[torch.nn.Module]


class AfterAttention(NamedTuple):
    norm_first: bool
    after_attention: list[Callable | float]
    attention_norm: torch.nn.Module
    feed_forward: list[Callable | float]
    gate: list[Callable | float]
    after_feed_forward: list[Callable | float]
    feed_forward_norm: torch.nn.Module


class Rows(NamedTuple):
    """What a layer has to know of the batch."""

    attend: Callable[..., Tensor]
    heads: int
    # The cosines and sines of each row's position, in a family that rotates queries and keys.
    rotation: tuple[Tensor, Tensor] | None
    # The rows whose outputs are read, or None for all. Of the others, keys and values are all that is needed.
    outputs: Tensor | None = None
    few_outputs: bool = False


def apply_all(parts: Sequence[Callable | float], hidden: Tensor) -> Tensor:
    """Apply each part in turn. A number stands for dropout with that probability."""
    for part in parts:
        hidden = cpu_ops.dropout(hidden, part) if isinstance(part, float) else cpu_ops.apply(part, hidden)
    return hidden


def before_attention(parts: BeforeAttention, hidden: Tensor, outputs: Tensor | None) -> Sequence[Tensor]:
    hidden = apply_all(parts.norm, hidden)
    if len(parts.projections) == 1:
        query, key, value = apply_all(parts.projections, hidden).chunk(3, 1)
        return _select(query, outputs), key, value
    query, key, value = parts.projections
    return cpu_ops.apply(query, _select(hidden, outputs)), cpu_ops.apply(key, hidden), cpu_ops.apply(value, hidden)


def after_attention(parts: AfterAttention, hidden: Tensor, context: Tensor) -> Tensor:
    hidden = hidden + apply_all(parts.after_attention, context)
    if parts.norm_first:
        inputs = parts.feed_forward_norm(hidden)
    else:
        inputs = hidden = parts.attention_norm(hidden)
    inner = apply_all(parts.feed_forward, inputs)
    if parts.gate:
        inner = inner * apply_all(parts.gate, inputs)
    hidden = hidden + apply_all(parts.after_feed_forward, inner)
    return hidden if parts.norm_first else parts.feed_forward_norm(hidden)


class Blocks:
    """Runs a layer. `wrap` may compile its dense halves; attention, whose shapes never repeat, stays outside."""

    def __init__(self, names: Layer, wrap: Callable[[Callable], Callable]) -> None:
        self._names = names
        self._before, self._after = wrap(before_attention), wrap(after_attention)

    def __call__(self, layer: torch.nn.Module, hidden: Tensor, rows: Rows) -> Tensor:
        before, after = self._parts(layer)
        probability = find(layer, self._names.attention_dropout)
        if rows.few_outputs and not rows.rotation and all(map(cpu_ops.is_plain_linear, before.projections)):
            context = _attend_unprojected(before, hidden, rows, probability)
        else:
            query, key, value = self._before(before, hidden, rows.outputs)
            size = query.shape[1] // rows.heads
            query, key, value = (each.unflatten(1, (each.shape[1] // size, size)) for each in (query, key, value))
            if rows.rotation:
                key = _rotate(key, *rows.rotation)
                query = _rotate(query, *(_select(each, rows.outputs) for each in rows.rotation))
            context = rows.attend(query, key, value, probability)
        return self._after(after, _select(hidden, rows.outputs), context.flatten(1))

    def _parts(self, layer: torch.nn.Module) -> tuple[BeforeAttention, AfterAttention]:
        names = self._names
        first = find(layer, names.norm_first) if isinstance(names.norm_first, str) else names.norm_first
        attention_norm = find(layer, names.attention_norm)
        return BeforeAttention(
            [attention_norm] if first else [], find_all(layer, names.query_key_value)
        ), AfterAttention(
            first,
            find_all(layer, names.after_attention),
            attention_norm,
            find_all(layer, names.feed_forward),
            find_all(layer, names.gate),
            find_all(layer, names.after_feed_forward),
            find(layer, names.feed_forward_norm),
        )


def _attend_unprojected(parts: BeforeAttention, hidden: Tensor, rows: Rows, probability: float) -> Tensor:
    """With few queries, project them and their results instead of every token's key and value: q(Wx) = (qW)x."""

    def by_head(linear: torch.nn.Linear) -> tuple[Tensor, Tensor]:
        bias = linear.weight.new_zeros(len(linear.weight)) if linear.bias is None else linear.bias
        return linear.weight.unflatten(0, (rows.heads, -1)), bias.view(rows.heads, -1, 1)

    hidden = apply_all(parts.norm, hidden)
    (key_weight, key_bias), (value_weight, value_bias) = map(by_head, parts.projections[1:])
    size, width = key_weight.shape[1:]
    query = parts.projections[0](_select(hidden, rows.outputs)).unflatten(1, (rows.heads, size)).transpose(0, 1)
    query = query * ((width + 1) / size) ** 0.5  # Attention scales by the width that it sees.
    # A last column of ones carries the biases.
    query = torch.cat([query @ key_weight, query @ key_bias], 2).transpose(0, 1)
    tokens = F.pad(hidden, (0, 1), value=1.0)[:, None]
    mixed, total = rows.attend(query, tokens, tokens, probability).transpose(0, 1).split(width, 2)
    return torch.baddbmm(total * value_bias.mT, mixed, value_weight.mT).transpose(0, 1)


def _select(rows: Tensor, chosen: Tensor | None) -> Tensor:
    return rows if chosen is None else rows.index_select(0, chosen)


def _rotate(rows: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    first, second = rows.chunk(2, -1)
    return torch.addcmul(rows * cosines, torch.cat([-second, first], -1), sines).to(rows.dtype)
