"""The device and the other workers: CPU, CUDA or XLA, alone or in a group."""

from __future__ import annotations

import importlib
import math
import os
import sys
import types
from typing import Sequence

import torch
import torch.distributed as dist
from transformers import TrainingArguments, utils

from sm_launch.entry_points.worker import deepspeed_hooks


def device_kind(cpu_wanted: bool) -> str:
    """One of xla, cuda and cpu. The Trainer takes XLA wherever it finds it, so we ask as it does."""
    has_xla = getattr(utils, "is_torch_xla_available", None) or utils.is_torch_tpu_available
    if cpu_wanted:
        return "cpu"
    if has_xla():
        return "xla"
    return "cuda" if torch.cuda.is_available() else "cpu"


def join_group(kind: str, with_deepspeed: bool = False) -> dict[str, int]:
    """Do what the Trainer leaves undone to join the other workers, and return the arguments that it needs."""
    if kind == "xla":
        return {}
    is_alone = int(os.environ.get("WORLD_SIZE", "1")) == 1 and not with_deepspeed
    if is_alone:
        os.environ.pop("LOCAL_RANK", None)  # With it, DDP would keep a copy of every gradient for a group of one.
    if kind == "cuda":
        # Each release starts NCCL itself, or SMDDP where SM_FRAMEWORK_PARAMS enables it, and 4.21 fails if a
        # group exists already. With SMDDP they read the rank on the host from that library's variable.
        local_rank = os.environ.get("LOCAL_RANK", "-1")
        os.environ.setdefault("SMDATAPARALLEL_LOCAL_RANK", local_rank)
        return {"local_rank": int(local_rank)}
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"  # Some releases say cpu:0, onto which no checkpoint loads.
    if with_deepspeed:
        os.environ["DS_ACCELERATOR"] = "cpu"
        deepspeed_hooks.build_nothing(importlib.import_module("deepspeed.comm.torch"))
    if not (is_alone or dist.is_initialized()):
        dist.init_process_group("gloo")  # On a CPU, Transformers 4.21 offers only MPI and CCL.
    if with_deepspeed:
        deepspeed_hooks.join_group()
    return {}


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The type of products under autocast, if that is on. torch 2.0 to 2.3 spell it in another way."""
    if hasattr(torch, "get_autocast_dtype"):
        kind = "cpu" if device.type == "cpu" else "cuda"
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    if device.type == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


def barrier(args: TrainingArguments) -> None:
    sum_over_workers([0], args)


def leave_group(args: TrainingArguments) -> None:
    """Wait for rank 0's save: a host that ends early can take the others down with it."""
    barrier(args)
    if dist.is_available() and dist.is_initialized() and dist.get_backend() != "smddp":
        dist.destroy_process_group()


def sum_over_workers(numbers: Sequence[float], args: TrainingArguments) -> list[float]:
    """Each number summed over all workers."""
    if args.world_size == 1:
        return list(numbers)
    if args.device.type == "xla":
        import torch_xla.core.xla_model as xm

        return xm.mesh_reduce("add_up", list(numbers), lambda rows: [sum(column) for column in zip(*rows)])
    exact = torch.float32 if dist.get_backend() == "smddp" else torch.float64  # SMDDP has no doubles
    sums = torch.tensor(numbers, dtype=exact, device=args.device)
    dist.all_reduce(sums)
    return sums.tolist()


def broadcast_weights(model: torch.nn.Module, args: TrainingArguments) -> None:
    """Give every worker rank 0's weights."""
    if args.world_size == 1:
        return
    weights = [parameter.data for parameter in model.parameters()]
    if args.device.type == "xla":
        import torch_xla.core.xla_model as xm

        # The compiler's torch-xla has no broadcast.
        xm.all_reduce(xm.REDUCE_SUM, [weight.zero_() if args.process_index else weight for weight in weights])
        return
    for weight in weights:
        dist.broadcast(weight, 0)


def exchange_in_16_bits(model: torch.nn.Module, args: TrainingArguments) -> bool:
    """Have DDP all-reduce gradients in the type that the passes use. Returns whether it will."""
    if not (isinstance(model, torch.nn.parallel.DistributedDataParallel) and (args.fp16 or args.bf16)):
        return False
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks as hooks

    model.register_comm_hook(None, hooks.fp16_compress_hook if args.fp16 else hooks.bf16_compress_hook)
    return True


def average_before_clipping(optimizer: torch.optim.Optimizer, args: TrainingArguments, scales_loss: bool) -> None:
    """Have the Trainer of Transformers 4.21 average XLA's gradients once for each step, and clip only that average.

    With a loss scale it averages only as a part of clipping. Without one it clips each worker's own gradients, and
    averages afterwards, on its way into the optimizer's step.
    """
    max_norm = args.max_grad_norm or 0
    if args.world_size == 1:
        return
    if scales_loss and max_norm <= 0:
        args.max_grad_norm = math.inf
    elif not scales_loss and max_norm > 0:
        args.max_grad_norm, step = 0.0, optimizer.step
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]

        def clip_and_step(_: torch.optim.Optimizer, *given: object, **keywords: object) -> object:
            torch.nn.utils.clip_grad_norm_(weights, max_norm)
            return step(*given, **keywords)

        optimizer.step = types.MethodType(clip_and_step, optimizer)  # torch's schedulers need a bound method.


def compilations(device: torch.device) -> int:
    """How many graphs XLA or torch.compile has compiled so far."""
    if device.type != "xla":
        dynamo = sys.modules.get("torch._dynamo.utils")
        return dynamo.counters["stats"]["unique_graphs"] if dynamo else 0
    from torch_xla.debug import metrics

    return (metrics.metric_data("CompileTime") or [0])[0]


def end_graph(device: torch.device) -> None:
    """Run what XLA has recorded, so that each batch reuses one compiled graph."""
    if device.type == "xla":
        import torch_xla.core.xla_model as xm

        xm.mark_step()
