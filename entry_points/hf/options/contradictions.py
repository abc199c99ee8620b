"""Options that are each fine alone, and cannot be met together. Standard library only."""

from __future__ import annotations

import math
from typing import Any

from sm_launch.entry_points.hf.usage_error import UsageError
from sm_launch.entry_points.shared.tasks import LABELLED_TEXTS, TASKS

SIZES = ("num_layers", "hidden_size", "num_heads", "inner_size", "num_positions")
_LORA_SETTINGS = ("lora_alpha", "lora_dropout", "lora_target_modules")
THROUGHPUT_STEPS = 4
# They set a run's length, or make it evaluate, save or resume.
NOT_FOR_THROUGHPUT = """max_steps num_train_epochs max_tokens warmup_tokens max_samples_termination target_mlm_accuracy
    eval_iter_start_samples eval_iter_samples eval_strategy evaluation_strategy eval_steps eval_on_start
    early_stopping_patience load_best_model_at_end save_strategy save_steps save_seconds resume_from_checkpoint
    """.split()


def refuse(values: dict[str, Any]) -> None:
    get = values.get
    for name in SIZES:
        if name in values and not get("from_scratch"):
            raise UsageError(f"--{name} cannot change a pretrained model. Add --from_scratch true, or leave it out.")
    for name in _LORA_SETTINGS:
        # An explicit rank of 0 turns off a preset's adapters, whose other settings remain.
        if get(name) and "lora_r" not in values:
            raise UsageError(f"--{name} does nothing without adapters. Add --lora_r 16, or leave it out.")
    if get("quantization") and not get("lora_r"):
        raise UsageError("--quantization freezes the weights, so it needs adapters. Add --lora_r 16, or leave it out.")
    if get("lora_r") and get("from_scratch"):
        raise UsageError("--lora_r would freeze the random weights of --from_scratch. Leave one of them out.")
    if "hidden_size" in values and "num_heads" in values:
        check_heads(values["hidden_size"], values["num_heads"])
    if "num_layers" in values:
        check_frozen(get("freeze_below", 0), values["num_layers"])
    if get("warmup_tokens") and (get("warmup_steps") or get("warmup_ratio")):
        raise UsageError(
            "--warmup_tokens and --warmup_steps (or --warmup_ratio) both set the warm-up. Set one of them to 0."
        )
    if "max_tokens" in values and get("warmup_tokens", 0) > values["max_tokens"]:
        raise UsageError(
            f"--warmup_tokens {values['warmup_tokens']} is more than --max_tokens {values['max_tokens']}. "
            "Lower it, or shorten the run with --max_steps, which shrinks the warm-up too."
        )
    if get("min_lr_ratio") and get("lr_scheduler_type", "cosine") != "cosine":
        raise UsageError(
            f"--min_lr_ratio is the floor of a cosine, and --lr_scheduler_type is {values['lr_scheduler_type']}. "
            "Set that to cosine, or --min_lr_ratio to 0."
        )
    if get("max_seq_length", 0) > get("num_positions", math.inf):
        raise UsageError(f"--max_seq_length is more than --num_positions {values['num_positions']}. Raise that.")
    _refuse_warmup_start(values)
    _refuse_target(values)
    _refuse_for_task(values)
    for name in NOT_FOR_THROUGHPUT if get("throughput_run") else ():
        if get(name) not in (None, False, "no") and (name, values[name]) != ("max_steps", THROUGHPUT_STEPS):
            raise UsageError(
                f"--{name} has no place in a throughput run. Use the flag --throughput-run, which drops it."
            )


def _refuse_for_task(values: dict[str, Any]) -> None:
    task = TASKS.get(values.get("task", ""))
    if task is None:
        return
    for name, fits in (
        ("text_pair_column", task.head == "example"),
        ("label_separator", task.reads == LABELLED_TEXTS),
        ("label_smoothing_factor", not task.regresses),
    ):
        if values.get(name) and not fits:
            raise UsageError(f"--{name} does nothing for {task.name}. Leave it out, or use --task classification.")


def _refuse_warmup_start(values: dict[str, Any]) -> None:
    get = values.get
    if not get("start_warmup_step"):
        return
    if not (get("warmup_steps") or get("warmup_ratio") or get("warmup_tokens") or get("throughput_run")):
        raise UsageError("--start_warmup_step does nothing without a warm-up. Add --warmup_steps, or set it to 0.")
    if get("lr_scheduler_type", "cosine" if "min_lr_ratio" in values else "linear") != "linear":
        raise UsageError("--start_warmup_step needs a linear decay. Set --lr_scheduler_type to linear, or it to 0.")
    if 0 < get("max_steps", 0) <= values["start_warmup_step"] and not get("throughput_run"):
        raise UsageError(f"--start_warmup_step is not before --max_steps {values['max_steps']}. Lower it.")


def _refuse_target(values: dict[str, Any]) -> None:
    get = values.get
    for name in ("target_mlm_accuracy", "max_predictions_per_seq"):
        if name in values and "task" in values and not TASKS[values["task"]].masks:
            raise UsageError(f"--{name} is about masked tokens, which {values['task']} lacks. Set it to null.")
    strategy = get("eval_strategy", get("evaluation_strategy"))
    if "eval_iter_samples" in values:
        if "eval_steps" in values or strategy not in (None, "no"):
            other = "eval_steps" if "eval_steps" in values else "eval_strategy"
            raise UsageError(f"--eval_iter_samples and --{other} both say when to evaluate. Set one of them to null.")
    elif "eval_iter_start_samples" in values:
        raise UsageError("--eval_iter_start_samples needs an interval. Add --eval_iter_samples, or set it to null.")
    elif "target_mlm_accuracy" in values and strategy == "no":
        raise UsageError("--target_mlm_accuracy needs evaluations. Add --eval_iter_samples.")
    for name in ("early_stopping_patience", "load_best_model_at_end"):
        if get(name) and "target_mlm_accuracy" in values:
            raise UsageError(f"--{name} could keep another model than --target_mlm_accuracy. Set one of them to null.")


def check_heads(width: int, heads: int) -> None:
    if width % heads:
        raise UsageError(
            f"a width of {width} cannot be divided among {heads} heads. Make --hidden_size a multiple of --num_heads."
        )


def check_frozen(frozen: int, layers: int) -> None:
    if frozen > layers:
        raise UsageError(
            f"--freeze_below {frozen} is more than the model's {layers} layers. Choose from 0 to {layers}."
        )
