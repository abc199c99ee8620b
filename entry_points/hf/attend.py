"""Attention over examples that lie end to end in one matrix. No example attends to another."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from sm_launch.entry_points.hf.cpu_ops import dropout


class Packing:
    """The chosen positions of a padded batch, in reading order."""

    def __init__(self, chosen: torch.Tensor) -> None:
        self.chosen = chosen
        self.examples, self.columns = chosen.nonzero(as_tuple=True)
        self.counts: list[int] = chosen.sum(1).tolist()
        # A row's place among its example's chosen rows.
        self.slots = self.pack(chosen.cumsum(1)) - 1

    def pack(self, padded: torch.Tensor) -> torch.Tensor:
        return padded[self.examples, self.columns]

    def rows_in(self, whole: Packing) -> torch.Tensor:
        """Where these positions lie in a packing that includes them."""
        return self.pack(whole.chosen.flatten().cumsum(0).view_as(whole.chosen)) - 1

    def pad(self, rows: torch.Tensor) -> torch.Tensor:
        padded = rows.new_zeros(len(self.counts), max(*self.counts, 1), *rows.shape[1:])
        return padded.index_put((self.examples, self.slots), rows)


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, queries: Packing, keys: Packing, probability: float
) -> torch.Tensor:
    """Tensors are (rows, heads, head size), and `probability` is dropout's."""
    # A CPU pays for arithmetic, and a GPU for each kernel that it starts.
    method = one_by_one if query.device.type == "cpu" else padded_together
    return method(query, key, value, queries, keys, probability)


def one_by_one(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, queries: Packing, keys: Packing, probability: float
) -> torch.Tensor:
    query = query * query.shape[-1] ** -0.5
    contexts = []
    for q, k, v in zip(query.split(queries.counts), key.split(keys.counts), value.split(keys.counts)):
        weights = torch.bmm(q.transpose(0, 1), k.permute(1, 2, 0)).softmax(-1)
        contexts.append(torch.bmm(dropout(weights, probability), v.transpose(0, 1)).transpose(0, 1))
    return torch.cat(contexts)


def padded_together(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, queries: Packing, keys: Packing, probability: float
) -> torch.Tensor:
    q, k, v = (padded.transpose(1, 2) for padded in (queries.pad(query), keys.pad(key), keys.pad(value)))
    visible = keys.chosen[:, None, None, : k.shape[2]]
    context = F.scaled_dot_product_attention(q, k, v, attn_mask=visible, dropout_p=probability)
    return context.transpose(1, 2)[queries.examples, queries.slots]
