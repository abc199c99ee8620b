"""Build `TrainingArguments` from the user's values and the defaults that suit the job and its hardware."""

from __future__ import annotations

import json
import math
import os
from typing import Any

import torch
import transformers
from transformers import TrainingArguments

from sm_launch.entry_points.hf import devices
from sm_launch.entry_points.hf.job_environment import JobEnvironment
from sm_launch.entry_points.hf.options import renames
from sm_launch.entry_points.hf.options.parsing import Options
from sm_launch.entry_points.hf.releases import release
from sm_launch.entry_points.hf.usage_error import UsageError
from sm_launch.entry_points.worker.deepspeed_hooks import PRECISIONS

# In seconds. A rank that waits counts as making progress until the launcher has seen it in one place a few times.
_STALL_MARGIN = 600


def build(given: dict[str, Any], options: Options, job: JobEnvironment) -> tuple[TrainingArguments, list[str]]:
    """The arguments, and notes on what was overruled. On return this process has joined the other workers."""
    known = set(TrainingArguments.__dataclass_fields__)
    cpu_option = "use_cpu" if "use_cpu" in known else "no_cuda"
    kind = devices.device_kind(cpu_wanted=given.get(cpu_option, False))
    if options.early_stopping_patience:
        given = {"load_best_model_at_end": True, **given}
    values = {**_defaults(given, options, job, known), **given}
    values["report_to"] = [name for name in _reporters(given) if name not in ("tensorboard", "none")] or "none"
    notes = []

    if kind == "cpu":
        values[cpu_option] = True
        values["dataloader_pin_memory"] = False
        turned_off = [name for name in PRECISIONS if values.pop(name, False)]
        if turned_off:
            notes.append(f"Training in fp32 on the CPU: {', '.join(turned_off)} turned off.")
    elif "fp16" not in given and "bf16" not in given:
        values.update(mixed_precision(kind))
    # With these the Trainer leaves the model on the CPU, for an evaluation loop that we do not run.
    for name in ("fp16_full_eval", "bf16_full_eval"):
        if values.pop(name, False):
            notes.append(f"--{name} is ignored: evaluation runs in the precision of training.")
    if values.pop("liger_kernel_config", None):
        notes.append("--liger_kernel_config is ignored: each kernel is used if it passes its check on the GPU.")
    if options.use_liger_kernel and kind != "cuda":
        notes.append("--use_liger_kernel does nothing here: it needs a GPU, and no XLA.")
    values.setdefault("optim", _optimizer(kind, values.get("fp16", False)))

    if "output_dir" in given:
        notes.append("--output_dir is ignored: the job decides where checkpoints and the model go.")
    values["output_dir"] = str(job.checkpoint_dir)
    if "average_tokens_across_devices" in known:
        values["average_tokens_across_devices"] = False  # Each batch already carries the global count.
    values.update(devices.join_group(kind, with_deepspeed=bool(job.zero)))
    if job.zero:
        values["deepspeed"] = str(job.zero)
    for name in ("activation_checkpointing", "gradient_checkpointing"):
        if values.get(name) and f"{name}_kwargs" in known:
            keywords = values.get(f"{name}_kwargs") or {}
            keywords = json.loads(keywords) if isinstance(keywords, str) else keywords
            # Reentrant checkpointing loses gradients above frozen weights, but only it can follow ZeRO 3's shards.
            values[f"{name}_kwargs"] = {"use_reentrant": job.zero_stage == 3, **keywords}
    # Each new best is saved as it is found, so the Trainer's rule that saves and evaluations coincide is not needed.
    load_best = values.pop("load_best_model_at_end", False)

    try:
        args = TrainingArguments(**values)
    except ValueError as error:
        raise UsageError(" ".join(str(error).split())) from error
    if job.zero:
        # Otherwise from_pretrained shards at stage 3, and the code that adapts, checks and saves finds empty weights.
        transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    args.load_best_model_at_end = load_best
    args._n_gpu = min(args.n_gpu, 1)  # One process drives one GPU: DataParallel would split our batches again.
    return args, notes


def wants_tensorboard(given: dict[str, Any]) -> bool:
    return "report_to" not in given or "tensorboard" in _reporters(given)


def _reporters(given: dict[str, Any]) -> list[str]:
    names = given.get("report_to", [])
    return [names] if isinstance(names, str) else names


def _defaults(given: dict[str, Any], options: Options, job: JobEnvironment, known: set[str]) -> dict[str, object]:
    eval_option = "eval_strategy" if "eval_strategy" in known else "evaluation_strategy"
    evaluation = given.get(eval_option, "steps" if "eval_steps" in given else "no")
    defaults = {
        eval_option: evaluation,
        "save_strategy": "steps" if "save_steps" in given or job.spot else "no",
        # The Trainer takes any metric but a loss to be better when it is higher.
        **({"greater_is_better": False} if given.get("metric_for_best_model", "").endswith(("mse", "mae")) else {}),
        "run_name": os.environ.get("TRAINING_JOB_NAME"),
        "disable_tqdm": True,
        "log_level": "error",
        "log_level_replica": "error",
        "logging_nan_inf_filter": False,  # The filter hides divergence, and waits for the GPU at each batch.
    }
    if job.stall_timeout and "ddp_timeout" in known:
        # The launcher shows where each rank hangs, but only if NCCL has not ended them before.
        defaults["ddp_timeout"] = max(math.ceil(job.stall_timeout) + _STALL_MARGIN, TrainingArguments.ddp_timeout)
    if (given.get("load_best_model_at_end") or options.early_stopping_patience) and not options.eval_iter_samples:
        if evaluation == "no" and eval_option in given:
            option = "early_stopping_patience" if options.early_stopping_patience else "load_best_model_at_end"
            raise UsageError(f"--{option} needs evaluations. Set --eval_strategy to steps or epoch.")
        defaults[eval_option] = "epoch" if evaluation == "no" else evaluation
    return defaults


def mixed_precision(kind: str) -> dict[str, bool]:
    if kind == "xla":
        return {"fp16": "GPU_NUM_DEVICES" in os.environ}
    # is_bf16_supported() also counts slow emulation, which a V100 or T4 would get.
    return {"bf16" if torch.cuda.get_device_capability()[0] >= 8 else "fp16": True}


def _optimizer(kind: str, fp16: bool) -> str:
    if kind == "xla":
        return "adamw_torch_xla" if fp16 else "adamw_torch"  # XLA's skips an overflowed step without a sync.
    fused = renames.has_optimizer("adamw_torch_fused") and release(torch.__version__) >= (2, 4)
    return "adamw_torch_fused" if fused else "adamw_torch"


def fit_to_run(args: TrainingArguments, given: dict[str, Any], job: JobEnvironment, total_steps: int) -> None:
    """Settle the intervals that depend on the length of the run."""
    for name in renames.STEP_INTERVALS:
        if 0 < (getattr(args, name) or 0) < 1:
            setattr(args, name, math.ceil(getattr(args, name) * total_steps))
    if "logging_steps" not in given:
        args.logging_steps = min(math.ceil(total_steps / 60), 50)
    if job.spot and "save_steps" not in given:
        args.save_steps = min(math.ceil(total_steps / 10), 500)
