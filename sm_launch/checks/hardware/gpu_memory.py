"""Whether a job of the built-in trainer fits its GPU without ZeRO, with examples as long as its own."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

from sm_launch.errors import Finding, JobError
from sm_launch.plan import MODEL_CHANNEL, Plan
from sm_launch.planning.draft import Draft
from sm_launch.planning.workload import GIB, GivenOptions, Sharding, Workload, model_shape, workload_of

_PLAIN = Sharding(stage=None)
# What an example is taken to have where the data cannot be read from here.
_FEWEST_TOKENS = 8
_SAMPLED_EXAMPLES = 200
_TOKENS_A_WORD = 4 / 3
# The share of a GPU's listed memory that tensors can have. CUDA itself and fragmentation take the rest.
_USABLE = 0.9


def findings(job: Draft) -> Iterator[Finding]:
    plan, options = job.plan, GivenOptions(job.plan.options)
    if not (plan.task and plan.hardware) or plan.zero is not None or job.deferred or "gpu-memory" in plan.skip_checks:
        return
    work = workload_of(plan, model_shape(options, plan.channels.get(MODEL_CHANNEL)))
    if not (work and work.hardware.gpu):
        return
    memory, state = work.hardware.gpu_memory_gb * GIB * _USABLE, work.need(_PLAIN).state
    if work.need(_PLAIN).likely <= memory:
        return
    gpu = f"the {work.hardware.gpu.name} of {work.hardware.name} has about {memory / GIB:,.1f} to give"
    if not (plan.launcher == "smtc" and options.text("max_seq_length")):
        work = dataclasses.replace(work, length=_heaviest_length(plan, work))
    need = work.need(_PLAIN)
    if need.likely <= memory:
        return
    if state > memory:
        message = f"{options.text('model')} needs at least {state / GIB:,.1f} GiB of each GPU's memory for its "
        message += f"weights, gradients and optimizer state, and {gpu}."
    else:
        message = f"a batch of {work.batch} examples of {work.length} tokens needs about {need.likely / GIB:,.1f} GiB "
        message += f"of GPU memory ({need.likely_activations / GIB:,.1f} for activations), and {gpu}."
    can_shard = plan.launcher == "ddp" and not plan.smddp and (options.text("optim") or "adamw").startswith("adamw")
    yield Finding("warning", message, work.advice((_PLAIN,), with_zero=can_shard), "gpu-memory")


def _heaviest_length(plan: Plan, work: Workload) -> int:
    """The tokens an example of the heaviest batch in a sample: their mean if it is packed, or else the longest's."""
    from sm_launch.checks.data.data_check import columns_of
    from sm_launch.entry_points.data import DataError
    from sm_launch.entry_points.data.examples import Reader

    place, lengths = plan.channels.get("train", "://"), []
    try:
        if "://" not in place:
            reader = Reader(Path(place), plan.task or "", columns_of(plan))
            for example in itertools.islice(reader, _SAMPLED_EXAMPLES):
                texts = [example.text, example.completion, *(str(each.get("content")) for each in example.messages)]
                words = len(example.words) or sum(len(text.split()) for text in texts)
                lengths.append(min(work.length, math.ceil(words * _TOKENS_A_WORD)))
    except (DataError, JobError, OSError):  # The check of the data reports it.
        lengths = []
    if not lengths:
        return min(work.length, _FEWEST_TOKENS)
    size = min(work.batch, len(lengths)) if work.step.fast else 1
    return max(1, *(sum(lengths[start : start + size]) // size for start in range(len(lengths) - size + 1)))
