"""What a script does and fails to do: channels, distribution, checkpoints and saving."""

from __future__ import annotations

import ast
import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from sm_launch.analysis.flow import last_name, text_of
from sm_launch.analysis.program import Program
from sm_launch.checks import channels
from sm_launch.checks.job import Job
from sm_launch.errors import Finding

# These distribute, checkpoint and save only through names that the patterns below know. Any other library might.
_KNOWN_LIBRARIES = frozenset(
    """torch torchvision torchaudio torchtext torchmetrics transformers tokenizers datasets evaluate accelerate peft trl
    safetensors huggingface_hub timm einops numpy scipy pandas pyarrow sklearn joblib PIL cv2 albumentations matplotlib
    seaborn nltk tqdm rich loguru click typer fire yaml omegaconf hydra pydantic typing_extensions packaging psutil
    requests boto3 botocore tensorboard tensorboardX wandb sm_launch""".split()
)
_RUNS_OTHER_CODE = {"subprocess", "runpy", "importlib"}
_DISTRIBUTES = re.compile(
    r"^(init_process_group|init_device_mesh|DistributedDataParallel|FullyShardedDataParallel|fully_shard|init_rpc"
    r"|\w*Trainer|Accelerator|PartialState|RANK|WORLD_SIZE)$",
    re.MULTILINE,
)
_CHECKPOINTS = re.compile(
    r"(?<!gradient[_-])(?<!activation[_-])(?<!model[_-])checkpoint|ckpt|resum|snapshot(?!_download)", re.IGNORECASE
)
_MODEL_VARIABLE = re.compile(r"SM_MODEL_DIR|SM_TRAINING_ENV")
_MODEL_PATH = re.compile(r"opt/ml/model|opt/ml/?$|^/opt/?$", re.MULTILINE)
_WRITES = re.compile(
    r"save|dump|write|open|copy|move|rename|replace|link|export|extract|download|^to_?\w|Trainer", re.M
)
_ON_SPOT, _ON_SLURM = ("a spot interruption", "drop --spot"), ("a requeue", "add --set slurm.no-requeue=true")
_SETTINGS = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".gin")
_MOST_SETTINGS, _MOST_SETTINGS_BYTES = 200, 1 << 16


def findings(job: Job) -> Iterator[Finding]:
    yield from channels.findings(job)
    plan, program = job.plan, job.program
    if not (program and (plan.instance or plan.slurm) and program.is_whole):
        return
    names, texts = _vocabulary(program)
    if _hands_over(program, names):
        return
    code = "\n".join(names | texts)
    workers = plan.nodes * plan.workers
    if workers > 1 and not _DISTRIBUTES.search(code):
        yield Finding(
            "warning",
            f"{plan.script} never sets up distribution, so each of {workers} workers would train alone on all data.",
            "Call torch.distributed.init_process_group and wrap the model in DistributedDataParallel, or use one GPU.",
            "distribution",
        )
    if not job.is_complete or job.deferred:  # an option that is yet to come may name either folder
        return
    everything = "\n".join([code, *plan.arguments, *plan.environment.values(), *_settings(job)])
    may_restart = "requeue" in plan.slurm.options if plan.slurm else plan.sagemaker.get("use_spot_instances")
    if may_restart and not _CHECKPOINTS.search(everything):
        cause, otherwise = _ON_SLURM if plan.slurm else _ON_SPOT
        yield Finding(
            "warning",
            f"{plan.script} never checkpoints, so {cause} would start it from the beginning.",
            f"Save to and resume from $SM_LAUNCH_CHECKPOINT_DIR, as sm_launch.Checkpoints does, or {otherwise}.",
            "checkpoints",
        )
    names_folder = _MODEL_VARIABLE.search(everything) or (not plan.slurm and _MODEL_PATH.search(everything))
    if not (names_folder and _WRITES.search("\n".join(names))):
        yield Finding(
            "warning",
            f"{plan.script} never saves to the model folder, so the job would end without a model.",
            f'Save it in os.environ["SM_MODEL_DIR"]{", which on Slurm is not /opt/ml/model" * bool(plan.slurm)}.',
            "model-saved",
        )


def _vocabulary(program: Program) -> tuple[set[str], set[str]]:
    """The names that the program uses, less its own classes, and its strings, less the docstrings."""
    names, texts, classes, imported, remarks = set(), set(), set(), set(), set()
    for node in program.nodes():
        if isinstance(node, ast.Name | ast.Attribute):
            names.add(last_name(node))
        elif isinstance(node, ast.keyword):
            names.add(node.arg or "")
        elif isinstance(node, ast.alias):
            imported.add(node.name.rpartition(".")[2])
        elif isinstance(node, ast.ClassDef) and not node.bases:
            classes.add(node.name)
        elif isinstance(node, ast.Expr):
            remarks.add(node.value)
        elif (text := text_of(node)) and node not in remarks:
            texts.add(text)
    return (names | imported) - {name for name in classes if name.endswith("Trainer")}, texts


def _hands_over(program: Program, names: set[str]) -> bool:
    """Whether code that was not read may do the work."""
    own = {part.removesuffix(".py") for path in program.trees for part in path.relative_to(program.root).parts}
    unknown = program.imported - own - _KNOWN_LIBRARIES - (sys.stdlib_module_names - _RUNS_OTHER_CODE)
    return bool(unknown or names & {"exec", "__import__", "system", "execv", "execvp", "instantiate"})


def _settings(job: Job) -> Iterator[str]:
    files = [file for name, file in job.contents.items() if name.endswith(_SETTINGS) and isinstance(file, Path)]
    for file in files[:_MOST_SETTINGS]:
        with contextlib.suppress(OSError), open(file, errors="replace") as opened:
            # Only paths count: a job file or a data set may hold any word.
            yield from re.findall(r"/opt/ml\S*|\bSM_\w+", opened.read(_MOST_SETTINGS_BYTES))
