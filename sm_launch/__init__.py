"""Take a PyTorch or Hugging Face training job from a laptop to SageMaker GPUs and on to an endpoint."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sm_launch.api import train
    from sm_launch.entry_points.checkpoints.saving import Checkpoints
    from sm_launch.errors import JobError
    from sm_launch.estimators import make_estimator
    from sm_launch.runs.status import Run
    from sm_launch.spec import JobSpec

__all__ = ["Checkpoints", "JobError", "JobSpec", "Run", "make_estimator", "train"]

# Imported on first use. This file goes into every bundle, where only `Checkpoints` is to be had, on Python 3.8.
_HOMES = {
    "Checkpoints": "entry_points.checkpoints.saving",
    "JobError": "errors",
    "JobSpec": "spec",
    "Run": "runs.status",
    "make_estimator": "estimators",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sm_launch' has no attribute {name!r}")
    return getattr(importlib.import_module(f"sm_launch.{_HOMES[name]}"), name)
