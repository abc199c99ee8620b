"""Fitting DeepSpeed into a worker with ``--zero``: what is done to a library's module as soon as it has loaded."""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import os
import sys
from types import ModuleType
from typing import Any, Callable, Iterator

# The path of DeepSpeed's configuration, from the root of the bundle.
VARIABLE = "SM_LAUNCH_ZERO"
PRECISIONS = ("fp16", "bf16", "tf32", "fp16_full_eval", "bf16_full_eval")


def changes() -> dict[str, Callable[[ModuleType], None]]:
    """What to do to each module, by its name."""
    if not os.environ.get(VARIABLE):
        return {}
    # The script may leave its folder.
    for name in (VARIABLE, "ACCELERATE_DEEPSPEED_CONFIG_FILE"):
        if name in os.environ:
            os.environ[name] = os.path.abspath(os.environ[name])
    return {"transformers.training_args": _give_configuration, "safetensors.torch": _refuse_empty_weights}


def thread_variables(workers: int) -> dict[str, str]:
    """torch's launcher gives each worker one thread, on which an offloaded optimizer would keep its GPU waiting."""
    try:
        with open(os.environ[VARIABLE], encoding="utf-8") as file:
            is_offloaded = "offload_optimizer" in json.load(file)["zero_optimization"]
    except (KeyError, OSError, ValueError):  # The job has no stage, or DeepSpeed will say what is wrong.
        return {}
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return {"OMP_NUM_THREADS": str(max(1, cores // workers))} if is_offloaded else {}


def build_nothing(module: Any) -> None:
    """On a CPU DeepSpeed compiles an all-reduce through /dev/shm, which real hosts do not share. gloo does it all."""
    module.build_shm_op = lambda: None


def join_group() -> None:
    """Accelerate does this only for GPUs. Without it, stage 3 would shard a new model for a group of one."""
    importlib.import_module("deepspeed").init_distributed("gloo", auto_mpi_discovery=False, verbose=False)


def _give_configuration(module: ModuleType) -> None:
    """Give the configuration to every TrainingArguments that has none, however the script makes it."""
    finish = module.TrainingArguments.__post_init__

    @functools.wraps(finish)
    def with_configuration(args: Any) -> None:
        path = os.environ[VARIABLE]
        if args.deepspeed and not (isinstance(args.deepspeed, str) and os.path.abspath(args.deepspeed) == path):
            sys.exit("The script gives TrainingArguments a DeepSpeed configuration of its own. Leave out --zero.")
        args.deepspeed = path
        finish(args)

    module.TrainingArguments.__post_init__ = with_configuration


def _refuse_empty_weights(module: Any) -> None:
    """At stage 3 a model's own tensors are empty, and `save_pretrained` would write them as they are."""
    save = module.save_file

    @functools.wraps(save)
    def save_whole(tensors: dict[str, Any], *arguments: object, **keywords: object) -> object:
        empty = [name for name, tensor in tensors.items() if tuple(tensor.shape) == (0,)]
        if empty:
            raise RuntimeError(
                f"{len(empty)} weights would be saved empty, such as {empty[0]}, since ZeRO 3 keeps them in shards. "
                "On every rank, call trainer.save_model(), or give save_pretrained accelerator.get_state_dict(model)."
            )
        return save(tensors, *arguments, **keywords)

    module.save_file = save_whole


@contextlib.contextmanager
def unsharded() -> Iterator[None]:
    """Under ZeRO 3 a model that Transformers makes would be born in shards. Within this block it is whole."""
    zero = vars(sys.modules.get("transformers.integrations.deepspeed", sys))
    sharding, zero["_hf_deepspeed_config_weak_ref"] = zero.get("_hf_deepspeed_config_weak_ref"), None
    try:
        yield
    finally:
        zero["_hf_deepspeed_config_weak_ref"] = sharding
