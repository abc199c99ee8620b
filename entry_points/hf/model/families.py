"""Where each model family keeps the parts that the fast path calls. A family is a row of names, and no code."""

from __future__ import annotations

from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, Callable, Mapping, Tuple, Union

import torch
import torch.nn.functional as F

# A name leads to a module, to a number (dropout's probability) or to None (a part that this size of model lacks).
# A function stands where the stock code has no module.
Parts = Tuple[Union[str, Callable], ...]


@dataclass(frozen=True)
class Layer:
    """The dotted names of a layer's parts, starting at the layer."""

    # Three projections, or one that gives all three.
    query_key_value: tuple[str, ...]
    attention_dropout: str
    after_attention: Parts
    attention_norm: str
    feed_forward: Parts
    feed_forward_norm: str
    after_feed_forward: Parts
    # Where there is a gate, it multiplies the result of `feed_forward`.
    gate: Parts = ()
    # Whether each block's input is normalised, rather than its output; or the name of the layer's own setting.
    norm_first: bool | str = False


@dataclass(frozen=True)
class Family:
    causal: bool
    layer: Layer
    # Each kind of head's parts, named from the whole model. The projection onto the vocabulary is left out.
    heads: Mapping[str, Parts]
    # The names below start at the base model.
    layers: str
    positions: str | None = None
    position_offset: int = 0
    rotary: str | None = None
    token_types: str | None = None
    before_positions: Parts = ()
    before_layers: Parts = ()
    after_layers: Parts = ()
    # The configuration's name for the width of the feed-forward block.
    inner_size: str = "intermediate_size"


_TAGGER = ("dropout", "classifier")
_BERT = Family(
    causal=False,
    layer=Layer(
        query_key_value=("attention.self.query", "attention.self.key", "attention.self.value"),
        attention_dropout="attention.self.dropout",
        after_attention=("attention.output.dense", "attention.output.dropout"),
        attention_norm="attention.output.LayerNorm",
        feed_forward=("intermediate.dense", "intermediate.intermediate_act_fn"),
        after_feed_forward=("output.dense", "output.dropout"),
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
    causal=False,
    layer=Layer(
        query_key_value=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_dropout="attention.dropout",
        after_attention=("attention.out_lin",),
        attention_norm="sa_layer_norm",
        feed_forward=("ffn.lin1", "ffn.activation"),
        after_feed_forward=("ffn.lin2", "ffn.dropout"),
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
    inner_size="hidden_dim",
)
_DECODER_HEADS: Mapping[str, Parts] = {"vocabulary": (), "example": ("score",), "token": ("dropout", "score")}
_GPT2 = Family(
    causal=True,
    layer=Layer(
        query_key_value=("attn.c_attn",),
        attention_dropout="attn.attn_dropout",
        after_attention=("attn.c_proj", "attn.resid_dropout"),
        attention_norm="ln_1",
        feed_forward=("mlp.c_fc", "mlp.act"),
        after_feed_forward=("mlp.c_proj", "mlp.dropout"),
        feed_forward_norm="ln_2",
        norm_first=True,
    ),
    layers="h",
    positions="wpe",
    before_layers=("drop",),
    after_layers=("ln_f",),
    heads={**_DECODER_HEADS, "token": _TAGGER},
    inner_size="n_inner",
)
_OPT = Family(
    causal=True,
    layer=Layer(
        query_key_value=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        attention_dropout="self_attn.dropout",
        after_attention=("self_attn.out_proj", "dropout"),
        attention_norm="self_attn_layer_norm",
        feed_forward=("fc1", "activation_fn"),
        after_feed_forward=("fc2", "dropout"),
        feed_forward_norm="final_layer_norm",
        norm_first="do_layer_norm_before",
    ),
    layers="decoder.layers",
    positions="decoder.embed_positions",
    position_offset=2,
    before_positions=("decoder.project_in",),
    after_layers=("decoder.final_layer_norm", "decoder.project_out"),
    heads=_DECODER_HEADS,
    inner_size="ffn_dim",
)
_LLAMA = Family(
    causal=True,
    layer=Layer(
        query_key_value=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        attention_dropout="self_attn.attention_dropout",
        after_attention=("self_attn.o_proj",),
        attention_norm="input_layernorm",
        feed_forward=("mlp.up_proj",),
        gate=("mlp.gate_proj", "mlp.act_fn"),
        after_feed_forward=("mlp.down_proj",),
        feed_forward_norm="post_attention_layernorm",
        norm_first=True,
    ),
    layers="layers",
    rotary="rotary_emb",
    after_layers=("norm",),
    heads=_DECODER_HEADS,
)

FAMILIES = {
    "bert": _BERT,
    "distilbert": _DISTILBERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "gpt2": _GPT2,
    "opt": _OPT,
    "llama": _LLAMA,
}


def find(owner: torch.nn.Module, name: str) -> Any:
    """What a name leads to. Dropout of either form comes as its probability at this moment."""
    part = attrgetter(name)(owner)
    if isinstance(part, torch.nn.Dropout):
        return float(part.p) if part.training else 0.0
    if type(part) in (int, float):
        return float(part) if owner.training else 0.0
    return part


def find_all(owner: torch.nn.Module, parts: Parts) -> list[Callable | float]:
    found = (find(owner, part) if isinstance(part, str) else part for part in parts)
    return [part for part in found if part is not None and part != 0.0]
