"""A text's tokens, of which no more are made than are read."""

from __future__ import annotations

import itertools
import sys
from typing import TYPE_CHECKING, Iterable, Iterator, Sequence, Tuple

if TYPE_CHECKING:
    import torch
    from transformers import Pipeline, PreTrainedTokenizerBase

# An id, and the start and end of its characters. One that is longer than a stretch seems to end with that.
Token = Tuple[int, int, int]
# A tokenizer takes over a hundred bytes for each character, so a longer text is given to it in stretches.
STRETCH = 16_384
# How many characters away a token may depend on, on either side.
_REACH = 1024
QUIET = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}


def padded(pipeline: Pipeline, rows: Sequence[Sequence[int]], left: bool) -> dict[str, torch.Tensor]:
    import torch

    width = max(map(len, rows))

    def tensor(lists: Iterable[Sequence[int]], filler: int) -> torch.Tensor:
        pairs = ((list(row), [filler] * (width - len(row))) for row in lists)
        return torch.tensor([pad + row if left else row + pad for row, pad in pairs], device=pipeline.device)

    mask = tensor(([1] * len(row) for row in rows), 0)
    return {"input_ids": tensor(rows, pipeline.tokenizer.pad_token_id or 0), "attention_mask": mask}


def special_tokens(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before a text, and after it."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, mask = encoded["input_ids"], encoded["special_tokens_mask"]
    return ids[: mask.index(0)], ids[len(ids) - mask[::-1].index(0) :]


def tokenise(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[Iterator[Token]]:
    """Each text's tokens, without the special ones. Of a long text, no more is tokenised than is read."""

    def encode(stretches: list[str]) -> Iterable[tuple[list[int], list[tuple[int, int]]]]:
        encoded = tokenizer(stretches, add_special_tokens=False, return_offsets_mapping=True, **QUIET)
        return zip(encoded["input_ids"], encoded["offset_mapping"])

    def stream(text: str, ids: list[int], offsets: list[tuple[int, int]]) -> Iterator[Token]:
        # A token is taken from the stretch in which it starts, which is tokenised with what lies around it.
        left = 0
        for start in range(0, len(text), STRETCH):
            if start:
                # Beginning where a token begins keeps a long run of one character in step.
                starts = (left + first for first, _ in reversed(offsets))
                left = next((at for at in starts if start - 2 * _REACH <= at <= start - _REACH), start - _REACH)
                ((ids, offsets),) = encode([text[left : start + STRETCH + _REACH]])
            end = start + STRETCH if start + STRETCH < len(text) else sys.maxsize
            for token, (first, last) in zip(ids, offsets):
                if start <= left + first < end:
                    yield token, left + first, left + last

    beginnings = encode([text[: STRETCH + _REACH] for text in texts]) if texts else ()
    return [stream(text, *beginning) for text, beginning in zip(texts, beginnings)]


def shortened(tokenizer: PreTrainedTokenizerBase, text: str, most: int) -> str:
    """A text that is quick to tokenise, and has the same first `most` tokens."""
    if len(text) <= STRETCH:
        return text
    if not tokenizer.is_fast:  # it does not say where its tokens are
        size = STRETCH
        while size < len(text) and len(tokenizer.tokenize(text[:size])) < most + _REACH:
            size *= 2
        return text[:size]
    starts = [start for _, start, _ in itertools.islice(tokenise(tokenizer, [text])[0], most)]
    bounds = [0, *starts, starts[-1] + 2 * _REACH if len(starts) == most else len(text)]
    # A long way between two tokens is white space, or the inside of a word that is unknown as a whole.
    gaps = (text[start:end] for start, end in zip(bounds, bounds[1:]))
    return "".join(gap if len(gap) <= 2 * _REACH else gap[:_REACH] + gap[-_REACH:] for gap in gaps)


def ending_of(tokenizer: PreTrainedTokenizerBase, text: str, most: int) -> str:
    """An end of the text that has the same last `most` tokens."""
    size = STRETCH
    while size < len(text):
        ending = text[-size:]
        if len(tokenizer(shortened(tokenizer, ending, most + _REACH), **QUIET)["input_ids"]) >= most + _REACH:
            return ending
        size *= 4
    return text
