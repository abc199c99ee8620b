"""``evaluate``: a model's scores on a file, and those of the model that it started from.

Labels and numbers come from the handlers, as they do for ``predict``. Tokens are scored by the trainer's own code.
"""

import collections
import contextlib
import dataclasses
import json
import math
import os
import re
import subprocess
import tarfile
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sm_launch import entry_points
from sm_launch.catalog.model_shapes import read_config
from sm_launch.console import Console
from sm_launch.entry_points.data import DataError, listed, shown
from sm_launch.entry_points.data.cells import as_label, as_text
from sm_launch.entry_points.data.examples import Reader
from sm_launch.entry_points.data.labels import refuse_other_shape
from sm_launch.entry_points.hf.dataset.scores import set_metrics, value_metrics
from sm_launch.entry_points.shared.unpacking import unpack
from sm_launch.errors import JobError, refusal
from sm_launch.plan import MODEL_CHANNEL, Plan
from sm_launch.planning.named_model import MODEL_OPTIONS
from sm_launch.planning.workload import GivenOptions
from sm_launch.runs.records import Record
from sm_launch.scoring import asking
from sm_launch.scoring.asking import Asker
from sm_launch.serving import model_process
from sm_launch.serving.model_process import Unpacked

_OUR_CODE = Path(entry_points.__file__).resolve().parent
_TRAINERS_OPTIONS = (
    "max_seq_length",
    "mlm_probability",
    "max_predictions_per_seq",
    "from_scratch",
    "seed",
    "data_seed",
)
_LEAST_CHANCE = 1e-30
Metrics = dict[str, float]


class Evaluation(NamedTuple):
    examples: int
    metrics: Metrics
    starting_metrics: Metrics | None = None

    def table(self) -> str:
        columns = {"this model": self.metrics, "starting model": self.starting_metrics or {}}
        kept = {title: scores for title, scores in columns.items() if scores}
        lines = [f"{f'{self.examples:,} examples':<20}" + "".join(f"{title:>16}" for title in kept)]
        for name in self.metrics:
            lines.append(f"{name:<20}" + "".join(f"{scores.get(name, math.nan):16.4f}" for scores in kept.values()))
        return "\n".join(lines)


@asking.refusing_bad_data()
def evaluate(record: Record, data: Path, given: Sequence[str], console: Console) -> Evaluation:
    plan = record.plan
    if not data.exists():
        raise refusal(f"{data} is not on this machine.", "Give --data a file, or a folder of them.")
    with model_process.unpacked(record, console) as saved:
        task, columns = asking.reading(plan, saved, given)
        reader = Reader(data, task.name, columns, "test")
        shape = asking.trained_shape(plan, saved)
        if task.reads_chats and not shape and not any(each.startswith("task=") for each in given):
            # A script's language model may have learnt answers or prose, and the file says which is wanted.
            try:
                next(iter(reader))
            except DataError:
                reader = Reader(data, "causal-lm", columns, "test")
        if str(data.resolve()) == plan.channels.get("train") and data.is_file():
            console.say("warning: the run was trained on this file, so new examples will score worse.")
        start = _starting_model(plan, saved.folder.with_name("start"))
        if task.head != "example":
            return _by_tokens(plan, saved, reader, start)
        collections.deque(console.counting(reader, f"Reading {data}", "examples"), maxlen=0)
        for note in reader.notes:
            console.say(f"warning: {note}" if note in reader.warnings else note)
        if shape:
            refuse_other_shape(shape, reader.shape, "evaluation")
        metrics, starting = _by_answers(plan, saved, reader, console), None
        if classifier := start and _starting_classifier(start, saved):
            with contextlib.suppress(JobError):
                starting = _by_answers(plan, classifier, reader, console, is_start=True)
        return Evaluation(reader.count, metrics, starting)


def _starting_model(plan: Plan, scratch: Path) -> str | None:
    """Its folder or its name on the hub, if the run started from one model as it was."""
    options = GivenOptions(plan.options)
    if options.text("checkpoint") or options.is_on("from_scratch"):
        return None
    name = plan.channels.get(MODEL_CHANNEL) or next(filter(None, map(options.text, MODEL_OPTIONS)), "")
    if archive := next((each for each in (Path(name), Path(name, "model.tar.gz")) if name and each.is_file()), None):
        with contextlib.suppress(tarfile.TarError):
            unpack(archive, scratch)
        return str(scratch)
    return name if name and "://" not in name else None


def _starting_classifier(name: str, saved: Unpacked) -> Unpacked | None:
    """A head that starts at random says nothing, so only one that was trained for the same labels is compared."""

    def folder(*files: str) -> Path:
        from huggingface_hub import snapshot_download

        return Path(name if os.path.isdir(name) else snapshot_download(name, allow_patterns=list(files)))

    with contextlib.suppress(ImportError, OSError, ValueError):
        config = read_config(folder("config.json") / "config.json")
        is_alike = all(config.get(key) == saved.config.get(key) for key in ("architectures", "id2label"))
        if is_alike and saved.contents.loading != "unknown":
            ours = dataclasses.replace(saved.contents, program="inference.py", extra_path=str(_OUR_CODE))
            # Only its files are taken, so that no handlers in its code/ are run.
            (view := saved.folder.with_name("classifier")).mkdir()
            for file in filter(Path.is_file, folder("*.json", "*.txt", "*.model", "model*.safetensors").iterdir()):
                (view / file.name).symlink_to(file.resolve())
            return Unpacked(view, saved.python, ours)
    return None


def _by_answers(plan: Plan, saved: Unpacked, reader: Reader, console: Console, is_start: bool = False) -> Metrics:
    known = saved.config.get("id2label") if saved.contents.loading != "unknown" else None
    names = {_name(each, reader): None for each in known.values()} if isinstance(known, dict) else {}
    unknown = [label for label in reader.labels if label not in names] if names else []
    if unknown and len(unknown) == len(reader.labels):
        message = f"{reader.path} has the labels {listed(unknown, 5)}, and the model {listed(names, 5)}."
        raise refusal(message, "Spell them as the model does, or set --hp label_column=NAME.")
    if unknown and not is_start:
        console.say(f"warning: the model lacks the labels {listed(unknown, 10)}, so their examples count as wrong.")
    predicted, wanted, losses = [], [], []
    with saved.model() as model:
        asker = Asker(model, saved, plan, reader.task, with_chances=True)
        examples = console.counting(reader, f"Scoring {reader.count:,} examples", "examples")
        while batch := list(islice(examples, asker.size)):
            for example, (value, _, chances) in zip(batch, asker.predictions(batch), strict=True):
                values = value if isinstance(value, list) else [value]
                if not all(isinstance(each, int | float if reader.task.regresses else str | int) for each in values):
                    message = f"the model's answer to {example.where} is {shown(value)}, which is no label."
                    raise refusal(message, 'Have it answer {"label": ...}, or for numbers add --hp task=regression.')
                predicted.append(values if reader.task.regresses else [_name(each, reader) for each in values])
                wanted.append([example.value] if reader.task.regresses else list(example.classes))
                if chances and len(chances) == len(names) and not unknown:
                    chances = {_name(name, reader): chance for name, chance in chances.items()}
                    losses.append(_loss(chances, example.classes, isinstance(value, list)))
    if reader.task.regresses:
        return value_metrics(np.array(predicted)[:, 0], np.array(wanted)[:, 0])
    answered = {name for each in predicted for name in each}
    if not names and (never := [label for label in reader.labels if label not in answered]):
        console.say(f"warning: the model never answered {listed(never, 5)}, only {listed(answered, 5)}.")
    numbers = {name: number for number, name in enumerate({*answered, *reader.labels})}
    marks = np.zeros((2, len(wanted), len(numbers)), bool)
    for row, pair in enumerate(zip(predicted, wanted, strict=True)):
        for side, labels in enumerate(pair):
            marks[side, row, [numbers[label] for label in labels]] = True
    metrics = set_metrics(*marks)
    if not (reader.shape.several or isinstance(value, list)):
        del metrics["eval_f1_micro"]
    return {"eval_loss": float(np.mean(losses)), **metrics} if losses else metrics


def _name(label: object, reader: Reader) -> str:
    """A model whose script named no labels calls the class 1 LABEL_1."""
    name = as_label(as_text(label, "the answer", "label"))
    return name if name in reader.labels else re.sub(r"^LABEL_(?=\d+$)", "", name)


def _loss(chances: dict[str, float], labels: Sequence[str], has_several: bool) -> float:
    right = [
        chance if name in labels else 1 - chance for name, chance in chances.items() if has_several or name in labels
    ]
    return sum(-math.log(max(chance, _LEAST_CHANCE)) for chance in right) / max(len(right), 1)


def _by_tokens(plan: Plan, saved: Unpacked, reader: Reader, start: str | None) -> Evaluation:
    # The model's interpreter may lack sm-launch, or have another release of it.
    package, answer = saved.folder.with_name("sm_launch"), saved.folder.with_name("scores.json")
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "entry_points").symlink_to(_OUR_CODE)
    trained = {name: GivenOptions(plan.options).text(name) for name in _TRAINERS_OPTIONS if plan.task}
    options = {"task": reader.task.name, "model": start, **dataclasses.asdict(reader.columns), **trained}
    words = [str(answer), str(saved.folder), str(reader.path.absolute())]
    words += [f"--{name}={value}" for name, value in options.items() if value]
    command = [saved.python, "-B", "-m", "sm_launch.entry_points.hf.evaluate", *words]
    subprocess.run(command, cwd=package.parent, stdout=2, check=False)
    if not answer.exists():
        raise refusal(f"{saved.python} could not score the model.", "See the lines above, and check the free memory.")
    found = json.loads(answer.read_bytes())
    if "error" in found:
        raise asking.as_refusal(found["error"])
    return Evaluation(**found)
