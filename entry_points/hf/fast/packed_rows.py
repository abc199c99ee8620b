"""Examples that lie end to end in one matrix, with no padding between them."""

from __future__ import annotations

import torch


class Packing:
    """The chosen positions of a padded batch, in reading order."""

    def __init__(self, chosen: torch.Tensor) -> None:
        self.chosen = chosen
        self.examples, self.columns = chosen.nonzero(as_tuple=True)
        self.counts: list[int] = chosen.sum(1).tolist()

    def pack(self, padded: torch.Tensor) -> torch.Tensor:
        return padded[self.examples, self.columns]

    def rows_in(self, whole: Packing) -> torch.Tensor:
        """Where these positions lie in a packing that includes them."""
        return self.pack(whole.chosen.flatten().cumsum(0).view_as(whole.chosen)) - 1
