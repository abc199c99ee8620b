"""Clearing this host's page caches, so that no trial reads what an earlier one left in memory."""

from __future__ import annotations

import os
import subprocess

_DROP_CACHES = "/proc/sys/vm/drop_caches"
_EVERYTHING = b"3\n"
_SUDO_SECONDS = 120


def clear() -> str:
    """Returns why it did not work, or nothing."""
    # A container can be given its host's file under another path.
    path = os.environ.get("SM_LAUNCH_DROP_CACHES") or _DROP_CACHES
    if not os.path.exists(path):
        return f"there is no {path}"
    # Only pages that are on disk can be dropped.
    os.sync()
    try:
        with open(path, "wb", buffering=0) as file:
            file.write(_EVERYTHING)
    except OSError as error:
        fault = _with_sudo(path)
        return fault and f"{path} cannot be written ({error.strerror}), and {fault}"
    return ""


def _with_sudo(path: str) -> str:
    try:
        done = subprocess.run(
            ["sudo", "-n", "tee", path], input=_EVERYTHING, capture_output=True, timeout=_SUDO_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"`sudo -n` did not end within {_SUDO_SECONDS} s"
    except OSError:
        return "there is no sudo"
    said = " ".join(done.stderr.decode(errors="replace").split())[:200]
    return f"`sudo -n` failed ({said or done.returncode})" if done.returncode else ""
