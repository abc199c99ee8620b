"""Plans, as people read them."""

from __future__ import annotations

import shlex
from typing import Any

from sm_launch import costs
from sm_launch.bundle import packing
from sm_launch.plan import ChannelData, Plan

MOST_SHOWN = 400


def headline(plan: Plan, dry_run: bool) -> str:
    if plan.backend != "local":
        where = "Slurm" if plan.slurm else "SageMaker"
        return "Dry run: nothing was submitted. Drop --dry-run to submit." if dry_run else f"Submitting to {where}."
    missing = ["--instance TYPE"] * (not plan.instance) + ["--role ARN"] * (not plan.role)
    missing += ["--backend sagemaker"] * (plan.is_kept_local or not missing)
    variables = " ".join(flag.removeprefix("--").split()[0].upper() + "=..." for flag in missing)
    what = "a dry run of a rehearsal" if dry_run else "a rehearsal on this machine"
    return f"This is {what}: nothing was submitted. To submit, add {' and '.join(missing)} (make: {variables})."


def describe_plan(plan: Plan, contents: packing.Bundle, request: dict[str, Any] | None) -> str:
    arguments, inputs = shlex.join(plan.arguments), {channel: option for option, channel in plan.inputs.items()}
    rows = [
        ("job", plan.name),
        ("script", f"the built-in trainer ({plan.task})" if plan.task else f"{plan.script} in {plan.source_dir}"),
        ("arguments", arguments if len(arguments) <= MOST_SHOWN else arguments[:MOST_SHOWN] + " ..."),
        *(
            (f"input {inputs[name]}" if name in inputs else f"data {name}", place + _contents(plan.data.get(name)))
            for name, place in plan.channels.items()
        ),
        *(
            (f"data {name}", f"from the train channel's files{_contents(data)}")
            for name, data in plan.data.items()
            if name not in plan.channels
        ),
        ("environment", " ".join(f"{k}={shlex.quote(v)}" for k, v in plan.without_secrets().environment.items())),
        ("secrets", _secrets(plan)),
        ("bundle", f"{len(contents)} files, {packing.size(contents) / 1e6:.1f} MB, started by {plan.entry_point}"),
    ]
    if slurm := plan.slurm:
        each = f"{_count(slurm.gpus, 'GPU')} and {_count(plan.workers, 'worker')} each"
        named = [f"{key} {slurm.options[key]}" for key in ("partition", "account", "time") if key in slurm.options]
        rows.append(("Slurm", ", ".join([_count(plan.nodes, "node"), each, *named])))
        rows += [("image", slurm.image or ""), ("python", slurm.python)]
    elif instance := plan.hardware:
        gpus = f"{instance.gpus} x {instance.gpu.name}" if instance.gpu else "GPUs" if instance.gpus else "CPU"
        extras = ["spot"] * bool(plan.sagemaker.get("use_spot_instances")) + ["SMDDP"] * plan.smddp
        limit = f"at most {plan.sagemaker['max_run'] / 3600:.3g} h"
        size = f"{plan.nodes} x {plan.instance} ({gpus}), {_count(plan.workers, 'worker')} a host"
        rows += [
            ("SageMaker", ", ".join([size, *extras, limit])),
            ("cost", describe_cost(plan)),
            ("image", "" if "image_uri" in plan.sagemaker else str(plan.image)),
            ("image URI", request["AlgorithmSpecification"]["TrainingImage"] if request else ""),
            ("installs", " ".join(plan.requirements)),
            ("TensorBoard", _tensorboard(request or {})),
            ("role", plan.role or "none yet"),
        ]
    else:
        rows.append(("cost", "none on this machine" + "; the budget applies with --instance" * bool(plan.budget)))
    rows.append(("processes", describe_processes(plan)))
    if plan.rehearsal:
        hosts, workers = _count(plan.rehearsal.hosts, "host"), _count(plan.rehearsal.workers, "worker")
        rows.append(("rehearsal", f"{hosts}, {workers} each, " + ("on GPUs" if plan.rehearsal.gpus else "on the CPU")))
    return "\n".join([table(rows), *plan.notes, *map(str, plan.warnings)])


def describe_processes(plan: Plan) -> str:
    """Why a script is not started once a GPU, if it is not."""
    if not plan.one_process:
        return ""
    text = f"{plan.script} runs as one process a host"
    if plan.gpus > 1:
        text += f", which sees all {plan.gpus} GPUs"
    text += f": {plan.one_process.reason}. --procs N (procs=N) overrules that."
    if plan.rehearsal and plan.rehearsal.hosts > 1 and plan.is_ungrouped and plan.one_process.cause != "spawns":
        text += "\nThe hosts form no group: each runs the whole script by itself."
    return text


def describe_cost(plan: Plan) -> str:
    most = costs.ceiling(plan)
    if not plan.price or most is None:
        return f"not known: there is no price at hand for {plan.instance}" + f" in {plan.region}" * bool(plan.region)
    hourly = f"{costs.dollars(costs.cost(plan.price, plan.nodes, 3600))} an hour"
    hourly += f" ({plan.nodes} x ${plan.price.usd_per_hour:g})" * (plan.nodes > 1)
    hourly += " on demand, and less on spot" * bool(plan.sagemaker.get("use_spot_instances"))
    budget = f", within the budget of {costs.dollars(plan.budget)}" if plan.budget else ""
    return f"{hourly}; at most {costs.dollars(most)}{budget} ({plan.price.source})"


def describe_data(plan: Plan) -> str:
    """What a check found in the channels, without the rest of the plan."""
    return table([(f"data {name}", _contents(data).lstrip()) for name, data in plan.data.items()])


def _contents(data: ChannelData | None) -> str:
    """Lines to put under a channel's place."""
    if data is None:
        return ""
    counts = [_count(data.examples or 0, "example")]
    counts += [_count(data.labels, "label")] * bool(data.labels)
    counts += [f"{_count(data.dropped, 'row')} dropped"] * bool(data.dropped)
    lines = [", ".join(counts)] * (data.examples is not None) + list(data.notes)
    return "".join(f"\n{line}" for line in lines)


def _secrets(plan: Plan) -> str:
    source = "{} in Secrets Manager" if plan.backend == "sagemaker" else "this shell (on SageMaker, from {})"
    return "\n".join(f"{name} from {source.format(secret_id)}" for name, secret_id in plan.secrets.items())


def _tensorboard(request: dict[str, Any]) -> str:
    root = request.get("TensorBoardOutputConfig", {}).get("S3OutputPath")
    return f"{root.rstrip('/')}/{request['TrainingJobName']}/tensorboard-output" if root else ""


def table(rows: list[tuple[str, str]]) -> str:
    rows = [(label, text) for label, text in rows if text]
    width = max([12, *(len(label) for label, _ in rows)])
    return "\n".join(f"  {label:<{width}} " + text.replace("\n", "\n" + " " * (width + 3)) for label, text in rows)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + "s" * (number != 1)
