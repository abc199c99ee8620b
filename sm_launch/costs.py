"""The most that a job can cost, and the time limit that holds it to a budget. That is the cost of instances alone."""

import math

from sm_launch.catalog.prices import Price
from sm_launch.plan import Plan
from sm_launch.spec import MOST_RUN_SECONDS

# At the time limit SageMaker sends SIGTERM, and bills this long before it kills the job.
GRACE_SECONDS = 120


def cost(price: Price, nodes: int, seconds: float) -> float:
    return price.usd_per_hour * nodes * seconds / 3600


def ceiling(plan: Plan) -> float | None:
    """At the on-demand price, which spot never exceeds."""
    if not plan.price:
        return None
    after = billed_after_limit(plan.sagemaker.keep_alive_period_in_seconds)
    return cost(plan.price, plan.nodes, plan.sagemaker.max_run + after)


def seconds_within(usd: float, price: Price, nodes: int, keep_alive: int | None) -> int:
    """The longest time limit that costs no more than that. It is below 1 if none does."""
    return min(math.floor(usd / cost(price, nodes, 1)) - billed_after_limit(keep_alive), MOST_RUN_SECONDS)


def dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 0.1 or not amount else f"${amount:.2g}"


def billed_after_limit(keep_alive: int | None) -> int:
    return GRACE_SECONDS + (keep_alive or 0)
