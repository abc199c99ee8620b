"""A model's forward pass over packed rows, made of its own modules, with no work that the loss doesn't need."""

from __future__ import annotations

from typing import Callable, NamedTuple, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from sm_launch.entry_points.hf.dataset.batches import IGNORED
from sm_launch.entry_points.hf.fast import attention, cpu_ops
from sm_launch.entry_points.hf.fast.attention import Packing
from sm_launch.entry_points.hf.fast.vocabulary import vocabulary_loss
from sm_launch.entry_points.hf.model.families import FAMILIES, Layer, find, find_all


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


class Unpadded:
    """Stands in for one model's `forward`. Its class, its weights and what it saves stay stock."""

    def __init__(
        self, model: PreTrainedModel, head: str, wrap: Callable[[Callable], Callable] = lambda function: function
    ) -> None:
        self._model, self._head = model, head
        self._family = FAMILIES[model.config.model_type]
        self._blocks = Blocks(self._family.layer, wrap)
        # This is set for an optimizer that can take the word table's gradient as a few rows.
        self.sparse_words = False
        # ZeRO 2 sums the workers' gradients in the order that they appear, so there no batch may take a shortcut.
        self.same_order_for_all_batches = False

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor, scale: Tensor | float, smoothing: float
    ) -> tuple[Tensor, Tensor]:
        """The summed loss times `scale`, and in evaluation the prediction for each label. Padding is on the right."""
        model = self._model
        tokens, wanted = Packing(attention_mask.bool()), Packing(labels != IGNORED)
        words, table = self._words(tokens.pack(input_ids))
        hidden = self._layers(self._embed(words, input_ids, tokens), tokens, wanted)
        hidden = apply_all(find_all(model.base_model, self._family.after_layers), hidden)
        hidden, labels = apply_all(find_all(model, self._family.heads[self._head]), hidden), wanted.pack(labels)
        if table is not None:
            return vocabulary_loss(hidden, table, model.get_output_embeddings().bias, labels, scale, smoothing)
        logits = hidden.to(torch.promote_types(hidden.dtype, torch.float32))
        return F.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing) * scale, logits.argmax(1)

    def _words(self, ids: Tensor) -> tuple[Tensor, Tensor | None]:
        """The tokens' vectors, and the weight of the projection onto the vocabulary if the head has one."""
        words = self._model.get_input_embeddings()
        table = self._model.get_output_embeddings().weight if self._head == "vocabulary" else None
        if table is words.weight and ids.device.type == "cpu":
            return cpu_ops.TiedLookup.apply(table, ids, words.padding_idx)
        if self.sparse_words:
            return F.embedding(ids, words.weight, words.padding_idx, sparse=True), table
        return words(ids), table

    def _embed(self, words: Tensor, input_ids: Tensor, tokens: Packing) -> Tensor:
        base, family = self._model.base_model, self._family
        hidden = apply_all(find_all(base, family.before_positions), words)
        if family.token_types:
            hidden = hidden + find(base, family.token_types).weight[0]
        if family.positions:
            places = find(base, family.positions)
            if places.padding_idx is None:
                positions = tokens.columns + family.position_offset
            else:  # RoBERTa counts from its padding row, and passes over padding tokens
                counted = input_ids != places.padding_idx
                positions = tokens.pack(counted.cumsum(1) * counted + places.padding_idx)
            hidden = hidden + F.embedding(positions, places.weight, places.padding_idx)
        return apply_all(find_all(base, family.before_layers), hidden)

    def _layers(self, hidden: Tensor, tokens: Packing, wanted: Packing) -> Tensor:
        """The last layer's output at the wanted positions."""
        model, family = self._model, self._family
        rotation = None
        if family.rotary:
            cosines, sines = find(model.base_model, family.rotary)(hidden, tokens.columns[None])
            rotation = cosines[0, :, None], sines[0, :, None]
        method = attention.method_for(hidden.device)
        all_rows = last = Rows(method(tokens, tokens, family.causal), model.config.num_attention_heads, rotation)
        if wanted.counts != tokens.counts:
            # Multiply-adds for each unit of width, with and without keys and values of their own.
            width, pairs = hidden.shape[1], sum(a * b for a, b in zip(wanted.counts, tokens.counts))
            usual, unprojected = len(hidden) * width, sum(wanted.counts) * width + pairs * all_rows.heads
            few = hidden.device.type == "cpu" and 2 * unprojected < usual and not self.same_order_for_all_batches
            last = Rows(method(wanted, tokens, family.causal), all_rows.heads, rotation, wanted.rows_in(tokens), few)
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
