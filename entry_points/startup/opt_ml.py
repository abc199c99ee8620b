"""Making /opt/ml mean the host's own folder, in a rehearsal and on Slurm: by a namespace, or else by translation."""

from __future__ import annotations

import atexit
import ctypes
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
from ..shared.folders import GUARD_VARIABLE, OPT_ML, OPT_ML_PATTERN

_CLONE_NEWNS, _CLONE_NEWUSER, _MS_BIND, _MS_REC, _MS_SLAVE = 0x20000, 0x10000000, 0x1000, 0x4000, 0x80000
# A line has the first piece, as in os.path.join("/opt", "ml") or `cd /opt`, and its file has the second.
_OPT = re.compile(r"""["']opt/ml\b|["']/opt/?["']|["']opt["']\W+ml["'/]|(cd |=)/opt/?(\s|;|$)""")
_ML = re.compile(r"""\bml["'/\s]""")
_MOST_TEXT_BYTES = 16 << 20


def provide(launcher: Path, is_rehearsal: bool) -> str:
    """Returns the launcher to go on with. Call it before there is any thread."""
    root, code = Path(os.environ["SAGEMAKER_BASE_DIR"]), launcher.parent
    texts = itertools.chain(os.environ.values(), (text for _, text in _texts(code)))
    # A cluster's /opt is left as it is for a job that has no use for ours.
    is_wanted = is_rehearsal or any(OPT_ML in text for text in texts) or any(_in_pieces(code))
    if not is_wanted or Path(OPT_ML, "model").resolve() == (root / "model").resolve():
        return str(launcher)
    data = [*root.glob("input/data/*"), *itertools.islice(root.glob("input/data/*/*"), 1000)]
    needed = {code.parent, Path(sys.prefix), *(Path(os.readlink(path)) for path in data if path.is_symlink())}
    # What the job needs from the real /opt/ml can be neither covered nor translated.
    real = [f"{re.escape(str(path))}(?![\\w.-])" for path in needed if Path(OPT_ML) in path.parents]
    if (
        not real
        and os.environ.get("SM_LAUNCH_NAMESPACE") != "0"
        and sys.platform == "linux"
        and _allows_namespace(root)
    ):
        if os.environ.get("CUDA_VISIBLE_DEVICES"):
            # CUDA makes missing device files with this setuid program, which has no powers in a user namespace.
            os.system("nvidia-modprobe -u -c=0 >/dev/null 2>&1")
        _enter_namespace(root)
        return str(launcher)
    _name_untranslated(code, is_rehearsal)
    if is_rehearsal and not real:
        os.environ[GUARD_VARIABLE] = "1"
    _translate(root, code, re.compile("|".join([*real, OPT_ML_PATTERN])))
    return str(root / "code" / launcher.name)


def _allows_namespace(root: Path) -> bool:
    """A child tries it, since there is no way back, and Ubuntu grants the namespace but refuses the mounts."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    try:
        _enter_namespace(root)
        os._exit(0)
    finally:
        os._exit(1)


def _enter_namespace(root: Path) -> None:
    """This process keeps its id, its user and its groups."""
    libc, user, group = ctypes.CDLL(None, use_errno=True), os.geteuid(), os.getegid()

    def mount(source: str, target: str, flags: int, kind: bytes | None = None, data: bytes | None = None) -> None:
        if libc.mount(os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), data):
            raise OSError(ctypes.get_errno(), "The mount was refused", target)

    # Root needs no user namespace, and in one would lose its right to other users' files.
    if libc.unshare(_CLONE_NEWNS):
        if libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNS):
            raise OSError(ctypes.get_errno(), "The namespace was refused")
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            Path("/proc/self", name).write_text(text)
    # The machine's later mounts, an automounter's among them, still arrive here, and none of ours leaves.
    mount("none", "/", _MS_REC | _MS_SLAVE)
    # A user may not add to /opt, so a new one covers it and gets all that it held.
    descriptor = os.open("/opt", os.O_RDONLY)
    mount("tmpfs", "/opt", 0, b"tmpfs", b"mode=755")
    for name in set(os.listdir(descriptor)) - {"ml"}:
        covered, shown = Path(f"/proc/self/fd/{descriptor}", name), Path("/opt", name)
        if covered.is_symlink():
            shown.symlink_to(os.readlink(covered))
        else:
            (shown.mkdir if covered.is_dir() else shown.touch)()
            mount(str(covered), str(shown), _MS_BIND | _MS_REC)
    os.close(descriptor)
    # Unlike a mount, a link lets a file be renamed from one spelling of a folder to the other.
    os.symlink(root, OPT_ML)


def _translate(root: Path, code: Path, pattern: re.Pattern[str]) -> None:
    plain, own = str(root), root / "code"
    if not re.fullmatch(r"[\w/.-]+", plain, re.ASCII):
        # The name must need no quoting in Python, JSON, YAML or a shell.
        plain = tempfile.mkdtemp(prefix="sm-launch-", dir="/tmp") + "/ml"
        os.symlink(root, plain)
        atexit.register(shutil.rmtree, os.path.dirname(plain))
    if own.is_symlink():
        # Slurm's nodes share the code, and each translates it to another folder.
        own.unlink()
        os.chdir(shutil.copytree(code, own, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")))
        os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].replace(str(code), str(own), 1)

    def translated(text: str) -> str:
        return pattern.sub(lambda found: plain if found[0] == OPT_ML else found[0], text)

    rewrite(own, translated)
    rewrite(root / "input" / "config", translated)
    os.environ.update({name: translated(value) for name, value in os.environ.items()})
    # The code that goes with the model runs on an endpoint, where /opt/ml is right.
    atexit.register(rewrite, root / "model" / "code", lambda text: text.replace(plain, OPT_ML))


def _name_untranslated(code: Path, is_rehearsal: bool) -> None:
    if not (places := "; ".join(_in_pieces(code))):
        return
    problem = f"The job has no mount namespace here, and {OPT_ML} cannot be translated where it is put together from "
    problem += f"pieces: {places}. Write it there as one text, or read SM_MODEL_DIR and the other SM_* variables."
    folders = [Path(OPT_ML), *Path(OPT_ML).glob("*/")] if os.path.exists(OPT_ML) else [Path("/opt")]
    if is_rehearsal and any(os.access(folder, os.W_OK) for folder in folders):
        raise SystemExit(f"{REASON_MARK}{problem} It was not started, since it could write to this machine's {OPT_ML}.")
    say(f"warning: {problem}")


def _in_pieces(code: Path) -> Iterator[str]:
    for path, text in _texts(code):
        for number, line in enumerate(text.split("\n") if path.suffix in (".py", ".sh") else (), 1):
            if _OPT.search(line) and _ML.search(text) and not line.lstrip().startswith("#"):
                yield f"{path.relative_to(code)}, line {number}"


def rewrite(folder: Path, change: Callable[[str], str]) -> None:
    for path, text in _texts(folder):
        if (changed := change(text)) != text:
            path.chmod(path.stat().st_mode | 0o200)
            path.write_bytes(os.fsencode(changed))


def _texts(folder: Path) -> Iterator[tuple[Path, str]]:
    """The text files, and of sm-launch's own only the manifest, which holds the job's options."""
    for path in sorted(folder.rglob("*")):
        is_left = path.is_symlink() or (folder / OURS in path.parents and path != folder / MANIFEST)
        is_small = not is_left and path.is_file() and path.stat().st_size < _MOST_TEXT_BYTES
        if is_small and b"\0" not in (data := path.read_bytes()):
            yield path, os.fsdecode(data)
