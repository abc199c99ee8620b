"""Loading a PEFT adapter onto its base model, which is in the archive or else on the hub."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

# A script sets these as it loads the base model, and the adapter was trained with them.
_SETTINGS = ("id2label", "label2id", "problem_type", "pad_token_id")


def load_adapted(folder: Path, placement: dict[str, object]) -> tuple[str, dict[str, Any]]:
    """The name of the model's class, and the keywords for its pipeline."""
    import peft
    import transformers
    from safetensors.torch import load_file

    packed, described = folder / "base_model", folder / "adapter_base.json"
    base = str(packed) if packed.is_dir() else peft.PeftConfig.from_pretrained(str(folder)).base_model_name_or_path
    trained = json.loads(described.read_bytes()) if described.is_file() else {}
    commit, ends = map(trained.get("sm_launch", {}).get, ("commit", "eos_token_id"))
    config = transformers.AutoConfig.from_pretrained(base, revision=commit)
    config.update({name: trained[name] for name in _SETTINGS if trained.get(name) is not None})
    config.id2label = {int(number): label for number, label in config.id2label.items()}
    kind = (trained.get("architectures") or config.architectures)[0]
    # The adapter has the trained head, whose labels may be others than the base's.
    loading = {"config": config, "revision": commit, "ignore_mismatched_sizes": "Classification" in kind, **placement}
    device = loading.pop("device", -1)
    if device != -1:
        loading["device_map"] = {"": device}
    model, report = getattr(transformers, kind).from_pretrained(base, output_loading_info=True, **loading)
    outer = load_file(str(file)) if (file := described.with_suffix(".safetensors")).is_file() else {}
    model.load_state_dict({name: outer[name] for name in report["missing_keys"] if name in outer}, strict=False)
    if trained.get("vocab_size") not in (None, getattr(config, "vocab_size", None)):
        model.resize_token_embeddings(trained["vocab_size"])
    if ends is not None:
        model.generation_config.eos_token_id = ends
    # The adapter stays apart from the weights: merging would round away much of it in 16 bits or fewer.
    adapted = peft.PeftModel.from_pretrained(model, str(folder))
    held = [*outer, *peft.load_peft_weights(str(folder), "cpu")]
    if lacking := [name for name in report["missing_keys"] if not any(each.endswith(name) for each in held)]:
        raise ValueError(f"neither {base} nor the adapter has {lacking[0]}. Add its module to modules_to_save")
    tokenizer = str(folder) if (folder / "tokenizer_config.json").is_file() else base
    return kind, {"model": adapted if adapted.active_peft_config.is_prompt_learning else model, "tokenizer": tokenizer}
