"""Reading a request and writing its answer, as JSON: ``{"inputs": ..., "parameters": {...}}``."""

from __future__ import annotations

import difflib
import importlib
import inspect
import io
import json
import sys
from typing import Any, Collection, Iterable

# What the SDK's PyTorchPredictor sends and accepts.
_NUMPY = "application/x-npy"
# AWS's PyTorch toolkit answers 500 to any exception but its own, which carries a status.
_ToolkitError: Any = getattr(sys.modules.get("sagemaker_inference.errors"), "BaseInferenceToolkitError", Exception)


class BadRequest(ValueError, _ToolkitError):
    def __init__(self, message: str, status_code: int = 400) -> None:
        Exception.__init__(self, message)
        self.message, self.status_code, self.phrase = message, status_code, "Bad Request"


def input_fn(body: str | bytes, content_type: str | None) -> dict[str, object]:
    kind = (content_type or "application/json").split(";")[0].strip().lower()
    if kind not in ("application/json", "text/plain", _NUMPY):
        raise BadRequest(f"The content type {content_type} is not supported. Send application/json or text/plain.", 415)
    raw = body.encode() if isinstance(body, str) else bytes(body)
    try:
        if kind == "text/plain":
            return {"inputs": raw.decode()}
        if kind == _NUMPY:
            return {"inputs": importlib.import_module("numpy").load(io.BytesIO(raw), allow_pickle=False).tolist()}
        data = json.loads(raw)
    except (ValueError, EOFError, RecursionError) as error:
        wanted = {"text/plain": "UTF-8", _NUMPY: "a NumPy array"}.get(kind, "JSON")
        raise BadRequest(f'The request is not {wanted} ({error}). Send {{"inputs": ...}} as JSON.') from None
    return data if isinstance(data, dict) and "inputs" in data else {"inputs": data}


def output_fn(prediction: Any, accept: str | None) -> str | bytes:
    if accept == _NUMPY and hasattr(prediction, "numpy"):
        buffer = io.BytesIO()
        importlib.import_module("numpy").save(buffer, prediction.cpu().numpy())
        return buffer.getvalue()
    if not any(kind in (accept or "*/*") for kind in ("application/json", "application/*", "*/*")):
        raise BadRequest(f"Answers are application/json, and the request accepts only {accept}.", 406)
    return json.dumps(prediction, default=lambda array: array.tolist())


def keywords_of(function: Any) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]


def refuse_unknown(given: Iterable[str], known: Collection[str], where: str) -> None:
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(name[:100], known, n=1)
            fix = f'Did you mean "{nearest[0]}"?' if nearest else f"It takes {', '.join(sorted(known)) or 'none'}."
            raise BadRequest(f"{where} has the unknown key {json.dumps(name[:100])}. {fix}")


def texts_of(inputs: object, *shapes: type) -> list[Any]:
    """The request's texts, each a string or one of `shapes`."""
    if isinstance(inputs, dict) and not (dict in shapes and "text" in inputs):
        keys = f", only the keys {json.dumps(list(inputs)[:5])}" if inputs else ""
        raise BadRequest(f'The request has no text under "inputs"{keys}. Send {{"inputs": "some text"}}.')
    texts = inputs if isinstance(inputs, list) else [inputs]
    if not texts or not all(isinstance(text, (str, *shapes)) for text in texts):
        raise BadRequest('"inputs" is neither text nor a list of texts. Send {"inputs": "some text"}.')
    return texts


def whole_number(parameters: dict[str, object], name: str, default: int, least: int = 1) -> int:
    number = default if parameters.get(name) is None else parameters[name]
    if type(number) is not int or number < least:
        raise BadRequest(f'"{name}" takes a whole number from {least} up, not {json.dumps(number)}.')
    return number
