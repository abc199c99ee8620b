"""Run the trainer as a launcher would: real workers in a gloo group on loopback, each host with its own folders."""

import json
import os
import random
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.tiny_model import WORDS

SCRIPT = Path(__file__).resolve().parents[3] / "entry_points" / "hf" / "train.py"


def write_text(folder, lines, seed=0):
    """Sentences of very different lengths, in which each word follows from the one before."""
    draw = random.Random(seed)
    sentences = [
        " ".join(WORDS[(start + place) % 9] for place in range(draw.randint(1, 30)))
        for start in (draw.randrange(9) for _ in range(lines))
    ]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "text.txt").write_text("\n".join(sentences) + "\n")
    return folder


def host_folders(folder, host=0):
    names = {"SM_MODEL_DIR": "model", "SM_OUTPUT_DATA_DIR": "output", "SM_LAUNCH_CHECKPOINT_DIR": "checkpoints"}
    return {variable: str(folder / f"host-{host}" / name) for variable, name in names.items()}


def sync(folder, host, step, restarted):
    """Give both hosts of a restarted job what one host had saved for a step, as S3 does."""
    for each in range(2):
        name = f"checkpoints/checkpoint-{step}"
        shutil.copytree(folder / f"host-{host}" / name, restarted / f"host-{each}" / name, dirs_exist_ok=True)


@dataclass
class Run:
    folder: Path
    outputs: list[str]  # by rank

    @property
    def model_dir(self):
        return self.folder / "host-0" / "model"

    @property
    def metrics(self):
        return json.loads((self.folder / "host-0" / "output" / "metrics.json").read_text())

    @property
    def weights(self):
        if (self.model_dir / "model.safetensors").exists():
            return load_file(self.model_dir / "model.safetensors")
        weights = torch.load(self.model_dir / "pytorch_model.bin", weights_only=True)
        del weights["vocab_projector.weight"]  # tied, and so absent from a safetensors file
        return weights


def flags(**options):
    return [word for name, value in options.items() for word in (f"--{name}", str(value))]


def run_workers(folder, arguments, environment, hosts=1, workers=1, python=sys.executable):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    folder.mkdir(parents=True, exist_ok=True)
    logs = [folder / f"rank-{rank}.log" for rank in range(hosts * workers)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            group = {"RANK": rank, "LOCAL_RANK": rank % workers, "WORLD_SIZE": len(logs), "MASTER_PORT": port}
            variables = {
                **os.environ,
                **{name: str(value) for name, value in {**group, **environment}.items()},
                **host_folders(folder, rank // workers),
                "SM_CURRENT_HOST": f"host-{rank // workers}",
                "MASTER_ADDR": "127.0.0.1",
                "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
                "OMP_NUM_THREADS": "1",
                "CUDA_VISIBLE_DEVICES": "",
            }
            with log.open("w") as file:
                command = [python, SCRIPT, *arguments]
                processes.append(subprocess.Popen(command, env=variables, cwd=folder, stdout=file, stderr=file))
        deadline = time.monotonic() + 300
        # The first failure ends the wait: its peers would wait for it.
        while time.monotonic() < deadline:
            statuses = [process.poll() for process in processes]
            if any(statuses) or None not in statuses:
                break
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    outputs = [log.read_text() for log in logs]
    assert [process.returncode for process in processes] == [0] * len(logs), "\n".join(outputs)
    return Run(folder, outputs)


def assert_same_weights(left, right, tolerance):
    torch.testing.assert_close(left.weights, right.weights, rtol=0, atol=tolerance)
