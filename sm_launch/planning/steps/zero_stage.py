"""Which ZeRO stage a job gets, and whether the memory estimate agrees with one that was named."""

from sm_launch.entry_points.hf.options.extra_packages import wants_quantization
from sm_launch.errors import refusal
from sm_launch.plan import Offload, Plan
from sm_launch.planning.survey import Survey
from sm_launch.planning.workload import (
    GIB,
    HEADROOM,
    LOWEST_STAGE,
    Sharding,
    Workload,
    choices_with,
    uses_gpus,
    workload_of,
)
from sm_launch.spec import JobSpec

_PLAIN = Sharding(stage=None)
_OFFLOADING = {"none": "", "optimizer": " with the optimizer offloaded", "all": " with everything offloaded"}


def apply(plan: Plan, spec: JobSpec, survey: Survey) -> Plan:
    offload, work = spec.offload or "none", workload_of(plan, survey.model_shape)
    if spec.zero is None and offload != "none":
        raise refusal(f"offload: {offload}{spec._where('offload')} needs a ZeRO stage.", "Add --zero, or drop it.")
    if spec.zero != "auto":
        choice = Sharding(None if spec.zero is None else int(spec.zero), offload)
        plan = _with(plan, choice)
        return _with_doubts(plan, work, choice, len(spec.instances) > 1) if work and spec.zero else plan
    what = f"zero: auto{spec._where('zero')}"
    if spec.script:
        raise refusal(f"{what} cannot tell the size of a script's model.", "Name a stage: --zero 0, 1, 2 or 3.")
    if not uses_gpus(plan):
        note = "No ZeRO: without a GPU instance there is nothing to fit. Name a stage with --zero to rehearse it."
        return _with(plan, _PLAIN).adding(notes=[note])
    if wants_quantization(plan.options):
        return _with(plan, _PLAIN).adding(notes=["No ZeRO: DeepSpeed cannot shard quantised weights."])
    if not (work and work.shape.layers):
        raise refusal(
            f"{what} needs the shape of {plan.options.get('model')}, which is not known here.",
            "Name a stage with --zero 0..3, or fetch its config.json: hf download MODEL config.json.",
        )
    choices = _by_speed(offload)
    if quickest := work.lowest(choices):
        note = f"ZeRO stage {quickest.stage}{_OFFLOADING[quickest.offload]} is the quickest that fits"
        note = note if quickest.stage else "No ZeRO, since the job fits without DeepSpeed"
        return _with(plan, quickest).adding(notes=[f"{note}: {_parts(work, quickest)}."])
    # If the check is skipped, the job runs with the most sparing choice.
    message = f"no ZeRO stage fits. At stage 3{_OFFLOADING[choices[-1].offload]}, {_parts(work, choices[-1])}."
    return _with(plan, choices[-1]).with_error(message, work.advice(choices), "zero")


def _by_speed(offload: Offload) -> tuple[Sharding, ...]:
    """Stage 0 is left out: it shards nothing, and its 16-bit optimizer goes through the weights one at a time."""
    return (_PLAIN, *(choice for choice in choices_with(offload) if choice.stage))


def _with(plan: Plan, choice: Sharding) -> Plan:
    return plan.model_copy(update={"zero": choice.stage, "offload": choice.offload})


def _with_doubts(plan: Plan, work: Workload, choice: Sharding, has_other_types: bool) -> Plan:
    stage = choice.stage or 0
    if stage < LOWEST_STAGE[choice.offload]:
        return plan  # The next step refuses it.
    if not work.fits(choice):
        message = f"{choice.flags} may run out of memory: {_parts(work, choice)}."
        return plan.with_warning(message, work.advice((choice,)), "zero")
    lowest = work.lowest(_by_speed(choice.offload))
    if has_other_types or not (lowest and work.shape.layers and (lowest.stage or 0) < stage):
        return plan
    where = f"At stage {lowest.stage}" if lowest.stage else "Without DeepSpeed"
    message = f"{choice.flags} is more than this job needs. {where}, {_parts(work, lowest)}."
    flags = lowest.flags if lowest.stage else "--zero auto"
    off = " --offload none" if lowest.offload == "none" and choice.offload != "none" else ""
    return plan.with_warning(message, f"Try {flags}{off}: lower stages communicate less.", "zero")


def _parts(work: Workload, choice: Sharding) -> str:
    need, hardware = work.need(choice), work.hardware
    text = (
        f"each GPU needs about {need.likely / GIB:,.1f} GiB (weights {(need.weights + need.buffers) / GIB:,.1f}, "
        f"gradients {need.gradients / GIB:,.1f}, optimizer {need.optimizer / GIB:,.1f}, activations "
        f"{need.likely_activations / GIB:,.1f} for {work.batch} x {work.length} tokens), and {hardware.name} has "
        f"{hardware.gpu_memory_gb * (1 - HEADROOM):,.1f} a GPU after {HEADROOM:.0%} headroom"
    )
    if need.offloaded or not work.fits_host(choice):
        text += f"; each host needs {work.host_need(choice) / GIB:,.0f} GiB of its own memory"
        text += f" and has {hardware.host_memory_gb * (1 - HEADROOM):,.0f}" if hardware.host_memory_gb else ""
    return text
