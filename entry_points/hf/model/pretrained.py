"""Load the starting model and its tokenizer, and save the finished ones as stock files."""

from __future__ import annotations

import contextlib
import copy
import inspect
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator, Sequence

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer

from sm_launch.entry_points.hf.releases import release
from sm_launch.entry_points.hf.usage_error import UsageError
from sm_launch.entry_points.shared.tasks import Task

_OLD_LOADER = release(transformers.__version__) < (4, 30)


@dataclass(frozen=True)
class Source:
    """A model before its weights are read, which needs the data's labels."""

    name: str
    folder: str
    config: Any
    tokenizer: Any


def open_source(name: str, task: Task, with_weights: bool = True) -> Source:
    with _loading(name):
        folder = _download(name, with_weights) if _OLD_LOADER and not Path(name).is_dir() else name
        config = AutoConfig.from_pretrained(folder)
        # An encoder has a causal class too, in which each token would see the answer.
        sees_ahead = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", 0)
        if type(config) not in getattr(transformers, task.model_class.mapping) or (task.generates and sees_ahead):
            raise UsageError(
                f"{name} is a {config.model_type} model, which has no {task.model_class.head_name} head. "
                f"For --task {task.name} choose one such as {task.default_model}."
            )
        tokenizer = AutoTokenizer.from_pretrained(folder)
    template = Path(folder, "chat_template.jinja")
    if _OLD_LOADER and template.is_file():  # where newer releases save it
        tokenizer.init_kwargs["chat_template"] = template.read_text(encoding="utf-8")
    # Where the files are missing, Transformers 5 makes a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UsageError(f"{name} holds no tokenizer. Save one there with tokenizer.save_pretrained.")
    if tokenizer.pad_token_id is None and task.name != "mlm":
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    if tokenizer.pad_token_id is None or (task.name == "mlm" and tokenizer.mask_token_id is None):
        raise UsageError(f"the tokenizer of {name} lacks a mask or a padding token. Choose another --model.")
    return Source(name, folder, config, tokenizer)


def load(source: Source, task: Task, label_names: Sequence[str], from_scratch: bool = False) -> tuple[Any, list[str]]:
    """The model in fp32, and the names of the weights that had to start at random."""
    config = copy.deepcopy(source.config)
    if label_names:
        config.id2label = dict(enumerate(label_names))
        config.label2id = {name: number for number, name in enumerate(label_names)}
    auto_class = getattr(transformers, task.model_class.auto_class)
    if from_scratch:
        model = auto_class.from_config(config, torch_dtype=torch.float32)
        found = {"missing_keys": [name for name, _ in model.named_parameters()]}
    else:
        with _loading(source.name):
            weights = _read_safetensors(Path(source.folder)) if _OLD_LOADER else None
            model, found = auto_class.from_pretrained(
                None if weights else source.folder,
                config=config,
                output_loading_info=True,
                ignore_mismatched_sizes=bool(label_names),  # a head for other labels
                **({"state_dict": weights} if weights else {}),
            )
    rows = model.get_input_embeddings().weight.shape[0]
    if len(source.tokenizer) > rows:
        raise UsageError(
            f"the tokenizer of {source.name} has {len(source.tokenizer)} tokens and the model only {rows}. "
            "Call resize_token_embeddings before you save the model."
        )
    if task.head == "example":  # a decoder finds an example's end by the padding token
        model.config.problem_type = "single_label_classification"
        model.config.pad_token_id = source.tokenizer.pad_token_id
    if hasattr(model.config, "use_cache"):
        model.config.use_cache = False
    _mend_generation_config(model)
    # A tied weight is saved under one of its names, and 4.21 misses the other.
    distinct = dict(model.named_parameters())
    # Some releases give each name with its shapes.
    resized = (each if isinstance(each, str) else each[0] for each in found.get("mismatched_keys", ()))
    untrained = {*found["missing_keys"], *resized}
    return model.float(), sorted(untrained & set(distinct))


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0].rstrip(".")
        raise UsageError(
            f"the model {name} cannot be loaded: {cause}. Check the name, set HF_TOKEN for a private model, "
            "or give --model a folder."
        ) from error


def _mend_generation_config(model: Any) -> None:
    """Many published models set a temperature without sampling. They load, and then refuse to be saved."""
    if getattr(model, "generation_config", None) is not None:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                model.generation_config.save_pretrained(scratch)
            except ValueError:
                named = {f"{name}_token_id" for name in ("bos", "eos", "pad")}
                kept = {name: getattr(model.generation_config, name) for name in named}
                model.generation_config = transformers.GenerationConfig(**kept)


def _download(name: str, with_weights: bool) -> str:
    from huggingface_hub import snapshot_download

    def fetch(*patterns: str) -> str:
        return snapshot_download(name, allow_patterns=list(patterns), ignore_patterns=["*/*"])

    folder = fetch("*.json", "*.txt", "*.model", "*.jinja", *["model*.safetensors"] * with_weights)
    is_whole = not with_weights or any(Path(folder).glob("model*.safetensors"))
    return folder if is_whole else fetch("pytorch_model*.bin")


def _read_safetensors(folder: Path) -> dict[str, Any]:
    weights = {}
    for file in sorted(folder.glob("model*.safetensors")):
        from safetensors.torch import load_file

        weights.update(load_file(str(file)))
    return weights


def sequence_length(wanted: int | None, source: Source, task: Task) -> int:
    """The number of tokens that examples are cut to."""
    config, tokenizer = source.config, source.tokenizer
    limit = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", None) or 1 << 30)
    if not task.generates:
        with torch.device("meta") if hasattr(torch.device, "__enter__") else contextlib.nullcontext():
            outline = transformers.AutoModel.from_config(copy.deepcopy(config))
        table: Any = getattr(getattr(outline, "embeddings", None), "position_embeddings", None)
        if getattr(table, "padding_idx", None) is not None:  # RoBERTa's positions start after that row
            limit = min(limit, table.num_embeddings - table.padding_idx - 1)
    least = max(tokenizer.num_special_tokens_to_add() + 1, 2)
    if wanted is not None and not least <= wanted <= limit:
        raise UsageError(f"--max_seq_length {wanted} does not fit this model. Choose from {least} to {limit}.")
    return wanted or min(limit, 1024 if task.generates else 512)


def save(model: Any, source: Source, folder: Path) -> None:
    tokenizer = source.tokenizer
    if hasattr(source.config, "use_cache"):
        model.config.use_cache = source.config.use_cache
    folder.mkdir(parents=True, exist_ok=True)
    model.to("cpu")  # XLA's tensors cannot be read elsewhere
    model.tie_weights()  # a move from XLA gives shared weights a copy each
    model.save_pretrained(str(folder))
    for weights in folder.glob("*.safetensors"):  # written for their owner alone, who may not be the one to serve
        shutil.copymode(folder / "config.json", weights)
    # Transformers 5 saves DistilBERT's tokenizer as BERT's, whose token_type_ids stop the serving image's pipeline.
    accepted = inspect.signature(type(model).forward).parameters
    names = [name for name in tokenizer.model_input_names if name in accepted]
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = names
    tokenizer.save_pretrained(str(folder))
