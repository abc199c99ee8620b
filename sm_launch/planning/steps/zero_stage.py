"""Which ZeRO stage a job gets, and whether the memory estimate agrees with one that was named."""

from __future__ import annotations

from collections.abc import Iterator

from sm_launch.errors import Finding, refusal
from sm_launch.plan import Plan
from sm_launch.planning.survey import Survey
from sm_launch.planning.workload import GIB, HEADROOM, Choice, Workload, as_flags, choices_with, uses_gpus, workload_of
from sm_launch.spec import JobSpec


def apply(plan: Plan, spec: JobSpec, survey: Survey) -> Plan:
    offload, work = spec.offload or "none", workload_of(plan, survey.model_shape)
    if spec.zero is None and offload != "none":
        raise refusal(f"offload: {offload}{spec._where('offload')} needs a ZeRO stage.", "Add --zero, or drop it.")
    if spec.zero != "auto":
        choice = None if spec.zero is None else int(spec.zero), offload
        plan = _with(plan, choice)
        return plan.adding(findings=list(_doubts(work, choice))) if work and spec.zero else plan
    what = f"zero: auto{spec._where('zero')}"
    if spec.script:
        raise refusal(f"{what} cannot tell the size of a script's model.", "Name a stage: --zero 0, 1, 2 or 3.")
    if not uses_gpus(plan):
        note = "ZeRO stage 0: without a GPU instance there is nothing to fit. Name another with --zero."
        return _with(plan, (0, "none")).adding(notes=[note])
    if not (work and work.shape.layers):
        raise refusal(
            f"{what} needs the shape of {plan.options.get('model')}, which is not known here.",
            "Name a stage with --zero 0..3, or fetch its config.json: hf download MODEL config.json.",
        )
    choices = choices_with(offload)
    if lowest := work.lowest(choices):
        note = f"ZeRO stage {lowest[0]}{_offloading(lowest)} is the lowest that fits: {_parts(work, lowest)}."
        return _with(plan, lowest).adding(notes=[note])
    # If the check is skipped, the job runs with the most sparing choice.
    message = f"no ZeRO stage fits. At stage 3{_offloading(choices[-1])}, {_parts(work, choices[-1])}."
    return _with(plan, choices[-1]).adding(findings=[Finding("error", message, advice(work, choices), "zero")])


def advice(work: Workload, choices: tuple[Choice, ...], with_zero: bool = True) -> str:
    """What to type so that a job fits, when none of these choices does."""
    other = work.lowest(choices_with("all")) if with_zero else None
    ways = [*([as_flags(other)] if other else []), *work.remedies(choices)]
    if with_zero and not ways:
        sparing = work.but(batch=1, checkpointing=True)
        small = "--zero 3 --hp gradient_checkpointing=true --hp per_device_train_batch_size=1"
        more = [""] if sparing.fits((3, "none")) else sparing.remedies(((3, "none"),))
        ways = [f"{small} {flags}".strip() for flags in more[-1:]]
    return f"Try {', or '.join(ways)}." if ways else "Choose a smaller model or a shorter max_seq_length."


def _with(plan: Plan, choice: Choice) -> Plan:
    return plan.model_copy(update={"zero": choice[0], "offload": choice[1]})


def _doubts(work: Workload, choice: Choice) -> Iterator[Finding]:
    if (choice[1] == "all" and choice[0] != 3) or (choice[1] != "none" and not choice[0]):
        return  # the next step refuses it
    choices = choices_with(choice[1])
    lowest = work.lowest(choices)
    if not work.fits(choice):
        message = f"{as_flags(choice)} may run out of memory: {_parts(work, choice)}."
        yield Finding("warning", message, advice(work, (choice,)), "zero")
    elif lowest and work.shape.layers and (lowest[0] or 0) < (choice[0] or 0):
        message = f"{as_flags(choice)} is more than this job needs. At stage {lowest[0]}, {_parts(work, lowest)}."
        off = " --offload none" * (lowest[1] == "none" != choice[1])
        yield Finding("warning", message, f"Try {as_flags(lowest)}{off}: lower stages communicate less.", "zero")


def _offloading(choice: Choice) -> str:
    return {"none": "", "optimizer": " with the optimizer offloaded", "all": " with everything offloaded"}[choice[1]]


def _parts(work: Workload, choice: Choice) -> str:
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
