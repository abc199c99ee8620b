"""A configuration and a tokenizer for a well-known model, where the hub cannot be reached to get its own."""

import json
import os
from pathlib import Path

import requests

from sm_launch.aws import probes
from sm_launch.catalog import model_shapes
from sm_launch.checks import pretrained_model
from sm_launch.entry_points.shared.arguments import TRUE_WORDS
from sm_launch.plan import MODEL_CHANNEL, Plan

# The first four have the ids that most configurations give them by default.
_SPECIAL = {"unk": "<unk>", "pad": "<pad>", "eos": "</s>", "bos": "<s>", "mask": "<mask>"}
_OWN_NAMES = {
    "opt": {"intermediate_size": "ffn_dim"},
    "gpt2": {"num_hidden_layers": "n_layer", "hidden_size": "n_embd"},
    "distilbert": {"num_hidden_layers": "n_layers", "hidden_size": "dim"},
}


def if_needed(plan: Plan, folder: Path, said: list[str]) -> Plan:
    """A model that the hub refuses, as being gated or unknown, is left to fail as the job would."""
    name = str(plan.options.get("model"))
    known = model_shapes.known_config(name)
    if MODEL_CHANNEL in plan.channels or not known or model_shapes.cached_config(name):
        return plan
    if not (cause := _why_unreachable(name)):
        return plan
    said.append(
        f"{name} cannot be had here ({cause}), so its architecture comes from sm-launch's own table, with a tokenizer "
        "of bytes. Its own tokenizer and template were not rehearsed, nor whether the job may download it."
    )
    _write(known, folder)
    return plan.adding(channels={MODEL_CHANNEL: str(folder)})


def _why_unreachable(name: str) -> str | None:
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in TRUE_WORDS:
        return "HF_HUB_OFFLINE is set"
    try:
        answer = requests.head(pretrained_model.config_url(name), timeout=probes.DEADLINE_SECONDS)
    except requests.RequestException:
        return "the hub does not answer"
    # The hub names its reason for a refusal. A proxy or a mirror on the way does not.
    is_hubs = answer.ok or answer.status_code == 401 or "X-Error-Code" in answer.headers
    return None if is_hubs else f"asking the hub gave the status {answer.status_code}"


def _write(known: dict[str, object], folder: Path) -> None:
    # A tokenizer of bytes writes those that cannot be printed as the letters from U+0100 on.
    printed = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [*_SPECIAL.values(), *map(chr, [*printed, *range(256, 512 - len(printed))])]
    ids = {f"{role}_token_id": tokens.index(_SPECIAL[role]) for role in ("pad", "eos", "bos")}
    heads = model_shapes.size_of(known, *model_shapes.WIDTH) // 64
    config = {"num_attention_heads": heads, "intermediate_size": 256 * heads, **known, **ids}
    renamed = _OWN_NAMES.get(str(known["model_type"]), {})
    bytewise = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    files = {
        "config.json": {renamed.get(name, name): size for name, size in config.items()} | {"vocab_size": len(tokens)},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **{f"{role}_token": token for role, token in _SPECIAL.items()},
        },
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": bytewise,
            "decoder": bytewise,
            "model": {"type": "BPE", "vocab": {token: number for number, token in enumerate(tokens)}, "merges": []},
        },
    }
    folder.mkdir(parents=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
