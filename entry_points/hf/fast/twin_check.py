"""Check the fast path against the stock code on a tiny random twin of the model."""

from __future__ import annotations

import copy

import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel

from sm_launch.entry_points.hf.dataset.batches import IGNORED
from sm_launch.entry_points.hf.fast.unpadded import Unpadded
from sm_launch.entry_points.hf.model import adapters, padded_forward
from sm_launch.entry_points.hf.model.families import FAMILIES

_VOCABULARY, _HEAD_SIZE = 32, 8
_TOLERANCE = 1e-5  # This is relative. Some stock code takes its softmax or its norms in fp32 in any model.


def difference(model: PreTrainedModel, head: str, device: torch.device) -> str | None:
    """How loss and gradients differ between the two paths, or None if they agree."""
    usual = torch.get_default_dtype()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            twin = make_twin(type(model), model.config)
            _restrict_like(twin, model)
            batch = _batch(twin.config, head)
        torch.set_default_dtype(torch.float64)  # Otherwise 4.49 overflows a mask of the default type.
        return _compare(twin.to(device), head, *(tensor.to(device) for tensor in batch))
    except Exception as error:  # Whatever a new release has moved, the stock path still trains.
        return f"its check on a tiny twin raised {type(error).__name__}: {' '.join(str(error).split())}"
    finally:
        torch.set_default_dtype(usual)


def make_twin(model_class: type[PreTrainedModel], config: PretrainedConfig) -> PreTrainedModel:
    """A small model with every setting of `config` but its sizes."""
    config = copy.deepcopy(config)
    shares_keys = getattr(config, "num_key_value_heads", None) not in (None, config.num_attention_heads)
    projects_words = getattr(config, "word_embed_proj_dim", None) != config.hidden_size
    sizes = {
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2 if shares_keys else 4,
        "head_dim": _HEAD_SIZE,
        "hidden_size": 4 * _HEAD_SIZE,
        "word_embed_proj_dim": (3 if projects_words else 4) * _HEAD_SIZE,
        FAMILIES[config.model_type].inner_size: 24,
        "vocab_size": _VOCABULARY,
        "pad_token_id": None if config.pad_token_id is None else min(config.pad_token_id, 1),
    }
    for name, size in sizes.items():
        if hasattr(config, name):
            setattr(config, name, size)
    twin = model_class(config)
    with torch.no_grad():
        # Fresh weights are so small, and biases so even, that a wrong mask or position would hardly show.
        for weight in twin.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.2)
    return twin.double().eval()  # In fp32 a GPU may round to TF32, which would pass for a difference.


def _restrict_like(twin: PreTrainedModel, model: PreTrainedModel) -> None:
    """Give the twin the adapters and the frozen weights of the model's first layer, its last, and all outside them."""
    prefix, layers = adapters.layers_of(model)
    targets = adapters.adapted(layers[-1])
    if targets:
        adapters.inject(twin, targets, first=0 if adapters.adapted(layers[0]) else 1, rank=2, alpha=4, dropout=0.0)
        twin.double().eval()
    frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    for name, weight in twin.named_parameters():
        weight.requires_grad_(name.replace(f"{prefix}.1.", f"{prefix}.{len(layers) - 1}.") not in frozen)
        if ".lora_B." in name:  # At zero, an adapter that was passed over would change no loss.
            torch.nn.init.normal_(weight, std=0.2)


def _batch(config: PretrainedConfig, head: str) -> tuple[Tensor, ...]:
    columns, lengths = torch.arange(9), torch.tensor([[4], [9], [1], [6]])
    real = columns < lengths
    input_ids = torch.randint(2, _VOCABULARY, real.shape).masked_fill(~real, config.pad_token_id or 0)
    if head == "example":
        wanted = columns == (lengths - 1 if FAMILIES[config.model_type].causal else torch.zeros_like(lengths))
    else:
        wanted = real & (columns % 3 == 1)
    labels = torch.randint(_VOCABULARY if head == "vocabulary" else config.num_labels, real.shape)
    return input_ids, real.long(), labels.masked_fill(~wanted, IGNORED)


def _compare(twin: PreTrainedModel, head: str, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> str | None:
    names, weights = zip(*((name, weight) for name, weight in twin.named_parameters() if weight.requires_grad))
    stock, _ = padded_forward.forward(twin, input_ids, attention_mask, labels, 1.0, 0.0)
    ours, _ = Unpadded(twin, head).forward(input_ids, attention_mask, labels, 1.0, 0.0)
    if not torch.isclose(ours, stock, rtol=_TOLERANCE):
        return f"on a tiny twin its loss is {ours.item():.5f} and the stock code's {stock.item():.5f}"
    expected, actual = (torch.autograd.grad(loss, weights, materialize_grads=True) for loss in (stock, ours))
    allowed = _TOLERANCE * max(gradient.abs().max() for gradient in expected)
    for name, wanted, found in zip(names, expected, actual):
        if not (found - wanted).abs().max() <= allowed:
            return f"on a tiny twin its gradient of {name} differs from the stock code's"
    return None
