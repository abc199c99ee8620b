"""The GPU memory that a step of the built-in trainer takes. Pure: nothing here reads a disk or imports torch."""

from dataclasses import dataclass

from sm_launch.catalog.model_shapes import ModelShape

# These count parameters. They are our stage3_max_live_parameters and DeepSpeed's default sub_group_size.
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

    @property
    def width(self) -> int:
        """The bytes of one number."""
        return 2 if self.half_precision else 4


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
        """Unless gradients are kept, the backward pass makes them only as it frees activations."""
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
        return Estimate(*state, activations, step.keeps_gradients, buffers=4 * trained if step.world > 1 else 0)
    # DeepSpeed casts the model itself, and updates an fp32 copy of each rank's share from fp32 gradients.
    width, share = step.width, trained // step.world if step.stage else trained
    weights = width * count // (step.world if step.stage == 3 else 1)
    optimizer = (step.optimizer_bytes + (4 if step.stage or step.half_precision else 0)) * share
    largest = max(shape.block, shape.vocabulary * shape.hidden)
    buffers = width * (min(count, _KEPT_WHOLE) + 2 * largest) if step.stage == 3 else 0
    if step.offload == "none":
        return Estimate(weights, _gradient_bytes(step, trained, share), optimizer, activations, True, buffers)
    offloaded = optimizer + (4 + width) * share
    if step.offload == "all":
        weights, offloaded = 0, offloaded + weights
    return Estimate(weights, width * trained if step.stage < 2 else 0, 0, activations, True, buffers, offloaded)


def _gradient_bytes(step: Step, trained: int, share: int) -> int:
    """The larger of what the backward pass and the update hold."""
    if step.stage == 0:
        return (6 if step.half_precision else 4) * trained
    if step.stage == 1:
        return max(step.width * trained, 4 * share)
    if step.stage == 2:
        return 4 * share
    return step.width * share + (4 * min(share, _UPDATED_AT_ONCE) if step.half_precision else 0)


def _token_bytes(shape: ModelShape, step: Step) -> int:
    # The inputs of two norms are fp32; those of the products and of attention have the step's precision.
    layer = 8 * shape.hidden + step.width * (4 * shape.hidden + shape.inner)
    token = 4 * shape.hidden * shape.layers + layer if step.checkpointing else layer * shape.layers
    if step.language_head and (step.whole_logits or step.stage == 3):
        token += (step.width + 4) * shape.vocabulary
    return token
