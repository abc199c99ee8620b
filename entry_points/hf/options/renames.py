"""Translate options between Transformers releases, so that one job file serves every image."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable

from sm_launch.entry_points.hf.usage_error import UsageError

if TYPE_CHECKING:
    from transformers import TrainingArguments

# The older name, the newer name, and their type.
RENAMED = (
    ("evaluation_strategy", "eval_strategy", "str"),
    ("no_cuda", "use_cpu", "bool"),
    ("per_gpu_train_batch_size", "per_device_train_batch_size", "int"),
    ("per_gpu_eval_batch_size", "per_device_eval_batch_size", "int"),
    ("gradient_checkpointing", "activation_checkpointing", "bool"),
    ("gradient_checkpointing_kwargs", "activation_checkpointing_kwargs", "dict"),
    ("xpu_backend", "ddp_backend", "str"),
    ("torchdynamo", "torch_compile_backend", "str"),
)
# Only some releases have these, and none changes the trained weights.
_DISPENSABLE = {
    "activation_checkpointing_kwargs": "dict",
    "average_tokens_across_devices": "bool",
    "dataloader_persistent_workers": "bool",
    "dataloader_prefetch_factor": "int",
    "ddp_timeout": "int",
    "eval_on_start": "bool",
    "fp16_backend": "str",
    "fp16_opt_level": "str",
    "half_precision_backend": "str",
    "include_inputs_for_metrics": "bool",
    "include_tokens_per_second": "bool",
    "jit_mode_eval": "bool",
    "overwrite_output_dir": "bool",
    "save_only_model": "bool",
    "save_safetensors": "bool",
    "use_legacy_prediction_loop": "bool",
    "use_mps_device": "bool",
}
# These are whole numbers in 4.21; later releases also take a share of the run.
STEP_INTERVALS = ("logging_steps", "eval_steps", "save_steps")

TYPES = {
    **{name: kind for old, new, kind in RENAMED for name in (old, new)},
    **_DISPENSABLE,
    **dict.fromkeys((*STEP_INTERVALS, "warmup_steps", "warmup_ratio"), "float"),
    "adafactor": "bool",
    "group_by_length": "bool",
}


def eval_strategy(args: TrainingArguments) -> str:
    return getattr(args, "eval_strategy", None) or args.evaluation_strategy


def has_optimizer(name: str) -> bool:
    from transformers.training_args import OptimizerNames

    return any(optimizer.value == name for optimizer in OptimizerNames)


def translate(
    given: dict[str, Any], known: set[str], has_optimizer: Callable[[str], bool] = has_optimizer
) -> tuple[dict[str, Any], list[str]]:
    """`given` under the names in `known`, and a note for each option that had to be changed or left out."""
    values, notes = dict(given), []
    for old, new, _ in RENAMED:
        name, other = (new, old) if new in known or old not in known else (old, new)
        if other in values and values.setdefault(name, values[other]) != values.pop(other):
            raise UsageError(f"--{old} and --{new} are one option and were given different values. Keep one.")

    if values.pop("group_by_length", False):
        values["train_sampling_strategy"] = "group_by_length"
    if values.pop("adafactor", False):
        values["optim"] = "adafactor"
    if values.get("optim") in ("adamw_hf", "adamw_torch_fused") and not has_optimizer(values["optim"]):
        notes.append(f"This Transformers has no {values['optim']}: using adamw_torch.")
        values["optim"] = "adamw_torch"
    _translate_warmup(values, known)

    for name in _DISPENSABLE:
        if name in values and name not in known:
            del values[name]
            notes.append(f"This Transformers has no --{name}: ignored.")
    return values, notes


def _translate_warmup(values: dict[str, Any], known: set[str]) -> None:
    """Transformers 5 folded warmup_ratio into warmup_steps, where a value below 1 is a share of the run."""
    if not 0 <= values.get("warmup_ratio", 0) <= 1:
        raise UsageError(f"--warmup_ratio must be between 0 and 1, not {values['warmup_ratio']}.")
    # 5.3 still has the old name, and lets any value of it replace warmup_steps. Only 5 has enable_jit_checkpoint.
    if "warmup_ratio" in known and "enable_jit_checkpoint" not in known:
        if 0 < values.get("warmup_steps", 0) < 1:
            values["warmup_ratio"] = values.pop("warmup_steps")
    elif "warmup_ratio" in values:
        ratio = values.pop("warmup_ratio")
        values["warmup_steps"] = values.get("warmup_steps") or min(ratio, 1 - 1e-12)  # A 1 would mean one step.
