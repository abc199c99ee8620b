"""Which ZeRO stage a job gets, and whether the memory estimate agrees with one that was named."""

from sm_launch.errors import refusal
from sm_launch.plan import Plan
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

_OFFLOADING = {"none": "", "optimizer": " with the optimizer offloaded", "all": " with everything offloaded"}


def apply(plan: Plan, spec: JobSpec, survey: Survey) -> Plan:
    offload, work = spec.offload or "none", workload_of(plan, survey.model_shape)
    if spec.zero is None and offload != "none":
        raise refusal(f"offload: {offload}{spec._where('offload')} needs a ZeRO stage.", "Add --zero, or drop it.")
    if spec.zero != "auto":
        choice = Sharding(None if spec.zero is None else int(spec.zero), offload)
        plan = _with(plan, choice)
        return _with_doubts(plan, work, choice) if work and spec.zero else plan
    what = f"zero: auto{spec._where('zero')}"
    if spec.script:
        raise refusal(f"{what} cannot tell the size of a script's model.", "Name a stage: --zero 0, 1, 2 or 3.")
    if not uses_gpus(plan):
        note = "ZeRO stage 0: without a GPU instance there is nothing to fit. Name another with --zero."
        return _with(plan, Sharding(0)).adding(notes=[note])
    if not (work and work.shape.layers):
        raise refusal(
            f"{what} needs the shape of {plan.options.get('model')}, which is not known here.",
            "Name a stage with --zero 0..3, or fetch its config.json: hf download MODEL config.json.",
        )
    choices = choices_with(offload)
    if lowest := work.lowest(choices):
        note = (
            f"ZeRO stage {lowest.stage}{_OFFLOADING[lowest.offload]} is the lowest that fits: {_parts(work, lowest)}."
        )
        return _with(plan, lowest).adding(notes=[note])
    # If the check is skipped, the job runs with the most sparing choice.
    message = f"no ZeRO stage fits. At stage 3{_OFFLOADING[choices[-1].offload]}, {_parts(work, choices[-1])}."
    return _with(plan, choices[-1]).with_error(message, work.advice(choices), "zero")


def _with(plan: Plan, choice: Sharding) -> Plan:
    return plan.model_copy(update={"zero": choice.stage, "offload": choice.offload})


def _with_doubts(plan: Plan, work: Workload, choice: Sharding) -> Plan:
    stage = choice.stage or 0
    if stage < LOWEST_STAGE[choice.offload]:
        return plan  # The next step refuses it.
    if not work.fits(choice):
        message = f"{choice.flags} may run out of memory: {_parts(work, choice)}."
        return plan.with_warning(message, work.advice((choice,)), "zero")
    lowest = work.lowest(choices_with(choice.offload))
    if not (lowest and work.shape.layers and (lowest.stage or 0) < stage):
        return plan
    message = f"{choice.flags} is more than this job needs. At stage {lowest.stage}, {_parts(work, lowest)}."
    off = " --offload none" if lowest.offload == "none" and choice.offload != "none" else ""
    return plan.with_warning(message, f"Try {lowest.flags}{off}: lower stages communicate less.", "zero")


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
