"""Installing a bundle's ``requirements.txt`` and ``setup.py`` for a rehearsal, leaving the user's environment alone."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from sm_launch.entry_points.data.charsets import decode
from sm_launch.entry_points.host import process_tree
from sm_launch.entry_points.manifest import read_manifest
from sm_launch.entry_points.shared.folders import OPT_ML_PATTERN
from sm_launch.home import environment_cache

_PRINT_SITE = """
import site
print(*site.getsitepackages(), *[site.getusersitepackages()] if site.ENABLE_USER_SITE else [], sep=chr(10))
"""
# torch, and what is compiled for it or comes with its CUDA build, as site-packages names them.
_OF_TORCH = re.compile(r"((func)?torch(gen|vision|audio|_xla)?|(pytorch_)?triton|(_XLAC|nvidia|cuda)\w*)([-.].*)?")
_TORCH_LINE = re.compile(r"(?mi)^[ \t]*torch(vision|audio)?[ \t]*[=~<](.*\\\r?\n)*.*")
# A script may start these, and each has to run on the job's interpreter.
_COMMANDS = {
    "pip": "pip",
    "pip3": "pip",
    "torchrun": "torch.distributed.run",
    "accelerate": "accelerate.commands.accelerate_cli",
    "deepspeed": "deepspeed.launcher.runner",
}


class InstallError(Exception):
    pass


def install(
    python: str,
    code: Path,
    folder: Path,
    log: Callable[[bytes], None],
    signals: Sequence[int],
    variables: Mapping[str, str] = os.environ,
) -> str:
    """The interpreter to rehearse with: ``python`` itself, or an environment in ``folder`` laid over it.

    The install is given up as soon as there is anything in ``signals``.
    """
    wanted = ["-r", "requirements.txt"] if (code / "requirements.txt").exists() else []
    if (code / "setup.py").exists():
        wanted.append(".")
    # A script that runs pip itself must not change an environment that other runs share.
    is_shared = Path(python).is_relative_to(environment_cache())
    # Nor must a shell script, which usually does, change the user's.
    manifest = read_manifest(code)
    if not (wanted or is_shared or (manifest and manifest.script.endswith(".sh"))):
        return python
    overlay = create(python, folder)
    listed = text = decode((code / "requirements.txt").read_bytes())[0] if "-r" in wanted else ""
    if is_shared and (pin := _TORCH_LINE.search(text)):
        log(f"sm-launch: the rehearsal keeps its torch, where the job installs {pin[0].strip()}\n".encode())
        text = _TORCH_LINE.sub("", text)
    if manifest:
        # pip runs in the code folder, before the job has its own /opt/ml.
        text = re.sub(OPT_ML_PATTERN, "..", text.replace("file:///opt/ml/", f"{code.parent.as_uri()}/"))
    if text != listed:
        wanted[1] = "requirements-here.txt"
        (code / wanted[1]).write_text(text, encoding="utf-8")
    if wanted:
        log(f"sm-launch: pip install {' '.join(wanted)}\n".encode())
        command = [overlay, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *wanted]
        _run(command, code, log, signals, variables)
    return overlay


def create(python: str, folder: Path, sees_packages: bool = True) -> str:
    """The interpreter of a new environment, which has pip and, behind its own packages, those of ``python``."""
    shutil.rmtree(folder, ignore_errors=True)
    has_pip = sees_packages and subprocess.run([python, "-c", "import pip"], capture_output=True).returncode == 0
    command = [python, "-m", "venv", *(["--without-pip"] if has_pip else []), str(folder)]
    made = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if made.returncode:
        raise InstallError(f"`{python} -m venv` failed:\n{cause(made.stdout)}")
    if sees_packages:
        # addsitedir, unlike a plain path, also follows the .pth files of editable installs.
        # pip cannot hide such a folder from its isolated builds, where setuptools would load the plugins in it.
        unless_building = "import os, site; 'pip-build-env' in os.getenv('PYTHONPATH', '') or"
        lines = "".join(f"{unless_building} site.addsitedir({path!a})\n" for path in _site_folders(python))
        Path(_site_folders(python_in(folder))[0], "underlying.pth").write_text(lines)
        _add_commands(python_in(folder))
    return python_in(folder)


def borrow_torch(python: str, folder: Path, links: Path) -> None:
    """Let the environment in ``folder`` see the torch of ``python``. pip changes nothing outside its environment."""
    shutil.rmtree(links, ignore_errors=True)
    links.mkdir()
    for path in (path for site in _site_folders(python) for path in Path(site).glob("*")):
        if _OF_TORCH.fullmatch(path.name) and not (links / path.name).exists():
            (links / path.name).symlink_to(path)
    Path(_site_folders(python_in(folder))[0], "borrowed.pth").write_text(f"{links}\n")


def _add_commands(python: str) -> None:
    for name in _COMMANDS:
        if not (path := Path(python).with_name(name)).exists():
            path.write_text(f'#!/bin/sh\nexec {shlex.quote(python)} -m {_COMMANDS[name]} "$@"\n')
            path.chmod(0o755)


def python_in(folder: Path) -> str:
    return str(folder / ("bin/python" if os.name == "posix" else "Scripts/python.exe"))


def cause(output: str) -> str:
    lines = output.strip().splitlines()
    return "\n".join([line for line in lines if line.lower().startswith("error")][-3:] or lines[-3:])[-800:]


def _site_folders(python: str) -> list[str]:
    return subprocess.run([python, "-c", _PRINT_SITE], capture_output=True, text=True, check=True).stdout.splitlines()


def _run(
    command: list[str], folder: Path, log: Callable[[bytes], None], signals: Sequence[int], variables: Mapping[str, str]
) -> None:
    mark = process_tree.new_mark()
    with tempfile.TemporaryFile() as file:
        process = subprocess.Popen(
            command, cwd=folder, env={**variables, mark: "1"}, stdin=subprocess.DEVNULL, stdout=file, stderr=file
        )
        while process.poll() is None and not signals:
            time.sleep(0.05)
        process_tree.kill_marked(mark)
        file.seek(0)
        output = file.read()
    if process.wait():
        log(output.rstrip() + b"\n")
        why = cause(output.decode(errors="replace"))
        raise InstallError(f"`{' '.join(command[2:])}` failed, as it would on SageMaker:\n{why}")
