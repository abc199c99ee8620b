"""Evaluation metrics as counts, which add up over batches and workers to the same result however they are split."""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence

import numpy as np

from sm_launch.entry_points.default_handlers.sentences import entities


class Sentence(NamedTuple):
    """A sentence that is read in several windows, or that has words which give no token."""

    # The number of words that each of its rows tags, in their order.
    rows: Mapping[int, int]
    tags: np.ndarray
    # The indices of the words that give a token.
    read: np.ndarray


class Scores:
    def __init__(self, head: str, label_names: Sequence[str], pieced: Sequence[Sentence] = ()) -> None:
        self._head, self._names, self._pieced = head, label_names, pieced
        # For each class, or for entities as a whole: how many were right, predicted and present.
        self._found = np.zeros((3, len(label_names) if head == "example" else 1))
        self._loss = self._right = self._labels = 0.0
        # A sentence's windows may go to different workers. Each leaves the others' tags at zero, so they add up too.
        self._places, total = {}, 0
        for row, count in (pair for sentence in pieced for pair in sentence.rows.items()):
            self._places[row], total = total, total + count
        self._tags = np.zeros(total)

    def add(
        self, loss: float, predictions: np.ndarray, labels: np.ndarray, counts: np.ndarray, rows: Sequence[int] = ()
    ) -> None:
        """One batch: its summed loss, a prediction for each label, and each row's number of labels and index."""
        self._loss += loss
        self._right += (predictions == labels).sum()
        self._labels += len(labels)
        if self._head == "example":
            for row, classes in zip(self._found, (labels[predictions == labels], predictions, labels)):
                row += np.bincount(classes, minlength=len(row))
        elif self._head == "token":
            places = [self._places.get(row) for row in rows]
            for number, (count, end) in enumerate(zip(counts, np.cumsum(counts))):
                place = places[number] if number < len(places) else None
                if place is None:
                    self._found[:, 0] += self._compare(predictions[end - count : end], labels[end - count : end])
                else:
                    self._tags[place : place + count] = predictions[end - count : end]

    def counts(self) -> list[float]:
        return [float(count) for count in (self._loss, self._right, self._labels, *self._found.flatten(), *self._tags)]

    def metrics(self, counts: Sequence[float]) -> dict[str, float]:
        """From all workers' `counts`, added up."""
        (loss, right, labels), totals, tags = np.split(np.array(counts), [3, 3 + self._found.size])
        totals, start = totals.reshape(3, -1), 0
        for sentence in self._pieced:
            end = start + len(sentence.read)
            totals[:, 0] += self._compare(tags[start:end].astype(np.int64), sentence.tags, sentence.read)
            start = end
        metrics = {"eval_loss": float(loss / labels), "eval_accuracy": float(right / labels)}
        found, predicted, present = totals
        if self._head != "vocabulary":
            met = predicted + present > 0
            metrics["eval_f1"] = float(np.mean(2 * found[met] / (predicted + present)[met])) if met.any() else 0.0
        if self._head == "token":
            metrics["eval_precision"] = float(found[0] / max(predicted[0], 1))
            metrics["eval_recall"] = float(found[0] / max(present[0], 1))
        return metrics

    def _compare(self, predictions: np.ndarray, labels: np.ndarray, read: np.ndarray | None = None) -> tuple[int, ...]:
        """How many entities are right, predicted and present. `read` gives the word of each prediction."""
        predicted, present = (entities([self._names[tag] for tag in tags]) for tags in (predictions, labels))
        if read is not None:
            predicted = {(int(read[start]), int(read[end - 1]) + 1, kind) for start, end, kind in predicted}
        return len(predicted & present), len(predicted), len(present)
