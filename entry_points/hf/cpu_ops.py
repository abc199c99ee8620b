"""Cheaper equivalents of what is slow on a CPU."""

from __future__ import annotations

import torch
import torch.nn.functional as F

_LEVELS = 1 << 16


def dropout(values: torch.Tensor, probability: float) -> torch.Tensor:
    """`F.dropout`, with 16 random bits for each value, so that one draw of the generator serves four."""
    dropped = round(probability * _LEVELS)
    if values.device.type != "cpu" or not 0 < dropped < _LEVELS:
        return F.dropout(values, probability) if probability else values
    count = values.numel()
    words = torch.empty(count // 4 + 1, dtype=torch.int64).random_(-(1 << 63), None)
    kept = words.view(torch.int16)[:count].view(values.shape) >= dropped - _LEVELS // 2
    return values * kept.view(torch.uint8).to(values.dtype).mul_(_LEVELS / (_LEVELS - dropped))
