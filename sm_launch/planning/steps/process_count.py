"""Whether a script is started once a GPU, or once a host."""

from sm_launch.analysis.process_model import Processes
from sm_launch.plan import OneProcess, Plan
from sm_launch.planning.survey import Survey
from sm_launch.spec import JobSpec


def apply(plan: Plan, spec: JobSpec, survey: Survey) -> Plan:
    return decide(plan, spec, survey.processes)


def decide(plan: Plan, spec: JobSpec, script: Processes) -> Plan:
    """May be called again on its own result, for a script or options that have changed."""
    one_process = None if _asks_for_workers(plan, spec, script) else _one_process(plan, spec, script)
    procs = 1 if one_process else spec.procs
    if plan.allocation:
        procs = procs or plan.gpus or 1
    return plan.model_copy(update={"one_process": one_process, "procs": procs})


def _asks_for_workers(plan: Plan, spec: JobSpec, script: Processes) -> bool:
    if (spec.procs or 1) > 1 or spec.processes == "per-gpu" or spec.smddp or (spec.smtc and script.has_mp_fn):
        return True
    # Sharding needs a group. A script that starts its own workers makes one, and passes these options on.
    is_sharded = spec.zero is not None or any(plan.options.get(key) for key in ("deepspeed", "fsdp"))
    return is_sharded and script.joins and not script.spawns


def _one_process(plan: Plan, spec: JobSpec, script: Processes) -> OneProcess | None:
    if script.spawns:
        reason = f"it starts its own workers ({script.spawns})"
        return OneProcess(cause="spawns", reason=reason, has_rank=script.needs_rank)
    if script.spreads or (script.may_spread and spec.procs == 1):
        reason = f"it spreads one model over the GPUs ({script.spreads or 'device_map'})"
        # Without ranks, several hosts would each train alone.
        has_rank = script.needs_rank or (script.joins and plan.nodes > 1)
        return OneProcess(cause="spreads", reason=reason, has_rank=has_rank)
    if not script.joins:
        return OneProcess(cause="no-group", reason="it never joins a process group", has_rank=script.reads_rank)
    if script.pins:
        reason = f"it names its own rank or GPU, which all workers would share ({script.pins})"
        return OneProcess(cause="pinned", reason=reason, has_rank=script.needs_rank or plan.nodes > 1)
    if spec.processes == "per-host" and not (script.needs_rank or plan.task):
        return OneProcess(cause="asked", reason="processes is per-host, as in an SDK call with no distribution")
    return None
