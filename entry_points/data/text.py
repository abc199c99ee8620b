"""Read plain text, one example a line, however it was saved."""

from __future__ import annotations

import codecs
import gzip
import io
import re
import zlib
from pathlib import Path
from typing import IO, Any, Iterator

from sm_launch.entry_points.data import DataError

_STRUCTURED_SUFFIXES = frozenset(
    {".arrow", ".conll", ".conllu", ".csv", ".doc", ".docx", ".feather", ".json", ".jsonl", ".ndjson", ".ods"}
    | {".parquet", ".pdf", ".rtf", ".tsv", ".xls", ".xlsx", ".7z", ".bz2", ".tar", ".tgz", ".xz", ".zip", ".zst"}
)
_SYSTEM_FILES = frozenset({"__macosx", "desktop.ini", "thumbs.db"})
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROL = re.compile("[\x00-\x08\x0e-\x19\x1f]")
# Bytes that are not UTF-8 are decoded to these surrogates, which keeps the line that holds them known.
_UNDECODED = re.compile("[\udc80-\udcff]")
_DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western text has accents among ASCII letters; Cyrillic or Asian code pages give whole words of high bytes.
_OTHER_CODE_PAGE = re.compile("[\udc80-\udcff]{5}")
# A byte order mark recurs where files were joined, and DOS tools end a file with Ctrl-Z.
_EDGE_MARKS = "\ufeff\x1a"


def read_lines(path: Path) -> Iterator[str]:
    """Yield each non-empty line, stripped, of a file or of a folder's files in sorted order."""
    if not path.exists():
        raise DataError(f"{path} does not exist. Name a text file or a folder of them.")
    files = list(_visible_files(path, ())) if path.is_dir() else [path]
    for file in files:
        _refuse_structured(file)
    empty = True
    for file in files:
        for line in _read_file(file):
            empty = False
            yield line
    if empty:
        raise DataError(f"{path} holds no text. Each non-empty line of a text file is one example.")


def _visible_files(folder: Path, parents: tuple[Path, ...]) -> Iterator[Path]:
    real = folder.resolve()
    if real in parents:  # a link back to a folder that is being read
        return
    try:
        entries = sorted(folder.iterdir(), key=lambda entry: entry.name)
    except OSError as error:
        raise DataError(f"{folder} cannot be listed: {error.strerror}.") from error
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in _SYSTEM_FILES:
            continue
        if entry.is_dir():
            yield from _visible_files(entry, (*parents, real))
        else:
            yield entry


def _refuse_structured(file: Path) -> None:
    name = Path(file.name.lower())
    suffix = Path(name.stem).suffix if name.suffix == ".gz" else name.suffix
    if suffix in _STRUCTURED_SUFFIXES:
        raise DataError(f"{file}: {suffix} files are not read. Save the text as a .txt file, one example a line.")


def _read_file(file: Path) -> Iterator[str]:
    number = 0
    try:
        with _open_bytes(file) as raw:
            encoding = _encoding(raw.read(4096))
            raw.seek(0)
            errors = "surrogateescape" if encoding == "utf-8" else "strict"
            for number, line in enumerate(io.TextIOWrapper(raw, encoding, errors), 1):
                text = _clean(line, f"{file}, line {number}")
                if text:
                    yield text
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        where = f" after line {number}" if number else ""
        cause = getattr(error, "strerror", None) or error
        raise DataError(
            f"{file} cannot be read{where}: {cause}. Replace the file with a whole, readable copy."
        ) from error


def _open_bytes(file: Path) -> IO[Any]:
    with file.open("rb") as raw:
        compressed = raw.read(2) == b"\x1f\x8b"
    opener: Any = gzip.open if compressed else open
    return opener(file, "rb")


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # UTF-16 with no mark: in Latin text, nearly every second byte is zero.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) < len(head) / 50:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _clean(line: str, where: str) -> str:
    if _CONTROL.search(line):
        raise DataError(f"{where} is binary data, not text. Remove the file, or save it as UTF-8 text.")
    if _UNDECODED.search(line):
        line = _from_windows_1252(line, where)
    return line.strip().strip(_EDGE_MARKS).strip()


def _from_windows_1252(line: str, where: str) -> str:
    problem = DataError(f"{where} is neither UTF-8, UTF-16 nor Windows-1252. Save the file as UTF-8.")
    # More valid than broken characters means damaged UTF-8, which another decoding would garble.
    if _OTHER_CODE_PAGE.search(line) or len(_DECODED.findall(line)) >= len(_UNDECODED.findall(line)):
        raise problem
    try:
        return line.encode("utf-8", "surrogateescape").decode("cp1252")
    except UnicodeDecodeError:
        raise problem from None
