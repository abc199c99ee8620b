"""How a batch becomes a loss and predictions: on the fast path if it can, otherwise through the stock code."""

from __future__ import annotations

import os
import shutil
import types
from typing import Callable

import torch
import transformers
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel, TrainingArguments

from sm_launch.entry_points.hf.dataset.batches import IGNORED, Batch
from sm_launch.entry_points.hf.fast import allocator
from sm_launch.entry_points.hf.fast.verdict import Verdict
from sm_launch.entry_points.hf.model import padded_forward
from sm_launch.entry_points.hf.model.families import ENCODERS, is_decoder
from sm_launch.entry_points.hf.options.parsing import Options
from sm_launch.entry_points.hf.releases import FAST_PATH_SINCE, release
from sm_launch.entry_points.hf.trainer_log import Report
from sm_launch.entry_points.hf.usage_error import UsageError

Wrap = Callable[[Callable], Callable]


class ForwardPass:
    """`wrap` is torch.compile or the identity. The `model` of each call may be DDP's wrapper around this one."""

    def __init__(
        self,
        model: PreTrainedModel,
        head: str,
        fast: bool,
        device: torch.device,
        wrap: Wrap,
        most_labels: int | None,
        loss_only: bool = False,
    ) -> None:
        """With `loss_only`, a decoder that is not `fast` still gets the fast path's loss."""
        self.unpadded, self.packs, self._head = None, fast, head
        if fast and getattr(model, "use_kernels", False):
            # The hub's kernels would undo ours at each change between training and evaluation.
            model.use_kernels = False
        fast = fast or loss_only
        self._labelled = padded_forward.LabelledOnly(model, most_labels) if most_labels and not fast else None
        if fast:
            from sm_launch.entry_points.hf.fast.twin_check import fast_forward

            if device.type == "cpu":
                allocator.keep_freed()
            unpadded = self.unpadded = fast_forward(model, head, wrap, self.packs)
            # A method of the model itself, since Accelerate rebinds it when it adds autocast.
            model.forward = types.MethodType(lambda _, *batch: unpadded.forward(*batch), model)
        elif (compiled := wrap(type(model).forward)) is not type(model).forward:
            model.forward = types.MethodType(compiled, model)

    def loss(self, model: nn.Module, batch: Batch, smoothing: float) -> Tensor:
        return self._forward(model, batch, batch["loss_scale"][0], smoothing)[0]

    def predict(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        """The summed loss, and predictions on the device. `at_labels` picks from them once they are on the host."""
        loss, outcome = self._forward(model, batch, 1.0, 0.0)
        if self._head == "example":
            return loss, outcome.float()
        if self._labelled:
            return loss, self._labelled.spread(outcome.argmax(-1), batch["labels"])
        return loss, outcome.argmax(-1) if outcome.is_floating_point() else outcome

    def at_labels(self, predictions: Tensor, labels: Tensor) -> Tensor:
        if self.unpadded:
            return predictions
        by_token = predictions.dim() == 2 and not predictions.is_floating_point()
        return predictions[labels != IGNORED if by_token else (labels != IGNORED).any(1)]

    def _forward(
        self, model: nn.Module, batch: Batch, scale: Tensor | float, smoothing: float
    ) -> tuple[Tensor, Tensor]:
        labels = self._labelled.choose(batch["labels"]) if self._labelled else batch["labels"]
        arguments = (batch["input_ids"], batch["attention_mask"], labels, scale, smoothing)
        extras = batch.get("targets"), batch.get("token_type_ids")
        if self.unpadded:
            return model(*arguments, batch["rows"], *extras)
        return padded_forward.forward(model, *arguments, *extras)


def compiler(options: Options, device: torch.device, static_shapes: bool, report: Report) -> Wrap:
    """torch.compile if the job asks for it. Shapes are symbolic, so that a new batch size is no new compilation."""
    backend, mode = options.torch_compile_backend, options.torch_compile_mode
    if not (options.torch_compile or backend or mode):
        return lambda function: function
    if not hasattr(torch, "compile") or device.type == "xla":
        report.say("torch.compile is off: it needs torch 2, and no XLA.")
        return lambda function: function
    backend = backend or "inductor"
    if device.type == "cpu" and backend == "inductor" and not shutil.which(os.environ.get("CXX", "g++")):
        report.say("torch.compile is off: on a CPU it needs g++, or CXX naming another C++ compiler.")
        return lambda function: function
    if mode in ("reduce-overhead", "max-autotune") and not static_shapes:
        report.say(f"torch.compile leaves out the CUDA graphs of {mode}: each new shape would record another.")
        mode = "max-autotune-no-cudagraphs" if mode == "max-autotune" else None

    def wrap(function: Callable) -> Callable:
        try:
            return torch.compile(function, backend=backend, mode=mode, dynamic=not static_shapes)
        except RuntimeError as error:
            cause = str(error).splitlines()[0].rstrip(".")
            raise UsageError(f"torch.compile cannot start: {cause}. Correct that, or leave out --compile.") from error

    return wrap


def fast_path_verdict(
    model: PreTrainedModel, head: str, mode: str, args: TrainingArguments, static_shapes: bool
) -> Verdict:
    if mode == "off":
        return Verdict("--fast_path is off")
    found = Verdict(_known_obstacle(model.config, args, static_shapes))
    if not found.obstacle:
        from sm_launch.entry_points.hf.fast import twin_check  # It cannot be imported on an old torch.

        found = twin_check.verdict(model, head, args.device)
    if found.obstacle and mode == "on":
        raise UsageError(f"--fast_path on cannot be met: {found.obstacle}. Use --fast_path auto to train without it.")
    return found


def _known_obstacle(config: PretrainedConfig, args: TrainingArguments, static_shapes: bool) -> str | None:
    if static_shapes:
        return "the compiler needs fixed shapes"
    if release(transformers.__version__) < FAST_PATH_SINCE:
        return f"it needs Transformers 4.49 or later, and this is {transformers.__version__}"
    if not (config.model_type in ENCODERS or is_decoder(config)):
        return f"it serves decoders and {', '.join(ENCODERS)}, and this model is {config.model_type}"
    if args.neftune_noise_alpha:  # It acts only in training, so the twin cannot show it.
        return "NEFTune scales its noise by the padded length"
    return None
