"""The five tasks: each one's kind of model, its metrics and its encoding."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Iterable, Sequence

from sm_launch.entry_points.data.examples import Example
from sm_launch.entry_points.hf.dataset import sft, tokenizing
from sm_launch.entry_points.hf.dataset.tokenizing import Encoded, Encoder


@dataclass(frozen=True)
class Task:
    name: str
    encode: Callable[[Encoder, Sequence[Example]], Iterable[Encoded]]
    # What a label is given for: a word of the "vocabulary", a class of the "example", or a class of each "token".
    head: str
    head_name: str
    auto_class: str
    mapping: str
    metrics: tuple[str, ...] = ("loss", "accuracy")
    generates: bool = False

    @property
    def example_model(self) -> str:
        return "distilbert/distilgpt2" if self.generates else "distilbert/distilbert-base-uncased"


_NEXT_WORD = ("vocabulary", "causal language", "AutoModelForCausalLM", "MODEL_FOR_CAUSAL_LM_MAPPING")
_ROWS = (
    Task("mlm", tokenizing.mlm, "vocabulary", "masked language", "AutoModelForMaskedLM", "MODEL_FOR_MASKED_LM_MAPPING"),
    Task("causal-lm", tokenizing.causal_lm, *_NEXT_WORD, generates=True),
    Task("sft", sft.encode, *_NEXT_WORD, generates=True),
    Task(
        "classification",
        tokenizing.classification,
        "example",
        "classification",
        "AutoModelForSequenceClassification",
        "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
        metrics=("loss", "accuracy", "f1"),
    ),
    Task(
        "token-classification",
        tokenizing.token_classification,
        "token",
        "token classification",
        "AutoModelForTokenClassification",
        "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
        metrics=("loss", "accuracy", "f1", "precision", "recall"),
    ),
)
TASKS = {task.name: task for task in _ROWS}
