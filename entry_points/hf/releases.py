"""The releases that the trainer runs on, and the pins that a training image lacks. Standard library only."""

from __future__ import annotations

import re

OLDEST = (4, 21, 1)
FAST_PATH_SINCE = (4, 49, 0)
# AWS's Hugging Face images include TensorBoard from this release of Transformers on.
_HAS_TENSORBOARD_SINCE = (4, 49, 0)

# Transformers 4.21.1 can read neither safetensors nor the hub's present redirects; these two do it for it.
_LOADERS = ("huggingface_hub==0.36.2", "safetensors==0.5.3")
_FOR_TORCH_1 = ("transformers==4.21.1", "tokenizers==0.12.1", *_LOADERS)
# The releases in AWS's own Hugging Face images. From 4.52 on, Transformers cannot resume on torch before 2.6.
_FOR_TORCH_2_0 = ("transformers==4.49.0", "tokenizers==0.21.4", "accelerate==1.4.0", "huggingface_hub==0.29.1")
_FOR_TORCH_2_6 = ("transformers==4.56.2", "tokenizers==0.22.1", "accelerate==1.10.1", "huggingface_hub==0.35.3")
_FOR_TORCH_2_9 = ("transformers==5.3.0", "tokenizers==0.22.2", "accelerate==1.12.0", "huggingface_hub==1.10.0")


def release(version: str) -> tuple[int, ...]:
    """The first three numbers of a version: "2.5+cu124" gives (2, 5, 0)."""
    numbers = re.match(r"\d+(\.\d+)*", version)
    if not numbers:
        raise ValueError(f"{version!r} is not a version number")
    return (*map(int, numbers.group().split(".")), 0, 0)[:3]


def requirements(torch_version: str, transformers_version: str | None) -> tuple[str, ...]:
    """The lines of requirements.txt for an image with these versions (None: it has no Transformers)."""
    torch = release(torch_version)
    if torch < (2, 0):
        # A compiler image's Transformers is AWS's own build, which must never be replaced.
        return _FOR_TORCH_1 if transformers_version is None else _LOADERS
    if transformers_version is not None and release(transformers_version) >= FAST_PATH_SINCE:
        return ()
    if torch >= (2, 9):
        return _FOR_TORCH_2_9
    return _FOR_TORCH_2_0 if torch < (2, 6) else _FOR_TORCH_2_6


def tensorboard_requirements(torch_version: str, transformers_version: str | None) -> tuple[str, ...]:
    """What an image lacks for writing event files. `tensorboard` itself would replace the toolkit's protobuf."""
    if transformers_version is not None and release(transformers_version) >= _HAS_TENSORBOARD_SINCE:
        return ()
    # 2.6 takes any protobuf 3, which the old images have; 2.6.2.2 takes any from 3.20 on.
    return ("tensorboardX==2.6",) if release(torch_version) < (2, 0) else ("tensorboardX==2.6.2.2",)
