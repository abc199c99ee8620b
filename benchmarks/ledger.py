"""A model of one training step on an H100, for our trainer and its peers. Nothing is timed, and no GPU is used."""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib.util
import io
import json
import logging
import multiprocessing
import os
import sys
import tempfile
import warnings
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from benchmarks import gpu_jobs, ledger_device, ledger_kernels
from benchmarks.gpu_jobs import BATCHES, CONTENDERS, JOBS, OURS, TRL_LIGER, TRL_UNCAST, Job
from benchmarks.ledger_counts import Entry, Ledger, Page

TARGET = 0.85
GIB = 1 << 30
_LEDGER = Ledger()


@dataclass(frozen=True)
class Count:
    entries: dict[str, Entry]
    waits: dict[str, int]
    peak: int
    log: str

    def total(self, column: str) -> float:
        return sum(getattr(entry, column) for entry in self.entries.values())


def count(runs: Sequence[tuple[str, Job]]) -> list[Count]:
    """Each contender's second step on its job. The first also makes the optimizer's state."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_count_all, runs).result()


def _count_all(runs: Sequence[tuple[str, Job]]) -> list[Count]:
    """The stand-ins cannot be taken out of a process again, so this has its own."""
    with tempfile.TemporaryDirectory() as folder:
        _prepare(Path(folder), {contender for contender, _ in runs})
        # Liger changes Transformers' modules for good, so each run is in a copy of this process.
        with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as copies:
            return copies.starmap(_count_one, runs, chunksize=1)


def _prepare(folder: Path, contenders: set[str]) -> None:
    gc.disable()
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1", TOKENIZERS_PARALLELISM="false")
    sys.modules["deepspeed"] = None  # type: ignore[assignment]
    warnings.simplefilter("ignore")
    logging.getLogger("liger_kernel").setLevel(logging.ERROR)
    importlib.import_module("torch._dynamo")  # It would look deeper into Triton than the stand-in goes.
    ledger_kernels.install(_LEDGER, folder)
    shared = ["transformers.trainer", "peft", "liger_kernel.ops"]
    shared += ["trl.trainer.sft_trainer", "liger_kernel.transformers.monkey_patch"] if TRL_LIGER in contenders else []
    with ledger_device.h100(_LEDGER):
        for name in shared:
            importlib.import_module(name)
    sys.modules["transformers"].logging.set_verbosity_error()
    gc.freeze()
    gc.enable()


def _count_one(contender: str, job: Job) -> Count:
    pages: list[Page] = []
    with ledger_device.h100(_LEDGER), ledger_kernels.checks_passed(), contextlib.redirect_stdout(io.StringIO()) as log:
        gpu_jobs.train(contender, job, 2, "meta", lambda _: pages.append(_LEDGER.turn_page()))
    return Count(dict(pages[-1].entries), dict(pages[-1].waits), pages[-1].peak, log.getvalue())


def show(counts: dict[str, Count], details: bool) -> None:
    print(f"{'':12}{'ms':>8}{'TFLOP':>8}{'GB moved':>10}{'kernels':>9}{'waits':>7}{'peak GiB':>10}")
    for name, each in counts.items():
        print(
            f"{name:12}{each.total('seconds') * 1e3:8.1f}{each.total('flops') / 1e12:8.2f}"
            f"{each.total('moved') / 1e9:10.1f}{each.total('kernels'):9,}{sum(each.waits.values()):7}"
            f"{each.peak / GIB:10.2f}"
        )
    if not details:
        return
    print(f"\n{'ms (kernels)':36}" + "".join(f"{name:>16}" for name in counts))
    names = {name for each in counts.values() for name in each.entries}
    rows = {name: [each.entries.get(name, Entry()) for each in counts.values()] for name in names}
    for name, row in sorted(rows.items(), key=lambda item: -max(entry.seconds for entry in item[1]))[:24]:
        print(f"{name:36}" + "".join(f"{entry.seconds * 1e3:9.2f}{f'({entry.kernels})':>7}" for entry in row))
    for name, each in counts.items():
        print(f"{name} waits at: {', '.join(f'{place} x{n}' for place, n in each.waits.items()) or 'no line'}")
    if OURS in counts:
        print(*(line for line in counts[OURS].log.splitlines() if line.startswith(("Fast path", "Kernels"))), sep="\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--batches", nargs="+", type=int, default=BATCHES, metavar="EXAMPLES")
    parser.add_argument("--length", type=int, default=0, help="of every example, in place of GSM8K's lengths")
    parser.add_argument("--details", action="store_true", help="show the dearest operations, and where the host waits")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the raw results here")
    given = parser.parse_args()
    if not importlib.util.find_spec("liger_kernel"):
        sys.exit("The ledger runs Liger's own Python, which is missing. Type: make ledger")
    jobs = {
        f"{name}, batch {batch}": replace(JOBS[name], batch=batch, length=given.length)
        for name in given.jobs
        for batch in given.batches
    }
    racing = {title: [name for name in given.contenders if jobs[title].lora_r or name != TRL_UNCAST] for title in jobs}
    counted = iter(count([(name, jobs[title]) for title in jobs for name in racing[title]]))
    results = {title: {name: next(counted) for name in racing[title]} for title in jobs}
    print(__doc__)
    verdicts = {}
    for title, counts in results.items():
        print(f"\n{title}: {sum(map(sum, jobs[title].lengths(0))):,} tokens")
        show(counts, given.details)
        if {OURS, TRL_LIGER} <= counts.keys():
            ratio, waits = counts[OURS].total("seconds") / counts[TRL_LIGER].total("seconds"), counts[OURS].waits
            verdict = f"{title}: {ratio:.3f} of the cost of {TRL_LIGER} (at most {TARGET}), {sum(waits.values())} waits"
            verdicts[verdict] = ratio <= TARGET and not waits
    print()
    for verdict, met in verdicts.items():
        print(f"{'met   ' if met else 'MISSED'} {verdict}")
    if given.json:
        raw = {title: {name: asdict(each) for name, each in counts.items()} for title, counts in results.items()}
        given.json.write_text(json.dumps(raw, indent=2) + "\n")
    return 0 if all(verdicts.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
