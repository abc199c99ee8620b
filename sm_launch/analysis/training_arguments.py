"""Transformers' ``TrainingArguments``, release by release, known without importing Transformers."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import NamedTuple, cast

from sm_launch.analysis.parsers import Kind, Option
from sm_launch.analysis.training_arguments_table import CHOICES, DASHES_SINCE, FIELDS, RELEASES
from sm_launch.entry_points.hf.releases import release as numbers

# The configuration of each of TRL's trainers is a TrainingArguments with more fields and other defaults.
TRL_CLASSES = "(SFT|DPO|GRPO|KTO|ORPO|CPO|RLOO|Reward|PPO|OnlineDPO|GKD|BCO|PRM|XPO)Config"
# DataTrainingArguments is left out, because in Hugging Face's examples it is a plain dataclass.
CLASS_NAME = re.compile(rf"(?!Data)\w*TrainingArguments|{TRL_CLASSES}")


class Field(NamedTuple):
    # The words of its annotation, such as float|int.
    annotation: str
    # What HfArgumentParser makes of it.
    kind: Kind
    nargs: str | None
    marks: tuple[str, ...]
    choices: tuple[str, ...]


@dataclass(frozen=True)
class Release:
    version: str
    # False if the job may get another one.
    is_sure: bool

    @classmethod
    def nearest(cls, version: str, is_sure: bool) -> Release:
        older = [each for each in RELEASES if numbers(each) <= numbers(version)] or RELEASES[:1]
        return cls(older[-1], is_sure and older[-1] == version)

    @property
    def has_dashes(self) -> bool:
        """Whether ``--learning-rate`` is taken for ``--learning_rate``."""
        return numbers(self.version) >= numbers(DASHES_SINCE)

    @property
    def fields(self) -> dict[str, Field]:
        return _fields_of(self.version)

    def options(self, seq2seq: bool) -> dict[str, Option]:
        found = {}
        for name, field in self.fields.items():
            if seq2seq or "seq2seq" not in field.marks:
                found[name] = Option(
                    (f"--{name}",),
                    kind="str" if field.choices else field.kind,
                    nargs=field.nargs,
                    choices=field.choices or None,
                    required="required" in field.marks,
                    off_flag=f"--no_{name}" if "negatable" in field.marks else None,
                    place=f"Transformers {self.version}",
                    is_sure=self.is_sure or (field.kind in ("int", "float", "truth") and _never_changed(name)),
                )
        return found


# Where nothing says which release a job gets, the newest one is the best guess.
UNKNOWN_RELEASE = Release(RELEASES[-1], is_sure=False)


def releases_with(name: str) -> list[str]:
    return [version for version in RELEASES if name in _fields_of(version)]


def _never_changed(name: str) -> bool:
    fields = [_fields_of(version).get(name) for version in RELEASES]
    return len({field and field[1:] for field in fields}) == 1


@functools.cache
def _fields_of(version: str) -> dict[str, Field]:
    choices: dict[str, list[str]] = {}
    for name, *values in _rows(CHOICES, version):
        choices.setdefault(name, []).extend(values)
    found = {}
    for head, *names in _rows(FIELDS, version):
        annotation, kind, nargs, *marks = head.split(",")
        for name in names:
            listed = tuple(sorted(choices.get(name, ())))
            found[name] = Field(annotation, cast(Kind, kind), None if nargs == "1" else nargs, tuple(marks), listed)
    return found


def _rows(table: str, version: str) -> list[list[str]]:
    rows = (line.split() for line in table.replace("\n    ", " ").strip().splitlines())
    index = RELEASES.index(version)
    return [rest for first, last, *rest in rows if RELEASES.index(first) <= index <= RELEASES.index(last)]
