"""Instruction tuning's tokens and labels: the loss reads the answers, each with its end token, and nothing else."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass, field
from typing import Iterator, Sequence

from transformers import PreTrainedTokenizerBase

from sm_launch.entry_points.data import DataError
from sm_launch.entry_points.data.examples import Example
from sm_launch.entry_points.hf.dataset import answers
from sm_launch.entry_points.hf.dataset.answers import Dialect
from sm_launch.entry_points.hf.dataset.batches import IGNORED
from sm_launch.entry_points.hf.dataset.chat_template import Inexpressible, Template
from sm_launch.entry_points.hf.dataset.encoder import Encoded, Encoder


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
    completions = _continuations(encoder, [example.completion for example in examples])
    end = encoder.tokenizer.eos_token_id
    for example, prompt, completion in zip(examples, prompts, completions):
        sequence = _Sequence()
        # Some tokenizers close a text with an end token, which must not come between the prompt and its answer.
        unclosed = prompt[: len(prompt) - len(encoder.closing)]
        sequence.extend(unclosed, _ended(completion, [] if end is None else [end], encoder, example))
        yield sequence.encoded(encoder.max_length)


def _continuations(encoder: Encoder, texts: Sequence[str]) -> list[list[int]]:
    """The ids of texts that follow a prompt. SentencePiece would begin each with a space that the data lacks."""
    line_end, *rows = encoder.first_ids(["\n", *(f"\n{text}" for text in texts)], special=False)
    return [
        ids[len(line_end) :]
        if ids[: len(line_end)] == line_end and len(ids) <= encoder.max_length
        else encoder.first_ids([text], special=False)[0]
        for text, ids in zip(texts, rows)
    ]


class Chats:
    """Conversations, as one tokenizer's template writes them."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer, self._dialect = tokenizer, Dialect(tokenizer)
        self._whole_shapes: set[int] = set()
        added = getattr(tokenizer, "added_tokens_decoder", {}) if tokenizer.is_fast else {}
        ends = [added[token] for token in self._dialect.end_tokens if token in added]
        # The text before such a token is tokenised the same whatever follows, and so is the text from it on.
        walls = [re.escape(end.content) for end in ends if not (end.lstrip or end.normalized or end.single_word)]
        self._wall = re.compile("|".join([*walls, r"\Z"]))

    def encode(self, encoder: Encoder, example: Example) -> Encoded:
        """One sequence, unless the template writes an answer differently in the prompts that follow it."""
        template = Template(self._tokenizer, example.tools, example.template_options)
        messages = self._dialect.spelled(example.messages)
        sequences, is_cut = [_Sequence()], False
        shapes = answers.shapes(example)
        known: dict[str, list[int]] = {}
        for turn in answers.trained_turns(messages):
            try:
                prompt, answer = answers.exchange(template, messages, turn)
                if shapes[turn] not in self._whole_shapes:
                    answers.refuse_dropped_parts(template, messages, turn)
                    self._whole_shapes.add(shapes[turn])
            except Inexpressible as error:
                raise DataError(f"{example.where}: the model's chat template {error.cause}. {error.fix}") from error
            answer = self._dialect.closed(answer, messages[turn])
            prompt_ids, both = self._ids(encoder, prompt, known), self._ids(encoder, prompt + answer, known)
            if len(prompt_ids) >= encoder.max_length:
                is_cut = True
                break
            if both[: len(prompt_ids)] == prompt_ids:
                answer_ids = both[len(prompt_ids) :]
            else:
                # A token spans the seam, and a model cannot take back the end of its prompt.
                (answer_ids,) = _continuations(encoder, [answer])
            if prompt_ids[: len(sequences[-1].ids)] != sequences[-1].ids:
                sequences.append(_Sequence())
            sequences[-1].extend(prompt_ids, _ended(answer_ids, self._dialect.end_tokens, encoder, example))
        first, *more = (sequence.encoded(encoder.max_length) for sequence in sequences)
        return first._replace(cut=is_cut or any(part.cut for part in (first, *more)), more=more)

    def _ids(self, encoder: Encoder, text: str, known: dict[str, list[int]]) -> list[int]:
        """Each prompt repeats the turns before it, so `known` keeps the ids of each turn's text."""
        ids: list[int] = []
        start = 0
        for wall in self._wall.finditer(text):
            piece, start = text[start : wall.start()], wall.start()
            if piece not in known:
                (known[piece],) = encoder.first_ids([piece], special=False)
            ids += known[piece]
            if len(ids) > encoder.max_length:
                break
        return ids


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
