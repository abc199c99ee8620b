"""The files of a source folder that a run depends on. The job file, logs and reports are often in the same folder."""

import json
import re
import tempfile
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from sm_launch.analysis.program import located
from sm_launch.bundle.packing import Bundle
from sm_launch.entry_points.shared import fingerprints
from sm_launch.entry_points.shared.fingerprints import Fingerprints
from sm_launch.entry_points.shared.unpacking import unpack
from sm_launch.plan import Plan
from sm_launch.runs.records import Record

_CODE = (".py", ".sh", "requirements.txt")
# Hydra and its like name a configuration without its suffix, and name modules in it.
_CONFIGURATIONS = (".yaml", ".yml")
_INSTALLED = ("requirements.txt", "setup.py")
_QUOTED = re.compile(r"""(?<=["'/])[^"'/\n]+(?=["'/])""")
_WORD = re.compile(r"\w+")
_UNQUOTED = re.compile(r"[\w.-]+")


def take(contents: Bundle, plan: Plan, job_file: Path | None) -> Fingerprints:
    # The sweep itself puts its models there.
    results = Path(plan.output_dir) if plan.output_dir and plan.output_dir != plan.source_dir else None
    files = {
        name: path
        for name, path in contents.items()
        if plan.source_dir and path == located(name, Path(plan.source_dir), plan.dependencies)
        if isinstance(path, Path) and path.is_file()
        if not (results and results in path.parents) and not (job_file and path.resolve() == job_file.resolve())
    }
    return fingerprints.take(_used(files, plan))


def of_bundle(record: Record, names: Collection[str]) -> Fingerprints:
    """The fingerprints of the named files as the run got them, for a sweep that has not recorded them."""
    with tempfile.TemporaryDirectory(prefix="sm-launch-") as scratch:
        unpack(record.bundle, Path(scratch))
        return fingerprints.take({name: Path(scratch, name) for name in names if Path(scratch, name).is_file()})


def differences(plan: Plan, before: Fingerprints, now: Fingerprints, has_failed: bool = False) -> list[str]:
    """A new file that is not code may be what a failed run lacked. Otherwise it is a result, unless it joins inputs."""
    folders = {PurePosixPath(name).parent for name in before if not name.endswith(_CODE)} - {PurePosixPath()}
    return [
        f"{located(name, Path(plan.source_dir or ''), plan.dependencies)} {kind}"
        for name, kind in fingerprints.changes(before, now)
        if kind != fingerprints.NEW or has_failed or name.endswith(_CODE) or PurePosixPath(name).parent in folders
    ]


def _used(files: dict[str, Path], plan: Plan) -> dict[str, Path]:
    """The script, and each file that it, an option or another such file names, by itself or by its folder."""
    beside_script = PurePosixPath(plan.script).parts[:-1]
    words: set[str] = set()
    named: set[str] = set()

    def is_used(name: str) -> bool:
        path = PurePosixPath(name)
        folders = [folder for folder in path.parts[:-1] if folder not in beside_script]
        if name.endswith(_CODE):
            # A package may import its modules without naming them.
            is_reached = words.intersection([path.stem, *folders]) or (path.stem == "__init__" and not folders)
            return bool(is_reached) or path.name in named or name in (plan.script, plan.handlers, *_INSTALLED)
        stems = [path.stem] if path.suffix in _CONFIGURATIONS else []
        return folders[0] in named if folders else bool(named.intersection([path.name, *stems]))

    waiting = {name: path for name, path in files.items() if not fingerprints.is_log(name)}
    used: dict[str, Path] = {}
    text = json.dumps([*plan.options.values(), *plan.environment.values()], ensure_ascii=False)
    while True:
        words.update(_WORD.findall(text))
        named.update(_QUOTED.findall(text), (word for word in _UNQUOTED.findall(text) if "." in word))
        found = {name: waiting.pop(name) for name in list(waiting) if is_used(name)}
        if not found:
            return used
        used.update(found)
        read = (path for name, path in found.items() if name.endswith((*_CODE, *_CONFIGURATIONS)))
        text = "\n".join(path.read_text(errors="replace") for path in read)
