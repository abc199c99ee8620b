"""``--input``: a file that is staged on every host as a channel of its own, and whose path is an option's value."""

from __future__ import annotations

import posixpath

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
    return plan.adding(options=paths, inputs={option: input_channel(option) for option in paths})
