"""``--input``: a file that is staged on every host as a channel of its own, and whose path is an option's value."""

import posixpath

from sm_launch.entry_points.hf.options.extra_packages import has_target
from sm_launch.entry_points.manifest import DATA_ROOT, input_channel
from sm_launch.plan import Plan
from sm_launch.planning.survey import Survey
from sm_launch.spec import JobSpec


def apply(plan: Plan, spec: JobSpec, survey: Survey) -> Plan:
    paths = {}
    for option, name in survey.input_names.items():
        channel, what = input_channel(option), f"the input {option}{spec._where(f'inputs.{option}')}"
        paths[option] = posixpath.join(DATA_ROOT, channel, name).rstrip("/")
        if spec.hyperparameters.get(option) is not None:
            message = f"{what} is a hyperparameter too{spec._where(f'hyperparameters.{option}')}."
            plan = plan.with_error(message, "Drop one of them, or set it to null.")
        if spec.data.get(channel):
            plan = plan.with_error(f"{what} needs the channel {channel}, which holds data.", "Rename that.")
        if spec.input_mode == "Pipe":
            plan = plan.with_error(f"{what} is a file, and input_mode is Pipe.", "Set it to File.")
    # A throughput run measures only speed, which does not depend on the starting weights.
    if _lacks_checkpoint(plan, spec) and not spec.throughput_run:
        plan = plan.with_warning(
            f"the input checkpoint{spec._where('inputs.checkpoint')} is not given, so training starts from "
            f"{plan.options['model']}, and its time to the target compares with no run from a phase-1 checkpoint.",
            "Add --input checkpoint=PATH, or --set inputs.checkpoint=null if that is meant.",
            "options",
        )
    return plan.adding(options=paths, inputs={option: input_channel(option) for option in paths})


def _lacks_checkpoint(plan: Plan, spec: JobSpec) -> bool:
    """A preset with a target asks for starting weights by naming that input without a path."""
    is_asked = "checkpoint" in spec.inputs and spec._is_from_preset("inputs.checkpoint")
    is_given = spec.inputs.get("checkpoint") or plan.options.get("checkpoint")
    return bool(plan.task) and is_asked and not is_given and has_target(plan.options)
