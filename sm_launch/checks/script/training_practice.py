"""What a script does and fails to do: channels, distribution, checkpoints and saving."""

import ast
import contextlib
import functools
import re
from collections.abc import Iterator
from pathlib import Path

from sm_launch.analysis.process_model import Processes, read_processes, unread_code
from sm_launch.analysis.program import Program, text_of
from sm_launch.checks.script import channels
from sm_launch.entry_points.hf.releases import release
from sm_launch.entry_points.shared.arguments import TRUE_WORDS
from sm_launch.entry_points.worker import trainer_hooks
from sm_launch.errors import Finding
from sm_launch.plan import Plan
from sm_launch.planning.draft import Draft

_SYNCED = re.compile(r"SM_LAUNCH_CHECKPOINT_DIR|^Checkpoints$|opt/ml/checkpoints|opt/ml/?$|^/opt/?$", re.MULTILINE)
_READS = re.compile(r"^load$|^latest$|load_(state|checkpoint|file|model|weights)|resum|restore|last_checkpoint", re.M)
_SAVES_MODEL = frozenset(("save_model", "save_pretrained"))
_MODEL_FOLDER = re.compile(r"SM_MODEL_DIR|SM_TRAINING_ENV|opt/ml/model|opt/ml/?$|^/opt/?$", re.MULTILINE)
_WRITES = re.compile(
    r"save|dump|write|open|copy|move|rename|replace|link|export|extract|download|^to_?\w|Trainer", re.M
)
_SETTINGS = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".gin")
_MOST_SETTINGS, _MOST_SETTINGS_BYTES = 200, 1 << 16


def findings(job: Draft) -> Iterator[Finding]:
    yield from channels.findings(job)
    plan, program = job.plan, job.program
    if not (program and plan.has_full_size and program.is_whole):
        return
    if plan.nodes * plan.workers > 1:
        script = read_processes(program, plan.options)
        # Another instance type may have the same workers on more hosts.
        yield from (finding for each in plan.choices for finding in _distribution(each, script))
        yield from _gradient_averaging(plan, program)
    if unread_code(program) or not job.is_complete or job.deferred:  # an option yet to come may name either folder
        return
    names, everything = _vocabulary(job)
    if (cause := _restart_cause(plan)) and (lack := _why_it_starts_again(plan, program, names, everything)):
        otherwise = f", or {plan.traits.restart_remedy}" if plan.may_restart else ""
        yield Finding(
            "warning",
            f"{plan.script} {lack}, so after {cause} it will start again from nothing.",
            f"Save to and resume from $SM_LAUNCH_CHECKPOINT_DIR, as sm_launch.Checkpoints does{otherwise}.",
            "checkpoints",
        )
    # The launcher keeps what is saved in these ways, wherever that is.
    is_kept = names & _SAVES_MODEL or _has_trainer(program, names) or plan.options.get("output_dir")
    if not ((_MODEL_FOLDER.search(everything) or is_kept) and _WRITES.search("\n".join(names))):
        yield Finding(
            "warning",
            f"{plan.script} never saves to the model folder, so the job would end without a model.",
            'Save it in os.environ["SM_MODEL_DIR"].',
            "model-saved",
        )


def notes(job: Draft) -> list[str]:
    """What an interruption will do, where no finding says that the script starts again."""
    plan, program = job.plan, job.program
    if plan.task or not (plan.has_full_size and (cause := _restart_cause(plan))):
        return []
    if program:
        names, everything = _vocabulary(job)
        if not _why_it_starts_again(plan, program, names, everything):
            how = "its Trainer is given" if _is_checkpointed(plan, program, names) else "it has code for"
            return [f"After {cause}, {plan.script} should resume: {how} checkpoints. --interrupt-after rehearses that."]
        if program.is_whole and not unread_code(program):
            return []
    return [f"It is not known whether {plan.script} starts again from nothing after {cause}. Try --interrupt-after."]


def _restart_cause(plan: Plan) -> str:
    if plan.may_restart:
        return plan.traits.restart_cause
    return "a stop at the budget's limit" if plan.budget and plan.instance else ""


def _why_it_starts_again(plan: Plan, program: Program, names: set[str], everything: str) -> str:
    if _is_checkpointed(plan, program, names):
        return ""
    if not (_SYNCED.search(everything) or "SM_LAUNCH_CHECKPOINT_DIR" in plan.environment):
        if _has_trainer(program, names) and not _can_resume(plan):
            return f"gets no checkpoints with Transformers {plan.transformers} in this job"
        return "saves nothing in the checkpoint folder"
    return "" if _READS.search("\n".join([*names, *plan.options])) else "never loads a checkpoint"


def _has_trainer(program: Program, names: set[str]) -> bool:
    return bool(program.imported & {"transformers", "trl"}) and any(name.endswith("Trainer") for name in names)


def _is_checkpointed(plan: Plan, program: Program, names: set[str]) -> bool:
    is_on = plan.environment.get(trainer_hooks.VARIABLE) != "0" and plan.launcher != "smtc"
    return is_on and _can_resume(plan) and _has_trainer(program, names) and "hyperparameter_search" not in names


def _can_resume(plan: Plan) -> bool:
    """As far as the job's releases are known. From 4.52 on, the Trainer loads no optimizer on a torch before 2.6."""
    if not (plan.transformers and plan.image):
        return True
    if plan.options.get("fsdp") and release(plan.transformers) < (4, 30):
        return False
    has_own_torch = plan.sagemaker.image_uri or any(re.match(r"torch[=~<]", line) for line in plan.pinned)
    has_old_torch = release(plan.image.torch) < (2, 6) and not has_own_torch
    return release(plan.transformers) >= (4, 21) and not (has_old_torch and release(plan.transformers) >= (4, 52))


def _distribution(plan: Plan, script: Processes) -> Iterator[Finding]:
    """Several workers that the job asks for, and that the script cannot use as one group."""
    workers = plan.nodes * plan.workers
    is_alone = not (script.joins or script.spawns or script.reads_rank)
    if plan.workers > 1 and (script.spawns or script.spreads) and not (plan.launcher == "smtc" and script.has_mp_fn):
        does = "start workers of its own" if script.spawns else "spread its model over all of them"
        message = f"{plan.script} is started once a GPU, as the job asks, and each would {does}"
        message += f" ({script.spawns or script.spreads})."
        fix = "Change that line, or drop what asks for workers: --procs, --smddp, --zero, deepspeed or fsdp."
    elif is_alone and (plan.workers > 1 or not script.knows_hosts):
        message = (
            f"{plan.script} never sets up distribution, so each of {workers} workers would train alone on all data."
        )
        fix = "Call torch.distributed.init_process_group and wrap the model in DistributedDataParallel, or use one "
        fix += "host and no --procs."
    elif script.spawns and plan.is_ungrouped and not script.knows_hosts:
        message = f"{plan.script} starts its own workers and never asks which host it is on, so each of "
        message += f"{plan.nodes} hosts would train alone on all data."
        fix = "Take the hosts from SM_HOSTS and SM_CURRENT_HOST, or use one."
    elif plan.one_process and plan.one_process.cause == "asked" and not script.knows_hosts:
        message = f"nothing joins the {plan.nodes} hosts, so each would train alone on all data."
        fix = "Set processes to per-gpu, or use one host."
    elif script.spreads and plan.gpus > 1 and not (script.knows_hosts or script.needs_rank):
        message = f"{plan.script} spreads one model over a host's GPUs ({script.spreads}), and Accelerate, which the "
        message += "Trainer uses, does not train such a model on several hosts."
        fix = 'Use one host, or give each worker a whole model with device_map={"": local_rank}.'
    else:
        return
    yield Finding("warning", message, fix, "distribution")


def _gradient_averaging(plan: Plan, program: Program) -> Iterator[Finding]:
    """With fp16, the Trainer of the compiler's images averages gradients only as it clips them."""
    if not (plan.launcher == "smtc" and plan.image and plan.image.transformers) or plan.is_ungrouped:
        return
    fp16, norm = (str(plan.options.get(key)).lower() for key in ("fp16", "max_grad_norm"))
    has_trainer = any(name.endswith("Trainer") for name in program.names)
    if fp16 in TRUE_WORDS and re.fullmatch(r"0+\.?0*|-.*", norm) and has_trainer:
        message = "with fp16 and max_grad_norm 0, the compiler image's Trainer never averages the workers' gradients, "
        message += "so each would train a model of its own."
        yield Finding("error", message, "Give --hp max_grad_norm=1e9, which clips nothing.", "compiler")


# A job's findings and its notes both need it.
@functools.lru_cache(maxsize=1)
def _vocabulary(job: Draft) -> tuple[set[str], str]:
    """The names that the program uses, less its own classes; and as lines, those with its strings and settings."""
    program = job.program
    assert program
    names, texts, classes, docstrings = set(program.names), set(), set(), set()
    for node in program.nodes():
        if isinstance(node, ast.keyword):
            names.add(node.arg or "")
        elif isinstance(node, ast.alias):
            names.add(node.name.rpartition(".")[2])
        elif isinstance(node, ast.ClassDef) and not node.bases:
            classes.add(node.name)
        elif isinstance(node, ast.Expr):
            docstrings.add(node.value)
        elif (text := text_of(node)) and node not in docstrings:
            texts.add(text)
    names -= {name for name in classes if name.endswith("Trainer")}
    return names, "\n".join([*names, *texts, *job.plan.arguments, *job.plan.environment.values(), *_settings(job)])


def _settings(job: Draft) -> Iterator[str]:
    files = [file for name, file in job.contents.items() if name.endswith(_SETTINGS) and isinstance(file, Path)]
    for file in files[:_MOST_SETTINGS]:
        with contextlib.suppress(OSError), open(file, errors="replace") as opened:
            # Only paths count: a job file or a data set may hold any word.
            yield from re.findall(r"/opt/ml\S*|\bSM_\w+", opened.read(_MOST_SETTINGS_BYTES))
