"""The request that ``predict`` makes of its INPUT."""

import difflib
import json
import os
import re
import sys

from sm_launch.console import Console
from sm_launch.entry_points.data.charsets import decode
from sm_launch.entry_points.data.discovery import form_of, suffix_of
from sm_launch.errors import refusal
from sm_launch.serving.handler_worker import CSV, JSON, NUMPY
from sm_launch.serving.model_process import MOST_BYTES, too_large

_KINDS = {".json": JSON, ".csv": CSV, ".npy": NUMPY, ".txt": None}
_AS_TEXT = """'{"inputs": "..."}'"""
# No file system has longer paths, and the search for a similar name need not see more.
_LONGEST_PATH = 4096


def read(given: str, content_type: str | None) -> tuple[bytes, str]:
    """The body and its content type. Text that is not a JSON object or array becomes ``{"inputs": text}``."""
    path = _path(given)
    if given == "-":
        body = sys.stdin.buffer.read(MOST_BYTES + 1)
    elif path:
        try:
            with open(path, "rb") as file:
                body = file.read(MOST_BYTES + 1)
        except OSError as error:
            fix = f"Give a file, or for such a text {_AS_TEXT}."
            raise refusal(f"the file {path} cannot be read: {error.strerror}.", fix) from None
    else:
        body = os.fsencode(given)
    kind = content_type or _KINDS.get(os.path.splitext(path or "")[1].lower())
    if not body.strip():
        raise refusal("the input is empty.", "Give text, JSON, @FILE, or - for standard input.")
    if not kind and len(body) <= MOST_BYTES:
        text = _text(body)
        body = _as_json(text.rstrip("\r\n") if path or given == "-" else text)
    if len(body) > MOST_BYTES:
        raise refusal(too_large("the input"), "Send it in parts.")
    return body, kind or JSON


def _path(given: str) -> str | None:
    if given.startswith("@"):
        # A message may begin with a mention.
        path = os.path.expanduser(given[1:])
        return path if os.path.exists(path) or len(given.split()) == 1 else None
    path = os.path.expanduser(given) if given.startswith("~/") else given
    if os.path.splitext(path)[1].lower() in _KINDS and os.path.isfile(path):
        return path
    if len(given) <= _LONGEST_PATH and not re.search(r'://|\n|^\s*[{\["]', given):
        _refuse_file_name(path)
    return None


def _refuse_file_name(given: str) -> None:
    """A model would answer about the name as readily as about a sentence. A sentence may end with a file's name."""
    folder, name = os.path.split(given)
    is_of_data = form_of(name) != "text" or suffix_of(name) in _KINDS
    if os.path.exists(given):
        # A bare word is text, whatever this folder holds.
        if os.path.isfile(given) and (folder or suffix_of(name)):
            fix = f"Send its content with @{given}, or its name with {_AS_TEXT}."
            raise refusal(f"{given} is a file, and only .json, .csv, .npy and .txt files are sent without @.", fix)
        if folder.strip("/.") or is_of_data:
            raise refusal(f"{given} is a folder.", f"Give a file in it, or for such a text {_AS_TEXT}.")
        return
    similar = _similar_file(folder, name) if suffix_of(name) else None
    is_path = len(given.split()) == 1 or (folder and os.path.isdir(folder)) or given.startswith(("./", "../", "/"))
    if similar or (is_of_data and is_path):
        guess = f"Did you mean {os.path.join(folder, similar)}? " if similar else ""
        raise refusal(f"the file {given} does not exist.", f"{guess}For such a text, give {_AS_TEXT}.")


def _similar_file(folder: str, name: str) -> str | None:
    try:
        names = os.listdir(folder or ".")
    except (OSError, ValueError):
        return None
    sent = [each for each in names if suffix_of(each) in _KINDS and len(each.split()) == len(name.split())]
    return next(iter(difflib.get_close_matches(name, sent, n=1, cutoff=0.85)), None)


def _text(body: bytes) -> str:
    text, charset = decode(body)
    if "\0" in text or ("\ufffd" in text and "\ufffd".encode() not in body):
        raise refusal("the input is not text.", "Save it as UTF-8, or say what it is with --content-type.")
    if charset.is_guess:
        guess = f"Guessed the encoding {charset.name}, in which a line reads {charset.line!r}."
        Console().say(f"warning: {guess} If that is wrong, save the input as UTF-8.")
    return text


def _as_json(text: str) -> bytes:
    try:
        is_json = isinstance(json.loads(text), dict | list)
    except (ValueError, RecursionError):
        # Broken JSON is for the model to refuse. "[MASK] is ..." is text.
        is_json = "".join(text[:100].split()).startswith(('{"', "{'", '["', "[[", "[{"))
    return (text if is_json else json.dumps({"inputs": text}, ensure_ascii=False)).encode()
