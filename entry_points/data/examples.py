"""Read a task's examples from a file or a folder, whatever the form."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

from sm_launch.entry_points.data import TASKS, DataError, conll, delimited, excel, json_records, parquet
from sm_launch.entry_points.data.chat import as_chat, holds_messages
from sm_launch.entry_points.data.columns import CHAT_ROLES, Columns, Picker, Rows, plain
from sm_launch.entry_points.data.decoding import head, lines
from sm_launch.entry_points.data.files import data_files, form_of, suffix_of
from sm_launch.entry_points.data.notes import Notes, shown
from sm_launch.entry_points.data.values import as_label, as_list, as_text

__all__ = ["Columns", "Example", "Reader"]

MAX_LABELS = 100_000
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
    messages: tuple[dict[str, Any], ...] = ()
    words: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    # The JSON schemas of the tools that a conversation may call.
    tools: tuple[dict[str, Any], ...] = ()
    # Keywords for the chat template, such as enable_thinking.
    template_options: Mapping[str, Any] = {}


class Reader:
    """Streams examples. ``count``, ``dropped``, ``labels`` and ``notes`` describe the last full iteration."""

    def __init__(self, path: Path, task: str, columns: Columns = Columns(), channel: str = "train") -> None:  # noqa: B008
        if task not in TASKS:
            raise ValueError(f"{task!r} is not one of {', '.join(TASKS)}")
        self.path, self.task, self.columns, self.channel = Path(path), task, columns, channel
        self.files, self._companions = data_files(self.path)
        self.count = self.dropped = 0
        self.labels: Counter[str] = Counter()
        self.notes: list[str] = []

    def __iter__(self) -> Iterator[Example]:
        notes = Notes()
        labels: Counter[str] = Counter()
        count = dropped = 0
        for file in self._companions:
            notes.count("Skipped {n} file{s} that the name shows not to be data", str(file))
        for file in self.files:
            before = count + dropped
            example = None
            for where, example in self._read(file, notes):
                if example is None:
                    dropped += 1
                    notes.count(f"Dropped {{n}} row{{s}} with {self._lack}", where)
                    continue
                if example.label or example.tags:
                    _count_labels(labels, example)
                count += 1
                yield example
            if example and example.label and example.text.lower() in ("total", "total:", "grand total"):
                notes.count("Kept {n} last row{s} that may be a spreadsheet's total and not an example", example.where)
            if len(self.files) > 1:
                held = count + dropped > before
                notes.count("Read {n} file{s}" if held else "Found no rows in {n} file{s}", str(file))
        if not count:
            cause = f"Each of its {dropped:,} rows has {self._lack}. Check the columns." if dropped else "Add the data."
            raise DataError(f"{self.path} holds no text for the {self.channel} channel, so no examples. {cause}")
        if self.task == "token-classification" and sum(labels.values()) == count > 1:
            notes.say("Each example is a single word. If a row is a word and not a sentence, save the data as CoNLL.")
        self.count, self.dropped, self.labels, self.notes = count, dropped, labels, notes.sentences()

    @property
    def _lack(self) -> str:
        return "empty text (an empty prompt, message or answer)" if self.task == "sft" else "empty text"

    def _read(self, file: Path, notes: Notes) -> Iterator[tuple[str, Example | None]]:
        picker = Picker(self.task, self.columns, notes)
        read = _reader_for(file, picker)
        if read is None:
            prefix = f"{file}, line "
            for number, line in enumerate(map(str.strip, lines(file)), 1):
                if line:
                    where = f"{prefix}{number}"
                    yield where, Example(where, line)
        elif self.task == "sft":
            for where, values in read(file, picker, notes):
                yield where, _instructed(where, dict(zip(picker.roles, values)))
        else:
            for where, values in read(file, picker, notes):
                yield where, _BUILDERS[picker.roles[0]](where, values, notes)


def _reader_for(file: Path, picker: Picker) -> Callable[[Path, Picker, Notes], Rows] | None:
    """None for plain text. Where the name says little, the first lines decide."""
    form, tagging = form_of(file.name), picker.task == "token-classification"
    if form == "conll" and not tagging:
        raise DataError(f"{file} is CoNLL, which holds tagged words. Use --task token-classification, or another file.")
    if form == "text" or (tagging and suffix_of(file.name) in (".tsv", ".tab")):
        start = head(file, 10)
        is_json = _JSON_START.match("".join(start))
        if picker.task in ("mlm", "causal-lm"):
            # A corpus may well hold JSON as its text, so a .txt file is taken at its word unless a column is named.
            named = picker.columns.text_column
            if is_json and (named or suffix_of(file.name) != ".txt"):
                return json_records.rows
            cells = (plain(cell.strip('"\n')) for line in start for cell in re.split("[,;\t|]", line[:10_000]))
            return delimited.rows if named and plain(named) in cells else None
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
    if example.tags:
        labels.update(example.tags)
    else:
        labels[example.label] += 1
    if len(labels) > MAX_LABELS:
        raise DataError(
            f"{example.where} brings the different labels to over {MAX_LABELS:,}, which suggests the wrong column. "
            "Set --hp label_column=NAME."
        )


def _corpus(where: str, values: Sequence[Any], notes: Notes) -> Example | None:
    text = as_text(values[0], where, "text").strip()
    return Example(where, text) if text else None


def _classified(where: str, values: Sequence[Any], notes: Notes) -> Example | None:
    text = as_text(values[0], where, "text").strip()
    return Example(where, text, _label(values[1], where, "label", notes)) if text else None


def _label(value: Any, where: str, what: str, notes: Notes) -> str:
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


def _tagged(where: str, values: Sequence[Any], notes: Notes) -> Example | None:
    words = [as_text(word, where, "word") for word in as_list(values[0], where, "tokens")]
    if not "".join(words).strip():
        return None
    tags = [_label(tag, where, "tag", notes) for tag in as_list(values[1], where, "tags")]
    if len(words) != len(tags):
        raise DataError(f"{where} has {len(words)} tokens but {len(tags)} tags. Give each token one tag.")
    if not all(map(str.strip, words)):
        notes.count("Left out empty tokens and their tags in {n} sentence{s}", where)
        tags = [tag for word, tag in zip(words, tags) if word.strip()]
        words = [word for word in words if word.strip()]
    return Example(where, words=tuple(words), tags=tuple(tags))


def _instructed(where: str, row: dict[str, Any]) -> Example | None:
    """``row`` has the values by their columns' roles."""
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


_BUILDERS = {"corpus": _corpus, "text": _classified, "tokens": _tagged}
