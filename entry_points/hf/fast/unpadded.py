"""An encoder's forward pass with no work that the loss doesn't need."""

from __future__ import annotations

from typing import Callable

from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from sm_launch.entry_points.hf.dataset.packed_rows import PackedRows, Packing
from sm_launch.entry_points.hf.fast import attention
from sm_launch.entry_points.hf.fast.blocks import Blocks, Rows, apply_all
from sm_launch.entry_points.hf.fast.ends import FastForward, Logits, Targets, class_loss
from sm_launch.entry_points.hf.model.families import ENCODERS, find, find_all


class Unpadded(FastForward):
    def __init__(
        self, model: PreTrainedModel, head: str, wrap: Callable[[Callable], Callable] = lambda function: function
    ) -> None:
        super().__init__(model, head, Logits())
        self._family = ENCODERS[model.config.model_type]
        self._blocks = Blocks(self._family.layer, wrap)

    def _run(
        self, input_ids: Tensor, attention_mask: Tensor, rows: PackedRows, targets: Targets
    ) -> tuple[Tensor, Tensor]:
        hidden = self._layers(self._embed(input_ids, rows.tokens), rows)
        hidden = apply_all(find_all(self._model, self._family.heads[self._head]), hidden)
        if self._projection is None:
            return class_loss(hidden, targets)
        with self._projecting_to_loss(targets, None):
            return self._projection(hidden), self._predictions

    def _embed(self, input_ids: Tensor, tokens: Packing) -> Tensor:
        base, family = self._model.base_model, self._family
        hidden = base.get_input_embeddings()(tokens.pack(input_ids))
        if family.token_types:
            hidden = hidden + find(base, family.token_types)(input_ids.new_zeros(1))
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
