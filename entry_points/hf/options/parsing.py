"""Turn the command line into the trainer's own options and typed values for `TrainingArguments`.

Transformers is imported only on use: `sm-launch check` calls `parse_for` with a table of the image's release.
"""

from __future__ import annotations

import dataclasses
import difflib
import json
import math
import re
from typing import Any, Callable, Iterator, Sequence

from sm_launch.entry_points.data import DataError
from sm_launch.entry_points.data.charsets import check_name
from sm_launch.entry_points.data.columns import Columns
from sm_launch.entry_points.data.labels import MINUS_ONE
from sm_launch.entry_points.hf.options import contradictions, renames
from sm_launch.entry_points.hf.usage_error import UsageError
from sm_launch.entry_points.shared.arguments import FALSE_WORDS, TRUE_WORDS
from sm_launch.entry_points.shared.tasks import TASKS


@dataclasses.dataclass(frozen=True)
class Options(Columns):
    """The trainer's own options. Those for reading the data are inherited."""

    task: str = "mlm"
    model: str | None = None
    max_seq_length: int | None = None
    max_examples: int | None = None
    max_eval_examples: int | None = None
    mlm_probability: float = 0.15
    max_predictions_per_seq: int | None = None
    fast_path: str = "auto"
    early_stopping_patience: int | None = None
    early_stopping_threshold: float = 0.0
    save_seconds: float | None = None
    checkpoint: str | None = None
    from_scratch: bool = False
    num_layers: int | None = None
    hidden_size: int | None = None
    num_heads: int | None = None
    inner_size: int | None = None
    num_positions: int | None = None
    dropout: float | None = None
    freeze_below: int = 0
    warmup_tokens: int | None = None
    max_tokens: int | None = None
    min_lr_ratio: float | None = None
    start_warmup_step: int | None = None
    target_mlm_accuracy: float | None = None
    max_samples_termination: int | None = None
    eval_iter_start_samples: int | None = None
    eval_iter_samples: int | None = None
    allreduce_16bit: bool = False
    throughput_run: bool = False
    lora_r: int = 0
    lora_alpha: float | None = None
    lora_dropout: float = 0.0
    lora_target_modules: list[str] | None = None
    quantization: str | None = None
    # The name is that of Transformers 5. It works on every release, since our trainer orders the batches itself.
    train_sampling_strategy: str = "random"
    # We take these over from the Trainer, which would compile again for each new shape of batch.
    torch_compile: bool = False
    torch_compile_backend: str | None = None
    torch_compile_mode: str | None = None
    # This too: the Trainer would replace, unchecked, the code that our fast path has been compared with.
    use_liger_kernel: bool | None = None
    logging_dir: str | None = None
    # These two are not options. They follow from --optim and --num_train_epochs.
    lamb: bool = False
    epochs_given: bool = False


_DERIVED = ("lamb", "epochs_given")
_CHOICES = {
    "task": tuple(TASKS),
    "minus_one": MINUS_ONE,
    "fast_path": ("auto", "on", "off"),
    "quantization": ("4bit",),
    "train_sampling_strategy": ("random", "sequential", "group_by_length"),
}
_POSITIVE = (
    "max_seq_length",
    "max_examples",
    "max_eval_examples",
    "save_seconds",
    "early_stopping_patience",
    "per_device_train_batch_size",
    "per_device_eval_batch_size",
    "gradient_accumulation_steps",
    "num_train_epochs",
    "max_tokens",
    "max_predictions_per_seq",
    "max_samples_termination",
    "eval_iter_samples",
    "lora_alpha",
    *contradictions.SIZES,
)
_NOT_NEGATIVE = ("lora_r", "freeze_below", "warmup_tokens", "warmup_steps", "eval_iter_start_samples")
_RANGES: dict[str, tuple[Callable[[float], bool], tuple[str, ...]]] = {
    "above 0": (lambda value: value > 0, _POSITIVE),
    "0 or more": (lambda value: value >= 0, _NOT_NEGATIVE),
    "at least 0 and below 1": (lambda value: 0 <= value < 1, ("dropout", "lora_dropout")),
    "between 0 and 1": (lambda value: 0 <= value <= 1, ("min_lr_ratio",)),
    "above 0 and at most 1": (lambda value: 0 < value <= 1, ("mlm_probability", "target_mlm_accuracy")),
}
# Each of these would be ignored, or would change the batches behind the trainer's back.
_UNSUPPORTED = ("auto_find_batch_size", "deepspeed", "fsdp", "sharded_ddp", "push_to_hub", "ignore_data_skip")
_STOCK_NAMES = "It takes the names of Transformers' TrainingArguments."


def parse(argv: Sequence[str]) -> tuple[Options, dict[str, Any], list[str]]:
    """Our options, the keywords for this release's `TrainingArguments`, and notes on what was translated away."""
    from transformers import TrainingArguments

    stock = {field.name: str(field.type) for field in dataclasses.fields(TrainingArguments) if field.init}
    return parse_for(argv, stock, renames.has_optimizer)


def parse_for(
    argv: Sequence[str], stock: dict[str, str], has_optimizer: Callable[[str], bool], whole: bool = True
) -> tuple[Options, dict[str, Any], list[str]]:
    """`parse`, for the release whose `TrainingArguments` has the names and annotations in `stock`.

    Unless `argv` is the `whole` command line, its options are not held against each other.
    """
    own = {field.name: str(field.type) for field in dataclasses.fields(Options) if field.name not in _DERIVED}
    types = {**stock, **renames.TYPES, **own}
    values: dict[str, Any] = {}
    for name, words in _split(argv):
        if name not in types:
            nearest = difflib.get_close_matches(name, types, n=1, cutoff=0.5)
            fix = f"Did you mean --{nearest[0]}?" if nearest else _STOCK_NAMES
            raise UsageError(f"the built-in trainer has no option --{name}. {fix}")
        values[name] = _convert(name, words, types[name])
    values = {name: value for name, value in values.items() if value is not None}
    values, notes = renames.translate(values, set(stock) | set(own), has_optimizer)
    _check(values)
    if whole:
        contradictions.refuse(values)
    lamb = values.get("optim") == "lamb"
    if lamb:  # TrainingArguments would refuse it
        del values["optim"]
        values.setdefault("adam_epsilon", 1e-6)  # This is the value in the LAMB paper.
    if "min_lr_ratio" in values:
        values.setdefault("lr_scheduler_type", "cosine")
    if values.get("throughput_run"):
        values.update(max_steps=contradictions.THROUGHPUT_STEPS, save_strategy="no")
    ours = {name: values.pop(name) for name in own if name in values}
    return Options(**ours, lamb=lamb, epochs_given="num_train_epochs" in values), values, notes


def _split(argv: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    if argv and not argv[0].startswith("--"):
        raise UsageError(f"{argv[0]!r} belongs to no option. Write options as --name value.")
    starts = [index for index, word in enumerate(argv) if word.startswith("--")]
    for start, end in zip(starts, [*starts[1:], len(argv)]):
        name, equals, value = argv[start][2:].partition("=")
        words = list(argv[start + 1 : end])
        yield name.replace("-", "_"), [value, *words] if equals else words


def _convert(name: str, words: list[str], annotation: str) -> object:
    # Releases spell one type in several ways (Optional[int], int | None), and agree only on the words.
    kinds = set(re.findall(r"\w+", annotation.lower()))
    if not words:
        if "bool" in kinds:
            return True
        raise UsageError(f"--{name} needs a value.")
    takes_plain_text = "str" in re.findall(r"\w+", re.sub(r"(?i)list\[.*?]", "", annotation))
    if "list" in kinds and (len(words) > 1 or not takes_plain_text):
        return words
    if len(words) > 1:
        raise UsageError(f"--{name} takes one value, not {len(words)}: {' '.join(words)}.")
    text = words[0]
    if text == "None" and not name.endswith("_column"):
        return None
    if "bool" in kinds and text.lower() in TRUE_WORDS + FALSE_WORDS:
        return text.lower() in TRUE_WORDS
    if "dict" in kinds and text.lstrip().startswith("{"):
        try:
            return json.loads(text)
        except ValueError as error:
            raise UsageError(f"--{name} is not valid JSON: {error}.") from None
    if "str" in kinds:
        return text
    if kinds & {"int", "float"}:
        return _number(name, text, whole="float" not in kinds)
    if "bool" in kinds:
        raise UsageError(f"--{name} takes true or false, not {text!r}.")
    return text


def _number(name: str, text: str, whole: bool) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or (whole and not number.is_integer()):
        raise UsageError(f"--{name} takes a {'whole number' if whole else 'number'}, not {text!r}.")
    return int(number) if whole or (name.endswith("_steps") and number.is_integer()) else number


def _check(values: dict[str, Any]) -> None:
    # YAML 1.1 and Python callers turn on and off into booleans.
    fast_path = values.get("fast_path", "").lower()
    if fast_path in TRUE_WORDS + FALSE_WORDS:
        values["fast_path"] = "on" if fast_path in TRUE_WORDS else "off"
    for name, choices in _CHOICES.items():
        if values.get(name, choices[0]) not in choices:
            raise UsageError(f"--{name} takes {', '.join(choices)}, not {values[name]!r}.")
    try:
        check_name(values.get("encoding", "utf-8"))
    except DataError as error:
        raise UsageError(str(error)) from None
    for wording, (allows, names) in _RANGES.items():
        for name in names:
            if name in values and not allows(values[name]):
                raise UsageError(f"--{name} must be {wording}, not {values[name]}.")
    for name in _UNSUPPORTED:
        if values.get(name):
            raise UsageError(f"the built-in trainer does not support --{name}. Leave it out, or use your own script.")
