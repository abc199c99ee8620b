"""What needs the user's consent: spending money without a budget, sending a token again, and removing files."""

import contextlib
import os
import sys
from collections.abc import Iterable

from sm_launch import control, costs
from sm_launch.console import Console
from sm_launch.describe_plans import describe_cost
from sm_launch.describe_runs import describe_holdings
from sm_launch.errors import refusal
from sm_launch.plan import Plan
from sm_launch.redaction import HIDDEN, secrets_in
from sm_launch.runs.holdings import Holding
from sm_launch.runs.records import Record
from sm_launch.sweeps import sweep_record


def _is_needed(plan: Plan) -> bool:
    """Whether the job is paid for and has no budget, and someone is there to answer."""
    return plan.traits.is_billed and not plan.budget and sys.stdin is not None and sys.stdin.isatty()


def ask(plans: Iterable[Plan]) -> None:
    """One question for all of the jobs that need it. Anything but yes is a refusal."""
    unbounded = [plan for plan in plans if _is_needed(plan)]
    if not unbounded:
        return
    if not _is_yes(f"{_stakes(unbounded)}\nSubmit? [y/N]"):
        fix = "Set a ceiling with --budget USD, or skip the question with --yes (make: BUDGET=... or YES=1)."
        raise refusal("the answer was not yes, so nothing was uploaded or submitted.", fix)


def ask_to_clean(holdings: list[Holding], console: Console) -> None:
    console.say(describe_holdings(holdings, "to remove"))
    if not (sys.stdin and sys.stdin.isatty() and _is_yes("The run cannot be resumed afterwards. Remove? [y/N]")):
        raise refusal("nothing was removed, since nobody said yes.", "To remove it unasked, add --yes.")


def _is_yes(question: str) -> bool:
    Console().say(question)
    if not sys.stderr.isatty():
        # Otherwise the command would seem to hang, with its question in a file.
        with contextlib.suppress(OSError), open(os.ttyname(sys.stdin.fileno()), "w") as terminal:
            Console(terminal).say(question)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def refuse_to_send_tokens(record: Record) -> None:
    """A new job takes the hidden variables from this shell, which may hold a newer token than the run had."""
    plan = record.plan
    if not plan.traits.fetches_secrets or record.run.status == "Completed" or "secrets" in plan.skip_checks:
        return
    hidden = [name for name, value in plan.environment.items() if value == HIDDEN and name in os.environ]
    if names := [name for name in hidden if any(secrets_in(name, os.environ[name]))]:
        raise refusal(
            f"resuming would put {', '.join(names)} into the request, for anyone who may describe the job to read.",
            "Start a new run with --secret KEY=SECRET_ID and this run's checkpoint_s3_uri, or insist with "
            f"`{record.command('resume')} --skip-check secrets`.",
        )


def ask_to_resume(record: Record) -> None:
    if record.jobs.budget or not _is_needed(record.plan):
        return
    sweep = sweep_record.of_run(record.run.name)
    # A run that is going or done is refused anyway, with its own reason.
    if not (sweep and sweep.budget) and control.current(record.run.name).run.status in ("Failed", "Stopped"):
        ask([record.plan])


def _stakes(plans: list[Plan]) -> str:
    prices = dict.fromkeys(f"{plan.dearest.nodes} x {plan.dearest.instance}: {describe_cost(plan)}" for plan in plans)
    if len(plans) == 1:
        return f"This job has no budget. {next(iter(prices))}."
    ceilings = [costs.ceiling(plan) for plan in plans]
    total = "The ceiling is not known, since a price is not."
    if None not in ceilings:
        total = f"At most {costs.dollars(sum(filter(None, ceilings)))} in all."
    return "\n".join([f"These {len(plans)} jobs have no budget. Each costs:", *(f"  {p}" for p in prices), total])
