"""Run the GPU tests, and time our trainer beside its peers on one GPU: offline, with random weights at real sizes."""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib.util
import io
import json
import multiprocessing
import os
import subprocess
import sys
import time
import traceback
from dataclasses import asdict, dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks import gpu_jobs
from benchmarks.gpu_jobs import BATCHES, JOBS, OURS, TRAINER, TRL, TRL_LIGER, Job

TARGET = 1.2
ROOT = Path(__file__).resolve().parents[1]
GIB = 1 << 30
# The whole command ends within 8 minutes, and leaves out what has not finished by then.
_SECONDS = 460
# Triton compiles in the first steps.
_WARM_UP, _TIMED = 4, 12
_TESTS = "the GPU tests"
_EVERY_JOB = ("transformers", "accelerate", "peft")
# In this order they run, so that the verdict comes first.
_NEEDS = {
    OURS: _EVERY_JOB,
    TRL_LIGER: (*_EVERY_JOB, "datasets", "trl", "triton", "liger_kernel"),
    _TESTS: (*_EVERY_JOB, "pytest"),
    TRL: (*_EVERY_JOB, "datasets", "trl"),
    TRAINER: (*_EVERY_JOB, "datasets"),
}


@dataclass(frozen=True)
class Timing:
    seconds: float = 0
    peak: int = 0
    failure: str = ""


def _time(contender: str, job: Job, device: str, warm_up: int, timed: int) -> Timing:
    times, peak = {}, 0

    def between_steps(done: int) -> None:
        nonlocal peak
        if done not in (warm_up, warm_up + timed):
            return
        if device == "cuda":
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated() - left_over
            torch.cuda.reset_peak_memory_stats()
        times[done] = time.perf_counter()

    gc.collect()
    torch.cuda.empty_cache()
    left_over = torch.cuda.memory_allocated() if device == "cuda" else 0
    with contextlib.redirect_stdout(io.StringIO()) as log:
        gpu_jobs.train(contender, job, warm_up + timed, device, between_steps)
    for line in log.getvalue().splitlines():
        if line.startswith("Kernels") and job.batch == BATCHES[0]:
            print(f"  {line}", flush=True)
    return Timing((times[warm_up + timed] - times[warm_up]) / timed, peak)


def _time_all(contender: str, jobs: dict[str, Job], device: str, tiny: bool, results: Connection) -> None:
    sys.modules["deepspeed"] = None  # type: ignore[assignment]
    for title, job in jobs.items():
        try:
            timing = _time(contender, job, device, *((1, 1) if tiny else (_WARM_UP, _TIMED)))
        except torch.cuda.OutOfMemoryError:
            timing = Timing(failure="out of memory")
        except Exception as error:  # The other jobs are still worth their time on the GPU.
            traceback.print_exc()
            timing = Timing(failure=f"failed with {type(error).__name__}")
        results.send((title, timing))


def race(contender: str, jobs: dict[str, Job], device: str, tiny: bool, deadline: float) -> dict[str, Timing]:
    """In a process of its own, since Liger changes Transformers' modules for good."""
    context, timings = multiprocessing.get_context("spawn"), {}
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_time_all, args=(contender, jobs, device, tiny, writer))
    process.start()
    writer.close()
    try:
        while len(timings) < len(jobs) and reader.poll(max(deadline - time.monotonic(), 0)):
            timings.update([reader.recv()])
        rest = Timing(failure="no time was left")
    except EOFError:
        rest = Timing(failure="its process ended")
    process.kill()
    process.join()
    return dict.fromkeys(jobs, rest) | timings


def run_tests(deadline: float) -> bool:
    # The other tests' fixtures need packages that a GPU machine may lack.
    command = [sys.executable, "-m", "pytest", "tests/gpu", "--noconftest", "-q", "-rfEs", "--tb=short"]
    try:
        return not subprocess.run(command, cwd=ROOT, timeout=max(deadline - time.monotonic(), 1)).returncode
    except subprocess.TimeoutExpired:
        print("\nThe GPU tests ran out of time.")
        return False


def _lacking(*packages: str) -> str:
    return ", ".join(name for name in packages if not importlib.util.find_spec(name))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only try the command out, which needs no GPU")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the raw results here")
    given, deadline = parser.parse_args(), time.monotonic() + _SECONDS
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
    # With more GPUs in sight the stock Trainer would use them all, and multiply its batch.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not given.tiny:
        sys.exit(
            f"There is no GPU here: torch {torch.__version__} in {sys.executable} finds none. "
            "To try the command out on the CPU, type: make bench-gpu ARGS=--tiny"
        )
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        sys.exit(f"The jobs are in bf16, which a {torch.cuda.get_device_name()} lacks. Use an A100 or an H100.")
    print(f"On {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}, with torch {torch.__version__}.")
    weakened = device == "cuda" and _lacking("flash_attn")
    if weakened:
        print("flash_attn is not installed, so TRL runs with slower attention. Type: pip install flash-attn")
    jobs = {f"{name}, batch {batch}": replace(job, batch=batch) for name, job in JOBS.items() for batch in BATCHES}
    if given.tiny:
        jobs = {title: job.tiny() for title, job in jobs.items() if job.batch == BATCHES[0]}
    results: dict[str, dict[str, Timing]] = {}
    verdicts = {f"{_TESTS} pass": False}
    for part, packages in _NEEDS.items():
        if part == TRL_LIGER and device == "cpu":
            print(f"Leaving out {part}, whose kernels need a GPU.", flush=True)
        elif lacking := _lacking(*packages):
            print(f"Leaving out {part}. Type: pip install {lacking.replace('_', '-').replace(',', '')}", flush=True)
        elif part == _TESTS:
            verdicts[f"{_TESTS} pass"] = run_tests(deadline)
        else:
            print(f"Timing {part}.", flush=True)
            results[part] = race(part, jobs, device, given.tiny, deadline)
    for title in jobs:
        print(f"\n{title + (', tiny' if given.tiny else ''):34}{'ms a step':>10}{'peak GiB':>10}")
        for name, timings in results.items():
            each = timings[title]
            print(f"{name:34}{each.failure or f'{each.seconds * 1e3:10.1f}{each.peak / GIB:10.2f}'}")
        ours, peer = (results.get(name, {}).get(title, Timing()) for name in (OURS, TRL_LIGER))
        if given.tiny:
            verdicts[f"{title} runs"] = bool(ours.seconds) and not any(each[title].failure for each in results.values())
        elif weakened or not (ours.seconds and peer.seconds):
            verdicts[f"{title}: no verdict without both {OURS} and {TRL_LIGER} with flash_attn"] = False
        else:
            speed, memory = peer.seconds / ours.seconds, ours.peak / peer.peak
            verdict = f"{title}: {speed:.2f} times as fast as {TRL_LIGER} ({TARGET}), in {memory:.2f} of its memory (1)"
            verdicts[verdict] = speed >= TARGET and memory <= 1
    print()
    for verdict, met in verdicts.items():
        print(f"{'met   ' if met else 'MISSED'} {verdict}")
    if given.json:
        given.json.write_text(json.dumps(results, indent=2, default=asdict) + "\n")
    return 0 if all(verdicts.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
