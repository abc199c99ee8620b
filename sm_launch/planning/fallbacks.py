"""``--instance A,B,C``: one plan that holds, and trains the same model, on whichever type SageMaker has free."""

import dataclasses

from sm_launch.catalog import prices
from sm_launch.catalog.images import instance_named
from sm_launch.entry_points.shared.instances import FIRST_WITH_BF16
from sm_launch.entry_points.shared.wording import plural
from sm_launch.errors import Finding
from sm_launch.plan import Fallback, Plan
from sm_launch.planning.builtin_trainer import installs_liger
from sm_launch.planning.resolve import resolve
from sm_launch.planning.survey import Purpose, Survey, may_ask_aws
from sm_launch.planning.workload import GivenOptions
from sm_launch.spec import JobSpec, Origin

_OFFLOADS = ("none", "optimizer", "all")


def resolve_all(spec: JobSpec, survey: Survey, purpose: Purpose) -> Plan:
    """The first type's plan, with the others as its fallbacks, and with every type's findings."""
    first = resolve(spec, survey)
    if not first.instance or len(spec.instances) < 2:
        return first
    if findings := _of_list(spec):
        return first.adding(findings=findings)
    jobs, online = [(spec, survey)], may_ask_aws(purpose, first.traits)
    # Such a process takes every GPU that it sees, whatever the number of workers.
    takes_all = first.one_process is not None and first.one_process.cause in ("spreads", "spawns", "asked")
    for name in spec.instances[1:]:
        hardware, nodes = instance_named(name), first.nodes
        if hardware.gpus != first.gpus and (takes_all or not first.procs):
            nodes, rest = divmod(first.nodes * first.gpus, hardware.gpus)
            if rest or takes_all or spec.smtc:
                fewer = "" if takes_all else f", or add --procs {min(first.gpus, hardware.gpus)}"
                return first.with_error(
                    f"{hardware.name} cannot stand in for {first.nodes} x {first.instance}: with "
                    f"{plural(hardware.gpus, 'GPU')} a host in place of {first.gpus}, the global batch would change.",
                    f"Name types with the same number of GPUs{fewer}.",
                )
        # The whole list stays, since the image has to suit all of it.
        other = spec.model_copy(update={"instance": ",".join(dict.fromkeys([name, *spec.instances])), "nodes": nodes})
        # Hosts that a flag asks for would all be rehearsed.
        other._origins = {**spec._origins, "nodes": Origin("default", f"to stand in for {first.instance}")}
        price = prices.find(hardware.name, first.region, "training", online)
        jobs.append((other, dataclasses.replace(survey, price=price)))
    # The precision and the kernels come first, since the stage that a type needs depends on them.
    options, notes, refused = _shared_options([resolve(*job) for job in jobs])
    shared: dict[str, object] = {"hyperparameters": {**spec.hyperparameters, **options}}
    plans = alone = [resolve(each.model_copy(update=shared), surveyed) for each, surveyed in jobs]
    if len({(plan.zero, plan.offload) for plan in alone}) > 1:
        stage, offload = max(plan.zero or 0 for plan in alone), max((p.offload for p in alone), key=_OFFLOADS.index)
        shared.update(zero=str(stage), offload=offload)
        notes.append(f"Every instance type gets ZeRO stage {stage}, which the smallest needs.")
        plans = [resolve(each.model_copy(update=shared), surveyed) for each, surveyed in jobs]
    limit = {"max_run": min(plan.sagemaker.max_run for plan in plans)}
    if waits := [plan.sagemaker.max_pending for plan in plans if plan.sagemaker.max_pending]:
        limit["max_pending"] = max(waits)
    others = tuple(Fallback(instance=str(each.instance), nodes=each.nodes, price=each.price) for each in plans[1:])
    plan = plans[0].model_copy(update={"fallbacks": others, "sagemaker": plans[0].sagemaker.model_copy(update=limit)})
    # That no stage fits a type is an error only while the stage is not named.
    found = [*(error for each in alone for error in each.errors), *(f for each in plans for f in each.findings)]
    return plan.adding(notes=notes).with_findings([*refused, *found])


def _of_list(spec: JobSpec) -> list[Finding]:
    types, faults = [instance_named(name) for name in spec.instances], {}
    if spec.spot:
        faults["SageMaker takes no list of instance types for spot"] = "Name one type, or drop --spot."
    if spec.smddp:
        faults["SMDDP is set up for one instance type"] = "Name one type, or drop --smddp."
    if len(set(types)) < len(types):
        faults["an instance type is named twice"] = "Name each once."
    if len({bool(each.gpus) for each in types}) > 1:
        faults["types with and without GPUs cannot share an image"] = "Name only one kind."
    return [Finding("error", f"{fault}{spec._where('instance')}.", fix) for fault, fix in faults.items()]


def _shared_options(plans: list[Plan]) -> tuple[dict[str, str], list[str], list[Finding]]:
    """The options that keep newer GPUs to what the oldest can do, a note on each, and what stands in their way."""
    gpus = [plan.hardware.gpu for plan in plans if plan.hardware and plan.hardware.gpu]
    older, given = [gpu.name for gpu in gpus if gpu.capability < FIRST_WITH_BF16], GivenOptions(plans[0].options)
    options, notes, refused = {}, [], []
    if 0 < len(older) < len(gpus) and not (given.text("fp16") or given.text("bf16")):
        if plans[0].task:
            options["fp16"] = "true"
            notes.append(f"Every instance type trains in fp16, since the {older[0]} has no bf16.")
        else:
            notes.append(f"The {older[0]} has no bf16, so a script that chooses its precision by the GPU will vary.")
    if older and any(map(installs_liger, plans)):
        if given.is_on("use_liger_kernel"):
            message = f"use_liger_kernel is on, and the {older[0]} cannot run those kernels, so the types would differ."
            refused.append(Finding("error", message, "Drop that option, or name only newer GPUs."))
        else:
            options["use_liger_kernel"] = "false"
            notes.append(f"No instance type uses Liger's kernels, since the {older[0]} cannot run them.")
    return options, notes, refused
