"""An encoder's forward pass over packed rows, made of its own modules, with no work that the loss doesn't need."""

from __future__ import annotations

from typing import Callable, NamedTuple, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from sm_launch.entry_points.hf.dataset.batches import PackedRows, Packing
from sm_launch.entry_points.hf.fast import attention, cpu_ops
from sm_launch.entry_points.hf.fast.ends import FastForward, Logits, Targets, class_loss
from sm_launch.entry_points.hf.kernels.flash import Settings
from sm_launch.entry_points.hf.model.families import ENCODERS, Layer, find, find_all


class AfterAttention(NamedTuple):
    """These parts are found ahead, so that torch.compile sees every layer as the same function."""

    after_attention: list[Callable | float]
    attention_norm: torch.nn.Module
    feed_forward: list[Callable | float]
    feed_forward_norm: torch.nn.Module


class Rows(NamedTuple):
    """What a layer has to know of the batch."""

    attend: Callable[..., Tensor]
    heads: int
    # The rows whose outputs are read, or None for all. Of the others, keys and values are all that is needed.
    outputs: Tensor | None = None
    few_outputs: bool = False


def apply_all(parts: Sequence[Callable | float], hidden: Tensor) -> Tensor:
    """Apply each part in turn. A number stands for dropout with that probability."""
    for part in parts:
        hidden = cpu_ops.dropout(hidden, part) if isinstance(part, float) else cpu_ops.apply(part, hidden)
    return hidden


def before_attention(projections: list[torch.nn.Module], hidden: Tensor, outputs: Tensor | None) -> Sequence[Tensor]:
    query, key, value = projections
    return cpu_ops.apply(query, _select(hidden, outputs)), cpu_ops.apply(key, hidden), cpu_ops.apply(value, hidden)


def after_attention(parts: AfterAttention, hidden: Tensor, context: Tensor) -> Tensor:
    hidden = parts.attention_norm(hidden + apply_all(parts.after_attention, context))
    return parts.feed_forward_norm(hidden + apply_all(parts.feed_forward, hidden))


class Blocks:
    """Runs a layer. `wrap` may compile its dense halves; attention, whose shapes never repeat, stays outside."""

    def __init__(self, names: Layer, wrap: Callable[[Callable], Callable]) -> None:
        self._names = names
        self._before, self._after = wrap(before_attention), wrap(after_attention)

    def __call__(self, layer: torch.nn.Module, hidden: Tensor, rows: Rows) -> Tensor:
        names = self._names
        projections = [find(layer, name) for name in names.query_key_value]
        settings = Settings(causal=False, dropout=find(layer, names.attention_dropout))
        if rows.few_outputs and all(map(cpu_ops.is_plain_linear, projections)):
            context = _attend_unprojected(projections, hidden, rows, settings)
        else:
            projected = self._before(projections, hidden, rows.outputs)
            context = rows.attend(
                *(each.unflatten(1, (rows.heads, each.shape[1] // rows.heads)) for each in projected), settings
            )
        after = AfterAttention(
            find_all(layer, names.after_attention),
            find(layer, names.attention_norm),
            find_all(layer, names.feed_forward),
            find(layer, names.feed_forward_norm),
        )
        return self._after(after, _select(hidden, rows.outputs), context.flatten(1))


def _attend_unprojected(projections: list[torch.nn.Linear], hidden: Tensor, rows: Rows, settings: Settings) -> Tensor:
    """With few queries, project them and their results instead of every token's key and value: q(Wx) = (qW)x."""

    def by_head(linear: torch.nn.Linear) -> tuple[Tensor, Tensor]:
        bias = linear.weight.new_zeros(len(linear.weight)) if linear.bias is None else linear.bias
        return linear.weight.unflatten(0, (rows.heads, -1)), bias.view(rows.heads, -1, 1)

    (key_weight, key_bias), (value_weight, value_bias) = map(by_head, projections[1:])
    size, width = key_weight.shape[1:]
    query = projections[0](_select(hidden, rows.outputs)).unflatten(1, (rows.heads, size)).transpose(0, 1)
    # A last column of ones carries the biases.
    query = torch.cat([query @ key_weight, query @ key_bias], 2).transpose(0, 1)
    tokens = F.pad(hidden, (0, 1), value=1.0)[:, None]
    mixed, total = (
        rows.attend(query, tokens, tokens, settings._replace(scale=size**-0.5)).transpose(0, 1).split(width, 2)
    )
    return torch.baddbmm(total * value_bias.mT, mixed, value_weight.mT).transpose(0, 1)


def _select(rows: Tensor, chosen: Tensor | None) -> Tensor:
    return rows if chosen is None else rows.index_select(0, chosen)


class Unpadded(FastForward):
    def __init__(
        self, model: PreTrainedModel, head: str, wrap: Callable[[Callable], Callable] = lambda function: function
    ) -> None:
        super().__init__(model, head, Logits())
        self._family = ENCODERS[model.config.model_type]
        self._blocks = Blocks(self._family.layer, wrap)

    def _run(
        self, input_ids: Tensor, attention_mask: Tensor, rows: PackedRows, targets: Targets, token_types: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        hidden = self._layers(self._embed(input_ids, token_types, rows.tokens), rows)
        hidden = apply_all(find_all(self._model, self._family.heads[self._head]), hidden)
        if self._projection is None:
            return class_loss(hidden, targets)
        with self._projecting_to_loss(targets, None):
            return self._projection(hidden), self._predictions

    def _embed(self, input_ids: Tensor, token_types: Tensor | None, tokens: Packing) -> Tensor:
        base, family = self._model.base_model, self._family
        hidden = base.get_input_embeddings()(tokens.pack(input_ids))
        if family.token_types:
            types = input_ids.new_zeros(1) if token_types is None else tokens.pack(token_types)
            hidden = hidden + find(base, family.token_types)(types)
        places = find(base, family.positions)
        if places.padding_idx is None:
            positions = tokens.columns
        else:  # RoBERTa counts from its padding row, and passes over padding tokens
            counted = input_ids != places.padding_idx
            positions = tokens.pack(counted.cumsum(1) * counted + places.padding_idx)
        return apply_all(find_all(base, family.before_layers), hidden + places(positions))

    def _layers(self, hidden: Tensor, rows: PackedRows) -> Tensor:
        """The last layer's output at the labelled positions."""
        model, family, tokens, wanted = self._model, self._family, rows.tokens, rows.labelled
        method = attention.method_for(hidden.device)
        all_rows = last = Rows(method(tokens, tokens), model.config.num_attention_heads)
        if wanted.counts != tokens.counts:
            # Multiply-adds for each unit of width, with and without keys and values of their own.
            width, pairs = hidden.shape[1], sum(a * b for a, b in zip(wanted.counts, tokens.counts))
            usual, unprojected = len(hidden) * width, sum(wanted.counts) * width + pairs * all_rows.heads
            few = hidden.device.type == "cpu" and 2 * unprojected < usual and not self.same_order_for_all_batches
            last = Rows(method(wanted, tokens), all_rows.heads, rows.outputs, few)
        recompute = model.training and _checkpoints_activations(model)
        layers = find(model.base_model, family.layers)
        for layer in layers:
            arguments = (layer, hidden, last if layer is layers[-1] else all_rows)
            if recompute:
                hidden = checkpoint(self._blocks, *arguments, use_reentrant=False)
            else:
                hidden = self._blocks(*arguments)
        return hidden


def _checkpoints_activations(model: PreTrainedModel) -> bool:
    renamed = hasattr(model, "is_activation_checkpointing")
    return model.is_activation_checkpointing if renamed else model.is_gradient_checkpointing
