"""How long `sm-launch rehearse` takes for each preset, and the most memory that its processes hold together."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time

import psutil

from benchmarks.common import judge, public_data
from benchmarks.launcher import OFFLINE
from sm_launch.config.preset_files import listing

MOST_SECONDS, MOST_GB = 120, 6
# The largest job is rehearsed as it would be run, too.
LARGEST = "sft-opt-66b,multi-node --zero 3"


def measure(words: list[str]) -> tuple[bool, float, float]:
    """Whether it passed every stage, its seconds and its gigabytes. Pages that processes share count once for each."""
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile() as result:
        command = [sys.executable, "-m", "sm_launch", "rehearse", "--json", *words]
        began, peak, variables = time.monotonic(), 0, {**os.environ, **OFFLINE, "SM_LAUNCH_HOME": home}
        process = psutil.Popen(command, env=variables, stdout=result, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
            time.sleep(0.25)
        result.seek(0)
        outcome = json.load(result)
        return bool(outcome.get("passed") and not outcome["not_rehearsed"]), time.monotonic() - began, peak / 1e9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=[LARGEST, *(preset.name for preset in listing(None))])
    presets, data, targets = parser.parse_args().presets, public_data(), {}
    if not data:
        parser.error("SM_LAUNCH_TEST_DATA has to name the folder of public data sets.")
    for preset in presets:
        flags = ["--data", str(data / "gsm8k-train-1000.jsonl")] if preset.startswith("sft") else []
        # This one only goes on top of another.
        flags += ["--task", "sft"] if preset == "sft-lora" else []
        passed, seconds, gigabytes = measure(["--preset", *preset.split(), *flags])
        print(f"{preset:<34} {'passed' if passed else 'FAILED'} {seconds:5.0f} s {gigabytes:4.1f} GB", flush=True)
        is_met = passed and seconds <= MOST_SECONDS and gigabytes < MOST_GB
        targets[f"{preset} passes within {MOST_SECONDS} s and {MOST_GB} GB"] = is_met
    return judge(targets)


if __name__ == "__main__":
    sys.exit(main())
