"""Decide whether a model gets the fast path."""

from __future__ import annotations

import transformers
from transformers import PretrainedConfig, PreTrainedModel, TrainingArguments

from sm_launch.entry_points.hf.model.families import FAMILIES
from sm_launch.entry_points.hf.releases import FAST_PATH_SINCE, release
from sm_launch.entry_points.hf.usage_error import UsageError


def obstacle(model: PreTrainedModel, head: str, mode: str, args: TrainingArguments, static_shapes: bool) -> str | None:
    """The reason why `model` stays on the stock path, if there is one."""
    if mode == "off":
        return "--fast_path is off"
    reason = _known_obstacle(model.config, args, static_shapes)
    if not reason:
        from sm_launch.entry_points.hf.fast import twin_check  # It cannot be imported on an old torch.

        reason = twin_check.difference(model, head, args.device)
    if reason and mode == "on":
        raise UsageError(f"--fast_path on cannot be met: {reason}. Use --fast_path auto to train without it.")
    return reason


def _known_obstacle(config: PretrainedConfig, args: TrainingArguments, static_shapes: bool) -> str | None:
    if static_shapes:
        return "the compiler needs fixed shapes"
    if release(transformers.__version__) < FAST_PATH_SINCE:
        return f"it needs Transformers 4.49 or later, and this is {transformers.__version__}"
    if config.model_type not in FAMILIES:
        return f"it knows {', '.join(FAMILIES)}, and this model is {config.model_type}"
    # These act only in training, so the twin cannot show them.
    if args.neftune_noise_alpha:
        return "NEFTune scales its noise by the padded length"
    if getattr(config, "layerdrop", 0):
        return "it does not drop layers at random"
    return None
