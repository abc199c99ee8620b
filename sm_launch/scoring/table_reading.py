"""A table's rows with all their cells, and in each row what a model is asked about."""

import re
from collections.abc import Iterator, Sequence

from sm_launch.entry_points.data import Notes, delimited, examples
from sm_launch.entry_points.data.cells import as_list, as_structure, as_text
from sm_launch.entry_points.data.columns import Columns, Picker, Rows, plain, usual
from sm_launch.entry_points.data.decoding import DataFile, head, lines
from sm_launch.entry_points.data.discovery import form_of
from sm_launch.entry_points.data.examples import Example
from sm_launch.entry_points.data.labels import Shape
from sm_launch.entry_points.shared.tasks import Task


class Table(Picker):
    """It takes the place of the picker in the trainer's readers, and has them hand over whole rows."""

    keeps_rows = True

    def __init__(self, file: DataFile, task: Task, columns: Columns, trained: Shape | None) -> None:
        super().__init__(task, columns, Notes(), "test")
        self.file = file
        # A model of single texts gets one, though another column may look like its second half.
        self._may_pair = task.head == "example" and (not trained or trained.pairs)
        self._known.update(("text", "prompt"))
        # A file without a header has its columns by its form.
        self.names = ["tokens", "tags"] if task.head == "token" else ["text"]
        self._places = {self.names[0]: 0}

    def pick(self, where: str, names: Sequence[str]) -> list[int]:
        self.names, self._places = list(names), self._asked(where, names)
        self.notes.say(f"Asking about {' and '.join(repr(names[at]) for at in self._places.values())}.")
        return list(range(len(names)))

    def _asked(self, where: str, names: Sequence[str]) -> dict[str, int]:
        if self._may_pair:
            return self.text_columns(where, names)
        role = "tokens" if self.task.head == "token" else "text"
        if self.task.generates and (self.columns.prompt_column or not self.columns.text_column):
            role = "prompt" if self.columns.prompt_column or usual("prompt", names) else role
        if self.task.reads_chats and role == "text" and (self.columns.text_column or usual("messages", names)):
            role = "messages"
        picked = self._each(where, names, (role,))
        return picked if role in ("text", "tokens") else {**picked, **self._beside(where, names, picked)}

    def rows(self) -> Rows:
        if form_of(self.file.name) == "text":
            start = "".join(head(self.file, 1))
            cells, is_json = re.split('[,;\t|"]', start), start.lstrip().startswith(("{", "[{"))
            # A sentence may have a column's usual name before a comma, and would then be lost as a header.
            is_header = any(map(self.knows, cells)) and ("\t" in start or all(len(c.split()) <= 3 for c in cells))
            if not (is_json or is_header):
                self.names, self._places = ["text"], {"text": 0}
                return self._lines()
            if not is_json:
                return delimited.rows(self.file, self)
        return examples.reader_for(self.file, self)(self.file, self)

    def _lines(self) -> Iterator[tuple[str, list[str]]]:
        for number, line in enumerate(lines(self.file), 1):
            yield f"{self.file}, line {number}", [line.rstrip("\n")]

    def example(self, where: str, cells: Sequence[object]) -> Example | None:
        """The row as a question, without its answer. None if it has no text."""
        row = {
            role: cells[at] if at < len(cells) and cells[at] is not ... else None for role, at in self._places.items()
        }
        if "tokens" in row:
            value, name = row.pop("tokens"), plain(self.names[self._places["tokens"]])
            if isinstance(value, list) or name in ("tokens", "words"):
                words = tuple(as_text(word, where, "word") for word in as_list(value, where, "tokens"))
                return Example(where, words=words) if "".join(words).strip() else None
            row["text"] = value
        if "text" in row:
            text, pair = (as_text(row.get(role), where, "text") for role in ("text", "text_pair"))
            is_whole = text.strip() and (pair.strip() or "text_pair" not in row)
            return Example(where, text, text_pair=pair) if is_whole else None
        if "messages" in row:
            row["prompt"] = as_structure(row.pop("messages"), where, "messages")
        # The trainer's reader wants an answer, so it is lent one.
        example = examples.instruction(where, {**row, "completion": "?"}, self.notes)
        messages = list(example.messages) if example else []
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        return example and example._replace(messages=tuple(messages), completion="")
