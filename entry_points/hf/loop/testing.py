"""Scoring a model on the validation examples, or on a file that had no say in it, and so none in its labels."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Callable, Iterable, Sequence

import numpy as np

from sm_launch.entry_points.data import listed
from sm_launch.entry_points.data.examples import Reader
from sm_launch.entry_points.data.labels import Shape
from sm_launch.entry_points.hf import preparation
from sm_launch.entry_points.hf.dataset.batches import IGNORED, Batch, Share
from sm_launch.entry_points.hf.dataset.corpus import LabelledExamples, MaskedExamples
from sm_launch.entry_points.hf.dataset.objective import Objective
from sm_launch.entry_points.hf.dataset.scores import Scores, Sentence, TargetScores
from sm_launch.entry_points.hf.model.pretrained import Source
from sm_launch.entry_points.hf.options.parsing import Options
from sm_launch.entry_points.hf.trainer_log import Metrics, Report


@dataclasses.dataclass
class Exam:
    examples: LabelledExamples | MaskedExamples
    head: str
    objective: Objective
    # The model's labels.
    names: Sequence[str]
    pieced: Sequence[Sentence]
    # The other labels of the examples. These have ids past the model's, which it never predicts.
    unknown: Sequence[str] = ()
    # The rows and the predicted tags or the logits of this worker's batches, when they were last scored.
    predicted: list[tuple[Sequence[int], np.ndarray]] = dataclasses.field(default_factory=list)

    def scores(
        self,
        passes: Iterable[tuple[Share, Batch]],
        predict: Callable[[Batch], tuple[float, np.ndarray]],
        add_up: Callable[[list[float]], list[float]] = list,
    ) -> Metrics:
        """`add_up` sums each number over the workers."""
        has_targets, scores, self.predicted = self.objective.has_targets, self._empty(), []
        for share, batch in passes:
            wanted = batch["labels"] != IGNORED
            labels = batch["targets"][: len(share.indices)] if has_targets else batch["labels"][wanted]
            if self.unknown:
                batch["labels"] = batch["labels"].clamp(max=len(self.names) - 1)
            if has_targets:
                batch["targets"] = batch["targets"][:, : len(self.names)].contiguous()
            loss, predictions = predict(batch)
            if has_targets:
                predictions = np.pad(predictions, ((0, 0), (0, len(self.unknown))))
            scores.add(loss, predictions, labels.numpy(), wanted.sum(1).numpy(), share.indices)
            if self.names:
                self.predicted.append((share.indices, predictions))
        metrics = scores.metrics(add_up(scores.counts()))
        return {name: value for name, value in metrics.items() if not (self.unknown and name == "eval_loss")}

    def _empty(self) -> Scores | TargetScores:
        if self.objective.has_targets:
            return TargetScores(self.objective, len(self.examples.lengths))
        return Scores(self.head, [*self.names, *self.unknown], self.pieced)


def read_exam(
    reader: Reader,
    source: Source,
    options: Options,
    length: int,
    names: Sequence[str],
    seed: int,
    cache: Path,
    report: Report,
) -> tuple[Exam, Shape]:
    """A file's examples, with their labels matched by name to the model's `names`."""
    tokens, summary = preparation.read(reader, source, options, length, cache, report)
    if unknown := [name for name in summary.stored_order if name not in names]:
        lacking = listed(unknown, 10)
        report.say(f"warning: the model lacks the labels {lacking}, so they count as missed, and there is no loss.")
    every, head = [*names, *unknown], reader.task.head
    classes = [every.index(name) for name in summary.stored_order]
    objective = source.objective._replace(width=len(every))
    examples = preparation.examples_of(tokens, reader.task, source, options, seed, classes, objective)
    pieced = list(tokens.pieced_sentences(np.array(classes))) if head == "token" else []
    return Exam(examples, head, objective, names, pieced, unknown), Shape(*summary.shape)
