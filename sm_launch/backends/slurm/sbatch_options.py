"""``--backend slurm``: the job keys under ``slurm``, as sbatch's options."""

import math
import re
from collections.abc import Iterator

from sm_launch.catalog.images import instance_named
from sm_launch.entry_points.manifest import input_channel
from sm_launch.entry_points.shared.arguments import FALSE_WORDS, TRUE_WORDS
from sm_launch.entry_points.shared.instances import INSTANCES
from sm_launch.errors import Finding, collecting, refusal, suggestion
from sm_launch.plan import Allocation, Plan
from sm_launch.planning.survey import Survey
from sm_launch.spec import DAY, JobSpec

_SWITCHES = """contiguous exclusive hold no-kill no-requeue overcommit oversubscribe reboot requeue spread-job
    use-min-nodes""".split()
_VALUED = """account acctg-freq batch bb bbf begin comment constraint core-spec cores-per-socket cpu-freq cpus-per-gpu
    cpus-per-task deadline delay-boot dependency distribution exclude extra extra-node-info gpu-bind gpu-freq gpus
    gpus-per-node gres gres-flags hint job-name kill-on-invalid-dep licenses mail-type mail-user mcs-label mem mem-bind
    mem-per-cpu mem-per-gpu mincpus network nice nodefile nodelist partition power prefer priority profile propagate qos
    reservation segment sockets-per-node switches thread-spec threads-per-core time time-min tmp wait-all-nodes
    wckey""".split()
# Options that the batch script, or finding the job again, depends on.
_OURS = {
    **dict.fromkeys(["nodes", "ntasks", "ntasks-per-node"], "Use --nodes and --procs."),
    **dict.fromkeys(["gpus-per-task", "gpus-per-socket"], "Use slurm.gpus."),
    **dict.fromkeys(["output", "error", "open-mode"], "`sm-launch logs` shows the log."),
    **dict.fromkeys(["export", "export-file", "get-user-env"], "Use --env."),
    **dict.fromkeys(["container-image", "container-name", "container"], "Use the job key image."),
    **dict.fromkeys(["chdir", "input", "wrap", "wait", "parsable", "test-only", "quiet"], "Drop it."),
    "signal": "launcher.stop_timeout sets how long before the limit the job saves.",
    "array": "Use --trials, or `sm-launch sweep`.",
    "clusters": "Run sm-launch on that cluster.",
}
_TIME = re.compile(r"(?:(\d{1,4})-)?(\d{1,7})(?::(\d{1,2}))?(?::(\d{1,2}))?", re.ASCII)
_GPUS = re.compile(r"(?:[\w.-]+:)?(\d{1,2})", re.ASCII)
_CPUS_A_GPU = 4
# A script that saves but never resumes would be requeued for ever.
_MOST_ALLOCATIONS = 10


def place(plan: Plan, spec: JobSpec, survey: Survey) -> Plan:
    """The keys are checked on any backend, so that a rehearsal finds their mistakes."""
    found: list[Finding] = []
    given: dict[str, str | None] = {}
    for key, value in spec.slurm.items():
        with collecting(found):
            given.update(_option(key, value, spec._where(f"slurm.{key}"), found))
    if plan.backend != "slurm":
        return plan.adding(findings=found)
    instance = INSTANCES.get(instance_named(spec.instances[0]).name) if spec.instance else None
    ways: list[str] = [key for key in ("gpus", "gpus-per-node") if key in given]
    if "gpu" in (given.get("gres") or ""):
        ways.append("gres")
    if len(ways) > 1:
        found.append(Finding("error", f"GPUs are asked for twice, by slurm.{' and '.join(ways)}.", "Keep one."))
    if not ways:
        given["gpus"] = str(instance.gpus if instance else 0)
    gpus = _ask_for_gpus(given)
    workers = spec.procs or gpus or 1
    if gpus and workers > gpus:
        found.append(Finding("error", f"{gpus} GPUs a node are too few for {workers} workers.", "Lower --procs."))
    has_max_run = "max_run" in spec.model_fields_set
    if has_max_run:
        given.setdefault("time", str(math.ceil(spec.max_run / 60)))
    limit = _seconds(given.get("time") or "")
    # Slurm's own default is one core a node.
    cores = workers * (_CPUS_A_GPU if gpus else 1)
    if "exclusive" in given and given["exclusive"] is None:
        given.update({} if given.keys() & {"mem", "mem-per-cpu", "mem-per-gpu"} else {"mem": "0"})
    elif cores > 1 and "cpus-per-gpu" not in given:
        given.setdefault("cpus-per-task", str(cores))
    notice = min(math.ceil(spec.launcher.stop_timeout) + 30, (limit or DAY) // 3, 65535)
    options = {
        "job-name": plan.name,
        "nodes": str(plan.nodes),
        "ntasks-per-node": "1",
        **given,
        **({} if "no-requeue" in given else {"requeue": None}),
        "signal": f"B:USR1@{notice}",
    }
    allocation = Allocation(
        options=options,
        python=survey.python,
        image=survey.image_file or spec.image,
        instance=instance.name if instance and gpus else None,
        gpus=gpus,
        # Slurm may give notice a minute early.
        most_seconds=spec.max_run - notice - 60 if has_max_run else max(DAY, _MOST_ALLOCATIONS * (limit or DAY)),
    )
    plan = plan.model_copy(update={"allocation": allocation, "procs": workers})
    return plan.adding(findings=[*found, *_conflicts(plan, spec)], notes=list(_notes(spec, allocation, bool(ways))))


def _option(key: str, value: str | None, where: str, found: list[Finding]) -> dict[str, str | None]:
    name, what = key.lstrip("-").replace("_", "-"), f"slurm.{key[:80]}{where}"
    if value is None:
        return {}
    if name in _OURS:
        raise refusal(f"{what} is an option that sm-launch sets or cannot follow.", _OURS[name])
    if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
        raise refusal(f"{what} is not the long name of an sbatch option.", "Write one such as qos or constraint.")
    if name not in _SWITCHES + _VALUED:
        fix = suggestion(name, _SWITCHES + _VALUED, "For a plugin's option, add --skip-check slurm-option.")
        found.append(Finding("error", f"{what} is not a known option of sbatch.", fix, "slurm-option"))
    if not re.fullmatch(r"[^\x00-\x1f]{1,1000}", value):
        raise refusal(f"{what} cannot be {value[:80]!r}.", "sbatch takes one line, of 1 to 1,000 characters.")
    if name == "time" and value.lower() not in ("unlimited", "infinite") and _seconds(value) is None:
        raise refusal(f"{what} cannot be {value[:80]!r}.", "Give minutes, HH:MM:SS or DAYS-HH:MM:SS.")
    if name in ("gpus", "gpus-per-node") and not _GPUS.fullmatch(value):
        raise refusal(f"{what} cannot be {value[:80]!r}.", "Give each node's count, such as 8 or a100:8.")
    if name not in _VALUED and value.lower() in TRUE_WORDS + FALSE_WORDS and (name in _SWITCHES or len(value) > 1):
        return {name: None} if value.lower() in TRUE_WORDS else {"no-requeue": None} if name == "requeue" else {}
    if name in _SWITCHES and (name, value) not in [("exclusive", each) for each in ("user", "mcs", "topo")]:
        raise refusal(f"{what} cannot be {value[:80]!r}.", "Give true or false.")
    return {name: value}


def _ask_for_gpus(given: dict[str, str | None]) -> int:
    """Turn ``gpus`` into ``gres``, which every select plugin takes. Returns each node's count."""
    wanted = given.pop("gpus", None) or ""
    if wanted and int(wanted.rpartition(":")[2]):
        given["gres"] = ",".join(filter(None, [f"gpu:{wanted}", given.get("gres")]))
    kinds = [each for each in (given.get("gres") or "").split(",") if each.partition(":")[0] == "gpu"]
    counts = [each.rpartition(":")[2] for each in kinds or [given.get("gpus-per-node") or "0"]]
    return sum(int(count) if count.isdecimal() else 1 for count in counts)


def _seconds(time: str) -> int | None:
    """The length of a limit in one of Slurm's six forms. 0 is no limit."""
    if not (match := _TIME.fullmatch(time)):
        return None
    days, first, second, third = (int(part or 0) for part in match.groups())
    hours, minutes, seconds = (first, second, third) if match[1] or match[4] else (0, first, second)
    return 60 * math.ceil(days * 1440 + hours * 60 + minutes + seconds / 60)


def _conflicts(plan: Plan, spec: JobSpec) -> Iterator[Finding]:
    flags = {input_channel(option): f"--input {option}=" for option in spec.inputs}
    for name, uri in plan.channels.items():
        if uri.startswith("s3://"):
            flag = "--model " if uri == spec.model else flags.get(name, f"--data {name}=")
            fix = f"Copy it to the cluster, and give it with {flag}PATH."
            yield Finding("error", f"the channel {name} is in S3, and Slurm's nodes read files.", fix)
    for flag, what in (("smtc", "the Training Compiler"), ("smddp", "SMDDP")):
        if getattr(spec, flag):
            yield Finding("error", f"{what} runs only on SageMaker{spec._where(flag)}.", f"Add --no-{flag}.")


def _notes(spec: JobSpec, allocation: Allocation, names_gpus: bool) -> Iterator[str]:
    if allocation.instance:
        yield f"The nodes are taken to be like {allocation.instance}; slurm.gpus sets how many GPUs are asked for."
    elif not (allocation.gpus or names_gpus):
        yield "No GPUs are asked for. For each node's, add --set slurm.gpus=N."
    if spec.budget:
        yield "The budget does not apply on Slurm; slurm.time and max_run limit the job."
