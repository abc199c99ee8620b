"""The precision and the devices of a model, which ``deploy`` chooses from its size and the instance's memory."""

from __future__ import annotations

import os

DTYPE, DEVICE_MAP = "SM_LAUNCH_DTYPE", "SM_LAUNCH_DEVICE_MAP"


def pipeline_keywords(gpu: int) -> dict[str, object]:
    """``gpu`` is this process's own, or -1."""
    import torch
    import transformers

    device_map, dtype = os.environ.get(DEVICE_MAP), os.environ.get(DTYPE)
    keywords: dict[str, object] = {"device_map": device_map} if device_map else {"device": gpu}
    if not dtype and gpu < 0 and tuple(map(int, transformers.__version__.split(".")[:2])) >= (4, 48):
        dtype = "float32"  # These releases may keep the saved 16 bits, in which most CPUs are many times slower.
    if dtype:
        # Newer releases call it dtype, and still take this name.
        keywords["torch_dtype"] = getattr(torch, dtype)
    return keywords
