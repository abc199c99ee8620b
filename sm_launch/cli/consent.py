"""Asking the person at the terminal before money is spent without a budget."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable

from sm_launch import costs
from sm_launch.console import Console
from sm_launch.describe_plans import describe_cost
from sm_launch.errors import refusal
from sm_launch.plan import Plan


def is_needed(plan: Plan) -> bool:
    """Whether the job is paid for and has no budget, and someone is there to answer."""
    return plan.traits.is_billed and not plan.budget and sys.stdin is not None and sys.stdin.isatty()


def ask(plans: Iterable[Plan]) -> None:
    """One question for all of the jobs that need it. Anything but yes is a refusal."""
    unbounded = [plan for plan in plans if is_needed(plan)]
    if not unbounded:
        return
    question = f"{_stakes(unbounded)}\nSubmit? [y/N]"
    Console().say(question)
    if not sys.stderr.isatty():
        # Otherwise the command would seem to hang, with its question in a file.
        with contextlib.suppress(OSError), open(os.ttyname(sys.stdin.fileno()), "w") as terminal:
            Console(terminal).say(question)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        fix = "Set a ceiling with --budget USD, or skip the question with --yes (make: BUDGET=... or YES=1)."
        raise refusal("the answer was not yes, so nothing was uploaded or submitted.", fix)


def _stakes(plans: list[Plan]) -> str:
    prices = dict.fromkeys(f"{plan.nodes} x {plan.instance}: {describe_cost(plan)}" for plan in plans)
    if len(plans) == 1:
        return f"This job has no budget. {next(iter(prices))}."
    ceilings = [costs.ceiling(plan) for plan in plans]
    total = "The ceiling is not known, since a price is not."
    if None not in ceilings:
        total = f"At most {costs.dollars(sum(filter(None, ceilings)))} in all."
    return "\n".join([f"These {len(plans)} jobs have no budget. Each costs:", *(f"  {p}" for p in prices), total])
