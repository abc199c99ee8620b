"""Read a task's examples from a file or a folder, whatever the form."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path
from typing import Callable, Collection, Iterator, Mapping, NamedTuple

from sm_launch.entry_points.data import DataError, Notes, conll, delimited, excel, json_records, parquet, shown
from sm_launch.entry_points.data.cells import as_flag, as_label, as_list, as_number, as_text, is_list
from sm_launch.entry_points.data.charsets import check_name
from sm_launch.entry_points.data.columns import CHAT_ROLES, FLAG, Columns, Picker, Rows, plain
from sm_launch.entry_points.data.conversations import Tool, as_chat, holds_messages
from sm_launch.entry_points.data.decoding import DataFile, head, lines
from sm_launch.entry_points.data.discovery import data_files, form_of, suffix_of
from sm_launch.entry_points.data.labels import SEPARATORS, Shape, is_unlabelled, refuse_joined, split_labels
from sm_launch.entry_points.default_handlers.chat_prompt import Message
from sm_launch.entry_points.shared.tasks import INSTRUCTIONS, LABELLED_TEXTS, PROSE, SCORED_TEXTS, TAGGED_WORDS, TASKS

MAX_LABELS = 100_000
_COMPARED_ROWS = 10_000
_IF_MISREAD = "If that is not what the file says, set --hp encoding=NAME."
_TOTAL = re.compile(r"(grand |sub)?total:?", re.IGNORECASE)
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_READERS = {
    "delimited": delimited.rows,
    "json": json_records.rows,
    "parquet": parquet.rows,
    "excel": excel.rows,
    "conll": conll.rows,
}


class Example(NamedTuple):
    """``text`` is also sft's prompt. An sft example has either ``messages`` or ``text`` and ``completion``."""

    where: str
    text: str = ""
    label: str = ""
    completion: str = ""
    messages: tuple[Message, ...] = ()
    words: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    # The JSON schemas of the tools that a conversation may call.
    tools: tuple[Tool, ...] = ()
    # Keywords for the chat template, such as enable_thinking.
    template_options: Mapping[str, object] = {}
    text_pair: str = ""
    # In place of ``label``, for a row that has several or none.
    labels: tuple[str, ...] | None = None
    value: float | None = None

    @property
    def classes(self) -> tuple[str, ...]:
        """The labels of the whole example."""
        return (self.label,) if self.label else self.labels or ()


class Reader:
    """Streams the examples of one channel's files. With ``only``, a folder's other files are taken not to be there.

    ``count``, ``dropped``, ``labels``, ``shape``, ``notes`` and ``guesses`` describe the last full iteration.
    ``warnings`` are those of the notes that the user may have to act on.
    """

    def __init__(
        self,
        path: Path,
        task: str,
        columns: Columns = Columns(),  # noqa: B008
        channel: str = "train",
        only: Collection[Path] | None = None,
    ) -> None:
        if columns.encoding:
            check_name(columns.encoding)
        self.path, self.task, self.columns, self.channel = Path(path), TASKS[task], columns, channel
        self._selection = data_files(self.path, channel, only)
        self.files = self._selection.files
        self.count = self.dropped = 0
        self.labels: Counter[str] = Counter()
        self.shape = Shape()
        self.notes: list[str] = []
        self.warnings: list[str] = []
        # Each encoding that was guessed, by the key of its Charset.
        self.guesses: dict[str, str] = {}

    def __iter__(self) -> Iterator[Example]:
        notes, guessed = Notes(), Notes()
        labels: Counter[str] = Counter()
        lacks: dict[str, None] = {}
        count = dropped = 0
        rows = _Likeness()
        for path in self.files:
            file = DataFile(path, self.columns.encoding)
            before = count + dropped
            example = None
            for where, example in self._read(file, notes):
                lack = self._lack(example, labels)
                if example is None or lack:
                    dropped += 1
                    lacks[lack] = None
                    notes.count(f"Dropped {{n}} row{{s}} with {lack}", where)
                    continue
                _count_labels(labels, example)
                if self.task.head == "example":
                    rows.add(example)
                count += 1
                yield example
            if example and example.label and _TOTAL.fullmatch(example.text):
                notes.count("Kept {n} last row{s} that may be a spreadsheet's total and not an example", example.where)
            if len(self.files) > 1:
                held = count + dropped > before
                notes.count("Read {n} file{s}" if held else "Found no rows in {n} file{s}", str(file))
            if file.charset and file.charset.is_guess:
                self.guesses[file.charset.key] = file.charset.name
                sentence = f"Guessed the encoding {file.charset.name} for {{n}} file{{s}}"
                guessed.count(sentence, f"{file}, where a line reads {file.charset.line!r}")
            elif file.charset and file.encoding and file.charset.sample:
                notes.count(
                    f"Took {{n}} file{{s}} as {file.encoding}", f"{file}, where a line reads {file.charset.line!r}"
                )
        if not count:
            cause = "Add the data."
            if dropped:
                cause = f"Each of its {dropped:,} rows has {' or '.join(lacks)}. Check the columns."
            use = "to score" if self.channel == "test" else f"for the {self.channel} channel"
            raise DataError(f"{self.path} holds no text {use}, so no examples. {cause}")
        if self.task.reads == TAGGED_WORDS and sum(labels.values()) == count > 1:
            notes.say("Each example is a single word. If a row is a word and not a sentence, save the data as CoNLL.")
        if self.task.reads == LABELLED_TEXTS and not (self.columns.label_separator or rows.shape.several):
            refuse_joined(labels, str(self.path))
        if self.channel == "train" and count > 1 and len(rows.values) == 1:
            raise DataError(f"Each row of {self.path} has the number {min(rows.values):g}. Set --hp label_column=NAME.")
        if rows.shape.several:
            notes.say("Some rows have several labels or none, so each label is learnt as a yes or a no of its own.")
        self.count, self.dropped, self.labels, self.shape = count, dropped, labels, rows.shape
        self.warnings = [*self._selection.warnings, *(f"{each} {_IF_MISREAD}" for each in guessed.sentences())]
        if rows.relabelled >= max(10, min(count, _COMPARED_ROWS) / 20):
            self.warnings.append(
                f"{self.path} repeats {rows.relabelled:,} texts with another label, and each row is trained as its "
                "text's only label. If a text has several, give it one row with a list of them."
            )
        self.notes = [*self._selection.notes, *notes.sentences(), *self.warnings]

    def _lack(self, example: Example | None, seen: Counter[str]) -> str:
        """Why a row is dropped. Empty if it is kept."""
        if example is None:
            return "empty text (an empty prompt, message or answer)" if self.task.reads_chats else "empty text"
        is_new_number = seen and example.label not in seen and example.label.lstrip("-").isdigit()
        if (is_new_number or example.value is not None) and _TOTAL.fullmatch(example.text):
            return "a spreadsheet's total"
        labels = example.classes or example.tags
        if labels and is_unlabelled(labels, self.columns.minus_one, example.where):
            return "the mark for no label"
        return ""

    def _read(self, file: DataFile, notes: Notes) -> Iterator[tuple[str, Example | None]]:
        picker, build = Picker(self.task, self.columns, notes, self.channel), _BUILDERS[self.task.reads]
        mark = SEPARATORS.get(self.columns.label_separator or "none", self.columns.label_separator)
        try:
            for where, values in reader_for(file, picker)(file, picker):
                row = dict(zip(picker.roles, values))
                if mark and isinstance(cell := row.get("label", ()), (str, type(None))) and not is_list(cell):
                    row["label"] = split_labels(cell or "", mark)
                yield where, build(where, row, notes)
        except DataError as error:
            if not (file.charset and file.charset.is_guess):
                raise
            # A wrong guess of the encoding can be what hides a column, or breaks a row.
            guess = f"Its encoding was guessed to be {file.charset.name}, in which a line reads {file.charset.line!r}."
            raise DataError(f"{error} {guess} {_IF_MISREAD}") from None


class _Likeness:
    """What a channel's labelled or scored texts have in common, in bounded memory."""

    def __init__(self) -> None:
        self.shape, self.relabelled = Shape(), 0
        # Two are enough to show that the numbers differ.
        self.values: set[float] = set()
        self._labels: dict[int, str] = {}

    def add(self, example: Example) -> None:
        if self._labels and self.shape.pairs != bool(example.text_pair):
            kinds = "a pair of texts, after single texts" if example.text_pair else "one text, after pairs of texts"
            raise DataError(f"{example.where} has {kinds}. Give all files the same columns.")
        self.shape = Shape(bool(example.text_pair), self.shape.several or example.labels is not None)
        if example.value is not None and len(self.values) < 2:
            self.values.add(example.value)
        if len(self._labels) < _COMPARED_ROWS:
            first = self._labels.setdefault(hash((example.text, example.text_pair)), example.label)
            self.relabelled += first != example.label and not self.shape.several


def _text_rows(file: DataFile, picker: Picker) -> Rows:
    picker.roles, prefix = PROSE.roles, f"{file}, line "
    for number, line in enumerate(map(str.strip, lines(file)), 1):
        if line:
            yield f"{prefix}{number}", (line,)


def reader_for(file: DataFile, picker: Picker) -> Callable[[DataFile, Picker], Rows]:
    """Where the name says little, the first lines decide."""
    form, tagging = form_of(file.name), picker.task.reads == TAGGED_WORDS
    if form == "conll" and not tagging:
        raise DataError(f"{file} is CoNLL, which holds tagged words. Use --task token-classification, or another file.")
    if form == "text" or (tagging and suffix_of(file.name) in (".tsv", ".tab")):
        start = head(file, 10)
        is_json = _JSON_START.match("".join(start))
        if picker.task.reads == PROSE:
            # A corpus may well hold JSON as its text, so a .txt file is taken at its word unless a column is named.
            named = picker.columns.text_column
            if is_json and (named or suffix_of(file.name) != ".txt"):
                return json_records.rows
            cells = (plain(cell.strip('"\n')) for line in start for cell in re.split("[,;\t|]", line[:10_000]))
            return delimited.rows if named and plain(named) in cells else _text_rows
        if is_json:
            return json_records.rows
        return conll.rows if tagging and not _has_sentence_rows(start, picker) else delimited.rows
    return _READERS[form]


def _has_sentence_rows(start: list[str], picker: Picker) -> bool:
    for at, line in enumerate(start):
        if sum(picker.knows(name.strip('"\n')) for name in line.split("\t")) >= 2:
            return any(" " in cell.strip() or '["' in cell for row in start[at + 1 :] for cell in row.split("\t"))
    return False


def _count_labels(labels: Counter[str], example: Example) -> None:
    for label in example.tags or example.classes:
        labels[label] += 1
    if len(labels) > MAX_LABELS:
        raise DataError(
            f"{example.where} brings the different labels to over {MAX_LABELS:,}, which suggests the wrong column. "
            "Set --hp label_column=NAME."
        )


def _prose(where: str, row: dict[str, object], notes: Notes) -> Example | None:
    text = as_text(row["corpus"], where, "text").strip()
    return Example(where, text) if text else None


def _labelled_text(where: str, row: dict[str, object], notes: Notes) -> Example | None:
    example = _texts(where, row)
    if example is None:
        return None
    if "label" not in row:
        flags = {role[len(FLAG) :]: cell for role, cell in row.items() if role.startswith(FLAG)}
        labels = [name for name, cell in flags.items() if as_flag(cell, where, name)]
    elif is_list(row["label"]):
        labels = [_label(each, where, "label", notes) for each in as_list(row["label"], where, "labels")]
        if len(set(labels)) < len(labels) and set(labels) <= {"0", "1"}:
            raise DataError(
                f"{where} has {shown(row['label'])} as its labels, which looks like a 0 or a 1 for each label. "
                "List the names of those that apply, or give each a column and set --hp label_column=A,B,C."
            )
    else:
        labels = [_label(row["label"], where, "label", notes)]
    labels = sorted(set(labels))
    return example._replace(label=labels[0]) if len(labels) == 1 else example._replace(labels=tuple(labels))


def _scored_text(where: str, row: dict[str, object], notes: Notes) -> Example | None:
    example = _texts(where, row)
    return example and example._replace(value=as_number(row["number"], where))


def _texts(where: str, row: dict[str, object]) -> Example | None:
    text, pair = (as_text(row.get(role), where, "text").strip() for role in ("text", "text_pair"))
    return Example(where, text, text_pair=pair) if text and (pair or "text_pair" not in row) else None


def _label(value: object, where: str, what: str, notes: Notes) -> str:
    text = as_text(value, where, what)
    label = as_label(text)
    if not label:
        raise DataError(f"{where} has text but no {what}. Add the {what}, or remove the row.")
    if text != text.strip():
        notes.count(
            "Removed the spaces around {n} label{s}, so that labels which differ only by those spaces are one",
            f"{shown(text)} in {where}",
        )
    return label


def _tagged_words(where: str, row: dict[str, object], notes: Notes) -> Example | None:
    words = [as_text(word, where, "word") for word in as_list(row["tokens"], where, "tokens")]
    if not "".join(words).strip():
        return None
    tags = [_label(tag, where, "tag", notes) for tag in as_list(row["tags"], where, "tags")]
    if len(words) != len(tags):
        raise DataError(f"{where} has {len(words)} tokens but {len(tags)} tags. Give each token one tag.")
    if not all(map(str.strip, words)):
        notes.count("Left out empty tokens and their tags in {n} sentence{s}", where)
        tags = [tag for word, tag in zip(words, tags) if word.strip()]
        words = [word for word in words if word.strip()]
    return Example(where, words=tuple(words), tags=tuple(tags))


def instruction(where: str, row: dict[str, object], notes: Notes) -> Example | None:
    extra = as_text(row.get("input"), where, "input")
    if extra.strip():
        prompt = as_text(row["prompt"], where, "prompt")
        row["prompt"] = f"{prompt}\n\n{extra}" if prompt.strip() else extra
    if any(role in row for role in ("messages", *CHAT_ROLES)) or holds_messages(row["prompt"]):
        chat = as_chat(row, where)
        if chat is None:
            return None
        return Example(where, messages=chat.messages, tools=chat.tools, template_options=chat.template_options)
    prompt, completion = as_text(row["prompt"], where, "prompt"), as_text(row["completion"], where, "completion")
    return Example(where, prompt, completion=completion) if prompt.strip() and completion.strip() else None


# Each takes a row's values by their columns' roles, and gives None if the row has no text.
_BUILDERS = {
    PROSE: _prose,
    INSTRUCTIONS: instruction,
    LABELLED_TEXTS: _labelled_text,
    SCORED_TEXTS: _scored_text,
    TAGGED_WORDS: _tagged_words,
}
