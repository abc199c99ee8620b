"""What the trainer raises for a mistake that the user can mend."""

import importlib
from types import ModuleType


class UsageError(ValueError):
    """The job cannot run as asked. The message is one line that names the cause and the fix."""


def import_for(option: str, module: str, package: str) -> ModuleType:
    """Import a module that only this option needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        cause = str(error).splitlines()[0]
        raise UsageError(
            f"{option} needs {package}, which cannot be imported ({cause}). Run: pip install {package}"
        ) from error
