"""Which examples each worker gets at each step, and their tensors. No step depends on how many workers share it."""

from __future__ import annotations

import heapq
import math
from dataclasses import dataclass, replace
from typing import Any, Callable, Dict, Iterator, NamedTuple, Protocol, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import TrainingArguments

IGNORED = -100
# Tensors, and under "rows" their `PackedRows`, unless shapes are fixed.
Batch = Dict[str, Any]
_STEPS_SORTED_TOGETHER = 50  # as in the Trainer's own length grouping


@dataclass(frozen=True)
class Packing:
    """The chosen positions of a padded batch, in reading order."""

    counts: list[int]
    width: int
    # Each one's index in the flattened batch.
    places: Tensor
    # Each example's first row, and then the number of rows.
    starts: Tensor

    @classmethod
    def of(cls, chosen: Tensor) -> Packing:
        counts = chosen.sum(1)
        return cls(
            counts.tolist(), chosen.shape[1], chosen.flatten().nonzero()[:, 0], F.pad(counts.cumsum(0), (1, 0)).int()
        )

    @property
    def examples(self) -> Tensor:
        return self.places // self.width

    @property
    def columns(self) -> Tensor:
        return self.places % self.width

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.places)

    def pad(self, rows: Tensor) -> Tensor:
        padded = rows.new_zeros(len(self.counts) * self.width, *rows.shape[1:])
        return padded.index_copy(0, self.places, rows).unflatten(0, (len(self.counts), self.width))


@dataclass(frozen=True)
class PackedRows:
    """Where a padded batch's tokens lie once its examples are end to end. The host works it out, so nothing waits."""

    tokens: Packing
    labelled: Packing
    # Which of the tokens' rows are the labelled ones.
    outputs: Tensor

    @classmethod
    def of(cls, is_token: Tensor, is_labelled: Tensor) -> PackedRows:
        tokens = Packing.of(is_token)
        return cls(tokens, Packing.of(is_labelled), tokens.pack(is_labelled).nonzero()[:, 0])

    def to(self, device: torch.device) -> PackedRows:
        return self._changed(lambda tensor: tensor.to(device, non_blocking=True))

    def pin_memory(self) -> PackedRows:
        """A DataLoader calls this."""
        return self._changed(Tensor.pin_memory)

    def _changed(self, change: Callable[[Tensor], Tensor]) -> PackedRows:
        tokens, labelled = (
            replace(each, places=change(each.places), starts=change(each.starts))
            for each in (self.tokens, self.labelled)
        )
        return PackedRows(tokens, labelled, change(self.outputs))


class Examples(Protocol):
    """What a task provides."""

    lengths: np.ndarray
    pad_id: int

    def label_counts(self, epoch: int) -> np.ndarray:
        """How many labelled tokens each example has."""

    def example(self, index: int, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Input ids, and labels that are IGNORED where the loss reads nothing."""

    def extras(self, indices: Sequence[int], shape: tuple[int, int]) -> dict[str, np.ndarray]:
        """A batch's "targets" and "token_type_ids", where it has them. With targets, a label only marks a position."""


class Share(NamedTuple):
    """One worker's examples for one forward pass."""

    indices: Sequence[int]
    epoch: int = 0
    loss_scale: float = 1.0


@dataclass(frozen=True)
class Batches:
    """Turns a `Share` into tensors, as a DataLoader's data set."""

    examples: Examples
    static_shape: tuple[int, int] | None = None

    def __len__(self) -> int:
        return len(self.examples.lengths)

    def __getitem__(self, share: Share) -> Batch:
        rows = [self.examples.example(index, share.epoch) for index in share.indices]
        shape = self.static_shape or (max(len(rows), 1), max((len(inputs) for inputs, _ in rows), default=8))
        input_ids = np.full(shape, self.examples.pad_id, dtype=np.int64)
        labels = np.full(shape, IGNORED, dtype=np.int64)
        attention_mask = np.zeros(shape, dtype=np.int64)
        attention_mask[:, 0] = 1  # a filler row has no label, but attention over nothing would give NaN
        for row, (inputs, targets) in enumerate(rows):
            input_ids[row, : len(inputs)] = inputs
            labels[row, : len(inputs)] = targets
            attention_mask[row, : len(inputs)] = 1
        batch = {
            "input_ids": torch.from_numpy(input_ids),
            "attention_mask": torch.from_numpy(attention_mask),
            "labels": torch.from_numpy(labels),
            "loss_scale": torch.tensor([share.loss_scale], dtype=torch.float32),  # XLA would compile a number in
            **{name: torch.from_numpy(each) for name, each in self.examples.extras(share.indices, shape).items()},
        }
        if self.static_shape:
            return batch
        return {**batch, "rows": PackedRows.of(batch["attention_mask"].bool(), batch["labels"] != IGNORED)}


@dataclass(frozen=True)
class Schedule:
    """Every worker makes the same number of passes, so that none waits for ever and no example is repeated."""

    examples: Examples
    batch_size: int
    accumulation: int = 1
    workers: int = 1
    rank: int = 0
    seed: int = 0
    strategy: str = "sequential"
    drop_last: bool = False
    # Whether a pass costs as much as if all its examples were as long as its longest.
    padded: bool = False

    @property
    def step_size(self) -> int:
        return self.batch_size * self.accumulation * self.workers

    @property
    def steps_per_epoch(self) -> int:
        count = len(self.examples.lengths)
        return count // self.step_size if self.drop_last else math.ceil(count / self.step_size)

    def samples(self, steps: int) -> int:
        """How many examples all workers have seen after so many steps. An epoch's last step may be short."""
        epochs, rest = divmod(steps, self.steps_per_epoch)
        return epochs * min(len(self.examples.lengths), self.steps_per_epoch * self.step_size) + rest * self.step_size

    def steps_for(self, samples: int) -> int:
        """The first step that reaches so many samples."""
        epochs, rest = divmod(samples, self.samples(self.steps_per_epoch))
        return epochs * self.steps_per_epoch + math.ceil(rest / self.step_size)

    def shares(self, epoch: int) -> Iterator[Share]:
        order = self._order(epoch)
        counts = self.examples.label_counts(epoch)
        passes = self.accumulation * self.workers
        for start in range(0, self.steps_per_epoch * self.step_size, self.step_size):
            step = order[start : start + self.step_size]
            # The Trainer and DDP average over the passes; this makes their result the mean over labelled tokens.
            scale = passes / max(int(counts[step].sum()), 1)
            for indices in self._deal(step, passes)[self.rank :: self.workers]:
                yield Share(indices, epoch, scale)

    def _deal(self, step: np.ndarray, passes: int) -> list[list[int]]:
        """Longest first, each to the pass with the fewest tokens, so that no worker waits long for another."""
        if passes == 1:
            return [step.tolist()]
        lengths = self.examples.lengths
        longest_first = step[np.argsort(-lengths[step], kind="stable")]
        if self.padded:  # Like lengths stay together, and passes that run side by side are neighbours.
            return [hand.tolist() for hand in np.array_split(longest_first, passes)]
        hands: list[list[int]] = [[] for _ in range(passes)]
        lightest = [(0, number) for number in range(passes)]
        for index in longest_first.tolist():
            tokens, number = heapq.heappop(lightest)
            hands[number].append(index)
            if len(hands[number]) < self.batch_size:
                heapq.heappush(lightest, (tokens + int(lengths[index]), number))
        return hands

    def _order(self, epoch: int) -> np.ndarray:
        lengths = self.examples.lengths
        if self.strategy == "sequential":
            return np.arange(len(lengths))
        order = np.random.default_rng([self.seed, epoch, 3]).permutation(len(lengths))
        if self.strategy == "group_by_length":
            group = np.arange(len(order)) // (self.step_size * _STEPS_SORTED_TOGETHER)
            return order[np.lexsort((-lengths[order], group))]
        return order


def train_loader(
    batches: Batches, schedule: Schedule, args: TrainingArguments, steps_done: Callable[[], int], has_accelerate: bool
) -> DataLoader:
    """It gives the Trainer this worker's batches, in our order."""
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


def _only(batches: list[Batch]) -> Batch:
    return batches[0]
