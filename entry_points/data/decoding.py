"""Turn a file into bytes or lines, whatever its compression, encoding and line ends."""

from __future__ import annotations

import gzip
import io
import re
import tempfile
import zlib
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Generator, Iterator

from sm_launch.entry_points.data import DataError, one_line
from sm_launch.entry_points.data.charsets import Charset, charset_of

MAX_LINE = 16 << 20
MAX_UNPACKED = 4 << 30
# Prose packs about 4 to 1, and deflate reaches about 1,000 to 1 only on a run of one character.
MAX_RATIO = 500

_UNUSUAL = re.compile("[\x00-\x08\x0e-\x1a\x1f\ufeff\udc80-\udcff]")
_CONTROL = re.compile("[\x00-\x08\x0e-\x19\x1f]")
# Bytes that the encoding lacks are decoded to these surrogates, which keeps the line that holds them known.
_UNDECODED = re.compile("[\udc80-\udcff]")


class DataFile:
    """A file, with the encoding that the user named. Once it has been read as text, ``charset`` is what was taken."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path, self.name, self.encoding = path, path.name, encoding
        self.charset: Charset | None = None

    def __str__(self) -> str:
        return str(self.path)


def lines(file: DataFile) -> Generator[str, None, None]:
    """Every line, with a line feed for whichever ending it had."""
    return _read(file, MAX_LINE, whole=True)


def pieces(file: DataFile) -> Generator[str, None, None]:
    """As ``lines``, but a long line comes in several pieces."""
    return _read(file, 1 << 20, whole=False)


def head(file: DataFile, count: int) -> list[str]:
    with closing(pieces(file)) as source:
        return list(islice(source, count))


@contextmanager
def seekable(file: DataFile) -> Iterator[IO[bytes]]:
    """The file's bytes for a reader that jumps about in them, which gzip would make quadratic."""
    with _open_bytes(file.path) as raw:
        if not isinstance(raw, gzip.GzipFile):
            yield raw
            return
        with tempfile.TemporaryFile() as copy:
            for block in iter(partial(raw.read, 1 << 20), b""):
                copy.write(block)
                if copy.tell() > MAX_UNPACKED:
                    raise DataError(f"{file} unpacks to more than {MAX_UNPACKED >> 30} GiB. Unpack it with gunzip.")
            copy.seek(0)
            yield copy


def _read(file: DataFile, size: int, whole: bool) -> Generator[str, None, None]:
    number = 1
    try:
        with _open_bytes(file.path) as raw:
            file.charset = file.charset or charset_of(raw, file.encoding)
            raw.seek(0)
            text = io.TextIOWrapper(raw, file.charset.name, "surrogateescape")
            for line in iter(partial(text.readline, size), ""):
                ended = len(line) < size or line[-1] == "\n"
                if _UNUSUAL.search(line):
                    line = _mend(line, f"{file}, line {number}", file.charset.name)
                if whole and not ended:
                    raise DataError(
                        f"{file}, line {number} is longer than {size:,} characters. Put each example on its own line."
                    )
                yield line
                number += ended
    except ImportError as error:
        raise DataError(
            f"{file} is not UTF-8, and without chardet 7.8 its encoding cannot be guessed. "
            "Set --hp encoding=NAME, such as cp1252 or utf-16."
        ) from error
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        where = f" after line {number - 1}" if number > 1 else ""
        raise DataError(
            f"{file} cannot be read{where}: {one_line(error)}. Replace the file with a whole, readable copy."
        ) from error


def _open_bytes(file: Path) -> io.BufferedReader | gzip.GzipFile:
    if file.exists() and not file.is_file():
        raise DataError(f"{file} is a pipe or a device, and the data is read more than once. Save it to a file.")
    with file.open("rb") as raw:
        start = raw.read(1 << 16)
    if not start.startswith(b"\x1f\x8b"):
        return file.open("rb")
    most = MAX_RATIO << 16
    if len(zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(start, most)) == most:
        raise DataError(f"{file} unpacks to over {MAX_RATIO} times its size, as real data does not. Check the file.")
    return gzip.open(file, "rb")


def _mend(line: str, where: str, encoding: str) -> str:
    # Scraped text has a stray control character here and there; binary data has zeros, or many.
    if "\x00" in line or len(_CONTROL.findall(line)) > 2 + len(line) / 20:
        raise DataError(f"{where} is binary data: it holds NUL or control bytes. Remove them, or remove the file.")
    undecoded = _UNDECODED.search(line)
    if undecoded:
        near = _UNDECODED.sub("?", line[max(undecoded.start() - 20, 0) : undecoded.end() + 20].strip())
        raise DataError(
            f"{where} has a byte that is not {encoding} in {near!r}, so the file is damaged there or is in "
            "another encoding. Correct the line, or set --hp encoding=NAME."
        )
    # A byte order mark recurs where files were joined, and DOS tools end a file with Ctrl-Z.
    return line.lstrip("\ufeff\x1a").rstrip("\x1a")
