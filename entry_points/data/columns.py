"""Find a table's header, and decide which of its columns a task reads."""

from __future__ import annotations

import re
from dataclasses import asdict, dataclass
from typing import Collection, Container, Iterator, NamedTuple, Sequence, Tuple

from sm_launch.entry_points.data import DataError, Notes, listed, shown
from sm_launch.entry_points.shared.tasks import Task

# What each form's reader yields: a row's place, and its values in the columns that were picked.
Rows = Iterator[Tuple[str, Sequence[object]]]
SEARCHED_ROWS = 50
TITLE = "Skipped {n} title row{s} above the header"
REPEATED = "Skipped {n} repeated header row{s}"


@dataclass(frozen=True)
class Columns:
    """The user's options for reading. For chat, ``text_column`` names the messages; for tagging, the tokens."""

    text_column: str | None = None
    text_pair_column: str | None = None
    # One name, or with commas the names of columns that each say whether a row has that label.
    label_column: str | None = None
    # What stands between the labels in one cell: a key of labels.SEPARATORS, or the text itself.
    label_separator: str | None = None
    prompt_column: str | None = None
    completion_column: str | None = None
    # The encoding of the files that are not UTF-8.
    encoding: str | None = None
    # What the label -1 means: one of labels.MINUS_ONE.
    minus_one: str | None = None


_TEXT = (
    "text texts sentence sentences content review review_text review_body comment comment_text tweet tweet_text "
    "message utterance document body sms"
)
# Each role's usual names. A later group counts only if the file has none of the earlier one.
_USUAL = {
    role: [frozenset(group.split()) for group in groups]
    for role, groups in {
        "corpus": (_TEXT, "paragraph article story passage"),
        "text": (_TEXT, "question query input prompt description phrase headline title article feedback email"),
        "label": (
            "label labels category class intent sentiment target",
            "label_text label_name class_name class_label topic emotion polarity tag type rating stars y",
            "tags categories classes topics genres emotions intents",
        ),
        "number": ("label labels target score", "value rating stars similarity similarity_score relatedness_score y"),
        "tokens": ("tokens words", "token word text sentence"),
        "tags": ("ner_tags tags labels ner", "ner_tag tag label bio_tags iob_tags ner_labels pos_tags upos"),
        "messages": ("messages conversations conversation", "chat dialogue dialog"),
        "prompt": ("prompt question instruction query problem", "input inputs input_text source"),
        "input": ("input context",),
        "completion": ("completion answer output response", "solution target targets target_text output_text reply"),
        "system": ("system system_prompt system_message system_instruction",),
        "history": ("history",),
        "tools": ("tools", "functions"),
        "template_options": ("chat_template_kwargs",),
    }.items()
}
# A file with one of these columns holds conversations, even if it gives each as a prompt and a completion.
CHAT_ROLES = ("system", "history", "tools", "template_options")
# What one row may have and the next may lack.
OPTIONAL_ROLES = ("input", *CHAT_ROLES)
_OPTIONS = {
    "label": "label_column",
    "number": "label_column",
    "tags": "label_column",
    "text_pair": "text_pair_column",
    "prompt": "prompt_column",
    "completion": "completion_column",
}
_NOUNS = {
    "corpus": "text",
    "text_pair": "second text",
    "input": "end of the prompt",
    "system": "system prompt",
    "history": "earlier turns",
    "template_options": "chat template's options",
}
_PAIRS = [
    pair.split()
    for pair in (
        "sentence1 sentence2,sentence_1 sentence_2,sentence_a sentence_b,text1 text2,text_1 text_2,text_a text_b,"
        "text text_pair,question1 question2,premise hypothesis,question sentence,question passage,query passage,"
        "query document,claim evidence"
    ).split(",")
]
# Beside a text, such a column may be its second half, or something that the model will not have when it is asked.
_MAYBE_SECOND = re.compile(r"answer|response|reply|context|passage|hypothesis|question|query|(text|sentence)_?[2b]")
# The role of a column that says whether a row has one label is this, and then the label.
FLAG = "flag "


def plain(name: object) -> str:
    """A column's name without the differences of case and spacing."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().strip("\ufeff\u200b").casefold())


class Picker:
    """Picks one file's columns. Afterwards ``roles`` says what each picked column is."""

    # Whether a table's reader gives all the cells of each row as they are, and its empty rows too.
    keeps_rows = False
    # The reader of a CSV or TSV file leaves its separator here.
    delimiter = ""

    def __init__(self, task: Task, columns: Columns, notes: Notes, channel: str) -> None:
        self.task = task
        self.channel = channel
        self.columns = columns
        self.roles: tuple[str, ...] = ()
        self.notes = notes
        self._known = {name for role in task.reads.roles for group in _USUAL[role] for name in group}
        self._known.update(plain(name) for key, name in asdict(columns).items() if name and key.endswith("_column"))
        if task.head == "example":
            self._known.update(*_PAIRS, map(plain, (columns.label_column or "label").split(",")))

    def knows(self, name: object) -> bool:
        return isinstance(name, str) and len(name) < 200 and plain(name) in self._known

    def pick(self, where: str, names: Sequence[str]) -> list[int]:
        """The positions of the columns to read, in the order of ``roles``."""
        if self.task.reads_chats:
            picked = self._for_instructions(where, names)
            picked.update(self._beside(where, names, picked))
        elif self.task.head == "example":
            picked = self._for_whole_texts(where, names)
        else:
            picked = self._each(where, names, self.task.reads.roles)
        self.roles = tuple(picked)
        nouns = {at: "a label" if role.startswith(FLAG) else f"the {_noun(role)}" for role, at in picked.items()}
        taken = " and ".join(f"{shown(names[at].strip())} as {noun}" for at, noun in nouns.items())
        rest = [name.strip() for at, name in enumerate(names) if at not in picked.values() and name.strip()]
        self.notes.say(f"Took the column {taken}{f', and did not use {listed(rest, 8)}' if rest else ''}.")
        if "prompt" in picked and any(role in picked for role in CHAT_ROLES):
            self.notes.say("Those columns make each row a chat, so ask the trained model with messages.")
        return list(picked.values())

    def text_columns(self, where: str, names: Sequence[str], taken: Collection[int] = ()) -> dict[str, int]:
        """The position of the "text" and, in a file of pairs, of the "text_pair"."""
        free = {plain(name): at for at, name in enumerate(names) if at not in taken}
        pairs = [(free[first], free[second]) for first, second in _PAIRS if first in free and second in free]
        if self._named("text_pair") and not self._named("text"):
            second = self._find(where, names, "text_pair")
            pairs = [pair for pair in pairs if pair[1] == second]
        if len(pairs) == 1 and not self._named("text"):
            return dict(zip(("text", "text_pair"), pairs[0]))
        picked = self._each(where, names, ("text", "text_pair") if self._named("text_pair") else ("text",), taken)
        others = [at for name, at in free.items() if _MAYBE_SECOND.fullmatch(name) and at != picked["text"]]
        if others and not (self._named("text") or self._named("text_pair")):
            one, other = (names[at].strip() for at in (picked["text"], others[0]))
            fix = f"Set --hp text_pair_column={other} to read both, or --hp text_column={one} to read that alone."
            raise _refusal(where, f"{shown(one)} and {shown(other)}, which may be pairs of texts", names, fix)
        return picked

    def _for_whole_texts(self, where: str, names: Sequence[str]) -> dict[str, int]:
        role = self.task.reads.roles[-1]
        named = self._named(role) or ""
        if role == "label" and "," in named and plain(named) not in map(plain, names):
            flags = [self._find(where, names, role, name) for name in named.split(",")]
            labels = {FLAG + names[at].strip(): at for at in flags}
        else:
            labels = {role: self._find(where, names, role)} if named else {}
        texts = self.text_columns(where, names, labels.values())
        if not labels:
            labels = {role: (at := self._guess(where, names, role, texts.values()))}
            if more := [name for name in names if re.fullmatch(rf"{plain(names[at])}_?\d", plain(name))]:
                fix = f"Put a row's labels in one list, or set --hp label_column={names[at]} to read that alone."
                raise _refusal(where, f"more labels in {listed(more)}", names, fix)
        return {**texts, **labels}

    def _for_instructions(self, where: str, names: Sequence[str]) -> dict[str, int]:
        pair_named = self._named("prompt") or self._named("completion")
        if self._named("messages") and not pair_named:
            return self._each(where, names, ("messages",))
        if not pair_named:
            chat, prompt, completion = (usual(role, names) for role in ("messages", "prompt", "completion"))
            if chat and not (prompt and completion):
                return self._each(where, names, ("messages",))
            if chat or not (prompt or completion):
                cause = (
                    "both a conversation and a prompt" if chat else f"no column with a usual name for {self.task.name}"
                )
                fix = "Set --hp prompt_column=NAME --hp completion_column=NAME, or --hp text_column=NAME for chat."
                raise _refusal(where, cause, names, fix)
        return self._each(where, names, ("prompt", "completion"))

    def _beside(self, where: str, names: Sequence[str], picked: dict[str, int]) -> dict[str, int]:
        """The other columns that belong to a prompt or to its answer."""
        if "messages" in picked:
            roles = ["system", "tools", "template_options"]
        elif plain(names[picked["prompt"]]) in ("instruction", "question", "query", "problem"):
            roles = list(OPTIONAL_ROLES)
        else:
            roles = list(CHAT_ROLES)
        beside = {}
        for role in roles:
            fix = "Join them in one column, or rename those that are not meant."
            if (found := _only_usual(where, names, role, picked.values(), fix)) is not None:
                beside[role] = found
        return beside

    def _each(
        self, where: str, names: Sequence[str], roles: Sequence[str], taken: Collection[int] = ()
    ) -> dict[str, int]:
        picked = {role: self._find(where, names, role) for role in roles if self._named(role)}
        if len({*picked.values(), *taken}) < len(picked) + len(taken):
            raise _refusal(where, "one column named by two options", names, "Give each option its own column.")
        for role in roles:
            if role not in picked:
                picked[role] = self._guess(where, names, role, [*picked.values(), *taken])
        return {role: picked[role] for role in roles}

    def _named(self, role: str) -> str | None:
        return getattr(self.columns, _option(role))

    def _find(self, where: str, names: Sequence[str], role: str, wanted: str | None = None) -> int:
        wanted = wanted or self._named(role)
        found = [at for at, name in enumerate(names) if name == wanted]
        found = found or [at for at, name in enumerate(names) if plain(name) == plain(wanted)]
        if len(found) > 1:
            raise _refusal(where, f"several columns named {shown(wanted)}", names, "Give each its own name.")
        if not found:
            raise _refusal(where, f"no column {shown(wanted)}", names, f"Set --hp {_option(role)}=NAME to one of them.")
        return found[0]

    def _guess(self, where: str, names: Sequence[str], role: str, taken: Container[int]) -> int:
        fix = f"Set --hp {_option(role)}=NAME"
        found = _only_usual(where, names, role, taken, f"{fix}.")
        if found is None:
            cause = f"no column with a usual name for the {_noun(role)}"
            if len(names) > 2 and self.task.head == "example":
                also = {"text": "with --hp text_pair_column=NAME for pairs", "label": "or A,B,C for columns of 0 and 1"}
                fix += f" ({also[role]})" if role in also else ""
            raise _refusal(where, cause, names, f"{fix}, or add a header row if the file has none.")
        return found


def _only_usual(where: str, names: Sequence[str], role: str, taken: Container[int], fix: str) -> int | None:
    found = usual(role, names, taken)
    if len(found) > 1:
        cause = f"several columns that could be the {_noun(role)} ({listed(names[at] for at in found)})"
        raise _refusal(where, cause, names, fix)
    return found[0] if found else None


def usual(role: str, names: Sequence[str], taken: Container[int] = ()) -> list[int]:
    """The positions of the columns that have a usual name for the role."""
    for group in _USUAL[role]:
        found = [at for at, name in enumerate(names) if plain(name) in group and at not in taken]
        if found:
            return found
    return []


def _option(role: str) -> str:
    return _OPTIONS.get(role, "text_column")


def _noun(role: str) -> str:
    return _NOUNS.get(role, role)


def _refusal(where: str, cause: str, names: Sequence[str], fix: str) -> DataError:
    return DataError(f"{where} has {cause}. Its columns are {listed(names, 40)}. {fix}")


class Header(NamedTuple):
    # How many of its cells are usual names of columns.
    known: int
    width: int
    at: int


def filled(row: Sequence[object]) -> int:
    return sum(cell is not None and bool(str(cell).strip()) for cell in row)


def find_header(rows: Sequence[Sequence[object]], picker: Picker) -> Header | None:
    """The first row with the most usual names or, with none, the first that is more than a title. None if empty."""
    widths = [filled(row) for row in rows]
    best = None
    for at, row in enumerate(rows):
        known = sum(map(picker.knows, row))
        # One usual name under a row that is as wide is a value, such as the label "question".
        if known == 1 and at and 1 < widths[at] <= widths[at - 1]:
            continue
        if known and (best is None or known > best.known or (known == best.known and best.width == 1 < widths[at])):
            best = Header(known, widths[at], at)
    if best or not any(widths):
        return best
    wide = sum(width > 1 for width in widths) >= sum(width == 1 for width in widths)
    at = next(at for at, width in enumerate(widths) if width > wide)
    return Header(0, widths[at], at)
