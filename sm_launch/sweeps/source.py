"""The files of a source folder that a run depends on. The job file, logs and reports are often in the same folder."""

from __future__ import annotations

import json
import re
from pathlib import Path, PurePosixPath

from sm_launch.bundle import Bundle
from sm_launch.entry_points import fingerprints
from sm_launch.entry_points.fingerprints import Fingerprints
from sm_launch.plan import Plan

# Hydra and its like name a configuration without its suffix.
_CONFIGURATIONS = (".yaml", ".yml")


def own_files(contents: Bundle, plan: Plan) -> dict[str, Path]:
    """The bundle's files that come from the source folder."""
    return {
        name: path
        for name, path in contents.items()
        if plan.source_dir and isinstance(path, Path) and path == Path(plan.source_dir, name)
    }


def is_code(name: str) -> bool:
    return name.endswith((".py", ".sh", "requirements.txt"))


def take(contents: Bundle, plan: Plan) -> Fingerprints:
    """Of the code, and of each other file that the code or an option names, by itself or by its folder."""
    files = {name: path for name, path in own_files(contents, plan).items() if path.is_file()}
    texts = [path.read_text(errors="replace") for name, path in files.items() if is_code(name)]
    texts.append(json.dumps([*plan.options.values(), *plan.environment.values()], ensure_ascii=False))
    named = {part for text in texts for part in re.findall(r"""(?<=["'/])[^"'/\n]+(?=["'/])""", text)}
    beside_script = PurePosixPath(plan.script).parts[:-1]

    def is_named(name: str) -> bool:
        path = PurePosixPath(name)
        folders = [folder for folder in path.parts[:-1] if folder not in beside_script]
        stems = [path.stem] if path.suffix in _CONFIGURATIONS else []
        return folders[0] in named if folders else bool(named.intersection([path.name, *stems]))

    # The sweep itself puts its models there.
    results = Path(plan.output_dir) if plan.output_dir and plan.output_dir != plan.source_dir else None
    return fingerprints.take(
        {
            name: path
            for name, path in files.items()
            if (is_code(name) or is_named(name)) and not (results and results in path.parents)
        }
    )


def differences(plan: Plan, before: Fingerprints, now: Fingerprints) -> list[str]:
    """New code counts only once other code uses it, so a script that plots the results can be added."""
    return [
        f"{Path(plan.source_dir or '', change.name)} {change.kind}"
        for change in fingerprints.changes(before, now)
        if not (change.kind == fingerprints.NEW and change.name.endswith((".py", ".sh")))
    ]
