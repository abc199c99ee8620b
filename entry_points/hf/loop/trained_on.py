"""What the trainer's checkpoints were trained on, and the refusal to go on with anything else.

Nothing here depends on a path, on the number of workers, or on the release of Transformers.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import re
from pathlib import Path
from typing import Iterable, Sequence

import numpy as np
from transformers import PreTrainedModel, TrainingArguments

from sm_launch.entry_points.checkpoints import provenance, seals
from sm_launch.entry_points.data.columns import Columns
from sm_launch.entry_points.hf.dataset import chat_template
from sm_launch.entry_points.hf.dataset.corpus import LabelledExamples
from sm_launch.entry_points.hf.loop import saved_state
from sm_launch.entry_points.hf.model.pretrained import Source
from sm_launch.entry_points.hf.options.parsing import Options
from sm_launch.entry_points.hf.preparation import Prepared
from sm_launch.entry_points.shared import fingerprints
from sm_launch.entry_points.shared.tasks import TASKS

# They give the saved weights and the optimizer's state their shape and meaning.
_SHAPING = "inner_size num_positions freeze_below lora_r lora_alpha lora_target_modules quantization".split()
_SIZES = ("model_type", "num_hidden_layers", "hidden_size", "num_attention_heads")
# Tokenizers with one vocabulary can still differ in how they treat case, accents, digits and spaces.
_PROBE = "The Café's  naïve résumé, No. 12345-B:\n\tÜBER 東京 don't!"
_SAMPLED = 256
_READ_AT_ONCE = 1 << 20


@dataclasses.dataclass(frozen=True)
class TrainingRecord:
    # These three must not change. The keys are the words that a refusal uses.
    settings: dict[str, object]
    digests: dict[str, str]
    labels: list[str]
    # These three may differ, as long as they give the same examples.
    files: dict[str, fingerprints.Fingerprints]
    reading: dict[str, object]
    reading_digests: dict[str, str]
    # Digests of the tokens and labels, and of which examples are held out.
    examples: str
    split: str
    # Whether the hold-out is drawn as it was before checkpoints had this record.
    first_split: bool


def recorded(checkpoint: Path) -> TrainingRecord | None:
    found = provenance.read(checkpoint)
    return TrainingRecord(**found.training) if found and found.training else None


def has_first_split(checkpoint: Path | None) -> bool:
    """Another hold-out than the checkpoint's would hold examples that it was trained on."""
    if checkpoint is None:
        return False
    saved = recorded(checkpoint)
    return saved.first_split if saved else (checkpoint / seals.SEAL).is_file()


def describe(
    options: Options,
    args: TrainingArguments,
    seed: int,
    source: Source,
    model: PreTrainedModel,
    data: Prepared,
    first_split: bool,
) -> TrainingRecord:
    """The record of this job. Its `model` must still have the starting weights."""
    masking = ("mlm_probability", "max_predictions_per_seq") if TASKS[options.task].masks else ()
    step_size = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    settings = {
        "--task": options.task,
        **{f"the model's {name}": getattr(source.config, name, None) for name in _SIZES},
        **{f"--{name}": getattr(options, name) for name in (*_SHAPING, *masking, "train_sampling_strategy")},
        "the seed of the data (--data_seed, or else --seed)": seed,
        "a step's examples (batch size x accumulation x workers)": step_size,
        # The kinds of AdamW share their state, and releases differ in their default.
        "--optim": "lamb" if options.lamb else re.sub(r".*adamw.*", "adamw", args.optim.value),
        "--dataloader_drop_last": args.dataloader_drop_last,
    }
    is_random = options.from_scratch and not options.checkpoint
    # A LoRA checkpoint does not hold these weights, so a sample of them is not enough.
    base = {saved_state.BASE: saved_state.base_digest(model)} if options.lora_r else {}
    tokenizer = source.tokenizer
    columns = {f"--{field.name}": getattr(options, field.name) for field in dataclasses.fields(Columns)}
    training = TrainingRecord(
        settings=settings,
        digests={
            "the starting model's weights": "" if is_random else _weights(model),
            **base,
            "the tokenizer's vocabulary": _digest(sorted(tokenizer.get_vocab().items())),
        },
        labels=data.label_names,
        files={split: _files(paths) for split, paths in data.files.items()},
        reading={**columns, "--max_seq_length": data.max_length, "--max_eval_examples": options.max_eval_examples},
        reading_digests={
            "the tokenizer's rules": _digest([tokenizer(_PROBE)["input_ids"], tokenizer.eos_token_id]),
            "the chat template": _digest(chat_template.own_template(tokenizer)),
        },
        examples=_examples(data),
        split=_split(data),
        first_split=first_split,
    )
    # As it will be read back, with lists for tuples.
    return TrainingRecord(**json.loads(json.dumps(dataclasses.asdict(training))))


def refusal(checkpoint: Path, now: TrainingRecord) -> str | None:
    """Why this job may not go on from the checkpoint."""
    saved = recorded(checkpoint)
    changes = _changes(saved, now) if saved else _label_changes(_labels_in_config(checkpoint, now.labels), now.labels)
    if not changes:
        return None
    return (
        f"{checkpoint.name} was trained on something else: {fingerprints.told(changes)}. Put that back, or start a "
        "new run that has no such checkpoint (another --name or checkpoint_s3_uri, and no --resume_from_checkpoint)."
    )


def warnings(checkpoint: Path, data: Prepared, train_channel: Path) -> list[str]:
    if recorded(checkpoint):
        return []
    lines = [f"warning: {checkpoint.name} does not record what it was trained on, so that is taken on trust."]
    if any(train_channel.absolute() in file.parents for file in data.files.get("validation", ())):
        lines.append("warning: if it was trained on this whole folder, it has seen the validation split already.")
    return lines


def _changes(saved: TrainingRecord, now: TrainingRecord) -> list[str]:
    changes = []
    # With the same inputs, the tokens may still differ a little: some chat templates write the date.
    if (saved.examples, saved.split) != (now.examples, now.split):
        changes += _file_changes(saved, now)
        changes += _value_changes(saved.reading, now.reading)
        changes += _digest_changes(saved.reading_digests, now.reading_digests)
    forbidden = [
        *_value_changes(saved.settings, now.settings),
        *_label_changes(saved.labels, now.labels),
        *_digest_changes(saved.digests, now.digests),
    ]
    if saved.split != now.split and not (changes or forbidden):
        return ["other examples are held out for validation"]
    is_other_task = saved.settings.get("--task") != now.settings["--task"]
    return forbidden[:1] if is_other_task else [*changes[:1], *forbidden, *changes[1:]]


def _file_changes(saved: TrainingRecord, now: TrainingRecord) -> list[str]:
    if ("validation" in saved.files) != ("validation" in now.files):
        return [f"the validation data {'is gone' if 'validation' in saved.files else 'is new'}"]
    return [
        f"{change.name} in the {split} data {change.kind}"
        for split, files in now.files.items()
        for change in fingerprints.changes(saved.files.get(split, files), files)
    ]


def _value_changes(saved: dict[str, object], now: dict[str, object]) -> list[str]:
    def shown(value: object) -> str:
        return "not set" if value is None else str(value)[:60]

    return [
        f"{name} was {shown(saved[name])}, and is {shown(value)}"
        for name, value in now.items()
        if saved.get(name, value) != value
    ]


def _digest_changes(saved: dict[str, str], now: dict[str, str]) -> list[str]:
    return [f"{name} changed" for name, digest in now.items() if saved.get(name, digest) != digest]


def _label_changes(saved: list[str], now: list[str]) -> list[str]:
    gone, new = sorted(set(saved) - set(now)), sorted(set(now) - set(saved))
    changes = [f"the label {names[0][:40]!r} {kind}" for names, kind in ((gone, "is gone"), (new, "is new")) if names]
    if changes:
        return [" and ".join(changes)]
    return [] if saved == now else ["the labels are in another order"]


def _labels_in_config(checkpoint: Path, otherwise: list[str]) -> list[str]:
    """The labels of a checkpoint of ours that has no record. Another trainer's config may hold mere numbers."""
    config = checkpoint / "config.json"
    if not (otherwise and config.is_file() and (checkpoint / seals.SEAL).is_file()):
        return otherwise
    names = json.loads(config.read_bytes()).get("id2label")
    return [names[number] for number in sorted(names, key=int)] if names else otherwise


def _files(paths: Sequence[Path]) -> fingerprints.Fingerprints:
    """The files' fingerprints, by their names below the folder that they share."""
    top = next(folder for folder in paths[0].parents if all(folder in path.parents for path in paths))
    return {path.relative_to(top).as_posix(): fingerprints.of_whole(path) for path in paths}


def _weights(model: PreTrainedModel) -> str:
    """A digest of values alone, as releases differ in names. Heads, poolers and adapters are left out as random."""
    samples = []
    for name, weight in model.base_model.named_parameters():
        if "pooler" not in name and "lora_" not in name:
            values = weight.detach().flatten()[:: weight.numel() // _SAMPLED | 1]
            samples.append(_of_arrays([values.float().cpu().numpy()]))
    return _digest(sorted(samples))


def _examples(data: Prepared) -> str:
    def arrays() -> Iterable[np.ndarray]:
        for examples in (data.train, data.validation):
            corpus = examples.corpus
            yield from (corpus.starts, corpus.lengths, corpus.stored_labels)
            if isinstance(examples, LabelledExamples):
                yield examples.classes
        for corpus in {id(each.numbers): each for each in (data.train.corpus, data.validation.corpus)}.values():
            start = 0
            while len(numbers := corpus.numbers.read(start, _READ_AT_ONCE)):
                yield numbers.astype(np.int32)
                start += len(numbers)

    return _of_arrays(arrays())


def _split(data: Prepared) -> str:
    """A digest of the held-out examples' places in their file, whatever their tokens."""
    train, validation = data.train.corpus, data.validation.corpus
    places = np.searchsorted(train.starts, validation.starts) if train.numbers is validation.numbers else np.zeros(0)
    return _of_arrays([np.array([len(train), len(validation)]), places])


def _of_arrays(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()[:24]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]
