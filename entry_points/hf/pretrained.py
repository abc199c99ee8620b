"""Load the starting model and its tokenizer, and save the finished ones as stock files."""

from __future__ import annotations

import inspect
import shutil
import tarfile
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoModelForMaskedLM, AutoTokenizer

from sm_launch.entry_points.hf.errors import UsageError
from sm_launch.entry_points.hf.requirements import release

_OLD_LOADER = release(transformers.__version__) < (4, 30)


def locate(name: str | None, channel: Path | None, scratch: Path) -> str:
    """The hub name or folder to load. An archive is unpacked into `scratch`."""
    if channel is None and name is None:
        raise UsageError("no model is named. Add --model with a hub name or a folder.")
    source = channel or Path(str(name))
    if not source.exists():
        if channel or str(name).startswith(("/", ".", "~")):
            raise UsageError(f"the model folder {source} does not exist. Give --model a hub name or a folder.")
        return str(name)
    archive = source if source.is_file() else source / "model.tar.gz"
    folder = source
    if archive.is_file() and not (source / "config.json").exists():
        _unpack(archive, scratch)
        # `tar czf model.tar.gz my-model` puts everything one level down.
        nested = [config.parent for config in scratch.glob("*/config.json")]
        folder = nested[0] if len(nested) == 1 and not (scratch / "config.json").exists() else scratch
    if not (folder / "config.json").is_file():
        raise UsageError(f"{source} holds no config.json. Give a folder that save_pretrained wrote, or its archive.")
    return str(folder)


def _unpack(archive: Path, folder: Path) -> None:
    # Python 3.8 has no extraction filters, so only plain files are copied, and only to below `folder`.
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                if member.isdir():
                    continue
                target = (folder / member.name).resolve()
                content = tar.extractfile(member) if member.isfile() else None
                if content is None or folder.resolve() not in target.parents:
                    raise UsageError(
                        f"{archive} holds {member.name}, which is a link or lies outside the archive's folder. "
                        "Pack the model's plain files, as `tar -chzf model.tar.gz -C FOLDER .` does."
                    )
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("wb") as file:
                    shutil.copyfileobj(content, file)
    except (tarfile.TarError, EOFError) as error:
        raise UsageError(f"{archive} is not a whole tar archive ({error}). Pack the model again.") from error


def load(source: str) -> tuple[Any, Any, list[str]]:
    """The model in fp32, its tokenizer, and the names of the weights that had to start at random."""
    try:
        folder = _download(source) if _OLD_LOADER and not Path(source).is_dir() else source
        config = AutoConfig.from_pretrained(folder)
        if type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING:
            raise UsageError(
                f"{source} is a {config.model_type} model, which has no masked language head. "
                "For --task mlm choose an encoder such as distilbert/distilbert-base-uncased."
            )
        tokenizer = AutoTokenizer.from_pretrained(folder)
        weights = _read_safetensors(Path(folder)) if _OLD_LOADER else None
        keywords = {"state_dict": weights} if weights else {}
        model, found = AutoModelForMaskedLM.from_pretrained(
            None if weights else folder, config=config, output_loading_info=True, **keywords
        )
    except UsageError:
        raise
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0].rstrip(".")
        raise UsageError(
            f"the model {source} cannot be loaded: {cause}. Check the name, set HF_TOKEN for a private model, "
            "or give --model a folder."
        ) from error
    _check_tokenizer(source, model, tokenizer)
    # A tied weight is saved under one of its names, and 4.21 misses the other.
    distinct = dict(model.named_parameters())
    return model.float(), tokenizer, sorted(name for name in found["missing_keys"] if name in distinct)


def _download(name: str) -> str:
    from huggingface_hub import snapshot_download

    def fetch(*patterns: str) -> str:
        return snapshot_download(name, allow_patterns=list(patterns), ignore_patterns=["*/*"])

    folder = fetch("*.json", "*.txt", "*.model", "model*.safetensors")
    return folder if any(Path(folder).glob("model*.safetensors")) else fetch("pytorch_model*.bin")


def _read_safetensors(folder: Path) -> dict[str, Any]:
    weights = {}
    for file in sorted(folder.glob("model*.safetensors")):
        from safetensors.torch import load_file

        weights.update(load_file(str(file)))
    return weights


def _check_tokenizer(source: str, model: Any, tokenizer: Any) -> None:
    # Where the files are missing, Transformers 5 makes a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UsageError(f"{source} holds no tokenizer. Save one there with tokenizer.save_pretrained.")
    if tokenizer.mask_token_id is None or tokenizer.pad_token_id is None:
        raise UsageError(f"the tokenizer of {source} lacks a mask or a padding token. Choose another --model.")
    rows = model.get_input_embeddings().weight.shape[0]
    if len(tokenizer) > rows:
        raise UsageError(
            f"the tokenizer of {source} has {len(tokenizer)} tokens and the model only {rows}. "
            "Call resize_token_embeddings before you save the model."
        )


def sequence_length(wanted: int | None, model: Any, tokenizer: Any) -> int:
    """The number of tokens that examples are cut to."""
    limit = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 512))
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if getattr(table, "padding_idx", None) is not None:  # RoBERTa's positions start after that row
        limit = min(limit, table.num_embeddings - table.padding_idx - 1)  # type: ignore[union-attr]
    least = tokenizer.num_special_tokens_to_add() + 1
    if wanted is not None and not least <= wanted <= limit:
        raise UsageError(f"--max_seq_length {wanted} does not fit this model. Choose from {least} to {limit}.")
    return wanted or min(limit, 512)


def save(model: Any, tokenizer: Any, folder: Path) -> None:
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
