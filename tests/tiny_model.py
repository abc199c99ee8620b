"""A tiny random DistilBERT and its tokenizer, made offline, that every supported Transformers can load."""

import json
import string
from pathlib import Path

WORDS = [
    *["the", "a", "is", "of", "and", "in", "on", "to", "it", "cat", "dog", "bird", "fish", "sat", "ran", "flew"],
    *["swam", "mat", "park", "sky", "sea", "red", "blue", "big", "small", "python", "model", "text"],
]
_CHARACTERS = string.ascii_lowercase + string.digits
VOCABULARY = [
    *["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"],
    *dict.fromkeys([*WORDS, *_CHARACTERS, *string.punctuation]),
    *(f"##{character}" for character in _CHARACTERS),
]
MAX_LENGTH = 128


def make_tiny_model(folder, dropout=0.0) -> Path:
    import torch
    from transformers import DistilBertConfig, DistilBertForMaskedLM

    folder = Path(folder)
    config = DistilBertConfig(
        vocab_size=len(VOCABULARY),
        max_position_embeddings=MAX_LENGTH,
        n_layers=2,
        n_heads=2,
        dim=32,
        hidden_dim=64,
        dropout=dropout,
        attention_dropout=dropout,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        DistilBertForMaskedLM(config).save_pretrained(folder)
    # Written by hand: older releases cannot read all that newer ones save.
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n")
    settings = {"tokenizer_class": "DistilBertTokenizer", "do_lower_case": True, "model_max_length": MAX_LENGTH}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
