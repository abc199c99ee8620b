"""Whether one option takes the words that a job gives it. argparse itself says how many it takes."""

import argparse
import re
from collections.abc import Callable
from typing import NamedTuple

from sm_launch.analysis.parsers import Option
from sm_launch.entry_points.shared.arguments import FALSE_WORDS, TRUE_WORDS
from sm_launch.errors import CheckName, suggestion

# HfArgumentParser takes neither on nor off.
_TRUTHS = [word for word in TRUE_WORDS + FALSE_WORDS if word not in ("on", "off")]
_CONVERTERS: dict[str, tuple[Callable[[str], object], str]] = {
    "int": (int, "a whole number"),
    "float": (float, "a number"),
    "str": (str, "text"),
    "truth": (lambda text: _TRUTHS.index(text.lower()), "true or false"),
    "yes-no": (lambda text: (*TRUE_WORDS, *FALSE_WORDS, "").index(text.strip().lower()), "true or false"),
}
_MOST_SHOWN = 12


class Fault(NamedTuple):
    # What follows the option's name in a sentence.
    what: str
    fix: str
    check: CheckName = "options"
    # It does harm only where the parser refuses words that are left over.
    is_left_over: bool = False
    is_certain: bool = True


def stray_flag(words: list[str]) -> str | None:
    """A list's item such as ``-x`` is read as another option, and which numbers escape that depends on the Python."""
    return next((word for word in words[1:] if word[:1] == "-" and not re.fullmatch(r"-\d+|-\d*\.\d+", word)), None)


def fault_of(option: Option, words: list[str]) -> Fault | None:
    if not option.is_read:
        return None
    if stray := stray_flag(words):
        what = f"has {stray[:40]!r} in its list, which argparse may take for another option"
        return Fault(what, "Write a negative number without an exponent, as in -0.00001.", is_certain=False)
    values = words[0].split("=", 1)[1:] + words[1:]
    probe = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    probe.add_argument("--x", **{"action": "count"} if option.nargs == 0 else {"nargs": option.nargs})
    try:
        left = probe.parse_known_args(["--x=v"] if "=" in words[0] else ["--x", *("v" for _ in values)])[1]
    except argparse.ArgumentError:
        return _miscount(option, words, values)
    for text in values[: len(values) - len(left)]:
        if fault := _of_value(option, text):
            return fault
    return _miscount(option, words, values)._replace(is_left_over=True) if left else None


def may_be_default(option: Option) -> bool:
    """Whether it may be given its default: argparse may let such an option stand beside those that it excludes."""
    return option.nargs in ("?", "*") or not option.is_read or (option.nargs != 0 and option.default is not None)


def _miscount(option: Option, words: list[str], values: list[str]) -> Fault:
    if option.nargs == 0:
        is_short = words[0].partition("=")[0] not in option.spellings
        fix = f"Write its whole name, {option.flags[0].lstrip('-')}." if is_short else "Set it to true or false."
        return Fault("is a switch and takes no value", fix)
    counts: dict[object, str] = {None: "one value", 1: "one value", "?": "one value", "+": "one value or more"}
    wanted = counts.get(option.nargs, f"{option.nargs} values")
    fix = "Give it one." if wanted == "one value" else "Give them as a list in a job file, such as [1, 2]."
    return Fault(f"takes {wanted}, not {len(values)}", fix)


def _of_value(option: Option, text: str) -> Fault | None:
    shown = repr(text if len(text) <= 40 else f"{text[:37]}...")
    if option.kind == "bool" and text.lower() in (*FALSE_WORDS, "none"):
        fix = "Declare it with action='store_true' or argparse.BooleanOptionalAction"
        fix += ", or leave it out." if option.default in (None, False) else "."
        return Fault(f"is declared with type=bool, so {shown} would arrive as true", fix, "bool-option")
    # argparse drops this word, in ways that differ between Pythons.
    if option.kind not in _CONVERTERS or text == "--":
        return None
    convert, wanted = _CONVERTERS[option.kind]
    try:
        value = convert(text)
    except ValueError:
        fix = "Set it to null to leave it out." if text == "None" else f"Give it {wanted}."
        if option.kind == "int" and re.fullmatch(r"\d{1,9}(\.0*|e\+?\d)", text):
            fix = f"Write {int(float(text))}."
        elif option.nargs not in (None, "?") and re.search(r"[ ,]", text):
            fix = "Give several values as a list in a job file, such as [1, 2]."
        return Fault(f"takes {wanted}, not {shown}", fix)
    if not option.choices or option.kind in ("truth", "yes-no") or value in option.choices:
        return None
    choices = [str(choice) for choice in option.choices]
    if text in choices:
        return Fault(f"has no type that turns {shown} into one of its choices", "Declare its type in the script.")
    listed = ", ".join(choices[:_MOST_SHOWN]) + (" and more" if len(choices) > _MOST_SHOWN else "")
    return Fault(f"takes {listed}, not {shown}", suggestion(text[:100], choices, "Choose one of these."))
