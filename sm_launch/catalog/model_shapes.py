"""A model's shape, from what is on this machine or from its name. The network is never asked."""

import functools
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

# Each kind of model has its own name for these sizes in its config.json.
WIDTH = ("hidden_size", "n_embd", "n_embed", "dim")
INNER = ("intermediate_size", "n_inner", "hidden_dim", "ffn_dim")
HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
_BERTS = ("bert", "roberta", "xlm-roberta", "camembert", "distilbert", "deberta-v2", "mpnet")
_GATED = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "granite", "olmo2")
_PLAIN = ("gpt2", "opt", "bloom", "gpt_neo", "gpt_neox", "gptj", "phi")
_UNTIED = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "phi3", "granite", "olmo2", "gpt_neox", "gptj", "phi")
_FUSED_ATTENTION = ("gpt2", "bloom", "gpt_neox", "phi3")
_FOUR_NORMS, _NORMED_HEADS = ("gemma2", "gemma3_text"), ("qwen3", "gemma3_text", "olmo2")
# The stock code of these writes out attention's scores.
_OWN_ATTENTION = ("bloom", "gpt_neo", "gptj", "deberta-v2", "mpnet")
# ReLU keeps only its result, and a GELU that is written out in Python keeps its terms in fp32.
_INNER_COPIES = {"opt": 1, **dict.fromkeys(("gpt2", "gpt_neo", "gptj", "phi"), 8), **dict.fromkeys(_GATED, 4)}
_MOST_CONFIG_BYTES = 1 << 20
KEYS = """model_type num_hidden_layers hidden_size vocab_size intermediate_size num_attention_heads
    num_key_value_heads tie_word_embeddings head_dim""".split()
# Names on the hub, less their owner, with as many of the keys above as they need.
_WELL_KNOWN: dict[str, tuple[object, ...]] = {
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
    "llama-3.2-1b": ("llama", 16, 2048, 128256, 8192, 32, 8, True),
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


@dataclass(frozen=True)
class ModelShape:
    """Biases and norms, a thousandth of a model, are not counted. Sizes that are not known are 0."""

    body: int
    layers: int = 0
    hidden: int = 0
    # The width of a token in a layer's feed-forward part, with all the experts that it goes to.
    inner: int = 0
    vocabulary: int = 0
    # The parameters of a language head that does not share the word table.
    head: int = 0
    # The parameters of one layer, and the inputs and outputs of its linear maps, which is LoRA's size at rank 1.
    block: int = 0
    edges: int = 0
    # Numbers of one token in one layer: its queries; those with its keys, values and attention's output; what goes into
    # the norms of the stream, and into those of queries and keys.
    queries: int = 0
    projected: int = 0
    normed: int = 0
    normed_heads: int = 0
    # How many tensors of the inner width the stock feed-forward part keeps.
    inner_copies: int = 2
    kind: str = ""

    @property
    def is_gated(self) -> bool:
        return self.kind in _GATED

    @property
    def has_own_attention(self) -> bool:
        """Such a model's examples cannot lie end to end."""
        return self.kind in _OWN_ATTENTION

    @property
    def is_rough(self) -> bool:
        """Whether a layer keeps much that these sizes do not tell: attention's scores, or the routing to experts."""
        return self.has_own_attention or self.kind == "mixtral"

    def parameters(self, with_language_head: bool) -> int:
        return self.body + self.head if with_language_head else self.body


def config_of(model: str, folder: str | None) -> dict[str, object]:
    """Empty if it is not known. ``folder`` is where the job takes the model from, if not from the hub."""
    return read_config(Path(folder, "config.json")) if folder else cached_config(model) or known_config(model)


def size_of(config: Mapping[str, object], *names: str) -> int:
    values = (config.get(name) for name in names)
    return next((value for value in values if isinstance(value, int) and 0 < value < 1 << 30), 0)


def shape_of(config: Mapping[str, object]) -> ModelShape | None:
    """From a model's ``config.json``. None for a kind of model that is not known here."""
    size = functools.partial(size_of, config)
    kind = config.get("model_type")
    hidden, vocabulary = size(*WIDTH), size("vocab_size")
    layers = size("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    if kind not in (*_BERTS, *_GATED, *_PLAIN) or not (hidden and layers) or config.get("quantization_config"):
        return None
    inner = size(*INNER) or 4 * hidden
    heads = size(*HEADS) or 1
    head_size = size("head_dim") or hidden // heads
    queries, keys = head_size * heads, head_size * (size("num_key_value_heads") or heads)
    projected = 2 * (queries + keys)
    matrices = 3 if kind in _GATED else 2
    feed_forward = matrices * hidden * inner * (size("num_local_experts") or 1)
    words = vocabulary * (size("word_embed_proj_dim", "embedding_size") or hidden)
    has_positions = kind in (*_BERTS, "gpt2", "opt", "gpt_neo") and config.get("position_biased_input", True)
    positions = hidden * size("max_position_embeddings", "n_positions") if has_positions else 0
    is_tied = config.get("tie_word_embeddings", kind not in _UNTIED)
    block = hidden * projected + feed_forward
    edges = projected + (2 if kind in _FUSED_ATTENTION else 4) * hidden + matrices * (hidden + inner)
    return ModelShape(
        body=words + positions + layers * block,
        layers=layers,
        hidden=hidden,
        inner=inner * (size("num_experts_per_tok") or 1),
        vocabulary=vocabulary,
        head=0 if is_tied else words,
        block=block,
        edges=edges,
        queries=queries,
        projected=projected,
        normed=hidden * (4 if kind in _FOUR_NORMS else 2),
        normed_heads=queries + keys if kind in _NORMED_HEADS else 0,
        inner_copies=_INNER_COPIES.get(str(kind), 2),
        kind=str(kind),
    )


def stored_width(config: Mapping[str, object]) -> int:
    """The bytes of one weight in the model's files."""
    return 2 if (config.get("dtype") or config.get("torch_dtype")) in ("float16", "bfloat16") else 4


def known_config(model: str) -> dict[str, object]:
    name = model.rpartition("/")[2].lower()
    plain = re.sub(r"(-instruct|-base|-chat)?(-hf)?$", "", name)
    return dict(zip(KEYS, _WELL_KNOWN.get(name) or _WELL_KNOWN.get(plain, ()), strict=False))


def shape_by_name(model: str) -> ModelShape | None:
    if config := known_config(model):
        return shape_of(config)
    name = model.rpartition("/")[2].lower()
    # In Llama-3_8B, 3 is the version; in stablelm-1_6b, it is not. The smaller reading is the safe one.
    size = _BILLIONS.search(name)
    if not (size and _FAMILIES.search(name)) or _NOT_ITS_SIZE.search(name):
        return None
    # Names round up by as much as a tenth, and experts share their attention.
    return ModelShape(int(float(size[2].replace("_", ".")) * 0.9e9 * max(1, 0.8 * int(size[1] or 1))))


def cached_config(model: str) -> dict[str, object]:
    return read_config(cached_folder(model) / "config.json")


def cached_folder(model: str) -> Path:
    """Where the hub's client keeps the model's files. It need not exist."""
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    hub = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    folder = Path(os.path.expanduser(hub), f"models--{model.replace('/', '--')}")
    try:
        return folder / "snapshots" / (folder / "refs" / "main").read_text().strip()
    except (OSError, ValueError):
        return folder


def read_config(path: Path) -> dict[str, object]:
    try:
        config = json.loads(path.read_bytes()) if path.is_file() and path.stat().st_size <= _MOST_CONFIG_BYTES else {}
    except (OSError, ValueError, RecursionError):
        return {}
    return config if isinstance(config, dict) else {}
