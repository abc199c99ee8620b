"""An example as the trainer sees it: its text in pieces, of which the loss reads some."""

from __future__ import annotations

import itertools
import os
from typing import Sequence

import numpy as np
from transformers import PreTrainedTokenizerBase

from sm_launch.entry_points.hf.dataset.batches import IGNORED
from sm_launch.entry_points.hf.dataset.corpus import LabelledExamples, MaskedExamples
from sm_launch.entry_points.hf.dataset.marking import Piece, marked
from sm_launch.entry_points.shared.tasks import Task

_MOST_LOGGED = 2000


def first_example(
    examples: LabelledExamples | MaskedExamples,
    task: Task,
    tokenizer: PreTrainedTokenizerBase,
    label_names: Sequence[str],
) -> str:
    """A line for the job's log."""
    # On one line, so that no line of the user's data passes for one of the trainer's.
    text = marked(split(examples, 0, task, tokenizer, label_names)).replace("\n", "\\n").replace("\r", "\\r")
    if len(text) > _MOST_LOGGED:
        text = f"{text[: _MOST_LOGGED // 2]} [...] {text[-_MOST_LOGGED // 2 :]}"
    return f"An example, in which the loss reads what is within [[ ]]: {text}"


def split(
    examples: LabelledExamples | MaskedExamples,
    index: int,
    task: Task,
    tokenizer: PreTrainedTokenizerBase,
    label_names: Sequence[str],
) -> list[Piece]:
    # As in a batch, a label stands at the position whose output must predict it.
    ids, labels = examples.example(index, 0)
    is_trained = labels != IGNORED
    if task.head == "example":
        (text,) = _texts(tokenizer, ids.tolist(), [len(ids)])
        stored = examples.corpus.targets(index)
        if task.regresses:
            names = [f"{stored[0]:.12g}"]
        elif len(stored) and isinstance(examples, LabelledExamples):
            names = [label_names[label] for label in np.flatnonzero(examples.targets(index))] or ["(no label)"]
        else:
            names = [label_names[label] for label in labels[is_trained]]
        return [Piece(text, False), *(Piece(name, True, label=name) for name in names)]
    if task.generates:
        tokens, flags = [*ids.tolist(), int(labels[-1])], [False, *is_trained.tolist()]
    else:
        # A masked token is shown as the one that the model has to find.
        shown = np.where(is_trained, labels, ids) if task.masks else ids
        tokens, flags = shown.tolist(), is_trained.tolist()
    ends = []
    for trained, run in itertools.groupby(range(1, len(tokens) + 1), key=lambda end: flags[end - 1]):
        places = list(run)
        # An answer is one piece, but each masked or tagged token has something of its own to show.
        ends += places if trained and not task.generates else places[-1:]
    pieces = []
    for text, end in zip(_texts(tokenizer, tokens, ends), ends):
        if task.generates or not flags[end - 1]:
            pieces.append(Piece(text, flags[end - 1]))
        elif task.head == "token":
            pieces.append(Piece(text, True, label=label_names[labels[end - 1]]))
        else:
            pieces.append(Piece(text, True, input=tokenizer.decode([int(ids[end - 1])]).strip()))
    return pieces


def _texts(tokenizer: PreTrainedTokenizerBase, tokens: list[int], ends: Sequence[int]) -> list[str]:
    """The text between one end and the next. A token's spaces depend on those before it, so none is decoded alone."""

    def decoded(end: int) -> str:
        return tokenizer.decode(tokens[:end], clean_up_tokenization_spaces=False)

    whole = decoded(len(tokens))
    places = [0, *(len(os.path.commonprefix([decoded(end), whole])) for end in ends)]
    return [whole[start:end] for start, end in zip(places, places[1:])]
