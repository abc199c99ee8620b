"""Text for people: counted nouns, and escapes for the control characters that a terminal would obey."""

from __future__ import annotations

import re
import time

# All controls but tabs and line ends, the marks that reverse the order of a line, and what UTF-8 or XML cannot hold.
CONTROL = r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
_CONTROL = re.compile(CONTROL)
_CELLS = 20


def plural(number: int, noun: str) -> str:
    """The number with its noun, as in "1 row" and "2,000 rows"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def printable(text: str) -> str:
    """The text with each control character spelled out, such as ``\\x1b``. JSON keeps its meaning."""
    return _CONTROL.sub(lambda found: _spelled(found[0]), text)


def _spelled(character: str) -> str:
    # A JSON string may hold the characters from DEL on as they are, and JSON has no \x.
    return ascii(character)[1:-1] if character < " " else f"\\u{ord(character):04x}"


def duration(taken: float) -> str:
    seconds = round(taken)
    parts = (seconds // 3600, "h"), (seconds // 60 % 60, "min"), (seconds % 60, "s")
    return " ".join(f"{count} {unit}" for count, unit in parts if count) or "0 s"


class ProgressLines:
    """The pace is taken from the first line on, so that warming up and the steps before a resume do not count."""

    _first: tuple[int, float] | None = None

    def line(self, step: int, total: int, loss: float | None) -> str:
        filled, now = _CELLS * step // total, time.monotonic()
        line = f"[{'#' * filled}{'-' * (_CELLS - filled)}] {step}/{total} steps"
        line += "" if loss is None else f" loss={loss:.4f}"
        first_step, began = self._first = self._first or (step, now)
        if first_step < step < total:
            line += f" ({duration((now - began) * (total - step) / (step - first_step))} left)"
        return line


def metric_line(name: str, value: float) -> str:
    return f"metric {name}={value:.4f}" if isinstance(value, float) else f"metric {name}={int(value)}"
