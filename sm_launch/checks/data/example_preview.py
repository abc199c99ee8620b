"""A job's examples as the built-in trainer will see them. Its own code makes them, in the job's interpreter."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from sm_launch.bundle import packing
from sm_launch.bundle.selection import data_files
from sm_launch.entry_points.hf.dataset.marking import Piece, Shown
from sm_launch.entry_points.manifest import OURS
from sm_launch.errors import Finding, JobError, refusal
from sm_launch.plan import MODEL_CHANNEL, Plan

_CHANNELS = ("train", "validation", MODEL_CHANNEL)
_DECIDING_OPTIONS = ("model", "max_seq_length", "text_column", "prompt_column", "completion_column")
_passed: set[str] = set()


class Unavailable(JobError):
    """This machine cannot tokenise the job's data, which says nothing about the job."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(Finding("error", cause, fix))
        self.cause = cause


def examples(plan: Plan, rows: int, may_download: bool = True) -> list[Shown]:
    """The examples of the first rows. Raises ``JobError`` for any chat of the data that the template cannot express."""
    channels = {name: place for name, place in plan.channels.items() if name in _CHANNELS}
    for name, place in channels.items():
        if "://" in place:
            flag = "--model FOLDER" if name == MODEL_CHANNEL else f"--data {name}=PATH"
            raise Unavailable(f"{place} is not on this machine.", f"Give a local copy or a sample with {flag}.")
    with tempfile.TemporaryDirectory(prefix="sm-launch-preview-") as scratch:
        views = {name: _as_shipped(Path(place), Path(scratch, name, "files")) for name, place in channels.items()}
        variables = {f"SM_CHANNEL_{name.upper()}": str(view) for name, view in views.items()}
        if not may_download:
            variables["HF_HUB_OFFLINE"] = "1"
        found = _run(plan, rows, variables, Path(scratch))

    def by_own_path(text: str) -> str:
        for name, view in views.items():
            text = text.replace(str(view), channels[name])
        return text

    if "error" in found:
        message, _, fix = by_own_path(found["error"]).rpartition(". ")
        raise refusal(f"{message}.", fix, "data") if found["has_tokenizer"] else Unavailable(f"{message}.", fix)
    return [
        Shown(by_own_path(where), [Piece(*piece) for piece in pieces], is_cut)
        for where, pieces, is_cut in found["examples"]
    ]


def refuse_inexpressible_chats(plan: Plan, may_download: bool) -> None:
    """Starting the trainer's code takes seconds, so the runs of a sweep that share data and a model share one start."""
    places = [Path(place) for name, place in plan.channels.items() if name in _CHANNELS and os.path.exists(place)]
    files = [
        (file, file.stat().st_size, file.stat().st_mtime_ns) for place in places for file in data_files(place).values()
    ]
    key = repr((files, plan.channels, plan.python, [plan.options.get(name) for name in _DECIDING_OPTIONS]))
    if key not in _passed:
        examples(plan, 0, may_download)
        _passed.add(key)


def _as_shipped(place: Path, view: Path) -> Path:
    """A folder without the files that no job gets."""
    if not place.is_dir():
        return place
    for name, file in data_files(place).items():
        (view / name).parent.mkdir(parents=True, exist_ok=True)
        (view / name).symlink_to(file)
    return view


def _run(plan: Plan, rows: int, variables: dict[str, str], scratch: Path) -> dict[str, Any]:
    python, answer = plan.python or sys.executable, scratch / "answer.json"
    packing.stage(packing.collect(plan), scratch / "code")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("SM_CHANNEL_")}
    ended = subprocess.run(
        [python, "-m", "sm_launch.entry_points.hf.preview", str(answer), str(rows), *plan.arguments],
        # From here the bundle's copy is imported, which the job's interpreter may have no other way to find.
        cwd=scratch / "code" / OURS,
        env={**inherited, **plan.environment, **variables},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if not answer.exists():
        cause = (ended.stderr.strip().splitlines() or [f"exit status {ended.returncode}"])[-1].rstrip(".")
        fix = "Install sm-launch with its extra `local`, or name another interpreter with --python."
        raise Unavailable(f"{python} cannot tokenise the data: {cause}.", fix)
    return json.loads(answer.read_bytes())
