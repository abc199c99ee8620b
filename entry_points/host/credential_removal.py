"""Taking credentials out of what a script has saved in the model's folder."""

from __future__ import annotations

import contextlib
import mmap
import os
import pickletools
import re
import struct
import zipfile
import zlib
from pathlib import Path
from typing import Collection, Iterable

from ..shared import credential_files
from ..shared.secret_values import secret_values
from .launcher_log import say

_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".tar")
# A word of a vocabulary must stay as it is, whatever it looks like.
_VOCABULARY = re.compile(r"tokenizer\.json|added_tokens\.json|vocab.*|merges\.txt|.*\.(model|tiktoken)")
_MOST_PICKLE_BYTES = 64 << 20


def purge(folder: Path, brought_back: Collection[str]) -> None:
    """Remove files of credentials. A file that the model may need stays, with stars in place of its secrets."""
    # A word or a number could be in a file for another reason.
    values = [
        value for value in secret_values(os.environ) if len(value) >= 8 and not re.fullmatch(r"\d+|[a-z]{,12}", value)
    ]
    secrets = {os.fsencode(value) for value in values}
    for path in sorted(Path(parent, file) for parent, _, files in os.walk(folder) for file in files):
        name = path.relative_to(folder).as_posix()
        if any(credential_files.is_asked_for(line, name) for line in brought_back) or _VOCABULARY.fullmatch(path.name):
            continue
        try:
            if credential_files.is_named_as_credential(name) or _is_a_key(path):
                path.unlink()
                say(f"warning: {name} was taken out of the model, as credentials; !{path.name} in .smignore keeps it")
            elif path.is_file() and not path.is_symlink() and _blank_file(path, secrets):
                say(f"a secret in the model's {name} was overwritten with stars")
        except FileNotFoundError:
            continue  # Another worker is doing the same.
        except OSError as error:
            say(f"warning: the model's {name} may hold credentials, and could not be cleaned: {error.strerror}")


def _is_a_key(path: Path) -> bool:
    found = credential_files.in_file(str(path)) if path.is_file() and not path.name.endswith(_PICKLES) else None
    return bool(found and found.line is None)


def _blank_file(path: Path, secrets: set[bytes]) -> bool:
    is_pickle = path.name.endswith(_PICKLES)
    if is_pickle and zipfile.is_zipfile(path):
        return _blank_torch_file(path, secrets)
    if path.stat().st_size > credential_files.MOST_READ or not (is_pickle or credential_files.may_be_text(path.name)):
        return False
    data = path.read_bytes()
    blanked = _blanked(data, secrets | (_tokens_in_pickle(data) if is_pickle else _tokens(data.decode("latin-1"))))
    if blanked != data:
        with open(path, "r+b") as file:
            file.write(blanked)
    return blanked != data


def _blank_torch_file(path: Path, secrets: set[bytes]) -> bool:
    """``torch.save`` writes an uncompressed zip file, whose ``data.pkl`` is all but the tensors. They stay in place."""
    try:
        with zipfile.ZipFile(path) as archive:
            member = next((each for each in archive.infolist() if each.filename.endswith("/data.pkl")), None)
            if not member or member.compress_type != zipfile.ZIP_STORED or member.file_size > _MOST_PICKLE_BYTES:
                return False
            data, directory = archive.read(member), archive.start_dir
    except zipfile.BadZipFile:
        return False
    blanked = _blanked(data, secrets | _tokens_in_pickle(data))
    if blanked == data:
        return False
    old, new = struct.pack("<I", member.CRC), struct.pack("<I", zlib.crc32(blanked))
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        start = content.find(data, member.header_offset)
        end = start + len(data)
        content[start:end] = blanked
        # The checksum stands in the member's header or just after its data, and again in the directory.
        entry = content.find(member.filename.encode(), directory) - 46
        for place in (member.header_offset + 14, end + 4, entry + 16):
            if content[place : place + 4] == old:
                content[place : place + 4] = new
    return True


def _blanked(data: bytes, secrets: Iterable[bytes]) -> bytes:
    """The length stays the same, so a pickle still loads."""
    for secret in sorted(secrets, key=len, reverse=True):
        data = data.replace(secret, b"*" * len(secret))
    return data


def _tokens(text: str) -> set[bytes]:
    return {text[start:end].encode() for start, end, _ in credential_files.tokens_in(text) if end - start >= 16}


def _tokens_in_pickle(data: bytes) -> set[bytes]:
    """String by string, since the byte after a token may be a letter. Nothing in the pickle is run."""
    strings = []
    with contextlib.suppress(ValueError):
        for _, argument, _ in pickletools.genops(data):
            if isinstance(argument, str):
                strings.append(argument)
    return _tokens("\n".join(strings))
