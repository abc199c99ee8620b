"""How much of the fast path a model gets."""

from __future__ import annotations

from typing import NamedTuple


class Verdict(NamedTuple):
    # Why the batches stay padded, if they do.
    obstacle: str | None = None
    # Whether the loss is the fast path's all the same.
    loss_only: bool = False
    # Whether each weight that is trained gets a gradient from every batch, or None if that is not known.
    uses_every_weight: bool | None = None

    @property
    def line(self) -> str:
        if not self.obstacle:
            return "Fast path on: it matches the stock code on a tiny twin."
        rest = " Batches stay padded, but the loss reads only labelled positions, a chunk at a time."
        return f"Fast path off: {self.obstacle}.{rest if self.loss_only else ''}"
