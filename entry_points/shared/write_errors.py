"""Why a file could not be written. torch and NumPy drop the system's error, and safetensors wraps it in its own."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import tempfile
import traceback
from pathlib import Path
from typing import Iterable, Iterator

MAKE_ROOM = "Raise volume_size (off SageMaker, make room), or keep fewer checkpoints."
# The fix for each cause.
ADVICE = {
    errno.ENOSPC: f"The disk is full. {MAKE_ROOM}",
    errno.EDQUOT: "The disk quota is used up. Remove files or ask for a larger quota, or keep fewer checkpoints.",
    errno.EFBIG: "The file is larger than the job or its file system allows. Raise the limit that `ulimit -f` shows "
    "(Slurm takes it from the shell that submits), or use a file system for larger files.",
    errno.EACCES: "The job's user has no permission for that place. Give it that, or use $SM_MODEL_DIR for the model "
    "and $SM_LAUNCH_CHECKPOINT_DIR for checkpoints.",
    errno.EROFS: "That file system is read-only. Use $SM_MODEL_DIR for the model and $SM_LAUNCH_CHECKPOINT_DIR for "
    "checkpoints.",
}
# As Rust's libraries and Python print it.
_NUMBER = re.compile(r"(?:\(os error |Os \{ code: |\[Errno )(\d+)")
_WITHOUT_NUMBER = re.compile(
    r"unexpected pos|PytorchStreamWriter failed|File .* cannot be opened|open file failed|basic_ios::clear"
    r"|\d+ requested and \d+ written"
)
# A write that failed may have left less than its own size free.
_PROBE_BYTES = 4 << 20


@contextlib.contextmanager
def plain_errors(folder: Path) -> Iterator[None]:
    """Raise a library's failure to write in the folder as the ``OSError`` that it stands for."""
    try:
        yield
    except Exception as error:
        found = cause(error, [folder])
        if found is None or (isinstance(error, OSError) and error.errno):
            raise
        raise found from error


def cause(error: BaseException, folders: Iterable[Path]) -> OSError | None:
    """The system's error, with the file's name where that is known, if ``error`` is a write that failed."""
    number = error.errno if isinstance(error, OSError) and error.errno else number_in(str(error))
    if number not in ADVICE and not _WITHOUT_NUMBER.search(str(error)):
        return None
    file = getattr(error, "filename", None) or _file_being_saved(error)
    if number not in ADVICE:
        number = _try_to_write(Path(file)) if file else obstacle(folders)
    if number not in ADVICE:
        return None
    return OSError(number, os.strerror(number), os.fspath(file)) if file else OSError(number, os.strerror(number))


def obstacle(folders: Iterable[Path]) -> int:
    """The system's error number for making the folders' largest file any larger, or 0 if that works."""
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    return _try_to_write(max(files, key=os.path.getsize)) if files else 0


def number_in(text: str) -> int:
    """The system's error number that a message quotes, or 0."""
    match = _NUMBER.search(text)
    return int(match[1]) if match else 0


def _file_being_saved(error: BaseException) -> str | None:
    """These libraries name no file in their errors, but their frames hold it."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").startswith(("torch.serialization", "safetensors.", "numpy.lib.")):
            for argument in ("f", "filename", "file"):
                value = frame.f_locals.get(argument)
                name = value if isinstance(value, (str, os.PathLike)) else getattr(value, "name", None)
                if isinstance(name, (str, os.PathLike)):
                    return os.path.abspath(name)
    return None


def _try_to_write(file: Path) -> int:
    """Repeat the write in a nameless file beside it, from where it ended, and return the system's error number."""
    try:
        if file.exists() and not os.access(file, os.W_OK):
            os.close(os.open(file, os.O_WRONLY))
        with tempfile.TemporaryFile(dir=file.parent) as probe:
            probe.seek(file.stat().st_size if file.exists() else 0)
            probe.write(os.urandom(_PROBE_BYTES))
            probe.flush()
            os.fsync(probe.fileno())
    except OSError as error:
        return error.errno or 0
    return 0
