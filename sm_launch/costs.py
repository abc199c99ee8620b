"""The most that a job can cost, and the time limit that holds it to a budget. That is the cost of instances alone."""

from __future__ import annotations

import math

from sm_launch.catalog.prices import Price
from sm_launch.errors import refusal
from sm_launch.plan import Plan
from sm_launch.spec import MOST_RUN_SECONDS, JobSpec

# At the time limit SageMaker sends SIGTERM, and bills this long before it kills the job.
GRACE_SECONDS = 120


def cost(price: Price, nodes: int, seconds: float) -> float:
    return price.usd_per_hour * nodes * seconds / 3600


def ceiling(plan: Plan) -> float | None:
    """At the on-demand price, which spot never exceeds."""
    if not plan.price:
        return None
    after = _billed_after_limit(plan.sagemaker.keep_alive_period_in_seconds)
    return cost(plan.price, plan.nodes, plan.sagemaker.max_run + after)


def seconds_within(usd: float, price: Price, nodes: int, keep_alive: int | None) -> int:
    """The longest time limit that costs no more than that. It is below 1 if none does."""
    return min(math.floor(usd / cost(price, nodes, 1)) - _billed_after_limit(keep_alive), MOST_RUN_SECONDS)


def time_limit(spec: JobSpec, instance: str, nodes: int, price: Price | None, region: str | None) -> int:
    if spec.budget is None:
        return spec.max_run
    if price is None:
        raise refusal(
            f"the price of {instance}{f' in {region}' * bool(region)} is not known, so no budget can be kept.",
            "A submission or `check --online` asks AWS, given pricing:GetProducts. Or set max_run in place of budget.",
        )
    keep_alive = spec.keep_alive_period_in_seconds
    seconds = seconds_within(spec.budget, price, nodes, keep_alive)
    if seconds < 1:
        after = _billed_after_limit(keep_alive)
        raise refusal(
            f"a budget of {dollars(spec.budget)} leaves no time to train{spec._where('budget')}: the {after} s that "
            f"can be billed after the time limit cost {dollars(cost(price, nodes, after))}.",
            "Raise it, or choose a cheaper instance.",
        )
    if "max_run" in spec.model_fields_set:
        return min(seconds, spec.max_run)
    return min(seconds, spec.max_wait or seconds)


def dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 0.1 or not amount else f"${amount:.2g}"


def _billed_after_limit(keep_alive: int | None) -> int:
    return GRACE_SECONDS + (keep_alive or 0)
