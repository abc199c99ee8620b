"""One ``sm-launch sweep`` command, from its rows to the summary that it prints."""

import collections
import contextlib
import dataclasses
import shlex

from sm_launch import costs
from sm_launch.cli import consent
from sm_launch.cli.job_flags import JobFlags
from sm_launch.cli.output import interruptible, output, print_result
from sm_launch.console import Console
from sm_launch.entry_points.shared.wording import plural
from sm_launch.errors import JobError
from sm_launch.reports import remarks, rows
from sm_launch.runs import records
from sm_launch.runs.records import Record
from sm_launch.runs.status import Run
from sm_launch.sweeps import budget, grid, sweep_record
from sm_launch.sweeps.entries import Entry, plan_rows, refuse_if_none_runs, sweep_name
from sm_launch.sweeps.running import Runner
from sm_launch.sweeps.sweep_record import Sweep


def run_sweep(job: JobFlags, grids: list[str], parallel: int | None, dry_run: bool, as_json: bool, yes: bool) -> int:
    with output(as_json) as console:
        points, parallel = grid.read(job.file, grids, parallel)
        base = job.spec()
        name = sweep_name(base, points)
        with contextlib.nullcontext() if dry_run else sweep_record.held(name):
            stored = sweep_record.load(name) if sweep_record.exists(name) else Sweep(name=name, rows=[])
            stored.budget = base.budget or stored.budget
            entries, warnings = plan_rows(
                stored, points, lambda row: job.with_row(row).spec(), "dry-run" if dry_run else "start", job.file
            )
            runner = Runner(stored, entries, parallel, console)
            paid = [entry.plan.traits.is_billed for entry in runner.accepted]
            within = f", within {costs.dollars(stored.budget)}" if stored.budget and any(paid) else ""
            count = f"{plural(len(entries), 'run')}, {runner.parallel} at a time{within}"
            console.say(f"{'Dry run of the sweep' if dry_run else 'Sweep'} {name}: {count}")
            if not all(paid) and (stored.budget or any("budget" in point.values for point in points)):
                console.say("warning: a budget does not apply to rehearsals or Slurm runs, which cost no dollars.")
            for warning in warnings:
                console.say(str(warning))
            _refuse_budget(runner)
            if not (dry_run or yes or stored.budget):
                consent.ask(entry.plan for entry in runner.waiting if not entry.cap)
            if dry_run:
                ceiling = {"max_cost": _list(runner, console)}
            else:
                _run(runner, console)
    print_result(as_json, {"name": name, "runs": list(map(_as_json, entries)), **(ceiling if dry_run else {})})
    is_good = (not entry.findings if dry_run else entry.outcome == "completed" for entry in entries)
    return 0 if all(is_good) else 1


def _run(runner: Runner, console: Console) -> None:
    sweep, entries = runner.sweep, runner.entries
    sweep.save()
    try:
        with interruptible("SIGTERM"):
            runner.run()
    except KeyboardInterrupt:
        console.say("\nInterrupted.")
        runner.interrupt()
    except (JobError, OSError) as error:
        # Runs may be going, and the lines below name them.
        console.say(f"error: the sweep cannot go on: {str(error).removeprefix('error: ')}")
    refuse_if_none_runs(entries)
    counts = collections.Counter(entry.outcome for entry in entries)
    bills = [each.run.cost_usd for each in _records(runner) if each.run.cost_usd is not None]
    spent = f"; {costs.dollars(sum(bills))} spent" if bills else ""
    console.say(f"{sweep.name}: {', '.join(f'{count} {what}' for what, count in counts.items())}{spent}")
    for entry in entries:
        if entry.record and entry.is_running:
            billed = ", and is billed" if entry.plan.traits.is_billed else ""
            console.say(f"  {entry.row.run} goes on{billed}: `{entry.record.command('stop')}` stops it.")
    if not all(entry.is_done for entry in entries):
        console.say("  continue     run the same command again; it skips what is done")
    if counts["completed"] and not any(entry.is_running for entry in entries):
        for line in remarks.ranked_lines(rows.gather([sweep.name], console)):
            console.say(line)
    console.say(f"  compare      sm-launch report {shlex.quote(sweep.name)}")


def _records(runner: Runner) -> list[Record]:
    return [records.load(row.run) for row in runner.sweep.earlier] + [e.record for e in runner.entries if e.record]


def _refuse_budget(runner: Runner) -> None:
    """A budget is checked before it is stored, since it holds for later commands too."""
    if not (total := runner.sweep.budget):
        return
    records, plans = _records(runner), [entry.plan for entry in runner.waiting if entry.plan.traits.is_billed]
    for each in records:
        budget.refuse_unpriced(each)
    # A new sweep's budget must give each run some time.
    if not records and not all(budget.share(total, plan, plans) for plan in plans):
        raise budget.too_small(total, total, len(plans))


def _list(runner: Runner, console: Console) -> float | None:
    """Print the rows, and give the most that the sweep can cost, if that is known."""
    total = runner.sweep.budget
    for entry in runner.entries:
        state = "to resume" if entry.record and entry in runner.waiting else entry.outcome
        console.say(f"  {entry.label}  ({f'refused: {entry.row.refusal}' if entry.findings else state})")
    records = _records(runner)
    plans = [each.plan for each in records] + [entry.plan for entry in runner.accepted]
    paid = [plan for plan in plans if plan.traits.is_billed]
    if not all(plan.dearest.price for plan in paid):
        console.say("The ceiling is not known, since a price is not.")
        return None
    ceilings = [costs.ceiling(entry.plan) or 0 for entry in runner.waiting if entry.plan.traits.is_billed]
    used = budget.committed(records)
    # A resumed job's time limit is worked out anew from the budget.
    resumes = any(entry.record and entry.plan.traits.is_billed for entry in runner.waiting)
    most = max(used, total if resumes else min(total, used + sum(ceilings))) if total else used + sum(ceilings)
    if paid:
        console.say(f"At most {costs.dollars(most)} in all.")
    elif any(entry.is_remote for entry in runner.accepted):
        console.say("Runs on Slurm cost no dollars.")
    else:
        console.say("These are rehearsals, which cost nothing.")
    return most


def _as_json(entry: Entry) -> dict[str, object]:
    if entry.record:
        return {**dataclasses.asdict(entry.record.run), "settings": entry.row.settings}
    status = "Refused" if entry.findings else "NotStarted"
    known = {"name": entry.row.run, "status": status, "failure_reason": entry.row.refusal}
    empty = dict.fromkeys(field.name for field in dataclasses.fields(Run))
    return {**empty, **known, "metrics": {}, "settings": entry.row.settings}
