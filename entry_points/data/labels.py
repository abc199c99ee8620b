"""Give the labels their ids, and point out those that look like mistakes."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from typing import NamedTuple, Sequence

from sm_launch.entry_points.data import DataError, listed, shown
from sm_launch.entry_points.shared.tasks import TASKS

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_FRACTION = re.compile(r"[-+]?\d*[.,]\d*[1-9]\d*")
_SHOWN = 5
# The datasets library's mark for no label, and torch's.
NO_LABEL = ("-1", "-100")
MINUS_ONE = ("class", "unlabelled", "unlabeled")
_MISSING = frozenset("nan null n/a #n/a <na> ? unlabeled unlabelled".split())
SEPARATORS = {"comma": ",", "semicolon": ";", "bar": "|", "space": " ", "slash": "/", "plus": "+", "none": ""}


class Shape(NamedTuple):
    """What a channel's rows have shown of themselves."""

    pairs: bool = False
    # Whether some row has several labels, or an empty list of them.
    several: bool = False


def refuse_other_shape(train: Shape, other: Shape, channel: str) -> None:
    if train.pairs != other.pairs:
        paired, single = ("training", channel) if train.pairs else (channel, "training")
        raise DataError(
            f"The {paired} data has pairs of texts, and the {single} data single texts. Give both the same columns."
        )
    if other.several and not train.several:
        raise DataError(
            f"The {channel} data has rows with several labels or none, and each training row has one. "
            "Give both the same kind of labels."
        )


def split_labels(cell: str, mark: str) -> list[str]:
    """Python prints a set or a tuple within brackets and quotes, which are no part of the labels."""
    cell, around = cell.strip(), None
    if cell[:1] + cell[-1:] in ("[]", "{}", "()"):
        cell, around = cell[1:-1], " '\""
    return [part.strip(around) for part in cell.split(mark) if part.strip(around)]


def refuse_joined(labels: Counter[str], where: str) -> None:
    """A label such as "Arts, culture" may be one, so a cell is split only at the user's `label_separator`."""
    for name, mark in SEPARATORS.items():
        split = {label: set(split_labels(label, mark)) for label in labels if mark}
        uses = Counter(part for parts in split.values() for part in parts)
        for label, parts in split.items():
            alone, shared = [part in labels for part in parts], all(uses[part] > 1 for part in parts)
            # The other marks are common within a name, so they count only between labels that also stand alone.
            if len(parts) > 1 and (any(alone) or shared if mark in ",;|" else all(alone)):
                raise DataError(
                    f"{where} has the label {shown(label)}, which may be several labels. "
                    f"Set --hp label_separator={name} if so, or --hp label_separator=none if it is one."
                )


def is_unlabelled(labels: Sequence[str], minus_one: str | None, where: str) -> bool:
    """Since -1, 0, 1 is also a scale, only the user's option ``minus_one`` can tell."""
    mark = next((mark for mark in NO_LABEL if mark in labels), None)
    if mark and minus_one not in MINUS_ONE:
        raise DataError(
            f"{where} has the label {mark}, which may mark a row with no label or be a class of its own. "
            "Set --hp minus_one=unlabelled to drop such rows, or --hp minus_one=class to train on them."
        )
    return bool(mark) and minus_one != "class"


def label_names(task: str, train: Counter[str], validation: Counter[str]) -> tuple[list[str], list[str]]:
    """The names in the order of their ids, and warnings. Both are empty for a task with no labels."""
    if not TASKS[task].has_labels:
        return [], []
    if TASKS[task].regresses:
        return ["value"], []
    tagging = TASKS[task].head == "token"
    names = sorted({*train, *validation}, key=lambda name: (not (tagging and name == "O"), _order(name)))
    if not tagging and len(train) < 2:
        found = f"only the label {listed(train)}" if train else "no labels"
        raise DataError(
            f"The training data has {found}, and classification needs at least two labels. "
            "Add rows of another label, or set --hp label_column=NAME."
        )
    warnings = _look_alikes(names)
    unseen = [name for name in names if name not in train]
    if unseen:
        warnings.append(
            f"The validation data has labels that the training data lacks, so the model cannot learn them: "
            f"{listed(unseen, 10)}. Check their spelling, or add training rows."
        )
    missing = [name for name in names if name.lower() in _MISSING]
    if missing:
        warnings.append(
            f"Labels such as {listed(missing[:3])} may stand for no label, but each is trained as its own class. "
            "Remove those rows if so."
        )
    rows = sum(train.values())
    if rows >= 10 and len(train) > 0.8 * rows:
        warnings.append(
            f"There are {len(train):,} different labels in {rows:,}, which looks like the wrong column. "
            "Set --hp label_column=NAME if so."
        )
    fractions = [name for name in names if _FRACTION.fullmatch(name)]
    if fractions:
        warnings.append(
            f"Labels such as {listed(fractions[:3])} look like scores for regression, but each is trained as its own "
            "class. Use --task regression, or set --hp label_column=NAME."
        )
    if tagging and names and all(map(_NUMBER.fullmatch, names)):
        warnings.append(
            "The tags are numbers, which do not show where an entity starts. Use names such as O and B-PER."
        )
    return names, warnings


def _order(name: str) -> tuple[bool, float, str]:
    number = _NUMBER.fullmatch(name)
    return not number, float(name) if number else 0.0, name


def _look_alikes(names: list[str]) -> list[str]:
    groups: dict[str, list[str]] = {}
    for name in names:
        folded = unicodedata.normalize("NFKC", name).casefold()
        groups.setdefault("".join(folded.split()), []).append(name)
    alike = [group for group in groups.values() if len(group) > 1]
    warnings = [
        f"The labels {listed(group)} differ only by case or spaces, and are trained as different labels. "
        "Spell them alike if they are one."
        for group in alike[:_SHOWN]
    ]
    if len(alike) > _SHOWN:
        warnings.append(f"{len(alike) - _SHOWN:,} more groups of labels differ only by case or spaces.")
    return warnings
