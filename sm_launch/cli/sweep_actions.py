"""What ``sm-launch sweep`` does and prints."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import json
import shlex
from collections.abc import Sequence
from typing import Any

from sm_launch import costs as money
from sm_launch.cli import consent
from sm_launch.cli.given import Given
from sm_launch.cli.interrupts import interruptible
from sm_launch.cli.output import output
from sm_launch.console import Console
from sm_launch.errors import JobError
from sm_launch.reports import remarks, rows
from sm_launch.runs import records
from sm_launch.runs.records import Record, Run
from sm_launch.sweeps import budget, grid, sweep_record
from sm_launch.sweeps.entries import Entry, lay_out, sweep_name
from sm_launch.sweeps.running import Runner, outcome
from sm_launch.sweeps.sweep_record import Sweep


def sweep(given: Given, grids: Sequence[str], parallel: int | None, dry_run: bool, as_json: bool, yes: bool) -> int:
    with output(as_json) as (console, out):
        points, parallel = grid.read(given.file, grids, parallel)
        base = given.spec()
        name = sweep_name(base, points)
        with contextlib.nullcontext() if dry_run else sweep_record.held(name):
            stored = sweep_record.load(name) if sweep_record.exists(name) else Sweep(name=name, rows=[])
            stored.budget = base.budget or stored.budget
            entries, warnings = lay_out(
                stored, points, lambda row: given.with_row(row).spec(), "dry-run" if dry_run else "start", given.file
            )
            runner = Runner(stored, entries, parallel, console)
            paid = [entry.plan.traits.is_billed for entry in runner.accepted]
            within = f", within {money.dollars(stored.budget)}" if stored.budget and any(paid) else ""
            count = f"{len(entries)} run{'s' * (len(entries) != 1)}, {runner.parallel} at a time{within}"
            console.say(f"{'Dry run of the sweep' if dry_run else 'Sweep'} {name}: {count}")
            if not all(paid) and (stored.budget or any("budget" in point.values for point in points)):
                console.say("warning: a budget does not apply to rehearsals or Slurm runs, which cost no dollars.")
            for warning in warnings:
                console.say(str(warning))
            _refuse_budget(runner)
            if not (dry_run or yes or stored.budget):
                consent.ask(entry.plan for entry in runner.waiting if not entry.cap)
            more = {"max_cost": _list(runner, console)} if dry_run else _run(runner, console)
        if as_json:
            print(json.dumps({"name": name, "runs": [_as_json(entry) for entry in entries], **more}), file=out)
    is_good = (not entry.findings if dry_run else outcome(entry) == "completed" for entry in entries)
    return 0 if all(is_good) else 1


def _run(runner: Runner, console: Console) -> dict[str, Any]:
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
    if all(entry.findings and not entry.record for entry in entries):
        raise JobError(*dict.fromkeys(finding for entry in entries for finding in entry.findings))
    counts = collections.Counter(map(outcome, entries))
    costs = [each.run.cost_usd for each in _records(runner) if each.run.cost_usd is not None]
    spent = f"; {money.dollars(sum(costs))} spent" * bool(costs)
    console.say(f"{sweep.name}: {', '.join(f'{count} {what}' for what, count in counts.items())}{spent}")
    for entry in entries:
        if entry.record and entry.is_running:
            billed = ", and is billed" * entry.plan.traits.is_billed
            console.say(f"  {entry.row.run} goes on{billed}: `{entry.record.command('stop')}` stops it.")
    if not all(entry.is_done for entry in entries):
        console.say("  continue     run the same command again; it skips what is done")
    if counts["completed"] and not any(entry.is_running for entry in entries):
        for line in remarks.standings(rows.gather([sweep.name], console)):
            console.say(line)
    console.say(f"  compare      sm-launch report {shlex.quote(sweep.name)}")
    return {}


def _records(runner: Runner) -> list[Record]:
    return [records.load(row.run) for row in runner.sweep.earlier] + [e.record for e in runner.entries if e.record]


def _refuse_budget(runner: Runner) -> None:
    """Before it is stored, since it holds for later commands. A new sweep's must give each run some time."""
    if not (total := runner.sweep.budget):
        return
    records, plans = _records(runner), [entry.plan for entry in runner.waiting if entry.plan.traits.is_billed]
    for each in records:
        budget.refuse_unpriced(each)
    if not records and not all(budget.share(total, plan, plans) for plan in plans):
        raise budget.too_small(total, total, len(plans))


def _list(runner: Runner, console: Console) -> float | None:
    """Print the rows, and give the most that the sweep can cost, if that is known."""
    total = runner.sweep.budget
    for entry in runner.entries:
        state = entry.row.refusal or ("to resume" if entry.record and entry in runner.waiting else outcome(entry))
        console.say(f"  {entry.label}  ({'refused: ' * bool(entry.findings)}{state})")
    records = _records(runner)
    plans = [each.plan for each in records] + [entry.plan for entry in runner.accepted]
    paid = [plan for plan in plans if plan.traits.is_billed]
    if not all(plan.price for plan in paid):
        console.say("The ceiling is not known, since a price is not.")
        return None
    ceilings = [money.ceiling(entry.plan) or 0 for entry in runner.waiting if entry.plan.traits.is_billed]
    used = budget.committed(records)
    # A resumed job's time limit is worked out anew from the budget.
    resumes = any(entry.record and entry.plan.traits.is_billed for entry in runner.waiting)
    most = max(used, total if resumes else min(total, used + sum(ceilings))) if total else used + sum(ceilings)
    if paid:
        console.say(f"At most {money.dollars(most)} in all.")
    elif any(entry.goes_on for entry in runner.accepted):
        console.say("Runs on Slurm cost no dollars.")
    else:
        console.say("These are rehearsals, which cost nothing.")
    return most


def _as_json(entry: Entry) -> dict[str, Any]:
    unstarted: dict[str, Any] = {
        **{field.name: None for field in dataclasses.fields(Run)},
        "name": entry.row.run,
        "status": "Refused" if entry.findings else "NotStarted",
        "failure_reason": entry.row.refusal,
        "metrics": {},
    }
    return {**(dataclasses.asdict(entry.record.run) if entry.record else unstarted), "settings": entry.row.settings}
