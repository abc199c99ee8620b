"""What the launcher and the command line cost, each beside its bare peer in the same run."""

from __future__ import annotations

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from sm_launch.entry_points import ddp_launcher
from tests.support import free_port

FIRST_ALL_REDUCE = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
os.write(1, b"reached %f\\n" % time.time())
dist.destroy_process_group()
"""
FLOOD = """
import sys
block = (b"x" * 99 + b"\\n") * 10_000
for _ in range(int(sys.argv[1])):
    sys.stdout.buffer.write(block)
"""
OFFLINE = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ACCESS_KEY_ID": "none", "AWS_SECRET_ACCESS_KEY": "none"}


def start(
    ours: bool, source: str, hosts: int, workers: int, folder: Path, *words: str
) -> list[subprocess.Popen[bytes]]:
    (folder / "train.py").write_text(source)
    names, port, control = [f"127.0.0.{index + 1}" for index in range(hosts)], str(free_port()), str(free_port())
    processes = []
    for index, name in enumerate(names):
        env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        if ours:
            config = folder / name / "input" / "config"
            config.mkdir(parents=True, exist_ok=True)
            resources = {"current_host": name, "hosts": names, "network_interface_name": "lo"}
            (config / "resourceconfig.json").write_text(json.dumps(resources))
            env.update(SAGEMAKER_BASE_DIR=str(folder / name), SM_NUM_GPUS=str(workers))
            env.update(MASTER_PORT=port, SM_LAUNCH_CONTROL_PORT=control)
            command = [ddp_launcher.__file__]
        else:
            command = ["-m", "torch.distributed.run", f"--nnodes={hosts}", f"--node_rank={index}"]
            command += [f"--nproc_per_node={workers}", "--master_addr=127.0.0.1", f"--master_port={port}", "train.py"]
        processes.append(
            subprocess.Popen([sys.executable, *command, *words], cwd=folder, env=env, stdout=subprocess.PIPE)
        )
    return processes


def first_all_reduce(ours: bool, hosts: int, workers: int, folder: Path) -> float:
    began = time.time()
    processes = start(ours, FIRST_ALL_REDUCE, hosts, workers, folder)
    output = b"".join(process.communicate()[0] for process in processes)
    reached = [float(moment) for moment in re.findall(rb"reached (\S+)", output)]
    assert len(reached) == hosts * workers and not any(process.returncode for process in processes)
    return max(reached) - began


def flood(ours: bool, megabytes: int, folder: Path) -> tuple[float, float]:
    """Seconds until the job has ended, and the most memory in MB that the process which we started has held."""
    began = time.monotonic()
    (process,) = start(ours, FLOOD, 1, 1, folder, str(megabytes))
    assert process.stdout
    watched, peak, received = psutil.Process(process.pid), 0, 0
    while block := process.stdout.read(1 << 20):
        received += len(block)
        peak = max(peak, watched.memory_info().rss)
    assert process.wait() == 0 and received >= megabytes * 1_000_000
    return time.monotonic() - began, peak / 1e6


def seconds_of(*words: str) -> float:
    began = time.monotonic()
    subprocess.run([sys.executable, *words], env={**os.environ, **OFFLINE}, capture_output=True, check=True)
    return time.monotonic() - began


def side_by_side(measure: Callable[[bool], float], repeats: int) -> tuple[float, float, str]:
    """The medians of ours and of the peer, run in turns after a round to warm up, and both as text with their range."""
    times: dict[bool, list[float]] = {True: [], False: []}
    for repeat in range(repeats + 1):
        for ours in (True, False) if repeat % 2 else (False, True):
            times[ours].append(measure(ours))
    ours_text, peer_text = (
        f"{statistics.median(t[1:]):.2f} s ({min(t[1:]):.2f} to {max(t[1:]):.2f})" for t in times.values()
    )
    return statistics.median(times[True][1:]), statistics.median(times[False][1:]), f"{ours_text} against {peer_text}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        print("From start to the first all-reduce, ddp_launcher against bare torchrun:")
        for hosts, workers in ((1, 2), (2, 1)):
            ours, peer, text = side_by_side(lambda o, h=hosts, w=workers: first_all_reduce(o, h, w, folder), repeats)
            print(f"  {hosts} x {workers} workers: {text}, ratio {ours / peer:.2f}")

        print("A worker that prints in lines of 100 bytes:")
        for megabytes in (10, 1000):
            (ours, memory), (peer, _) = flood(True, megabytes, folder), flood(False, megabytes, folder)
            print(
                f"  {megabytes} MB: {ours:.1f} s against torchrun's {peer:.1f} s; the supervisor holds {memory:.0f} MB"
            )

        job = ["-m", "sm_launch", "train", str(folder / "train.py"), "--instance=ml.p3.8xlarge", "--smtc", "--dry-run"]
        ours, peer, text = side_by_side(
            lambda o: seconds_of(*job) if o else seconds_of("-c", "import sagemaker"), repeats
        )
        print(f"--dry-run against importing the SDK: {text}, {ours - peer:.2f} s more")


if __name__ == "__main__":
    main()
