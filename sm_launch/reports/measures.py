"""What a run measured: from its metrics, its output folder and, for a user's script, the Trainer's lines in its log."""

import contextlib
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel, PositiveInt, ValidationError

from sm_launch.backends import backend_of
from sm_launch.console import Console
from sm_launch.redaction import scrub
from sm_launch.runs.finished_trials import Trial
from sm_launch.runs.records import Record
from sm_launch.runs.status import step_kept

MOST_FILE_BYTES = 16 << 20
_FILES = "metrics.json", "curves.json", "evaluation.json", "details.json"
_BOOKKEEPING = "saved_models", "max_steps"
_LONGEST_LINE = 4096
# An entry of the dictionary that the Trainer prints. From release 5 its numbers are quoted.
_ENTRY = re.compile(
    rb"""['"](loss|eval_loss|eval_accuracy|eval_f1|epoch|train_samples_per_second)['"]: ['"]?"""
    rb"""(-?(?:nan|inf|\d+\.?\d*(?:e[-+]?\d+)?))""",
    re.IGNORECASE,
)
_NEXT_TRIAL = re.compile(rb"sm-launch: trial (\d+) of \d+, seed \d+$")

Curve = list[tuple[float, float]]
Metric = Literal["accuracy", "f1", "loss"]


class Evaluation(BaseModel):
    """What the built-in trainer scored its model on."""

    # Digests of the validation examples as they were read, and of their tokens and labels.
    examples: str
    tokens: str
    labels: list[str]


class Mistake(BaseModel):
    text: str
    label: str
    prediction: str
    # The probability that the model gave its wrong answer.
    score: float | None
    where: str


class Answer(BaseModel):
    prompt: str
    expected: str
    before: str
    after: str


class Details(BaseModel):
    """How the built-in trainer's model did on the validation examples."""

    # How often each label met each prediction. Where only one side has an entity or a label, the other is None.
    pairs: list[tuple[str | None, str | None, PositiveInt]]
    worst: list[Mistake]
    answers: list[Answer]


@dataclass
class Measures:
    epochs: float | None = None
    samples_per_second: float | None = None
    lowest_loss: float | None = None
    best_epoch: float | None = None
    diverged: bool = False
    # These are of the model that the run kept. Which model a script kept is not known, so its loss is the lowest.
    scores: dict[Metric, float] = field(default_factory=dict)
    # Every number that a script gave, or the built-in trainer's scores, under their own names.
    metrics: dict[str, float] = field(default_factory=dict)
    evaluation: Evaluation | None = None
    details: Details | None = None
    # Each point is an epoch and a loss.
    train: Curve = field(default_factory=list)
    validation: Curve = field(default_factory=list)


def from_metrics(record: Record, more: dict[str, object] | None = None) -> Measures:
    metrics = {**record.run.metrics, **(more or {})}

    def first(*names: str) -> float | None:
        return next((value for name in names if (value := _number(metrics.get(name))) is not None), None)

    found = Measures(
        epochs=first("epochs", "epoch"),
        samples_per_second=first("train_samples_per_second", "samples_per_second"),
        lowest_loss=first("lowest_eval_loss", "eval_loss", "val_loss", "validation_loss"),
        best_epoch=first("lowest_eval_epoch"),
        # A metric that is not finite is stored as null.
        diverged=bool(metrics.get("diverged")) or ("eval_loss" in metrics and metrics["eval_loss"] is None),
    )
    scores: dict[Metric, float | None] = {
        "accuracy": first("eval_accuracy", "val_accuracy", "val_acc", "validation_accuracy"),
        "f1": first("eval_f1", "val_f1", "validation_f1"),
        "loss": first("eval_loss", "lowest_eval_loss") if record.plan.task else found.lowest_loss,
    }
    found.scores = {name: value for name, value in scores.items() if value is not None}
    wanted = ("eval_", "test_") if record.plan.task else ""
    found.metrics = {
        _scrubbed(name, record): number
        for name, number in _numbers(metrics)
        if name.startswith(wanted) and name not in _BOOKKEEPING
    }
    kept, steps = step_kept(record.run.failure_reason or ""), first("global_step")
    if record.diverged and found.best_epoch is None and kept and steps and found.epochs:
        found.best_epoch = found.epochs * kept / steps
    return found


def measure(record: Record, console: Console) -> Measures:
    """Raises a refusal if AWS cannot be asked."""
    files = backend_of(record.plan).output_files(record, _FILES, MOST_FILE_BYTES)
    found = from_metrics(record, _object(files.get("metrics.json")))
    if record.plan.task:
        curves = _object(files.get("curves.json"))
        found.train, found.validation = _curve(curves.get("train")), _curve(curves.get("validation"))
        with contextlib.suppress(ValidationError):
            found.evaluation = Evaluation.model_validate_json(files.get("evaluation.json", b""))
        with contextlib.suppress(ValidationError):
            found.details = Details.model_validate_json(files.get("details.json", b""))
            for quote in (*found.details.worst, *found.details.answers):
                for name, value in quote:
                    setattr(quote, name, _scrubbed(value, record) if isinstance(value, str) else value)
    else:
        _add_log(found, record, console)
    return found


def finished_trials(record: Record) -> list[Trial]:
    """Ask the backend, since the record has only the trials that had finished when the run last ended."""
    plan, run = record.plan, record.run
    if not plan.trials or len(run.trials) == len(plan.trials.seeds):
        return run.trials
    return max(backend_of(plan).finished_trials(record), run.trials, key=len)


def _add_log(found: Measures, record: Record, console: Console) -> None:
    # The losses are kept by epoch, since each host prints the same lines, and a resumed run prints some again.
    train: dict[float, float] = {}
    validation: dict[tuple[float, float], None] = {}
    last: dict[str, float] = {}
    unfinished, is_kept = b"", True
    # A run's metrics and model are those of its last trial that did not diverge, and so are its curves.
    sound = [each.trial for each in record.run.trials if each.status != "diverged" and record.run.status == "Completed"]

    def read(chunk: bytes) -> None:
        nonlocal unfinished, is_kept
        *lines, rest = (unfinished + chunk).split(b"\n")
        unfinished = rest[-_LONGEST_LINE:]
        for line in lines:
            if begun := _NEXT_TRIAL.search(line):
                is_kept = not sound or int(begun[1]) <= sound[-1]
                if is_kept:
                    for each in (train, validation, last):
                        each.clear()
            entry = {key.decode(): float(value) for key, value in _ENTRY.findall(line[-_LONGEST_LINE:])}
            if not is_kept or len(entry) < 2 or _number(epoch := entry.get("epoch", math.nan)) is None:
                continue
            last.update(entry)
            if math.isfinite(entry.get("loss", math.nan)):
                train[epoch] = entry["loss"]
            if math.isfinite(entry.get("eval_loss", math.nan)):
                validation[epoch, entry["eval_loss"]] = None

    backend_of(record.plan).logs(record, read, console, False)
    read(b"\n")
    found.train, found.validation = sorted(train.items()), sorted(validation)
    found.diverged |= not all(math.isfinite(last.get(key, 0)) for key in ("loss", "eval_loss"))
    if found.epochs is None:
        found.epochs = last.get("epoch")
    if found.samples_per_second is None:
        found.samples_per_second = _number(last.get("train_samples_per_second"))
    if validation:
        epoch, loss = min(found.validation, key=lambda point: point[1])
        # The log's numbers are rounded.
        if found.lowest_loss is None or loss < found.lowest_loss or math.isclose(loss, found.lowest_loss, rel_tol=1e-3):
            found.lowest_loss, found.best_epoch = loss, epoch
            found.scores["loss"] = loss
    logged: tuple[Metric, ...] = "accuracy", "f1"
    for name in logged:
        if (value := _number(last.get(f"eval_{name}"))) is not None:
            found.scores.setdefault(name, value)


def _scrubbed(text: str, record: Record) -> str:
    """A report is made to be passed on."""
    return scrub(text, record.plan.environment, record.plan.options)


def _numbers(metrics: dict[str, object], prefix: str = "") -> Iterator[tuple[str, float]]:
    """A script may group its metrics, as scikit-learn's report does."""
    for name, value in metrics.items():
        if isinstance(value, dict) and prefix.count(".") < 3:
            yield from _numbers(value, f"{prefix}{name}.")
        elif (number := _number(value)) is not None:
            yield prefix + name, number


def _object(data: bytes | None) -> dict[str, object]:
    try:
        found = json.loads(data or b"", parse_constant=lambda _: None)
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def _curve(points: object) -> Curve:
    pairs = [point for point in points if isinstance(point, list) and len(point) == 2] if type(points) is list else []
    return [(x, y) for x, y in pairs if _number(x) is not None and _number(y) is not None]


def _number(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return float(value) if abs(value) < 1e300 else None
