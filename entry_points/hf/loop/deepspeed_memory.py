"""Memory under DeepSpeed: what each rank really holds, and loading a model that a host cannot hold once a worker."""

from __future__ import annotations

import os
from typing import Any, Callable, Iterable

import psutil
import torch

from sm_launch.entry_points.checkpoints.collectives import Ranks
from sm_launch.entry_points.hf.trainer_log import Report

_PARTS = ("weights", "gradients", "optimizer")
# Where DeepSpeed's optimizers, which differ by stage and precision, keep these.
_MASTERS = ("single_partition_of_fp32_groups", "fp32_partitioned_groups_flat", "fp32_groups_flat", "fp32_groups")
_GRADIENTS = ("averaged_gradients", "all_grad_tensors", "grad_partitions_flat_buffer", "fp32_groups_gradients_flat")


class Held:
    """Counts the bytes of the tensors that are there at the first optimizer step, buffers and activations aside."""

    def __init__(self, engine: Any, args: Any, report: Report) -> None:
        self._engine, self._report = engine, report
        self.largest: dict[str, int] = {}
        self._gradients = 0
        reduce = engine.allreduce_gradients

        def count_and_reduce(*arguments: Any, **keywords: Any) -> Any:
            self._count_gradients()  # stage 1 has them whole until now
            return reduce(*arguments, **keywords)

        if engine.zero_optimization_stage() == 1:
            engine.allreduce_gradients = count_and_reduce

    def around(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def step_and_count(*arguments: Any, **keywords: Any) -> None:
            self._count_gradients()
            step(*arguments, **keywords)
            if not self.largest and self._engine.was_step_applied():
                self._say()

        return step_and_count

    def _count_gradients(self) -> None:
        if not self.largest:
            engine = self._engine
            own = [weight.grad for weight in engine.module.parameters()]
            kept = [getattr(engine.optimizer, name, None) for name in _GRADIENTS]
            masters = [each.grad for name in _MASTERS for each in _tensors(getattr(engine.optimizer, name, None))]
            self._gradients = max(self._gradients, sum(_storages([own, kept, masters]).values()))

    def _say(self) -> None:
        sharded = self._engine.optimizer
        weights = _storages(
            [(weight, getattr(weight, "ds_tensor", None)) for weight in self._engine.module.parameters()]
        )
        state = _storages(
            [getattr(sharded, "optimizer", sharded).state, *(getattr(sharded, n, None) for n in _MASTERS)]
        )
        mine = [sum(weights.values()), self._gradients, sum(size for at, size in state.items() if at not in weights)]
        rows = Ranks().gather(mine)
        for rank, row in enumerate(rows):
            self._report.say(f"Rank {rank} holds, in bytes: " + ", ".join(f"{p} {n:,}" for p, n in zip(_PARTS, row)))
        self.largest = {f"{part}_bytes": max(column) for part, column in zip(_PARTS, zip(*rows))}


def load_in_turns(load: Callable[[], tuple[Any, list[str]]]) -> tuple[Any, list[str]]:
    """For stage 3, where only rank 0's values count: a host loads as many copies at once as it has room for."""
    ranks, loaded = Ranks(), None

    def take_turn() -> tuple[Any, list[str]]:
        model, remarks = load()
        for weight in model.parameters() if ranks.rank else ():
            weight.data = torch.empty_like(weight)  # pages that are never written take no memory
        return model, remarks

    at_once = None
    if ranks.local_rank == 0:
        loaded = take_turn()
        size = sum(weight.numel() * weight.element_size() for weight in loaded[0].parameters())
        at_once = max(1, psutil.virtual_memory().available // (2 * size))
    at_once = min(filter(None, ranks.gather(at_once)))
    for first in range(1, max(ranks.gather(int(os.environ.get("LOCAL_RANK", "0")))) + 1, at_once):
        if first <= ranks.local_rank < first + at_once:
            loaded = take_turn()
        ranks.wait()
    assert loaded
    return loaded


def _storages(nested: Any) -> dict[int, int]:
    return {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in _tensors(nested)}


def _tensors(nested: Any) -> Iterable[torch.Tensor]:
    if isinstance(nested, torch.Tensor):
        yield nested
    elif isinstance(nested, (dict, list, tuple)):
        for each in nested.values() if isinstance(nested, dict) else nested:
            yield from _tensors(each)
