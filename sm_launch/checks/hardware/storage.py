"""Whether the data fits an instance's storage."""

import contextlib
import itertools
import math
import os
import stat
from collections.abc import Iterator

from sm_launch.entry_points.shared.instances import INSTANCES
from sm_launch.errors import Finding
from sm_launch.plan import Plan
from sm_launch.planning.draft import Draft

DEFAULT_VOLUME_GB = 30
# Only this many of a channel's files and folders are measured, so the size of a larger channel is a lower bound.
MOST_MEASURED = 50_000
# The larger meaning of a volume's "GB", so that an error is certain.
_GB = 1 << 30
_NEARLY_FULL = 0.9


def findings(job: Draft) -> Iterator[Finding]:
    instance, asked = INSTANCES.get(job.plan.instance or ""), job.plan.sagemaker.volume_size
    if instance and instance.nvme_gb and asked and asked > instance.nvme_gb:
        message = (
            f"volume_size is {asked:,}{job.where('volume_size')}, and SageMaker refuses more than the "
            f"{instance.nvme_gb:,} GB that {instance.name} has built in."
        )
        yield Finding("error", message, "Drop volume_size: the job gets all of that.", "volume")
    if holds_copy(job.plan):
        yield from of_size(job, local_bytes(job.plan))


def holds_copy(plan: Plan) -> bool:
    """Whether each instance downloads all of the data, to storage of a known size."""
    is_copied = plan.sagemaker.input_mode in (None, "File")
    return is_copied and plan.instance in INSTANCES and "volume" not in plan.skip_checks


def of_size(job: Draft, size: int) -> Iterator[Finding]:
    instance = INSTANCES[job.plan.instance or ""]
    room = instance.nvme_gb or job.plan.sagemaker.volume_size or DEFAULT_VOLUME_GB
    if size <= _NEARLY_FULL * room * _GB:
        return
    if instance.nvme_gb:
        space, fix = f"the {room:,} GB that {instance.name} has built in", "Choose a larger instance"
    else:
        space = f"the volume of {room:,} GB{job.where('volume_size')}"
        fix = f"Add --set volume_size={math.ceil(size / _GB) + DEFAULT_VOLUME_GB}"
    data, fix = f"the data, {size / _GB:,.1f} GB,", f"{fix}, or stream the data with --set input_mode=FastFile."
    if size > room * _GB:
        yield Finding("error", f"{data} does not fit {space}.", fix, "volume")
    else:
        yield Finding("warning", f"{data} leaves little of {space} for checkpoints and the model.", fix, "volume")


def local_bytes(plan: Plan) -> int:
    places = (place for place in plan.channels.values() if "://" not in place)
    return sum(size for place in places for size in itertools.islice(_sizes(place), MOST_MEASURED))


def _sizes(place: str) -> Iterator[int]:
    """The size of each file at a place, following links. What cannot be read is for other checks to report."""
    waiting, entered = [place], set()
    while waiting:
        path, size = waiting.pop(), 0
        with contextlib.suppress(OSError):
            status = os.stat(path)
            if stat.S_ISREG(status.st_mode):
                size = status.st_size
            elif (status.st_dev, status.st_ino) not in entered:
                entered.add((status.st_dev, status.st_ino))
                with os.scandir(path) as entries:
                    waiting += (entry.path for entry in itertools.islice(entries, MOST_MEASURED))
        yield size
