"""From the job's channels to training and validation examples."""

from __future__ import annotations

import collections
import dataclasses
import json
import sys
from pathlib import Path
from typing import Any, Iterable, Iterator

import numpy as np
import transformers

from sm_launch.entry_points import data
from sm_launch.entry_points.data.examples import Columns, Example, Reader
from sm_launch.entry_points.data.labels import label_names
from sm_launch.entry_points.hf import cache, chat, corpus, encoding
from sm_launch.entry_points.hf.batches import Examples
from sm_launch.entry_points.hf.corpus import Corpus, LabelledExamples
from sm_launch.entry_points.hf.errors import UsageError
from sm_launch.entry_points.hf.fast.families import FAMILIES
from sm_launch.entry_points.hf.job import Job
from sm_launch.entry_points.hf.mlm import MaskedExamples
from sm_launch.entry_points.hf.options import Options
from sm_launch.entry_points.hf.pretrained import Source
from sm_launch.entry_points.hf.report import Report
from sm_launch.entry_points.hf.tasks import Task

_HELD_OUT = 0.05
_CHUNK_EXAMPLES, _CHUNK_CHARACTERS = 1000, 500_000
_SUMMARY = "summary.json"
# A change to any of these may change the tokens.
_CODE = [file for folder in (Path(data.__file__).parent, Path(__file__).parent) for file in sorted(folder.glob("*.py"))]


@dataclasses.dataclass
class Summary:
    """What was found while a channel was tokenised."""

    path: str
    notes: list[str] = dataclasses.field(default_factory=list)
    labels: dict[str, int] = dataclasses.field(default_factory=dict)
    stored_order: list[str] = dataclasses.field(default_factory=list)
    has_chats: bool = False
    cut: int = 0
    unlabelled: int = 0


@dataclasses.dataclass(frozen=True)
class Prepared:
    train: Examples
    validation: Examples
    label_names: list[str]
    max_length: int


def prepare(
    job: Job,
    task: Task,
    source: Source,
    options: Options,
    length: int,
    seed: int,
    report: Report,
    eval_seed: int | None = None,
) -> Prepared:
    """`eval_seed` chooses the validation examples and their masks, in place of `seed`."""
    context = length if options.from_scratch and task.name == "causal-lm" else None

    def read(channel: str, path: Path) -> tuple[Corpus, Summary]:
        columns = Columns(**{field.name: getattr(options, field.name) for field in dataclasses.fields(Columns)})
        reader = Reader(path.absolute(), task.name, columns, channel)
        family = FAMILIES.get(source.config.model_type)
        longest = sys.maxsize if context else length
        encoder = encoding.Encoder(source.tokenizer, longest, pools_last=bool(family and family.causal))
        settings = (task.name, channel, columns, length, context, encoder.pools_last, *_identity(source.tokenizer))
        key = cache.fingerprint(settings, [*_CODE, *reader.files])
        folder, fresh = cache.entry(
            job.cache_dir, key, lambda folder: _tokenise(reader, task, encoder, folder, context)
        )
        tokens, summary = Corpus.open(folder), Summary(**json.loads((folder / _SUMMARY).read_text()))
        cached, cut = "" if fresh else " (tokenised before)", f"{summary.cut:,} cut to {length} tokens"
        cut = f"its lines are joined into contexts of {length} tokens" if context else cut
        report.say(
            f"Read {len(tokens):,} examples from the {channel} channel{cached}; {cut}.",
            *(note.replace(summary.path, str(reader.path)) for note in summary.notes),  # of another run's copy
        )
        return tokens, summary

    eval_seed = seed if eval_seed is None else eval_seed
    random, most = np.random.default_rng(eval_seed), options.max_eval_examples
    train, of_train = read("train", job.train)
    if job.validation is not None:
        validation, of_validation = read("validation", job.validation)
        if most is not None and most < len(validation):
            report.say(f"Evaluating on a seeded sample of {most:,}.")
            validation = validation.select(random.permutation(len(validation))[:most])
    else:
        if len(train) < 2:
            one = f"one context of {context} tokens at most" if context else "one example"
            raise UsageError(f"{job.train} holds {one}, so none can be held out. Add more, or a validation channel.")
        count = min(max(round(len(train) * _HELD_OUT), 1), most or len(train))
        report.say(f"No validation channel: {count:,} examples are held out, chosen with seed {eval_seed}.")
        order = random.permutation(len(train))
        train, validation, of_validation = train.select(order[count:]), train.select(order[:count]), of_train

    if of_train.has_chats or of_validation.has_chats:
        report.say(*chat.adopt_template(source.tokenizer))
    names = [] if task.head == "vocabulary" else _names(task, source.config, of_train, of_validation, report)

    def examples(tokens: Corpus, summary: Summary, seed: int) -> Examples:
        if task.name == "mlm":
            return MaskedExamples(
                tokens, source.tokenizer, options.mlm_probability, seed, options.max_predictions_per_seq
            )
        ids = {name: number for number, name in enumerate(names)}
        return LabelledExamples(tokens, source.tokenizer.pad_token_id, [ids[name] for name in summary.stored_order])

    return Prepared(examples(train, of_train, seed), examples(validation, of_validation, eval_seed), names, length)


def _names(task: Task, config: Any, train: Summary, validation: Summary, report: Report) -> list[str]:
    names, warnings = label_names(task.name, collections.Counter(train.labels), collections.Counter(validation.labels))
    report.say(*(f"warning: {warning}" for warning in warnings))
    known = [str(name) for _, name in sorted(config.id2label.items())]
    if set(names) <= set(known) and len(set(known)) == len(known):
        report.say(f"The model knows these labels, so its own {len(known)} keep their ids.")
        return known
    if len(known) == len(names) and known[0] != "LABEL_0":  # it fits, so it is loaded, as in the stock Trainer
        pairs = ", ".join(f"{new} from {old}" for new, old in list(zip(names, known))[:3])
        report.say(f"warning: the model's head was trained for other labels, and ours start from those: {pairs}.")
    return names


def _identity(tokenizer: Any) -> tuple[Any, ...]:
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    special = tokenizer.eos_token_id, tokenizer.pad_token_id, sorted(tokenizer.all_special_ids)
    return transformers.__version__, type(tokenizer).__name__, rules, special, chat.own_template(tokenizer)


def _tokenise(reader: Reader, task: Task, encoder: encoding.Encoder, folder: Path, context: int | None) -> None:
    summary, first_unlabelled = Summary(str(reader.path)), ""

    def kept() -> Iterator[encoding.Encoded]:
        nonlocal first_unlabelled
        for chunk in _chunks(reader):
            summary.has_chats |= any(example.messages for example in chunk)
            for example, encoded in zip(chunk, task.encode(encoder, chunk)):
                if encoded.count or (task.name == "mlm" and encoded.ids):
                    summary.cut += encoded.cut
                    yield encoded
                else:
                    summary.unlabelled += 1
                    first_unlabelled = first_unlabelled or example.where

    corpus.write(folder, encoding.joined(kept(), context) if context else kept())
    lack = f"nothing to learn within {context or encoder.max_length} tokens"
    if summary.unlabelled == reader.count:
        raise UsageError(f"every example has {lack}, as at {first_unlabelled}. Raise --max_seq_length.")
    summary.notes, summary.labels, summary.stored_order = list(reader.notes), dict(reader.labels), list(encoder.met)
    if summary.unlabelled:
        dropped = f"{summary.unlabelled:,} example{'s' * (summary.unlabelled > 1)}"
        summary.notes.append(f"Dropped {dropped} with {lack}, the first at {first_unlabelled}.")
    if encoder.unseen_words:
        summary.notes.append(f"{encoder.unseen_words:,} words give no token, so their tags are not learnt or scored.")
    (folder / _SUMMARY).write_text(json.dumps(dataclasses.asdict(summary)))


def _chunks(examples: Iterable[Example]) -> Iterator[list[Example]]:
    """Enough for the tokenizer's threads, and never much memory."""
    chunk, characters = [], 0
    for example in examples:
        chunk.append(example)
        characters += len(example.text) + len(example.completion) + 6 * len(example.words)
        characters += sum(len(str(message.get("content"))) for message in example.messages)
        if len(chunk) == _CHUNK_EXAMPLES or characters >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk
