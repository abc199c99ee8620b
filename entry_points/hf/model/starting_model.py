"""The model that training starts from, and the one that it saves."""

from __future__ import annotations

import inspect
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Sequence

import torch
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments

from sm_launch.entry_points.hf.dataset import chat_template
from sm_launch.entry_points.hf.dataset.answers import Dialect
from sm_launch.entry_points.hf.dataset.objective import Objective
from sm_launch.entry_points.hf.model import adapters, precision, pretrained, weights
from sm_launch.entry_points.hf.model.pretrained import Source
from sm_launch.entry_points.hf.options.parsing import Options
from sm_launch.entry_points.hf.usage_error import UsageError
from sm_launch.entry_points.shared.tasks import Task

_SAMPLED = 64
# Saving holds a copy of each file's weights while it writes them.
_LARGEST_FILE = "2GB"


@dataclass(frozen=True)
class Start:
    """A model of the stock class, with any adapters put into it and layers frozen."""

    model: PreTrainedModel
    # The weights that start at random.
    untrained: list[str]
    # The type that each weight and buffer came in, and is saved in.
    types: dict[str, torch.dtype]
    remarks: list[str]
    objective: Objective


def build(source: Source, options: Options, task: Task, label_names: Sequence[str]) -> Start:
    loaded, untrained = pretrained.load(source, task, label_names, from_scratch=options.from_scratch)
    if task.generates:
        _stop_where_answers_end(loaded, source.tokenizer, task)
    lines = []
    if options.checkpoint:
        filled, unused = weights.load_into(loaded, Path(options.checkpoint))
        untrained = [name for name in untrained if name not in filled]
        kept = [name for name, _ in loaded.named_parameters() if name not in filled and name not in untrained]
        lines.append(f"Starting from {len(filled)} weights of the checkpoint {options.checkpoint}.")
        if kept:
            lines.append(
                f"warning: the checkpoint lacks {len(kept)} weights, which stay --model's: {_first_few(kept)}."
            )
        if unused:
            lines.append(f"The model has no use for {len(unused)} of the checkpoint's tensors: {_first_few(unused)}.")
    if options.from_scratch and not options.checkpoint:
        config = loaded.config
        lines.append(
            f"Starting from scratch: {config.model_type} with {config.num_hidden_layers} layers of width "
            f"{config.hidden_size}, {loaded.num_parameters():,} weights."
        )
    elif untrained:
        lines.append(f"The model lacks {len(untrained)} weights, which start at random: {_first_few(untrained)}.")
    lines += adapters.restrict(loaded, options, task.head, untrained)
    types = {name: tensor.dtype for name, tensor in (*loaded.named_parameters(), *loaded.named_buffers())}
    if options.checkpoint:  # It may have replaced only some weights, and a folder opens in one precision.
        sizes: Counter[torch.dtype] = Counter()
        for weight in loaded.parameters():
            sizes[weight.dtype] += weight.numel()
        types.update(dict.fromkeys(dict(loaded.named_parameters()), sizes.most_common(1)[0][0]))
    objective = source.objective
    if objective.is_scaled:
        lines.append(f"The loss is that of (number - {objective.mean:.6g}) / {objective.spread:.6g}.")
        if objective.mean and loaded.get_submodule(_last_linear(loaded)).bias is None:
            raise UsageError(f"the head of {source.name} has no bias. Scale the numbers to between -10 and 10.")
        # The saved head gives the numbers themselves, for which 16 bits have too little range or too few digits.
        types = {name: torch.float32 if kind.is_floating_point else kind for name, kind in types.items()}
        if f"{_last_linear(loaded)}.weight" not in untrained:
            _rescale(loaded, 1 / objective.spread, -objective.mean / objective.spread)
    return Start(loaded, untrained, types, lines, objective)


def _last_linear(model: PreTrainedModel) -> str:
    return [name for name, part in model.named_modules() if getattr(part, "out_features", 0) == 1][-1]


def _rescale(model: PreTrainedModel, factor: float, shift: float) -> None:
    """Make the head give its number times `factor`, plus `shift`."""
    last = model.get_submodule(_last_linear(model))
    last.weight.data = last.weight.data.float() * factor
    if last.bias is not None:
        last.bias.data = last.bias.data.float() * factor + shift


def outline(source: Source, options: Options, task: Task, label_names: Sequence[str], untrained: list[str]) -> Start:
    """What `build` gives, without values, for a worker that is sent its share of them."""
    model = pretrained.outline(source, task, label_names)
    adapters.restrict(model, options, task.head, untrained)
    return Start(model, untrained, {}, [], source.objective)


def _stop_where_answers_end(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, task: Task) -> None:
    """A base model's own end token is seldom the one with which its template closes a turn."""
    trained = [tokenizer.eos_token_id]
    if task.reads_chats and chat_template.own_template(tokenizer):
        dialect = Dialect(tokenizer)
        trained = list(dialect.end_tokens)
        if dialect.spelled_ending:
            model.config.answer_ending = dialect.spelled_ending
    # The oldest release has no settings for generation, and a newer one derives them from its configuration.
    settings = getattr(model, "generation_config", None) or model.config
    own = settings.eos_token_id if isinstance(settings.eos_token_id, list) else [settings.eos_token_id]
    added = [token for token in trained if token is not None and token not in own]
    if added:
        settings.eos_token_id = [*added, *(token for token in own if token is not None)]
        if settings is not model.config:
            # Otherwise some releases derive the settings anew when they generate.
            settings._from_model_config = False


def finish(
    trained: PreTrainedModel, start: Start, reload: Callable[[], PreTrainedModel], args: TrainingArguments
) -> tuple[PreTrainedModel, int]:
    """A stock model on the host, in the precision that it came in, and how many adapters were merged into it.

    Each weight is put together in fp32 on the device, and rounded once. `trained` is used up.
    """
    device, half = args.device, precision.half_of(args)
    if device.type == "xla":  # Its tensors cannot be read elsewhere.
        device = torch.device("cpu")
        trained.to(device)
        trained.tie_weights()  # A move from XLA gives shared weights a copy each.
    held = dict(trained.named_parameters())
    # Frozen weights that were rounded or packed for training are read again.
    frozen = ((weight.dtype, start.types[name]) for name, weight in held.items() if not weight.requires_grad)
    model = trained if all(now in (torch.float32, stored) for now, stored in frozen) else reload()
    names = {weight: name for name, weight in model.named_parameters()}

    def settle(weight: torch.nn.Parameter, change: torch.Tensor | None = None) -> None:
        name = names.pop(weight)
        dtype, values = start.types[name], (held[name] if weight.requires_grad else weight).data
        if change is not None:
            values = precision.rounded(values.to(device, torch.float32) + change, dtype)
        elif weight.requires_grad and dtype == half:
            values = values.to(dtype)  # The passes rounded it so too.
        elif values.dtype != dtype:
            values = precision.rounded(values.to(device), dtype)
        is_mapped = values.data_ptr() == weight.data_ptr() and values.device.type == "cpu"
        weight.data, weight.grad = values if is_mapped else precision.on_host(values.contiguous()), None

    for weight, name in names.items():
        if ".lora_" in name:
            weight.data = held[name].data.to(device, torch.float32)
    buffers = dict(trained.named_buffers())
    for name, buffer in model.named_buffers():
        buffer.data = buffers[name].data.to("cpu", start.types[name])
    merged = adapters.merge(model, settle)
    for weight in model.parameters():
        if weight in names:
            settle(weight)
    if start.objective.is_scaled:
        _rescale(model, start.objective.spread, start.objective.mean)
    return model, merged


def save(model: PreTrainedModel, merged: int, source: Source, folder: Path) -> list[str]:
    """On rank 0, given what `finish` returns: save, and verify by loading. Returns lines to say.

    `model` is left without weights, so that memory never holds two copies.
    """
    tokenizer = source.tokenizer
    if hasattr(source.config, "use_cache"):
        model.config.use_cache = source.config.use_cache
    folder.mkdir(parents=True, exist_ok=True)
    model.save_pretrained(str(folder), max_shard_size=_LARGEST_FILE)
    for file in folder.glob("*.safetensors"):  # They are private, and another user may serve them.
        shutil.copymode(folder / "config.json", file)
    # Transformers 5 saves DistilBERT's tokenizer as BERT's, whose token_type_ids stop the serving image's pipeline.
    accepted = inspect.signature(type(model).forward).parameters
    names = [name for name in tokenizer.model_input_names if name in accepted]
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = names
    tokenizer.save_pretrained(str(folder))
    samples = {name: _sample(weight) for name, weight in model.named_parameters()}
    for weight in model.parameters():
        weight.data, weight.grad = weight.new_empty(0), None
    count = verify(type(model), folder, samples)
    adapted = f", with {merged} adapters merged in" if merged else ""
    return [f"Verified the saved model: from_pretrained opens it and finds all {count:,} weights{adapted}."]


def verify(model_class: type[PreTrainedModel], folder: Path, samples: dict[str, torch.Tensor]) -> int:
    """Open the folder as a user would, and return the number of its weights."""

    def failure(cause: str) -> UsageError:
        return UsageError(
            f"the model saved in {folder} cannot be used: {cause}. "
            "Check that the disk has room (volume_size), and resume the run."
        )

    try:
        loaded, found = model_class.from_pretrained(str(folder), output_loading_info=True, **pretrained.AS_STORED)
        AutoTokenizer.from_pretrained(str(folder))
    except Exception as error:  # Whatever stops it here would stop the endpoint.
        raise failure(f"loading it raised {type(error).__name__}: {' '.join(str(error).split())[:300]}") from error
    missing = sorted(set(found["missing_keys"]) & set(dict(loaded.named_parameters())))
    if missing:
        raise failure(f"it lacks {len(missing)} weights: {_first_few(missing)}")
    state = loaded.state_dict()
    for name, sample in samples.items():
        there = _sample(state[name]) if name in state else None
        if there is None or there.shape != sample.shape or not torch.allclose(there, sample, equal_nan=True):
            raise failure(f"its {name} is not the trained one")
    return loaded.num_parameters()


def _sample(weight: torch.Tensor) -> torch.Tensor:
    return weight.detach().flatten()[:: max(weight.numel() // _SAMPLED, 1)].to(torch.float32, copy=True)


def _first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:3])
