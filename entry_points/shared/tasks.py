"""The built-in trainer's tasks. The user's machine, the data readers and the trainer all read this one table.

A task that combines a head, a kind of example and metrics that exist is one more row of `_ROWS`. A new kind of example
also needs a function in `_BUILDERS` (data/examples.py), which makes an example of a file's row, and one in `_ENCODERS`
(hf/dataset/tokenizing.py), which turns examples into tokens and labels.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple


class ExampleKind(NamedTuple):
    # The roles of the columns that are read. data/columns.py has the usual names of each role.
    roles: tuple[str, ...]
    # What such data holds, for a message. None if plain prose will do, so that the sample text can serve it.
    description: str | None


PROSE = ExampleKind(("corpus",), None)
INSTRUCTIONS = ExampleKind(("messages", "prompt", "completion", "input"), "prompts and completions, or chat messages")
LABELLED_TEXTS = ExampleKind(("text", "label"), "texts and their labels")
SCORED_TEXTS = ExampleKind(("text", "number"), "texts and a number for each")
TAGGED_WORDS = ExampleKind(("tokens", "tags"), "words and their tags")


class ModelClass(NamedTuple):
    """How a message names a head, and the names under which Transformers has its class and its table of models."""

    head_name: str
    auto_class: str
    mapping: str


_CAUSAL = ModelClass("causal language", "AutoModelForCausalLM", "MODEL_FOR_CAUSAL_LM_MAPPING")
_MODEL_CLASSES = {
    "vocabulary": ModelClass("masked language", "AutoModelForMaskedLM", "MODEL_FOR_MASKED_LM_MAPPING"),
    "example": ModelClass(
        "classification", "AutoModelForSequenceClassification", "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING"
    ),
    "token": ModelClass(
        "token classification", "AutoModelForTokenClassification", "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING"
    ),
}


@dataclass(frozen=True)
class Task:
    name: str
    # What a label is given for: a word of the vocabulary, a class of the example, or a class of each token.
    head: Literal["vocabulary", "example", "token"]
    reads: ExampleKind
    generates: bool = False
    metrics: tuple[str, ...] = ("loss", "accuracy")
    # The metric by which a report ranks its runs.
    ranked_by: Literal["loss", "accuracy", "f1"] = "loss"

    @property
    def has_labels(self) -> bool:
        return self.head != "vocabulary"

    @property
    def usual_length(self) -> int:
        """The tokens that an example may have, unless the job or its model says otherwise."""
        return 1024 if self.generates else 512

    @property
    def regresses(self) -> bool:
        return self.reads == SCORED_TEXTS

    @property
    def masks(self) -> bool:
        return self.head == "vocabulary" and not self.generates

    @property
    def reads_chats(self) -> bool:
        return self.reads == INSTRUCTIONS

    @property
    def data_wanted(self) -> str | None:
        return self.reads.description

    @property
    def model_class(self) -> ModelClass:
        return _CAUSAL if self.generates else _MODEL_CLASSES[self.head]

    @property
    def default_model(self) -> str:
        return "distilbert/distilgpt2" if self.generates else "distilbert/distilbert-base-uncased"


_ROWS = (
    Task("mlm", "vocabulary", PROSE),
    Task("causal-lm", "vocabulary", PROSE, generates=True),
    Task("sft", "vocabulary", INSTRUCTIONS, generates=True),
    Task("classification", "example", LABELLED_TEXTS, metrics=("loss", "accuracy", "f1"), ranked_by="accuracy"),
    Task("regression", "example", SCORED_TEXTS, metrics=("loss", "mse", "mae", "pearson", "spearman")),
    Task(
        "token-classification",
        "token",
        TAGGED_WORDS,
        metrics=("loss", "accuracy", "f1", "precision", "recall"),
        ranked_by="f1",
    ),
)
TASKS = {task.name: task for task in _ROWS}
