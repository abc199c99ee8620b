"""Instruction tuning's tokens and labels: the loss reads the answers, each with its end token, and nothing else."""

from __future__ import annotations

import contextlib
import itertools
from dataclasses import dataclass, field
from typing import Any, Iterator, Sequence

from sm_launch.entry_points.data import DataError
from sm_launch.entry_points.data.examples import Example
from sm_launch.entry_points.hf import answers
from sm_launch.entry_points.hf.batches import IGNORED
from sm_launch.entry_points.hf.chat import Inexpressible, Template
from sm_launch.entry_points.hf.dialect import Dialect
from sm_launch.entry_points.hf.encoding import Encoded, Encoder


@dataclass
class _Sequence:
    ids: list[int] = field(default_factory=list)
    # One for each token: the token itself where it is part of an answer.
    targets: list[int] = field(default_factory=list)

    def extend(self, prompt: list[int], answer: list[int]) -> None:
        """`prompt` begins with the tokens so far."""
        self.targets += [IGNORED] * (len(prompt) - len(self.ids)) + answer
        self.ids = prompt + answer

    def encoded(self, max_length: int) -> Encoded:
        labels = self.targets[1:max_length]
        # Nothing reads what follows the last answer.
        while labels and labels[-1] == IGNORED:
            labels.pop()
        return Encoded(self.ids[: len(labels)], labels, len(labels) - labels.count(IGNORED), len(self.ids) > max_length)


def encode(encoder: Encoder, examples: Sequence[Example]) -> Iterator[Encoded]:
    for is_chat, run in itertools.groupby(examples, key=lambda example: bool(example.messages)):
        if is_chat:
            chats = Chats(encoder.tokenizer)
            yield from (chats.encode(encoder, example) for example in run)
        else:
            yield from _completions(encoder, list(run))


def _completions(encoder: Encoder, examples: Sequence[Example]) -> Iterator[Encoded]:
    # They are tokenised apart, so that a prompt ends in the same tokens as when an endpoint gets it alone.
    prompts = encoder.first_ids([example.text for example in examples])
    completions = encoder.first_ids([example.completion for example in examples], special=False)
    end = encoder.tokenizer.eos_token_id
    for example, prompt, completion in zip(examples, prompts, completions):
        sequence = _Sequence()
        sequence.extend(encoder.unclosed(prompt), _ended(completion, [] if end is None else [end], encoder, example))
        yield sequence.encoded(encoder.max_length)


class Chats:
    """Conversations, as one tokenizer's template writes them."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._dialect = tokenizer, Dialect(tokenizer)
        self._whole_shapes: set[int] = set()

    def encode(self, encoder: Encoder, example: Example) -> Encoded:
        """One sequence, unless the template writes an answer differently in the prompts that follow it."""
        template = Template(self._tokenizer, example.tools, example.template_options)
        messages = self._dialect.spelled(example.messages)
        sequences, is_cut = [_Sequence()], False
        for turn in answers.trained_turns(messages):
            shape = answers.shape(example, turn)
            with _refusing(example):
                prompt, answer = answers.exchange(template, messages, turn)
                if shape not in self._whole_shapes:
                    answers.refuse_dropped_parts(template, messages, turn)
                    self._whole_shapes.add(shape)
            answer = self._dialect.closed(answer, messages[turn])
            prompt_ids, both = encoder.first_ids([prompt, prompt + answer], special=False)
            if len(prompt_ids) >= encoder.max_length:
                is_cut = True
                break
            if both[: len(prompt_ids)] == prompt_ids:
                answer_ids = both[len(prompt_ids) :]
            else:
                # A token spans the seam, and a model cannot take back the end of its prompt.
                (answer_ids,) = encoder.first_ids([answer], special=False)
            if prompt_ids[: len(sequences[-1].ids)] != sequences[-1].ids:
                sequences.append(_Sequence())
            sequences[-1].extend(prompt_ids, _ended(answer_ids, self._dialect.end_tokens, encoder, example))
        first, *more = (sequence.encoded(encoder.max_length) for sequence in sequences)
        return first._replace(cut=is_cut or any(part.cut for part in (first, *more)), more=more)


def _ended(answer: list[int], end_tokens: Sequence[int], encoder: Encoder, example: Example) -> list[int]:
    """With one end token, from which the model learns to stop. Some data has one typed in already."""
    body = list(answer)
    while body and body[-1] in end_tokens:
        body.pop()
    within = next((token for token in body if token in end_tokens), None)
    if within is not None:
        raise DataError(
            f"{example.where} has the model's end token {encoder.tokenizer.decode([within])} within an answer, "
            "so the model would stop there. Remove it, or give each turn a message of its own."
        )
    return body + (answer[-1:] if len(body) < len(answer) else list(end_tokens[:1]))


@contextlib.contextmanager
def _refusing(example: Example) -> Iterator[None]:
    try:
        yield
    except Inexpressible as error:
        raise DataError(f"{example.where}: the model's chat template {error.cause}. {error.fix}") from error
