"""What the built-in trainer saves beside a model, so that it is served as it was scored."""

from __future__ import annotations

import json
import os
from typing import Any, NamedTuple

_TRAINING = "sm_launch.json"


class Training(NamedTuple):
    """What the built-in trainer saves beside a model. The defaults stand for a model that another script saved."""

    task: str = ""
    max_length: int = 0
    longest_answer: int = 0
    # The tokens that neighbouring windows of a long sentence share.
    stride: int = 64
    # The fields of a `Splitter`.
    splitter: dict[str, Any] | None = None

    def save(self, model_dir: str | os.PathLike[str]) -> None:
        os.makedirs(model_dir, exist_ok=True)
        with open(os.path.join(model_dir, _TRAINING), "w", encoding="utf-8") as file:
            json.dump(self._asdict(), file)

    @classmethod
    def load(cls, model_dir: str) -> Training:
        if not os.path.exists(os.path.join(model_dir, _TRAINING)):
            return cls()
        with open(os.path.join(model_dir, _TRAINING), encoding="utf-8") as file:
            return cls(**json.load(file))


def training_of(pipeline: Any) -> Training:
    return getattr(pipeline, "trained", Training())
