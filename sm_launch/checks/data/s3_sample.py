"""Downloading a channel from S3, or as much of it as a check is worth."""

from __future__ import annotations

import io
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from sm_launch.aws.s3 import split_uri
from sm_launch.console import Console
from sm_launch.entry_points.data import DataError
from sm_launch.entry_points.data.charsets import charset_of
from sm_launch.entry_points.data.discovery import data_files, holds_split

if TYPE_CHECKING:
    from botocore.client import BaseClient

# The limits are for each channel.
MOST_BYTES = 64 << 20
MOST_FILES = 100
MOST_LISTED = 10_000
# Kinds of file whose first lines make sense alone.
BY_LINE = (".txt", ".csv", ".tsv", ".jsonl", ".conll")
_OWN_ROLE = "The job reads it with its own role."


class Unreadable(Exception):
    """There is nothing at the location, or this machine cannot read it. The text is a note for the plan."""


@dataclass(frozen=True)
class Sample:
    # The URI that the files' names are relative to.
    base: str
    # All of the channel's data files, or None if they are too many to list.
    names: tuple[str, ...] | None
    whole: tuple[str, ...]
    # The file of which only the first lines were fetched.
    cut: str | None
    # A sentence on what was not fetched, if anything.
    left_out: str | None
    # Whether some of the files at the location are named as its validation split.
    holds_validation: bool
    # The share of the channel's bytes that was fetched, or 0 if its files are too many to tell.
    share: float


def download(s3: BaseClient, uri: str, channel: str, folder: Path, console: Console) -> Sample:
    """Fetch the channel's files that fit the limits. If a file of lines is too large for them, fetch its beginning."""
    from botocore.exceptions import BotoCoreError, ClientError

    from sm_launch.aws import clients

    bucket, prefix = split_uri(uri)
    base = prefix[: prefix.rfind("/") + 1]
    try:
        sizes, is_all = listing(s3, bucket, prefix, base)
        if not sizes:
            raise Unreadable(f"there are no files at {uri}.")
        names, holds_validation = _data_among(sizes, channel, folder, f"s3://{bucket}/{base}")
        sizes = {name: sizes[name] for name in names}
        wanted, cut = _choose(sizes)
        with console.transfer(f"checking {uri}", sum(wanted.values())) as advance:
            for name, size in wanted.items():
                part = {"Range": f"bytes=0-{size - 1}"} if name == cut else {}
                content = s3.get_object(Bucket=bucket, Key=base + name, **part)["Body"].read()
                (folder / name).write_bytes(whole_lines(content) if name == cut else content)
                advance(size)
    except ClientError as error:
        if clients.code(error) == "NoSuchBucket":
            raise Unreadable(f"there is no bucket {bucket}.") from None
        raise Unreadable(f"S3 answered {clients.code(error)} to your own credentials. {_OWN_ROLE}") from None
    except (BotoCoreError, OSError) as error:
        raise Unreadable(f"{str(error).rstrip('.')}. {_OWN_ROLE}") from None
    whole, left_out = tuple(name for name in wanted if name != cut), None
    if len(whole) < len(sizes) or not is_all:
        over = "" if is_all else "over "
        left_out = (
            f"Only {sum(wanted.values()) / 2**20:,.1f} of {over}{sum(sizes.values()) / 2**20:,.1f} MiB, in "
            f"{len(wanted)} of {over}{len(sizes):,} files, were checked: the limit is {MOST_BYTES >> 20} MiB and "
            f"{MOST_FILES} files. The job checks the rest, and the labels."
        )
    listed, share = (tuple(sizes), sum(wanted.values()) / (sum(sizes.values()) or 1)) if is_all else (None, 0)
    return Sample(f"s3://{bucket}/{base}", listed, whole, cut, left_out, holds_validation, share)


def listing(s3: BaseClient, bucket: str, prefix: str, base: str) -> tuple[dict[str, int], bool]:
    """Each file's name and size, and whether that is all of them. As for SageMaker, the prefix is plain text."""
    sizes: dict[str, int] = {}
    for page in s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
        if len(sizes) >= MOST_LISTED:
            return sizes, False
        rows = (row for row in page.get("Contents", []) if not row["Key"].endswith("/"))
        sizes.update((row["Key"].removeprefix(base), row["Size"]) for row in rows)
    return sizes, True


def _data_among(names: Iterable[str], channel: str, folder: Path, base: str) -> tuple[list[str], bool]:
    """The files that the readers would read, and whether there is a validation split.

    The readers judge by name, so empty files in ``folder`` stand in for all.
    """
    for name in names:
        # A key such as ../x would land outside the folder.
        if posixpath.normpath(f"/{name.lstrip('/')}") == f"/{name}":
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).touch()
    try:
        data, holds_validation = data_files(folder, channel).files, holds_split(folder, "validation")
    except DataError as error:
        raise DataError(str(error).replace(f"{folder}/", base).replace(str(folder), base)) from None
    for file in data:
        file.unlink()
    return [file.relative_to(folder).as_posix() for file in data], holds_validation


def _choose(sizes: dict[str, int]) -> tuple[dict[str, int], str | None]:
    """How many bytes to fetch of which files, and the one file that is cut short."""
    wanted: dict[str, int] = {}
    room = MOST_BYTES
    for name in sizes:
        if sizes[name] <= room and len(wanted) < MOST_FILES:
            wanted[name] = sizes[name]
            room -= sizes[name]
    cut = None
    if room > MOST_BYTES // 2 and len(wanted) < MOST_FILES:
        cut = next((name for name in sizes if name not in wanted and name.lower().endswith(BY_LINE)), None)
    return ({**wanted, cut: room} if cut else wanted), cut


def whole_lines(content: bytes) -> bytes:
    """The beginning of a file without its last line, which the download cut, perhaps inside a character."""
    head, feed, _ = content.rpartition(b"\n")
    name = charset_of(io.BytesIO(head + feed)).name
    if not name.startswith(("utf-16", "utf-32")):
        return head + feed
    text, feed_of_text, _ = content.decode(name, "ignore").rpartition("\n")
    return (text + feed_of_text).encode(name)
