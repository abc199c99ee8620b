"""Fitting DeepSpeed into a worker with ``--zero``: what is done to a library's module as soon as it has loaded."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from typing import Any, Callable

# The path of DeepSpeed's configuration, from the root of the bundle.
VARIABLE = "SM_LAUNCH_ZERO"
PRECISIONS = ("fp16", "bf16", "tf32", "fp16_full_eval", "bf16_full_eval")


def changes() -> dict[str, Callable[[Any], None]]:
    """By the module's name."""
    if not os.environ.get(VARIABLE):
        return {}
    # The script may leave its folder.
    for name in (VARIABLE, "ACCELERATE_DEEPSPEED_CONFIG_FILE"):
        if name in os.environ:
            os.environ[name] = os.path.abspath(os.environ[name])
    found: dict[str, Callable[[Any], None]] = {"transformers.training_args": _give_configuration}
    if _on_the_cpu():
        found.update({"deepspeed.comm.torch": build_nothing, "accelerate.state": _join_on_the_cpu})
    return found


def build_nothing(module: Any) -> None:
    """On a CPU DeepSpeed compiles an all-reduce through /dev/shm, which real hosts do not share. gloo does it all."""
    module.build_shm_op = lambda: None


def join_group() -> None:
    """Accelerate does this only for GPUs. Without it, stage 3 would shard a new model for a group of one."""
    importlib.import_module("deepspeed").init_distributed("gloo", auto_mpi_discovery=False, verbose=False)


def _on_the_cpu() -> bool:
    return os.environ.get("DS_ACCELERATOR") == "cpu"


def _give_configuration(module: Any) -> None:
    """To every TrainingArguments that has none, however the script makes it."""
    finish = module.TrainingArguments.__post_init__

    @functools.wraps(finish)
    def with_configuration(args: Any) -> None:
        path = os.environ[VARIABLE]
        if args.deepspeed and not (isinstance(args.deepspeed, str) and os.path.abspath(args.deepspeed) == path):
            sys.exit("The script gives TrainingArguments a DeepSpeed configuration of its own. Leave out --zero.")
        args.deepspeed = path
        if _on_the_cpu():
            args.use_cpu = True
            turned_off = [name for name in PRECISIONS if getattr(args, name, None)]
            for name in turned_off:
                setattr(args, name, False)
            if turned_off and os.environ.get("RANK", "0") == "0":
                print(f"Training in fp32 on the CPU: {', '.join(turned_off)} turned off.", flush=True)
        finish(args)

    module.TrainingArguments.__post_init__ = with_configuration


def _join_on_the_cpu(module: Any) -> None:
    """Accelerate joins CPU workers only if told to use the CPU, and an Accelerator so told leaves DeepSpeed out."""
    os.environ.pop("ACCELERATE_USE_CPU", None)
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    start = module.PartialState.__init__

    def start_on_the_cpu(state: Any, cpu: bool = False, **keywords: Any) -> None:
        is_first = not state._shared_state
        start(state, True, **keywords)
        if is_first:
            join_group()

    module.PartialState.__init__ = start_on_the_cpu
