"""The trainer under DeepSpeed: one engine from the first evaluation to the last, and weights that may be in shards."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any, Iterator, Mapping

import deepspeed
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.deepspeed import deepspeed_init, deepspeed_load_checkpoint, unset_hf_deepspeed_config

from sm_launch.entry_points.hf.loop import deepspeed_memory
from sm_launch.entry_points.hf.loop.trainer import TokenTrainer
from sm_launch.entry_points.hf.trainer_log import Report
from sm_launch.entry_points.hf.usage_error import UsageError

# Rank 0's whole copy of what is trained, from which the best model is taken without any other host's shards.
_TRAINED = "trained.safetensors"
_LAYOUT = "zero.json"


class ZeroTrainer(TokenTrainer):
    optimizer: Any

    def start(self, report: Report) -> None:
        """The Trainer would make its engine only to train, but at stage 3 no evaluation can do without it."""
        super().start(report)
        model, accelerator = self.model, self.accelerator
        config = self.args.hf_deepspeed_config
        self._stage = config.get_value("zero_optimization.stage")
        if self._stage == 3 and getattr(model.config, "layerdrop", 0):
            raise UsageError("ZeRO 3 needs all workers to run the same layers, and layerdrop is on. Use --zero 2.")
        # DeepSpeed casts these with the weights, and in 16 bits they turn far positions by the wrong angle.
        angles = [(each, each.inv_freq.clone()) for each in model.modules() if hasattr(each, "inv_freq")]
        config.trainer_config_finalize(self.args, model, self.total_steps)
        if self._stage == 3:
            for weight in model.parameters():
                mine = self.args.process_index == 0
                weight.data = (weight.data if mine else torch.empty_like(weight, dtype=config.dtype())).to(
                    config.dtype()
                )
            # Shards rank 0's weights one at a time. The engine would first put the whole model on each GPU.
            deepspeed.zero.Init(module=model, config_dict_or_path=config.config, dtype=config.dtype())
        accelerator.gradient_accumulation_steps = self.args.gradient_accumulation_steps  # or it warns, and does this
        optimizer, _ = deepspeed_init(self, self.total_steps)
        self._engine, self._sharded_optimizer = prepared = accelerator.prepare(model, optimizer)
        self.optimizer = self._sharded_optimizer
        accelerator.prepare, accelerator.free_memory = lambda *_: prepared, lambda *_: None
        for module, frequencies in angles:
            module.inv_freq = frequencies
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.args.device))
        unset_hf_deepspeed_config()
        if self._stage == 3 and self.args.gradient_checkpointing:
            model.enable_input_require_grads()  # or above frozen embeddings a recomputed layer would get no gradient
        self._passes.keep_one_order()
        self._held = deepspeed_memory.Held(self._engine, self.args, report)
        self._engine.step = self._held.around(self._engine.step)
        report.say(f"DeepSpeed {deepspeed.__version__} runs ZeRO stage {self._stage}.")

    def state_metrics(self) -> dict[str, int]:
        return {"zero_stage": self._stage, **self._held.largest}

    def create_optimizer(self, *args: Any, **keywords: Any) -> Any:
        if hasattr(self, "_sharded_optimizer"):
            self.optimizer = self._sharded_optimizer
            return self.optimizer
        optimizer = super(TokenTrainer, self).create_optimizer(*args, **keywords)
        if not any(name in type(optimizer).__name__ for name in ("Adam", "SGD", "Adagrad", "RMSprop", "Lion")):
            raise UsageError(
                f"{type(optimizer).__name__} needs each layer's weights whole, and DeepSpeed gives it flat pieces. "
                "Leave out --zero, or use --optim adamw_torch."
            )
        return optimizer

    def _prepare_input(self, data: Any) -> Any:
        # The Trainer would cast the loss's scale to the weights' 16 bits.
        return data.to(self.args.device) if isinstance(data, torch.Tensor) else super()._prepare_input(data)

    def save_model(self, output_dir: Any = None, *_: Any, **__: Any) -> None:
        weights = self.trained_weights()
        if self.args.process_index == 0:
            save_file(weights, os.path.join(output_dir, _TRAINED))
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
        self.load_weights(lambda: load_file(str(folder / _TRAINED)))

    def load_weights(self, read: Any) -> None:
        weights = read() if self.args.process_index == 0 else {}
        for name, weight in self._each_trained(changing=True):
            if weights:
                weight.data.copy_(weights[name])
            if self._stage < 3:
                deepspeed.comm.broadcast(weight.data, 0)

    def trained_weights(self) -> dict[str, torch.Tensor]:
        speaks = self.args.process_index == 0
        return {name: weight.detach().to("cpu", copy=True) for name, weight in self._each_trained() if speaks}

    def whole_model(self, starting_model: Any) -> Any:
        """A second model, which DeepSpeed never touched, and whose frozen weights were never rounded to 16 bits."""
        weights: Mapping[str, torch.Tensor] = self.trained_weights()
        if self.args.process_index:
            return None
        model = starting_model()
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                weight.data.copy_(weights[name])
        return model

    def _each_trained(self, changing: bool = False) -> Iterator[tuple[str, Any]]:
        """Each weight, whole until the next is asked for. Every rank has to go through all of them."""
        for name, weight in self.model.named_parameters():
            if weight.requires_grad:
                gathered: Any = contextlib.nullcontext()
                if self._stage == 3:
                    gathered = deepspeed.zero.GatheredParameters([weight], modifier_rank=0 if changing else None)
                with gathered:
                    yield name, weight

    def _layout(self) -> dict[str, int]:
        return {"stage": self._stage, "workers": self.args.world_size}
