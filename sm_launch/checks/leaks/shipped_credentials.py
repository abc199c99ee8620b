"""Naming the credentials that are left out of the bundle and the data, and refusing where they cannot be."""

import ast
import json
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from sm_launch.analysis.program import read_program
from sm_launch.bundle import packing
from sm_launch.bundle.selection import HISTORY, data_folder
from sm_launch.entry_points.data.charsets import decode
from sm_launch.entry_points.manifest import MANIFEST
from sm_launch.entry_points.shared.credential_files import BY_NAME, Credential
from sm_launch.errors import Finding, JobError
from sm_launch.plan import Plan
from sm_launch.planning.draft import Draft

_MOST_NAMED = 40
_MOST_SEARCHED_BYTES = 32 << 20
_BUILD_SETTINGS = ("pyproject.toml", "setup.cfg")
_READS = re.compile(r"open|load|read(_\w+)?|from_\w*file|parse_\w+_file|add_argument|option|Path|join")


def findings(job: Draft) -> Iterator[Finding]:
    if (job.plan.source_dir or job.plan.dependencies) and job.contents:
        yield from _of_source(job)
    # On a shared disk data stays where it is, and only the built-in trainer is kept from reading all of it.
    if job.plan.task or not job.plan.traits.shares_disk:
        for channel, place in job.plan.channels.items():
            if "://" not in place and os.path.exists(place):
                try:
                    yield from _of_channel(job.plan, channel, Path(place))
                except JobError as error:
                    yield from error.findings


def _of_source(job: Draft) -> Iterator[Finding]:
    selection = packing.select(job.plan)
    used = _used(job, selection.left_out) if selection.left_out else set()
    needed = {**selection.needed, **{name: found for name, found in selection.left_out.items() if name in used}}
    for name, found in needed.items():
        yield _refusal(name, found)
    if left_out := {name: found for name, found in selection.left_out.items() if name not in needed}:
        yield _left_out(left_out, "the bundle and the model's archive", ".smignore")
    manifest = job.contents[MANIFEST]
    assert isinstance(manifest, bytes)
    served = json.loads(manifest)["serving_files"]
    if shared := {name: found for name, found in selection.brought_back.items() if name in served}:
        message = f".smignore brings back {_listed(shared)}, which will also be in model.tar.gz, for the endpoint."
        yield Finding("warning", message, "Do not share that archive.", "credentials")


def _refusal(name: str, found: Credential) -> Finding:
    if found.is_in_rows:
        fix = "Take it out, give the file with --data, or list the file in .smignore."
    elif name.endswith(".py"):
        fix = 'Read it from the environment instead, as os.environ["KEY"], and give it with --secret KEY=SECRET_ID.'
    elif name.endswith(".txt"):
        fix = "Write ${KEY} in its place, which pip fills in, and give it with --env KEY=... --skip-check secrets."
    else:
        fix = "Take it out, and give it with --secret KEY=SECRET_ID."
    where = f"{name}, line {found.line}," if found.line else name
    message = f"{where} holds {found.kind}, which must not go into the bundle, and the job may need the file."
    return Finding("error", message, f"{fix} To ship it as it is, add the line !{name} to .smignore.")


def _used(job: Draft, left_out: Mapping[str, Credential]) -> set[str]:
    """The files that the job imports, installs or reads. Without them it would fail, or train differently."""
    plan, root = job.plan, Path(job.plan.source_dir or "")
    programs = [job.program] if job.program else []
    if plan.handlers and plan.handlers != plan.script:
        programs.append(read_program(root / plan.handlers, root, plan.dependencies))
    used = {path.relative_to(root).as_posix() for program in programs for path in program.trees}
    used.update(_included_requirements(root, "requirements.txt", set()))
    if (root / "setup.py").exists():
        used.update(_BUILD_SETTINGS)
    words = [word for value in plan.options.values() for word in ([value] if isinstance(value, str) else value or ())]
    read = {posixpath.basename(text) for program in programs for text in _read_by(program.nodes())}
    used.update(map(_in_bundle, words))
    # A script that looks for .env or a key file usually does without it, where the variables are set.
    return used | {
        name for name, found in left_out.items() if found.is_in_rows or (found.line and Path(name).name in read)
    }


def _read_by(nodes: Iterator[ast.AST]) -> Iterator[str]:
    """The texts that are handed to a call that reads a file, that are defaults or constants, or Hydra's."""
    for node in nodes:
        if isinstance(node, ast.keyword) and node.arg == "config_name":
            yield from (f"{text.removesuffix('.yaml')}.yaml" for text in _texts(node))
        elif isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Constant | ast.BinOp):
            yield from _texts(node.value)
        elif isinstance(node, ast.Call) and _READS.fullmatch(getattr(node.func, "attr", getattr(node.func, "id", ""))):
            yield from _texts(node)


def _texts(node: ast.AST) -> list[str]:
    return [part.value for part in ast.walk(node) if isinstance(part, ast.Constant) and isinstance(part.value, str)]


def _in_bundle(path: str) -> str:
    return posixpath.normpath(path.removeprefix("/opt/ml/code/"))


def _included_requirements(root: Path, name: str, seen: set[str]) -> set[str]:
    if name not in seen and os.path.isfile(root / name):
        seen.add(name)
        text, _ = decode((root / name).read_bytes())
        for included in re.findall(r"(?m)^\s*(?:--requirement|--constraint|-r|-c)[ =]*(\S+)", text):
            target = posixpath.join(posixpath.dirname(name), included)
            _included_requirements(root, posixpath.normpath(target), seen)
    return seen


def _of_channel(plan: Plan, channel: str, place: Path) -> Iterator[Finding]:
    option = next((option for option, name in plan.inputs.items() if name == channel), None)
    what = f"the input {option}" if option else f"the channel {channel}"
    selection = data_folder(place, _MOST_SEARCHED_BYTES)
    ignore_file = str((place if place.is_dir() else place.parent) / ".smignore")
    in_data = {name: found for name, found in selection.needed.items() if found.is_in_rows or found.is_in_prose}
    for name in sorted(selection.needed.keys() - in_data.keys()):
        found, path = selection.needed[name], selection.files[name]
        line = f", on line {found.line}" if found.line else ""
        fix = f"Use --secret KEY=SECRET_ID for that. To send the file as it is, add the line !{name} to {ignore_file}."
        yield Finding("error", f"{path}, of {what}, holds {found.kind}{line}, and would be copied to the job.", fix)
    if selection.left_out and not selection.files:
        message = f"{what}, {place}, holds only what is left out as credentials: {_listed(selection.left_out)}."
        yield Finding("error", message, f"Check the path, or add a line !NAME to {ignore_file}.")
    elif selection.left_out:
        yield _left_out(selection.left_out, what, ignore_file)
    if in_data:
        message = f"the data of {what} seems to hold a credential, and goes to the job whole: {_listed(in_data)}."
        fix = "If it is a real one, take it out and revoke it: a model can learn it by heart."
        yield Finding("warning", message, fix, "credentials")


def _left_out(files: Mapping[str, Credential], what: str, ignore_file: str) -> Finding:
    fix = f"Give the job a secret with --secret KEY=SECRET_ID; a line !NAME in {ignore_file} brings a file back."
    return Finding("warning", f"left out of {what}, to keep credentials here: {_listed(files)}.", fix, "credentials")


def _listed(files: Mapping[str, Credential]) -> str:
    names = []
    for name, found in list(files.items())[:_MOST_NAMED]:
        if found.line:
            names.append(f"{name} ({found.kind}, line {found.line})")
        else:
            names.append(name if found in (BY_NAME, HISTORY) else f"{name} ({found.kind})")
    if len(files) > _MOST_NAMED:
        names.append(f"and {len(files) - _MOST_NAMED:,} more")
    return ", ".join(names)
