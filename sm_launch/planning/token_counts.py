"""How many tokens a channel's examples have, from a sample of them. Neither torch nor the network is used."""

import functools
import math
import random
import re
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from sm_launch.catalog.model_shapes import cached_folder, config_of, size_of
from sm_launch.entry_points.data.examples import Example
from sm_launch.entry_points.shared.tasks import PROSE, TASKS
from sm_launch.plan import MODEL_CHANNEL, Plan, Tokens
from sm_launch.planning.workload import GivenOptions

_SAMPLED, _MOST_CHARACTERS = 400, 50_000
# Without the model's tokenizer, each of these counts as a token.
_PIECE = re.compile(r"[A-Za-z]{1,8}|\d{1,3}|[\u00c0-\u052f]{1,3}|\S")
_SPECIAL_TOKENS, _TOKENS_A_TURN = 2, 5


class TextSample:
    """An even sample of the examples that it is shown, and the longest of them."""

    def __init__(self) -> None:
        self.examples: list[Example] = []
        self.longest, self._most, self._seen, self._random = Example(""), 0, 0, random.Random(0)

    def add(self, example: Example) -> None:
        self._seen += 1
        if self._seen <= _SAMPLED:
            self.examples.append(example)
        elif (place := int(self._random.random() * self._seen)) < _SAMPLED:
            self.examples[place] = example
        if (size := sum(map(len, _texts(example)))) > self._most:
            self.longest, self._most = example, size


def count(plan: Plan, sample: TextSample, examples: float) -> Tokens:
    """``examples`` is how many the whole channel has."""
    options, task, folder = GivenOptions(plan.options), TASKS[plan.task or ""], plan.channels.get(MODEL_CHANNEL)
    tokenizer = _tokenizer(Path(folder or cached_folder(options.text("model")), "tokenizer.json"))
    tokens_in = tokenizer or (lambda text: len(_PIECE.findall(text)))
    limit = task.usual_length
    positions = size_of(config_of(options.text("model"), folder), "max_position_embeddings", "n_positions")
    limit = options.number("max_seq_length") or min(limit, positions or limit)

    def measure(example: Example) -> tuple[int, int]:
        """Its tokens, and those of its answers."""
        asked, answered = (tokens_in(text[:_MOST_CHARACTERS]) for text in _texts(example))
        return asked + answered + (_TOKENS_A_TURN * len(example.messages) or _SPECIAL_TOKENS), answered + 1

    whole, answers = zip(*map(measure, sample.examples), strict=True)
    lengths = sorted(min(length, limit) for length in whole)
    longest = max(lengths[-1], min(measure(sample.longest)[0], limit))
    examples = min(examples, options.number("max_examples") or examples)
    if options.is_on("from_scratch") and task.generates and task.reads == PROSE:
        # Such lines are joined into whole contexts.
        examples, lengths, longest = examples * fmean(whole) / limit, [limit], limit
    learnt = 1.0
    if task.reads_chats:
        learnt = sum(answers) / sum(whole)
    elif task.masks:
        learnt = options.amount("mlm_probability") or 0.15
    elif task.head == "example":
        learnt = 1 / fmean(lengths)
    batch = options.batch
    return Tokens(
        examples=math.ceil(examples),
        mean=round(fmean(lengths), 1),
        padded=lengths[len(lengths) * batch // (batch + 1)],
        heaviest=math.ceil(fmean([*lengths, longest][-batch:])),
        longest=longest,
        learnt=round(min(learnt, 1), 3),
        by_tokenizer=tokenizer is not None,
    )


def _texts(example: Example) -> tuple[str, str]:
    """What the model is given, and what it learns to answer."""
    asked, answered = [example.text, example.text_pair, *example.words], [example.completion]
    for message in example.messages:
        (answered if message.get("role") == "assistant" else asked).append(str(message.get("content") or ""))
    return " ".join(filter(None, asked)), " ".join(filter(None, answered))


def _tokenizer(file: Path) -> Callable[[str], int] | None:
    try:
        return _loaded(file, file.stat().st_mtime_ns)
    except Exception:  # The library is not in the base install, and raises plain Exception for a file it cannot read.
        return None


@functools.lru_cache(maxsize=1)
def _loaded(file: Path, changed: int) -> Callable[[str], int]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(file))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return lambda text: len(tokenizer.encode(text.encode(errors="replace").decode(), add_special_tokens=False))
