"""Find the starting model (a hub name, a folder or an archive), read its configuration and tokenizer, and load it."""

from __future__ import annotations

import contextlib
import copy
import importlib
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator, Sequence

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer, PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from sm_launch.entry_points.hf.dataset.objective import Objective
from sm_launch.entry_points.hf.model.families import INNER_SIZES
from sm_launch.entry_points.hf.options import contradictions
from sm_launch.entry_points.hf.options.parsing import Options
from sm_launch.entry_points.hf.releases import release
from sm_launch.entry_points.hf.usage_error import UsageError
from sm_launch.entry_points.shared import unpacking
from sm_launch.entry_points.shared.tasks import TASKS, Task

# These releases can neither download from the present hub nor read safetensors, so we do both for them.
_OLD_LOADER = release(transformers.__version__) < (4, 30)
# The keywords with which from_pretrained casts nothing. Transformers 5 needs none.
AS_STORED = {} if _OLD_LOADER or release(transformers.__version__) >= (5,) else {"torch_dtype": "auto"}


@dataclass(frozen=True)
class Source:
    """A model before its weights are read, which needs the data's labels."""

    name: str
    folder: str
    config: PretrainedConfig
    tokenizer: PreTrainedTokenizerBase
    # It is known once the data has been read.
    objective: Objective = Objective()  # noqa: RUF009


def open_for(options: Options, channel: Path | None, scratch: Path, with_weights: bool = True) -> Source:
    """The job's model, with the dropout and the sizes that the options ask for."""
    name = locate(options.model, channel, scratch / "model")
    source = open_source(name, TASKS[options.task], with_weights and not options.from_scratch)
    reshape(source, options)
    return source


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
        unpack(archive, scratch)
        # `tar czf model.tar.gz my-model` puts everything one level down.
        nested = [config.parent for config in scratch.glob("*/config.json")]
        folder = nested[0] if len(nested) == 1 and not (scratch / "config.json").exists() else scratch
    if not (folder / "config.json").is_file():
        raise UsageError(f"{source} holds no config.json. Give a folder that save_pretrained wrote, or its archive.")
    return str(folder)


def unpack(archive: Path, folder: Path) -> None:
    try:
        unpacking.unpack(archive, folder)
    except unpacking.Unsafe as error:
        raise UsageError(
            f"{archive} holds {error.entry}, which is a link or lies outside the archive's folder. "
            "Pack the model's plain files, as `tar -chzf model.tar.gz -C FOLDER .` does."
        ) from error
    except unpacking.TooLarge as error:
        raise UsageError(f"{archive} is too large: {error}. Pack the model alone, or raise volume_size.") from error
    except tarfile.TarError as error:
        raise UsageError(f"{archive} is not a whole tar archive ({error}). Pack the model again.") from error


def open_source(name: str, task: Task, with_weights: bool = True) -> Source:
    with _loading(name):
        folder = _download(name, with_weights) if _OLD_LOADER and not Path(name).is_dir() else name
        config = AutoConfig.from_pretrained(folder)
        method = (getattr(config, "quantization_config", None) or {}).get("quant_method")
        if with_weights and method in ("bitsandbytes", "gptq", "awq"):
            raise UsageError(
                f"{name} is quantised already ({method}), so no training can be merged into it. "
                "Give --model the model that it was made from, with --lora_r 16 --quantization 4bit."
            )
        # An encoder has a causal class too, in which each token would see the answer.
        sees_ahead = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", 0)
        if type(config) not in getattr(transformers, task.model_class.mapping) or (task.generates and sees_ahead):
            raise UsageError(
                f"{name} is a {config.model_type} model, which has no {task.model_class.head_name} head. "
                f"For --task {task.name} choose one such as {task.default_model}."
            )
        tokenizer = AutoTokenizer.from_pretrained(folder)
    template = Path(folder, "chat_template.jinja")
    if _OLD_LOADER and template.is_file():  # Newer releases save the template in this file.
        tokenizer.init_kwargs["chat_template"] = template.read_text(encoding="utf-8")
    # Where the files are missing, Transformers 5 makes a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UsageError(f"{name} holds no tokenizer. Save one there with tokenizer.save_pretrained.")
    if tokenizer.pad_token_id is None and not task.masks:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    if tokenizer.pad_token_id is None or (task.masks and tokenizer.mask_token_id is None):
        raise UsageError(f"the tokenizer of {name} lacks a mask or a padding token. Choose another --model.")
    return Source(name, folder, config, tokenizer)


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0].rstrip(".")
        raise UsageError(
            f"the model {name} cannot be loaded: {cause}. Check the name, add --secret HF_TOKEN=SECRET_ID for a "
            "private model, or give --model a folder."
        ) from error


def _download(name: str, with_weights: bool) -> str:
    from huggingface_hub import snapshot_download

    def fetch(*patterns: str) -> str:
        return snapshot_download(name, allow_patterns=list(patterns), ignore_patterns=["*/*"])

    small_files = ("*.json", "*.txt", "*.model", "*.jinja")
    if not with_weights:
        return fetch(*small_files)
    folder = fetch(*small_files, "model*.safetensors")
    return folder if any(Path(folder).glob("model*.safetensors")) else fetch("pytorch_model*.bin")


def reshape(source: Source, options: Options) -> None:
    config = source.config
    if options.dropout is not None:
        rates = {name: rate for name, rate in config.to_dict().items() if "dropout" in name or name.endswith("pdrop")}
        names = [name for name, rate in rates.items() if type(rate) in (int, float)]
        if not names:
            raise UsageError(f"{source.name} has no dropout to set. Leave out --dropout.")
        config.update(dict.fromkeys(names, options.dropout))
    if options.from_scratch:
        _resize(source, options)


def _resize(source: Source, options: Options) -> None:
    config, inner = source.config, INNER_SIZES.get(source.config.model_type)
    if inner is None:
        raise UsageError(
            f"--from_scratch knows {', '.join(INNER_SIZES)}, and {source.name} is {config.model_type}. "
            "Choose a --model such as openai-community/gpt2."
        )
    old_width, old_heads = config.hidden_size, config.num_attention_heads
    width, heads = options.hidden_size or old_width, options.num_heads or old_heads
    contradictions.check_heads(width, heads)
    old_inner = getattr(config, inner) or 4 * old_width
    sizes = {
        "num_hidden_layers": options.num_layers or config.num_hidden_layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        inner: options.inner_size or max(old_inner * width // old_width, 1),
    }
    if (width, heads) != (old_width, old_heads):
        if config.model_type == "llama" and width // heads % 2:
            raise UsageError(
                f"rotary positions need heads of an even size, and {width} / {heads} is {width // heads}. "
                "Change --hidden_size or --num_heads."
            )
        group = old_heads // (getattr(config, "num_key_value_heads", None) or old_heads)
        keys = heads if heads % group else heads // group
        sizes.update(head_dim=width // heads, word_embed_proj_dim=width, num_key_value_heads=keys)
    positions = options.num_positions or options.max_seq_length
    if positions:
        unused = config.pad_token_id + 1 if "roberta" in config.model_type else 0  # It counts from the padding row.
        sizes.update(max_position_embeddings=positions + unused, n_ctx=positions)
        source.tokenizer.model_max_length = source.tokenizer.init_kwargs["model_max_length"] = positions
    config.update({name: size for name, size in sizes.items() if hasattr(config, name)})


def sequence_length(wanted: int | None, source: Source, task: Task) -> int:
    """The number of tokens that examples are cut to."""
    config, tokenizer = source.config, source.tokenizer
    limit = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", None) or 1 << 30)
    if not task.generates:
        with torch.device("meta") if hasattr(torch.device, "__enter__") else contextlib.nullcontext():
            empty = transformers.AutoModel.from_config(copy.deepcopy(config))
        table: torch.nn.Embedding = getattr(getattr(empty, "embeddings", None), "position_embeddings", None)
        if getattr(table, "padding_idx", None) is not None:  # RoBERTa's positions start after that row
            limit = min(limit, table.num_embeddings - table.padding_idx - 1)
    least = max(tokenizer.num_special_tokens_to_add() + 1, 2)
    if wanted is not None and not least <= wanted <= limit:
        raise UsageError(f"--max_seq_length {wanted} does not fit this model. Choose from {least} to {limit}.")
    return wanted or min(limit, task.usual_length)


def load(
    source: Source, task: Task, label_names: Sequence[str], from_scratch: bool = False
) -> tuple[PreTrainedModel, list[str]]:
    """The model in the precision that it is stored in, and the names of the weights that had to start at random.

    Weights that keep their type stay mapped from their files, so a host's workers share them and read them only on use.
    """
    config, auto_class = _labelled(source, label_names), getattr(transformers, task.model_class.auto_class)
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
                ignore_mismatched_sizes=bool(label_names),  # The saved head may be for other labels.
                **({"state_dict": weights} if weights else {}),
                **AS_STORED,
            )
        if _OLD_LOADER:  # It has widened them.
            stored = max(weights.values(), key=torch.numel).dtype if weights else source.config.torch_dtype
            for weight in model.parameters():
                weight.data = weight.data.to(stored or torch.float32)
    rows = model.get_input_embeddings().weight.shape[0]
    if len(source.tokenizer) > rows:
        raise UsageError(
            f"the tokenizer of {source.name} has {len(source.tokenizer)} tokens and the model only {rows}. "
            "Call resize_token_embeddings before you save the model."
        )
    _configure(model, source, task)
    # A tied weight is saved under one of its names, and 4.21 misses the other.
    distinct = dict(model.named_parameters())
    # Some releases give each name with its shapes.
    resized = (each if isinstance(each, str) else each[0] for each in found.get("mismatched_keys", ()))
    untrained = {*found["missing_keys"], *resized}
    return model, sorted(untrained & set(distinct))


def outline(source: Source, task: Task, label_names: Sequence[str]) -> PreTrainedModel:
    """The model with weights that were neither read nor written, and so take no memory."""
    skipping = getattr(transformers.modeling_utils, "no_init_weights", None)
    with (skipping or importlib.import_module("transformers.initialization").no_init_weights)():
        auto_class = getattr(transformers, task.model_class.auto_class)
        model = auto_class.from_config(_labelled(source, label_names), torch_dtype=torch.float32)
    model.tie_weights()
    _configure(model, source, task)
    return model


def _labelled(source: Source, label_names: Sequence[str]) -> PretrainedConfig:
    config = copy.deepcopy(source.config)
    if label_names:
        config.id2label = dict(enumerate(label_names))
        config.label2id = {name: number for number, name in enumerate(label_names)}
    return config


def _configure(model: PreTrainedModel, source: Source, task: Task) -> None:
    if task.head == "example":  # A decoder finds an example's end by the padding token.
        model.config.problem_type = source.objective.problem_type
        model.config.pad_token_id = source.tokenizer.pad_token_id
    if hasattr(model.config, "use_cache"):
        model.config.use_cache = False
    _mend_generation_config(model)


def _mend_generation_config(model: PreTrainedModel) -> None:
    """Many published models set a temperature without sampling. They load, and then refuse to be saved."""
    if getattr(model, "generation_config", None) is not None:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                model.generation_config.save_pretrained(scratch)
            except ValueError:
                names = ("bos_token_id", "eos_token_id", "pad_token_id")
                kept = {name: getattr(model.generation_config, name) for name in names}
                model.generation_config = transformers.GenerationConfig(**kept)


def _read_safetensors(folder: Path) -> dict[str, torch.Tensor]:
    weights = {}
    for file in sorted(folder.glob("model*.safetensors")):
        from safetensors.torch import load_file

        weights.update(load_file(str(file)))
    return weights
