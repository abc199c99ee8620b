"""The default handlers of an endpoint, for a Transformers model or a TorchScript ``model.pt``.

Requests are JSON as the Hugging Face inference toolkit takes it: ``{"inputs": ..., "parameters": {...}}``.
This file goes into the model archive alone, so it imports nothing of ours, and torch only when a model is loaded.
"""

from __future__ import annotations

import importlib
import io
import json
import os
from typing import Any, Callable

# What the SDK's PyTorchPredictor sends and accepts.
_NUMPY = "application/x-npy"
_TASKS = {
    "ForMaskedLM": "fill-mask",
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForImageClassification": "image-classification",
    "ForConditionalGeneration": "text2text-generation",
    "Model": "feature-extraction",
}


def model_fn(model_dir: str, context: Any = None) -> Callable[..., Any]:
    torch = importlib.import_module("torch")
    # A model server starts one process a GPU, and tells each its own.
    gpu = int(getattr(context, "system_properties", {}).get("gpu_id") or 0) if torch.cuda.is_available() else -1
    if os.path.exists(os.path.join(model_dir, "config.json")):
        transformers = importlib.import_module("transformers")
        return transformers.pipeline(_task(model_dir), model=model_dir, device=gpu)
    if not os.path.exists(os.path.join(model_dir, "model.pt")):
        raise FileNotFoundError(
            f"{model_dir} holds neither a Transformers model (config.json) nor a TorchScript model.pt. "
            "Save one of those, or put an inference.py with model_fn beside the training script."
        )
    device = f"cuda:{gpu}" if gpu >= 0 else "cpu"
    try:
        module = torch.jit.load(os.path.join(model_dir, "model.pt"), map_location=device).eval()
    except RuntimeError as error:
        raise ValueError(
            "model.pt is not TorchScript. Save it with torch.jit.save, or put an inference.py with model_fn beside "
            "the training script."
        ) from error

    def run(inputs: Any) -> Any:
        batch = torch.as_tensor(inputs, device=device)
        # JSON writes 1.0 as 1, so whole numbers do not prove that the model wants indices.
        takes_indices = any("Embedding" in getattr(part, "original_name", "") for part in module.modules())
        with torch.no_grad():
            return module(batch if takes_indices else batch.float())

    return run


def input_fn(body: str | bytes, content_type: str | None) -> dict[str, Any]:
    kind = (content_type or "application/json").split(";")[0].strip().lower()
    if kind == "text/plain":
        return {"inputs": body if isinstance(body, str) else bytes(body).decode()}
    if kind == _NUMPY and not isinstance(body, str):
        return {"inputs": importlib.import_module("numpy").load(io.BytesIO(body), allow_pickle=False).tolist()}
    if kind != "application/json":
        raise ValueError(f"The content type {content_type} is not supported. Send application/json or text/plain.")
    try:
        data = json.loads(body)
    except ValueError as error:
        raise ValueError(f'The request is not JSON ({error}). Send {{"inputs": ...}}.') from None
    return data if isinstance(data, dict) and "inputs" in data else {"inputs": data}


def predict_fn(data: dict[str, Any], model: Callable[..., Any]) -> Any:
    return model(data["inputs"], **(data.get("parameters") or {}))


def output_fn(prediction: Any, accept: str | None) -> str | bytes:
    if accept == _NUMPY and hasattr(prediction, "numpy"):
        buffer = io.BytesIO()
        importlib.import_module("numpy").save(buffer, prediction.cpu().numpy())
        return buffer.getvalue()
    if not any(kind in (accept or "*/*") for kind in ("application/json", "*/*")):
        raise ValueError(f"Answers are application/json, and the request accepts only {accept}.")
    return json.dumps(prediction, default=lambda array: array.tolist())


def _task(model_dir: str) -> str:
    if os.environ.get("HF_TASK"):
        return os.environ["HF_TASK"]
    with open(os.path.join(model_dir, "config.json"), encoding="utf-8") as file:
        architecture = (json.load(file).get("architectures") or [""])[0]
    for ending, task in _TASKS.items():
        if architecture.endswith(ending):
            return task
    raise ValueError(f"No task is known for the architecture {architecture!r}. Deploy with env={{'HF_TASK': ...}}.")
