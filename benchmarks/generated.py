"""Stand-ins that need no network: random models, a tokenizer of made-up words, and text of realistic lengths."""

from __future__ import annotations

import itertools
import math
import random
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from benchmarks.peer import MODELS
from sm_launch.entry_points.data.examples import Example
from sm_launch.entry_points.worker.small_models import smaller

SPECIAL = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
SPECIAL |= {"mask_token": "[MASK]", "eos_token": "[EOS]"}
TINY_VOCABULARY = 2000
INTENTS = 77


# Each architecture's kind, and its sizes. Qwen3-0.6B has 28 layers, of which a CPU has the time for few.
ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "distilbert": ("distilbert", {}),
    "distilgpt2": ("gpt2", dict(n_layer=6)),
    "qwen3": (
        "qwen3",
        dict(
            num_hidden_layers=6,
            hidden_size=1024,
            intermediate_size=3072,
            num_attention_heads=16,
            num_key_value_heads=8,
            head_dim=128,
            tie_word_embeddings=True,
        ),
    ),
    "smollm2": (
        "llama",
        dict(
            num_hidden_layers=30,
            hidden_size=576,
            intermediate_size=1536,
            num_attention_heads=9,
            num_key_value_heads=3,
            vocab_size=49152,
            tie_word_embeddings=True,
        ),
    ),
}


def write_model(architecture: str, folder: Path, tiny: bool) -> list[str]:
    """Save the architecture with random weights. Returns the words, one token each."""
    ids = {token: index for index, token in enumerate(SPECIAL.values())}
    kind, sizes = ARCHITECTURES[architecture]
    config = transformers.AutoConfig.for_model(kind, bos_token_id=ids["[EOS]"], eos_token_id=ids["[EOS]"], **sizes)
    if tiny:
        config = type(config).from_dict({**(smaller(config.to_dict()) or {}), "vocab_size": TINY_VOCABULARY})
    transformers.set_seed(0)
    # DistilBERT is published as a masked language model, so classification starts with a new head.
    task = "mlm" if kind == "distilbert" else "sft"
    MODELS[task].from_config(config).save_pretrained(folder)

    words = [f"w{index}" for index in range(config.vocab_size - len(ids))]
    vocabulary = {token: index for index, token in enumerate([*ids, *words])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if task != "sft":
        ends = [(token, ids[token]) for token in ("[CLS]", "[SEP]")]
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=ends)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, model_input_names=["input_ids", "attention_mask"], **SPECIAL
    ).save_pretrained(folder)
    return words


class Writer:
    """Examples with about the lengths of WikiText-2, GSM8K and Banking77, and word frequencies by Zipf's law."""

    def __init__(self, words: list[str]) -> None:
        self.words, self.draw = words, random.Random(0)
        self.weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))

    def example(self, task: str) -> Example:
        if task == "mlm":
            heading = self.draw.random() < 0.3
            return Example("generated", text=self._text(8, 0.4) if heading else self._text(132, 0.55))
        if task == "sft":
            return Example("generated", text=self._text(52, 0.36), completion=self._text(89, 0.45))
        return Example("generated", text=self._text(12, 0.55), label=f"intent_{self.draw.randrange(INTENTS)}")

    def _text(self, median: int, spread: float) -> str:
        length = max(1, round(self.draw.lognormvariate(math.log(median), spread)))
        return " ".join(self.draw.choices(self.words, cum_weights=self.weights, k=length))
