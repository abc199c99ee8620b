"""A sample of each channel that is large or in S3, for a job whose way of reading it is not known."""

import itertools
import posixpath
import re
from pathlib import Path

from sm_launch.aws import clients
from sm_launch.aws.s3 import split_uri
from sm_launch.bundle.selection import data_files
from sm_launch.catalog.model_shapes import read_config
from sm_launch.checks.data import s3_sample
from sm_launch.console import Console
from sm_launch.entry_points.worker import small_models
from sm_launch.errors import refusal
from sm_launch.plan import MODEL_CHANNEL, Plan

# A file of lines is cut to the first, and files are added while the sample is under the second.
_FILE_BYTES, _SAMPLE_BYTES = 4 << 20, 32 << 20
_SAMPLE_FILES = 200
# Other kinds of file cannot be cut, so they come whole or not at all.
MOST_DOWNLOADED_BYTES = 1 << 30
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".h5", ".msgpack", ".onnx", ".gguf")


def take(plan: Plan, folder: Path, said: list[str], console: Console) -> Plan:
    samples = {}
    sentence: str | None
    for channel, place in plan.channels.items():
        is_whole = channel == MODEL_CHANNEL or channel in plan.inputs.values()
        sample = folder / "channels" / channel
        if place.startswith("s3://"):
            try:
                sentence = _download(place, sample, is_whole, console)
            except clients.aws_errors() as error:
                fix = "Set up AWS credentials that may read it, or give a local sample in its place."
                raise refusal(f"{place} cannot be sampled: {str(error).rstrip('.')}.", fix) from None
        else:
            # The built-in trainer reads no further than it needs to.
            sentence = _link(Path(place), sample, is_whole or bool(plan.task))
        if sample.exists():
            samples[channel] = str(sample)
        if sentence:
            said.append(f"The channel {channel} {sentence}.")
    return plan.adding(channels=samples)


def _link(place: Path, sample: Path, is_whole: bool) -> str | None:
    files = data_files(place)
    sizes = {name: path.stat().st_size for name, path in files.items()}
    if small_models.smaller(read_config(place / "config.json")):
        wanted = _without_weights(sizes)
    else:
        wanted = sizes if is_whole else {name: _cut(name, size) for name, size in sizes.items()}
    if wanted == sizes:
        return None
    for name, size in wanted.items():
        (sample / name).parent.mkdir(parents=True, exist_ok=True)
        if size < sizes[name]:
            with files[name].open("rb") as file:
                (sample / name).write_bytes(_whole_rows(name, file.read(size)))
        else:
            (sample / name).symlink_to(files[name])
    return _described(wanted, sizes)


def _download(uri: str, sample: Path, is_whole: bool, console: Console) -> str:
    bucket, prefix = split_uri(uri)
    base = prefix[: prefix.rfind("/") + 1]
    s3 = clients.client("s3", None)
    sizes, _ = s3_sample.listing(s3, bucket, prefix, base)
    # SageMaker puts the content of a folder at the top of the channel.
    if prefix != base and sizes and all(f"{base}{name}".startswith(f"{prefix}/") for name in sizes):
        sizes, base = {name.partition("/")[2]: size for name, size in sizes.items()}, f"{prefix}/"
    # A key such as ../x would land outside the folder.
    sizes = {name: size for name, size in sizes.items() if posixpath.normpath(f"/{name.lstrip('/')}") == f"/{name}"}
    if not sizes:
        raise refusal(f"there are no files at {uri}.", "Check the location.")
    sample.mkdir(parents=True)
    if "config.json" in sizes:
        s3.download_file(bucket, f"{base}config.json", str(sample / "config.json"))
    if small_models.smaller(read_config(sample / "config.json")):
        wanted = _without_weights(sizes)
    else:
        wanted = sizes if is_whole else _spread(sizes)
    if (total := sum(wanted.values())) > MOST_DOWNLOADED_BYTES:
        raise refusal(
            f"the least that can be used of {uri} is {total / 2**30:,.1f} GiB, and a rehearsal downloads at most "
            f"{MOST_DOWNLOADED_BYTES >> 30} GiB a channel.",
            "Give a small local copy in its place. Of a model, the configuration and the tokenizer are enough.",
        )
    with console.transfer(f"sampling {uri}", total) as advance:
        for name, size in wanted.items():
            (sample / name).parent.mkdir(parents=True, exist_ok=True)
            if size < sizes[name]:
                start = s3.get_object(Bucket=bucket, Key=base + name, Range=f"bytes=0-{size - 1}")["Body"].read()
                (sample / name).write_bytes(_whole_rows(name, start))
            else:
                s3.download_file(bucket, base + name, str(sample / name))
            advance(size)
    return f"was read from S3 with your own credentials, and {_described(wanted, sizes)}"


def _without_weights(sizes: dict[str, int]) -> dict[str, int]:
    return {name: size for name, size in sizes.items() if not name.endswith(_WEIGHTS)}


def _cut(name: str, size: int) -> int:
    return min(size, _FILE_BYTES) if name.lower().endswith(s3_sample.BY_LINE) else size


def _spread(sizes: dict[str, int]) -> dict[str, int]:
    """How many bytes to take of which files. Each folder gives one of each kind, and more while there is room."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name in sizes:
        # Shards differ only in their numbers.
        groups.setdefault((posixpath.dirname(name), re.sub(r"\d", "", posixpath.basename(name))), []).append(name)
    wanted: dict[str, int] = {}
    total = 0
    for turn, names in enumerate(itertools.zip_longest(*groups.values())):
        for name in filter(None, names):
            is_needed = turn == 0 and len(groups) <= _SAMPLE_FILES
            if is_needed or (total < _SAMPLE_BYTES and len(wanted) < _SAMPLE_FILES):
                wanted[name] = _cut(name, sizes[name])
                total += wanted[name]
    return wanted


def _whole_rows(name: str, start: bytes) -> bytes:
    """A cell of a table may hold line breaks, within quotes."""
    rows = s3_sample.whole_lines(start)
    while name.lower().endswith(".csv") and rows.count(b'"') % 2 and len(rows) > len(start) / 2:
        rows = s3_sample.whole_lines(rows[: rows.rindex(b'"')])
    return rows


def _described(wanted: dict[str, int], sizes: dict[str, int]) -> str:
    if wanted == sizes:
        return "is whole"
    taken, total = (sum(each.values()) / 2**20 for each in (wanted, sizes))
    return f"has {taken:,.1f} of its {total:,.1f} MiB, in {len(wanted):,} of {len(sizes):,} files"
