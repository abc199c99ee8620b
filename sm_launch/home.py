"""Where sm-launch keeps its own files."""

import os
from pathlib import Path


def home() -> Path:
    return Path(os.path.abspath(os.path.expanduser(os.environ.get("SM_LAUNCH_HOME") or "~/.sm-launch")))


def token_cache() -> Path:
    return home() / "cache" / "tokens"


def environment_cache() -> Path:
    """Not in the home folder: environments are large, can be built again, and serve every home."""
    import platformdirs

    given = os.environ.get("SM_LAUNCH_ENVIRONMENTS")
    return Path(
        os.path.abspath(os.path.expanduser(given or platformdirs.user_cache_path("sm-launch") / "environments"))
    )


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(partial, "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
