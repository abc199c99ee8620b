"""Whether a kernel runs on a device, and gives there the output and the gradients of the code that it replaces."""

from __future__ import annotations

from typing import Callable, Sequence

import torch
from torch import Tensor

# These are relative. In bf16, two right ways to round differ by up to a hundredth.
_TOLERANCES = {torch.bfloat16: 0.03, torch.float16: 0.01, torch.float32: 2e-4}


def numbers(*shape: int, device: torch.device, dtype: torch.dtype = torch.float32, seed: int = 0) -> Tensor:
    """Normal numbers that leave the job's own generators as they are."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu").to(device, dtype)


def fault(kernel: Callable[..., Tensor], stock: Callable[..., Tensor], inputs: Sequence[Tensor]) -> str | None:
    """Why `kernel` cannot stand in for `stock`, or None if it can. The first input's type sets the tolerance."""
    device, tolerance = inputs[0].device, _TOLERANCES[inputs[0].dtype]
    try:
        # The first use may lie inside an evaluation, or an activation checkpoint that counts the saved tensors.
        own_graph = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        own_generator = torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])
        with torch.enable_grad(), own_graph, own_generator, torch.autocast(device.type, enabled=False):
            found, expected = _outcome(kernel, inputs), _outcome(stock, inputs)
        for number, (ours, theirs) in enumerate(zip(found, expected)):
            error = _error(ours, theirs, by_row=inputs[0].dtype == torch.float32)
            if not error <= tolerance:
                return f"its {'gradient' if number else 'output'} differs from the stock code's by {error:.2%}"
    except ModuleNotFoundError as error:
        return f"{(error.name or 'a package').partition('.')[0]} is not installed"
    except Exception as error:  # It is not built for this GPU, this type or this size, or it finds no C compiler.
        return f"its check raised {type(error).__name__}: {' '.join(str(error).split())[:200].rstrip('.')}"
    return None


def _outcome(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    leaves = [each.clone().requires_grad_() for each in inputs]
    output = function(*leaves)
    # Both sides get the same slopes, whichever type their output has.
    slopes = numbers(*output.shape, device=output.device, dtype=inputs[0].dtype, seed=99).to(output.dtype)
    kept = output.detach().clone()
    return [each.float() for each in (kept, *torch.autograd.grad(output, leaves, slopes))]


def _error(found: Tensor, expected: Tensor, by_row: bool) -> float:
    """By row, an error in small numbers shows beside large ones. In 16 bits, rounding alone can spoil one row."""
    if not by_row:
        found, expected = found.flatten(), expected.flatten()
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def triton_fault(device: torch.device) -> str | None:
    """Triton's compiler can end the process on a GPU that it does not support, so there nothing is tried."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return "Triton needs an A10G, an A100 or a later GPU"
    return None
