"""details.json, for the report: what the kept model gets wrong, or some answers before and after training.

It quotes the data, so it lies beside the metrics and not with the model. It is a courtesy: each part has a time limit,
gives way when the job is told to stop, and fails with no more than a warning.
"""

from __future__ import annotations

import contextlib
import dataclasses
import heapq
import json
import time
from collections import Counter
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple, Optional, Tuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from sm_launch.entry_points.checkpoints.collectives import Ranks
from sm_launch.entry_points.data.examples import Example, Reader
from sm_launch.entry_points.default_handlers.sentences import entities
from sm_launch.entry_points.hf import devices
from sm_launch.entry_points.hf.dataset import words
from sm_launch.entry_points.hf.dataset.batches import IGNORED, Share
from sm_launch.entry_points.hf.dataset.corpus import LabelledExamples
from sm_launch.entry_points.hf.loop.checkpointing import TrainerCheckpoints
from sm_launch.entry_points.hf.loop.trainer import BuiltinTrainer
from sm_launch.entry_points.hf.preparation import checksums
from sm_launch.entry_points.shared.tasks import TASKS

_SECONDS = 15.0
_WORST, _CANDIDATES, _MOST_CHARACTERS = 10, 200, 600
_ANSWERS, _MOST_NEW_TOKENS, _MOST_REPEATS = 3, 128, 6
# The share of the training's expected time that the answers may take, once before it and once after.
_ANSWERS_SHARE = 0.025
# The class at each place of an example: the words of an entity, or else a number that tells its labels apart.
Places = Mapping[Tuple[int, int], str]
Pair = Tuple[Optional[str], Optional[str]]


class Mistake(NamedTuple):
    badness: float
    row: int
    # The start, the end, the label and the prediction of each place.
    places: list[tuple[int, int, str | None, str | None]]
    score: float | None


@dataclasses.dataclass
class _Prompts:
    """Examples whose one label asks for the next token."""

    rows: list[list[int]]
    pad_id: int

    def example(self, index: int, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        ids = self.rows[index]
        return np.array(ids), np.array([IGNORED] * (len(ids) - 1) + ids[-1:])

    def extras(self, indices: object, shape: object) -> dict[str, np.ndarray]:
        return {}


class Details:
    """Every worker calls `before_training` and `after_training`."""

    def __init__(
        self, trainer: BuiltinTrainer, tokenizer: PreTrainedTokenizerBase, checkpoints: TrainerCheckpoints, folder: Path
    ) -> None:
        self._trainer, self._tokenizer, self._checkpoints = trainer, tokenizer, checkpoints
        self._task, self._data = TASKS[trainer.options.task], trainer.data
        self._file = folder / "details.json"
        self._answers: list[dict[str, str]] = []
        self._pairs: Counter[Pair] = Counter()
        self._mistakes: list[Mistake] = []
        self._seconds, self._until = _SECONDS, 0.0

    def before_training(self, evaluation_seconds: float) -> None:
        with self._attempt():  # An earlier attempt's is of another model.
            self._file.unlink(missing_ok=True)
        if self._task.reads_chats:
            trainer = self._trainer
            # A step of training takes about three times as long as evaluating its examples.
            passes = 3 * trainer.schedule.samples(trainer.last_step) / len(self._data.validation.lengths)
            self._seconds = min(max(_ANSWERS_SHARE * passes * evaluation_seconds, _SECONDS / 3), _SECONDS)
            with self._attempt():
                self._answers = self._answer("before")

    def after_training(self) -> None:
        """The trainer's last validation has to be that of the model that is kept."""
        if self._task.reads_chats:
            earlier, self._answers = self._answers, []
            with self._attempt():
                both = zip(earlier, self._answer("after"))
                self._answers = [{**before, **after} for before, after in both if not self._checkpoints.is_signalled]
        if not self._task.has_labels:
            return
        own, self._until = None, time.monotonic() + _SECONDS
        with self._attempt():
            own = self._own_share()
        shares = Ranks().gather(own)
        if None not in shares:
            with self._attempt():
                self._join(shares)

    def write(self, readers: Callable[[], Mapping[str, Reader]]) -> None:
        """On rank 0, once the model is saved."""
        if self._answers or self._pairs or self._mistakes:
            self._until = time.monotonic() + _SECONDS
            with self._attempt():
                *_, scored = (reader for name, reader in readers().items() if name in ("train", "validation"))
                found = {
                    "pairs": [[*pair, count] for pair, count in self._pairs.most_common()],
                    "worst": self._worst(scored),
                    "answers": self._answers,
                }
                self._file.write_text(json.dumps(found) + "\n")

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = " ".join(str(error).split())[:200]
            self._trainer.report.say(f"warning: the report will lack some examples: {type(error).__name__}: {cause}")

    @property
    def _is_late(self) -> bool:
        return self._checkpoints.is_signalled or time.monotonic() > self._until

    def _answer(self, when: str) -> list[dict[str, str]]:
        """The likeliest tokens, by the trainer's own pass: a model that is sharded or packed cannot `generate`."""
        trainer, examples = self._trainer, self._data.validation
        longest = (trainer.eval_dataset.static_shape or (0, self._data.max_length))[1]
        expected: dict[tuple[int, ...], list[int]] = {}
        for row in range(min(len(examples.lengths), 50)):
            ids, labels = examples.example(row, 0)
            start = int(np.argmax(labels != IGNORED))
            end = start + int(np.argmax(np.append(labels[start:], IGNORED) == IGNORED))
            expected.setdefault(tuple(ids[: start + 1].tolist()), labels[start:end].tolist())
        # Each token takes a pass over all before it, so short prompts get further.
        prompts = sorted(expected, key=len)[: min(_ANSWERS, trainer.args.per_device_eval_batch_size)]
        growing = _Prompts([list(prompt) for prompt in prompts], examples.pad_id)
        batches = dataclasses.replace(trainer.eval_dataset, examples=growing)
        settings = getattr(trainer.model, "generation_config", None) or trainer.model.config
        ends = np.ravel(settings.eos_token_id).tolist()
        most = min(max(len(expected[prompt]) for prompt in prompts) + 8, _MOST_NEW_TOKENS)
        going, ended = set(range(len(prompts))), set()
        self._until = time.monotonic() + self._seconds
        trainer.model.eval()
        # Under ZeRO 3 a pass needs every worker, so all end together.
        while not devices.sum_over_workers([self._is_late or not going], trainer.args)[0]:
            asked, going = going, set()
            with self._attempt():
                _, tokens = trainer.predict_batch(batches[Share(range(len(prompts)))])
                for at in asked:
                    so_far = growing.rows[at]
                    is_stuck = so_far[-_MOST_REPEATS:] == [tokens[at]] * _MOST_REPEATS
                    if tokens[at] in ends:
                        ended.add(at)
                    elif len(so_far) < min(len(prompts[at]) + most, longest) and not is_stuck:
                        so_far.append(int(tokens[at]))
                        going.add(at)

        def text(ids: Iterable[int]) -> str:
            return self._tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False)

        return [
            {
                "prompt": _short(text(prompt)),
                "expected": _short(text(expected[prompt])),
                when: _short(text(whole[len(prompt) :])) + ("" if at in ended else " ..."),
            }
            for at, (prompt, whole) in enumerate(zip(prompts, growing.rows))
        ]

    def _own_share(self) -> object:
        """A long sentence's windows may have gone to different workers, so their tags are passed on as they are."""
        pieced = {row for sentence in self._data.pieced for row in sentence.rows}
        windows, examples = {}, self._data.validation
        for rows, predictions in self._trainer.validation.predicted:
            if self._is_late:
                return None
            counts = examples.corpus.counts[list(rows)]
            for row, given in zip(rows, np.split(predictions, np.cumsum(counts))):
                labels = examples.example(row, 0)[1]
                if row in pieced:
                    windows[row] = given.tolist()
                elif self._task.head == "token":
                    self._count(row, self._entities(labels[labels != IGNORED]), self._entities(given))
                else:
                    self._count_example(row, labels.max(), given[0])
        own = list(self._pairs.items()), heapq.nlargest(_CANDIDATES, self._mistakes), list(windows.items())
        self._pairs, self._mistakes = Counter(), []
        return own

    def _join(self, shares: list[Any]) -> None:
        windows = {}
        for pairs, mistakes, tags in shares:
            self._pairs.update({tuple(pair): count for pair, count in pairs})
            self._mistakes += [Mistake(*each) for each in mistakes]
            windows.update(tags)
        for sentence in self._data.pieced:
            given = self._entities([tag for row in sentence.rows for tag in windows[row]])
            read = sentence.read.tolist()
            given = {(read[start], read[end - 1] + 1): kind for (start, end), kind in given.items()}
            self._count(min(sentence.rows), self._entities(sentence.tags), given)

    def _entities(self, tags: Iterable[int]) -> Places:
        return {(start, end): kind for start, end, kind in entities([self._data.label_names[tag] for tag in tags])}

    def _count_example(self, row: int, label: int, logits: np.ndarray) -> None:
        names, objective, examples = self._data.label_names, self._data.objective, self._data.validation
        if not objective.has_targets:
            score = float(1 / np.exp(logits - logits.max()).sum())
            self._count(row, {(0, 0): names[label]}, {(0, 0): names[logits.argmax()]}, score, score)
            return
        assert isinstance(examples, LabelledExamples)
        targets = examples.targets(row)
        if self._task.regresses:
            wanted, given = (float(objective.restored(each)[0]) for each in (targets, logits))
            numbers = (0, 0, f"{examples.corpus.targets(row)[0]:.12g}", f"{given:.6g}")
            self._mistakes.append(Mistake(abs(given - wanted), row, [numbers], None))
        else:
            sets = [{(at, at): names[at] for at in np.flatnonzero(each > 0).tolist()} for each in (targets, logits)]
            self._count(row, sets[0], sets[1], float(np.abs(logits[(logits > 0) != (targets > 0)]).sum()))

    def _count(self, row: int, wanted: Places, given: Places, badness: float = 0, score: float | None = None) -> None:
        """Without `badness`, a mistake is as bad as its number of wrong places."""
        pairs = {place: (wanted.get(place), given.get(place)) for place in sorted({*wanted, *given})}
        self._pairs.update(pairs.values())
        if wrong := sum(label != prediction for label, prediction in pairs.values()):
            self._mistakes.append(Mistake(badness or wrong, row, [(*at, *pair) for at, pair in pairs.items()], score))

    def _worst(self, reader: Reader) -> list[dict[str, object]]:
        """As the file has them, since tokens lose case and rare letters. A long file is read only in part."""
        corpus, ranked = self._data.validation.corpus, heapq.nlargest(_CANDIDATES, self._mistakes)
        keys = {(int(corpus.texts[each.row]), int(corpus.contents[each.row])): each for each in ranked}
        waiting = set(list(keys)[:_WORST])
        found: dict[tuple[int, int], Example] = {}
        for example in reader:
            if not waiting or self._is_late:
                break
            text, content = checksums(example)
            if (key := (text >> 1, content >> 1)) in keys:
                found.setdefault(key, example)
                waiting.discard(key)
        return [_quoted(found[key], mistake, reader.path) for key, mistake in keys.items() if key in found][:_WORST]


def _quoted(example: Example, mistake: Mistake, channel: Path) -> dict[str, object]:
    sentence, _ = words.without_spaces(example.words, example.tags)

    def named(side: int) -> str:
        found = [(" ".join(sentence[start:end]), pair[side]) for start, end, *pair in mistake.places]
        return _short(", ".join(f"{text} ({name})" if text else name for text, name in found if name is not None))

    return {
        "where": example.where.replace(f"{channel if channel.is_dir() else channel.parent}/", ""),
        "text": "\n\n".join(_short(text) for text in (example.text, example.text_pair, " ".join(sentence)) if text),
        "label": named(0),
        "prediction": named(1),
        "score": mistake.score,
    }


def _short(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    return text.strip() if len(text) <= _MOST_CHARACTERS else f"{text[:half]} [...] {text[-half:]}".strip()
