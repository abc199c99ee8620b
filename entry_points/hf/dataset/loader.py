"""The DataLoader that gives the Trainer this worker's batches, in our order."""

from __future__ import annotations

from typing import Callable, Iterator

import torch
from torch.utils.data import DataLoader
from transformers import TrainingArguments

from sm_launch.entry_points.hf.dataset.batches import Batches, Schedule, Share


def train_loader(
    batches: Batches, schedule: Schedule, args: TrainingArguments, steps_done: Callable[[], int], has_accelerate: bool
) -> DataLoader:
    workers = {"num_workers": args.dataloader_num_workers}
    for name in ("persistent_workers", "prefetch_factor"):
        if args.dataloader_num_workers and getattr(args, f"dataloader_{name}", None):
            workers[name] = getattr(args, f"dataloader_{name}")
    loader = DataLoader(
        batches,
        batch_sampler=_CurrentEpoch(schedule, steps_done),
        collate_fn=_only,
        pin_memory=args.dataloader_pin_memory and args.device.type == "cuda",
        generator=torch.Generator(),  # or each epoch's start would draw from dropout's generator
        **workers,
    )
    if args.device.type == "xla" and has_accelerate:
        from accelerate.data_loader import prepare_data_loader

        # XLA's loader ends each step's graph (4.21 adds it itself). The batches are already this worker's.
        return prepare_data_loader(loader, args.device, num_processes=1, process_index=0, put_on_device=True)
    return loader


class _CurrentEpoch:
    """A batch sampler that reads the epoch off the step count, as releases announce it in different ways."""

    def __init__(self, schedule: Schedule, steps_done: Callable[[], int]) -> None:
        self._schedule = schedule
        self._steps_done = steps_done

    def __len__(self) -> int:
        return self._schedule.steps_per_epoch * self._schedule.accumulation

    def __iter__(self) -> Iterator[list[Share]]:
        for share in self._schedule.shares(self._steps_done() // self._schedule.steps_per_epoch):
            yield [share]


def _only(batches: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    return batches[0]
