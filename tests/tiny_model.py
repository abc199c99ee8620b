"""Tiny random models and their tokenizers, made offline, that every supported Transformers can load."""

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
    _write_word_pieces(folder)
    return folder


def make_family_model(folder, family, auto_class, labels=(), dropout=0.0) -> Path:
    """Encoders of BERT's kind get word pieces. The others get bytes, and GPT-2 and Llama no padding token."""
    import torch
    import transformers

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if family in ("bert", "distilbert"):
        settings = {"vocab_size": len(VOCABULARY), "pad_token_id": 0}
        _write_word_pieces(folder)
    else:
        pad = None if family in ("gpt2", "llama") else 1
        settings = {
            "vocab_size": _write_bytes(folder, family),
            "bos_token_id": 0,
            "pad_token_id": pad,
            "eos_token_id": 2,
        }
    inner = {"distilbert": "hidden_dim", "gpt2": "n_inner", "opt": "ffn_dim"}.get(family, "intermediate_size")
    settings.update({"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, inner: 24})
    if family in ("qwen2", "qwen3", "mistral", "gemma2", "gemma3_text", "phi3", "mixtral"):
        settings.update(num_key_value_heads=1, head_dim=8, sliding_window=5)
    if labels:
        settings.update(id2label=dict(enumerate(labels)), label2id={name: at for at, name in enumerate(labels)})
    config = transformers.AutoConfig.for_model(family, max_position_embeddings=MAX_LENGTH + 2, **settings)
    for name in [*config.to_dict(), "classifier_dropout"]:
        if "dropout" in name or name.endswith("pdrop"):
            setattr(config, name, dropout)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = getattr(transformers, auto_class).from_config(config)
        # Fresh weights are so small that a wrong mask or position would hardly show.
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.1)
    model.save_pretrained(folder)
    return folder


def _write_bytes(folder, family):
    from tokenizers.pre_tokenizers import ByteLevel

    merges = {}
    for word in (space + word for word in WORDS[:12] for space in ("Ġ", "")):
        merges.update({word[: end + 1]: f"{word[:end]} {word[end]}" for end in range(1, len(word))})
    merges = dict(sorted(merges.items(), key=lambda merge: not merge[0].startswith("Ġ")))
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(ByteLevel.alphabet()), *merges]
    (folder / "vocab.json").write_text(json.dumps({token: at for at, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges.values(), ""]), encoding="utf-8")
    settings = {"tokenizer_class": "RobertaTokenizer" if "roberta" in family else "GPT2Tokenizer"}
    settings.update(bos_token="<s>", eos_token="</s>", unk_token="<unk>", model_max_length=MAX_LENGTH)
    if family in ("opt", "qwen2"):
        settings["pad_token"] = "<pad>"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if family in ("mistral", "mixtral", "phi3"):  # Their tokenizers are read from this file alone.
        from tokenizers import ByteLevelBPETokenizer

        ByteLevelBPETokenizer(str(folder / "vocab.json"), str(folder / "merges.txt")).save(
            str(folder / "tokenizer.json")
        )
    return len(tokens)


def _write_word_pieces(folder):
    # Written by hand: older releases cannot read all that newer ones save.
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n")
    settings = {"tokenizer_class": "DistilBertTokenizer", "do_lower_case": True, "model_max_length": MAX_LENGTH}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
