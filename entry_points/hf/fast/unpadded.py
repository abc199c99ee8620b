"""A model's forward pass with no work that the loss doesn't need."""

from __future__ import annotations

from typing import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from sm_launch.entry_points.hf.dataset.batches import IGNORED
from sm_launch.entry_points.hf.fast import attention, cpu_ops
from sm_launch.entry_points.hf.fast.blocks import Blocks, Rows, apply_all
from sm_launch.entry_points.hf.fast.packed_rows import Packing
from sm_launch.entry_points.hf.fast.vocabulary import vocabulary_loss
from sm_launch.entry_points.hf.model.families import FAMILIES, find, find_all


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
