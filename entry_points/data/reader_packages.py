"""The libraries that some forms of file need."""

from __future__ import annotations

import importlib
from pathlib import Path
from types import ModuleType
from typing import Iterable

from sm_launch.entry_points.data import DataError
from sm_launch.entry_points.data.discovery import form_of
from sm_launch.entry_points.data.reader_notes import one_line


def packages_for(file_names: Iterable[str] | None, python: tuple[int, int]) -> tuple[str, ...]:
    """The requirements.txt lines for reading files with these names; all of them if the names are unknown."""
    # Images with an older Python hold NumPy 1, so they get a pyarrow from the time when that was current.
    lines = {"excel": "openpyxl>=3.0.7", "parquet": "pyarrow>=5" if python >= (3, 11) else "pyarrow>=5,<21"}
    forms = set(lines) if file_names is None else {form_of(name) for name in file_names}
    return tuple(line for form, line in lines.items() if form in forms)


def guessing_packages(python: tuple[int, int]) -> tuple[str, ...]:
    """The requirements.txt lines for guessing the encoding of files that the user's machine has not read."""
    return ("chardet>=7.8,<8",) if python >= (3, 10) else ()


def load(module: str, file: Path) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise DataError(
            f"{file} needs the package {package}, which cannot be imported ({one_line(error)}). "
            f"Run `pip install {package}`, or save the data as CSV or JSON Lines."
        ) from error
