"""What the trainer's benchmarks share: the machine, the examples' files and tokens, and a contender's process."""

from __future__ import annotations

import argparse
import csv
import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file

from benchmarks.peer import IGNORED, MODELS, Features
from sm_launch.entry_points.data.examples import Example

OURS = "ours"
ROOT = Path(__file__).resolve().parents[1]
SUFFIXES = {
    "mlm": ".txt",
    "sft": ".jsonl",
    "classification": ".csv",
    "regression": ".csv",
    "token-classification": ".conll",
}
# Our trainer evaluates before it trains, which pages the weights in. Each peer does so too, on as many examples.
WARM_UP_EXAMPLES = 4


@dataclass(frozen=True)
class Machine:
    threads: int
    device: str
    precision: str

    @classmethod
    def detect(cls, threads: int) -> Machine:
        torch.set_num_threads(threads)
        if not torch.cuda.is_available():
            return cls(threads, "cpu", "fp32")
        return cls(threads, "cuda", "bf16" if torch.cuda.get_device_capability()[0] >= 8 else "fp16")

    def __str__(self) -> str:
        name = torch.cuda.get_device_name() if self.device == "cuda" else f"an {platform.machine()} CPU"
        return (
            f"{self.precision} on {name}, threads: {self.threads}, "
            f"torch {torch.__version__}, Transformers {transformers.__version__}"
        )


@dataclass(frozen=True)
class Workload:
    """One task's examples and model, with the files in `folder` from which every contender reads them."""

    task: str
    model: Path
    max_length: int
    folder: Path
    labels: Sequence[str] = ()
    # Whether a text may have several labels.
    several: bool = False

    def path(self, channel: str) -> Path:
        return self.folder / f"{channel}{SUFFIXES[self.task]}"

    def write(self, train: Sequence[Example], validation: Sequence[Example]) -> None:
        """Our trainer gets files as a user has them, and the peers get the same examples as tokens."""
        self.folder.mkdir(parents=True, exist_ok=True)
        tokens: dict[str, Any] = {"task": self.task, "model": str(self.model), "labels": list(self.labels)}
        for channel, examples in (("train", train), ("validation", validation[:WARM_UP_EXAMPLES])):
            _write_examples(self.path(channel), self.task, examples)
            tokens[channel] = self.encode(examples)
        (self.folder / "tokens.json").write_text(json.dumps(tokens))

    def encode(self, examples: Sequence[Example]) -> list[Features]:
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.model)
        limit = {"truncation": True, "max_length": self.max_length}
        if self.task == "token-classification":
            encoded = tokenizer([list(example.words) for example in examples], is_split_into_words=True, **limit)
            return [
                {"input_ids": encoded.input_ids[row], **self._tag_first_pieces(encoded.word_ids(row), example.tags)}
                for row, example in enumerate(examples)
            ]
        if self.task in ("classification", "regression"):
            # Some tokenizers give token types though their model takes none.
            if not hasattr(transformers.AutoConfig.from_pretrained(self.model), "type_vocab_size"):
                limit["return_token_type_ids"] = False
            return [
                {**tokenizer(example.text, example.text_pair or None, **limit), "labels": self._target(example)}
                for example in examples
            ]
        texts = tokenizer([example.text for example in examples], **limit).input_ids
        if self.task == "mlm":
            return [{"input_ids": ids} for ids in texts]
        answers = tokenizer([example.completion for example in examples], add_special_tokens=False).input_ids
        return [
            {
                "input_ids": [*prompt, *answer, tokenizer.eos_token_id][: self.max_length],
                "labels": [*[IGNORED] * len(prompt), *answer, tokenizer.eos_token_id][: self.max_length],
            }
            for prompt, answer in zip(texts, answers, strict=True)
        ]

    def _target(self, example: Example) -> object:
        """The stock models choose their loss by its type."""
        if self.several:
            return [float(name in example.classes) for name in self.labels]
        return example.value if self.task == "regression" else self.labels.index(example.label)

    def _tag_first_pieces(self, words: list[int | None], tags: Sequence[str]) -> Features:
        firsts = [None if word == before else word for word, before in zip(words, [None, *words], strict=False)]
        return {
            "labels": [IGNORED if word is None else self.labels.index(tags[word]) for word in firsts],
            "words": [word for word in firsts if word is not None],
        }

    def train(self, contender: str, machine: Machine, options: Mapping[str, object], cache: Path | None = None) -> dict:
        """Train in a new process. Returns its metrics and peak memory, and leaves its model in `trained`."""
        output = self.folder / "output"
        shutil.rmtree(output, ignore_errors=True)
        output.mkdir()
        if contender == OURS:
            command = ["sm_launch.entry_points.hf.train", f"--task={self.task}", f"--model={self.model}"]
            command.append(f"--max_seq_length={self.max_length}")
        else:
            command = ["benchmarks.peer", contender, str(self.folder / "tokens.json"), f"--output_dir={output}"]
        shared = {
            "optim": "adamw_torch_fused",
            "save_strategy": "no",
            "use_cpu": machine.device == "cpu",
            "bf16": machine.precision == "bf16",
            "fp16": machine.precision == "fp16",
        }
        command += [f"--{name}={value}" for name, value in {**shared, **options}.items()]
        environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith("SM_")},
            **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"), str(machine.threads)),
            # With more GPUs in sight the stock Trainer would use them all, and multiply its batch.
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "SM_CHANNEL_TRAIN": str(self.path("train")),
            "SM_CHANNEL_VALIDATION": str(self.path("validation")),
            "SM_MODEL_DIR": str(self.trained),
            "SM_OUTPUT_DATA_DIR": str(output),
            "SM_LAUNCH_CHECKPOINT_DIR": str(output / "checkpoints"),
            "SM_LAUNCH_CACHE_DIR": str(cache or output / "cache"),
        }
        command = [sys.executable, "-m", "benchmarks.peak_memory", str(output / "memory.json"), *command]
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{contender} failed on {self.task}:\n{done.stdout}{done.stderr}")
        return json.loads((output / "metrics.json").read_text()) | json.loads((output / "memory.json").read_text())

    @property
    def trained(self) -> Path:
        return self.folder / "output" / "model"


def _write_examples(path: Path, task: str, examples: Sequence[Example]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        if task in ("classification", "regression"):
            width, writer = 3 if examples[0].text_pair else 2, csv.writer(file)
            writer.writerow(("label", "text", "text_pair")[:width])
            for each in examples:
                label = each.value if task == "regression" else each.label or json.dumps(each.labels)
                writer.writerow((label, each.text, each.text_pair)[:width])
            return
        for example in examples:
            if task == "mlm":
                print(example.text, file=file)
            elif task == "sft":
                print(json.dumps({"prompt": example.text, "completion": example.completion}), file=file)
            else:
                pairs = zip(example.words, example.tags, strict=True)
                print("".join(f"{word}\t{tag}\n" for word, tag in pairs), file=file)


def local_model(name: str, task: str) -> Path:
    """The model's folder, downloaded first if need be, so that no contender waits for the network."""
    transformers.AutoTokenizer.from_pretrained(name)
    MODELS[task].from_pretrained(name)
    return Path(cached_file(name, "config.json")).parent.absolute()


def public_data() -> Path | None:
    folder = os.environ.get("SM_LAUNCH_TEST_DATA", "")
    return Path(folder) if os.path.isdir(folder) else None


def positive(word: str) -> int:
    if int(word) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(word)


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--threads", type=positive, default=torch.get_num_threads(), help="for each contender")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the raw results here")
    return parser


def quiet_libraries() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def save_results(path: Path | None, results: Mapping[str, Any]) -> None:
    if path:
        path.write_text(json.dumps(results, indent=2) + "\n")


def judge(targets: Mapping[str, bool]) -> int:
    """Print each verdict, and return the exit status."""
    for target, met in targets.items():
        print(f"{'met   ' if met else 'MISSED'} {target}")
    return 0 if all(targets.values()) else 1
