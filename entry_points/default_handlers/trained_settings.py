"""What the built-in trainer saves beside a model, so that it is served as it was scored."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from transformers import Pipeline

_TRAINING = "sm_launch.json"


class Training(NamedTuple):
    """The defaults stand for a model that another script saved."""

    task: str = ""
    max_length: int = 0
    # In tokens, and 0 unless the model was trained on answers.
    longest_answer: int = 0
    # The tokens that neighbouring windows of a long sentence share.
    stride: int = 64
    # The fields of a `Splitter`.
    splitter: dict[str, Any] | None = None
    # Whether the model was trained on pairs of texts, and was told which of the two each token belongs to.
    pairs: bool = False
    token_types: bool = False
    # Whether its examples went through the chat template.
    chats: bool = False

    @property
    def continues_prose(self) -> bool:
        """Whether a generating model was trained on lines of text, which are read without the spaces around them."""
        return bool(self.task) and not self.longest_answer

    def save(self, model_dir: str | Path) -> None:
        Path(model_dir).mkdir(parents=True, exist_ok=True)
        Path(model_dir, _TRAINING).write_text(json.dumps(self._asdict()))

    @classmethod
    def load(cls, model_dir: str) -> Training:
        file = Path(model_dir, _TRAINING)
        return cls(**json.loads(file.read_bytes())) if file.exists() else cls()


def training_of(pipeline: Pipeline) -> Training:
    return getattr(pipeline, "trained", Training())
