"""The loss through the model's own forward pass, for where the fast path cannot run. Its shapes are fixed for XLA."""

from __future__ import annotations

import sys

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from sm_launch.entry_points.hf.dataset.batches import IGNORED


def forward(
    model: torch.nn.Module,
    input_ids: torch.Tensor,
    attention_mask: torch.Tensor,
    labels: torch.Tensor,
    scale: torch.Tensor | float,
    smoothing: float,
    targets: torch.Tensor | None = None,
    token_type_ids: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The summed loss times `scale`, and the logits: one row for each position, or for each example."""
    stock = getattr(model, "module", model)
    others = other_inputs(stock, input_ids) if token_type_ids is None else {"token_type_ids": token_type_ids}
    outputs = model(input_ids=input_ids, attention_mask=attention_mask, return_dict=True, **others)
    logits = outputs["logits"].to(torch.promote_types(outputs["logits"].dtype, torch.float32))
    # An example's class stands at one of its positions, and what marks the others is negative.
    labels = labels.max(1).values if logits.dim() == 2 else labels
    if targets is not None:
        loss = (target_losses(logits, targets, smoothing) * (labels != IGNORED)).sum()
    else:
        # A sum is zero for a batch with no label, where a mean is NaN.
        loss = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="sum", label_smoothing=smoothing)
    balancing = balancing_loss(stock, outputs)
    if balancing is not None:
        loss = loss + balancing * (labels != IGNORED).sum()
    return loss * scale, logits


def target_losses(logits: torch.Tensor, targets: torch.Tensor, smoothing: float) -> torch.Tensor:
    """Each example's loss, as the stock models have it. One output is a number, and several are labels."""
    targets = targets.to(logits.dtype)
    if logits.shape[1] == 1:
        return (logits - targets).square()[:, 0]
    return F.binary_cross_entropy_with_logits(logits, targets * (1 - smoothing) + smoothing / 2, reduction="none").mean(
        1
    )


def other_inputs(model: PreTrainedModel, input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
    """In Transformers 5.3, a Gemma 3 that can see refuses to train unless it is told that no token is an image's."""
    return {"token_type_ids": torch.zeros_like(input_ids)} if model.config.model_type == "gemma3" else {}


def balancing_loss(model: PreTrainedModel, outputs: ModelOutput) -> torch.Tensor | None:
    """What a mixture of experts adds to the mean loss. It depends on the batch, so evaluation leaves it out."""
    loss = outputs.get("aux_loss")
    if not (isinstance(loss, torch.Tensor) and torch.is_grad_enabled()):
        return None
    owners, names = (model, model.config.get_text_config()), ("router_aux_loss_coef", "aux_loss_coef")
    return loss * next((getattr(owner, name) for owner in owners for name in names if hasattr(owner, name)), 0.0)


class LabelledOnly:
    """Runs a masked language model's head on only `most` positions of each example, which include the labelled ones."""

    def __init__(self, model: PreTrainedModel, most: int) -> None:
        if model.base_model is model or model.config.is_encoder_decoder or model.config.model_type == "perceiver":
            most = sys.maxsize  # These have no head that reads the encoder's positions one by one.
        self._most = most
        self._positions: torch.Tensor | None = None
        model.base_model.register_forward_hook(self._narrow)

    def choose(self, labels: torch.Tensor) -> torch.Tensor:
        """The labels of the positions that the next pass keeps."""
        if labels.shape[1] <= self._most:
            self._positions = None
            return labels
        self._positions = (labels != IGNORED).float().topk(self._most).indices
        return labels.gather(1, self._positions)

    def spread(self, predictions: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Each prediction back at its position."""
        if self._positions is None:
            return predictions
        return torch.zeros_like(labels).scatter(1, self._positions, predictions)

    def _narrow(self, module: torch.nn.Module, inputs: object, output: ModelOutput) -> None:
        if self._positions is not None:
            hidden = output.last_hidden_state
            output["last_hidden_state"] = hidden.gather(1, self._positions[..., None].expand(-1, -1, hidden.shape[2]))
