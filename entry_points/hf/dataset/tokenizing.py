"""Turn each task's examples into tokens and labels. A label stands at the position whose output must predict it."""

from __future__ import annotations

from typing import Iterable, Iterator, Sequence

import numpy as np

from sm_launch.entry_points.data.examples import Example
from sm_launch.entry_points.default_handlers.sentences import windows
from sm_launch.entry_points.hf.dataset import sft, words
from sm_launch.entry_points.hf.dataset.batches import IGNORED
from sm_launch.entry_points.hf.dataset.encoder import Encoded, Encoder
from sm_launch.entry_points.shared.tasks import INSTRUCTIONS, LABELLED_TEXTS, PROSE, SCORED_TEXTS, TAGGED_WORDS, Task


def encode(task: Task, encoder: Encoder, examples: Sequence[Example]) -> Iterator[Encoded]:
    return mlm(encoder, examples) if task.masks else _ENCODERS[task.reads](encoder, examples)


def mlm(encoder: Encoder, examples: Sequence[Example]) -> Iterator[Encoded]:
    special = frozenset(encoder.tokenizer.all_special_ids)
    for ids in encoder.first_ids([example.text for example in examples]):
        cut = encoder.cut(ids)
        yield Encoded(ids, (), len(ids) - sum(map(special.__contains__, ids)), cut)


def causal_lm(encoder: Encoder, examples: Sequence[Example]) -> Iterator[Encoded]:
    end = encoder.tokenizer.eos_token_id
    for ids in encoder.first_ids([example.text for example in examples]):
        # The model learns to stop from one end token.
        whole = ids if end is None or ids[-1:] == [end] else [*ids, end]
        kept = whole[: encoder.max_length]
        # The last token is only ever a label, so it is no input.
        yield Encoded(kept[:-1], kept[-1:], max(len(kept) - 1, 0), len(kept) < len(whole))


def joined(lines: Iterable[Encoded], length: int) -> Iterator[Encoded]:
    """What `causal_lm` gave, end to end and cut into full contexts. Each token but the first is a label once."""
    tokens: list[int] = []
    for line in lines:
        tokens += [*line.ids, *line.labels]
        used = (len(tokens) - 1) // length * length
        for end in range(length, used + 1, length):
            yield Encoded(tokens[end - length : end], tokens[end : end + 1], length, False)
        del tokens[:used]
    if len(tokens) > 1:
        yield Encoded(tokens[:-1], tokens[-1:], len(tokens) - 1, False)


def classification(encoder: Encoder, examples: Sequence[Example]) -> Iterator[Encoded]:
    """Of several labels the one that was met last stands at the position, so the hold-out gets the rare ones too."""
    singles = iter(encoder.first_ids([example.text for example in examples if not example.text_pair]))
    for example in examples:
        if example.text_pair:
            ids, second, cut = encoder.pair(example.text, example.text_pair)
        else:
            ids, second = next(singles), 0
            cut = encoder.cut(ids)
        numbers = [encoder.number(label) for label in example.classes] if ids else []
        targets = [example.value] if example.value is not None else [] if example.label else numbers or [-1]
        labels = [IGNORED] * len(ids)
        if ids:
            # A decoder's head reads the last token that is not padding.
            text = np.flatnonzero(np.not_equal(ids, encoder.tokenizer.pad_token_id)) if encoder.pools_last else []
            labels[text[-1] if len(text) else 0] = max(numbers, default=0)
        yield Encoded(ids, labels, int(bool(ids)), cut, second=second, targets=targets)


def token_classification(encoder: Encoder, examples: Sequence[Example]) -> Iterator[Encoded]:
    # A sentence is tokenised as running text, since that is what an endpoint gets. A word's first token gets its tag.
    sentences = [
        (example.words, example.tags) if encoder.first_split else words.without_spaces(example.words, example.tags)
        for example in examples
    ]
    opening, closing = encoder.opening, encoder.closing
    room = encoder.max_length - len(opening) - len(closing)
    for (sentence, tags), tokens in zip(sentences, encoder.tokens([" ".join(sentence) for sentence, _ in sentences])):
        encoder.telling_words.update(words.telling(sentence))
        parts, is_read = [], bytearray(len(sentence))
        for window in windows(sentence, tokens, room, encoder.stride):
            ids = [*opening, *window.ids, *closing]
            labels = [IGNORED] * len(ids)
            for position, word in window.words:
                labels[len(opening) + position], is_read[word] = encoder.number(tags[word]), True
            parts.append(Encoded(ids, labels, len(window.words), False))
        unread = [(word, encoder.number(tag)) for word, tag in enumerate(tags) if not is_read[word]]
        encoder.unseen_words += len(unread)
        first = parts[0] if parts else Encoded([encoder.tokenizer.pad_token_id], [IGNORED], 0, False)
        yield first._replace(more=parts[1:], unread=unread)


_ENCODERS = {
    PROSE: causal_lm,
    INSTRUCTIONS: sft.encode,
    LABELLED_TEXTS: classification,
    SCORED_TEXTS: classification,
    TAGGED_WORDS: token_classification,
}
