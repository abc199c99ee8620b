"""The chat templates that the trl package has collected, and a tokenizer that knows the markers of them all."""

import functools
import importlib.util
import re
from pathlib import Path

_FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
TEMPLATES = {file.stem: file.read_text(encoding="utf-8") for file in sorted(_FOLDER.glob("*.jinja"))}
_MARKER = re.compile(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<\w+_of_\w+>|</?(?:assistant|think|tool_call)>|\[/?[A-Z_]{4,}\]")


@functools.cache
def _markers():
    return sorted({marker for text in TEMPLATES.values() for marker in _MARKER.findall(text)})


def make_tokenizer(template=None, markers=None):
    """Bytes, with two line ends as one token, so that a token can span the end of a prompt as in real vocabularies."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, [("Ċ", "Ċ")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", *(_markers() if markers is None else markers)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = TEMPLATES.get(template)
    return tokenizer


def make_chat_model(folder, template, markers=None):
    """A random base model, whose own end token is not the one that its template closes a turn with."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    tokenizer = make_tokenizer(template, markers)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
