"""Where each model family keeps the parts that the fast path calls. A family is a row of names, and no code."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Callable

import torch.nn.functional as F


@dataclass(frozen=True)
class Family:
    # From the base model:
    layers: str
    # From a layer:
    query: str
    key: str
    value: str
    attention_dropout: str
    after_attention: tuple[str, ...]
    attention_norm: str
    feed_forward: tuple[str, ...]
    output_norm: str
    # From the whole model, up to the projection onto the vocabulary. A function stands where no module does:
    head: tuple[str | Callable, ...]
    # The configuration's name for the width of the feed-forward block:
    inner_size: str


_BERT = Family(
    layers="encoder.layer",
    query="attention.self.query",
    key="attention.self.key",
    value="attention.self.value",
    attention_dropout="attention.self.dropout",
    after_attention=("attention.output.dense", "attention.output.dropout"),
    attention_norm="attention.output.LayerNorm",
    feed_forward=("intermediate", "output.dense", "output.dropout"),
    output_norm="output.LayerNorm",
    head=("cls.predictions.transform",),
    inner_size="intermediate_size",
)
_ROBERTA = replace(_BERT, head=("lm_head.dense", F.gelu, "lm_head.layer_norm"))
_DISTILBERT = Family(
    layers="transformer.layer",
    query="attention.q_lin",
    key="attention.k_lin",
    value="attention.v_lin",
    attention_dropout="attention.dropout",
    after_attention=("attention.out_lin",),
    attention_norm="sa_layer_norm",
    feed_forward=("ffn.lin1", "ffn.activation", "ffn.lin2", "ffn.dropout"),
    output_norm="output_layer_norm",
    head=("vocab_transform", "activation", "vocab_layer_norm"),
    inner_size="hidden_dim",
)

FAMILIES = {"bert": _BERT, "distilbert": _DISTILBERT, "roberta": _ROBERTA, "xlm-roberta": _ROBERTA}
