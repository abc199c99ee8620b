"""What the instance's GPUs cannot do or hold."""

import ast
import dataclasses
import re
from collections.abc import Iterator
from typing import Literal

from sm_launch.analysis.control_flow import perhaps_run, surely_run
from sm_launch.analysis.program import Program, last_name
from sm_launch.analysis.training_arguments import CLASS_NAME
from sm_launch.entry_points.shared.arguments import TRUE_WORDS
from sm_launch.entry_points.shared.instances import FIRST_WITH_BF16
from sm_launch.errors import Finding
from sm_launch.plan import Plan
from sm_launch.planning.draft import Draft
from sm_launch.planning.workload import GIB, GivenOptions, Sharding, Workload, workload_of

_SWITCH = re.compile(r"(\w+\.)*((use|enable|amp)_)?(bf16|bfloat16)(_full_eval|_mixed)?(\.enabled)?")
_PRECISION = re.compile(
    r"(\w+\.)*(amp|(mixed_|amp_|train_)?precision|((torch|amp|autocast|model|param|(\w+_)?compute)_)?dtype)"
)
_BF16 = re.compile(r"(torch\.|amp_)?(bf16|bfloat16)([-_](mixed|true))?")
# TrainingArguments raises for these on a GPU without the format. Elsewhere, torch passes over a wish for tf32.
_KEYWORDS = ("bf16", "bf16_full_eval", "tf32")
# A wish for a number format: how grave it is, who asks, and the format.
_Wish = tuple[Literal["error", "warning"], str, str]
_PLAIN = Sharding(stage=None)
# What an example is taken to have where the data cannot be read from here.
_FEWEST_TOKENS = 8
# The share of a GPU's listed memory that tensors can have. CUDA itself and fragmentation take the rest.
_USABLE = 0.9


def findings(job: Draft) -> Iterator[Finding]:
    hardware = job.plan.hardware
    if not (hardware and hardware.gpu):
        return
    if hardware.gpu.capability < FIRST_WITH_BF16:
        for severity, asker, kind in [*_asked_by_job(job), *(_asked_by_script(job.program) if job.program else ())]:
            message = f"{asker} asks for {kind}, which the {hardware.gpu.name} of {hardware.name} does not have."
            fix = f"{'Use fp16' if kind == 'bf16' else 'Drop it'}, or choose a newer GPU such as ml.g5.xlarge."
            yield Finding(severity, message, fix, "bf16")


def _asked_by_job(job: Draft) -> Iterator[_Wish]:
    for key, value in job.plan.options.items():
        if value is None or key in job.deferred:
            continue
        name, text = key.lower().replace("-", "_"), (value if isinstance(value, str) else " ".join(value)).lower()
        is_on, asker = value == () or text in TRUE_WORDS, f"the option {key}{job.where(f'hyperparameters.{key}')}"
        if (is_on and _SWITCH.fullmatch(name)) or (_PRECISION.fullmatch(name) and _BF16.fullmatch(text)):
            yield "error", asker, "bf16"
        elif is_on and name == "tf32" and (job.plan.task or _has_training_arguments(job.program)):
            yield "error", asker, "tf32"
    name = "ACCELERATE_MIXED_PRECISION"
    if job.plan.environment.get(name) == "bf16":
        yield "error", f"{name}{job.where(f'environment.{name}')}", "bf16"


def _has_training_arguments(program: Program | None) -> bool:
    nodes = program.nodes() if program and program.imported & {"transformers", "trl"} else ()
    return any(CLASS_NAME.fullmatch(last_name(node)) for node in nodes)


def _asked_by_script(program: Program) -> Iterator[_Wish]:
    if not (program.imported & {"transformers", "trl", "accelerate"} and any(map(_wishes, program.nodes()))):
        return
    sure = {node for _, node in surely_run(program)}
    for path, node in perhaps_run(program):
        for keyword in _wishes(node):
            kind = "tf32" if keyword.arg == "tf32" else "bf16"
            yield "error" if node in sure else "warning", program.place(path, keyword.lineno), kind


def _wishes(node: ast.AST) -> list[ast.keyword]:
    if not isinstance(node, ast.Call):
        return []
    constants = [(each, each.value.value) for each in node.keywords if isinstance(each.value, ast.Constant)]
    if CLASS_NAME.fullmatch(last_name(node)):
        return [each for each, value in constants if each.arg in _KEYWORDS and value is True]
    if last_name(node) == "Accelerator":
        return [each for each, value in constants if each.arg == "mixed_precision" and value == "bf16"]
    return []


def of_memory(job: Draft) -> Iterator[Finding]:
    """Whether a job of the built-in trainer fits each type's GPU without ZeRO. It is asked once the data is read."""
    if job.plan.task and job.plan.zero is None and not job.deferred:
        for plan in job.plan.choices:
            if work := workload_of(plan, job.shape):
                yield from _of_workload(plan, work)


def _of_workload(plan: Plan, work: Workload) -> Iterator[Finding]:
    if "train" not in plan.tokens:
        work = dataclasses.replace(work, length=min(work.length, _FEWEST_TOKENS))
    options, need = GivenOptions(plan.options), work.need(_PLAIN)
    memory = work.hardware.gpu_memory_gb * GIB * _USABLE
    if not work.hardware.gpu or need.likely <= memory:
        return
    gpu = f"the {work.hardware.gpu.name} of {work.hardware.name} has about {memory / GIB:,.1f} to give"
    if need.state > memory:
        message = f"{options.text('model')} needs at least {need.state / GIB:,.1f} GiB of each GPU's memory for its "
        message += f"weights, gradients and optimizer state, and {gpu}."
    else:
        message = f"a batch of {work.batch} examples of {work.length} tokens needs about {need.likely / GIB:,.1f} GiB "
        message += f"of GPU memory ({need.likely_activations / GIB:,.1f} for activations), and {gpu}."
    can_shard = plan.launcher == "ddp" and not plan.smddp and (options.text("optim") or "adamw").startswith("adamw")
    yield Finding("warning", message, work.advice((_PLAIN,), with_zero=can_shard), "gpu-memory")
