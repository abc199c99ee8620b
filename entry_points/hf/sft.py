"""Instruction tuning's tokens and labels: the loss reads the answers, each with its end token, and nothing else."""

from __future__ import annotations

import itertools
from typing import Iterator, Sequence

from sm_launch.entry_points.data.examples import Example
from sm_launch.entry_points.hf import chat
from sm_launch.entry_points.hf.batches import IGNORED
from sm_launch.entry_points.hf.encoding import Encoded, Encoder


def encode(encoder: Encoder, examples: Sequence[Example]) -> Iterator[Encoded]:
    for is_chat, run in itertools.groupby(examples, key=lambda example: bool(example.messages)):
        for ids, answers in (_conversations if is_chat else _completions)(encoder, list(run)):
            labels = [token if answer else IGNORED for token, answer in zip(ids, answers)][1 : encoder.max_length]
            while labels and labels[-1] == IGNORED:  # nothing reads what follows the last answer
                labels.pop()
            count = len(labels) - labels.count(IGNORED)
            yield Encoded(ids[: len(labels)], labels, count, any(answers[encoder.max_length :]))


def _completions(encoder: Encoder, examples: Sequence[Example]) -> Iterator[tuple[list[int], list[bool]]]:
    # Apart, so that a prompt ends in the same tokens as when an endpoint gets it alone.
    prompts = encoder([example.text for example in examples])["input_ids"]
    completions = encoder([example.completion for example in examples], add_special_tokens=False)["input_ids"]
    for prompt, completion in zip(map(encoder.unclosed, prompts), map(encoder.ended, completions)):
        yield prompt + completion, [False] * len(prompt) + [True] * len(completion)


def _conversations(encoder: Encoder, examples: Sequence[Example]) -> Iterator[tuple[list[int], list[bool]]]:
    texts, spans = zip(*(chat.render(encoder.tokenizer, example) for example in examples))
    encoded = encoder(texts, add_special_tokens=False, return_offsets_mapping=True)
    for ids, offsets, answers in zip(encoded["input_ids"], encoded["offset_mapping"], spans):
        ends = [end for _, end in offsets]
        yield ids, [any(first < end <= last for first, last in answers) for end in ends]
