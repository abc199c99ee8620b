"""The built-in trainer's tasks. The user's machine, the data readers and the trainer all read this one table."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Task:
    name: str
    # What a label is given for: a word of the vocabulary, a class of the example, or a class of each token.
    head: Literal["vocabulary", "example", "token"]
    # What its data holds, for a message. None if plain prose will do, so that the sample text can serve it.
    data_wanted: str | None = None
    generates: bool = False
    reads_chats: bool = False
    metrics: tuple[str, ...] = ("loss", "accuracy")
    # The metric by which a report ranks its runs.
    ranked_by: Literal["loss", "accuracy", "f1"] = "loss"

    @property
    def has_labels(self) -> bool:
        return self.head != "vocabulary"

    @property
    def default_model(self) -> str:
        return "distilbert/distilgpt2" if self.generates else "distilbert/distilbert-base-uncased"


_ROWS = (
    Task("mlm", "vocabulary"),
    Task("causal-lm", "vocabulary", generates=True),
    Task("sft", "vocabulary", "prompts and completions, or chat messages", generates=True, reads_chats=True),
    Task(
        "classification",
        "example",
        "texts and their labels",
        metrics=("loss", "accuracy", "f1"),
        ranked_by="accuracy",
    ),
    Task(
        "token-classification",
        "token",
        "words and their tags",
        metrics=("loss", "accuracy", "f1", "precision", "recall"),
        ranked_by="f1",
    ),
)
TASKS = {task.name: task for task in _ROWS}
