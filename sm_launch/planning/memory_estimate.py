"""The GPU memory that a step of the built-in trainer takes. Pure: nothing here reads a disk or imports torch."""

from __future__ import annotations

from dataclasses import dataclass

from sm_launch.catalog.model_shapes import ModelShape

# In parameters: our stage3_max_live_parameters, and DeepSpeed's default sub_group_size.
_KEPT_WHOLE, _UPDATED_AT_ONCE = 200_000_000, 1_000_000_000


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
