"""Evaluation metrics as counts, which add up over batches and workers to the same result however they are split."""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence

import numpy as np

from sm_launch.entry_points.default_handlers.sentences import entities
from sm_launch.entry_points.hf.dataset.objective import REGRESSION, Objective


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
        """One batch: its summed loss, each label's prediction or logits, and each row's number of labels and index."""
        predictions = predictions.argmax(1) if predictions.ndim == 2 else predictions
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
            metrics["eval_f1"] = _mean_f1(found, predicted + present)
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


class TargetScores:
    """`Scores` for outputs and their targets. Ranks need every number, so each example has a place of its own."""

    def __init__(self, objective: Objective, examples: int) -> None:
        self._objective, self._regresses = objective, objective.problem_type == REGRESSION
        self._loss, self._examples = 0.0, examples
        self._counts = np.zeros(2 * (examples if self._regresses else objective.width) + (not self._regresses))

    def add(
        self, loss: float, predictions: np.ndarray, labels: np.ndarray, counts: np.ndarray, rows: Sequence[int] = ()
    ) -> None:
        self._loss += loss
        if self._regresses:
            self._counts.reshape(2, -1)[:, list(rows)] = predictions[:, 0], labels[:, 0]
        else:
            self._counts += _set_counts(predictions > 0, labels > 0)

    def counts(self) -> list[float]:
        return [self._loss, *self._counts.tolist()]

    def metrics(self, counts: Sequence[float]) -> dict[str, float]:
        loss, rest = {"eval_loss": counts[0] / self._examples}, np.array(counts[1:])
        if self._regresses:
            return {**loss, **value_metrics(*self._objective.restored(rest).reshape(2, -1))}
        return {**loss, **_of_set_counts(rest, self._examples)}


def value_metrics(predicted: np.ndarray, wanted: np.ndarray) -> dict[str, float]:
    """A correlation with numbers that are all the same is given as 0."""

    def correlation(left: np.ndarray, right: np.ndarray) -> float:
        return float(np.corrcoef(left, right)[0, 1]) if np.ptp(left) > 0 and np.ptp(right) > 0 else 0.0

    def ranks(numbers: np.ndarray) -> np.ndarray:
        ordered = np.sort(numbers)
        return ordered.searchsorted(numbers) + ordered.searchsorted(numbers, "right")

    return {
        "eval_mse": float(np.mean((predicted - wanted) ** 2)),
        "eval_mae": float(np.mean(np.abs(predicted - wanted))),
        "eval_pearson": correlation(predicted, wanted),
        "eval_spearman": correlation(ranks(predicted), ranks(wanted)),
    }


def set_metrics(predicted: np.ndarray, wanted: np.ndarray) -> dict[str, float]:
    """From a true or a false for each example and label."""
    return _of_set_counts(_set_counts(predicted, wanted), len(wanted))


def _set_counts(predicted: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The examples that are wholly right, each label's hits, and how often each was predicted or present."""
    return np.hstack(
        [(predicted == wanted).all(1).sum(), (predicted & wanted).sum(0), predicted.sum(0) + wanted.sum(0)]
    )


def _of_set_counts(counts: np.ndarray, examples: int) -> dict[str, float]:
    found, met = counts[1:].reshape(2, -1)
    micro = float(2 * found.sum() / max(met.sum(), 1))
    return {"eval_accuracy": float(counts[0] / examples), "eval_f1": _mean_f1(found, met), "eval_f1_micro": micro}


def _mean_f1(found: np.ndarray, met: np.ndarray) -> float:
    return float(np.mean(2 * found[met > 0] / met[met > 0])) if met.any() else 0.0
