"""What a run's jobs have cost, and the time that its budget leaves for the next."""

from __future__ import annotations

from typing import Any

from sm_launch import costs
from sm_launch.errors import refusal
from sm_launch.runs.records import Record
from sm_launch.runs.status import Bill


def bill_of(job: dict[str, Any]) -> Bill:
    start, end = job.get("TrainingStartTime"), job.get("TrainingEndTime")
    trained = job.get("TrainingTimeInSeconds", round((end - start).total_seconds()) if start and end else 0)
    pool = job.get("WarmPoolStatus", {})
    return Bill(
        billed=job.get("BillableTimeInSeconds", trained),
        trained=trained,
        warm_pool=pool.get("ResourceRetainedBillableTimeInSeconds", 0),
        still_warm=pool.get("Status") in ("Available", "InUse"),
    )


def totals(record: Record) -> dict[str, Any]:
    """The fields of ``Run`` that tell of money and time."""
    bills, price, nodes = record.jobs.bills.values(), record.plan.price, record.plan.nodes
    if not bills:
        return {}
    seconds = sum(bill.billed + bill.warm_pool for bill in bills)
    found: dict[str, Any] = {"billed_seconds": seconds}
    found["cost_usd"] = round(costs.cost(price, nodes, seconds), 4) if price else None
    trained = sum(bill.trained for bill in bills)
    found["seconds"] = float(trained)
    if record.plan.sagemaker.use_spot_instances and trained:
        saved = max(trained - sum(bill.billed for bill in bills), 0)
        found["spot_savings_percent"] = round(100 * saved / trained, 1)
        found["spot_savings_usd"] = round(costs.cost(price, nodes, saved), 4) if price else None
    return found


def next_limits(record: Record, budget: float) -> dict[str, int]:
    """The time limits that keep all of the run's jobs together within the budget."""
    plan, price = record.plan, record.plan.price
    if not price:
        message = f"the price of {plan.instance} was not known when the run began, so no budget can be kept."
        raise refusal(message, "Resume without --budget.")
    keep_alive = plan.sagemaker.keep_alive_period_in_seconds or 0
    spent = costs.cost(price, plan.nodes, record.seconds_spent)
    seconds = costs.seconds_within(budget - spent, price, plan.nodes, keep_alive)
    if seconds < 1:
        raise refusal(
            f"the run {record.run.name} has spent {costs.dollars(spent)} of its budget of {costs.dollars(budget)}, "
            "which leaves no time to train.",
            f"Give a larger total for all of its jobs: {record.command('resume')} --budget USD",
        )
    first_run, first_wait = plan.sagemaker.max_run, plan.sagemaker.max_wait
    # A limit below the one that the first budget allowed is the user's own, and so is a wait that is not the default.
    if plan.budget is None or first_run < costs.seconds_within(plan.budget, price, plan.nodes, keep_alive):
        seconds = min(seconds, first_run)
    if not first_wait:
        return {"MaxRuntimeInSeconds": seconds}
    wait = max(first_wait, 2 * seconds) if first_wait == 2 * first_run else first_wait
    return {"MaxRuntimeInSeconds": min(seconds, wait), "MaxWaitTimeInSeconds": wait}
