"""Time the built-in trainer beside the stock Trainer and TRL: python -m benchmarks.training"""

from __future__ import annotations

import argparse
import random
import statistics
import sys
import tempfile
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import transformers

from benchmarks import arithmetic, common, generated, sampling
from benchmarks.common import OURS, Machine, Workload, positive
from benchmarks.evaluation import Evaluator
from benchmarks.peer import MODELS, initial_model
from sm_launch.entry_points.data.examples import Example, Reader

TITLES = {
    OURS: "sm-launch",
    "grouped": "Trainer, length grouping",
    "dynamic": "Trainer, dynamic padding",
    "trl": "TRL, plain",
    "trl-packed": "TRL, packed",
    "trl-padding-free": "TRL, padding-free",
}
MEAN_TARGET, JOB_TARGET = 2.0, 1.5
OUT_OF_THE_RACE = 1.3  # times the fastest peer's first run
PEAKS = {"peak_rss_mb": "resident", "peak_cuda_mb": "CUDA"}
SEED = 42
Results = dict[str, Any]


@dataclass(frozen=True)
class Job:
    task: str
    # A model on the hub, or None for one that always has random weights and generated text.
    model: str | None
    # Offline, the job has this one of the architectures in generated.py.
    architecture: str
    file: str
    file_examples: int
    max_length: int
    batch_size: int
    steps: int
    eval_examples: int
    epochs: int = 1
    lora_rank: int = 0

    def for_cuda(self) -> Job:
        """A GPU needs larger batches to be busy, and many steps for its start not to count."""
        return replace(self, batch_size=4 * self.batch_size, steps=24, epochs=10, eval_examples=200)


DISTILBERT, GSM8K = "distilbert/distilbert-base-uncased", "gsm8k-train-1000.jsonl"
JOBS = {
    "mlm": Job("mlm", DISTILBERT, "distilbert", "wikitext2-valid.txt", 2461, 256, 8, 8, 32),
    "sft": Job("sft", "distilbert/distilgpt2", "distilgpt2", GSM8K, 1000, 512, 8, 6, 12),
    "classification": Job("classification", DISTILBERT, "distilbert", "banking77-train.csv", 10003, 128, 32, 18, 128),
    "qwen3": Job("sft", None, "qwen3", GSM8K, 1000, 512, 4, 5, 4),
    "lora": Job("sft", "HuggingFaceTB/SmolLM2-135M", "smollm2", GSM8K, 1000, 512, 4, 8, 8, lora_rank=16),
}


def parse_arguments() -> argparse.Namespace:
    parser = common.argument_parser(__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--contenders", nargs="+", choices=TITLES, default=list(TITLES), help="TRL runs only sft")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--steps", type=positive, help="batches in each job's sample")
    parser.add_argument("--offline", action="store_true", help="random weights and generated text")
    parser.add_argument("--tiny", action="store_true", help="offline with tiny models, to try the benchmark itself")
    return parser.parse_args()


def load(job: Job, settings: argparse.Namespace, folder: Path) -> tuple[Workload, list[Example]]:
    if settings.offline or not job.model:
        model = folder / "initial"
        writer = generated.Writer(generated.write_model(job.architecture, model, settings.tiny))
        examples = [writer.example(job.task) for _ in range(job.file_examples)]
    else:
        model = common.local_model(job.model, job.task)
        examples = list(Reader(common.public_data() / job.file, job.task))
    labels = sorted({example.label for example in examples}) if job.task == "classification" else []
    return Workload(job.task, model, job.max_length, folder, labels), examples


def sample(job: Job, workload: Workload, examples: list[Example]) -> tuple[list[Example], list[Example], Results]:
    """Examples to train on, in grouped order; others to evaluate on; and the padding of the file and the sample."""
    lengths = [len(row["input_ids"]) for row in workload.encode(examples)]
    epoch = sampling.grouped_epoch(lengths, job.batch_size)
    fewest = max(1, -(-len(workload.labels) // job.batch_size))
    if not fewest <= job.steps < len(epoch):
        sys.exit(f"--steps must be from {fewest} to {len(epoch) - 1} for {job.task}.")
    chosen = sampling.evenly(epoch, job.steps)
    if workload.labels:
        chosen = sampling.with_every_label(chosen, [example.label for example in examples], lengths)
    rest = sorted(set(range(len(examples))) - set(chosen))
    held_out = random.Random(0).sample(rest, min(job.eval_examples, len(rest)))

    padding = {}
    for name, indices in (("whole file", [index for batch in epoch for index in batch]), ("sample", chosen)):
        padding[name] = sampling.padding([lengths[index] for index in indices], job.batch_size)
        text = "{tokens:.0f} tokens on average, padded {grouped:.2f}x when grouped and {shuffled:.2f}x when shuffled"
        print(f"  {name}: {text.format_map(padding[name])}")
    return [examples[index] for index in chosen], [examples[index] for index in held_out], padding


def options_of(contender: str, job: Job, lengths: list[int], limit: int) -> dict[str, object]:
    options = {"per_device_train_batch_size": job.batch_size, "num_train_epochs": job.epochs, "seed": SEED}
    options["learning_rate"] = 5e-5  # the Trainer's default, which TRL's is not
    if job.lora_rank:
        options.update(lora_r=job.lora_rank, learning_rate=2e-4)
    if contender == "trl-padding-free":
        # Its examples are cut already, and it refuses a limit that it would not apply.
        options.update(padding_free=True, max_length=0)
    if contender in ("grouped", "trl"):
        # The sample is in the order that length grouping gave to the whole file.
        options["train_sampling_strategy"] = "sequential"
    if contender == "trl-packed":
        rows, width = sampling.packed_shape(lengths, job.steps, limit)
        options.update(packing=True, per_device_train_batch_size=rows, max_length=width)
        padded = rows * width * job.steps / sum(lengths)
        print(f"  packed: {rows} rows of {width} tokens a step, padded at most {padded:.2f}x")
    return options


def race(job: Job, names: list[str], settings: argparse.Namespace, machine: Machine, folder: Path) -> Results:
    workload, examples = load(job, settings, folder)
    train, held_out, padding = sample(job, workload, examples)
    workload.write(train, held_out)
    rows, config = workload.encode(train), transformers.AutoConfig.from_pretrained(workload.model)
    lengths = [len(row["input_ids"]) for row in rows]
    options = {name: options_of(name, job, lengths, config.max_position_embeddings) for name in names}
    evaluator = Evaluator(workload, held_out, machine.device)
    before = evaluator.loss(initial_model(job.task, workload.model, workload.labels, SEED))

    contenders: Results = {name: {"options": options[name], "runs": []} for name in names}
    rates = []
    for number in range(settings.rounds):
        rates.append(arithmetic.best_rate(machine, settings.tiny))
        first = number % len(names)
        for name in names[first:] + names[:first]:
            run = workload.train(name, machine, options[name])
            if name != "trl-packed" and run["global_step"] != job.epochs * job.steps:
                sys.exit(f"{name} took {run['global_step']} steps, so its time cannot be compared.")
            contenders[name]["runs"].append(run)
            if number == 0:
                contenders[name]["eval_loss"] = evaluator.loss(
                    MODELS[job.task].from_pretrained(workload.trained, dtype="float32")
                )
            note = " (fast path off)" if run.get("fast_path") is False else ""
            print(f"  round {number + 1}: {TITLES[name]}: {run['train_runtime']:.1f} s{note}", flush=True)
        peers = {name: seconds(contenders[name])[0] for name in names if name != OURS}
        names = [name for name in names if name == OURS or peers[name] <= OUT_OF_THE_RACE * min(peers.values())]
    return {
        "padding": padding,
        "eval_loss_before": before,
        "multiply_adds": job.epochs * arithmetic.needed_multiply_adds(workload, config, rows, job.lora_rank),
        "multiply_add_rates": rates,
        "contenders": contenders,
    }


def seconds(contender: Results) -> list[float]:
    return [run["train_runtime"] for run in contender["runs"]]


def peaks(contender: Results, kind: str) -> list[float]:
    return [run[kind] for run in contender["runs"] if kind in run]


def compare(result: Results, rate: float) -> None:
    """Add our share of the rate, and the speed-ups. Each ratio is within a round, as a machine's speed drifts."""
    peers = dict(result["contenders"])
    if not (ours := peers.pop(OURS, None)):
        return
    result["share_of_rate"] = result["multiply_adds"] / statistics.median(seconds(ours)) / rate
    for peer in peers.values():
        peer["ratios"] = [theirs / mine for theirs, mine in zip(seconds(peer), seconds(ours), strict=False)]
        peer["speed_up"] = statistics.median(peer["ratios"])
    if peers:
        result["fastest_peer"] = min(peers, key=lambda name: peers[name]["speed_up"])
        result["speed_up"] = peers[result["fastest_peer"]]["speed_up"]


def targets_of(title: str, result: Results) -> dict[str, bool]:
    peers = dict(result["contenders"])
    ours, ratio = peers.pop(OURS), result["speed_up"]
    text = f"{title}: {ratio:.2f}x the fastest peer ({TITLES[result['fastest_peer']]}), target {JOB_TARGET}"
    targets = {text: ratio >= JOB_TARGET}
    for kind, word in PEAKS.items():
        if peaks(ours, kind):
            highest, lowest = max(peaks(ours, kind)), min(min(peaks(peer, kind)) for peer in peers.values())
            text = f"{title}: our highest {word} peak is {highest:,.0f} MB, the peers' lowest {lowest:,.0f} MB"
            targets[text] = highest <= lowest
    return targets


def spread(values: list[float], digits: int) -> str:
    extent = f"{min(values):.{digits}f} to {max(values):.{digits}f}" if len(values) > 1 else "one run"
    return f"{statistics.median(values):.{digits}f} ({extent})"


def print_table(title: str, result: Results, rate: float) -> None:
    line = "{:26}{:>24}{:>22}{:>16}{:>11}".format
    print("\n" + line(title, "seconds", "ours is faster by", "peak MB", "eval loss"))
    print(line("before training", "", "", "", f"{result['eval_loss_before']:.4f}"))
    for name, contender in result["contenders"].items():
        ratio = spread(contender["ratios"], 2) if "ratios" in contender else ""
        memory = " / ".join(f"{max(peaks(contender, kind)):,.0f}" for kind in PEAKS if peaks(contender, kind))
        print(line(TITLES[name], spread(seconds(contender), 1), ratio, memory, f"{contender['eval_loss']:.4f}"))
    if "share_of_rate" in result:
        print(
            f"Ours needs {2 * result['multiply_adds'] / 1e9:,.0f} GFLOP, and reaches {result['share_of_rate']:.0%} "
            f"of the measured matrix-multiply rate, {2 * rate / 1e9:,.0f} GFLOP/s."
        )


def main() -> int:
    settings = parse_arguments()
    common.quiet_libraries()
    if not (settings.offline or settings.tiny or common.public_data()):
        print("SM_LAUNCH_TEST_DATA names no folder, so this runs offline.")
    settings.offline |= settings.tiny or not common.public_data()
    machine = Machine.detect(settings.threads)
    print(
        f"{'Random weights and generated text' if settings.offline else 'Pretrained models and public data'}; {machine}"
    )

    jobs: Results = {}
    for title in settings.jobs:
        job = JOBS[title].for_cuda() if machine.device == "cuda" else JOBS[title]
        job = replace(job, steps=settings.steps or job.steps)
        if names := [
            name for name in TITLES if name in settings.contenders and (job.task == "sft" or "trl" not in name)
        ]:
            print(f"\n{title}: {job.epochs * job.steps} steps of {job.batch_size}, at most {job.max_length} tokens")
            with tempfile.TemporaryDirectory(prefix="sm-launch-bench-") as scratch:
                jobs[title] = race(job, names, settings, machine, Path(scratch))
            common.save_results(settings.json, {"jobs": jobs})  # kept if a later job fails
    if not jobs:
        sys.exit("None of these contenders runs these jobs: TRL runs only sft.")

    rate = max(rate for result in jobs.values() for rate in result["multiply_add_rates"])
    results: Results = {"machine": str(machine), "offline": settings.offline, "jobs": jobs, "targets": {}}
    for title, result in jobs.items():
        compare(result, rate)
        print_table(title, result, rate)
        if "speed_up" in result:
            results["targets"] |= targets_of(title, result)
    ratios = [result["speed_up"] for result in jobs.values() if "speed_up" in result]
    if len(ratios) == len(JOBS):
        mean = results["speed_up"] = statistics.geometric_mean(ratios)
        results["targets"][f"geometric mean: {mean:.2f}x the fastest peers, target {MEAN_TARGET}"] = mean >= MEAN_TARGET
    common.save_results(settings.json, results)

    print("\nPeak memory is resident / allocated on the GPU." if machine.device == "cuda" else "")
    if any("trl" in name for result in jobs.values() for name in result["contenders"]):
        print(f"TRL is {version('trl')}.")
    if settings.tiny:
        print("No target applies to tiny models.")
        return 0
    return common.judge(results["targets"])


if __name__ == "__main__":
    sys.exit(main())
