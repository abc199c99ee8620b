"""The rehearsal: the real bundle and launchers on this machine, scaled down, with no Docker, no root and no AWS."""

from typing import Literal

from sm_launch.errors import refusal
from sm_launch.plan import Plan, Rehearsal
from sm_launch.planning.survey import Survey
from sm_launch.spec import JobSpec
from sm_launch.traits import Traits

TRAITS = Traits("this machine", is_rehearsal=True)
MOST_REHEARSED_WORKERS = 32


def place(plan: Plan, spec: JobSpec, survey: Survey) -> Plan:
    if plan.backend != "local":
        return plan

    def from_flag(key: Literal["nodes", "procs"]) -> int | None:
        return None if key in spec._origins else getattr(spec, key)

    hosts, workers = from_flag("nodes") or min(plan.nodes, 1 if survey.xla_is_single else 2), from_flag("procs") or 1
    if survey.xla_is_single and hosts * workers > 1:
        raise refusal("this torch-xla lacks AWS's spawners, so it rehearses one process.", "Drop --nodes and --procs.")
    if hosts * workers > MOST_REHEARSED_WORKERS:
        raise refusal(
            f"a rehearsal has at most {MOST_REHEARSED_WORKERS} workers, not {hosts * workers}.",
            "Put nodes in a job file or give it with --set nodes=N: the rehearsal is then scaled down.",
        )
    uses_gpus = from_flag("procs") and len(survey.gpus) >= hosts * workers
    # A process that spreads its model or starts its own workers gets all of its host's share.
    needs_all = workers == 1 and (survey.processes.spreads or survey.processes.spawns or survey.processes.may_spread)
    each = len(survey.gpus) // hosts if needs_all else workers
    gpus = survey.gpus[: hosts * each] if uses_gpus else ()
    rehearsal = Rehearsal(
        hosts=hosts, workers=workers, python=survey.python, gpus=gpus, interrupt_after=spec.interrupt_after
    )
    return plan.model_copy(update={"rehearsal": rehearsal})
