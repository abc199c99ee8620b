"""Clipping and AdamW's step on a CPU, where both wait for memory: the same update in fewer passes over it."""

from __future__ import annotations

import mmap
from typing import Any, Iterable

import torch
from torch.optim.adamw import adamw

# Gathering and scattering a row costs about as much as updating two in place.
_SPARSE_UP_TO = 0.3


class LeanAdamW(torch.optim.AdamW):
    """Fused AdamW, with the stock state, that also takes a word table's gradient as a few rows.

    A row that has never had a gradient has no momentum, so the dense step would only decay it.
    """

    def __init__(self, groups: Iterable[object], **keywords: object) -> None:
        super().__init__(groups, **keywords)
        self._moving: dict[torch.Tensor, torch.Tensor] = {}

    def clip(self, weights: Iterable[torch.Tensor], max_norm: float) -> torch.Tensor:
        """`clip_grad_norm_`, except that the next step divides the gradients as it reads them."""
        squares = []
        for weight in weights:
            if weight.grad is not None:
                if weight.grad.is_sparse:
                    weight.grad = weight.grad.coalesce()
                numbers = (weight.grad.values() if weight.grad.is_sparse else weight.grad).flatten()
                squares += [part.dot(part) for part in numbers.split(1 << 20)]  # A longer sum would round badly.
        norm = torch.stack(squares).sum().sqrt()
        # The fused kernel divides the gradients by this attribute.
        self.grad_scale = None if norm <= max_norm else ((norm + 1e-6) / max_norm).float()
        return norm

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None and weight.grad.is_sparse:
                    self._step_rows(weight, group)
        super().step()
        self.grad_scale = None

    def _step_rows(self, table: torch.Tensor, group: dict[str, Any]) -> None:
        """Update the rows that move and take the gradient away, or make it dense if most of them do."""
        gradient, state = table.grad.coalesce(), self.state[table]
        ids = gradient.indices()[0]
        if not state:
            state.update(step=torch.zeros(()), exp_avg=_untouched_zeros(table), exp_avg_sq=_untouched_zeros(table))
            self._moving[table] = torch.zeros(len(table), dtype=torch.bool)
        elif table not in self._moving:  # The state came from a checkpoint.
            self._moving[table] = state["exp_avg"].any(1) | state["exp_avg_sq"].any(1)
        self._moving[table][ids[gradient.values().any(1)]] = True
        moving = self._moving[table].nonzero()[:, 0]
        if len(moving) > _SPARSE_UP_TO * len(table):
            table.grad = torch.zeros_like(table).index_copy_(0, ids, gradient.values())
            return

        table.grad = None
        wholes = (table, state["exp_avg"], state["exp_avg_sq"])
        rows, mean, square = (whole.index_select(0, moving) for whole in wholes)
        given = self._moving[table][ids]
        row_grads = torch.zeros_like(rows).index_copy_(
            0, torch.searchsorted(moving, ids[given]), gradient.values()[given]
        )
        settings = {name: group[name] for name in ("lr", "eps", "weight_decay", "amsgrad", "maximize", "fused")}
        settings.update(zip(("beta1", "beta2"), group["betas"]), grad_scale=getattr(self, "grad_scale", None))
        adamw([rows], [row_grads], [mean], [square], [], [state["step"]], **settings)
        if group["weight_decay"]:
            table.mul_(1 - group["lr"] * group["weight_decay"])
        for whole, part in zip(wholes, (rows, mean, square)):
            whole.index_copy_(0, moving, part)


def _untouched_zeros(like: torch.Tensor) -> torch.Tensor:
    """Takes memory only where it is written to. The heap's would be cleared, or mapped a huge page at a time."""
    pages = mmap.mmap(-1, like.numel() * like.element_size(), flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=like.dtype).view(like.shape)
