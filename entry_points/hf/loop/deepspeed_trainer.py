"""The trainer under DeepSpeed: one engine from the first evaluation to the last, and weights that may be in shards."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Callable, Iterable, Iterator

import deepspeed
import torch
from safetensors.torch import load_file
from transformers import PreTrainedModel
from transformers.integrations.deepspeed import deepspeed_init, deepspeed_load_checkpoint, unset_hf_deepspeed_config

from sm_launch.entry_points.checkpoints.collectives import Ranks
from sm_launch.entry_points.hf.loop import snapshots
from sm_launch.entry_points.hf.loop.saved_state import TRAINED
from sm_launch.entry_points.hf.loop.trainer import BuiltinTrainer
from sm_launch.entry_points.hf.model import precision
from sm_launch.entry_points.hf.model.starting_model import Start
from sm_launch.entry_points.hf.trainer_log import Report
from sm_launch.entry_points.hf.usage_error import UsageError

_LAYOUT = "zero.json"
_PARTS = ("weights", "gradients", "optimizer")
# Where DeepSpeed's optimizers, which differ by stage and precision, keep their fp32 weights and their gradients.
_MASTERS = ("single_partition_of_fp32_groups", "fp32_partitioned_groups_flat", "fp32_groups_flat", "fp32_groups")
_GRADIENTS = ("averaged_gradients", "all_grad_tensors", "grad_partitions_flat_buffer", "fp32_groups_gradients_flat")


class ZeroTrainer(BuiltinTrainer):
    def start(self) -> None:
        """The Trainer would make its engine only to train, but at stage 3 no evaluation can do without it."""
        model, accelerator = self.model, self.accelerator
        config = self.args.hf_deepspeed_config
        self._stage = config.get_value("zero_optimization.stage")
        if self._stage == 3 and getattr(model.config, "layerdrop", 0):
            raise UsageError("ZeRO 3 needs all workers to run the same layers, and layerdrop is on. Use --zero 2.")
        precision.widen_buffers(model)
        if self._stage == 3:  # Only rank 0 has read them.
            for buffer in filter(lambda each: each.dtype != torch.bool, model.buffers()):
                buffer.data = buffer.data.to(self.args.device).contiguous()
                deepspeed.comm.broadcast(buffer.data, 0)
        # DeepSpeed casts rotary frequencies with the weights, and in 16 bits they turn far positions wrongly.
        rotary = [(each, each.inv_freq.clone()) for each in model.modules() if hasattr(each, "inv_freq")]
        config.trainer_config_finalize(self.args, model, self.total_steps)
        if self._stage == 1 and _skips_parts(model):
            config.config["zero_optimization"]["overlap_comm"] = False
        for weight in model.parameters():
            if self._stage < 3:
                precision.move(weight, self.args.device, config.dtype())
            elif self.args.process_index:
                weight.data = torch.empty_like(weight, dtype=config.dtype())
            else:
                weight.data = weight.data.to(config.dtype())
        if self._stage == 3:
            # Shards rank 0's weights one at a time. The engine would first put the whole model on each GPU.
            deepspeed.zero.Init(module=model, config_dict_or_path=config.config, dtype=config.dtype())
        accelerator.gradient_accumulation_steps = self.args.gradient_accumulation_steps  # Otherwise it warns.
        optimizer, _ = deepspeed_init(self, self.total_steps)
        self._engine, self._sharded_optimizer = prepared = accelerator.prepare(model, optimizer)
        self.optimizer = self._sharded_optimizer
        self.leave_base_out_of(self._engine)
        accelerator.prepare, accelerator.free_memory = lambda *_: prepared, lambda *_: None
        for module, frequencies in rotary:
            module.inv_freq = frequencies
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.args.device))
        unset_hf_deepspeed_config()
        if self._stage == 3 and self.args.gradient_checkpointing:
            model.enable_input_require_grads()  # Otherwise recomputed layers above frozen ones get no gradient.
        if self._forward.unpadded:
            self._forward.unpadded.same_order_for_all_batches = True
        self._memory = _MemoryCount(self._engine, self.report)
        ways = [f"{'fused ' if optimizer.defaults.get('fused') else ''}{type(optimizer).__name__}"]
        ways += ["overlapped communication"] if self._stage and self._engine.zero_overlap_comm() else []
        ways += [f"{torch.get_num_threads()} host threads a worker"] if config.is_offload() else []
        self.report.say(f"DeepSpeed {deepspeed.__version__} runs ZeRO stage {self._stage}, with {', '.join(ways)}.")

    def zero_metrics(self) -> dict[str, int]:
        return {"zero_stage": self._stage, **self._memory.largest}

    def create_optimizer(self, *args: object, **keywords: object) -> torch.optim.Optimizer:
        if hasattr(self, "_sharded_optimizer"):
            self.optimizer = self._sharded_optimizer
            return self.optimizer
        optimizer = super(BuiltinTrainer, self).create_optimizer(*args, **keywords)
        if not any(name in type(optimizer).__name__ for name in ("Adam", "SGD", "Adagrad", "RMSprop", "Lion")):
            raise UsageError(
                f"{type(optimizer).__name__} needs each layer's weights whole, and DeepSpeed gives it flat pieces. "
                "Leave out --zero, or use --optim adamw_torch."
            )
        return optimizer

    def save_model(self, output_dir: str, *_: object, **__: object) -> None:
        weights = self.trained_weights()
        if self.args.process_index == 0:
            snapshots.save_weights(weights, Path(output_dir, TRAINED))
            Path(output_dir, _LAYOUT).write_text(json.dumps(self._layout()))

    def check_resumable(self, checkpoint: Path) -> None:
        layout = checkpoint / _LAYOUT
        saved = json.loads(layout.read_text()) if layout.is_file() else None
        if saved != self._layout():
            how = f"with --zero {saved['stage']} by {saved['workers']} workers" if saved else "without --zero"
            raise UsageError(
                f"{checkpoint.name} was saved {how}, and this job has --zero {self._stage} and "
                f"{self.args.world_size}. Resume it as it was started, or start a new run."
            )

    def restore(self, checkpoint: Path) -> None:
        deepspeed_load_checkpoint(self._engine, str(checkpoint))

    def load_checkpoint_weights(self, folder: Path) -> None:
        self.load_weights(lambda: load_file(str(folder / TRAINED)))

    def load_weights(self, read: Callable[[], dict[str, torch.Tensor]]) -> None:
        weights = read() if self.args.process_index == 0 else {}
        for name, weight in self._each_trained(changing=True):
            if weights:
                weight.data.copy_(weights[name])
            if self._stage < 3:
                deepspeed.comm.broadcast(weight.data, 0)

    def trained_weights(self) -> dict[str, torch.Tensor]:
        is_first = self.args.process_index == 0
        return {name: weight.detach().to("cpu", copy=True) for name, weight in self._each_trained() if is_first}

    def whole_model(self, starting_model: Callable[[], PreTrainedModel]) -> PreTrainedModel:
        """A second model, which DeepSpeed never touched, and whose frozen weights were never rounded to 16 bits."""
        model = None if self.args.process_index else starting_model()
        for name, weight in self._each_trained():
            if model:
                model.get_parameter(name).data = precision.on_host(weight.detach().clone())
        return model

    def _each_trained(self, changing: bool = False) -> Iterator[tuple[str, torch.nn.Parameter]]:
        """Each weight, whole until the next is asked for. Every rank has to go through all of them."""
        for name, weight in self.model.named_parameters():
            if weight.requires_grad:
                gathered = contextlib.nullcontext()
                if self._stage == 3:
                    gathered = deepspeed.zero.GatheredParameters([weight], modifier_rank=0 if changing else None)
                with gathered:
                    yield name, weight

    def _layout(self) -> dict[str, int]:
        return {"stage": self._stage, "workers": self.args.world_size}


class _MemoryCount:
    """Counts the bytes of the tensors that are there at the first optimizer step, buffers and activations aside."""

    def __init__(self, engine: deepspeed.DeepSpeedEngine, report: Report) -> None:
        self._engine, self._report = engine, report
        self.largest: dict[str, int] = {}
        self._gradients = 0
        reduce, step = engine.allreduce_gradients, engine.step

        def count_and_reduce(*arguments: object, **keywords: object) -> object:
            self._count_gradients()  # At stage 1 the gradients are whole until they are reduced.
            return reduce(*arguments, **keywords)

        def count_and_step(*arguments: object, **keywords: object) -> None:
            self._count_gradients()
            step(*arguments, **keywords)
            if not self.largest and engine.was_step_applied():
                self._say()

        engine.step = count_and_step
        if engine.zero_optimization_stage() == 1:
            engine.allreduce_gradients = count_and_reduce

    def _count_gradients(self) -> None:
        if not self.largest:
            engine = self._engine
            own = [weight.grad for weight in engine.module.parameters()]
            kept = [getattr(engine.optimizer, name, None) for name in _GRADIENTS]
            masters = [each.grad for name in _MASTERS for each in _tensors(getattr(engine.optimizer, name, None))]
            held = _storages([kept, masters])
            # A weight's own gradient may lie in a bucket, which is a buffer and far larger.
            apart = [each.nbytes for each in _tensors(own) if each.untyped_storage().data_ptr() not in held]
            self._gradients = max(self._gradients, sum(held.values()) + sum(apart))

    def _say(self) -> None:
        sharded = self._engine.optimizer
        weights = _storages(
            [(weight, getattr(weight, "ds_tensor", None)) for weight in self._engine.module.parameters()]
        )
        state = _storages(
            [getattr(sharded, "optimizer", sharded).state, *(getattr(sharded, n, None) for n in _MASTERS)]
        )
        mine = [sum(weights.values()), self._gradients, sum(size for at, size in state.items() if at not in weights)]
        rows = Ranks().gather(mine)
        for rank, row in enumerate(rows):
            self._report.say(f"Rank {rank} holds, in bytes: " + ", ".join(f"{p} {n:,}" for p, n in zip(_PARTS, row)))
        self.largest = {f"{part}_bytes": max(column) for part, column in zip(_PARTS, zip(*rows))}


def load_once(load: Callable[[], Start], outline: Callable[[list[str]], Start]) -> Start:
    """For stage 3, where only rank 0's values count: no other rank downloads, reads or draws a weight."""
    ranks, start, refusal = Ranks(), None, None
    if ranks.rank == 0:
        try:
            start = load()
        except UsageError as error:
            refusal = str(error)
    refusal, found = ranks.gather([refusal, start and [start.untrained, len(list(start.model.parameters()))]])[0]
    if refusal:
        raise UsageError(refusal)
    untrained, count = found
    start = start or outline(untrained)
    # Transformers unties weights that its files hold apart, whatever the configuration says.
    return start if len(list(start.model.parameters())) == count else load()


def _skips_parts(model: PreTrainedModel) -> bool:
    """Whether workers may get gradients for different weights, which they then cannot exchange as they come."""
    has_experts = any(name.endswith(".experts.0") for name, _ in model.named_modules())
    return has_experts or bool(getattr(model.config, "layerdrop", 0))


def _storages(nested: object) -> dict[int, int]:
    return {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in _tensors(nested)}


def _tensors(nested: object) -> Iterable[torch.Tensor]:
    if isinstance(nested, torch.Tensor):
        yield nested
    elif isinstance(nested, (dict, list, tuple)):
        for each in nested.values() if isinstance(nested, dict) else nested:
            yield from _tensors(each)
