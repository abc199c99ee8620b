"""Giving this process, and all that it starts, an /opt/ml of their own. It keeps its id, its user and its groups."""

from __future__ import annotations

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

from ..shared.folders import OPT_ML

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_SLAVE = 0x1000, 0x4000, 0x80000


def enter(root: Path) -> bool:
    """Make /opt/ml lead to ``root``, if the system allows that. Call it before there is any thread."""
    if sys.platform != "linux":
        return False
    # There is no way back, and Ubuntu grants the namespace but refuses the mounts. So a child tries it first.
    child = os.fork()
    if child == 0:
        try:
            _enter(root)
            os._exit(0)
        finally:
            os._exit(1)
    if os.waitpid(child, 0)[1]:
        return False
    if os.environ.get("CUDA_VISIBLE_DEVICES") and shutil.which("nvidia-modprobe"):
        # CUDA makes missing device files with this setuid program, which has no powers in a user namespace.
        subprocess.run(["nvidia-modprobe", "-u", "-c=0"], capture_output=True)
    _enter(root)
    return True


def _enter(root: Path) -> None:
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
