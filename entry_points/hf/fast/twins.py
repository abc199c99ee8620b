"""A tiny random twin of any model: all its layers and settings, at sizes where each setting shows in a few tokens."""

from __future__ import annotations

import contextlib
import copy
import re
from typing import Iterator, NamedTuple
from weakref import WeakKeyDictionary

import torch
from transformers import PretrainedConfig, PreTrainedModel

from sm_launch.entry_points.hf.fast.ends import Logits, replaced
from sm_launch.entry_points.worker.deepspeed_hooks import unsharded

VOCABULARY = 32
_HEADS, _MOST_WEIGHTS = 4, 30_000_000
# Families name their sizes freely, so these are parts of names.
_KEPT = r"token_id|token_index|_layers?(_|$)(?!input)|^layer|pattern|period"
_INNER = r"intermediate|inner|ffn|d_?ff|dim_ff|hidden_dim|rank$|proj_dim|per_layer_input|router_hidden"
_AT_MOST = {
    r"topk_group|^(mamba_)?n_?groups": 1,
    r"experts_per_tok|top_k|moe_topk|moe_k$|^n_group$": 2,
    r"experts$|expert_num": 4,
    r"rotary_dim|state": 8,
    # Whatever begins to act only in a long example.
    r"window|chunk_size|local_attention|topk|floor|original_max_position": 3,
}
# The check's packed row is longer than this, and none of its examples is.
_POSITIONS = 16
_LOGITS: WeakKeyDictionary[PreTrainedModel, Logits] = WeakKeyDictionary()


def make(model: PreTrainedModel, head_size: int = 16) -> PreTrainedModel:
    """It is in fp64, since in fp32 a GPU may round to TF32, which would pass for a difference."""
    config = copy.deepcopy(model.config)
    _shrink(config, head_size, is_text=True)
    with _undisturbed():
        with torch.device("meta"):
            weights = type(model)(copy.deepcopy(config)).num_parameters()
        if weights > _MOST_WEIGHTS:
            raise ValueError("its configuration has sizes that cannot be made small")
        twin = type(model)(config)
        with torch.no_grad():
            # Fresh weights are so small, and biases so even, that a wrong mask or position would hardly show.
            for weight in twin.parameters():
                weight.add_(torch.randn_like(weight), alpha=0.05)
    return twin.double().eval()


def logits_of(model: PreTrainedModel) -> Logits:
    """Shows a twin a small and a huge logit. It is wider than the check's, which so finds any that depend on that."""
    if model not in _LOGITS:
        twin = make(model, head_size=32)
        small, huge = 2.0**-20, 2.0**40
        probe = torch.tensor([[[small, huge]]], dtype=torch.float64, device="cpu")
        with _undisturbed(), torch.no_grad(), replaced(twin.get_output_embeddings(), lambda _: probe.clone()):
            of_small, of_huge = twin(input_ids=torch.tensor([[2]]), use_cache=False).logits.flatten().tolist()
        _LOGITS[model] = Logits(float(f"{of_small / small:.9g}"), of_huge if of_huge < huge**0.5 else None)
    return _LOGITS[model]


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Leaves the job's random numbers alone."""
    with unsharded(), torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        yield


class _Sizes(NamedTuple):
    """The real model's, against which its other sizes are read, and the size of the twin's heads."""

    width: int
    heads: int
    head: int
    vocabulary: int
    new_head: int


def _shrink(config: PretrainedConfig, head_size: int, is_text: bool, outer: _Sizes | None = None) -> None:
    settings = vars(config)
    width, heads = (
        settings.get(name) or getattr(config, name, 0) or 0 for name in ("hidden_size", "num_attention_heads")
    )
    head = settings.get("qk_rope_head_dim") or settings.get("head_dim") or width // max(heads, 1)
    old = _Sizes(width, heads, head, getattr(config, "vocab_size", 0) or 0, head_size)
    old = old if width or not outer else outer
    for name, value in list(settings.items()):
        if isinstance(value, PretrainedConfig):
            _shrink(value, head_size, is_text and not re.search("vision|audio", name), old)
        elif hasattr(value, "per_layer_overrides"):
            value.per_layer_overrides = _smaller(name, value.per_layer_overrides, old)
        elif not is_text and re.search("num_hidden_layers|depth|num_blocks", name):
            settings[name] = 1
        else:
            settings[name] = _smaller(name, value, old)
    if "expand" in settings and "head_dim" in settings:  # Mamba's heads share out a wider state.
        settings["head_dim"] = settings["expand"] * head_size
    if settings.get("attn_logit_softcapping"):
        settings["attn_logit_softcapping"] = 0.2
    if settings.get("use_sliding_window") is False:  # The masks of 4.49 would apply it all the same.
        settings["sliding_window"] = None
    settings.pop("quantization_config", None)
    # The plainest code is the definition: in some releases the others leave out a cap, or cannot run in fp64.
    settings.update(_attn_implementation_internal="eager", _experts_implementation_internal="eager")


def _smaller(name: str, value: object, old: _Sizes) -> object:
    if isinstance(value, dict) and "label" not in name:
        return {key: _smaller(str(key), each, old) for key, each in value.items()}
    if isinstance(value, list):
        if name in ("long_factor", "short_factor"):
            return (value * old.new_head)[: len(value) * old.new_head // old.head]
        if name == "mrope_section":
            share, rest = divmod(sum(value) * old.new_head // old.head, len(value))
            return [share + rest, *[share] * (len(value) - 1)]
        return [_smaller(name.replace("_per_layer", ""), each, old) for each in value]
    return _size(name, value, old) if type(value) is int and value > 0 else value


def _size(name: str, size: int, old: _Sizes) -> int:
    width = _HEADS * old.new_head
    if name == "pad_token_id":
        return 1
    if re.search(_KEPT, name):
        return size
    if re.search("(key_value|kv)_heads|query_groups", name):
        return _HEADS if size >= old.heads else min(size, _HEADS // 2)
    if re.search("heads$|n_head$", name):
        return _HEADS
    if re.search("head_?dim|dim_head|d_head|kv_channels", name):
        return old.new_head * (2 if re.match("mamba|qk_head|attention_head|global", name) else 1)
    if "vocab_size" in name:
        return VOCABULARY if size >= old.vocabulary else VOCABULARY - 2
    for pattern, most in _AT_MOST.items():
        if re.search(pattern, name):
            return min(size, most)
    if re.search("max_position_embeddings|n_positions|n_ctx|max_seq_len", name):
        return _POSITIONS
    if size in (old.width, 2 * old.width):
        return size * width // old.width
    if name == "mamba_d_ssm":
        return 2 * width
    return min(size, 24) if re.search(_INNER, name) else size
