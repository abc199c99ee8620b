"""Decide whether a model gets the fast path."""

from __future__ import annotations

import transformers
from transformers import PretrainedConfig, PreTrainedModel, TrainingArguments

from sm_launch.entry_points.hf.fast.verdict import Verdict
from sm_launch.entry_points.hf.model.families import ENCODERS, is_decoder
from sm_launch.entry_points.hf.releases import FAST_PATH_SINCE, release
from sm_launch.entry_points.hf.usage_error import UsageError


def verdict(model: PreTrainedModel, head: str, mode: str, args: TrainingArguments, static_shapes: bool) -> Verdict:
    if mode == "off":
        return Verdict("--fast_path is off")
    found = Verdict(_known_obstacle(model.config, args, static_shapes))
    if not found.obstacle:
        from sm_launch.entry_points.hf.fast import twin_check  # It cannot be imported on an old torch.

        found = twin_check.verdict(model, head, args.device)
    if found.obstacle and mode == "on":
        raise UsageError(f"--fast_path on cannot be met: {found.obstacle}. Use --fast_path auto to train without it.")
    return found


def _known_obstacle(config: PretrainedConfig, args: TrainingArguments, static_shapes: bool) -> str | None:
    if static_shapes:
        return "the compiler needs fixed shapes"
    if release(transformers.__version__) < FAST_PATH_SINCE:
        return f"it needs Transformers 4.49 or later, and this is {transformers.__version__}"
    if not (config.model_type in ENCODERS or is_decoder(config)):
        return f"it serves decoders and {', '.join(ENCODERS)}, and this model is {config.model_type}"
    if args.neftune_noise_alpha:  # It acts only in training, so the twin cannot show it.
        return "NEFTune scales its noise by the padded length"
    return None
