"""Telling a script's trainers apart, so that none resumes from another's state.

Their order alone would not do, since a restarted script may skip those that are done.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
import os
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, Mapping

from ..checkpoints.provenance import STARTED_VARIABLE
from ..shared import folders

# Training arguments that may change when a job is resumed, or that differ between its workers.
_INCIDENTAL = re.compile(
    r"^_|^do_|(?<![a-z])(max.steps|epochs|accumulation|batch|local.rank|eval|log(ging|_|-)|save|(data)?loader|tqdm|hub"
    r"|ddp|resume|overwrite|bf16|fp16|tf32|cpu|cuda|checkpointing|output.dir|run.name|report.to|token$|deepspeed)"
)
_CODE = (os.getcwd() + os.sep, os.path.dirname(os.path.abspath(sys.argv[0])) + os.sep)
_SETTINGS = (".yaml", ".yml", ".json", ".jinja")
_SAMPLES, _DEPTH = 16, 5


def name_of(trainer: Any, sizes: object) -> str:
    """Its class, digests of its settings and its data, and its turn among those that are alike. Call it once a run."""
    adapters = getattr(trainer.model, "peft_config", None)
    configs = [trainer.args, getattr(trainer.model, "config", None)]
    configs += adapters.values() if isinstance(adapters, dict) else []
    model = os.path.basename(str(getattr(trainer.model, "name_or_path", "")))
    settings = [_script(), [_choices(each) for each in configs], model, sizes, lone_host(trainer.args)]
    data, output = None, folders.output() or Path()
    with contextlib.suppress(Exception):  # A data set may be of any class.
        data = _glimpse(trainer.train_dataset, _DEPTH)
    kind = f"{type(trainer).__name__}-{_digest(settings)}-{_digest(data)}"
    # The turns are counted in a file, since a shell script may start one process after another.
    line = f"{os.environ.get(STARTED_VARIABLE)} {os.environ['SM_LAUNCH_CHECKPOINT_DIR']} {kind}\n"
    output.mkdir(parents=True, exist_ok=True)
    with open(output / ".sm-launch-trainers", "a+") as turns:
        turns.write(line)
        turns.seek(0)
        return f"{kind}-{turns.readlines().count(line)}"


def lone_host(args: Any) -> str | None:
    """This host's name, if it trains alone and yet shares the synced folder with others."""
    return os.environ.get("SM_CURRENT_HOST") if args.world_size == 1 and "," in os.environ.get("SM_HOSTS", "") else None


def _choices(config: object) -> dict[str, list[object]]:
    """Its numbers and words, such as "cosine". Other texts are paths and names, which may hold the start's time."""
    found: dict[str, list[object]] = {}
    for key, value in sorted(getattr(config, "__dict__", {}).items()):
        # A list may have been made from a set, whose order is another in each process.
        values = value if isinstance(value, list) else [value]
        words = [each for each in values if isinstance(each, str) and re.fullmatch("[a-z_]+", each)]
        if not _INCIDENTAL.search(key):
            found[key] = [*(each for each in values if isinstance(each, (int, float))), *sorted(words)]
    return found


def _digest(facts: object) -> str:
    # Off SageMaker the host's folder may be written into code, options and data, and it is another at each start.
    text = json.dumps(facts).replace(os.environ.get("SAGEMAKER_BASE_DIR") or "/opt/ml", "/opt/ml")
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _glimpse(value: Any, depth: int) -> object:
    """A sample of what a data set holds. Asking it for an example could draw random numbers, or load a file."""
    kinds = {each.__name__ for each in type(value).__mro__}
    if isinstance(value, (str, int, float)):
        return value
    if not depth:
        return None
    if kinds & {"ndarray", "generic", "Tensor"} and not value.ndim:
        return _glimpse(value.item(), depth - 1)
    if isinstance(value, Mapping):
        return [_glimpse(each, depth - 1) for each in itertools.islice(value.values(), _SAMPLES)]
    is_arrow = "Dataset" in kinds and hasattr(value, "with_format") and hasattr(value, "num_rows")
    if is_arrow or kinds & {"list", "tuple", "range", "ndarray", "Tensor"}:
        places = range(0, len(value), len(value) // _SAMPLES + 1)
        rows = value.with_format("arrow")[list(places)].to_pylist() if is_arrow else [value[at] for at in places]
        return [len(value), *(_glimpse(row, depth - 1) for row in rows)]
    if "DataFrame" in kinds:
        return _glimpse(value.index.to_numpy(), depth)
    return _glimpse(getattr(value, "__dict__", None), depth) if kinds & {"Dataset", "IterableDataset"} else None


@functools.lru_cache(maxsize=None)
def _script() -> list[str]:
    """The user's code and options, so that a mended job does not take an earlier job's result for its own."""
    words, is_kept = [], True
    for word in sys.argv[1:]:
        is_kept = not _INCIDENTAL.search(word[2:].partition("=")[0]) if word.startswith("--") else is_kept
        words += [word] if is_kept else []
    modules = [each for name, each in list(sys.modules.items()) if not name.startswith(("_sm_launch", "sm_launch"))]
    loaded = [str(vars(each).get("__file__")) for each in modules if type(each) is ModuleType]
    named = [os.path.abspath(word.rpartition("=")[2]) for word in words if word.endswith(_SETTINGS)]
    files = sorted({file for file in (*loaded, *named) if file.startswith(_CODE) and os.path.isfile(file)})
    return [*words, *(Path(file).read_text(errors="replace") for file in files)]
