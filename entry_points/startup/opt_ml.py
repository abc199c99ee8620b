"""Making /opt/ml mean the host's own folder, in a rehearsal and on Slurm: by a namespace, or else by translation."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Callable, Iterator

from ..host.launcher_log import REASON_MARK, say
from ..manifest import MANIFEST, OURS
from ..shared.cluster import read_cluster
from ..shared.folders import GUARD_VARIABLE, OPT_ML, OPT_ML_PATTERN
from . import mount_namespace

# A line has the first piece, as in os.path.join("/opt", "ml") or `cd /opt`, and its file has the second.
_OPT = re.compile(r"""["']opt/ml\b|["']/opt/?["']|["']opt["']\W+ml["'/]|(cd |=)/opt/?(\s|;|$)""")
_ML = re.compile(r"""\bml["'/\s]""")
_MOST_TEXT_BYTES = 16 << 20


@contextlib.contextmanager
def provided(launcher: Path, argv: list[str], is_rehearsal: bool) -> Iterator[tuple[str, list[str]]]:
    """Yields the launcher to go on with, and its arguments."""
    root, code = Path(os.environ["SAGEMAKER_BASE_DIR"]), launcher.parent
    data = [*root.glob("input/data/*"), *itertools.islice(root.glob("input/data/*/*"), 1000)]
    needed = {code.parent, Path(sys.prefix), *(Path(os.readlink(path)) for path in data if path.is_symlink())}
    # What the job needs from the real /opt/ml can be neither covered nor translated.
    real = [str(path) for path in needed if Path(OPT_ML) in path.parents]
    # A cluster's /opt is left as it is for a job that has no use for ours.
    is_wanted = is_rehearsal or _is_named(code)
    may_cover = not real and os.environ.get("SM_LAUNCH_NAMESPACE") != "0"
    is_there = os.path.realpath(f"{OPT_ML}/model") == os.path.realpath(root / "model")
    if is_there or not is_wanted or (may_cover and mount_namespace.enter(root)):
        yield str(launcher), argv
    else:
        _name_untranslated(code, is_rehearsal)
        if is_rehearsal and not real:
            os.environ[GUARD_VARIABLE] = "1"
        with _plain_name(root) as plain:
            pattern = re.compile("|".join([*(f"{re.escape(path)}(?![\\w.-])" for path in real), OPT_ML_PATTERN]))

            def translate(text: str) -> str:
                return pattern.sub(lambda found: plain if found[0] == OPT_ML else found[0], text)

            if (root / "code").is_symlink():
                _take_own_copy(code, root / "code")
            _rewrite(root / "code", translate)
            _rewrite(root / "input" / "config", translate)
            os.environ.update({name: translate(value) for name, value in os.environ.items()})
            yield str(root / "code" / launcher.name), list(map(translate, argv))
            # The code that goes with the model runs on an endpoint, where /opt/ml is right.
            _rewrite(root / "model" / "code", lambda text: text.replace(plain, OPT_ML))


def _is_named(code: Path) -> bool:
    texts = itertools.chain(os.environ.values(), (text for _, text in _texts(code)))
    return any(OPT_ML in text for text in texts) or any(_in_pieces(code))


def _in_pieces(code: Path) -> Iterator[str]:
    for path, text in _texts(code):
        if path.suffix in (".py", ".sh") and _ML.search(text):
            for number, line in enumerate(text.split("\n"), 1):
                if _OPT.search(line) and not line.lstrip().startswith("#"):
                    yield f"{path.relative_to(code)}, line {number}"


def _name_untranslated(code: Path, is_rehearsal: bool) -> None:
    places = "; ".join(_in_pieces(code))
    if not places:
        return
    problem = f"The job has no mount namespace here, and {OPT_ML} cannot be translated where it is put together from "
    problem += f"pieces: {places}. Write it there as one text, or read SM_MODEL_DIR and the other SM_* variables."
    folders = [Path(OPT_ML), *Path(OPT_ML).glob("*/")] if os.path.exists(OPT_ML) else [Path("/opt")]
    if is_rehearsal and any(os.access(folder, os.W_OK) for folder in folders):
        raise SystemExit(f"{REASON_MARK}{problem} It was not started, since it could write to this machine's {OPT_ML}.")
    if read_cluster().leads:
        say(f"warning: {problem}")


@contextlib.contextmanager
def _plain_name(root: Path) -> Iterator[str]:
    """A name for the folder that needs no quoting in Python, JSON, YAML or a shell."""
    if re.fullmatch(r"[\w/.-]+", str(root), re.ASCII):
        yield str(root)
        return
    with tempfile.TemporaryDirectory(prefix="sm-launch-", dir="/tmp") as folder:
        os.symlink(root, f"{folder}/ml")
        yield f"{folder}/ml"


def _take_own_copy(shared: Path, own: Path) -> None:
    """Slurm's nodes share the code, and each translates it to another folder."""
    own.unlink()
    shutil.copytree(shared, own, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].replace(str(shared), str(own), 1)
    os.chdir(own)


def _rewrite(folder: Path, change: Callable[[str], str]) -> None:
    for path, text in _texts(folder):
        if (changed := change(text)) != text:
            path.chmod(path.stat().st_mode | 0o200)
            path.write_bytes(os.fsencode(changed))


def _texts(folder: Path) -> Iterator[tuple[Path, str]]:
    """The text files, and of sm-launch's own only the manifest, which holds the job's options."""
    for path in sorted(folder.rglob("*")):
        is_ours = folder / OURS in path.parents and path != folder / MANIFEST
        if not (is_ours or path.is_symlink()) and path.is_file() and path.stat().st_size < _MOST_TEXT_BYTES:
            data = path.read_bytes()
            if b"\0" not in data:
                yield path, os.fsdecode(data)
