"""Turn a cell into text, a label or a list, so that the form of file makes no difference."""

from __future__ import annotations

import ast
import json
import math
import re
import unicodedata
import warnings
from contextlib import suppress
from decimal import Decimal
from typing import Any, Container, Sequence

from sm_launch.entry_points.data import DataError, shown
from sm_launch.entry_points.data.decoding import MAX_LINE

_WHOLE = re.compile(r"(-?\d+)(\.0+)?")
# This is how spreadsheets and NumPy write a large number. A code such as 1E5 does not match, and stays text.
_SCIENTIFIC = re.compile(r"-?\d(\.\d+)?[eE]\+\d\d")
# Full-width digits, and the minus signs of typography.
_NUMERALS = {**{0xFF10 + digit: str(digit) for digit in range(10)}, **dict.fromkeys((0x2013, 0x2212, 0xFF0D), "-")}
_STRING = re.compile(r"""'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*"|-?\d+""")
_LIST = re.compile(r"""\[(?:\s*(?:['"{]|\]$)|[-\d,.\s]+\]$)""")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_FLAGS = {**dict.fromkeys(("1", "true", "yes", "x"), True), **dict.fromkeys(("0", "false", "no", ""), False)}
# Python's parser needs hundreds of bytes for each character.
_MAX_LITERAL = 1 << 20


def as_text(value: object, where: str, what: str) -> str:
    if isinstance(value, str):
        if len(value) > MAX_LINE:
            raise DataError(f"{where} has more than {MAX_LINE:,} characters as its {what}. Split the example.")
        if not value.isascii():
            _check_unicode(value, where)
        return value
    if value is None or value != value:  # pandas writes a missing value as NaN
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, bytes):
        return as_text(value.decode("utf-8", "surrogateescape"), where, what)
    if isinstance(value, (list, tuple, dict)):
        raise DataError(
            f"{where} has {shown(value)} as its {what}, where one value is needed. "
            "Correct the row, or choose another column or task."
        )
    return str(value)


def as_label(text: str) -> str:
    text = unicodedata.normalize("NFC", text.strip())
    number = text if text.isascii() else text.translate(_NUMERALS)
    if _SCIENTIFIC.fullmatch(number):
        number = format(Decimal(number), "f")
    # One empty cell makes pandas and spreadsheets write a whole column of 1 as 1.0.
    whole = _WHOLE.fullmatch(number)
    return whole[1] if whole else text


def as_number(value: object, where: str) -> float:
    text = as_text(value, where, "number").strip().translate(_NUMERALS)
    if _THOUSANDS.fullmatch(text):
        raise DataError(
            f"{where} has {shown(text)}, whose comma may mark decimals or thousands. "
            "Save the numbers with a decimal point and no other mark."
        )
    with suppress(ValueError):
        if math.isfinite(number := float(text.replace(",", "."))):
            return number
    raise DataError(
        f"{where} has {shown(text) if text else 'nothing'} where regression needs a plain number. "
        "Correct the row, set --hp label_column=NAME, or use --task classification for labels."
    )


def as_flag(value: object, where: str, column: str) -> bool:
    text = as_label(as_text(value, where, column)).lower()
    if text not in _FLAGS:
        raise DataError(
            f"{where} has {shown(text)} in the column {shown(column)}, which says whether a row has that label. "
            "Write 1 or 0 there, or leave the column out of label_column."
        )
    return _FLAGS[text]


def is_list(value: object) -> bool:
    if isinstance(value, str):
        return value.rstrip().endswith("]") and bool(_LIST.match(value.strip()))
    return isinstance(value, (list, tuple))


def as_list(value: object, where: str, what: str) -> Sequence[object]:
    """A list, a list as JSON, Python or NumPy prints it, or words between spaces."""
    if isinstance(value, (list, tuple)):
        return value
    text = as_text(value, where, what).strip()
    return _parsed(text, where, what, "a whole list") if is_list(text) else text.split()


def as_structure(value: object, where: str, what: str) -> object:
    """A list or a mapping, also as JSON or Python prints it. None for an empty cell."""
    if isinstance(value, (list, dict)):
        return value
    text = as_text(value, where, what).strip()
    return _parsed(text, where, what, "valid JSON") if text else None


def without_nulls(value: Any, kept: Container[str] = ()) -> Any:
    """The value with no mapping in it holding None, except under the keys ``kept``."""
    if isinstance(value, dict):
        return {key: without_nulls(part, kept) for key, part in value.items() if part is not None or key in kept}
    return [without_nulls(part, kept) for part in value] if isinstance(value, list) else value


def _parsed(text: str, where: str, what: str, wanted: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    problem = DataError(f"{where} has {shown(text)} as its {what}, which is not {wanted}. Write it as JSON.")
    if len(text) > _MAX_LITERAL:
        raise problem
    # NumPy prints no commas, and Python would join the neighbouring strings into one.
    if text.startswith("[") and text.endswith("]") and not _STRING.sub("", text[1:-1]).strip():
        text = f"[{','.join(_STRING.findall(text))}]"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            items = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise problem from None
    if not isinstance(items, (list, dict)) or ... in items:
        raise problem
    return items


def _check_unicode(text: str, where: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DataError(
            f"{where} holds {text[error.start]!a}, which is only part of a character, as from a cut-off emoji. "
            "Remove it, or save the text as UTF-8."
        ) from None
