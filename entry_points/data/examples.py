"""Read a task's examples from a file or a folder, whatever the form."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path
from typing import Callable, Collection, Iterator, Mapping, NamedTuple

from sm_launch.entry_points.data import DataError, Notes, conll, delimited, excel, json_records, parquet, shown
from sm_launch.entry_points.data.cells import as_label, as_list, as_text
from sm_launch.entry_points.data.charsets import check_name
from sm_launch.entry_points.data.columns import CHAT_ROLES, Columns, Picker, Rows, plain
from sm_launch.entry_points.data.conversations import Tool, as_chat, holds_messages
from sm_launch.entry_points.data.decoding import DataFile, head, lines
from sm_launch.entry_points.data.discovery import data_files, form_of, suffix_of
from sm_launch.entry_points.data.labels import is_unlabelled
from sm_launch.entry_points.default_handlers.chat_prompt import Message
from sm_launch.entry_points.shared.tasks import INSTRUCTIONS, LABELLED_TEXTS, PROSE, TAGGED_WORDS, TASKS

MAX_LABELS = 100_000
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


class Reader:
    """Streams the examples of one channel's files. With ``only``, a folder's other files are taken not to be there.

    ``count``, ``dropped``, ``labels``, ``notes`` and ``guesses`` describe the last full iteration. ``warnings`` are
    those of the notes that the user may have to act on.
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
        self.notes: list[str] = []
        self.warnings: list[str] = []
        # Each encoding that was guessed, by the key of its Charset.
        self.guesses: dict[str, str] = {}

    def __iter__(self) -> Iterator[Example]:
        notes, guessed = Notes(), Notes()
        labels: Counter[str] = Counter()
        lacks: dict[str, None] = {}
        count = dropped = 0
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
                if example.label or example.tags:
                    _count_labels(labels, example)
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
            raise DataError(f"{self.path} holds no text for the {self.channel} channel, so no examples. {cause}")
        if self.task.reads == TAGGED_WORDS and sum(labels.values()) == count > 1:
            notes.say("Each example is a single word. If a row is a word and not a sentence, save the data as CoNLL.")
        self.count, self.dropped, self.labels = count, dropped, labels
        self.warnings = [*self._selection.warnings, *(f"{each} {_IF_MISREAD}" for each in guessed.sentences())]
        self.notes = [*self._selection.notes, *notes.sentences(), *self.warnings]

    def _lack(self, example: Example | None, seen: Counter[str]) -> str:
        """Why a row is dropped. Empty if it is kept."""
        if example is None:
            return "empty text (an empty prompt, message or answer)" if self.task.reads_chats else "empty text"
        if (
            seen
            and example.label not in seen
            and example.label.lstrip("-").isdigit()
            and _TOTAL.fullmatch(example.text)
        ):
            return "a spreadsheet's total"
        labels = (example.label,) if example.label else example.tags
        if labels and is_unlabelled(labels, self.columns.minus_one, example.where):
            return "the mark for no label"
        return ""

    def _read(self, file: DataFile, notes: Notes) -> Iterator[tuple[str, Example | None]]:
        picker, build = Picker(self.task, self.columns, notes, self.channel), _BUILDERS[self.task.reads]
        try:
            for where, values in _reader_for(file, picker)(file, picker):
                yield where, build(where, dict(zip(picker.roles, values)), notes)
        except DataError as error:
            if not (file.charset and file.charset.is_guess):
                raise
            # A wrong guess of the encoding can be what hides a column, or breaks a row.
            guess = f"Its encoding was guessed to be {file.charset.name}, in which a line reads {file.charset.line!r}."
            raise DataError(f"{error} {guess} {_IF_MISREAD}") from None


def _text_rows(file: DataFile, picker: Picker) -> Rows:
    picker.roles, prefix = PROSE.roles, f"{file}, line "
    for number, line in enumerate(map(str.strip, lines(file)), 1):
        if line:
            yield f"{prefix}{number}", (line,)


def _reader_for(file: DataFile, picker: Picker) -> Callable[[DataFile, Picker], Rows]:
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
    for label in example.tags or (example.label,):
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
    text = as_text(row["text"], where, "text").strip()
    return Example(where, text, _label(row["label"], where, "label", notes)) if text else None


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


def _instruction(where: str, row: dict[str, object], notes: Notes) -> Example | None:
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
_BUILDERS = {PROSE: _prose, INSTRUCTIONS: _instruction, LABELLED_TEXTS: _labelled_text, TAGGED_WORDS: _tagged_words}
