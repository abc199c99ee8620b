"""Which weights the trainer saves and loads again. With LoRA, the frozen base is not among them."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Callable, Iterator

import torch

from sm_launch.entry_points.checkpoints import seals
from sm_launch.entry_points.hf import devices
from sm_launch.entry_points.hf.loop import snapshots
from sm_launch.entry_points.hf.loop.optimization import OptimizingTrainer
from sm_launch.entry_points.hf.usage_error import UsageError

# The weights that training changes, whole. Rank 0 writes it with LoRA, and under ZeRO, where the best model is then
# taken without any other host's shards.
TRAINED = "trained.safetensors"
# The name of `base_digest` in a checkpoint's record, and in a refusal.
BASE = "the frozen base"
_READ_AT_ONCE = 1 << 20


class SavingTrainer(OptimizingTrainer):
    # Whoever runs the trainer sets this, unless nothing is saved.
    save_with: Callable[[Callable[[], None]], None]

    def restore(self, checkpoint: Path) -> None:
        """Take the weights from a checkpoint that every host has."""
        self._load_from_checkpoint(str(checkpoint))

    def load_checkpoint_weights(self, folder: Path) -> None:
        """Give every rank the weights of a checkpoint that only rank 0 needs to have."""
        if self.args.process_index == 0:
            self._load_from_checkpoint(str(folder))
        devices.broadcast_weights(self.model, self.args)

    def load_weights(self, read: Callable[[], dict[str, torch.Tensor]]) -> None:
        """Give every rank the weights that rank 0 reads."""
        if self.args.process_index == 0:
            self._take(read())
        devices.broadcast_weights(self.model, self.args)

    def trained_weights(self) -> dict[str, torch.Tensor]:
        """On rank 0, what `load_weights` needs to bring back the present model. Every rank calls this."""
        weights = self._changing() if self.args.process_index == 0 else {}
        return {name: weight.detach().cpu() for name, weight in weights.items()}

    def save_model(self, output_dir: str, *args: object, **keywords: object) -> None:
        if not self.options.lora_r:
            super().save_model(output_dir, *args, **keywords)
        elif self.args.process_index == 0:
            snapshots.save_weights(self.trained_weights(), Path(output_dir, TRAINED))

    def leave_base_out_of(self, engine: torch.nn.Module) -> None:
        """Have DeepSpeed's engine save and load a LoRA model without its base."""
        if not self.options.lora_r:
            return
        load = engine.load_module_state_dict

        def load_without_base(checkpoint: dict[str, Any], **keywords: object) -> None:
            is_whole = checkpoint["module"].keys() - self._changing().keys()
            with _same_base(self.model) if is_whole else contextlib.nullcontext():
                load(checkpoint, **{**keywords, "strict": False})

        engine.save_checkpoint = functools.partial(engine.save_checkpoint, exclude_frozen_parameters=True)
        # DeepSpeed's own choice would keep a frozen word table under its second name, as the head.
        engine.module_state_dict = lambda *_, **__: {name: each.detach() for name, each in self._changing().items()}
        engine.load_module_state_dict = load_without_base

    def _save_checkpoint(self, *args: object, **keywords: object) -> None:
        self.save_with(functools.partial(super()._save_checkpoint, *args, **keywords))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: object, **keywords: object) -> None:
        file = Path(resume_from_checkpoint, TRAINED)
        if file.is_file():
            from safetensors.torch import load_file

            self._take(load_file(str(file)))
        else:
            with _same_base(self.model) if self.options.lora_r else contextlib.nullcontext():
                super()._load_from_checkpoint(resume_from_checkpoint, *args, **keywords)

    def _changing(self) -> dict[str, torch.Tensor]:
        """What training can change in the model: the weights that it trains, and running statistics."""
        trained = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        stored = self.model.state_dict()
        statistics = {name: each for name, each in self.model.named_buffers() if name in stored and each.dim() < 2}
        return {**trained, **statistics}

    def _take(self, weights: dict[str, torch.Tensor]) -> None:
        for name, own in self._changing().items():
            if name not in weights or weights[name].shape != own.shape:
                raise UsageError(
                    f"the checkpoint has no {name} of the shape {list(own.shape)}. Resume it with the model, the "
                    "LoRA options and the release of Transformers that it was saved with, or start a new run."
                )
            with torch.no_grad():
                own.copy_(weights[name])


def base_digest(model: torch.nn.Module) -> str:
    """A digest of every value of every frozen weight, whatever type holds it."""

    def checksum(weight: torch.Tensor) -> int:
        found = 0
        for part in weight.data.reshape(-1).split(_READ_AT_ONCE):
            found = zlib.crc32(part.cpu().float().numpy(), found)
        return found

    # Under ZeRO 3, once it has started, a rank has only its shard.
    frozen = [getattr(weight, "ds_tensor", weight) for weight in model.parameters() if not weight.requires_grad]
    with ThreadPoolExecutor(seals.THREADS) as pool:
        # Releases differ in the weights' names and order.
        return hashlib.sha256(str(sorted(pool.map(checksum, frozen))).encode()).hexdigest()[:24]


@contextlib.contextmanager
def _same_base(model: torch.nn.Module) -> Iterator[None]:
    """A checkpoint that holds a base must hold this one, since the checkpoints after it will hold none."""
    before = base_digest(model)
    yield
    if base_digest(model) != before:
        raise UsageError(
            f"the checkpoint was trained on something else: {BASE} changed. Give the --model that it was trained "
            "from, or start a new run."
        )
