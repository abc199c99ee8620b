"""Train only a part of a model: freeze its lower layers, or add LoRA adapters in place, so that its class stays."""

from __future__ import annotations

import re
from typing import Callable, Iterable, Sequence

import torch
import transformers
from transformers import PreTrainedModel

from sm_launch.entry_points.hf.options import contradictions, extra_packages
from sm_launch.entry_points.hf.options.parsing import Options
from sm_launch.entry_points.hf.usage_error import UsageError, import_for


def layers_of(model: PreTrainedModel) -> tuple[str, torch.nn.ModuleList]:
    """The name of the model's list of layers, and that list."""
    count = getattr(model.config, "num_hidden_layers", None)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == count:
            return name, module
    raise UsageError(
        f"a {model.config.model_type} model has no plain list of layers. Leave out --lora_r and --freeze_below."
    )


def restrict(model: PreTrainedModel, options: Options, head: str, untrained: Iterable[str]) -> list[str]:
    """Freeze what is not to be trained, add any adapters, and return lines to say."""
    if not (options.lora_r or options.freeze_below):
        return []
    layers, frozen = layers_of(model)[1], options.freeze_below
    contradictions.check_frozen(frozen, len(layers))
    changes = [f"the lowest {frozen} of {len(layers)} layers are frozen"] if frozen else []
    if options.lora_r:
        obstacle = extra_packages.lora_obstacle(transformers.__version__)
        if obstacle:
            raise UsageError(f"{obstacle}. Choose a newer image, or set --lora_r 0.")
        if frozen == len(layers):
            raise UsageError(f"--freeze_below {frozen} leaves no layer for the adapters. Lower it.")
        base_weights, weights = set(model.base_model.parameters()), dict(model.named_parameters())
        new = [weights[name] for name in untrained]
        new += [weight for weight in weights.values() if head != "vocabulary" and weight not in base_weights]
        targets = _targets(layers, options.lora_target_modules)
        inject(model, targets, frozen, options.lora_r, options.lora_alpha or 2 * options.lora_r, options.lora_dropout)
        for weight in new:
            weight.requires_grad_(True)
        changes.insert(0, f"LoRA of rank {options.lora_r} on {', '.join(targets)}")
    layers[:frozen].requires_grad_(False)
    sizes = [(weight.numel(), weight.requires_grad) for weight in model.parameters()]
    trained, total = sum(size for size, trains in sizes if trains), sum(size for size, _ in sizes)
    return [f"Training {trained:,} of {total:,} weights: {'; '.join(changes)}."]


def _targets(layers: torch.nn.ModuleList, wanted: Sequence[str] | None) -> list[str]:
    """Names within a layer. Nothing outside the layers is offered: the fast path reads those weights directly."""
    linear = {name: None for layer in layers for name, module in layer.named_modules() if _is_linear(module)}
    words = [word for each in wanted or () for word in each.replace(",", " ").split()]
    if not words or words == ["all-linear"]:
        return list(linear)
    for word in words:
        if not any(f".{name}".endswith(f".{word}") for name in linear):
            raise UsageError(
                f"--lora_target_modules names {word!r}, which is no linear part of this model's layers. "
                f"Choose from {', '.join(linear)}."
            )
    return [name for name in linear if f".{name}".endswith(tuple(f".{word}" for word in words))]


def _is_linear(module: torch.nn.Module) -> bool:
    # Some routers of experts are a `Linear` by descent, and return more than its product.
    if type(module).__name__.endswith("Router"):
        return False
    return isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D"


def frozen_linear(layers: torch.nn.ModuleList) -> list[str]:
    """The names of the linear parts whose matrix is not trained."""
    return [name for name, part in layers.named_modules() if _is_linear(part) and not part.weight.requires_grad]


def inject(model: PreTrainedModel, targets: Sequence[str], first: int, rank: int, alpha: float, dropout: float) -> None:
    """Add adapters to the layers from `first` on, and freeze everything else."""
    peft = import_for("--lora_r", "peft", "peft")
    prefix, layers = layers_of(model)
    numbers, names = "|".join(map(str, range(first, len(layers)))), "|".join(map(re.escape, targets))
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha,
        lora_dropout=dropout,
        target_modules=rf"{re.escape(prefix)}\.({numbers})\.({names})",
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in layers.modules()),
    )
    peft.inject_adapter_in_model(config, model)


def adapted(module: torch.nn.Module) -> list[str]:
    """The names of the parts that have an adapter."""
    return [name for name, part in module.named_modules() if hasattr(part, "lora_A")]


@torch.no_grad()
def merge(model: PreTrainedModel, add: Callable[[torch.Tensor, torch.Tensor], object] = torch.Tensor.add_) -> int:
    """`add` each adapter to its weight and put the stock part back. Returns how many there were."""
    names = adapted(model)
    for name in names:
        part, (owner, _, attribute) = model.get_submodule(name), name.rpartition(".")
        add(part.get_base_layer().weight, part.get_delta_weight("default"))
        setattr(model.get_submodule(owner), attribute, part.get_base_layer())
    vars(model).pop("peft_config", None)
    return len(names)
