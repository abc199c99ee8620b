"""How much storage a job gets, and whether its data, model and checkpoints fit there."""

import contextlib
import itertools
import os
import stat
from collections.abc import Iterator

from sm_launch.catalog.model_shapes import shape_of
from sm_launch.entry_points.shared.instances import INSTANCES
from sm_launch.errors import Finding
from sm_launch.plan import Plan
from sm_launch.planning.draft import Draft
from sm_launch.planning.workload import GivenOptions, model_shape

# A volume has this much beside what can be counted. It is the SDK's default size.
_SPARE_GB = 30
_LARGEST_VOLUME_GB = 16_384
_KEPT_CHECKPOINTS = 3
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
    yield from of_size(job, local_bytes(job.plan))


def holds_copy(plan: Plan) -> bool:
    """Whether each instance downloads all of the data, to storage of a known size."""
    is_copied = plan.sagemaker.input_mode in (None, "File")
    return is_copied and plan.instance in INSTANCES and "volume" not in plan.skip_checks


def with_volume(job: Draft, in_s3: int) -> Plan:
    """The plan with a volume that holds the job, unless the user has chosen one or the instance has its own disks."""
    plan, types = job.plan, [INSTANCES.get(each.instance or "") for each in job.plan.choices]
    if all(not each or each.nvme_gb for each in types) or plan.sagemaker.volume_size:
        return plan
    # SageMaker refuses a size above the disks of any type in the list that has its own.
    size = min([_volume_for(job, local_bytes(plan) + in_s3), *(t.nvme_gb for t in types if t and t.nvme_gb)])
    return plan.model_copy(update={"sagemaker": plan.sagemaker.model_copy(update={"volume_size": size})})


def of_size(job: Draft, data_bytes: int) -> Iterator[Finding]:
    instance = INSTANCES.get(job.plan.instance or "")
    if not instance:
        return
    room = instance.nvme_gb or job.plan.sagemaker.volume_size or _volume_for(job, data_bytes)
    if instance.nvme_gb:
        space, fix = f"the {room:,} GB that {instance.name} has built in", "Choose a larger instance"
    else:
        space = f"the volume of {room:,} GB{job.where('volume_size')}"
        fix = f"Add --set volume_size={_volume_for(job, data_bytes)}"
    size, (least, likely) = data_bytes if holds_copy(job.plan) else 0, _model_bytes(job)
    if size > _NEARLY_FULL * room * _GB:
        data, fix = f"the data, {size / _GB:,.1f} GB,", f"{fix}, or stream the data with --set input_mode=FastFile."
        if size > room * _GB:
            yield Finding("error", f"{data} does not fit {space}.", fix, "volume")
        else:
            yield Finding("warning", f"{data} leaves little of {space} for checkpoints and the model.", fix, "volume")
    elif job.plan.task and size + likely > room * _GB:
        message = (
            f"the data, the model and its checkpoints take about {(size + likely) / _GB:,.0f} GB, more than {space}."
        )
        if size + least > room * _GB:
            yield Finding("error", message, f"{fix}.", "volume")
        else:
            yield Finding("warning", message, f"{fix}, or keep fewer checkpoints with save_total_limit.", "volume")


def _volume_for(job: Draft, data_bytes: int) -> int:
    # The built-in trainer keeps the tokens too, which take about as much room as their text.
    copies = int(job.plan.sagemaker.input_mode in (None, "File")) + int(bool(job.plan.task))
    needed = copies * data_bytes + _model_bytes(job)[1]
    return min(_SPARE_GB + round(needed / _GB), _LARGEST_VOLUME_GB)


def _model_bytes(job: Draft) -> tuple[int, int]:
    """The least and the likely room that the model takes on a host: its download, its checkpoints and its result."""
    if not job.model:
        return 0, 0
    options = GivenOptions({**job.plan.options, "model": job.model.name})
    shape = model_shape(options, job.model.place) or shape_of(job.hub_config)
    if not shape:
        return 0, 0
    # A checkpoint has 4 bytes for each weight that trains, and Adam's 8, which ZeRO shares among the hosts.
    each = 4 + 8 / (job.plan.nodes if job.plan.zero else 1)
    # The oldest checkpoint is removed only once the newest is whole.
    checkpoints = (options.number("save_total_limit") or _KEPT_CHECKPOINTS) + 1
    # The download and the result take 2 or 4 bytes a weight each.
    weights = shape.parameters(with_language_head=True)
    rank = int(options.number("lora_r") or 0)
    trained = rank * shape.edges * shape.layers if rank else weights
    return 2 * shape.body, int(8 * weights + checkpoints * each * trained)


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
