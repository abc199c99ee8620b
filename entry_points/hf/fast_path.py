"""Decide whether a model gets the fast path, by checking it against the stock code on a tiny twin."""

from __future__ import annotations

import copy
import types
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from sm_launch.entry_points.hf import unpadded
from sm_launch.entry_points.hf.errors import UsageError
from sm_launch.entry_points.hf.families import FAMILIES
from sm_launch.entry_points.hf.requirements import FAST_PATH_SINCE, release

_TWIN_VOCABULARY = 32
_TOLERANCE = 1e-5  # relative; some stock code takes its softmax in fp32 whatever the model's type


def enable(model: Any, mode: str, args: Any, static_shapes: bool) -> str | None:
    """Put `model` on the fast path, or return the reason why it stays on the stock one."""
    if mode == "off":
        return "--fast_path is off"
    reason = _obstacle(model, args, static_shapes) or twin_difference(model, args.device)
    if reason is None:
        # Only this instance's forward changes: its class, its weights and what it saves stay stock.
        model.forward = types.MethodType(unpadded.forward, model)
    elif mode == "on":
        raise UsageError(f"--fast_path on cannot be met: {reason}. Use --fast_path auto to train without it.")
    return reason


def _obstacle(model: Any, args: Any, static_shapes: bool) -> str | None:
    if static_shapes:
        return "the compiler needs fixed shapes"
    if release(transformers.__version__) < FAST_PATH_SINCE:
        return f"it needs Transformers 4.49 or later, and this is {transformers.__version__}"
    if model.config.model_type not in FAMILIES:
        return f"it knows {', '.join(FAMILIES)}, and this model is {model.config.model_type}"
    if args.torch_compile:
        return "its changing shapes would make torch.compile compile again and again"
    if args.neftune_noise_alpha:
        return "NEFTune scales its noise by the padded length"
    return None


def twin_difference(model: Any, device: torch.device) -> str | None:
    """How loss and gradients differ between the two paths on a tiny random twin, or None if they agree."""
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            twin, batch = _twin(model), _twin_batch(model.config.pad_token_id)
        return _compare(twin.to(device), *(tensor.to(device) for tensor in batch))
    except Exception as error:  # whatever a new release has moved, the stock path still trains
        return f"its check on a tiny twin raised {type(error).__name__}: {' '.join(str(error).split())}"


def _twin(model: Any) -> Any:
    config = copy.deepcopy(model.config)
    config.num_hidden_layers, config.num_attention_heads, config.hidden_size = 2, 2, 16
    config.vocab_size = _TWIN_VOCABULARY + (config.pad_token_id or 0)
    setattr(config, FAMILIES[config.model_type].inner_size, 24)
    twin = type(model)(config)
    with torch.no_grad():
        # Fresh weights are so small, and biases so even, that a wrong mask or position would hardly show.
        for weight in twin.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.3)
    return twin.double().eval()  # in fp32 a GPU may round to TF32, which would pass for a difference


def _twin_batch(pad_id: int | None) -> tuple[torch.Tensor, ...]:
    real = torch.arange(9) < torch.tensor([[4], [9], [1], [6]])
    input_ids = torch.randint(_TWIN_VOCABULARY, real.shape).masked_fill(~real, pad_id or 0)
    wanted = real & (torch.arange(9) % 3 == 1)
    return input_ids, real.long(), wanted, torch.randint(_TWIN_VOCABULARY, (int(wanted.sum()),))


def _compare(twin: Any, input_ids: Any, attention_mask: Any, wanted: Any, labels: Any) -> str | None:
    names, weights = zip(*twin.named_parameters())
    stock_logits = twin(input_ids=input_ids, attention_mask=attention_mask, return_dict=True).logits
    stock = F.cross_entropy(stock_logits[wanted], labels)
    fast = F.cross_entropy(unpadded.forward(twin, input_ids, attention_mask, wanted), labels)
    if not torch.isclose(fast, stock, rtol=_TOLERANCE):
        return f"on a tiny twin its loss is {fast.item():.5f} and the stock code's {stock.item():.5f}"
    expected, actual = torch.autograd.grad(stock, weights), torch.autograd.grad(fast, weights)
    allowed = _TOLERANCE * max(gradient.abs().max() for gradient in expected)
    for name, right, ours in zip(names, expected, actual):
        if not (ours - right).abs().max() <= allowed:
            return f"on a tiny twin its gradient of {name} differs from the stock code's"
    return None
