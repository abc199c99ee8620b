"""How a batch becomes a loss and predictions: on the fast path if it can, otherwise through the stock code."""

from __future__ import annotations

import types
from typing import Any, Callable

import torch

from sm_launch.entry_points.hf.dataset.batches import IGNORED
from sm_launch.entry_points.hf.fast import allocator
from sm_launch.entry_points.hf.loop import padded_forward


class Passes:
    """`wrap` is torch.compile or the identity. The `model` of each call may be DDP's wrapper around this one."""

    def __init__(
        self,
        model: Any,
        head: str,
        fast: bool,
        device: torch.device,
        wrap: Callable[[Any], Any],
        most_labels: int | None = None,
    ) -> None:
        self.unpadded = None
        self._labelled = padded_forward.LabelledOnly(model, most_labels) if most_labels and not fast else None
        if fast:
            from sm_launch.entry_points.hf.fast.unpadded import Unpadded

            if device.type == "cpu":
                for weight in model.parameters():  # out of the mapped file, into huge pages
                    weight.data = weight.data.clone()
                allocator.keep_freed()
            unpadded = self.unpadded = Unpadded(model, head, wrap)
            # A method of the model itself, since Accelerate rebinds it when it adds autocast.
            model.forward = types.MethodType(lambda _, *batch: unpadded.forward(*batch), model)
        elif (compiled := wrap(type(model).forward)) is not type(model).forward:
            model.forward = types.MethodType(compiled, model)

    def keep_one_order(self) -> None:
        """ZeRO 2 sums the workers' gradients in the order that they appear, so no batch may take a way of its own."""
        if self.unpadded:
            run = self.unpadded._blocks
            self.unpadded._blocks = lambda layer, hidden, rows: run(layer, hidden, rows._replace(few_outputs=False))  # type: ignore[assignment]

    def loss(self, model: Any, batch: dict[str, torch.Tensor], smoothing: float) -> torch.Tensor:
        return self._forward(model, batch, batch["loss_scale"][0], smoothing)[0]

    def predict(self, model: Any, batch: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """The summed loss, and predictions on the device. `of_labels` picks from them once they are on the host."""
        loss, outcome = self._forward(model, batch, 1.0, 0.0)
        if self._labelled:
            return loss, self._labelled.spread(outcome.argmax(-1), batch["labels"])
        return loss, outcome if self.unpadded else outcome.argmax(-1)

    def of_labels(self, predictions: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if self.unpadded:
            return predictions
        return predictions[labels != IGNORED if predictions.dim() == 2 else (labels != IGNORED).any(1)]

    def _forward(self, model: Any, batch: dict[str, torch.Tensor], scale: Any, smoothing: float) -> Any:
        labels = self._labelled.choose(batch["labels"]) if self._labelled else batch["labels"]
        arguments = (batch["input_ids"], batch["attention_mask"], labels, scale, smoothing)
        return model(*arguments) if self.unpadded else padded_forward.forward(model, *arguments)
