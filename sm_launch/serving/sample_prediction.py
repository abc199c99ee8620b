"""The prediction that ends the default job."""

import json
from pathlib import Path

from sm_launch.errors import JobError
from sm_launch.serving.model_process import Model

_QUESTION = "If the key is not in the dictionary, Python raises an [MASK]."


def predict(python: str, model: Path) -> str:
    """One prediction through the inference handlers in the model's own folder, as a line of text."""
    body = json.dumps({"inputs": _QUESTION.replace("[MASK]", _mask_token(model))}).encode()
    try:
        with Model(model, python, "ddp_launcher.py", "huggingface", quiet=True) as loaded:
            answer = loaded.ask(body, {"content-type": "application/json"})
    except JobError as error:
        return f"failed: {error.findings[0].message}"
    found = json.loads(answer.body)
    if answer.status != 200:
        return f"failed: {found['error']}"
    return f"{_QUESTION} -> " + ", ".join(f"{each['token_str'].strip()} ({each['score']:.0%})" for each in found[:3])


def _mask_token(model: Path) -> str:
    for path in (model / "tokenizer_config.json", model / "special_tokens_map.json"):
        if token := path.is_file() and json.loads(path.read_bytes()).get("mask_token"):
            return str(token["content"] if isinstance(token, dict) else token)
    return "[MASK]"
