"""A sweep's budget. Each job gets its share as a time limit, so SageMaker keeps to the total with no one watching."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from sm_launch import control, costs
from sm_launch.entry_points.shared.wording import plural
from sm_launch.errors import Finding, JobError, refusal
from sm_launch.plan import Plan
from sm_launch.runs import bills, records
from sm_launch.runs.records import Record
from sm_launch.sweeps.sweep_record import Sweep


def spent(record: Record) -> float:
    if any(bill.billed for bill in record.jobs.bills.values()):
        refuse_unpriced(record)
    return bills.spent(record)


def committed(records: Iterable[Record]) -> float:
    """What has been spent, and the ceiling of each job that is running or may be."""
    total = 0.0
    for record in records:
        total += spent(record)
        if record.request and (record.run.status == "InProgress" or not record.jobs.confirmed):
            limit = record.request["StoppingCondition"]["MaxRuntimeInSeconds"]
            total += _cost(record, limit + costs.billed_after_limit(record.plan))
    return total


def used_by_others(sweep: Sweep, run: str) -> float:
    return committed(_latest(row.run) for row in sweep.started if row.run != run)


def share(left: float, plan: Plan, waiting: Sequence[Plan]) -> float | None:
    """The part of what is left that gives all waiting runs the same time. None if that is no time at all."""
    plan, waiting = plan.dearest, [each.dearest for each in waiting]
    rates = sum(costs.cost(each.price, each.nodes, 1) for each in waiting if each.price and each.traits.is_billed)
    if not (plan.price and rates):
        return None
    usd = left * costs.cost(plan.price, plan.nodes, 1) / rates
    return usd if costs.seconds_within(usd, plan.price, plan) >= 1 else None


def shortfall(total: float, plans: Sequence[Plan]) -> Iterator[Finding]:
    """A warning if the shares, which give all runs the same time, are too short for the longest."""
    ends = [each.seconds[1] for plan in plans for each in plan.forecasts if each.seconds]
    if ends and (enough := costs.budget_for(plans, max(ends))) > total:
        message = f"the budget of {costs.dollars(total)}, shared by {plural(len(plans), 'run')}, may end some early."
        if not any("forecast" in plan.skip_checks for plan in plans):
            yield Finding("warning", message, f"To let all finish, give --budget {enough}.", "forecast")


def too_small(left: float, total: float, count: int) -> JobError:
    amount = f"{costs.dollars(max(left, 0))} that is left of the " if left != total else ""
    message = f"the {amount}budget of {costs.dollars(total)} gives {plural(count, 'run')} no time to train."
    return refusal(message, "Run the sweep with a larger --budget, or with fewer rows.")


def refuse_unpriced(record: Record) -> None:
    if record.plan.traits.is_billed and not record.plan.dearest.price:
        message = f"the price of the run {record.run.name} is not known, so no budget can be kept."
        raise refusal(message, "Leave out --budget, or start another sweep with --name.")


def _cost(record: Record, seconds: float) -> float:
    refuse_unpriced(record)
    plan = record.ran_as
    return costs.cost(plan.price, plan.nodes, seconds) if plan.price else 0.0


def _latest(name: str) -> Record:
    # Where AWS cannot be asked, the stored record is used, which can only overstate the cost.
    with contextlib.suppress(JobError):
        return control.current(name)
    return records.load(name)
