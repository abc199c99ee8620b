"""The program behind `sm-launch evaluate`, for models that are scored token by token.

It takes a file to write its JSON to, the saved model's folder, the data, and then the trainer's arguments.
"""

from __future__ import annotations

import contextlib
import json
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Iterator, Sequence, cast

import numpy as np
import torch
from transformers import PreTrainedModel

from sm_launch.entry_points.data import DataError, listed
from sm_launch.entry_points.default_handlers.loading import model_fn
from sm_launch.entry_points.hf import preparation
from sm_launch.entry_points.hf.dataset.batches import Batch, Batches, Schedule, Share
from sm_launch.entry_points.hf.loop.forward import ForwardPass
from sm_launch.entry_points.hf.loop.testing import Exam, read_exam
from sm_launch.entry_points.hf.model import pretrained
from sm_launch.entry_points.hf.options import parsing
from sm_launch.entry_points.hf.trainer_log import Metrics, Report, silence_libraries
from sm_launch.entry_points.hf.usage_error import UsageError
from sm_launch.entry_points.shared.tasks import TASKS

if TYPE_CHECKING:
    from transformers import Pipeline

# Each token of a batch has a number for each word of the vocabulary.
_TOKENS_A_BATCH = 1024
_PROGRESS_SECONDS = 15


def evaluate(folder: str, data: Path, argv: Sequence[str], scratch: Path) -> dict[str, object]:
    options, given, _ = parsing.parse_for(argv, {"seed": "int", "data_seed": "int"}, bool, whole=False)
    task, pipeline = TASKS[options.task], cast("Pipeline", model_fn(folder))
    if not hasattr(pipeline, "tokenizer"):
        raise UsageError(f"only a Transformers model can be scored for {task.name}. Use `sm-launch predict --file`.")
    model, tokenizer = pipeline.model, pipeline.tokenizer
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
    source = pretrained.Source("the model", folder, model.config, tokenizer)
    length = pipeline.trained.max_length or pretrained.sequence_length(options.max_seq_length, source, task)
    names = _labels(model) if task.has_labels else []
    reader, seed = preparation.reader_of(data, task, options, "test"), given.get("data_seed", given.get("seed", 42))
    exam, _ = read_exam(reader, source, options, length, names, seed, scratch, Report(speaks=True))
    if exam.unknown and len(exam.unknown) == len(reader.labels):
        raise UsageError(f"{data} has none of the model's labels, {listed(names, 5)}. Spell them as the model does.")
    found: dict[str, object] = {
        "examples": len(exam.examples.corpus.first_rows),
        "metrics": _scores(exam, model, task.head),
    }
    device, dtype = model.device, model.dtype
    del model, pipeline
    with contextlib.suppress(UsageError):
        if options.model:
            start = pretrained.open_source(options.model, task)
            model, untrained = pretrained.load(start, task, ())
            # A score compares only if it is of the same tokens, and of a head that was trained for these labels.
            is_alike = start.tokenizer.get_vocab() == tokenizer.get_vocab() and (not names or _labels(model) == names)
            if is_alike and not untrained:
                found["starting_metrics"] = _scores(exam, model.to(device, dtype), task.head)
    return found


def _labels(model: PreTrainedModel) -> list[str]:
    return [str(name).replace("LABEL_", "", 1) for _, name in sorted(model.config.id2label.items())]


def _scores(exam: Exam, model: PreTrainedModel, head: str) -> Metrics:
    forward, batches = (
        ForwardPass(model.eval(), head, False, model.device, lambda each: each, None),
        Batches(exam.examples),
    )
    schedule = Schedule(
        exam.examples, max(_TOKENS_A_BATCH // exam.examples.lengths.max(), 1), strategy="group_by_length"
    )

    def passes() -> Iterator[tuple[Share, Batch]]:
        said = time.monotonic()
        for number, share in enumerate(schedule.shares(0)):
            if time.monotonic() - said > _PROGRESS_SECONDS:
                said = time.monotonic()
                print(f"Scoring: {number / schedule.steps_per_epoch:.0%}", flush=True)
            yield share, batches[share]

    @torch.no_grad()
    def predict(batch: Batch) -> tuple[float, np.ndarray]:
        loss, predictions = forward.predict(model, {name: part.to(model.device) for name, part in batch.items()})
        return loss.item(), forward.at_labels(predictions.cpu(), batch["labels"]).numpy()

    return exam.scores(passes(), predict)


if __name__ == "__main__":
    silence_libraries()
    answer = Path(sys.argv[1])
    try:
        result = evaluate(sys.argv[2], Path(sys.argv[3]), sys.argv[4:], answer.with_name("tokens"))
    except (DataError, UsageError) as error:
        result = {"error": str(error)}
    answer.write_text(json.dumps(result))
