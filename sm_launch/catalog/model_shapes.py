"""A model's shape, from what is on this machine or from its name. The network is never asked."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from sm_launch.planning.memory_estimate import HEADS, INNER, WIDTH, ModelShape, shape_of, size_of
from sm_launch.planning.workload import Typed
from sm_launch.spec import JobSpec

_MOST_CONFIG_BYTES = 1 << 20
_KEYS = """model_type num_hidden_layers hidden_size vocab_size intermediate_size num_attention_heads
    num_key_value_heads tie_word_embeddings head_dim""".split()
# Names on the hub, less their owner, with as many of the keys above as they need.
_WELL_KNOWN: dict[str, tuple[Any, ...]] = {
    "distilbert-base-uncased": ("distilbert", 6, 768, 30522),
    "bert-base-uncased": ("bert", 12, 768, 30522),
    "bert-base-cased": ("bert", 12, 768, 28996),
    "bert-large-uncased": ("bert", 24, 1024, 30522),
    "bert-large-cased": ("bert", 24, 1024, 28996),
    "roberta-base": ("roberta", 12, 768, 50265),
    "roberta-large": ("roberta", 24, 1024, 50265),
    "xlm-roberta-base": ("xlm-roberta", 12, 768, 250002),
    "xlm-roberta-large": ("xlm-roberta", 24, 1024, 250002),
    "distilgpt2": ("gpt2", 6, 768, 50257),
    "gpt2": ("gpt2", 12, 768, 50257),
    "gpt2-medium": ("gpt2", 24, 1024, 50257),
    "gpt2-large": ("gpt2", 36, 1280, 50257),
    "gpt2-xl": ("gpt2", 48, 1600, 50257),
    "opt-125m": ("opt", 12, 768, 50272),
    "opt-1.3b": ("opt", 24, 2048, 50272),
    "opt-2.7b": ("opt", 32, 2560, 50272),
    "opt-6.7b": ("opt", 32, 4096, 50272),
    "opt-13b": ("opt", 40, 5120, 50272),
    "opt-30b": ("opt", 48, 7168, 50272),
    "opt-66b": ("opt", 64, 9216, 50272),
    **dict.fromkeys(["llama-7b", "llama-2-7b"], ("llama", 32, 4096, 32000, 11008)),
    **dict.fromkeys(["llama-13b", "llama-2-13b"], ("llama", 40, 5120, 32000, 13824)),
    "qwen2.5-0.5b": ("qwen2", 24, 896, 151936, 4864, 14, 2, True),
    "qwen2.5-1.5b": ("qwen2", 28, 1536, 151936, 8960, 12, 2, True),
    "qwen3-0.6b": ("qwen3", 28, 1024, 151936, 3072, 16, 8, True, 128),
    "qwen3-1.7b": ("qwen3", 28, 2048, 151936, 6144, 16, 8, True, 128),
    "smollm2-135m": ("llama", 30, 576, 49152, 1536, 9, 3, True),
    "smollm2-360m": ("llama", 32, 960, 49152, 2560, 15, 5, True),
    "smollm2-1.7b": ("llama", 24, 2048, 49152, 8192, 32, 32, True),
}
_BILLIONS = re.compile(r"(?:^|[-_])(?:(\d{1,2})x)?(\d{1,3}(?:[._]\d{1,2})?)b(?=$|[-_])")
# In such a name the size may be that of another model, or count tokens.
_NOT_ITS_SIZE = re.compile(r"tiny-|random|dummy|test|draft|eagle|lora|adapter|tokens|\d+m($|[-_])|bert|gpt2")
_FAMILIES = re.compile(
    r"llama|mi[sx]tral|qwen|gemma|phi|falcon|opt|bloom|pythia|gpt|olmo|granite|smollm|deepseek|yi|mpt"
)


def shape_for(spec: JobSpec, folder: str | None) -> ModelShape | None:
    from sm_launch.planning import builtin_trainer  # it imports the survey, which imports this

    options = Typed(builtin_trainer.options(spec, is_default_job=False))
    return find_shape(options.text("model"), folder, options)


def find_shape(model: str, folder: str | None, options: Typed | None = None) -> ModelShape | None:
    """``folder`` is where the job takes the model from, if not from the hub."""
    config = _read(Path(folder, "config.json")) if folder else _cached_config(model) or _known_config(model)
    if options and options.is_on("from_scratch"):
        return shape_of(_resized(config, options))
    return shape_of(config) or (None if folder else shape_by_name(model))


def _resized(config: dict[str, Any], options: Typed) -> dict[str, Any]:
    """As the trainer resizes a model. ``shape_of`` reads these names before a model's own."""
    width, heads, inner = (size_of(config, *names) for names in (WIDTH, HEADS, INNER))
    new_width, new_heads = options.number("hidden_size") or width, options.number("num_heads") or heads
    sizes = {
        "hidden_size": new_width,
        "num_attention_heads": new_heads,
        "num_hidden_layers": options.number("num_layers"),
        "intermediate_size": options.number("inner_size") or inner * new_width // (width or 1),
        "max_position_embeddings": options.number("num_positions") or options.number("max_seq_length"),
    }
    resized = {**config, **{key: size for key, size in sizes.items() if size}}
    if (new_width, new_heads) != (width, heads):
        group = heads // (size_of(config, "num_key_value_heads") or heads or 1) or 1
        keys = new_heads if new_heads % group else new_heads // group
        resized.update(head_dim=0, word_embed_proj_dim=0, num_key_value_heads=keys)
    return resized


def _known_config(model: str) -> dict[str, Any]:
    name = model.rpartition("/")[2].lower()
    plain = re.sub(r"(-instruct|-base|-chat)?(-hf)?$", "", name)
    return dict(zip(_KEYS, _WELL_KNOWN.get(name) or _WELL_KNOWN.get(plain, ()), strict=False))


def shape_by_name(model: str) -> ModelShape | None:
    if config := _known_config(model):
        return shape_of(config)
    name = model.rpartition("/")[2].lower()
    # In Llama-3_8B, 3 is the version; in stablelm-1_6b, it is not. The smaller reading is the safe one.
    size = _BILLIONS.search(name)
    if not (size and _FAMILIES.search(name)) or _NOT_ITS_SIZE.search(name):
        return None
    # Names round up by as much as a tenth, and experts share their attention.
    return ModelShape(int(float(size[2].replace("_", ".")) * 0.9e9 * max(1, 0.8 * int(size[1] or 1))))


def _cached_config(model: str) -> dict[str, Any]:
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    hub = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    folder = Path(os.path.expanduser(hub), f"models--{model.replace('/', '--')}")
    try:
        return _read(folder / "snapshots" / (folder / "refs" / "main").read_text().strip() / "config.json")
    except (OSError, ValueError):
        return {}


def _read(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes()) if path.is_file() and path.stat().st_size <= _MOST_CONFIG_BYTES else {}
    except (OSError, ValueError, RecursionError):
        return {}
    return config if isinstance(config, dict) else {}
