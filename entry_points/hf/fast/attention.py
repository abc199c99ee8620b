"""Attention over packed examples. No example attends to another.

Each method is made once for a batch, and called in each layer with tensors of (rows, heads, head size) and settings.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from sm_launch.entry_points.hf.dataset.batches import Packing
from sm_launch.entry_points.hf.fast.cpu_ops import dropout
from sm_launch.entry_points.hf.kernels import flash
from sm_launch.entry_points.hf.kernels.flash import Settings

# Up to this many tokens, the masked-out arithmetic between neighbours costs less than a call for each of them.
_BLOCK_TOKENS = 64
# Past this, a block's weights no longer fit the cache, and the kernel that never stores them wins.
_FUSED_TOKENS = 384


def method_for(device: torch.device) -> type[InBlocks | VariableLength]:
    # A CPU pays for arithmetic, and a GPU for each kernel that it starts.
    return InBlocks if device.type == "cpu" else VariableLength


class InBlocks:
    """Attends within each long example alone, and within short neighbours together under a mask."""

    def __init__(self, queries: Packing, keys: Packing) -> None:
        self._queries, self._keys = queries, keys
        self._query_rows: list[int] = []
        self._key_rows: list[int] = []
        for query_count, key_count in zip(queries.counts, keys.counts):
            if not self._key_rows or self._key_rows[-1] + key_count > _BLOCK_TOKENS:
                self._query_rows.append(0)
                self._key_rows.append(0)
            self._query_rows[-1] += query_count
            self._key_rows[-1] += key_count
        self._masks: dict[tuple[bool, int | None], list[Tensor]] = {}

    def _masks_for(self, settings: Settings) -> list[Tensor]:
        if (settings.causal, settings.window) not in self._masks:
            masks = self._masks[settings.causal, settings.window] = []
            width = self._keys.width
            for queries, keys in zip(
                self._queries.places.split(self._query_rows), self._keys.places.split(self._key_rows)
            ):
                visible = queries[:, None] // width == keys // width
                if settings.causal:
                    visible &= _in_reach(queries, keys, settings.window)
                masks.append(torch.zeros(visible.shape).masked_fill_(~visible, -torch.inf))
        return self._masks[settings.causal, settings.window]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, settings: Settings) -> Tensor:
        shared, (_, heads, size) = key.shape[1], query.shape
        group, contexts = heads // shared, []
        blocks = zip(query.split(self._query_rows), key.split(self._key_rows), value.split(self._key_rows))
        for block, hidden in zip(blocks, self._masks_for(settings)):
            q, k, v = (rows.transpose(0, 1) for rows in block)
            count, mask = len(hidden), hidden.to(q.dtype)
            if group > 1:  # Heads that share keys count as more queries of one head.
                q, mask = q.reshape(shared, group * count, size), mask.repeat(group, 1)
            if settings.cap:
                context = _capped(q, k, v, mask, settings)
            elif k.shape[1] > _FUSED_TOKENS and count and not settings.dropout:
                context = F.scaled_dot_product_attention(
                    _rescaled(q, settings)[None], k[None], v[None], attn_mask=mask
                )[0]
            else:
                weights = torch.baddbmm(mask, q, k.transpose(1, 2), alpha=settings.scale or size**-0.5).softmax(-1)
                context = torch.bmm(dropout(weights, settings.dropout), v)
            contexts.append(context.reshape(heads, count, v.shape[-1]).transpose(0, 1))
        return torch.cat(contexts)


class PaddedTogether:
    """Pads the batch again, only for attention."""

    def __init__(self, queries: Packing, keys: Packing) -> None:
        self._queries, self._keys = queries, keys

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, settings: Settings) -> Tensor:
        k, v = (self._keys.pad(_for_each_head(rows, query)).transpose(1, 2) for rows in (key, value))
        q, width = self._queries.pad(query).transpose(1, 2), self._keys.width
        # Padding is on the right, where a causal query never looks. With no mask, the fastest kernel may run.
        visible = None
        if not settings.causal:
            visible = torch.arange(width, device=q.device) < self._keys.starts.diff()[:, None, None, None]
        elif settings.cap or (settings.window or width) < width:
            columns = torch.arange(width, device=q.device)
            visible = _in_reach(columns, columns, settings.window)
        if settings.cap and visible is not None:
            context = _capped(q, k, v, q.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf), settings)
        else:
            context = F.scaled_dot_product_attention(
                _rescaled(q, settings), k, v, attn_mask=visible, dropout_p=settings.dropout, is_causal=visible is None
            )
        return self._queries.pack(context.transpose(1, 2))


class VariableLength(PaddedTogether):
    """A flash kernel that reads the packed rows as they lie, wherever there is one for the case."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, settings: Settings) -> Tensor:
        # Those kernels need every row to be a query.
        suits = self._queries is self._keys and query.shape[-1] == value.shape[-1]
        kernel = flash.kernel_for(query.device, value.dtype, value.shape[-1], settings.needs) if suits else None
        if kernel is None:
            return super().__call__(query, key, value, settings)
        return kernel(query, key, value, self._keys.starts, max(self._keys.counts), settings)


def _in_reach(queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    """Which keys each causal query sees, given their positions."""
    visible = queries[:, None] >= keys
    return visible & (queries[:, None] - window < keys) if window else visible


def _rescaled(query: Tensor, settings: Settings) -> Tensor:
    """For a kernel that divides by the root of the head's size. Before torch 2.1 it can be told nothing else."""
    factor = settings.scale * query.shape[-1] ** 0.5 if settings.scale else 1.0
    return query if abs(factor - 1) < 1e-9 else query * factor


def _capped(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, settings: Settings) -> Tensor:
    assert settings.cap
    scores = (query * ((settings.scale or query.shape[-1] ** -0.5) / settings.cap)) @ key.mT
    weights = torch.add(mask, scores.tanh(), alpha=settings.cap).softmax(-1).to(value.dtype)
    return dropout(weights, settings.dropout) @ value


def _for_each_head(rows: Tensor, query: Tensor) -> Tensor:
    """Keys or values that a group of heads shares, repeated for each of them."""
    group = query.shape[1] // rows.shape[1]
    return rows if group == 1 else rows.repeat_interleave(group, 1)
