"""Whether the job's Python can read the script. This Python judges what it can, and ruff's parser the rest."""

import ast
import builtins
import io
import json
import re
import subprocess
import sys
import tempfile
import tokenize
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sm_launch.analysis.control_flow import surely_imported, unconditional
from sm_launch.analysis.program import MOST_MODULES, bound_names, read_bytes
from sm_launch.errors import Finding
from sm_launch.plan import Plan
from sm_launch.planning.draft import Draft

Version = tuple[int, int]
_OLDEST, _NEWEST = (3, 7), (3, 14)
_TOO_NEW = re.compile(
    r"(?:Cannot use |Cannot )(.*) on Python 3\.\d+ \(syntax was added in (?:Python )?(3\.\d+)\)", re.I
)
_IN_ANY_VERSION = re.compile(r"unicode error|encoding|codec|null bytes")
_POSTPONE = "Start the file with `from __future__ import annotations`"
_GENERIC = ("list", "dict", "set", "frozenset", "tuple", "type")


class _Fault(NamedTuple):
    line: int
    text: str
    # The first Python that takes it.
    since: str | None = None
    is_certain: bool = True
    # How an older Python can be made to take it.
    remedy: str = "Write it the older way"


def findings(job: Draft) -> Iterator[Finding]:
    program = job.program
    if not program or "syntax" in job.plan.skip_checks:
        return
    paths = list(program.trees)[:MOST_MODULES]
    shipped = [path for path in paths if not job.contents or path.relative_to(program.root).as_posix() in job.contents]
    sources = {path: source for path in shipped if (source := read_bytes(path)) is not None}
    target = _target(job.plan)
    own = {path: _compile(source) for path, source in sources.items()}
    is_older = target is not None and target < sys.version_info[:2]
    of_ruff = _ask_ruff({path: sources[path] for path in sources if own[path] or is_older}, target or _NEWEST)
    sure: set[Path] = set()
    for path in sources:
        fault = _judge(own[path], of_ruff.get(path), target) or _annotation(program.trees[path], target)
        if not fault:
            if (complaint := own[path]) and path == program.script and job.plan.options:
                message = f"{job.plan.script} uses syntax too new for the Python that runs sm-launch, so its options "
                message += "are not checked, and a switch would get its true or false as a value."
                yield Finding("warning", message, f"Rewrite line {complaint.line} the older way.", "options")
            continue
        sure = sure or surely_imported(program)
        place, fix = program.place(path, fault.line), "Mend it."
        if fault.since and target:
            whose, other = "the image", "choose a newer image"
            if not job.plan.instance:
                whose, other = "the job" if job.plan.has_full_size else "the rehearsal", "name another with --python"
            message = f"{place}: {fault.text} needs Python {fault.since}, and {whose} has Python 3.{target[1]}."
            fix = f"{fault.remedy}, or {other}."
        else:
            message = f"{place} has a syntax error: {fault.text.rstrip('.')}."
        if path not in sure:
            fix += " The job fails if it comes to import that file."
        yield Finding("error" if path in sure and fault.is_certain else "warning", message, fix, "syntax")


def _target(plan: Plan) -> Version | None:
    """The Python that the job is for, if it is known."""
    if plan.instance:
        image = None if plan.sagemaker.image_uri else plan.image
        return (3, image.python_minor) if image else None
    if not plan.python:
        return None
    if plan.python == sys.executable:
        return sys.version_info[:2]
    try:
        told = subprocess.run([plan.python, "-V"], capture_output=True, timeout=5, stdin=subprocess.DEVNULL)
    except (OSError, subprocess.TimeoutExpired):
        return None
    match = re.match(rb"Python 3\.(\d+)", told.stdout)
    return (3, int(match[1])) if match else None


def _compile(source: bytes) -> _Fault | None:
    """This Python's complaint. It is certain unless a newer grammar might take the file."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            compile(source, "<script>", "exec", dont_inherit=True)
        except (RecursionError, MemoryError):
            return None
        except (SyntaxError, ValueError) as error:
            text = getattr(error, "msg", None) or str(error)
            line = getattr(error, "lineno", None) or source.count(b"\n", 0, max(source.find(b"\0"), 0)) + 1
            is_lasting = isinstance(error, IndentationError) or _IN_ANY_VERSION.search(text)
            return _Fault(line, text, is_certain=bool(is_lasting) or ("outside" in text and "compreh" not in text))
    return None


def _judge(own: _Fault | None, of_ruff: list[_Fault] | None, target: Version | None) -> _Fault | None:
    if not own:
        return next((fault for fault in of_ruff or () if fault.since), None)
    first = of_ruff[0] if of_ruff else None
    if first and first.since:
        return first
    if own.is_certain or (target and target <= sys.version_info[:2]) or (first and first.line == own.line):
        return own._replace(is_certain=True)
    return first


def _ask_ruff(sources: dict[Path, bytes], target: Version) -> dict[Path, list[_Fault]]:
    """Each file's faults in order, or nothing if ruff gives no answer."""
    if not sources:
        return {}
    paths, found = list(sources), dict[Path, list[_Fault]]()
    version = min(max(target, _OLDEST), _NEWEST)
    try:
        from ruff import find_ruff_bin

        with tempfile.TemporaryDirectory() as folder:
            for index, path in enumerate(paths):
                Path(folder, f"{index}.py").write_bytes(_as_utf8(sources[path]))
            # Syntax errors are reported under any rule. These rules are errors of Python's compiler too.
            rules = "--select=F404,F622,F701,F702,F706,F707"
            command = [find_ruff_bin(), "check", "--isolated", "--no-cache", "--no-respect-gitignore", "--ignore-noqa"]
            command += [rules, f"--target-version=py3{version[1]}", "--output-format=json", "."]
            answer = json.loads(subprocess.run(command, cwd=folder, capture_output=True, timeout=10, env={}).stdout)
        for each in answer:
            new = _TOO_NEW.match(each["message"])
            fault = _Fault(each["location"]["row"], *((new[1], new[2]) if new else (each["message"], None)))
            found.setdefault(paths[int(Path(each["filename"]).stem)], []).append(fault)
    except (ImportError, OSError, ValueError, LookupError, subprocess.TimeoutExpired):
        return {}
    return {path: sorted(faults, key=lambda fault: fault.line) for path, faults in found.items()}


def _as_utf8(source: bytes) -> bytes:
    try:
        return source.decode(tokenize.detect_encoding(io.BytesIO(source).readline)[0], "replace").encode()
    except (SyntaxError, ValueError, LookupError):
        return source.decode(errors="replace").encode()


def _annotation(tree: ast.Module, target: Version | None) -> _Fault | None:
    """An annotation that parses, but raises a TypeError when it is evaluated."""
    if not target or target >= (3, 10):
        return None
    futures = (node for node in tree.body if isinstance(node, ast.ImportFrom) and node.module == "__future__")
    if any(alias.name == "annotations" for node in futures for alias in node.names):
        return None
    types = {name for name, value in vars(builtins).items() if isinstance(value, type)} - bound_names(tree)
    faults = []
    for annotation in _evaluated_annotations(tree):
        for node in ast.walk(annotation):
            if isinstance(node, ast.Subscript) and target < (3, 9):
                name = getattr(node.value, "id", "")
                if name in types and name in _GENERIC:
                    faults.append(_Fault(node.lineno, f"the annotation {name}[...]", "3.9", remedy=_POSTPONE))
            elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr):
                sides = [side.value if isinstance(side, ast.Subscript) else side for side in (node.left, node.right)]
                plain = [getattr(side, "id", "") in types or getattr(side, "value", 0) is None for side in sides]
                if any(plain):  # another class may define | for itself
                    faults.append(_Fault(node.lineno, "the annotation X | Y", "3.10", all(plain), _POSTPONE))
    return min(faults, key=lambda fault: (not fault.is_certain, fault.line), default=None)


def _evaluated_annotations(tree: ast.Module) -> Iterator[ast.expr]:
    for node in unconditional(tree.body):
        if isinstance(node, ast.AnnAssign):
            yield node.annotation
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            arguments = (each for each in ast.iter_child_nodes(node.args) if isinstance(each, ast.arg))
            yield from filter(None, [*(each.annotation for each in arguments), node.returns])
