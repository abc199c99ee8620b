"""The packages that some of the trainer's options need. Standard library only."""

from __future__ import annotations

from typing import Any, Mapping

from sm_launch.entry_points.hf.releases import release

LORA_SINCE = (4, 49, 0)


def modules(options: Mapping[str, Any]) -> list[str]:
    """What a rehearsal's interpreter has to be able to import. The options are as typed."""
    needs = {"peft": wants_lora, "pytorch_optimizer": wants_lamb, "mlperf_logging": has_target}
    return [name for name, wanted in needs.items() if wanted(options)]


def requirements(options: Mapping[str, Any], torch_version: str) -> list[str]:
    torch, lines = release(torch_version), []
    if wants_lora(options) and torch >= (2, 0):  # older images keep a Transformers on which LoRA is refused
        lines.append("peft==0.17.1")
    if wants_lamb(options):  # the newer one would replace an older torch
        lines.append("pytorch-optimizer==4.1.0" if torch >= (2, 1) else "pytorch-optimizer==2.12.0")
    if has_target(options):
        lines.append("mlperf-logging==4.1.68")
    return lines


def wants_lora(options: Mapping[str, Any]) -> bool:
    try:
        return float(options.get("lora_r", options.get("lora-r")) or 0) > 0
    except (TypeError, ValueError):  # the trainer's parser says what is wrong with it
        return False


def wants_lamb(options: Mapping[str, Any]) -> bool:
    return options.get("optim") == "lamb"


def has_target(options: Mapping[str, Any]) -> bool:
    return any(
        name.replace("-", "_") == "target_mlm_accuracy" and options[name] not in (None, "None") for name in options
    )


def lora_obstacle(transformers_version: str) -> str | None:
    if release(transformers_version) >= LORA_SINCE:
        return None
    return f"--lora_r needs Transformers 4.49 or later, and this job has {transformers_version}"
