"""Interpreters with given releases of packages, each built once and kept in the user's cache folder."""

import functools
import hashlib
import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from sm_launch.backends.local import overlay
from sm_launch.backends.local.overlay import InstallError
from sm_launch.console import Console
from sm_launch.home import environment_cache
from sm_launch.runs import locks

_PRINT_RELEASES = """
import importlib.metadata as m, json, sys
def version(name):
    try:
        return m.version(name)
    except m.PackageNotFoundError:
        return None
print(json.dumps(["%d.%d" % sys.version_info[:2], version("torch"), version("transformers")]))
"""
_PROGRESS = ("Collecting ", "Installing collected packages")


class Releases(NamedTuple):
    python: str
    torch: str | None
    transformers: str | None


@functools.cache
def releases_of(python: str) -> Releases | None:
    """None for what does not run as Python 3.8 or later."""
    try:
        told = subprocess.run([python, "-c", _PRINT_RELEASES], capture_output=True, stdin=subprocess.DEVNULL)
        return Releases(*json.loads(told.stdout.splitlines()[-1]))
    except (OSError, ValueError, IndexError, TypeError):
        return None


@dataclass(frozen=True)
class Environment:
    base: str
    requirements: tuple[str, ...]
    # Whether the base interpreter's packages, torch among them, show through behind the requirements.
    is_overlay: bool = True
    # Whether its torch shows through even so, where the other packages do not.
    borrows_torch: bool = False

    @property
    def folder(self) -> Path:
        recipe = self.base, releases_of(self.base), sorted(self.requirements), self.is_overlay
        return environment_cache() / hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]

    @property
    def python(self) -> str:
        return overlay.python_in(self.folder / "venv")

    @property
    def is_built(self) -> bool:
        return (self.folder / "requirements.txt").exists() and os.path.exists(self.python)

    def build(self, console: Console) -> str:
        """Its interpreter. Raises ``InstallError``."""
        try:
            if not self.is_built:
                with self._lock(console) as lock:
                    if not self.is_built:
                        self._build(lock, console)
        except OSError as error:
            raise InstallError(str(error)) from None
        return self.python

    def _lock(self, console: Console) -> BinaryIO:
        self.folder.mkdir(parents=True, exist_ok=True)
        if not (lock := locks.take(self.folder, patience=0.2)):
            console.say(f"Waiting for another sm-launch, which is building {self.folder}")
            lock = locks.take(self.folder, patience=float("inf"))
        assert lock
        return lock

    def _build(self, lock: BinaryIO, console: Console) -> None:
        venv, stamp = self.folder / "venv", self.folder / "requirements.txt"
        stamp.unlink(missing_ok=True)
        try:
            overlay.create(self.base, venv, self.is_overlay)
            if self.borrows_torch:
                overlay.borrow_torch(self.base, venv, self.folder / "borrowed")
            if self.requirements:
                self._install(lock, console)
        except BaseException:
            shutil.rmtree(venv, ignore_errors=True)
            raise
        # This comes last, so a build that was killed is made anew.
        stamp.write_text("".join(f"{line}\n" for line in self.requirements))

    def _install(self, lock: BinaryIO, console: Console) -> None:
        base, wanted = releases_of(self.base), list(self.requirements)
        if (self.is_overlay or self.borrows_torch) and base and base.torch:
            # No requirement may bring another torch, which on Linux is gigabytes of CUDA.
            wanted.append(f"torch=={base.torch}")
        command = [self.python, "-m", "pip", "install", "--disable-pip-version-check", "--prefer-binary", *wanted]
        output: list[str] = []
        with subprocess.Popen(
            command,
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            # Should this process be killed, no other starts building while pip still writes here.
            pass_fds=[lock.fileno()] if os.name == "posix" else [],
        ) as pip:
            assert pip.stdout
            try:
                for line in pip.stdout:
                    output.append(line)
                    if line.startswith(_PROGRESS):
                        console.say(f"  {line.partition(' (from ')[0].rstrip()}")
            except BaseException:
                pip.kill()
                raise
        if pip.returncode:
            is_offline = any("connection broken by" in line for line in output)
            raise InstallError("pip cannot reach its index" if is_offline else overlay.cause("".join(output)))
