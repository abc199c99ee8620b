"""The pretrained model that a job starts from."""

import re
from dataclasses import dataclass

from sm_launch.analysis.program import Program, text_of
from sm_launch.plan import MODEL_CHANNEL, Plan
from sm_launch.planning.workload import GivenOptions

# The options by which scripts that use Transformers usually take their model.
MODEL_OPTIONS = ("model_name_or_path", "pretrained_model_name_or_path", "model_id", "model_name", "model")
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class NamedModel:
    name: str
    # This is a local path or a place in S3, or None for a model on the hub.
    place: str | None
    # A script may do anything with a name, so only the built-in trainer is sure to load it.
    is_sure: bool


def named_model(plan: Plan, program: Program | None) -> NamedModel | None:
    options = GivenOptions(plan.options)
    if plan.task:
        name = options.text("model")
        return NamedModel(name, plan.channels.get(MODEL_CHANNEL), is_sure=True) if name else None
    if not (program and (calls := program.calls("from_pretrained"))):
        return None
    written = (text_of(call.args[0]) or "" for call in calls if call.args)
    for name in (*map(options.text, MODEL_OPTIONS), *written):
        if _HUB_NAME.fullmatch(name) and not (program.root / name).exists():
            return NamedModel(name, None, is_sure=False)
    return None
