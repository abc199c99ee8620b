"""An encoder's forward pass with no work that the loss doesn't need, made of the stock model's own modules."""

from __future__ import annotations

from operator import attrgetter
from typing import Any, Callable, Sequence

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from sm_launch.entry_points.hf.attend import Packing, attend
from sm_launch.entry_points.hf.cpu_ops import TiedLookup, dropout
from sm_launch.entry_points.hf.families import FAMILIES, Family


def forward(model: Any, input_ids: torch.Tensor, attention_mask: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
    """The stock model's `logits[wanted]`, for a batch that is padded on the right."""
    family = FAMILIES[model.config.model_type]
    real = attention_mask.bool()
    tokens = Packing(real)
    words, projection = model.get_input_embeddings(), model.get_output_embeddings()
    if words.weight is projection.weight and words.weight.device.type == "cpu":
        hidden, table = TiedLookup.apply(words.weight, tokens.pack(input_ids), words.padding_idx)
    else:
        hidden, table = words(tokens.pack(input_ids)), projection.weight
    hidden = _add_positions(model.base_model.embeddings, hidden, input_ids, tokens)
    layers = attrgetter(family.layers)(model.base_model)
    heads = model.config.num_attention_heads
    recompute = model.training and _checkpoints_activations(model)
    for layer in layers:
        # Nothing reads the last layer's other outputs; their keys and values are all that it needs of them.
        outputs = Packing(wanted) if layer is layers[-1] else tokens
        arguments = (layer, family, heads, hidden, tokens, outputs)
        hidden = checkpoint(_layer, *arguments, use_reentrant=False) if recompute else _layer(*arguments)
    return F.linear(_through(model, family.head, hidden), table, projection.bias)


def _add_positions(embeddings: Any, hidden: torch.Tensor, input_ids: torch.Tensor, tokens: Packing) -> torch.Tensor:
    places = embeddings.position_embeddings
    if places.padding_idx is None:
        positions = tokens.columns
    else:  # RoBERTa counts from its padding row, and passes over padding tokens
        counted = input_ids != places.padding_idx
        positions = tokens.pack(counted.cumsum(1) * counted + places.padding_idx)
    if hasattr(embeddings, "token_type_embeddings"):
        hidden = hidden + embeddings.token_type_embeddings.weight[0]
    return _through(embeddings, ("LayerNorm", "dropout"), hidden + places(positions))


def _layer(layer: Any, family: Family, heads: int, hidden: torch.Tensor, tokens: Packing, outputs: Packing) -> Any:
    def split_heads(name: str, rows: torch.Tensor) -> torch.Tensor:
        return attrgetter(name)(layer)(rows).unflatten(1, (heads, hidden.shape[1] // heads))

    key, value = split_heads(family.key, hidden), split_heads(family.value, hidden)
    if outputs is not tokens:
        hidden = hidden.index_select(0, outputs.rows_in(tokens))
    probability = attrgetter(family.attention_dropout)(layer).p if layer.training else 0.0
    context = attend(split_heads(family.query, hidden), key, value, outputs, tokens, probability).flatten(1)
    hidden = attrgetter(family.attention_norm)(layer)(hidden + _through(layer, family.after_attention, context))
    return attrgetter(family.output_norm)(layer)(hidden + _through(layer, family.feed_forward, hidden))


def _through(owner: Any, parts: Sequence[str | Callable], hidden: torch.Tensor) -> torch.Tensor:
    for part in parts:
        module: Any = attrgetter(part)(owner) if isinstance(part, str) else part
        if isinstance(module, torch.nn.Dropout):
            hidden = dropout(hidden, module.p if module.training else 0.0)
        else:
            hidden = module(hidden)
    return hidden


def _checkpoints_activations(model: Any) -> bool:
    renamed = hasattr(model, "is_activation_checkpointing")
    return model.is_activation_checkpointing if renamed else model.is_gradient_checkpointing
