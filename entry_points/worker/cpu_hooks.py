"""Training with Transformers or Accelerate on a host that has no GPU: what is done to their modules as they load.

Both take a worker without a GPU to be alone, whatever its rank, unless the script tells them to use the CPU.
"""

from __future__ import annotations

import functools
import importlib.util
import os
from types import ModuleType
from typing import Any, Callable

from .deepspeed_hooks import PRECISIONS, VARIABLE, build_nothing, join_group


def changes() -> dict[str, Callable[[ModuleType], None]]:
    """What to do to each module, by its name."""
    if os.environ.get("SM_NUM_GPUS", "0") != "0":
        return {}
    found = {
        "transformers.training_args": _train_on_the_cpu,
        "accelerate.state": _join_on_the_cpu,
        "deepspeed.comm.torch": build_nothing,
        "torch.distributed.fsdp.api": _gather_in_place,
        "torch.distributed.fsdp.fully_sharded_data_parallel": _allow_unsharded,
    }
    return {name: functools.partial(_without_a_device, change) for name, change in found.items()}


def _without_a_device(change: Callable[[ModuleType], None], module: ModuleType) -> None:
    """SM_NUM_GPUS counts only NVIDIA's. Counting leaves CUDA untouched, so that the script can still fork."""
    if not (importlib.util.find_spec("torch_xla") or importlib.import_module("torch").cuda.device_count()):
        change(module)


def _train_on_the_cpu(module: ModuleType) -> None:
    """Have every TrainingArguments use the CPU in fp32. TRL's default is bf16, which few CPUs are built for."""
    fields = module.TrainingArguments.__dataclass_fields__
    # The releases from before ddp_timeout cannot be told to use gloo.
    if "ddp_timeout" not in fields:
        return
    switch = "use_cpu" if "use_cpu" in fields else "no_cuda"
    finish = module.TrainingArguments.__post_init__

    @functools.wraps(finish)
    def on_the_cpu(args: Any) -> None:
        # A script that chose the CPU itself has chosen its precision too.
        chosen = getattr(args, switch) and not args.deepspeed
        turned_off = [name for name in PRECISIONS if getattr(args, name, None) and not chosen]
        for name in turned_off:
            setattr(args, name, False)
        if turned_off and os.environ.get("RANK", "0") == "0":
            print(f"Training in fp32 on the CPU: {', '.join(turned_off)} turned off.", flush=True)
        setattr(args, switch, True)
        if switch == "no_cuda":
            args.xpu_backend = args.xpu_backend or "gloo"
        if args.deepspeed:
            os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        finish(args)
        # FSDP's options have been checked by now. Accelerate has no use for them on a CPU, yet asks for a GPU.
        os.environ.pop("ACCELERATE_USE_FSDP", None)
        if getattr(args, "fsdp_plugin_args", None):
            args.fsdp_plugin_args = None

    module.TrainingArguments.__post_init__ = on_the_cpu


def _gather_in_place(module: ModuleType) -> None:
    """FSDP frees the weights that it has offloaded to the CPU, and here those are the only ones."""
    for kind in (module.FullStateDictConfig, module.FullOptimStateDictConfig, module.ShardedOptimStateDictConfig):
        kind.offload_to_cpu = property(lambda config: False, lambda config, value: None)


def _allow_unsharded(module: ModuleType) -> None:
    """A Trainer's model is not sharded here, so it has no type for `FSDP.state_dict_type` to restore at its end."""
    choose = module.FullyShardedDataParallel.set_state_dict_type

    def choose_if_any(module: object, state_dict_type: object, *rest: object, **keywords: object) -> object:
        return choose(module, state_dict_type, *rest, **keywords) if state_dict_type else None

    module.FullyShardedDataParallel.set_state_dict_type = staticmethod(choose_if_any)


def _join_on_the_cpu(module: ModuleType) -> None:
    """ACCELERATE_USE_CPU would not do: a PartialState ignores it, and an Accelerator then leaves DeepSpeed out."""
    os.environ.pop("ACCELERATE_USE_CPU", None)
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"  # Some releases say cpu:0, which no checkpoint loads onto.
    start = module.PartialState.__init__

    def start_on_the_cpu(state: Any, cpu: bool = False, **keywords: object) -> None:
        is_first = not state._shared_state
        if keywords.get("backend") == "nccl":
            del keywords["backend"]
        start(state, True, **keywords)
        if is_first and (os.environ.get(VARIABLE) or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true"):
            os.environ["DS_ACCELERATOR"] = "cpu"
            join_group()

    module.PartialState.__init__ = start_on_the_cpu
