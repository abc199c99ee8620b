"""Reading and unpacking a tar archive that anyone may have made.

tarfile's data filter does not limit sizes, and does not see that a later link can redirect an earlier one. The checks
here cover that, and are the only ones on a Python that has no such filter, as in the compiler's images.
"""

from __future__ import annotations

import contextlib
import gzip
import lzma
import os
import shutil
import tarfile
import time
import zlib
from pathlib import Path, PurePosixPath
from typing import Iterator

MOST_ENTRIES = 200_000
MOST_DEPTH = 100
# What unpacking leaves free on the disk.
SPARE_BYTES = 64 << 20
_MOST_HEADER_BYTES = 1 << 16
_HEADERS = (tarfile.XHDTYPE, tarfile.XGLTYPE, b"X", tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)


class Unsafe(tarfile.TarError):
    def __init__(self, entry: str, problem: str = "points outside the folder") -> None:
        self.entry = ascii(entry[:200])[1:-1]
        super().__init__(f"its entry {self.entry} {problem}")


class TooLarge(tarfile.TarError):
    pass


class _Member(tarfile.TarInfo):
    def _proc_member(self, tar: tarfile.TarFile) -> object:
        # tarfile reads a long name's header into memory, whatever its size.
        if self.size < 0 or (self.type in _HEADERS and self.size > _MOST_HEADER_BYTES):
            raise TooLarge(f"one of its headers states a size of {self.size:,} bytes")
        return super()._proc_member(tar)  # type: ignore[misc]


@contextlib.contextmanager
def opened(archive: Path) -> Iterator[tarfile.TarFile]:
    """Whatever is wrong with the archive is a ``TarError``."""
    try:
        with contextlib.ExitStack() as stack:
            try:
                tar = stack.enter_context(tarfile.open(archive, tarinfo=_Member))
            except tarfile.ReadError:
                raise tarfile.ReadError("it does not begin as a tar archive does") from None
            yield tar
            # A compressed stream is checked against its sum only at its end, which is after the last entry's padding.
            tar.fileobj.read(1 << 20)
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile, RecursionError) as error:
        raise tarfile.ReadError(f"it is cut short or damaged: {error}") from None


def entries(tar: tarfile.TarFile) -> Iterator[tuple[PurePosixPath, tarfile.TarInfo]]:
    """Each file, folder and link, with its path below the archive's root."""
    for count, member in enumerate(tar, 1):
        if count > MOST_ENTRIES:
            raise TooLarge(f"it has more than {MOST_ENTRIES:,} entries")
        path = _relative(member.name, member)
        if not (member.isfile() or member.isdir() or member.issym() or member.islnk()):
            raise Unsafe(member.name, "is a device or a pipe")
        if member.issym():
            _relative(os.path.normpath(path.parent / member.linkname), member)
        if path.parts:
            yield path, member
        elif not member.isdir():
            raise Unsafe(member.name, "has the folder's own name")


def unpack(archive: Path, folder: Path) -> None:
    """Raises ``TarError`` rather than write outside ``folder``, leave a link that leads outside, or fill the disk."""
    root, links, files = Path(os.path.realpath(folder)), [], set()
    with opened(archive) as tar:
        for path, member in entries(tar):
            if member.issym():
                # Links come last, so that no file is written through one.
                links.append((path, member))
            elif member.isdir():
                _inside(root / path, root, member).mkdir(parents=True, exist_ok=True)
            elif member.islnk():
                source = _relative(member.linkname, member)
                if source not in files or source == path:
                    raise Unsafe(member.name, "is a link to no file of the archive")
                os.link(root / source, _vacated(path, root, member))
                files.add(path)
            else:
                _extract(tar, member, _vacated(path, root, member))
                files.add(path)
    root.mkdir(parents=True, exist_ok=True)
    _link(links, root)


def _relative(name: str, member: tarfile.TarInfo) -> PurePosixPath:
    path = PurePosixPath(name)
    # `anchor` and `parts` of this system's paths also know Windows' drives and backslashes.
    if Path(name).anchor or ".." in Path(name).parts or "\0" in name:
        raise Unsafe(member.name)
    if len(path.parts) > MOST_DEPTH:
        raise TooLarge(f"its folders are nested more than {MOST_DEPTH} deep")
    return path


def _inside(path: Path, root: Path, member: tarfile.TarInfo) -> Path:
    try:
        real = Path(os.path.realpath(path))
    except RecursionError:
        raise Unsafe(member.name, "is a link in too long a chain") from None
    if real != root and root not in real.parents:
        raise Unsafe(member.name)
    return real


def _vacated(path: PurePosixPath, root: Path, member: tarfile.TarInfo) -> Path:
    """A file that is there already may be a link to one outside, so it is replaced and never written to."""
    target = _inside(root / path.parent, root, member) / path.name
    if (target.is_dir() and not target.is_symlink()) or any(parent.is_file() for parent in target.parents):
        raise Unsafe(member.name, "needs one name to be both a file and a folder")
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    return target


def _extract(tar: tarfile.TarFile, member: tarfile.TarInfo, target: Path) -> None:
    free = shutil.disk_usage(target.parent).free
    if member.size > free - SPARE_BYTES:
        raise TooLarge(f"its entry {target.name!a} needs {member.size >> 20:,} MiB, and the disk has {free >> 20:,}")
    # The file is dated now, since an archive may state any date.
    member.name, member.mtime = target.name, time.time()
    if hasattr(tarfile, "data_filter"):
        tar.extract(member, target.parent, filter="data")
    else:
        tar.extract(member, target.parent, set_attrs=False)
        target.chmod(member.mode & 0o755 | 0o600)


def _link(links: list[tuple[PurePosixPath, tarfile.TarInfo]], root: Path) -> None:
    made = []
    try:
        for path, member in links:
            target = _vacated(path, root, member)
            target.symlink_to(member.linkname)
            made.append((target, member))
        # A later link can change where an earlier one leads.
        for target, member in made:
            _inside(target, root, member)
    except BaseException:
        for target, _ in made:
            target.unlink(missing_ok=True)
        raise
