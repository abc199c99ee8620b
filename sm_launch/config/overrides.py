"""What gives way in a preset when a higher layer says the same thing in other words, or shrinks the job."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from sm_launch.config.preset_files import PRESET, Layer
from sm_launch.spec import ScaleLr

_LENGTHS = ("max_tokens", "max_steps", "num_train_epochs")
_WARM_UPS = ("warmup_tokens", "warmup_steps", "warmup_ratio")
_RIVALS = (_LENGTHS, _WARM_UPS, ("fp16", "bf16"))
# An option that is a part of another.
_PARTS = {"warmup_tokens": "max_tokens", "freeze_below": "num_layers"}
_AS_RATIO = ", as the same share of the run"


def give_way(job: Layer, higher: Mapping[str, Any]) -> None:
    """Called before ``higher`` is laid over the job."""
    options, given = _mapping(job.values, "hyperparameters"), _mapping(higher, "hyperparameters")
    chosen = {key for key, value in given.items() if str(value).lower() not in ("none", "false", "-1")}
    _keep_shares(job, options, given, chosen)
    for group in _RIVALS:
        if chosen.intersection(group):
            _drop(job, "hyperparameters", set(group) - set(given))
    if "warmup_tokens" in given and job.origins.get("hyperparameters.warmup_ratio", "").endswith(_AS_RATIO):
        _drop(job, "hyperparameters", {"warmup_ratio"})
    if "lr_scheduler_type" in chosen and given["lr_scheduler_type"] != "cosine" and not job.values.get("script"):
        _drop(job, "hyperparameters", {"min_lr_ratio"})
    _drop(job, "inputs", chosen)
    _drop(job, "hyperparameters", {key for key, place in _mapping(higher, "inputs").items() if place})

    scale = _mapping(higher, "scale_lr")
    if any(scale.get(key) for key in ("base_lr", "base_batch", "rule")):
        # From any lower layer, since a rate that is left outranks scale_lr.
        names = {**_mapping(job.values, "scale_lr"), **scale}
        for key in (names.get("lr_key") or ScaleLr.model_fields["lr_key"].default, names.get("min_lr_key")):
            options.pop(str(key), None)
            job.origins.pop(f"hyperparameters.{key}", None)


def _keep_shares(job: Layer, options: dict[str, Any], given: Mapping[str, Any], chosen: set[str]) -> None:
    for part, whole in _PARTS.items():
        origin = job.origins.get(f"hyperparameters.{part}", "")
        size, total = _number(options.get(part)), _number(options.get(whole))
        if part in given or not (origin.startswith(PRESET) and 0 < size < total):
            continue
        if 0 < _number(given.get(whole)) <= size:
            options[part] = str(int(size / total * _number(given[whole])))
            job.origins[f"hyperparameters.{part}"] = f"{origin}, as the same share of {whole}"
        elif whole in _LENGTHS and whole not in chosen and (whole in given or chosen.intersection(_LENGTHS)):
            # How many tokens that run has is not known here.
            _drop(job, "hyperparameters", {part})
            options["warmup_ratio"] = f"{size / total:.6g}"
            job.origins["hyperparameters.warmup_ratio"] = origin + _AS_RATIO


def _drop(job: Layer, key: str, names: set[str]) -> None:
    for name in names:
        if job.origins.get(f"{key}.{name}", "").startswith(PRESET):
            _mapping(job.values, key).pop(name, None)
            del job.origins[f"{key}.{name}"]


def _mapping(values: Mapping[str, Any], key: str) -> dict[str, Any]:
    value = values.get(key)
    return value if isinstance(value, dict) else {}


def _number(value: Any) -> float:
    try:
        return float(value) if math.isfinite(float(value)) else 0
    except (TypeError, ValueError, OverflowError):
        return 0
