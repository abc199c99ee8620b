"""Which encoding a text is in. Wherever that is not UTF-8, chardet says, and nothing else guesses."""

from __future__ import annotations

import codecs
import hashlib
import io
import json
import re
from functools import partial
from pathlib import Path
from typing import NamedTuple

from sm_launch.entry_points.data import DataError

# The check on the user's machine writes its guesses into the bundle, beside this module. The job then takes the
# encodings that the user was shown, also in an image whose Python is too old for chardet.
CHECKED = "checked_encodings.json"
_BLOCK = 1 << 16
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")


class Charset(NamedTuple):
    name: str
    # The bytes around the first that is not UTF-8, if there is one.
    sample: bytes = b""
    is_guess: bool = False

    @property
    def key(self) -> str:
        return hashlib.sha256(self.sample).hexdigest()

    @property
    def line(self) -> str:
        """Part of the line that shows best whether the encoding is right."""
        lines = self.sample.decode(self.name, "ignore").splitlines() or [""]
        line = max(lines, key=lambda line: len(set(_NOT_ASCII.findall(line))))
        first = _NOT_ASCII.search(line)
        start = max(first.start() - 30, 0) if first else 0
        return line[start : start + 80]


def decode(content: bytes) -> tuple[str, Charset]:
    """For a small file, such as a job file. What cannot be decoded becomes U+FFFD."""
    charset = charset_of(io.BytesIO(content))
    return content.decode(charset.name, "replace").lstrip("\ufeff"), charset


def charset_of(raw: io.BufferedIOBase, named: str | None = None) -> Charset:
    """``named`` is the user's word for text that is not UTF-8."""
    sample, is_ascii = _past_utf_8(raw)
    if named and (sample or is_ascii):
        return Charset(named, sample)
    if not sample or not is_ascii or _is_mostly_utf_8(sample):
        # Damaged UTF-8 is refused at the damage. Any other encoding would garble all that is sound.
        return Charset("utf-8")
    name = _checked().get(Charset("", sample).key) or _detect(sample) or "utf-8"
    return Charset(name, sample, is_guess=name not in ("utf-8", "utf-8-sig", "utf-16", "utf-32"))


def is_known(name: str) -> bool:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        return False
    return True


def check_name(name: str) -> None:
    if not is_known(name):
        raise DataError(
            f"--encoding {name!r} is no encoding that Python knows. Name one such as cp1250, mac_roman or shift_jis."
        )


def _detect(sample: bytes) -> str | None:
    from chardet import EncodingEra, detect_all

    if b"\0" not in sample:
        # Lines of plain ASCII read the same in every code page, and would drown those that tell them apart.
        sample = b"\n".join(line for line in sample.splitlines() if not line.isascii())
    # Among all that it knows, chardet takes short Windows-1252 texts for rare Mac and DOS code pages.
    guesses = detect_all(sample, ignore_threshold=True, encoding_era=EncodingEra.MODERN_WEB, compat_names=False)
    # A stray £ or ï in English fits several code pages about as well, and Windows-1252 is by far the commonest.
    best = max(guesses, key=lambda guess: guess["confidence"] * (3 if guess["encoding"] == "cp1252" else 1))
    return best["encoding"]


def _past_utf_8(raw: io.BufferedIOBase) -> tuple[bytes, bool]:
    """The bytes from where the text stops being UTF-8, however late, and whether all before them is ASCII."""
    decoder, is_ascii = codecs.getincrementaldecoder("utf-8")(), True
    try:
        for block in iter(partial(raw.read, _BLOCK), b""):
            if b"\0" in block:
                return block, is_ascii
            is_ascii = decoder.decode(block).isascii() and is_ascii
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return error.object + raw.read(2 * _BLOCK), is_ascii
    return b"", is_ascii


def _is_mostly_utf_8(sample: bytes) -> bool:
    sound = sample.decode("utf-8", "ignore")
    return len(_NOT_ASCII.findall(sound)) >= max(len(sample) - len(sound.encode()), 1)


def _checked() -> dict[str, str]:
    file = Path(__file__).with_name(CHECKED)
    return json.loads(file.read_text()) if file.exists() else {}
