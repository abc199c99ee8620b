"""The plan of a job as ``rehearse`` runs it: checked at full size, and then made small."""

import dataclasses
from pathlib import Path

from sm_launch import names
from sm_launch.catalog.model_shapes import config_of
from sm_launch.checks.review import review
from sm_launch.console import Console
from sm_launch.entry_points.shared.tasks import TASKS
from sm_launch.entry_points.worker import small_models
from sm_launch.plan import MODEL_CHANNEL, Plan
from sm_launch.planning.draft import downloaded, draft
from sm_launch.planning.workload import GivenOptions
from sm_launch.redaction import from_shell
from sm_launch.rehearsing import channel_samples, offline_model
from sm_launch.spec import JobSpec, Origin
from sm_launch.traits import REHEARSED_ON

STEPS = 10
_EXAMPLES, _EVALUATED, _BATCH = 512, 8, 2
# These set a run's length in other units than steps.
_LENGTHS = ("num_train_epochs", "max_tokens", "warmup_tokens", "max_samples_termination", "start_warmup_step")
_MOST = {
    "gradient_accumulation_steps": 2,
    "num_layers": small_models.LAYERS,
    "inner_size": small_models.INNER,
    "freeze_below": small_models.LAYERS - 1,
}
_WEIGHTS = ("checkpoint", "resume_from_checkpoint")


def checked(spec: JobSpec, console: Console) -> Plan:
    """The job at full size, as a rehearsal. It is refused for whatever ``check`` would refuse it for."""
    spec = spec.model_copy(update={"interrupt_after": None, "throughput_run": False})
    # The flags --nodes and --procs are the job's size here, and not the rehearsal's.
    is_one_host = spec.nodes == 1 and "nodes" not in spec._origins
    spec._origins = {key: Origin("--set", f"--{key}") for key in ("nodes", "procs")} | spec._origins
    faults = draft(spec).plan.errors
    job = draft(spec.model_copy(update={"backend": REHEARSED_ON}), "check")
    plan = review(dataclasses.replace(job, plan=job.plan.adding(findings=faults)), console).plan.unless_refused()
    from_shell(plan.secrets)
    assert plan.rehearsal
    hosts, workers = (1, min(plan.workers, 2)) if is_one_host else (2, 1)
    if plan.one_process:
        workers = 1
    if plan.rehearsal.is_single_process:
        hosts = workers = 1
    size = plan.rehearsal.model_copy(update={"hosts": hosts, "workers": workers, "has_time_limit": False})
    name = names.stamped("rehearse", names.new_stamp())
    # A model with random weights must never take the place of the user's.
    return downloaded(plan, job, console).model_copy(update={"name": name, "rehearsal": size, "output_dir": None})


def scale_down(plan: Plan, folder: Path, console: Console) -> tuple[Plan, list[str]]:
    """The small plan, whose samples of data are in ``folder``, and a sentence for each change."""
    hosts, workers = plan.running_size
    said = []
    if plan.has_full_size or plan.nodes * plan.workers > hosts * workers:
        said.append(f"{hosts} x {workers} workers on the CPU stand in for the job's {plan.nodes} x {plan.workers}.")
    if plan.trials and len(plan.trials.seeds) > 1:
        said.append(f"One trial runs, of {len(plan.trials.seeds)}.")
        plan = plan.model_copy(update={"trials": plan.trials.model_copy(update={"seeds": plan.trials.seeds[:1]})})
    if plan.trials:
        plan = plan.model_copy(update={"trials": plan.trials.model_copy(update={"clears_caches": False})})
    if plan.task:
        plan = _with_few_steps(plan, said)
        plan = _without_starting_weights(plan, said)
        plan = offline_model.if_needed(plan, folder / "offline-model", said)
    return channel_samples.take(plan, folder, said, console), said


def _with_few_steps(plan: Plan, said: list[str]) -> Plan:
    assert plan.task
    given = GivenOptions(plan.options)
    # A decoder's logits are most of the memory, and grow with the batch.
    batch = 1 if TASKS[plan.task].generates else min(given.number("per_device_train_batch_size") or _BATCH, _BATCH)
    ours = {
        "max_steps": STEPS,
        "max_examples": min(given.number("max_examples") or _EXAMPLES, _EXAMPLES),
        "max_eval_examples": _EVALUATED,
        "per_device_train_batch_size": batch,
        "per_device_eval_batch_size": batch,
    }
    said.append(
        f"The trainer takes {STEPS} steps with batches of {batch}, on the first {ours['max_examples']} examples at "
        f"most, and evaluates on {_EVALUATED}."
    )
    lowered = {name: most for name, most in _MOST.items() if given.number(name) > most}
    if given.number("hidden_size", "num_heads"):
        lowered.update(hidden_size=small_models.WIDTH, num_heads=small_models.HEADS)
    if lowered:
        said.append(f"It has {', '.join(f'{name}={value}' for name, value in lowered.items())}.")
    kept = {name: value for name, value in plan.options.items() if name.replace("-", "_") not in (*_LENGTHS, *ours)}
    return plan.model_copy(update={"options": kept}).adding(options={k: str(v) for k, v in (ours | lowered).items()})


def _without_starting_weights(plan: Plan, said: list[str]) -> Plan:
    given = GivenOptions(plan.options)
    config = config_of(given.text("model"), plan.channels.get(MODEL_CHANNEL))
    named = [name for name in _WEIGHTS if given.text(name)]
    if not named or (config and not small_models.smaller(config) and not given.is_on("from_scratch")):
        return plan
    said.append(f"The weights of --{named[0]} are not read, since they would not fit a smaller model.")
    inputs = {option: channel for option, channel in plan.inputs.items() if option not in named}
    unused = set(plan.inputs.values()) - set(inputs.values())
    options = {name: value for name, value in plan.options.items() if name.replace("-", "_") not in named}
    channels = {name: place for name, place in plan.channels.items() if name not in unused}
    return plan.model_copy(update={"options": options, "inputs": inputs, "channels": channels})
