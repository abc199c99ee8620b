"""The two ends of a forward pass, which encoders and decoders share: looking up words, and the loss."""

from __future__ import annotations

import contextlib
from typing import Callable, Iterator, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from transformers import PreTrainedModel

from sm_launch.entry_points.hf.dataset.batches import IGNORED, PackedRows
from sm_launch.entry_points.hf.fast.vocabulary import vocabulary_loss
from sm_launch.entry_points.hf.model.padded_forward import target_losses


class Logits(NamedTuple):
    """What a model does to its head's result: it multiplies it, and then bends it towards a cap with a tanh."""

    factor: float = 1.0
    cap: float | None = None


class Targets(NamedTuple):
    labels: Tensor
    scale: Tensor | float
    smoothing: float
    # In place of the labels, what each output of each example should be.
    values: Tensor | None = None


class FastForward:
    """Stands in for one model's `forward`. Its class, its weights and what it saves stay stock."""

    def __init__(self, model: PreTrainedModel, head: str, logits: Logits) -> None:
        self._model, self._head, self._logits = model, head, logits
        self._projection = model.get_output_embeddings() if head == "vocabulary" else None
        if self._projection is not None and type(self._projection) is not nn.Linear:
            raise NotImplementedError(f"its head is a {type(self._projection).__name__}")
        self._tied_table: Tensor | None = None
        self._predictions: Tensor | None = None
        # This is set for an optimizer that can take the word table's gradient as a few rows.
        self.sparse_words = False
        # ZeRO 2 sums the workers' gradients in the order that they appear, so there no batch may take a shortcut.
        self.same_order_for_all_batches = False

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        labels: Tensor,
        scale: Tensor | float,
        smoothing: float,
        rows: PackedRows | None = None,
        values: Tensor | None = None,
        token_types: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The summed loss times `scale`, and in evaluation each label's logits or token. Padding is on the right."""
        rows = (rows or PackedRows.of(attention_mask.bool(), labels != IGNORED)).to(input_ids.device)
        with self._cheaper_look_up():
            targets = Targets(rows.labelled.pack(labels), scale, smoothing, values)
            return self._run(input_ids, attention_mask, rows, targets, token_types)

    def _run(
        self, input_ids: Tensor, attention_mask: Tensor, rows: PackedRows, targets: Targets, token_types: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    @property
    def _is_sharded(self) -> bool:
        """Under ZeRO 3 a weight is whole only while its own module is being called."""
        return hasattr(self._model.get_input_embeddings().weight, "ds_id")

    def _cheaper_look_up(self) -> contextlib.AbstractContextManager[None]:
        """Spare the word table a gradient that is nearly all zeros."""
        words = self._model.get_input_embeddings()
        tied = self._projection is not None and self._projection.weight is words.weight
        words.sparse = self.sparse_words and not tied
        is_plain = type(words) is nn.Embedding and not self._is_sharded
        if not (tied and is_plain and words.weight.requires_grad):
            return contextlib.nullcontext()

        def look_up(ids: Tensor) -> Tensor:
            vectors, self._tied_table = _TiedLookup.apply(words.weight, ids.flatten(), words.padding_idx)
            return vectors.unflatten(0, ids.shape)

        return replaced(words, look_up)

    def _projecting_to_loss(self, targets: Targets, chosen: Tensor | None) -> contextlib.AbstractContextManager[None]:
        """The projection onto the vocabulary returns the loss of the chosen rows, so ZeRO 3 has its weight whole."""
        projection, (factor, cap) = self._projection, self._logits
        assert projection is not None

        def loss_of(hidden: Tensor) -> Tensor:
            table, self._tied_table = projection.weight if self._tied_table is None else self._tied_table, None
            hidden, bias = hidden.flatten(0, -2), projection.bias
            if chosen is not None:
                hidden = hidden.index_select(0, chosen)
            if factor != 1:
                hidden, bias = hidden * factor, None if bias is None else bias * factor
            loss, self._predictions = vocabulary_loss(
                hidden, table, bias, targets.labels, targets.scale, targets.smoothing, cap
            )
            return loss

        return replaced(projection, loss_of)


def class_loss(logits: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if targets.values is not None:  # A batch with no example still has a filler row of them.
        return target_losses(logits, targets.values[: len(logits)], targets.smoothing).sum() * targets.scale, logits
    loss = F.cross_entropy(logits, targets.labels, reduction="sum", label_smoothing=targets.smoothing)
    return loss * targets.scale, logits


@contextlib.contextmanager
def replaced(module: nn.Module, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """The module's hooks still run."""
    own = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if own:
            module.forward = own


class _TiedLookup(torch.autograd.Function):
    """Rows of an embedding table, and the table itself for the one projection that shares it.

    Autograd would give the look-up a gradient of the table's size, nearly all zeros, and add it to the
    projection's. Here the few rows are added straight into that one.
    """

    @staticmethod
    def forward(ctx: FunctionCtx, table: Tensor, ids: Tensor, padding_id: int | None) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(ids)
        ctx.padding_id = padding_id
        return table.index_select(0, ids), table.view_as(table)

    @staticmethod
    def backward(ctx: FunctionCtx, rows_grad: Tensor, table_grad: Tensor) -> tuple[Tensor, None, None]:
        (ids,) = ctx.saved_tensors
        if ctx.padding_id is not None:
            rows_grad = rows_grad.masked_fill((ids == ctx.padding_id)[:, None], 0)
        return table_grad.index_add_(0, ids, rows_grad), None, None
