"""A job of the built-in trainer as the memory estimate sees it, and what would make it fit."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from sm_launch.catalog.endpoint_sizes import Weights
from sm_launch.catalog.model_shapes import (
    HEADS,
    INNER,
    WIDTH,
    ModelShape,
    config_of,
    shape_by_name,
    shape_of,
    size_of,
    stored_width,
)
from sm_launch.entry_points.hf.releases import release
from sm_launch.entry_points.shared.arguments import FALSE_WORDS, TRUE_WORDS
from sm_launch.entry_points.shared.instances import A100, INSTANCES, Instance
from sm_launch.entry_points.shared.tasks import TASKS
from sm_launch.plan import MODEL_CHANNEL, Offload, Plan
from sm_launch.planning.builtin_trainer import installs_liger
from sm_launch.planning.memory_estimate import Estimate, Precision, Step, estimate

GIB = 1 << 30
# The share of a GPU's memory, and of a host's, that is left for what the estimate does not count.
HEADROOM = 0.15
# The default of TrainingArguments.
DEFAULT_BATCH = 8
# The lowest ZeRO stage that has each kind of offloading. It rises with what is offloaded.
LOWEST_STAGE = {"none": 0, "optimizer": 1, "all": 3}
_ADVISED_RANK = 16
_MOST_ADVISED_NODES = 64
_NEWEST = (99,)


class Sharding(NamedTuple):
    """How a job uses ZeRO. Without a stage, DeepSpeed does not run."""

    stage: int | None
    offload: Offload = "none"

    @property
    def flags(self) -> str:
        return f"--zero {self.stage}" if self.offload == "none" else f"--zero {self.stage} --offload {self.offload}"


# They go from the fastest to the most sparing.
_SHARDINGS = (*map(Sharding, range(4)), Sharding(2, "optimizer"), Sharding(3, "optimizer"), Sharding(3, "all"))


class GivenOptions:
    """Options as they were typed. One that makes no sense counts as absent: another check reports it."""

    def __init__(self, options: Mapping[str, object]) -> None:
        given = {key.replace("-", "_"): value or "true" for key, value in options.items() if value is not None}
        self.texts = {key: value for key, value in given.items() if isinstance(value, str)}

    def text(self, name: str) -> str:
        return self.texts.get(name, "")

    def is_on(self, *names: str) -> bool:
        return any(self.text(name).lower() in TRUE_WORDS for name in names)

    def number(self, *names: str) -> int:
        for name in names:
            try:
                if 1 <= (number := float(self.text(name))) < 1e9:
                    return int(number)
            except ValueError:
                continue
        return 0

    def amount(self, name: str) -> float:
        try:
            number = float(self.text(name))
        except ValueError:
            return 0
        return number if 0 < number < 1e15 else 0

    @property
    def batch(self) -> int:
        return self.number("per_device_train_batch_size", "per_gpu_train_batch_size") or DEFAULT_BATCH


@dataclass(frozen=True)
class Workload:
    shape: ModelShape
    # Its tokens, world, stage and offload are set for each estimate.
    step: Step
    batch: int
    length: int
    hardware: Instance
    nodes: int
    workers: int
    from_scratch: bool = False

    def need(self, choice: Sharding) -> Estimate:
        tokens, world = self.batch * self.length, self.nodes * self.workers
        step = replace(self.step, tokens=tokens, world=world, stage=choice.stage, offload=choice.offload)
        return estimate(self.shape, step)

    def host_need(self, choice: Sharding) -> int:
        """Weights go from their files to the GPU one at a time. A model from scratch is first built on the host."""
        count = self.shape.parameters(self.step.language_head)
        if self.from_scratch:
            loading = 4 * count * (1 if choice.stage == 3 else self.workers)
        else:
            loading = 2 * count if choice.stage == 3 else 0
        return max(loading, self.need(choice).offloaded * self.workers)

    def fits_host(self, choice: Sharding) -> bool:
        memory = self.hardware.host_memory_gb * GIB * (1 - HEADROOM)
        return not memory or self.host_need(choice) <= memory

    def fits(self, choice: Sharding) -> bool:
        return self.need(choice).likely <= self.hardware.gpu_memory_gb * GIB * (1 - HEADROOM) and self.fits_host(choice)

    def lowest(self, choices: tuple[Sharding, ...]) -> Sharding | None:
        # DeepSpeed cannot hold quantised weights.
        possible = (choice for choice in choices if choice.stage is None or not self.step.quantized)
        return next(filter(self.fits, possible), None)

    def advice(self, choices: tuple[Sharding, ...], with_zero: bool = True) -> str:
        """What to type so that the job fits, when none of these choices does."""
        ways, with_zero = self._remedies(choices), with_zero and not self.step.quantized
        if with_zero and (other := self.lowest(_SHARDINGS[1:])):
            ways.insert(0, other.flags)
        if with_zero and not ways:
            sparing, stage_3 = replace(self, batch=1, step=replace(self.step, checkpointing=True)), Sharding(3)
            small = "--zero 3 --hp gradient_checkpointing=true --hp per_device_train_batch_size=1"
            ways = [small] if sparing.fits(stage_3) else [f"{small} {more}" for more in sparing._remedies((stage_3,))]
            ways = ways[-1:]
        return f"Try {', or '.join(ways)}." if ways else "Choose a smaller model or a shorter max_seq_length."

    def _remedies(self, choices: tuple[Sharding, ...]) -> list[str]:
        """Of each kind of change, the flags of the smallest that is enough alone for one of the choices to fit."""
        smallest = (next((flags for flags, work in kind if work.lowest(choices)), "") for kind in self._changes())
        return [flags for flags in smallest if flags]

    def _changes(self) -> Iterator[list[tuple[str, Workload]]]:
        yield list(self._smaller_steps())
        if self.shape.edges:
            lora = "" if self.step.lora_r else f"--hp lora_r={_ADVISED_RANK}"
            adapted = replace(self.step, lora_r=self.step.lora_r or _ADVISED_RANK)
            steps = {lora: adapted, f"{lora} --hp quantization=4bit".lstrip(): replace(adapted, quantized=True)}
            yield [(flags, replace(self, step=step)) for flags, step in steps.items()]
        counts = range(self.nodes + 1, _MOST_ADVISED_NODES + 1)
        yield [(f"--nodes {count}", replace(self, nodes=count)) for count in counts]
        current = [each for each in INSTANCES.values() if each.gpu and each.gpu.capability >= A100.capability]
        current.sort(key=lambda each: (each.gpus * each.gpu_memory_gb, each.host_memory_gb))
        yield [(f"--instance {each.name}", replace(self, hardware=each, workers=each.gpus)) for each in current]

    def _smaller_steps(self) -> Iterator[tuple[str, Workload]]:
        for checkpointing in dict.fromkeys([self.step.checkpointing, True]):
            for size in (self.batch, *(1 << power for power in reversed(range((self.batch - 1).bit_length())))):
                flags = [] if checkpointing == self.step.checkpointing else ["--hp gradient_checkpointing=true"]
                if size < self.batch:
                    more = f"with {math.ceil(self.batch / size)} times the gradient_accumulation_steps"
                    flags.append(f"--hp per_device_train_batch_size={size} ({more})")
                yield " ".join(flags), replace(self, batch=size, step=replace(self.step, checkpointing=checkpointing))


def choices_with(offload: Offload) -> tuple[Sharding, ...]:
    """The choices that offload no more than this."""
    return tuple(choice for choice in _SHARDINGS if LOWEST_STAGE[choice.offload] <= LOWEST_STAGE[offload])


def uses_gpus(plan: Plan) -> bool:
    return bool(plan.hardware and plan.hardware.gpu) and not GivenOptions(plan.options).is_on("use_cpu", "no_cuda")


def workload_of(plan: Plan, shape: ModelShape | None) -> Workload | None:
    if not (shape and plan.task and plan.hardware and uses_gpus(plan)):
        return None
    options, step = GivenOptions(plan.options), step_of(plan, shape)
    length = options.number("max_seq_length") or TASKS[plan.task].usual_length
    if tokens := plan.tokens.get("train"):
        # The stock path pads a batch to its longest example.
        length = tokens.heaviest if step.fast else tokens.longest
    is_new = options.is_on("from_scratch")
    return Workload(shape, step, options.batch, length, plan.hardware, plan.nodes, plan.workers, is_new)


def step_of(plan: Plan, shape: ModelShape) -> Step:
    """On a GPU. Its tokens, world, stage and offload are left for the caller to set."""
    options, task = GivenOptions(plan.options), TASKS[plan.task or ""]
    torch = release(plan.image.torch) if plan.image else _NEWEST
    is_stock = plan.launcher == "smtc" or options.text("fast_path").lower() in FALSE_WORDS or torch < (2, 0)
    is_stock = is_stock or options.text("neftune_noise_alpha").strip("0.") != ""
    gpu = plan.hardware.gpu if plan.hardware else None
    is_modern = gpu is None or gpu.capability >= A100.capability
    return Step(
        tokens=0,
        language_head=task.head == "vocabulary",
        fast=not (is_stock or shape.has_own_attention),
        whole_logits=is_stock or (shape.has_own_attention and not task.generates),
        kernels=installs_liger(plan),
        precision=_precision(options, is_modern),
        checkpointing=options.is_on("gradient_checkpointing", "activation_checkpointing"),
        accumulates=options.number("gradient_accumulation_steps") > 1,
        optimizer_bytes=_optimizer_bytes(options.text("optim").lower() or "adamw"),
        fused_update=options.text("optim") != "adamw_torch" and torch >= (2, 4),
        lora_r=options.number("lora_r"),
        lora_dropout=options.text("lora_dropout").strip("0.") != "",
        quantized=options.text("quantization") == "4bit",
        frozen_layers=options.number("freeze_below"),
    )


def _precision(options: GivenOptions, has_bf16: bool) -> Precision:
    if not {"fp16", "bf16"} & options.texts.keys():
        return "bf16" if has_bf16 else "fp16"
    return "bf16" if options.is_on("bf16") else "fp16" if options.is_on("fp16") else "fp32"


def _optimizer_bytes(name: str) -> int:
    """Paged optimizers spill to the host, and the others keep little or are not known."""
    if not name.startswith(("adamw", "lamb")) or "4bit" in name or "anyprecision" in name:
        return 0
    return 2 if "8bit" in name else 8


def model_shape(options: GivenOptions, folder: str | None) -> ModelShape | None:
    """``folder`` is where the job takes the model from, if not from the hub."""
    config = config_of(options.text("model"), folder)
    if options.is_on("from_scratch"):
        return shape_of(_resized(config, options))
    return shape_of(config) or (None if folder else shape_by_name(options.text("model")))


def planned_weights(plan: Plan) -> Weights:
    """What the built-in trainer will save, as far as the plan tells."""
    if not plan.task:
        return Weights()
    options, folder = GivenOptions(plan.options), plan.channels.get(MODEL_CHANNEL)
    shape = model_shape(options, folder)
    width = 4 if options.is_on("from_scratch") else stored_width(config_of(options.text("model"), folder))
    return Weights(shape.parameters(TASKS[plan.task].head == "vocabulary") if shape else 0, width)


def _resized(config: dict[str, object], options: GivenOptions) -> dict[str, object]:
    """As the trainer resizes a model. ``shape_of`` reads these names before a model's own."""
    width, heads, inner = (size_of(config, *names) for names in (WIDTH, HEADS, INNER))
    new_width, new_heads = options.number("hidden_size") or width, options.number("num_heads") or heads
    sizes = {
        "hidden_size": new_width,
        "num_attention_heads": new_heads,
        "num_hidden_layers": options.number("num_layers"),
        "intermediate_size": options.number("inner_size") or inner * new_width // (width or 1),
        "max_position_embeddings": options.number("num_positions") or options.number("max_seq_length"),
    }
    resized = {**config, **{key: size for key, size in sizes.items() if size}}
    if (new_width, new_heads) != (width, heads):
        group = heads // (size_of(config, "num_key_value_heads") or heads or 1) or 1
        keys = new_heads if new_heads % group else new_heads // group
        resized.update(head_dim=0, word_embed_proj_dim=0, num_key_value_heads=keys)
    return resized
