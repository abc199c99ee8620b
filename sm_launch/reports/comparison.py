"""Whether the scores of some runs mean the same, and which of them to rank by."""

from collections.abc import Sequence
from typing import NamedTuple

from sm_launch.entry_points.shared.tasks import TASKS
from sm_launch.plan import Plan
from sm_launch.reports.measures import Measures, Metric

# In the order of preference for a script, whose task is not known.
NAMES: dict[Metric, str] = {"f1": "F1", "accuracy": "accuracy", "loss": "validation loss"}

# For runs that left no record of their evaluation: the options, ours and those of Hugging Face's example scripts, that
# choose the validation data, a sample of it, and what a loss on it means.
_DATA = (
    *("text_column", "label_column", "prompt_column", "completion_column", "minus_one", "max_eval_examples"),
    *("dataset_name", "dataset_config_name", "task_name", "validation_file", "validation_split_percentage"),
    "max_eval_samples",
)
_SAMPLE = "seed", "data_seed"
_TOKENIZER = "model", "model_name", "model_name_or_path", "tokenizer_name"
_LOSS = "max_seq_length", "block_size", "mlm_probability", "max_predictions_per_seq"
_VALIDATION_CHANNELS = "validation", "val", "valid", "dev", "eval"


class Scored(NamedTuple):
    plan: Plan
    measures: Measures


def metric_for(runs: Sequence[Scored]) -> Metric:
    """The metric that all were told to pick their best model by, or else the task's own."""
    shared = [name for name in NAMES if all(name in run.measures.scores for run in runs)]
    asked = {str(_option(run.plan, "metric_for_best_model")).removeprefix("eval_") for run in runs}
    for name in shared:
        if asked == {name}:
            return name
    if task := TASKS.get(runs[0].plan.task or ""):
        return task.ranked_by
    return shared[0] if shared else "loss"


def obstacle(runs: Sequence[Scored]) -> str | None:
    """Why the runs cannot be ranked."""
    plans, evaluations = [run.plan for run in runs], [run.measures.evaluation for run in runs]
    if len(kinds := sorted({plan.task or plan.script for plan in plans})) > 1:
        return f"they are of different tasks or scripts ({', '.join(kinds)})"
    task, metric = TASKS.get(plans[0].task or ""), metric_for(runs)
    if not all(metric in run.measures.scores for run in runs):
        return f"not all of them give their {NAMES[metric]}"
    # A language model's accuracy is counted over tokens, as its loss is.
    by_token = not task.has_labels if task else metric == "loss"
    other_data = "they were scored on different validation data"
    if recorded := [each for each in evaluations if each]:
        if len({each.examples for each in recorded}) > 1:
            return f"{other_data}. Give all the same file with --data validation=FILE, or the same --hp data_seed=N"
        if by_token and len({each.tokens for each in recorded}) > 1:
            return "they were scored on different tokens, for their tokenizers, templates, lengths or masks differ"
        if metric == "loss" and len({frozenset(each.labels) for each in recorded}) > 1:
            return "their losses are over different sets of labels"
        if len(recorded) == len(runs):
            return None
    is_held_out = not any(name in plans[0].channels for name in _VALIDATION_CHANNELS)
    if len({_validation_data(plan) for plan in plans}) > 1:
        return other_data
    if recorded and is_held_out:
        return "not all of them have recorded which examples they held out"
    if name := _differing(plans, _DATA + _SAMPLE if task and is_held_out else _DATA):
        return f"{other_data}, as {name} differs"
    if by_token and (name := _differing(plans, _TOKENIZER + _LOSS)):
        return f"their losses may be over different tokens, as {name} differs"
    # The stock Trainer smooths its validation loss too, and the built-in one does not.
    if metric == "loss" and not task and _differing(plans, ["label_smoothing_factor"]):
        return "their losses are smoothed differently"
    return None


def _validation_data(plan: Plan) -> frozenset[str]:
    """Without a channel of its own, the validation data may be taken from any of the others."""
    own = [place for name, place in plan.channels.items() if name in _VALIDATION_CHANNELS]
    others = [place for name, place in plan.channels.items() if name not in plan.inputs.values() and name != "model"]
    return frozenset(own or others)


def _differing(plans: Sequence[Plan], options: Sequence[str]) -> str | None:
    return next((name for name in options if len({_option(plan, name) for plan in plans}) > 1), None)


def _option(plan: Plan, name: str) -> object:
    """A model in a folder or in S3 comes as a channel."""
    if name in plan.channels:
        return plan.channels[name]
    return plan.options.get(name, plan.options.get(name.replace("_", "-")))
