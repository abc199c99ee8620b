"""What a script's command-line parsers declare, whichever library they are made with."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

# "bool" is argparse's type=bool, which takes any text for true. "truth" is HfArgumentParser's, and "yes-no" is click's.
Kind = Literal["str", "int", "float", "bool", "truth", "yes-no", "any"]


@dataclass(eq=False)
class Option:
    # A positional argument has its name here.
    flags: tuple[str, ...]
    kind: Kind = "any"
    # It means what it does in argparse, and is 0 for a switch.
    nargs: int | str | None = None
    choices: tuple[object, ...] | None = None
    required: bool = False
    default: object = None
    off_flag: str | None = None
    place: str = ""
    # False if it may not be declared when the job runs.
    is_sure: bool = True
    # False if nothing is known of what it takes.
    is_read: bool = True

    @property
    def is_positional(self) -> bool:
        return not self.flags[0].startswith("-")

    @property
    def spellings(self) -> tuple[str, ...]:
        return (*self.flags, self.off_flag) if self.off_flag else self.flags


@dataclass(eq=False)
class Exclusive:
    required: bool
    options: list[Option] = field(default_factory=list)


@dataclass(eq=False)
class Parser:
    options: list[Option] = field(default_factory=list)
    exclusive: list[Exclusive] = field(default_factory=list)
    subparsers: list[Parser] = field(default_factory=list)
    abbreviates: bool = True
    # Whether a later declaration of a flag replaces an earlier one.
    resolves: bool = False
    has_training_arguments: bool = False
    # Options may come from a file too, so none is missing for certain.
    reads_files: bool = False
    # It may have more options than these.
    is_open: bool = False
    # False if it may go by other rules than its library's.
    is_sure: bool = True

    @property
    def has_positionals(self) -> bool:
        return any(option.is_positional for option in self.options)

    def add(self, option: Option) -> None:
        if self.resolves:
            for earlier in self.options:
                earlier.is_read &= not set(earlier.flags) & set(option.flags)
        self.options.append(option)

    def matches(self, flag: str) -> list[Option]:
        exact = [option for option in self.options if flag in option.spellings]
        if exact or not self.abbreviates:
            return exact
        return [option for option in self.options if any(each.startswith(flag) for each in option.spellings)]


@dataclass(frozen=True)
class Parse:
    """A parser at the moment that it reads the command line."""

    parser: Parser
    # Whether it refuses words that it does not know.
    is_strict: bool
    # Whether every run comes here, with the job's own words.
    is_sure: bool
    # The parsers that have taken their options out of the words before.
    earlier: tuple[Parser, ...] = ()


def dest_of(flag: str) -> str:
    """The name under which argparse stores an option: ``batch_size`` for ``--batch-size``."""
    return flag.lstrip("-").replace("-", "_")
