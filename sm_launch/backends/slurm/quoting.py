"""Users' text as one word of a batch script, on one line."""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path


def for_bash(text: str) -> str:
    if text.isprintable():
        return shlex.quote(text)
    # A raw line break could start a line with #SBATCH, and sbatch refuses a script with DOS line ends.
    escaped = (
        character if character.isprintable() and character not in "\\'" else _escaped(character) for character in text
    )
    return "$'" + "".join(escaped) + "'"


def for_sbatch(text: str) -> str:
    """On an #SBATCH line, a backslash escapes within either kind of quotes."""
    return text if re.fullmatch(r"[\w@%+=:,./-]+", text, re.ASCII) else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


def as_file_pattern(path: Path) -> str:
    """Slurm reads %j and the like in a log's whole path, unless there is a backslash in it."""
    text = str(path)
    if not text.isprintable():
        return path.name  # the job is submitted from its folder
    return text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")


def _escaped(character: str) -> str:
    known = {"\n": r"\n", "\r": r"\r", "\t": r"\t", "\\": r"\\", "'": r"\'"}
    return known.get(character) or "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))
