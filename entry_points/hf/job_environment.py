"""What the launcher tells the trainer through the environment."""

from __future__ import annotations

import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from sm_launch.entry_points.hf.usage_error import UsageError
from sm_launch.entry_points.shared.folders import TENSORBOARD_VARIABLE
from sm_launch.entry_points.worker import deepspeed_hooks


@dataclass(frozen=True)
class JobEnvironment:
    train: Path
    validation: Path | None
    model: Path | None
    model_dir: Path
    output_dir: Path
    checkpoint_dir: Path
    cache_dir: Path
    tensorboard_dir: Path
    spot: bool
    static_shapes: bool
    # DeepSpeed's configuration, in a job with --zero.
    zero: Path | None = None
    # The seconds without progress after which the launcher ends the job, or 0 if it never does.
    stall_timeout: float = 0.0
    test: Path | None = None

    @property
    def zero_stage(self) -> int | None:
        return json.loads(self.zero.read_text())["zero_optimization"]["stage"] if self.zero else None

    @classmethod
    def from_environment(cls) -> JobEnvironment:
        train = _path("SM_CHANNEL_TRAIN")
        if train is None:
            raise UsageError("the job has no train channel (SM_CHANNEL_TRAIN). Add --data train=PATH.")
        output = _path("SM_OUTPUT_DATA_DIR") or Path("output")
        cache = _path("SM_LAUNCH_CACHE_DIR") or Path(tempfile.gettempdir(), f"sm-launch-cache-{os.getuid()}")
        return cls(
            train=train,
            validation=_path("SM_CHANNEL_VALIDATION"),
            model=_path("SM_CHANNEL_MODEL"),
            model_dir=_path("SM_MODEL_DIR") or Path("model"),
            output_dir=output,
            checkpoint_dir=_path("SM_LAUNCH_CHECKPOINT_DIR") or Path("checkpoints"),
            cache_dir=cache,
            tensorboard_dir=_path(TENSORBOARD_VARIABLE) or output / "tensorboard",
            spot=os.environ.get("SM_LAUNCH_SPOT") == "1",
            static_shapes=os.environ.get("SM_LAUNCH_STATIC_SHAPES") == "1",
            zero=_path(deepspeed_hooks.VARIABLE),
            stall_timeout=float(os.environ.get("SM_LAUNCH_STALL_TIMEOUT") or 0),
            test=_path("SM_CHANNEL_TEST"),
        )


def _path(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return Path(value) if value else None
