"""The seconds of a training step, from its arithmetic, its memory traffic and its communication. Pure.

The constants that are marked as fitted come from benchmarks/published_runs.py. docs/forecasts.md has every source.
"""

from dataclasses import dataclass
from typing import NamedTuple

from sm_launch.catalog.model_shapes import ModelShape
from sm_launch.entry_points.shared.instances import Instance
from sm_launch.planning.memory_estimate import Step

# Fitted: the share of a GPU's listed rate that its products reach, and that of a card held to about 70 W.
_REACHED, _REACHED_AT_70_WATTS = 0.69, 0.23
# Fitted: how often a forward pass moves each number of a layer's width, without fused kernels and with them, and
# each of attention's scores where they are written out.
_MOVES, _FUSED_MOVES, _SCORE_MOVES = 66.0, 35.0, 11.0
# The bytes that clipping, AdamW and zeroing move for each trained weight.
_UPDATE_BYTES = 44
# A host launches a layer's kernels no faster than this, however little they have to do.
_LAUNCH_SECONDS = 0.0005
# Bytes a second in a collective, and between a GPU and its host. These are assumptions.
_NVLINK, _PCIE, _RDMA, _EFA, _ETHERNET = 120e9, 4e9, 40e9, 6e9, 1.2e9
_HOST_UPDATES_A_SECOND = 1e9
# The listed TFLOP/s in 16 bits, dense, and in 32 bits, and GB/s of memory.
_GPUS = {
    "T4": (65, 8.1, 320),
    "V100": (125, 15.7, 900),
    "A10G": (70, 31, 600),
    "L4": (121, 30, 300),
    "L40S": (362, 92, 860),
    "A100": (312, 19.5, 1555),
    "H100": (989, 67, 3350),
    "H200": (989, 67, 4800),
    "B200": (2250, 67, 8000),
}


class Device(NamedTuple):
    """What one worker has, each a second."""

    half_flops: float
    full_flops: float
    memory_bytes: float
    # To the other workers.
    link_bytes: float
    is_cpu: bool = False


def gpu_of(instance: Instance, nodes: int) -> Device | None:
    if not (instance.gpu and instance.gpu.name in _GPUS):
        return None
    half, full, memory = _GPUS[instance.gpu.name]
    reached = _REACHED_AT_70_WATTS if instance.gpu.name in ("T4", "L4") else _REACHED
    link = _NVLINK if instance.family.startswith("p") else _PCIE
    if nodes > 1:
        link = min(link, _RDMA if instance.rdma else _EFA if instance.efa else _ETHERNET)
    return Device(half * 1e12 * reached, full * 1e12 * _REACHED, memory * 1e9, link)


def cpu_of(cores: float) -> Device:
    """A server's core. Machines differ by several times, which the user's own runs correct."""
    return Device(cores * 80e9, cores * 80e9, cores * 20e9, _ETHERNET, is_cpu=True)


@dataclass(frozen=True)
class Training:
    shape: ModelShape
    step: Step
    # The tokens of an example, and the share of them whose outputs the loss reads.
    length: float
    learnt: float = 1.0
    is_causal: bool = False
    writes_scores: bool = False
    accumulation: int = 1

    def forward_seconds(self, device: Device) -> float:
        """Of one batch."""
        return self._seconds(device, products=1, passes=1)

    def step_seconds(self, device: Device) -> float:
        shape, step = self.shape, self.step
        # The backward pass has one product for the inputs' gradients, and another for each weight that is trained.
        reached = 1 - min(step.frozen_layers / shape.layers, 1)
        again = reached if step.checkpointing else 0
        products = 1 + again + reached * (1 if step.lora_r else 2)
        batch = self._seconds(device, products, passes=1 + again + 2 * reached)
        count = shape.parameters(step.language_head)
        trained = reached * shape.layers * step.lora_r * shape.edges if step.lora_r else count
        if not step.lora_r and step.frozen_layers:
            trained = reached * shape.layers * shape.block
        share = trained / step.world if step.stage else trained
        update = _UPDATE_BYTES * share / device.memory_bytes
        if step.offload != "none":
            update = trained / _HOST_UPDATES_A_SECOND + 2 * step.width * share / _PCIE
        if step.offload == "all":
            update += 2 * self.accumulation * step.width * count / step.world / _PCIE
        # A ring sends each byte twice. From stage 2 each batch's gradients are sent, and at 3 its weights too.
        sent = 2 * trained * (4 if step.stage is None else step.width)
        if (step.stage or 0) >= 2:
            sent = step.width * self.accumulation * (trained + (2 * count if step.stage == 3 else 0))
            sent += step.width * trained if step.stage == 2 else 0
        talking = sent * (1 - 1 / step.world) / device.link_bytes
        # Half of the work that it runs beside hides it, except where the same cores do both.
        hidden = 0 if device.is_cpu else batch * (self.accumulation if (step.stage or 0) >= 2 else 1) / 2
        return self.accumulation * batch + update + max(talking - hidden, 0)

    def _seconds(self, device: Device, products: float, passes: float) -> float:
        shape, step = self.shape, self.step
        # The fast path takes only the labelled tokens through most of the last layer, and through the head.
        layers = shape.layers - (0.75 * (1 - self.learnt) if step.fast else 0)
        table = shape.vocabulary * shape.hidden if step.language_head else 0
        read = 1 if step.whole_logits else self.learnt
        # Of a mixture's experts, a token meets only those that `inner` counts.
        weights = min(shape.block, shape.hidden * (shape.projected + 3 * shape.inner))
        seen = self.length / 2 if self.is_causal and not self.writes_scores else self.length
        flops = 2 * products * (layers * weights + read * table)
        flops += 2 * passes * layers * (2 * shape.queries * seen + step.lora_r * shape.edges)
        moves = _FUSED_MOVES if step.kernels else _MOVES
        numbers = layers * moves * (shape.hidden + shape.inner / 4)
        if step.lora_r:  # An adapter casts its input, and scales and adds its output.
            numbers += layers * 3 * shape.edges
        if self.writes_scores:
            numbers += layers * _SCORE_MOVES * self.length * shape.queries / 64
        if step.language_head:
            numbers += moves / 10 * read * shape.vocabulary
        # Each product reads its weights, and one in 4 bits is first written out in 16.
        stored = products * (shape.layers * shape.block + table) * (4.5 if step.quantized else step.width)
        moved = passes * step.tokens * numbers * step.width + stored
        rate = device.full_flops if step.precision == "fp32" else device.half_flops
        working = step.tokens * flops / rate + moved / device.memory_bytes
        launching = passes * shape.layers * _LAUNCH_SECONDS * (2 if step.lora_r else 1)
        return working + launching if device.is_cpu else max(working, launching)
