"""What a run's jobs have cost, each at the price of the instances that SageMaker gave it."""

import time
from collections.abc import Iterable

from sm_launch import costs
from sm_launch.plan import Plan
from sm_launch.runs.records import Record
from sm_launch.runs.status import Bill


def spent(record: Record) -> float:
    """What counts against a budget, of the finished jobs. A pool that is still warm counts in full."""
    keep_alive, bills = record.plan.sagemaker.keep_alive_period_in_seconds or 0, record.jobs.bills.values()
    seconds = ((each, each.billed + (keep_alive if each.still_warm else each.warm_pool)) for each in bills)
    return _usd(record.plan, seconds) or 0.0


def totals(record: Record) -> dict[str, float | None]:
    """The fields of ``Run`` that tell of money and time, once its job has ended."""
    plan, bills = record.plan, record.jobs.bills.values()
    if not bills:
        return {}
    seconds, cost = _billed(plan, list(bills))
    trained = sum(bill.trained for bill in bills)
    found = {"billed_seconds": seconds, "cost_usd": cost, "seconds": float(trained)}
    if plan.sagemaker.use_spot_instances and trained:
        saved = max(trained - sum(bill.billed for bill in bills), 0)
        found["spot_savings_percent"] = round(100 * saved / trained, 1)
        found["spot_savings_usd"] = round(costs.cost(plan.price, plan.nodes, saved), 4) if plan.price else None
    return found


def so_far(record: Record) -> tuple[int | None, float | None]:
    """The seconds and the cost of a run that is going. Spot's discount is known only at the end."""
    jobs, bills = record.jobs, list(record.jobs.bills.values())
    if jobs.billed_since is not None:
        bills.append(Bill(billed=max(round(time.time() - jobs.billed_since), 0), instance=jobs.instance))
    return _billed(record.plan, bills) if bills else (None, None)


def _billed(plan: Plan, bills: list[Bill]) -> tuple[int, float | None]:
    seconds = [bill.billed + bill.warm_pool for bill in bills]
    cost = _usd(plan, zip(bills, seconds, strict=True))
    return sum(seconds), cost and round(cost, 4)


def _usd(plan: Plan, times: Iterable[tuple[Bill, int]]) -> float | None:
    total = 0.0
    for bill, seconds in times:
        given = plan.on(bill.instance)
        if not given.price:
            return None
        total += costs.cost(given.price, given.nodes, seconds)
    return total
