"""Attention over packed examples. No example attends to another.

Each method is made once for a batch, and called in each layer with tensors of (rows, heads, head size) and dropout's
probability.
"""

from __future__ import annotations

import functools
import inspect
from typing import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from sm_launch.entry_points.hf.fast.cpu_ops import dropout
from sm_launch.entry_points.hf.fast.packed_rows import Packing

# Up to this many tokens, the masked-out arithmetic between neighbours costs less than a call for each of them.
_BLOCK_TOKENS = 64
# Past this, a block's weights no longer fit the cache, and the kernel that never stores them wins.
_FUSED_TOKENS = 384


def method_for(device: torch.device) -> type[InBlocks | VariableLength]:
    # A CPU pays for arithmetic, and a GPU for each kernel that it starts.
    return InBlocks if device.type == "cpu" else VariableLength


class InBlocks:
    """Attends within each long example alone, and within short neighbours together under a mask."""

    def __init__(self, queries: Packing, keys: Packing, causal: bool) -> None:
        self._query_rows: list[int] = []
        self._key_rows: list[int] = []
        for query_count, key_count in zip(queries.counts, keys.counts):
            if not self._key_rows or self._key_rows[-1] + key_count > _BLOCK_TOKENS:
                self._query_rows.append(0)
                self._key_rows.append(0)
            self._query_rows[-1] += query_count
            self._key_rows[-1] += key_count
        self._masks = []
        for query_examples, query_columns, key_examples, key_columns in zip(
            queries.examples.split(self._query_rows),
            queries.columns.split(self._query_rows),
            keys.examples.split(self._key_rows),
            keys.columns.split(self._key_rows),
        ):
            hidden = query_examples[:, None] != key_examples
            if causal:
                hidden |= query_columns[:, None] < key_columns
            self._masks.append(torch.zeros(hidden.shape).masked_fill_(hidden, -torch.inf))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, probability: float) -> Tensor:
        shared, (_, heads, size) = key.shape[1], query.shape
        group, contexts = heads // shared, []
        blocks = zip(query.split(self._query_rows), key.split(self._key_rows), value.split(self._key_rows))
        for block, hidden in zip(blocks, self._masks):
            q, k, v = (rows.transpose(0, 1) for rows in block)
            count, mask = len(hidden), hidden.to(q.dtype)
            if group > 1:  # Heads that share keys count as more queries of one head.
                q, mask = q.reshape(shared, group * count, size), mask.repeat(group, 1)
            if k.shape[1] > _FUSED_TOKENS and count and not probability:
                context = F.scaled_dot_product_attention(q[None], k[None], v[None], attn_mask=mask)[0]
            else:
                weights = torch.baddbmm(mask, q, k.transpose(1, 2), alpha=size**-0.5).softmax(-1)
                context = torch.bmm(dropout(weights, probability), v)
            contexts.append(context.reshape(heads, count, size).transpose(0, 1))
        return torch.cat(contexts)


class PaddedTogether:
    """Pads the batch again, only for attention."""

    def __init__(self, queries: Packing, keys: Packing, causal: bool) -> None:
        self._queries, self._keys, self._causal = queries, keys, causal

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, probability: float) -> Tensor:
        def pad(rows: Tensor, packing: Packing) -> Tensor:
            padded = rows.new_zeros(*packing.chosen.shape, *rows.shape[1:])
            return padded.index_put((packing.examples, packing.columns), rows).transpose(1, 2)

        k, v = (pad(_for_each_head(rows, query), self._keys) for rows in (key, value))
        # Padding is on the right, where a causal query never looks. With no mask, the fastest kernel may run.
        visible = None if self._causal else self._keys.chosen[:, None, None, :]
        context = F.scaled_dot_product_attention(
            pad(query, self._queries), k, v, attn_mask=visible, dropout_p=probability, is_causal=self._causal
        )
        return self._queries.pack(context.transpose(1, 2))


class VariableLength(PaddedTogether):
    """A flash kernel that reads the packed rows as they lie, wherever there is one for the case."""

    def __init__(self, queries: Packing, keys: Packing, causal: bool) -> None:
        super().__init__(queries, keys, causal)
        self._starts = F.pad(keys.chosen.sum(1).cumsum(0), (1, 0)).int()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, probability: float) -> Tensor:
        # Those kernels place a causal query by its distance from the end, so they need every row to be a query.
        whole = self._queries is self._keys
        kernel = sound_kernel(query.device, value.dtype, value.shape[-1], probability > 0) if whole else None
        if kernel is None:
            return super().__call__(query, key, value, probability)
        rows = (query, _for_each_head(key, query), _for_each_head(value, query))
        return kernel(*rows, self._starts, max(self._keys.counts), probability, self._causal)


def _for_each_head(rows: Tensor, query: Tensor) -> Tensor:
    """Keys or values that a group of heads shares, repeated for each of them."""
    group = query.shape[1] // rows.shape[1]
    return rows if group == 1 else rows.repeat_interleave(group, 1)


def _flash_attn(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, dropout_p: float, causal: bool
) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    return flash_attn_varlen_func(q, k, v, starts, starts, longest, longest, dropout_p=dropout_p, causal=causal)


def _torch_varlen(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, dropout_p: float, causal: bool
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    if "is_causal" in inspect.signature(varlen_attn).parameters:
        return varlen_attn(q, k, v, starts, starts, longest, longest, is_causal=causal)
    return varlen_attn(q, k, v, starts, starts, longest, longest, window_size=(-1, 0 if causal else -1))


@functools.lru_cache(maxsize=None)
def sound_kernel(device: torch.device, dtype: torch.dtype, head_size: int, drops: bool) -> Callable | None:
    """The first variable-length kernel that runs on this device and agrees there with padded attention."""
    tokens = Packing(torch.arange(9, device=device) < torch.tensor([[4], [9], [1]], device=device))
    starts = torch.tensor([0, 4, 13, 14], dtype=torch.int32, device=device)
    numbers = torch.randn(4, 14, 2, head_size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    inputs = [rows.clone().requires_grad_() for rows in numbers[:3]]

    def outcome(context: Tensor) -> Tensor:
        return torch.stack([context, *torch.autograd.grad(context, inputs, numbers[3])]).float()

    def agrees(kernel: Callable, causal: bool) -> bool:
        expected = outcome(PaddedTogether(tokens, tokens, causal)(inputs[0], inputs[1], inputs[2], 0.0))
        return torch.allclose(outcome(kernel(*inputs, starts, 9, 0.0, causal)), expected, rtol=0.05, atol=0.05)

    # The hooks keep these tensors out of the count of an activation checkpoint that may be open.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        for kernel in (_flash_attn,) if drops else (_flash_attn, _torch_varlen):  # The second has no dropout.
            try:
                if agrees(kernel, causal=False) and agrees(kernel, causal=True):
                    return kernel
            except Exception:  # It is not installed, or not built for this GPU, this type or this head size.
                continue
    return None
