"""Options as text, the words that they become, and their copy in SageMaker's hyperparameters."""

from __future__ import annotations

import json
import re
from typing import Any, Mapping, NamedTuple, Sequence, Union

# Text is one word, a sequence is several, and None leaves the option out.
Value = Union[str, Sequence[str], None]

SCRIPT_KEY = "training_script"
# SageMaker takes 100 hyperparameters; the rest is room for the SDK's and a tuner's own.
MOST_MIRRORED = 80
_SHELL_SAFE = re.compile(r"[A-Za-z0-9_@%+=:,./-]{1,2400}")
RANK_FLAGS = frozenset({"--local_rank", "--local-rank"})
# What people mean as on and off, in lower case.
TRUE_WORDS = ("true", "yes", "on", "1", "t", "y")
FALSE_WORDS = ("false", "no", "off", "0", "f", "n")


class Declared(NamedTuple):
    """How a script spells an option, where ``--key value`` is not the way."""

    flag: str
    switch: bool = False
    off_flag: str | None = None
    # It is told only of the options in a command line, where other words may follow the value.
    takes_one: bool = False


def is_for_script(key: str) -> bool:
    return not key.startswith("sagemaker_") and key not in (SCRIPT_KEY, "_tuning_objective_metric")


class Piece(NamedTuple):
    """The words of one option in a command line. Those that belong to no option have no key."""

    key: str
    words: list[str]

    @property
    def value(self) -> Value:
        values = [*self.words[0].split("=", 1)[1:], *self.words[1:]]
        return tuple(values) if len(values) > 1 else next(iter(values), "true")


def pieces_of(command_line: Sequence[str]) -> list[Piece]:
    pieces = [Piece("", [])]
    for index, word in enumerate(command_line):
        if word == "--":
            pieces.append(Piece("", list(command_line[index:])))
            break
        if flag := re.fullmatch(r"--?([^\W\d][^\s=]*)(=.*)?", word, re.DOTALL):
            pieces.append(Piece(flag[1], []))
        pieces[-1].words.append(word)
    return [piece for piece in pieces if piece.words]


def options_of(command_line: Sequence[str]) -> dict[str, Value]:
    return {piece.key: piece.value for piece in pieces_of(command_line) if piece.key}


def spelled(
    options: Mapping[str, Value], declared: Mapping[str, Declared], as_typed: Sequence[str] = ()
) -> list[Piece]:
    """The words that were typed stay as they are, except those of an option that has another value by now."""
    same = {key for key, value in options_of(as_typed).items() if to_value(options.get(key)) == value}
    others = {
        key: _spelling(value, declared.get(key) or Declared(f"--{key}"))
        for key, value in options.items()
        if value is not None and key not in same
    }
    kept = []
    for key, words in pieces_of(as_typed):
        end = _own_words(words, declared.get(key)) if key else 0
        kept += [Piece(key, words[:end] if key in same else others.pop(key, [])), Piece("", words[end:])]
    # Whatever follows a -- is no option.
    rest = [kept.pop()] if "--" in as_typed else []
    pieces = [*kept, *map(Piece, others, others.values()), *rest]
    return [piece for piece in pieces if piece.words and is_for_script(piece.key)]


def _own_words(words: list[str], declared: Declared | None) -> int:
    """How many of the words from a flag on are that option's. The rest are positional."""
    if "=" in words[0] or (declared and declared.switch):
        return 1
    return 2 if declared and declared.takes_one else len(words)


def _spelling(value: str | Sequence[str], declared: Declared) -> list[str]:
    flag, switch, off_flag, _ = declared
    values = [value] if isinstance(value, str) else list(value)
    if switch and isinstance(is_on := typed(value), bool):
        chosen = flag if is_on else off_flag
        return [chosen] if chosen else []
    if len(values) == 1 and values[0].startswith("-"):
        # Standing alone, argparse would take -1e-5 for another option. After one letter, click would keep the =.
        return [f"{flag}={values[0]}" if len(flag) > 2 else flag + values[0]]
    return [flag, *values]


def to_words(options: Mapping[str, Value], declared: Mapping[str, Declared], as_typed: Sequence[str] = ()) -> list[str]:
    return [word for piece in spelled(options, declared, as_typed) for word in piece.words]


def to_value(data: object) -> Value:
    """A Python or JSON value as an option's value."""
    if data is None:
        return None
    if isinstance(data, (list, tuple)):
        return tuple(_to_word(item) for item in data if item is not None)
    return _to_word(data)


def _to_word(data: object) -> str:
    return json.dumps(data, ensure_ascii=False) if isinstance(data, (dict, list, tuple)) else str(data)


def typed(value: Value) -> Any:
    """The value as JSON data: a boolean only for true and false, and a number only where that changes no digit."""
    if not isinstance(value, str):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    if re.fullmatch(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?(e[-+][0-9]+)?", value):
        number = json.loads(value)
        return number if json.dumps(number) == value else value
    return value


def mirror(options: Mapping[str, Value]) -> dict[str, Any]:
    """The options that can safely be hyperparameters too. AWS's toolkit before 5.1.3 hands those to a shell."""
    safe = [
        (key, typed(value))
        for key, value in options.items()
        if isinstance(value, str) and len(key) <= 256 and _SHELL_SAFE.fullmatch(key) and _SHELL_SAFE.fullmatch(value)
    ]
    safe.sort(key=lambda item: is_for_script(item[0]))
    return dict(safe[:MOST_MIRRORED])


def overridden(options: Mapping[str, Value], hyperparameters: Mapping[str, object]) -> dict[str, Value]:
    """``options``, with each of the job's hyperparameters that differs (a tuner's choice, say) taking over."""
    merged = dict(options)
    for key, encoded in hyperparameters.items():
        text = encoded if isinstance(encoded, str) else json.dumps(encoded)
        if key in options and json.dumps(typed(options[key])) == text:
            continue
        try:
            data = json.loads(text)
        except ValueError:
            data = text
        is_number = isinstance(data, (int, float)) and not isinstance(data, bool)
        merged[key] = text if is_number else to_value(data)
    return merged


def from_toolkit(argv: Sequence[str]) -> tuple[str | None, list[str]]:
    """The script's name and its arguments, from the words that AWS's toolkit gives an entry point."""
    script = None
    words: list[str] = []
    remaining = iter(argv)
    for word in remaining:
        if word == f"--{SCRIPT_KEY}":
            script = next(remaining, None)
        elif word.startswith(f"--{SCRIPT_KEY}="):
            script = word.partition("=")[2]
        elif re.fullmatch(r"-[0-9.]+e[-+]?[0-9]+", word) and words and re.fullmatch(r"--[^=]+", words[-1]):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return script, words
