"""The GPU memory that a step of the built-in trainer takes. Pure: nothing here reads a disk or imports torch.

tests/engines/test_ledger.py holds it against a count of the trainer's own tensors.
"""

from dataclasses import dataclass
from typing import Literal

from sm_launch.catalog.model_shapes import ModelShape

Precision = Literal["bf16", "fp16", "fp32"]
# These count parameters. They are our stage3_max_live_parameters and DeepSpeed's default sub_group_size.
_KEPT_WHOLE, _UPDATED_AT_ONCE = 200_000_000, 1_000_000_000
# The logits of one chunk of the fast path's loss, with Liger's kernel and without.
_KERNEL_CHUNK, _PLAIN_CHUNK = 1 << 28, 1 << 27
# The bytes of a weight in NF4, with its share of the scales.
_NF4 = 0.516
# For biases, norms, masks and whatever else is too small to count.
_MARGIN = 1.02


@dataclass(frozen=True)
class Step:
    # In one forward pass on one GPU, padding included where there is any.
    tokens: int
    language_head: bool = True
    # The fast path has no padding, and never holds all logits at once.
    fast: bool = True
    whole_logits: bool = False
    # Whether Liger's norms, gated activations and loss run.
    kernels: bool = False
    precision: Precision = "bf16"
    checkpointing: bool = False
    accumulates: bool = False
    optimizer_bytes: int = 8
    fused_update: bool = True
    lora_r: int = 0
    lora_dropout: bool = False
    quantized: bool = False
    frozen_layers: int = 0
    world: int = 1
    # With a stage, DeepSpeed runs.
    stage: int | None = None
    offload: str = "none"

    @property
    def width(self) -> int:
        """The bytes of one number."""
        return 4 if self.precision == "fp32" else 2

    @property
    def stream(self) -> int:
        """The bytes of a number that passes from layer to layer, and of a weight of the word table."""
        return self.width if self.stage is not None or (self.lora_r and self.precision == "bf16") else 4


@dataclass(frozen=True)
class Estimate:
    """Bytes on one GPU at a step's peak. CUDA's own memory, ZeRO's buckets and fragmentation come on top."""

    weights: int
    gradients: int
    optimizer: int
    # What the passes add to those three at the peak.
    likely_activations: int
    # DDP's copy of the gradients, or the whole weights and gradients that stage 3 has at hand.
    buffers: int = 0
    # What the worker keeps in its host's memory instead.
    offloaded: int = 0

    @property
    def state(self) -> int:
        return self.weights + self.gradients + self.optimizer

    @property
    def likely(self) -> int:
        return self.state + self.buffers + self.likely_activations


def estimate(shape: ModelShape, step: Step) -> Estimate:
    frozen = min(step.frozen_layers, shape.layers)
    adapters = step.lora_r * shape.edges * (shape.layers - frozen)
    count = shape.parameters(step.language_head) + adapters
    trained = adapters if step.lora_r else count - frozen * shape.block
    if step.stage is None:
        return _without_deepspeed(shape, step, count, trained)
    # DeepSpeed casts the model itself, and updates an fp32 copy of each rank's share from fp32 gradients.
    width, share = step.width, trained // step.world if step.stage else trained
    weights = width * count // (step.world if step.stage == 3 else 1)
    optimizer = (step.optimizer_bytes + (4 if step.stage or width == 2 else 0)) * share
    largest = max(shape.block, shape.vocabulary * shape.hidden)
    buffers = width * (min(count, _KEPT_WHOLE) + 2 * largest) if step.stage == 3 else 0
    activations = int(_MARGIN * (_layers(shape, step) + _head(shape, step)))
    if step.offload == "none":
        return Estimate(weights, _gradient_bytes(step, trained, share), optimizer, activations, buffers)
    offloaded = optimizer + (4 + width) * share
    if step.offload == "all":
        weights, offloaded = 0, offloaded + weights
    return Estimate(weights, width * trained if step.stage < 2 else 0, 0, activations, buffers, offloaded)


def _without_deepspeed(shape: ModelShape, step: Step, count: int, trained: int) -> Estimate:
    """The peak comes where the backward pass begins or where it ends, since it makes gradients as it frees the rest."""
    in_layers = shape.layers * shape.block if shape.layers else count - trained
    frozen = in_layers if step.lora_r else count - trained
    weights = 4 * trained + int(frozen * (_NF4 if step.quantized else step.width))
    weights += step.stream * (count - trained - frozen)
    gradients, optimizer = 4 * trained, step.optimizer_bytes * trained
    # DDP's buckets are the gradients, except in the passes that it does not all-reduce.
    buckets = gradients if step.world > 1 and step.accumulates else 0
    keeps_gradients = step.world > 1 or step.accumulates
    # Each product keeps its trained weight in 16 bits for the backward pass.
    narrowed = trained if step.lora_r else in_layers - frozen
    casts = 2 * narrowed if step.width == 2 else 0
    if step.checkpointing and step.kernels and not step.lora_r:
        casts //= shape.layers or 1
    at_the_start = casts + _layers(shape, step) + _head(shape, step) - (0 if keeps_gradients else gradients)
    at_the_start += 2 * shape.block if step.quantized else 0
    # The word table's gradient is made last, beside the one that an earlier pass or a stock head has made.
    has_another = not step.lora_r and (keeps_gradients or (step.language_head and step.whole_logits and not shape.head))
    at_the_end = 4 * shape.vocabulary * shape.hidden if has_another else 0
    state, in_the_update = weights + gradients + optimizer, 0 if step.fused_update else gradients
    peak = int(_MARGIN * (state + max(at_the_start, at_the_end, in_the_update)))
    return Estimate(weights, gradients, optimizer, peak - state, buckets)


def _gradient_bytes(step: Step, trained: int, share: int) -> int:
    """The larger of what the backward pass and the update hold."""
    if step.stage == 0:
        return (6 if step.width == 2 else 4) * trained
    if step.stage == 1:
        return max(step.width * trained, 4 * share)
    if step.stage == 2:
        return 4 * share
    return step.width * share + (4 * min(share, _UPDATED_AT_ONCE) if step.width == 2 else 0)


def _layers(shape: ModelShape, step: Step) -> int:
    """What the layers keep for the backward pass, and the gradients that one of them holds during it."""
    hidden, width, is_fused = shape.hidden, step.width, step.kernels and shape.is_gated
    if is_fused:
        norms = step.stream * shape.normed + width * shape.normed_heads
    elif shape.is_gated:
        # A stock RMSNorm keeps its input in fp32, and its result too if its weight is trained.
        norms = 4 * (shape.normed + shape.normed_heads)
        norms += 0 if step.lora_r else step.stream * shape.normed + width * shape.normed_heads
    else:
        norms = 4 * shape.normed + 2 * hidden  # These families have dropout, which keeps a mask.
    # Where a norm's result is wider than the products, each of them casts it for itself.
    inputs = 2 if step.stream == width or (is_fused and step.precision == "bf16") else 5
    # Under a mask, each head gets its own copy of the keys and values that it shares.
    attention = shape.projected if step.fast else 4 * shape.queries
    # Liger's gated activation keeps one tensor less, and the fast path takes any GELU in one pass.
    copies = 3 if is_fused else min(shape.inner_copies, 2) if step.fast and not shape.is_gated else shape.inner_copies
    layer = norms + width * (inputs * hidden + attention + shape.inner * copies)
    layer += 7 * width * step.lora_r
    if step.lora_dropout:  # Each adapter keeps a mask, and no longer shares its input.
        layer += 6 * hidden + shape.inner + 4 * width * hidden
    layer *= 2 if shape.is_rough else 1
    kept = step.stream * hidden * shape.layers + layer if step.checkpointing else layer * shape.layers
    return step.tokens * (kept + layer // 2)


def _head(shape: ModelShape, step: Step) -> int:
    if not step.language_head:
        return 0
    table, logits = shape.vocabulary * shape.hidden, step.tokens * shape.vocabulary
    cast = step.width * table if step.stream > step.width else 0
    if step.whole_logits:
        # The log-probabilities, their gradient and that of the logits, all in fp32. Gemma 2's cap keeps more.
        return cast + (16 if shape.kind == "gemma2" else 12) * logits
    has_kernel = step.kernels and step.precision == "bf16"
    chunk = 2 * min(logits, _KERNEL_CHUNK) if has_kernel else 8 * min(logits, _PLAIN_CHUNK)
    # The fast path makes the table's gradient in the forward pass.
    return cast + chunk + (0 if step.lora_r else (4 if has_kernel else 6) * table)
