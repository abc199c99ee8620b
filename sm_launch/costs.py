"""The most that a job can cost, and the time limit that holds it to a budget. That is the cost of instances alone."""

import math
from collections.abc import Iterable

from sm_launch.catalog.prices import Price
from sm_launch.entry_points.host.job_state import GRACE_SECONDS
from sm_launch.plan import Plan

# An account's default quota for one job's run time.
QUOTA_SECONDS = 432_000
# SageMaker packs the model with gzip, which gains little on weights and is slow.
PACKED_BYTES_A_SECOND = 25e6
# A job stops a little before its limit, to save.
STOPPING_SECONDS = 120
_UNKNOWN_MODEL_BYTES = 6e9
_LEAST_UPLOAD_SECONDS = 60


def cost(price: Price, nodes: int, seconds: float) -> float:
    return price.usd_per_hour * nodes * seconds / 3600


def ceiling(plan: Plan) -> float | None:
    """At the on-demand price, which spot never exceeds."""
    plan = plan.dearest
    if not plan.price:
        return None
    return cost(plan.price, plan.nodes, plan.sagemaker.max_run + billed_after_limit(plan))


def of_run(plan: Plan, price: Price, seconds: float) -> float:
    """Of a job that takes that long, with the warm pool that it leaves."""
    return cost(price, plan.nodes, seconds + (plan.sagemaker.keep_alive_period_in_seconds or 0))


def seconds_within(usd: float, price: Price, plan: Plan) -> int:
    """The longest time limit that costs no more than that. It is below 1 if none does."""
    # A longer max_run says that the account's quota has been raised.
    longest = max(QUOTA_SECONDS, plan.sagemaker.max_run)
    return min(math.floor(usd / cost(price, plan.nodes, 1)) - billed_after_limit(plan), longest)


def budget_for(plans: Iterable[Plan], seconds: float) -> float:
    """A round sum whose time limits let each of the jobs run that long."""
    dearest = (plan.dearest for plan in plans)
    usd = sum(cost(p.price, p.nodes, seconds + STOPPING_SECONDS + billed_after_limit(p)) for p in dearest if p.price)
    return math.ceil(usd) if usd > 10 else math.ceil(usd * 10) / 10


def dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 0.1 or not amount else f"${amount:.2g}"


def upload_seconds(parameters: int | None) -> int:
    size = 4 * parameters if parameters else _UNKNOWN_MODEL_BYTES
    return _LEAST_UPLOAD_SECONDS + math.ceil(size / PACKED_BYTES_A_SECOND)


def billed_after_limit(plan: Plan) -> int:
    return GRACE_SECONDS + plan.upload_seconds + (plan.sagemaker.keep_alive_period_in_seconds or 0)
