"""What torch 2.0 to 2.3 spell in another way."""

from __future__ import annotations

import torch


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The type of products under autocast, if that is on."""
    if hasattr(torch, "get_autocast_dtype"):
        kind = "cpu" if device.type == "cpu" else "cuda"
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    if device.type == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


if hasattr(getattr(torch, "compiler", None), "is_compiling"):
    from torch.compiler import is_compiling
else:
    from torch._dynamo import is_compiling

__all__ = ["autocast_dtype", "is_compiling"]
