"""``resume`` of one run. What that run left unspent may have gone to the rest of its sweep since."""

from __future__ import annotations

from sm_launch import api, life, money, runs
from sm_launch.console import Console
from sm_launch.errors import refusal
from sm_launch.runs import Record
from sm_launch.sweeps import budget, record
from sm_launch.sweeps.record import Sweep


def restart(name: str, console: Console, asked: float | None) -> Record:
    """As ``api.restart``, and within the budget of the run's sweep unless another is ``asked`` for."""
    sweep = record.of_run(name) if budget.is_paid(runs.load(name).plan) else None
    if not (sweep and sweep.budget):
        return api.restart(name, console, asked)
    with record.held(sweep.name):
        return api.restart(name, console, _limit(life.current(name), record.load(sweep.name), asked, console))


def _limit(stopped: Record, sweep: Sweep, asked: float | None, console: Console) -> float | None:
    if stopped.run.status in ("InProgress", "Completed") or not sweep.budget:
        return asked
    room = sweep.budget - budget.used_by_others(sweep, stopped.run.name)
    if (asked or stopped.jobs.budget or stopped.plan.budget or float("inf")) <= room:
        return asked
    left = room - budget.spent(stopped)
    standing = f"the sweep {sweep.name} has {money.dollars(max(left, 0))} left of its {money.dollars(sweep.budget)}"
    if asked:
        console.say(f"warning: {standing}, and this --budget can take it past that.")
        return asked
    if not budget.share(left, stopped.plan, [stopped.plan]):
        fix = f"Run the sweep with a larger --budget, or go past it: {stopped.command('resume')} --budget USD"
        raise refusal(f"{standing}, which gives {stopped.run.name} no time to train.", fix)
    console.say(f"The run gets less than its first share: {standing}.")
    return room
