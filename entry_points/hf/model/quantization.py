"""QLoRA's base: the frozen linear parts of a model's layers in bitsandbytes' four-bit NormalFloat."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from sm_launch.entry_points.hf.model import adapters
from sm_launch.entry_points.hf.options import extra_packages
from sm_launch.entry_points.hf.usage_error import UsageError, import_for


def quantize(model: PreTrainedModel, device: torch.device, half: torch.dtype | None) -> str:
    """Pack one matrix at a time on the device, which so never holds them all in 16 bits. Returns a line to say."""
    obstacle = "--quantization needs a GPU or a CPU, and this is XLA" if device.type == "xla" else None
    if obstacle := obstacle or extra_packages.quantization_obstacle(torch.__version__):
        raise UsageError(f"{obstacle}. Choose another image, or leave out --quantization.")
    library = import_for("--quantization", "bitsandbytes", "bitsandbytes")
    layers, dtype = adapters.layers_of(model)[1], half or torch.float32
    names = adapters.frozen_linear(layers)
    count = sum(layers.get_submodule(name).weight.numel() for name in names)
    frozen = sum(weight.numel() for weight in layers.parameters() if not weight.requires_grad)
    if 2 * count <= frozen:
        raise UsageError(
            f"--quantization packs linear parts, and they hold only {count:,} of the {frozen:,} frozen weights of this "
            f"{model.config.model_type} model's layers. Leave it out, and add --zero 3 if the model is too large."
        )
    for name in names:
        part, (owner, _, attribute) = layers.get_submodule(name), name.rpartition(".")
        matrix = part.weight.data if isinstance(part, nn.Linear) else part.weight.data.T  # GPT-2 keeps it turned.
        packed = library.nn.Linear4bit(*matrix.T.shape, compute_dtype=dtype, device="meta")
        packed.weight = library.nn.Params4bit(matrix.to(device, dtype), quant_type="nf4").to(device)
        packed.bias = part.bias
        # Otherwise an evaluation on such a CPU repacks the weights into a form that passes no gradient.
        packed.support_avx512bf16_for_cpu = False
        setattr(layers.get_submodule(owner), attribute, packed)
    return (
        f"{count:,} frozen weights are held in 4 bits (NF4, by bitsandbytes {library.__version__}). "
        "The scores are with those, and the saved model gets the original ones."
    )


def is_packed(weight: Tensor) -> bool:
    return hasattr(weight, "quant_state")
