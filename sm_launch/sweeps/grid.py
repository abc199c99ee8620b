"""A sweep's rows, from ``--grid`` and the job file's key ``sweep``."""

import itertools
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sm_launch.config.jobfile import Layer, anchored, parse_value, read_job_file
from sm_launch.config.layers import split_pair
from sm_launch.errors import refusal, suggestion
from sm_launch.redaction import HIDDEN, hide_secrets, scrub
from sm_launch.spec import MAPPINGS, JobSpec, Mark, keys_marked, where

MOST_RUNS = 200
_KEYS = ("grid", "rows", "parallel")


@dataclass(frozen=True)
class Point:
    """What a sweep sets for one run."""

    # The values as text, by the key that the user gave.
    settings: dict[str, str]
    # The values by dotted job key, with a job file's paths taken from its folder.
    values: dict[str, object]

    def shown(self) -> dict[str, str]:
        """The settings without their secrets."""
        return {key: _hidden(job_key(key), text) for key, text in self.settings.items()}


def read(file: Path | None, flags: Sequence[str], parallel: int | None) -> tuple[list[Point], int | None]:
    """Each of the file's rows with each combination of the grid, and the limit on parallel runs."""
    layer = read_job_file(file) if file else Layer({})
    section, at = layer.values.get("sweep") or {}, where(layer.origins.get("sweep"))
    if not isinstance(section, dict):
        raise refusal(f"sweep is not a mapping{at}.", "Give it grid, rows or both.")
    for key in section.keys() - _KEYS:
        raise refusal(f"there is no key sweep.{key}{at}.", suggestion(key, _KEYS, "Use grid, rows and parallel."))
    grid, rows = section.get("grid") or {}, section.get("rows") or [{}]
    if not isinstance(grid, dict):
        raise refusal(f"sweep.grid is not a mapping{at}.", "Write lines such as `learning_rate: [2e-5, 5e-5]`.")
    if not (isinstance(rows, list) and all(isinstance(row, dict) for row in rows)):
        raise refusal(f"sweep.rows is not a list of mappings{at}.", "Write lines such as `- {smtc: true}`.")

    def from_file(key: str, value: object) -> Point:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return _point(key, text, _anchored(job_key(key), value, file), at)

    axes = {
        job_key(key): [from_file(key, value) for value in (choices if isinstance(choices, list) else [choices])]
        for key, choices in _flat(grid).items()
    }
    axes |= _typed_axes(flags)
    for key in (key for key, axis in axes.items() if not axis):
        raise refusal(f"the grid has no values for {key}{at}.", "List some, or leave the key out.")
    if not axes and not any(rows):
        raise refusal("the sweep has nothing to vary.", "Add --grid KEY=A,B, or sweep in the file after -f itself.")
    if (count := len(rows) * math.prod(map(len, axes.values()))) > MOST_RUNS:
        many = f"{count:,}" if count < 10**9 else "over a billion"
        raise refusal(f"the sweep has {many} runs, and the limit is {MOST_RUNS}.", "Use fewer values.")
    listed = [_joined([from_file(key, value) for key, value in _flat(row).items()]) for row in rows]
    points = [_joined(parts) for parts in itertools.product(listed, *axes.values())]
    unique = {json.dumps(point.values, sort_keys=True): point for point in points}
    return list(unique.values()), _parallel(section.get("parallel") if parallel is None else parallel)


def job_key(key: str) -> str:
    if key == "name":
        raise refusal("a row cannot set name, which is the sweep's.", "For a script's option: hyperparameters.name.")
    head, dot, _ = key.partition(".")
    is_job_key = head in MAPPINGS if dot else key in JobSpec.model_fields or key == "preset"
    # As for --data, a bare path is the channel train.
    return "data.train" if key == "data" else key if is_job_key else f"hyperparameters.{key}"


def _typed_axes(flags: Sequence[str]) -> dict[str, list[Point]]:
    axes: dict[str, list[Point]] = {}
    for flag in flags:
        key, text = split_pair(flag, "--grid", "KEY=A,B")
        if not text or re.search("[\ud800-\udfff]", flag):
            raise refusal(f"--grid {key!a} has no values, or is not UTF-8.", "Write --grid KEY=A,B.")
        if job_key(key) in axes:
            raise refusal(f"--grid gives {key} twice.", f"List its values once: --grid {key}=A,B.")
        axes[job_key(key)] = [_point(key, each, _typed_value(key, each), "") for each in _split(text)]
    return axes


def _split(text: str) -> list[str]:
    """Split at each comma that has no backslash before it and is not within a list or a mapping."""
    values, depth = [""], 0
    for token in re.findall(r"\\,|[,\[\]{}]|[^\\,\[\]{}]+|\\", text):
        if token == "," and not depth:
            values.append("")
            continue
        if depth or not values[-1]:
            depth = max(0, depth + (token in "[{") - (token in "]}"))
        values[-1] += "," if token == "\\," else token
    return values


def _flat(mapping: Mapping[str, object]) -> dict[str, object]:
    flat: dict[str, object] = {}
    for key, value in mapping.items():
        if key in MAPPINGS and isinstance(value, dict):
            flat |= {f"{key}.{name}": each for name, each in value.items()}
        else:
            flat[key] = value
    return flat


def _typed_value(key: str, text: str) -> object:
    """A mapping stays text, unlike for --set, since it can only be the JSON of one option."""
    return parse_value(text, (), f"--grid {key}") if text == "null" or text.startswith("[") else text


def _point(key: str, text: str, value: object, at: str) -> Point:
    if job_key(key) in MAPPINGS and value is not None:
        raise refusal(f"the sweep sets {key} as a whole{at}.", f"Name one of its keys: {key}.NAME.")
    if any(isinstance(item, dict | list) for item in (value if isinstance(value, list) else [value])):
        raise refusal(f"a value of {key} in the sweep is nested{at}.", """Quote it as JSON: '{"a": 1}'.""")
    return Point({key: text}, {job_key(key): value})


def _anchored(key: str, value: object, file: Path | None) -> object:
    if not (file and (place := anchored(value, file.parent))):
        return value
    place = os.path.abspath(place)
    may_be_name = key == "preset" or key in keys_marked(Mark.PATH_OR_NAME)
    is_path = key.partition(".")[0] in keys_marked(Mark.PATH) or (may_be_name and os.path.exists(place))
    return place if is_path else value


def _joined(parts: Sequence[Point]) -> Point:
    keys = [key for part in parts for key in part.values]
    for key in (key for key in keys if keys.count(key) > 1):
        raise refusal(f"the sweep sets {key} twice for one run.", "Give it in the rows or in the grid, once.")
    settings = {key: text for part in parts for key, text in part.settings.items()}
    return Point(settings, {key: text for part in parts for key, text in part.values.items()})


def _parallel(text: object) -> int | None:
    if text is not None and not (re.fullmatch(r"[0-9]{1,9}", str(text)) and int(str(text))):
        raise refusal(f"parallel cannot be {str(text)[:80]!r}.", "Give a whole number, 1 or more.")
    return None if text is None else int(str(text))


def _hidden(key: str, text: str) -> str:
    head, _, name = key.partition(".")
    if head == "environment" and hide_secrets({name: text})[name] == HIDDEN:
        return HIDDEN
    # A signed URL's query is its secret.
    return re.sub(r"^(https?://[^?]*\?).+", rf"\g<1>{HIDDEN}", scrub(text, {}, {name or head: text}))
