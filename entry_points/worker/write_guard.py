"""Keeping a rehearsed script out of the machine's real /opt/ml, where no mount namespace covers it."""

from __future__ import annotations

import os
from typing import Any

from ..shared.folders import OPT_ML

# Python's audit events that change a file, and which of their arguments name one.
_ONE = ("open", "os.mkdir", "os.remove", "os.rmdir", "os.truncate", "shutil.rmtree", "sqlite3.connect")
_CHANGES = {**dict.fromkeys(_ONE, (0,)), "os.rename": (0, 1), "os.link": (1,), "os.symlink": (1,)}


def refuse_writes(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _CHANGES or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)):
        return
    for path in (arguments[index] for index in _CHANGES[event]):
        if not isinstance(path, int) and f"{os.path.abspath(os.fsdecode(path))}/".startswith(f"{OPT_ML}/"):
            raise PermissionError(
                f"{os.fsdecode(path)} is in this machine's own {OPT_ML}, where a rehearsal never writes. The path "
                "could not be translated: write it as one text, or read SM_MODEL_DIR and the other SM_* variables."
            )
