"""From the job's channels to training and validation examples."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import json
import sys
import zlib
from pathlib import Path
from typing import Iterable, Iterator, Sequence

import numpy as np
import transformers
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from sm_launch.entry_points.data.columns import Columns
from sm_launch.entry_points.data.discovery import holds_split
from sm_launch.entry_points.data.examples import Example, Reader
from sm_launch.entry_points.data.labels import Shape, label_names, refuse_other_shape
from sm_launch.entry_points.default_handlers.trained_settings import Training
from sm_launch.entry_points.hf.dataset import cache, chat_template, corpus, holdout, tokenizing, words
from sm_launch.entry_points.hf.dataset.corpus import Corpus, LabelledExamples, MaskedExamples
from sm_launch.entry_points.hf.dataset.encoder import Encoded, Encoder
from sm_launch.entry_points.hf.dataset.objective import ONE_LABEL, SEVERAL_LABELS, Objective
from sm_launch.entry_points.hf.dataset.scores import Sentence
from sm_launch.entry_points.hf.job_environment import JobEnvironment
from sm_launch.entry_points.hf.model.families import is_decoder, reads_token_types
from sm_launch.entry_points.hf.model.pretrained import Source
from sm_launch.entry_points.hf.options.parsing import Options
from sm_launch.entry_points.hf.trainer_log import Report
from sm_launch.entry_points.hf.usage_error import UsageError
from sm_launch.entry_points.shared.tasks import PROSE, Task
from sm_launch.entry_points.shared.wording import plural

_CHUNK_EXAMPLES, _CHUNK_CHARACTERS = 1000, 500_000
_SUMMARY = "summary.json"
# A change to any of these may change the tokens.
_CODE = [
    file
    for folder in ("data", "default_handlers", "hf")
    for file in sorted((Path(__file__).parents[1] / folder).rglob("*.py"))
]


@dataclasses.dataclass
class Summary:
    """What was found while a channel was tokenised."""

    path: str
    notes: list[str] = dataclasses.field(default_factory=list)
    labels: dict[str, int] = dataclasses.field(default_factory=dict)
    stored_order: list[str] = dataclasses.field(default_factory=list)
    has_chats: bool = False
    # The fields of a `Shape`.
    shape: Sequence[bool] = ()
    cut: int = 0
    unlabelled: int = 0
    telling_words: dict[str, int] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Prepared:
    train: LabelledExamples | MaskedExamples
    validation: LabelledExamples | MaskedExamples
    label_names: list[str]
    max_length: int
    # The files that were read for "train" and, unless it is held out, for "validation".
    files: dict[str, list[Path]]
    # What an endpoint has to know, to read text as these examples were read.
    training: Training
    # The validation sentences that are scored from more than one row's tags.
    pieced: list[Sentence]
    # Runs that share it were scored on the same examples, whatever their tokenizers.
    validation_digest: str
    objective: Objective


def readers_for(options: Options, task: Task, job: JobEnvironment) -> dict[str, Reader]:
    """For "train" and, if the job has such a channel or the train folder such a split, for "validation"."""
    paths = {"train": job.train}
    if job.validation is not None or holds_split(job.train, "validation"):
        paths["validation"] = job.validation or job.train
    return {channel: reader_of(path, task, options, channel) for channel, path in paths.items()}


def reader_of(path: Path, task: Task, options: Options, channel: str) -> Reader:
    columns = Columns(**{field.name: getattr(options, field.name) for field in dataclasses.fields(Columns)})
    return Reader(path.absolute(), task.name, columns, channel)


def encoder_for(options: Options, task: Task, source: Source, length: int, first_split: bool = False) -> Encoder:
    longest = sys.maxsize if context_length(options, task, length) else length
    return Encoder(source.tokenizer, longest, is_decoder(source.config), first_split)


def context_length(options: Options, task: Task, length: int) -> int | None:
    """The length of the contexts that lines are joined into, if they are."""
    return length if options.from_scratch and task.generates and task.reads == PROSE else None


def examples_of(
    tokens: Corpus,
    task: Task,
    source: Source,
    options: Options,
    seed: int,
    classes: Sequence[int] = (),
    objective: Objective = Objective(),  # noqa: B008
) -> LabelledExamples | MaskedExamples:
    if task.masks:
        return MaskedExamples(tokens, source.tokenizer, options.mlm_probability, seed, options.max_predictions_per_seq)
    return LabelledExamples(tokens, source.tokenizer.pad_token_id, classes, objective, _has_token_types(tokens, source))


def _has_token_types(tokens: Corpus, source: Source) -> bool:
    is_given = "token_type_ids" in source.tokenizer.model_input_names
    return is_given and reads_token_types(source.config) and bool(tokens.seconds.any())


def prepare(
    job: JobEnvironment,
    task: Task,
    source: Source,
    options: Options,
    length: int,
    seed: int,
    report: Report,
    eval_seed: int | None = None,
    first_split: bool = False,
) -> Prepared:
    """`eval_seed` chooses the validation examples and their masks, in place of `seed`.

    `first_split` gives the hold-out and the training examples of the checkpoints that have no record of theirs.
    """
    context, readers = context_length(options, task, length), readers_for(options, task, job)

    eval_seed = seed if eval_seed is None else eval_seed
    random, most = np.random.default_rng(eval_seed), options.max_eval_examples
    found = {
        name: read(each, source, options, length, job.cache_dir, report, first_split) for name, each in readers.items()
    }
    train, of_train = found["train"]
    validation, of_validation = found.get("validation") or (None, of_train)
    if of_train.has_chats or of_validation.has_chats:
        report.say(*chat_template.adopt_template(source.tokenizer))
    shape = Shape(*of_train.shape)
    refuse_other_shape(shape, Shape(*of_validation.shape), "validation")
    names = _label_names(task, source.config, of_train, of_validation, report) if task.has_labels else []

    if validation is None:
        train, validation = _hold_out(train, task, most, random, first_split, job.train, context, report)
        held = len(validation.first_rows)
        report.say(f"No validation channel: {held:,} examples are held out, chosen with seed {eval_seed}.")
    elif most is not None and most < len(validation.first_rows):
        report.say(f"Evaluating on a seeded sample of {most:,}.")
        validation = validation.select_examples(random.permutation(len(validation.first_rows))[:most])
    if first_split and task.head == "token":
        train = train.select(train.parts == 0)

    ids = {name: number for number, name in enumerate(names)}
    objective = Objective(SEVERAL_LABELS if shape.several else ONE_LABEL, len(names))
    if task.regresses:
        numbers = np.fromiter((train.targets(row)[0] for row in range(len(train))), np.float64)
        objective = Objective.of_numbers(numbers, has_bias=not is_decoder(source.config))
    trained = examples_of(train, task, source, options, seed, [ids[name] for name in of_train.stored_order], objective)
    classes = [ids[name] for name in of_validation.stored_order]
    scored = examples_of(validation, task, source, options, eval_seed, classes, objective)
    training, pieced = Training(task.name, length, pairs=shape.pairs, token_types=_has_token_types(train, source)), []
    if task.reads_chats:
        longest = int(max(train.counts.max(), validation.counts.max()))
        training = training._replace(longest_answer=longest, chats=of_train.has_chats)
    if task.head == "token":
        splitter = words.splitter(of_train.telling_words, of_validation.telling_words)
        training = training._replace(stride=0 if first_split else training.stride, splitter=splitter._asdict())
        pieced = list(validation.pieced_sentences(np.array(classes)))
    files = {channel: list(reader.files) for channel, reader in readers.items()}
    return Prepared(trained, scored, names, length, files, training, pieced, validation.digest(), objective)


def read(
    reader: Reader,
    source: Source,
    options: Options,
    length: int,
    cache_dir: Path,
    report: Report,
    first_split: bool = False,
) -> tuple[Corpus, Summary]:
    task, channel = reader.task, reader.channel
    encoder, context = encoder_for(options, task, source, length, first_split), context_length(options, task, length)
    how = (length, context, encoder.pools_last, first_split, options.max_examples)
    settings = (task.name, channel, reader.columns, *how, *_identity(source.tokenizer))
    key = cache.fingerprint(settings, [*_CODE, *reader.files])
    folder, fresh = cache.entry(
        cache_dir, key, lambda folder: _tokenise(reader, task, encoder, folder, context, options.max_examples)
    )
    tokens, summary = Corpus.open(folder), Summary(**json.loads((folder / _SUMMARY).read_text()))
    cached, cut = "" if fresh else " (tokenised before)", f"{summary.cut:,} cut to {length} tokens"
    if context:
        cut = f"its lines are joined into contexts of {length} tokens"
    elif task.head == "token":
        cut = f"{np.count_nonzero(tokens.parts == 1):,} read in several windows of {length} tokens"
    origin = reader.path if channel == "test" else f"the {channel} channel"  # `evaluate` has no channels.
    # Notes from the cache name the path of another run's copy of the data.
    report.say(
        f"Read {len(tokens.first_rows):,} examples from {origin}{cached}; {cut}.",
        *(note.replace(summary.path, str(reader.path)) for note in summary.notes),
    )
    return tokens, summary


def _hold_out(
    tokens: Corpus,
    task: Task,
    most: int | None,
    random: np.random.Generator,
    first_split: bool,
    path: Path,
    context: int | None,
    report: Report,
) -> tuple[Corpus, Corpus]:
    """The examples to train on, and those to evaluate on."""
    total = len(tokens.first_rows)
    if total < 2:
        one = f"one context of {context} tokens at most" if context else "one example"
        raise UsageError(f"{path} holds {one}, so none can be held out. Add more, or a validation channel.")
    if first_split:
        held, is_repeated = holdout.plain(total, most, random), False
    else:
        held, is_repeated = holdout.choose(tokens, task.head, most, random)
    if not len(held):
        raise UsageError(
            f"each example of {path} is the only one with some label, so none can be held out. "
            "Add more, or a validation channel."
        )
    if is_repeated:
        report.say(
            "warning: the data has too few different examples to spare one, so those held out are copies of trained "
            "ones, and the scores show only what was memorised. Add other examples, or a validation channel."
        )
    return tokens.select_examples(np.delete(np.arange(total), held)), tokens.select_examples(held)


def _label_names(
    task: Task, config: PretrainedConfig, train: Summary, validation: Summary, report: Report
) -> list[str]:
    names, warnings = label_names(task.name, collections.Counter(train.labels), collections.Counter(validation.labels))
    report.say(*(f"warning: {warning}" for warning in warnings))
    known = [str(name) for _, name in sorted(config.id2label.items())]
    if task.regresses:
        return names
    if set(names) <= set(known) and len(set(known)) == len(known):
        report.say(f"The model knows these labels, so its own {len(known)} keep their ids.")
        return known
    if len(known) == len(names) and known[0] != "LABEL_0":  # A head that fits is loaded, as in the stock Trainer.
        pairs = ", ".join(f"{new} from {old}" for new, old in list(zip(names, known))[:3])
        report.say(f"warning: the model's head was trained for other labels, and ours start from those: {pairs}.")
    return names


def _identity(tokenizer: PreTrainedTokenizerBase) -> tuple[object, ...]:
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    special = tokenizer.eos_token_id, tokenizer.pad_token_id, sorted(tokenizer.all_special_ids)
    return transformers.__version__, type(tokenizer).__name__, rules, special, chat_template.own_template(tokenizer)


def _tokenise(
    reader: Reader, task: Task, encoder: Encoder, folder: Path, context: int | None, most: int | None
) -> None:
    summary, first_unlabelled, learnt, examples = Summary(str(reader.path)), "", 0, iter(reader)

    def kept() -> Iterator[Encoded]:
        nonlocal first_unlabelled, learnt
        for chunk in _chunks(itertools.islice(examples, most)):
            summary.has_chats |= any(example.messages for example in chunk)
            for example, encoded in zip(chunk, tokenizing.encode(task, encoder, chunk)):
                # A sentence that gives no token teaches nothing, and its entities are still missed in evaluation.
                is_missed = encoded.unread and reader.channel != "train"
                learns = any(part.count for part in encoded.parts) or (task.masks and bool(encoded.ids))
                learnt += learns
                if learns or is_missed:
                    summary.cut += encoded.cut
                    yield encoded._replace(checksums=checksums(example))
                else:
                    summary.unlabelled += 1
                    first_unlabelled = first_unlabelled or example.where

    corpus.write(folder, tokenizing.joined(kept(), context) if context else kept())
    if task.has_labels:
        # The model gets every label of the data, also those that come only after `most` examples.
        collections.deque(examples, maxlen=0)
    lack = f"nothing to learn within {context or encoder.max_length} tokens"
    if not learnt:
        where = first_unlabelled or reader.path
        raise UsageError(f"every example has {lack}, as at {where}. Raise --max_seq_length.")
    summary.notes = [f"warning: {note}" if note in reader.warnings else note for note in reader.notes]
    summary.labels, summary.stored_order = dict(reader.labels), list(encoder.met)
    # The parts of a word with spaces in it may have tags that the data lacks.
    summary.labels.update({name: 1 for name in encoder.met if name not in summary.labels})
    summary.telling_words, summary.shape = dict(encoder.telling_words), reader.shape
    if summary.unlabelled:
        dropped = plural(summary.unlabelled, "example")
        summary.notes.append(f"Dropped {dropped} with {lack}, the first at {first_unlabelled}.")
    if encoder.unseen_words:
        summary.notes.append(
            f"{encoder.unseen_words:,} words give no token, so the model cannot learn or find their tags."
        )
    (folder / _SUMMARY).write_text(json.dumps(dataclasses.asdict(summary)))


def checksums(example: Example) -> tuple[int, int]:
    text = example.text or " ".join(example.words)
    if example.messages or example.completion:
        text = json.dumps(example._replace(where=""), default=str, ensure_ascii=False)
    if example.text_pair:
        text += f"\0{example.text_pair}"
    labels = "\0".join((example.label, *example.tags, *(example.labels or ())))
    labels += "" if example.value is None else repr(example.value)
    whole = f"{text}\0{labels}"
    return zlib.crc32(text.casefold().encode(errors="replace")), zlib.crc32(whole.encode(errors="replace"))


def _chunks(examples: Iterable[Example]) -> Iterator[list[Example]]:
    """Enough for the tokenizer's threads, and never much memory."""
    chunk, characters = [], 0
    for example in examples:
        chunk.append(example)
        characters += len(example.text) + len(example.text_pair) + len(example.completion) + 6 * len(example.words)
        characters += sum(len(str(message.get("content"))) for message in example.messages)
        if len(chunk) == _CHUNK_EXAMPLES or characters >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk
