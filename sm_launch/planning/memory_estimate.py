"""The GPU memory that a step of the built-in trainer takes. Pure: nothing here reads a disk or imports torch."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

WIDTH = ("hidden_size", "n_embd", "n_embed", "dim")
INNER = ("intermediate_size", "n_inner", "hidden_dim", "ffn_dim")
HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
_BERTS = ("bert", "roberta", "xlm-roberta", "camembert", "distilbert", "deberta-v2", "mpnet")
_GATED = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "granite", "olmo2")
_PLAIN = ("gpt2", "opt", "bloom", "gpt_neo", "gpt_neox", "gptj", "phi")
_UNTIED = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "phi3", "granite", "olmo2", "gpt_neox", "gptj", "phi")
_FUSED_ATTENTION = ("gpt2", "bloom", "gpt_neox", "phi3")
# In parameters: our stage3_max_live_parameters, and DeepSpeed's default sub_group_size.
_KEPT_WHOLE, _UPDATED_AT_ONCE = 200_000_000, 1_000_000_000


@dataclass(frozen=True)
class ModelShape:
    """Biases and norms, a thousandth of a model, are not counted. Sizes that are not known are 0."""

    body: int
    layers: int = 0
    hidden: int = 0
    # What a layer's feed-forward part keeps of each token.
    inner: int = 0
    vocabulary: int = 0
    # The parameters of a language head that does not share the word table.
    head: int = 0
    # The parameters of one layer, and the inputs and outputs of its linear maps, which is LoRA's size at rank 1.
    block: int = 0
    edges: int = 0

    def parameters(self, with_language_head: bool) -> int:
        return self.body + self.head * with_language_head


@dataclass(frozen=True)
class Step:
    # In one forward pass on one GPU, padding included where there is any.
    tokens: int
    language_head: bool = True
    # The fast path never holds all logits at once.
    whole_logits: bool = False
    half_precision: bool = True
    checkpointing: bool = False
    # With accumulation or DDP, gradients outlast the step's first pass.
    keeps_gradients: bool = False
    optimizer_bytes: int = 8
    lora_r: int = 0
    frozen_layers: int = 0
    world: int = 1
    # With a stage, DeepSpeed runs.
    stage: int | None = None
    offload: str = "none"


@dataclass(frozen=True)
class Estimate:
    """Bytes on one GPU. CUDA's own memory, ZeRO's buckets, attention scores and temporaries come on top."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    keeps_gradients: bool = False
    # DDP's copy of the gradients, or the whole weights and gradients that stage 3 has at hand.
    buffers: int = 0
    # What the worker keeps in its host's memory instead.
    offloaded: int = 0

    @property
    def state(self) -> int:
        return self.weights + self.gradients + self.optimizer

    @property
    def least(self) -> int:
        """Otherwise the backward pass frees activations as it makes gradients."""
        return self.state + self.activations - (0 if self.keeps_gradients else min(self.gradients, self.activations))

    @property
    def likely_activations(self) -> int:
        """The count leaves out attention scores, dropout's masks and the backward pass's temporaries."""
        return 2 * self.activations

    @property
    def likely(self) -> int:
        return self.state + self.buffers + self.likely_activations


def estimate(shape: ModelShape, step: Step) -> Estimate:
    frozen = min(step.frozen_layers, shape.layers)
    adapters = step.lora_r * shape.edges * (shape.layers - frozen)
    count = shape.parameters(step.language_head) + adapters
    trained = adapters if step.lora_r else count - frozen * shape.block
    activations = step.tokens * _token_bytes(shape, step)
    if step.stage is None:
        # Weights and gradients are fp32, also under mixed precision.
        state = 4 * count, 4 * trained, step.optimizer_bytes * trained
        return Estimate(*state, activations, step.keeps_gradients, buffers=4 * trained * (step.world > 1))
    # DeepSpeed casts the model itself, and updates an fp32 copy of each rank's share from fp32 gradients.
    width, share = 2 if step.half_precision else 4, trained // step.world if step.stage else trained
    weights = width * count // (step.world if step.stage == 3 else 1)
    optimizer = (step.optimizer_bytes + 4 * bool(step.stage or step.half_precision)) * share
    gradients = _gradient_bytes(step, trained, share)
    largest = max(shape.block, shape.vocabulary * shape.hidden)
    buffers = width * (min(count, _KEPT_WHOLE) + 2 * largest) if step.stage == 3 else 0
    offloaded = 0
    if step.offload != "none":
        offloaded = optimizer + (4 + width) * share + weights * (step.offload == "all")
        weights *= step.offload != "all"
        gradients, optimizer = width * trained * (step.stage < 2), 0
    return Estimate(weights, gradients, optimizer, activations, True, buffers, offloaded)


def _gradient_bytes(step: Step, trained: int, share: int) -> int:
    """The larger of what the backward pass and the update hold."""
    width = 2 if step.half_precision else 4
    if step.stage == 0:
        return (4 + 2 * step.half_precision) * trained
    if step.stage == 1:
        return max(width * trained, 4 * share)
    if step.stage == 2:
        return 4 * share
    return width * share + 4 * min(share, _UPDATED_AT_ONCE) * step.half_precision


def _token_bytes(shape: ModelShape, step: Step) -> int:
    width = 2 if step.half_precision else 4
    # The inputs of two norms are fp32; those of the products and of attention have the step's precision.
    layer = 8 * shape.hidden + width * (4 * shape.hidden + shape.inner)
    token = 4 * shape.hidden * shape.layers + layer if step.checkpointing else layer * shape.layers
    if step.language_head and (step.whole_logits or step.stage == 3):
        token += (width + 4) * shape.vocabulary
    return token


def size_of(config: Mapping[str, Any], *names: str) -> int:
    values = (config.get(name) for name in names)
    return next((value for value in values if isinstance(value, int) and 0 < value < 1 << 30), 0)


def shape_of(config: Mapping[str, Any]) -> ModelShape | None:
    """From a model's ``config.json``. None for a kind of model that is not known here."""
    size = functools.partial(size_of, config)
    kind = config.get("model_type")
    hidden, vocabulary = size(*WIDTH), size("vocab_size")
    layers = size("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    if kind not in (*_BERTS, *_GATED, *_PLAIN) or not (hidden and layers) or config.get("quantization_config"):
        return None
    inner = size(*INNER) or 4 * hidden
    heads = size(*HEADS) or 1
    head_size = size("head_dim") or hidden // heads
    projected = 2 * head_size * (heads + (size("num_key_value_heads") or heads))
    matrices = 3 if kind in _GATED else 2
    feed_forward = matrices * hidden * inner * (size("num_local_experts") or 1)
    words = vocabulary * (size("word_embed_proj_dim", "embedding_size") or hidden)
    has_positions = kind in (*_BERTS, "gpt2", "opt", "gpt_neo") and config.get("position_biased_input", True)
    positions = hidden * size("max_position_embeddings", "n_positions") if has_positions else 0
    is_tied = config.get("tie_word_embeddings", kind not in _UNTIED)
    # ReLU keeps only its result.
    kept = inner if kind == "opt" else matrices * inner
    block = hidden * projected + feed_forward
    edges = projected + (2 if kind in _FUSED_ATTENTION else 4) * hidden + matrices * (hidden + inner)
    body = words + positions + layers * block
    return ModelShape(body, layers, hidden, kept, vocabulary, 0 if is_tied else words, block, edges)
