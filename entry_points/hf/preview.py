"""The program behind `sm-launch preview`: the trainer's own reading and tokenising of a job's data, with no weights.

It takes a file to write its JSON to, how many rows are wanted, and then the trainer's arguments.
"""

from __future__ import annotations

import itertools
import json
import sys
import tempfile
from pathlib import Path
from typing import Iterable, Iterator, NamedTuple, Sequence

import numpy as np

from sm_launch.entry_points.data import DataError
from sm_launch.entry_points.data.examples import Example
from sm_launch.entry_points.hf import preparation
from sm_launch.entry_points.hf.dataset import answers, corpus, pieces, sft, tokenizing
from sm_launch.entry_points.hf.dataset.encoder import Encoded, Encoder
from sm_launch.entry_points.hf.dataset.marking import Shown
from sm_launch.entry_points.hf.dataset.objective import Objective
from sm_launch.entry_points.hf.job_environment import JobEnvironment
from sm_launch.entry_points.hf.model import pretrained
from sm_launch.entry_points.hf.model.pretrained import Source
from sm_launch.entry_points.hf.options import parsing
from sm_launch.entry_points.hf.options.parsing import Options
from sm_launch.entry_points.hf.trainer_log import silence_libraries
from sm_launch.entry_points.hf.usage_error import UsageError
from sm_launch.entry_points.shared.tasks import TASKS

# This is the default of TrainingArguments, which the preview does not build.
_DEFAULT_SEED = 42


class _Row(NamedTuple):
    where: str
    encoded: Encoded


def first_examples(
    job: JobEnvironment, source: Source, ours: Options, seed: int, count: int, scratch: Path
) -> list[Shown]:
    task = TASKS[ours.task]
    length = pretrained.sequence_length(ours.max_seq_length, source, task)
    encoder = preparation.encoder_for(ours, task, source, length)
    readers = preparation.readers_for(ours, task, job)
    if task.reads_chats:
        _refuse_inexpressible(itertools.chain(*readers.values()), encoder)
    rows: Iterator[_Row] = (
        _Row(example.where, encoded)
        for example in readers["train"]
        for encoded in tokenizing.encode(task, encoder, [example])
        if any(part.count for part in encoded.parts)
    )
    if context := preparation.context_length(ours, task, length):
        contexts = tokenizing.joined((row.encoded for row in rows), context)
        rows = (_Row(f"{job.train}, context {number}", each) for number, each in enumerate(contexts, 1))
    kept = list(itertools.islice(rows, count))
    if count and not kept:
        raise UsageError(f"every example has nothing to learn within {length} tokens. Raise --max_seq_length.")
    if not kept:
        return []
    corpus.write(scratch, (row.encoded for row in kept))
    tokens = corpus.Corpus.open(scratch)
    examples = preparation.examples_of(
        tokens, task, source, ours, seed, range(len(encoder.met)), Objective(width=len(encoder.met))
    )
    shown = []
    # A row's sequences follow its first, which is part 0.
    for index, row in enumerate(np.cumsum(tokens.parts == 0) - 1):
        split = pieces.split(examples, index, task, source.tokenizer, list(encoder.met))
        shown.append(Shown(kept[row].where, split, kept[row].encoded.cut))
    return shown


def _refuse_inexpressible(examples: Iterable[Example], encoder: Encoder) -> None:
    """One chat of each shape is written, so that this takes little longer than reading the data."""
    chats, met = sft.Chats(encoder.tokenizer), set()
    for example in examples:
        if example.messages and (shape := answers.shapes(example)[-1]) not in met:
            met.add(shape)
            chats.encode(encoder, example)


def main(answer: Path, count: int, argv: Sequence[str]) -> None:
    silence_libraries()
    result: dict[str, object] = {"has_tokenizer": False}
    with tempfile.TemporaryDirectory(prefix="sm-launch-preview-") as folder:
        try:
            ours, given, _ = parsing.parse(argv)
            job, scratch = JobEnvironment.from_environment(), Path(folder)
            source = pretrained.open_for(ours, job.model, scratch, with_weights=False)
            result["has_tokenizer"] = True
            seed = given.get("data_seed", given.get("seed", _DEFAULT_SEED))
            result["examples"] = first_examples(job, source, ours, seed, count, scratch)
        except (DataError, UsageError) as error:
            result["error"] = str(error)
    answer.write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
