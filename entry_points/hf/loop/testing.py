"""Scoring a finished model on examples that had no say in it, and so none in its labels."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Iterable, Iterator, Sequence

import numpy as np

from sm_launch.entry_points.data import listed
from sm_launch.entry_points.data.examples import Reader
from sm_launch.entry_points.data.labels import Shape
from sm_launch.entry_points.hf import devices, preparation
from sm_launch.entry_points.hf.dataset.batches import IGNORED, Batch, Share
from sm_launch.entry_points.hf.dataset.scores import Scores, TargetScores
from sm_launch.entry_points.hf.model.pretrained import Source
from sm_launch.entry_points.hf.options.parsing import Options
from sm_launch.entry_points.hf.trainer_log import Metrics, Report

# An interpreter that serves a model need not be able to import the Trainer.
if TYPE_CHECKING:
    from sm_launch.entry_points.hf.loop.checkpointing import TrainerCheckpoints
    from sm_launch.entry_points.hf.loop.trainer import BuiltinTrainer

_PASSES_BETWEEN_LOOKS = 8


class Exam:
    """A file's examples, with their labels matched by name to the model's `names`."""

    def __init__(
        self,
        reader: Reader,
        source: Source,
        options: Options,
        length: int,
        names: Sequence[str],
        seed: int,
        cache: Path,
        report: Report,
    ) -> None:
        tokens, summary = preparation.read(reader, source, options, length, cache, report)
        self._head, self._known, self.shape = reader.task.head, len(names), Shape(*summary.shape)
        # These get ids past the model's, which it never predicts.
        self.unknown = [name for name in summary.stored_order if name not in names]
        if self.unknown:
            lacking = listed(self.unknown, 10)
            report.say(f"warning: the model lacks the labels {lacking}, so they count as missed, and there is no loss.")
        self._names = [*names, *self.unknown]
        classes = [self._names.index(name) for name in summary.stored_order]
        self._objective = source.objective._replace(width=len(self._names))
        self.examples = preparation.examples_of(tokens, reader.task, source, options, seed, classes, self._objective)
        self._pieced = list(tokens.pieced_sentences(np.array(classes))) if self._head == "token" else []

    def scores(
        self,
        passes: Iterable[tuple[Share, Batch]],
        predict: Callable[[Batch], tuple[float, np.ndarray]],
        add_up: Callable[[list[float]], list[float]] = list,
    ) -> Metrics:
        """`add_up` sums each number over the workers."""
        has_targets, scores = self._objective.has_targets, self._empty()
        for share, batch in passes:
            wanted = batch["labels"] != IGNORED
            labels = batch["targets"][: len(share.indices)] if has_targets else batch["labels"][wanted]
            if self.unknown:
                batch["labels"] = batch["labels"].clamp(max=self._known - 1)
            if has_targets:
                batch["targets"] = batch["targets"][:, : self._known].contiguous()
            loss, predictions = predict(batch)
            if has_targets:
                predictions = np.pad(predictions, ((0, 0), (0, len(self.unknown))))
            scores.add(loss, predictions, labels.numpy(), wanted.sum(1).numpy(), share.indices)
        metrics = scores.metrics(add_up(scores.counts()))
        return {name: value for name, value in metrics.items() if not (self.unknown and name == "eval_loss")}

    def _empty(self) -> Scores | TargetScores:
        if self._objective.has_targets:
            return TargetScores(self._objective, len(self.examples.lengths))
        return Scores(self._head, self._names, self._pieced)


class _Signalled(Exception):
    pass


def final_metrics(exam: Exam, trainer: BuiltinTrainer, checkpoints: TrainerCheckpoints) -> Metrics:
    """Every worker calls this. The model is not saved yet, so the test gives way to a stop or to the deadline."""
    args, batches = trainer.args, trainer.batches(exam.examples, trainer.args.per_device_eval_batch_size)

    def passes() -> Iterator[tuple[Share, Batch]]:
        for number, share in enumerate(dataclasses.replace(trainer.eval_schedule, examples=exam.examples).shares(0)):
            if number % _PASSES_BETWEEN_LOOKS == 0 and devices.sum_over_workers([checkpoints.is_signalled], args)[0]:
                raise _Signalled
            yield share, batches[share]

    trainer.model.eval()
    try:
        metrics = exam.scores(passes(), trainer.predict_batch, lambda counts: devices.sum_over_workers(counts, args))
    except _Signalled:
        trainer.report.say("warning: no time was left for the test channel. Score it with `sm-launch evaluate`.")
        return {}
    return {name.replace("eval_", "test_", 1): value for name, value in metrics.items()}
