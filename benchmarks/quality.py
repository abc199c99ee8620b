"""Score our trainer's models beside the stock Trainer's, over several seeds: python -m benchmarks.quality"""

from __future__ import annotations

import argparse
import hashlib
import json
import random
import statistics
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from scipy import stats

from benchmarks import common
from benchmarks.common import OURS, Machine, Workload, positive
from benchmarks.evaluation import Evaluator
from benchmarks.peer import MODELS
from sm_launch.entry_points.data.examples import Columns, Example, Reader
from sm_launch.entry_points.data.labels import label_names

STOCK = "stock"
MAX_LENGTH = 128
Split = tuple[list[Example], list[Example]]


def banking77(folder: Path, everything: bool) -> Split:
    """Of each intent, ten seeded rows are held out, and twenty or all of the others train."""
    intents = defaultdict(list)
    for example in Reader(folder / "banking77-train.csv", "classification"):
        intents[example.label].append(example)
    draw, train, held_out = random.Random(0), [], []
    for examples in intents.values():
        draw.shuffle(examples)
        held_out += examples[:10]
        train += examples[10 : None if everything else 30]
    return train, held_out


def wnut17(folder: Path, everything: bool) -> Split:
    train, dev = (list(Reader(folder / f"wnut17-{part}.conll", "token-classification")) for part in ("train", "dev"))
    # Most sentences have no entity, and a short run on them learns only to answer O.
    return [example for example in train if everything or set(example.tags) != {"O"}], dev


@dataclass(frozen=True)
class Job:
    task: str
    split: Callable[[Path, bool], Split]
    metric: str
    score: Callable[[Evaluator, Any], float]


JOBS = {
    "banking77": Job("classification", banking77, "accuracy", Evaluator.accuracy),
    "wnut17": Job("token-classification", wnut17, "entity F1", Evaluator.entity_f1),
}


def own_job(settings: argparse.Namespace) -> Job:
    """Seeded samples of the user's two files."""
    columns = Columns(**dict(option.split("=", 1) for option in settings.hp))
    readers = [Reader(path, settings.task, columns) for path in settings.files]
    train, held_out = (
        random.Random(0).sample(rows, len(rows) if settings.everything else min(most, len(rows)))
        for rows, most in zip(map(list, readers), (settings.rows, settings.rows // 2), strict=True)
    )
    if settings.task == "regression":
        return Job(settings.task, lambda *_: (train, held_out), "Pearson", Evaluator.pearson)
    metric = ("micro F1", Evaluator.micro_f1) if readers[0].shape.several else ("accuracy", Evaluator.accuracy)
    return Job(settings.task, lambda *_: (train, held_out), *metric)


def parse_arguments() -> argparse.Namespace:
    parser = common.argument_parser(__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--files", nargs=2, type=Path, metavar=("TRAIN", "VALIDATION"), help="in place of the jobs")
    parser.add_argument("--task", choices=("classification", "regression"), default="classification", help="of --files")
    parser.add_argument("--hp", action="append", default=[], metavar="KEY=VALUE", help="how to read --files")
    parser.add_argument("--rows", type=positive, default=1000, help="of --files to train on; half as many are scored")
    parser.add_argument("--contenders", nargs="+", choices=(OURS, STOCK), default=[OURS, STOCK])
    parser.add_argument("--seeds", type=positive, default=3, help="how many")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--everything", action="store_true", help="train on all examples, not on a subset")
    parser.add_argument("--epochs", type=positive, default=1)
    parser.add_argument("--batch-size", type=positive, default=16)
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    parser.add_argument("--work", type=Path, metavar="DIR", help="keep each run's score here, and reuse those there")
    return parser.parse_args()


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def run_job(name: str, settings: argparse.Namespace, machine: Machine, data: Path, scratch: Path) -> dict[str, list]:
    job = own_job(settings) if settings.files else JOBS[name]
    train, held_out = job.split(data, settings.everything)
    counts = (Counter(label for row in rows for label in row.tags or row.classes) for rows in (train, held_out))
    labels, _ = label_names(job.task, *counts)
    several = any(row.labels is not None for row in train)
    workload = Workload(
        job.task, common.local_model(settings.model, job.task), MAX_LENGTH, scratch / name, labels, several
    )
    workload.write(train, held_out)
    evaluator = Evaluator(workload, held_out, machine.device)
    print(f"\n{name}: {len(train):,} examples to train on, {len(held_out):,} to score, {len(labels)} labels")

    options = {
        "per_device_train_batch_size": settings.batch_size,
        "num_train_epochs": settings.epochs,
        "learning_rate": settings.learning_rate,
        "warmup_steps": len(train) * settings.epochs // settings.batch_size // 10,
    }
    # A kept score is reused only for the same examples, settings and code.
    setup = digest(workload.path("train").read_bytes(), settings.model, options, machine.precision, torch.__version__)
    sources = [path.read_bytes() for path in sorted((common.ROOT / "entry_points").rglob("*.py"))]
    code = {STOCK: digest(transformers.__version__), OURS: digest(transformers.__version__, sources)}
    scores: dict[str, list] = {OURS: [], STOCK: []}
    for seed in range(1, settings.seeds + 1):
        for contender in scores:
            kept = (settings.work or scratch) / f"{name}-{contender}-{seed}-{setup}-{code[contender]}.json"
            if contender in settings.contenders and not kept.exists():
                metrics = workload.train(contender, machine, {**options, "seed": seed})
                score = job.score(evaluator, MODELS[job.task].from_pretrained(workload.trained))
                kept.with_suffix(".part").write_text(json.dumps({**metrics, "score": score}))
                kept.with_suffix(".part").replace(kept)
            if kept.exists():
                scores[contender].append(json.loads(kept.read_text())["score"])
                print(f"  seed {seed}, {contender}: {job.metric} {scores[contender][-1]:.4f}", flush=True)
    return scores


def compare(name: str, scores: dict[str, list]) -> dict[str, bool]:
    """The difference is within noise if its 95% confidence interval, by Welch's t-test, holds zero."""
    for contender, values in scores.items():
        if len(values) > 1:
            print(
                f"  {contender}: mean {statistics.mean(values):.4f}, standard deviation "
                f"{statistics.stdev(values):.4f}, from {min(values):.4f} to {max(values):.4f}"
            )
    if min(map(len, scores.values())) < 2:
        print("  No verdict: it takes two seeds of each contender.")
        return {}
    if not any(scores[STOCK]):
        return {f"{name}: the stock Trainer must score above zero for a comparison": False}
    difference = statistics.mean(scores[OURS]) - statistics.mean(scores[STOCK])
    low = high = difference
    if any(map(statistics.stdev, scores.values())):
        low, high = stats.ttest_ind(scores[OURS], scores[STOCK], equal_var=False).confidence_interval(0.95)
    verdict = "worse" if high < 0 else "better" if low > 0 else "within noise"
    text = f"{name}: ours minus stock is {difference:+.4f} (95% interval {low:+.4f} to {high:+.4f}): {verdict}"
    return {text: verdict != "worse"}


def main() -> int:
    settings = parse_arguments()
    data = Path() if settings.files else common.public_data()
    if data is None:
        print("Quality is not measured: it needs real labels, and SM_LAUNCH_TEST_DATA names no folder.")
        return 0
    if settings.work:
        settings.work.mkdir(parents=True, exist_ok=True)
    common.quiet_libraries()
    machine = Machine.detect(settings.threads)
    print(
        f"{settings.model}, epochs: {settings.epochs}, batches of {settings.batch_size}, "
        f"learning rate {settings.learning_rate}\n{machine}"
    )
    scores, targets = {}, {}
    with tempfile.TemporaryDirectory(prefix="sm-launch-bench-") as scratch:
        for name in [settings.files[0].stem] if settings.files else settings.jobs:
            scores[name] = run_job(name, settings, machine, data, Path(scratch))
            targets |= compare(name, scores[name])
    common.save_results(settings.json, {"machine": str(machine), "scores": scores, "targets": targets})
    print()
    return common.judge(targets)


if __name__ == "__main__":
    sys.exit(main())
