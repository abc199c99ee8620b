"""The packages that some of the trainer's options need. Standard library only."""

from __future__ import annotations

from typing import Mapping

from sm_launch.entry_points.hf.releases import release

LORA_SINCE = (4, 49, 0)


def modules(options: Mapping[str, object]) -> list[str]:
    """What a rehearsal's interpreter has to be able to import. The options are as typed."""
    needs = {"peft": wants_lora, "pytorch_optimizer": wants_lamb, "mlperf_logging": has_target}
    needs["bitsandbytes"] = wants_quantization
    return [name for name, wanted in needs.items() if wanted(options)] + trackers(options)


def requirements(options: Mapping[str, object], torch_version: str) -> list[str]:
    torch, lines = release(torch_version), []
    if wants_lora(options) and torch >= (2, 0):  # Older images keep a Transformers on which LoRA is refused.
        # From torch 2.9 on a job has Transformers 5, for which peft 0.17 is too old.
        lines.append("peft==0.18.1" if torch >= (2, 9) else "peft==0.17.1")
    if wants_quantization(options) and not quantization_obstacle(torch_version):
        lines.append("bitsandbytes==0.49.2")  # It is built for every CUDA from 11.8 to 13.0, and for a CPU.
    if wants_lamb(options):  # Release 4.1.0 would make pip replace a torch before 2.1.
        lines.append("pytorch-optimizer==4.1.0" if torch >= (2, 1) else "pytorch-optimizer==2.12.0")
    if has_target(options):
        lines.append("mlperf-logging==4.1.68")
    # pip keeps the image's own MLflow, and finds the newest wandb for its Python.
    lines += ("wandb<=0.32.0" if name == "wandb" else name for name in trackers(options))
    return lines


def trackers(options: Mapping[str, object]) -> list[str]:
    named = str(options.get("report_to", options.get("report-to")))
    return [name for name in ("mlflow", "wandb") if name in named]


def wants_lora(options: Mapping[str, object]) -> bool:
    try:
        return float(str(options.get("lora_r", options.get("lora-r")))) > 0
    except ValueError:  # It is absent, or the trainer's parser will say what is wrong with it.
        return False


def wants_quantization(options: Mapping[str, object]) -> bool:
    return options.get("quantization") == "4bit"


def wants_lamb(options: Mapping[str, object]) -> bool:
    return options.get("optim") == "lamb"


def has_target(options: Mapping[str, object]) -> bool:
    typed = {name.replace("-", "_") for name, value in options.items() if value not in (None, "None")}
    return "target_mlm_accuracy" in typed


def quantization_obstacle(torch_version: str) -> str | None:
    if release(torch_version) >= (2, 3):
        return None
    return f"--quantization needs torch 2.3 or later, and this job has {torch_version}"


def lora_obstacle(transformers_version: str) -> str | None:
    if release(transformers_version) >= LORA_SINCE:
        return None
    return f"--lora_r needs Transformers 4.49 or later, and this job has {transformers_version}"
