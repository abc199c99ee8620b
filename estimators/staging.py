"""The folder in which an estimator's bundle is laid out for the SDK to pack."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

from sm_launch.bundle import packing


class Staging:
    def __init__(self) -> None:
        self.folder = tempfile.mkdtemp(prefix="sm-launch-bundle-")
        self._holds: dict[str, Any] = {}
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)

    def __deepcopy__(self, _: Any) -> Staging:
        """Copies of an estimator share the folder, so they must share what is known of it."""
        return self

    def update(self, contents: packing.Bundle) -> None:
        wanted = {name: _identity(content) for name, content in contents.items()}
        if wanted != self._holds or not all(os.path.exists(os.path.join(self.folder, name)) for name in wanted):
            self._holds = {}
            packing.stage(contents, Path(self.folder))
            self._holds = wanted


def _identity(content: Path | bytes) -> Any:
    if isinstance(content, bytes):
        return content
    found = content.stat()
    return content, found.st_size, found.st_mtime_ns, found.st_ctime_ns
