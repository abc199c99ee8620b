"""``resume`` of one run. What that run left unspent may have gone to the rest of its sweep since."""

from sm_launch import control, costs
from sm_launch.console import Console
from sm_launch.entry_points.shared import fingerprints
from sm_launch.errors import refusal
from sm_launch.runs import data_changes, records
from sm_launch.runs.records import Record
from sm_launch.sweeps import budget, sweep_record
from sm_launch.sweeps.sweep_record import Sweep


def restart(name: str, console: Console, asked: float | None, allow_changed_data: bool = False) -> Record:
    """As ``control.restart``, and within the budget of the run's sweep unless another is ``asked`` for."""
    stored, sweep = records.load(name), sweep_record.of_run(name)
    if sweep and not allow_changed_data:
        _refuse_other_data(stored, sweep)
    if not (sweep and sweep.budget and stored.plan.traits.is_billed):
        return control.restart(name, console, asked, allow_changed_data=allow_changed_data)
    with sweep_record.held(sweep.name):
        limit = _limit(control.current(name), sweep_record.load(sweep.name), asked, console)
        return control.restart(name, console, limit, allow_changed_data=allow_changed_data)


def _refuse_other_data(stored: Record, sweep: Sweep) -> None:
    """Even without a checkpoint, the run would be ranked beside those that had the old data."""
    if stored.run.status == "Completed" or all(row.run == stored.run.name for row in sweep.rows):
        return
    if changes := data_changes.since_start(stored, data_changes.for_next_job(stored), sweep.last_logged):
        message = f"the data has changed since the sweep {sweep.name} began: {fingerprints.told(changes)}."
        raise refusal(message, "Put it back as it was, or run the sweep again under another --name.")


def _limit(stopped: Record, sweep: Sweep, asked: float | None, console: Console) -> float | None:
    if stopped.run.status in ("InProgress", "Completed") or not sweep.budget:
        return asked
    room = sweep.budget - budget.used_by_others(sweep, stopped.run.name)
    if (asked or stopped.jobs.budget or stopped.plan.budget or float("inf")) <= room:
        return asked
    left = room - budget.spent(stopped)
    balance = f"the sweep {sweep.name} has {costs.dollars(max(left, 0))} left of its {costs.dollars(sweep.budget)}"
    if asked:
        console.say(f"warning: {balance}, and this --budget can take it past that.")
        return asked
    if not budget.share(left, stopped.plan, [stopped.plan]):
        fix = f"Run the sweep with a larger --budget, or go past it: {stopped.command('resume')} --budget USD"
        raise refusal(f"{balance}, which gives {stopped.run.name} no time to train.", fix)
    console.say(f"The run gets less than its first share: {balance}.")
    return room
