"""Run the trainer as a launcher would: real workers in a gloo group on loopback, each host with its own folders."""

import functools
import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

from sm_launch.entry_points.shared.tasks import TASKS
from tests.support import free_port
from tests.tiny_model import WORDS, make_family_model

SCRIPT = Path(__file__).resolve().parents[3] / "entry_points" / "hf" / "train.py"
# Plain SGD, unclipped: Adam and clipping would both hide a loss that is scaled wrongly.
SGD = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "num_train_epochs": 2}
# Not in the order that the trainer would give them.
LABELS = {
    "classification": ("two", "zero", "one"),
    "regression": ("value",),
    "token-classification": ("I-PET", "O", "B-PET", "B-SPOT"),
}
USUAL_FAMILY = {
    "mlm": "distilbert",
    "causal-lm": "gpt2",
    "sft": "opt",
    "classification": "bert",
    "regression": "bert",
    "token-classification": "roberta",
}
_TAGS = {"cat": "B-PET", "dog": "I-PET", "bird": "B-PET", "on": "B-SPOT"}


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


def records(task, count, seed=0):
    """Examples of very different lengths, with labels that follow from the words."""
    draw = random.Random(seed)
    for _ in range(count):
        start = draw.randrange(13)
        words = [WORDS[(start + place) % 13] for place in range(draw.randint(2, 16))]
        split = draw.randrange(1, len(words))
        yield {
            "sft": {"prompt": " ".join(words[:split]), "completion": " " + " ".join(words[split:])},
            "classification": {"text": " ".join(words), "label": LABELS["classification"][start % 3]},
            "regression": {"text": " ".join(words), "score": start / 8},
            "token-classification": {"tokens": words, "tags": [_TAGS.get(word, "O") for word in words]},
        }.get(task, {"text": " ".join(words)})


def write_records(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


class Materials:
    """Each task's models and data, made when first asked for."""

    def __init__(self, folder):
        self._folder = folder
        self.model = functools.cache(self._model)

    def _model(self, task, family=None, dropout=0.0):
        family, auto_class = family or USUAL_FAMILY[task], TASKS[task].model_class.auto_class
        folder = self._folder / f"{task}-{family}-{dropout}"
        return folder if folder.exists() else make_family_model(folder, family, auto_class, LABELS.get(task), dropout)

    def case(self, task, family=None, dropout=0.0, **options):
        options = {"task": task, "model": self.model(task, family, dropout), **options}
        return {"options": options, "environment": self.channels(task)}

    def channels(self, task):
        # In steps of 8, the last has 3 examples, so some pass has none; 13 divide among no group either.
        return {
            "SM_CHANNEL_TRAIN": write_records(self._folder / task / "train.jsonl", records(task, 19)),
            "SM_CHANNEL_VALIDATION": write_records(self._folder / task / "dev.jsonl", records(task, 13, seed=1)),
        }


def host_folders(folder, host=0):
    names = {"SM_MODEL_DIR": "model", "SM_OUTPUT_DATA_DIR": "output", "SM_LAUNCH_CHECKPOINT_DIR": "checkpoints"}
    own = {variable: str(folder / f"host-{host}" / name) for variable, name in names.items()}
    return {**own, "SM_LAUNCH_CACHE_DIR": str(folder / f"cache-{host}")}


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
        # A safetensors file has neither the second name of a tied weight nor the old releases' constant buffers.
        absent = ("vocab_projector.weight", "lm_head.weight", "position_ids", ".attn.bias", ".attn.masked_bias")
        return {name: weight for name, weight in weights.items() if not name.endswith(absent)}

    @property
    def results(self):
        varying = ("runtime", "per_second", "fast_path")
        return {name: value for name, value in self.metrics.items() if not name.endswith(varying)}

    @property
    def exchanges(self):
        """How often a run of `run_cases` all-reduced its gradients."""
        return sum(bucket == 0 for bucket, _ in self.all_reduces)

    @property
    def all_reduces(self):
        """The bucket and the type of each."""
        return json.loads((self.folder / "exchanges-0").read_text())

    def printed(self, metric):
        """Each value in the log. The last is the kept model's."""
        return [float(value) for value in re.findall(rf"^metric {metric}=(\S+)$", self.outputs[0], re.MULTILINE)]


def flags(**options):
    return [word for name, value in options.items() for word in (f"--{name}", str(value))]


def run_workers(folder, arguments, environment, hosts=1, workers=1, python=sys.executable, script=SCRIPT):
    port = free_port()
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
                command = [python, script, *arguments]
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


def run_cases(folder, cases, hosts=1, python=sys.executable):
    """Run after run in one group of processes, since each start takes seconds. Returns each case's `Run`.

    A case has `options` and `environment`, and may name in `resumes` an earlier case and the step to take from it.
    """
    jobs = [
        {
            "folder": folder / name,
            "arguments": flags(**case["options"]),
            "environments": [{**case["environment"], **host_folders(folder / name, host)} for host in range(hosts)],
            "resumes": case.get("resumes"),
        }
        for name, case in cases.items()
    ]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "cases.json").write_text(json.dumps(jobs, default=str))
    run_workers(folder, [folder / "cases.json"], {}, hosts, python=python, script=Path(__file__).with_name("cases.py"))
    return {
        name: Run(folder / name, [(folder / name / f"rank-{rank}.log").read_text() for rank in range(hosts)])
        for name in cases
    }


def assert_same_weights(left, right, tolerance):
    torch.testing.assert_close(left.weights, right.weights, rtol=0, atol=tolerance)
