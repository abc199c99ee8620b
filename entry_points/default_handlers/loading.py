"""Loading a Transformers model or a TorchScript ``model.pt``, and passing a request to the code for its task."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Callable

from .adapted_model import load_adapted
from .chat_prompt import CHAT_PARAMETERS
from .classification import classify, fill, tag_texts
from .generation import SAMPLING_PARAMETERS, TEXT_PARAMETERS, generate
from .payloads import BadRequest, keywords_of, refuse_unknown
from .placement import pipeline_keywords
from .trained_settings import Training

if TYPE_CHECKING:
    from transformers import Pipeline

# The name of Transformers' pipeline, by the ending of the name of a model's class.
_PIPELINES = {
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


def model_fn(model_dir: str, context: object = None) -> Callable[..., object]:
    import torch

    # A model server starts one process a GPU, and tells each its own.
    gpu = int(getattr(context, "system_properties", {}).get("gpu_id") or 0) if torch.cuda.is_available() else -1
    config = Path(model_dir, "config.json")
    if config.exists() or Path(model_dir, "adapter_config.json").exists():
        import transformers

        if config.exists():
            kind = (json.loads(config.read_bytes()).get("architectures") or [""])[0]
            keywords = {"model": model_dir, **pipeline_keywords(gpu)}
        else:
            kind, keywords = load_adapted(Path(model_dir), pipeline_keywords(gpu))
        pipeline = transformers.pipeline(_pipeline_name(kind), **keywords)
        _limit_length(pipeline)
        pipeline.trained = Training.load(model_dir)
        saved = getattr(pipeline.model, "generation_config", None)
        if pipeline.trained.task and saved is not None:
            # The base model's beams, penalties and banned words had no part in the score.
            kept = ("bos_token_id", "eos_token_id", "pad_token_id", "max_new_tokens", "do_sample", *SAMPLING_PARAMETERS)
            pipeline.model.generation_config = type(saved)(**{name: getattr(saved, name, None) for name in kept})
        return pipeline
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

    def run(inputs: object) -> object:
        try:
            batch = torch.as_tensor(inputs, device=device)
        except (TypeError, ValueError, RuntimeError) as error:
            raise BadRequest(f'"inputs" is not an array of numbers ({error}). Send {{"inputs": [[...]]}}.') from None
        # JSON writes 1.0 as 1, so whole numbers do not prove that the model wants indices.
        takes_indices = any("Embedding" in getattr(part, "original_name", "") for part in module.modules())
        with torch.no_grad():
            return module(batch if takes_indices else batch.float())

    return run


def predict_fn(data: dict[str, object], model: Callable[..., object]) -> object:
    inputs, parameters = data["inputs"], data.get("parameters") or {}
    if not isinstance(parameters, dict):
        raise BadRequest('"parameters" is not an object. Send it as in {"inputs": ..., "parameters": {"top_k": 3}}.')
    kind = type(model).__name__[: -len("Pipeline")]
    known = _parameters_of(model, kind)
    # A row of chat data has these beside its messages.
    beside = {name: data[name] for name in CHAT_PARAMETERS if name in data and name in known}
    for name in data:
        if name in known and name not in beside:
            raise BadRequest(f'The request has "{name}" beside "inputs". Put it under "parameters".')
    refuse_unknown(data, {"inputs", "parameters", *beside}, "The request")
    refuse_unknown(parameters, known, '"parameters"')
    parameters = {**beside, **parameters}
    answers = {"FillMask": fill, "TextClassification": classify, "TokenClassification": tag_texts}
    answer = generate if kind == "TextGeneration" else answers.get(kind)
    try:
        return answer(model, inputs, parameters) if answer else model(inputs, **parameters)
    except BadRequest:
        raise
    except Exception as error:
        # A pipeline raises the first for input that it cannot use, such as text without a mask token.
        if type(error).__name__ == "PipelineException" or (parameters and isinstance(error, (TypeError, ValueError))):
            raise BadRequest(str(error)) from error
        raise


def _limit_length(pipeline: Pipeline) -> None:
    """Pipelines cut input to the tokenizer's limit, and many tokenizers have none, or one past the model's."""
    positions = getattr(pipeline.model.config, "max_position_embeddings", None) or 0
    if positions > 0 and pipeline.tokenizer is not None:
        # RoBERTa's kin count positions from after the padding token's id.
        table = getattr(getattr(pipeline.model.base_model, "embeddings", None), "position_embeddings", None)
        padding = getattr(table, "padding_idx", None)
        positions -= 0 if padding is None else padding + 1
        pipeline.tokenizer.model_max_length = min(pipeline.tokenizer.model_max_length, positions)


def _pipeline_name(architecture: str) -> str:
    if os.environ.get("HF_TASK"):
        return os.environ["HF_TASK"]
    for ending, task in _PIPELINES.items():
        if architecture.endswith(ending):
            return task
    raise ValueError(f"No task is known for the architecture {architecture!r}. Deploy with env={{'HF_TASK': ...}}.")


def _parameters_of(model: Pipeline, kind: str) -> set[str]:
    """Pipelines pass on what they do not know, and most of it is then ignored."""
    steps = [getattr(model, name, None) for name in ("_sanitize_parameters", "preprocess", "postprocess")]
    known: set[str] = set()
    if kind == "TextGeneration":
        known.update(TEXT_PARAMETERS)
    elif all(steps):
        known.update(keywords_of(steps[0]) or [name for step in steps[1:] for name in keywords_of(step)[1:]])
        known.update(("batch_size", "num_workers"))
    if kind == "TextClassification":
        known.update(("truncation", "max_length", "padding", "add_special_tokens", "threshold"))
    elif kind == "TokenClassification":
        known.update(("stride", "is_split_into_words"))
    elif kind.endswith(("Generation", "Summarization", "Translation", "ToText")):
        import transformers

        config = getattr(transformers, "GenerationConfig", None)
        known.update(vars(config()) if config else keywords_of(model.model.generate))
    return {name for name in known if not name.startswith("_")}
