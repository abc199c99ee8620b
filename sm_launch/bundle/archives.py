"""Moving a run's files: merging hosts' folders, and handing over the model."""

import filecmp
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path


def merge(folders: Iterable[Path], target: Path, newest_wins: bool = False) -> list[str]:
    """Move the folders' files into ``target``. Returns the names that came twice with different content.

    Of two files with one name, the first is kept, or with ``newest_wins`` the one that was written last, as in S3.
    """
    clashes = []
    target.mkdir(parents=True, exist_ok=True)
    for folder in folders:
        for path in sorted(folder.rglob("*")):
            name = path.relative_to(folder)
            if path.is_dir() and not path.is_symlink():
                continue
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            if os.path.exists(target / name) and path.is_file():
                if not newest_wins and not filecmp.cmp(path, target / name, shallow=False):
                    clashes.append(name.as_posix())
                if not newest_wins or path.stat().st_mtime_ns <= (target / name).stat().st_mtime_ns:
                    continue
            if path.is_symlink() and (inside := Path(os.readlink(path))).is_relative_to(folder):
                # The host's folder is about to go.
                path.unlink()
                path.symlink_to(os.path.relpath(inside, path.parent))
            os.replace(path, target / name)
        shutil.rmtree(folder, ignore_errors=True)
    return clashes


def hand_over(model: Path, output_dir: Path, run_name: str) -> Path:
    """Move a model into the user's folder or, rather than overwrite anything there, into a new folder within it."""
    names = os.listdir(model)
    target, attempt = output_dir, 0
    while any(os.path.lexists(target / name) for name in names):
        attempt += 1
        target = output_dir / (run_name if attempt == 1 else f"{run_name}-{attempt}")
    target.mkdir(parents=True, exist_ok=True)
    # A move to another disk can run out of room, and must leave neither half a model there nor half of it here.
    with tempfile.TemporaryDirectory(prefix=".sm-launch-", dir=target) as scratch:
        arrived = Path(scratch, "model")
        try:
            os.rename(model, arrived)
        except OSError:
            shutil.copytree(model, arrived, symlinks=True)
            shutil.rmtree(model)
        for name in names:
            os.rename(arrived / name, target / name)
    model.mkdir()
    return target
