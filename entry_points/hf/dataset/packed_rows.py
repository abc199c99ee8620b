"""Where a padded batch's tokens lie once its examples are end to end. The host works it out, so nothing waits."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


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
