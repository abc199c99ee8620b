"""The types of a model's weights: those that training holds them in, and the way back to those that they came in."""

from __future__ import annotations

import functools
import tempfile

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, TrainingArguments

from sm_launch.entry_points.hf.model import adapters
from sm_launch.entry_points.hf.options import extra_packages
from sm_launch.entry_points.hf.usage_error import UsageError, import_for

# The bits of fp32's significand that each type lacks.
_LACKING_BITS = {torch.bfloat16: 16, torch.float16: 13}
# This is a prime, so that no row of a matrix gets the noise of another.
_ROUNDED_AT_ONCE = 1_048_573
# Saving copies a file's worth of weights twice, and the other workers are still there.
_SPARE_BYTES = 6 << 30


def half_of(args: TrainingArguments) -> torch.dtype | None:
    """The 16-bit type that the passes compute in. XLA has casts of its own."""
    if args.device.type == "xla":
        return None
    return torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None


def place(model: PreTrainedModel, device: torch.device, half: torch.dtype | None) -> None:
    """Move the weights from their mapped files to the device one at a time, each into the type that it is held in."""
    narrow = _narrow(model, half) if half else set()
    for weight in model.parameters():
        if not is_packed(weight):
            move(weight, device, half if weight in narrow else torch.float32)
    widen_buffers(model)
    for name in adapters.adapted(model) if half else ():
        # peft would cast an adapter's input to fp32, only for autocast to cast it back.
        model.get_submodule(name).cast_input_dtype_enabled = False


def move(weight: nn.Parameter, device: torch.device, dtype: torch.dtype) -> None:
    if device.type == "cuda":
        weight.data = weight.data.to(device).to(dtype)
    else:
        # The copy is in huge pages, which a mapped file is not. Only the Trainer can move a weight to XLA.
        weight.data = weight.data.to(dtype, copy=True)


def widen_buffers(model: PreTrainedModel) -> None:
    for buffer in model.buffers():
        if buffer.is_floating_point():
            buffer.data = buffer.data.float()


def _narrow(model: PreTrainedModel, half: torch.dtype) -> set[nn.Parameter]:
    """The weights to hold in 16 bits. What is trained never is, since small updates would be rounded away."""
    frozen = {weight for weight in model.parameters() if not weight.requires_grad}
    if not frozen or (half == torch.bfloat16 and model.get_input_embeddings().weight in frozen):
        return frozen
    # Autocast rounds these at each use anyway. The hidden states stay in fp32, since fp16 could overflow.
    layers = adapters.layers_of(model)[1]
    return {layers.get_submodule(name).weight for name in adapters.frozen_linear(layers)}


def rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round up or down at random, the nearer the likelier, with the same draws in every run.

    Rounding to the nearest would undo each change of less than half a step, which is most of a short training.
    Here such changes are kept on average, and a value that the type can hold stays as it is.
    """
    if values.dtype != torch.float32 or dtype not in _LACKING_BITS:
        return values.to(dtype)
    bits, noise = values.contiguous().view(-1).view(torch.int32), _noise(_LACKING_BITS[dtype], values.device)
    result = torch.empty(values.shape, dtype=dtype, device=values.device)
    for piece, target in zip(bits.split(len(noise)), result.view(-1).split(len(noise))):
        target.copy_((piece + noise[: len(piece)]).bitwise_and_(-1 << _LACKING_BITS[dtype]).view(torch.float32))
    return result


@functools.lru_cache(maxsize=None)
def _noise(bits: int, device: torch.device) -> Tensor:
    draws = torch.Generator().manual_seed(0)
    return torch.randint(1 << bits, (_ROUNDED_AT_ONCE,), generator=draws, dtype=torch.int32).to(device)


def on_host(values: Tensor) -> Tensor:
    """The values in the host's memory, or in a mapped file once that is short: a GPU may have more than its host."""
    if values.numel() >= _ROUNDED_AT_ONCE and _available_bytes() < _SPARE_BYTES:
        with tempfile.NamedTemporaryFile(prefix="sm-launch-weight-") as file:
            # Unlike writing to the mapping, writing to the file reports a full disk as an error.
            file.write(values.contiguous().cpu().view(-1).view(torch.uint8).numpy())
            file.flush()
            return torch.from_file(file.name, size=values.numel(), dtype=values.dtype).view(values.shape)
    return values.cpu()


def _available_bytes() -> int:
    try:
        import psutil
    except ImportError:  # It comes with Accelerate, which only the oldest release does without.
        return _SPARE_BYTES
    return int(psutil.virtual_memory().available)


def quantize(model: PreTrainedModel, device: torch.device, half: torch.dtype | None) -> str:
    """QLoRA's base: put the layers' frozen linear parts in bitsandbytes' four-bit NormalFloat. Returns a line to say.

    They are packed one matrix at a time on the device, which so never holds them all in 16 bits.
    """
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
