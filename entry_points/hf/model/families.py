"""Where each encoder family keeps the parts that the fast path calls. Decoders need no row: they run their own code."""

from __future__ import annotations

from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, Callable, Mapping, Tuple, Union

import torch
import torch.nn.functional as F
import transformers

# A name leads to a module. A function stands where the stock code has no module.
Parts = Tuple[Union[str, Callable], ...]


@dataclass(frozen=True)
class Layer:
    """The dotted names of a layer's parts, starting at the layer."""

    query_key_value: tuple[str, str, str]
    attention_dropout: str
    after_attention: Parts
    attention_norm: str
    feed_forward: Parts
    feed_forward_norm: str


@dataclass(frozen=True)
class Family:
    layer: Layer
    # Each kind of head's parts, named from the whole model. The projection onto the vocabulary is left out.
    heads: Mapping[str, Parts]
    # The names below start at the base model.
    layers: str
    positions: str
    before_layers: Parts
    token_types: str | None = None


_TAGGER = ("dropout", "classifier")
_BERT = Family(
    layer=Layer(
        query_key_value=("attention.self.query", "attention.self.key", "attention.self.value"),
        attention_dropout="attention.self.dropout",
        after_attention=("attention.output.dense", "attention.output.dropout"),
        attention_norm="attention.output.LayerNorm",
        feed_forward=("intermediate.dense", "intermediate.intermediate_act_fn", "output.dense", "output.dropout"),
        feed_forward_norm="output.LayerNorm",
    ),
    layers="encoder.layer",
    positions="embeddings.position_embeddings",
    token_types="embeddings.token_type_embeddings",
    before_layers=("embeddings.LayerNorm", "embeddings.dropout"),
    heads={
        "vocabulary": ("cls.predictions.transform",),
        "example": ("bert.pooler.dense", "bert.pooler.activation", "dropout", "classifier"),
        "token": _TAGGER,
    },
)
_ROBERTA = replace(
    _BERT,
    heads={
        "vocabulary": ("lm_head.dense", F.gelu, "lm_head.layer_norm"),
        "example": ("classifier.dropout", "classifier.dense", torch.tanh, "classifier.dropout", "classifier.out_proj"),
        "token": _TAGGER,
    },
)
_DISTILBERT = Family(
    layer=Layer(
        query_key_value=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_dropout="attention.dropout",
        after_attention=("attention.out_lin",),
        attention_norm="sa_layer_norm",
        feed_forward=("ffn.lin1", "ffn.activation", "ffn.lin2", "ffn.dropout"),
        feed_forward_norm="output_layer_norm",
    ),
    layers="transformer.layer",
    positions="embeddings.position_embeddings",
    before_layers=("embeddings.LayerNorm", "embeddings.dropout"),
    heads={
        "vocabulary": ("vocab_transform", "activation", "vocab_layer_norm"),
        "example": ("pre_classifier", F.relu, "dropout", "classifier"),
        "token": _TAGGER,
    },
)

ENCODERS = {"bert": _BERT, "distilbert": _DISTILBERT, "roberta": _ROBERTA, "xlm-roberta": _ROBERTA}
# The families that --from_scratch can resize, and each one's name for the width of the feed-forward block.
INNER_SIZES = {
    **dict.fromkeys((*ENCODERS, "llama"), "intermediate_size"),
    "distilbert": "hidden_dim",
    "gpt2": "n_inner",
    "opt": "ffn_dim",
}


def is_decoder(config: transformers.PretrainedConfig) -> bool:
    """Encoders, and models that have both halves, have a causal class too."""
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return is_causal and not (is_masked or getattr(config, "is_encoder_decoder", False))


def reads_token_types(config: transformers.PretrainedConfig) -> bool:
    """Whether the model can be told which text of a pair a token belongs to."""
    return (getattr(config, "type_vocab_size", None) or 0) > 1 and not is_decoder(config)


def find(owner: torch.nn.Module, name: str) -> Any:
    """What a name leads to. Dropout comes as its probability at this moment."""
    part = attrgetter(name)(owner)
    if isinstance(part, torch.nn.Dropout):
        return float(part.p) if part.training else 0.0
    return part


def find_all(owner: torch.nn.Module, parts: Parts) -> list[Callable | float]:
    found = (find(owner, part) if isinstance(part, str) else part for part in parts)
    return [part for part in found if part != 0.0]
