"""Check the fast path against the stock code on a tiny random twin of the model."""

from __future__ import annotations

import re
from typing import Callable

import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel

from sm_launch.entry_points.hf.dataset.batches import IGNORED
from sm_launch.entry_points.hf.dataset.objective import REGRESSION, SEVERAL_LABELS
from sm_launch.entry_points.hf.fast import twins
from sm_launch.entry_points.hf.fast.decoder import Decoder, Unpackable
from sm_launch.entry_points.hf.fast.ends import FastForward, Logits
from sm_launch.entry_points.hf.fast.unpadded import Unpadded
from sm_launch.entry_points.hf.fast.verdict import Verdict
from sm_launch.entry_points.hf.model import adapters, padded_forward
from sm_launch.entry_points.hf.model.families import is_decoder, reads_token_types

_TOLERANCE = 1e-4  # This is relative. Some stock code takes its softmax or its norms in fp32 in any model.


def fast_forward(
    model: PreTrainedModel,
    head: str,
    wrap: Callable[[Callable], Callable] = lambda function: function,
    packs: bool = True,
    twin: PreTrainedModel | None = None,
) -> FastForward:
    """The model's fast forward pass, or the same one around its twin."""
    if not is_decoder(model.config):
        return Unpadded(twin or model, head, wrap)
    return Decoder(twin or model, head, wrap, twins.logits_of(model) if head == "vocabulary" else Logits(), packs)


def verdict(model: PreTrainedModel, head: str, device: torch.device) -> Verdict:
    usual = torch.get_default_dtype()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            twin = twins.make(model)
            _restrict_like(twin, model)
            batch = [tensor.to(device) for tensor in _batch(twin.config, head)]
            torch.set_default_dtype(torch.float64)  # Otherwise 4.49 overflows a mask of the default type.
            return _judge(model, twin.to(device), head, batch)
    except Exception as error:  # Whatever a new release has moved, the stock path still trains.
        return Verdict(_raised(error))
    finally:
        torch.set_default_dtype(usual)


def _raised(error: Exception) -> str:
    return f"its check on a tiny twin raised {type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}"


def _restrict_like(twin: PreTrainedModel, model: PreTrainedModel) -> None:
    """Give the twin the model's adapters and frozen weights."""
    if adapters.adapted(model):
        targets = [adapters.adapted(layer) for layer in adapters.layers_of(model)[1]]
        first = next(number for number, names in enumerate(targets) if names)
        adapters.inject(twin, sorted({name for names in targets for name in names}), first, 2, alpha=4, dropout=0.0)
        twin.double().eval()
    frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    for name, weight in twin.named_parameters():
        weight.requires_grad_(name not in frozen)
        if ".lora_B." in name:  # At zero, an adapter that was passed over would change no loss.
            torch.nn.init.normal_(weight, std=0.1)


def _batch(config: PretrainedConfig, head: str) -> tuple[Tensor, ...]:
    # Padding is shorter than the twin's window. In fp64, the stock code gives NaN for a query that sees nothing.
    columns, lengths = torch.arange(9), torch.tensor([[7], [9], [8]])
    real = columns < lengths
    pad = max(getattr(config.get_text_config(), "pad_token_id", None) or 0, 0)
    input_ids = torch.randint(2, twins.VOCABULARY, real.shape).masked_fill(~real, pad)
    if head == "example":
        wanted = columns == (lengths - 1 if is_decoder(config) else torch.zeros_like(lengths))
    else:
        wanted = real & (columns % 3 == 1)
    labels = torch.randint(twins.VOCABULARY if head == "vocabulary" else config.num_labels, real.shape)
    return input_ids, real.long(), labels.masked_fill(~wanted, IGNORED)


def _judge(model: PreTrainedModel, twin: PreTrainedModel, head: str, batch: list[Tensor]) -> Verdict:
    input_ids, mask, labels = batch
    config, targets, types = twin.config, None, None
    if head == "example" and config.problem_type in (REGRESSION, SEVERAL_LABELS):
        targets = torch.rand(len(labels), config.num_labels).to(labels.device)
    if head == "example" and reads_token_types(config):
        types = (mask.cumsum(1) > 3) * mask
    stock, _ = padded_forward.forward(twin, input_ids, mask, labels, 1.0, 0.0, targets, types)
    expected = _gradients(twin, stock)
    # Which experts a batch reaches depends on its tokens, and which layers on chance.
    varies = getattr(twin.config, "layerdrop", 0) or any(re.search(r"experts\.\w*\d", name) for name in expected)
    uses_every_weight = None if varies else len(expected) == sum(weight.requires_grad for weight in twin.parameters())

    def difference(twin: PreTrainedModel, packs: bool) -> str | None:
        fast = fast_forward(model, head, packs=packs, twin=twin)
        ours, _ = fast.forward(input_ids, mask, labels, 1.0, 0.0, None, targets, types)
        if not torch.isclose(ours.double(), stock.double(), rtol=_TOLERANCE / 10):
            if packs and _mixes_examples(fast, input_ids, mask, labels):
                return "its layers would carry one example over into the next"
            return f"on a tiny twin its loss is {ours.item():.5f} and the stock code's {stock.item():.5f}"
        actual = _gradients(twin, ours)
        allowed = _TOLERANCE * max(gradient.abs().max() for gradient in expected.values())
        for name in {**expected, **actual}:
            if not (actual.get(name, 0) - expected.get(name, 0)).abs().max() <= allowed:
                return f"on a tiny twin its gradient of {name} differs from the stock code's"
        return None

    try:
        obstacle = difference(twin, packs=True)
    except Unpackable as error:
        obstacle = str(error)
    except Exception as error:  # The loss may still serve.
        obstacle = _raised(error)
    if not (obstacle and head == "vocabulary" and is_decoder(twin.config)):
        return Verdict(obstacle, False, uses_every_weight)
    try:
        fresh = twins.make(model)
        _restrict_like(fresh, model)
        fresh.load_state_dict(twin.state_dict())
        loss_only = not difference(fresh.to(input_ids.device), packs=False)
    except Exception:
        loss_only = False
    return Verdict(obstacle, loss_only, uses_every_weight)


def _gradients(twin: PreTrainedModel, loss: Tensor) -> dict[str, Tensor]:
    names, weights = zip(*((name, weight) for name, weight in twin.named_parameters() if weight.requires_grad))
    gradients = torch.autograd.grad(loss, weights, allow_unused=True)
    return {name: gradient for name, gradient in zip(names, gradients) if gradient is not None}


@torch.no_grad()
def _mixes_examples(fast: FastForward, input_ids: Tensor, mask: Tensor, labels: Tensor) -> bool:
    labels, changed = labels.clone(), input_ids.clone()
    labels[0], changed[0] = IGNORED, input_ids[1]
    first, second = (fast.forward(ids, mask, labels, 1.0, 0.0)[0] for ids in (input_ids, changed))
    return not torch.isclose(first, second, rtol=1e-6)
