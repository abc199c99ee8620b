"""``--trials``: how many, each one's seed, and how that reaches the script."""

import hashlib
import itertools
import re

from sm_launch.analysis.trace import trace
from sm_launch.errors import refusal
from sm_launch.plan import Plan, Trials
from sm_launch.planning.survey import Survey
from sm_launch.spec import JobSpec

_SEED_OPTIONS = ("seed", "random_seed", "random-seed", "manual_seed", "manual-seed")
_SEED_VARIABLE = "SM_LAUNCH_SEED"
# NumPy takes no seed past this.
_MOST_SEED = 2**32 - 1


def apply(plan: Plan, spec: JobSpec, survey: Survey) -> Plan:
    asked = None if spec.throughput_run and spec._is_from_preset("trials") else spec.trials
    if not (asked or spec.clear_caches):
        return plan
    if plan.smddp:
        key, off = ("trials", "null") if asked else ("clear_caches", "false")
        raise refusal(
            f"{key}{spec._where(key)} cannot go with SMDDP, whose workers AWS's own runner starts, and only once.",
            f"Drop --smddp, or add --set {key}={off}.",
        )
    option = _seed_option(plan, survey)
    seeds = _seeds(_first_seed(plan, spec, option, survey.stamp), asked or 1)
    trials = Trials(stamp=survey.stamp, seeds=seeds, seed_option=option, clears_caches=spec.clear_caches)
    # The checks, and the plan's arguments, are those of the first trial.
    options = {option: str(seeds[0])} if option else {}
    return plan.model_copy(update={"trials": trials}).adding(options=options, notes=_notes(plan, trials))


def _seed_option(plan: Plan, survey: Survey) -> str | None:
    if given := [key for key in _SEED_OPTIONS if plan.options.get(key) is not None]:
        return given[0]
    if plan.task or survey.facts.parses_training_arguments:
        return "seed"
    readings = trace(survey.program) if survey.program else []
    flags = {flag for each in readings for option in each.parser.options if option.nargs != 0 for flag in option.flags}
    return next((key for key in _SEED_OPTIONS if {f"--{key}", f"-{key}"} & flags), None)


def _first_seed(plan: Plan, spec: JobSpec, option: str | None, stamp: str) -> int:
    key, given = f"hyperparameters.{option}", plan.options.get(option or "")
    if given is None:
        key, given = f"environment.{_SEED_VARIABLE}", plan.environment.get(_SEED_VARIABLE)
    if given is None:
        return _derived(stamp)
    if not (isinstance(given, str) and re.fullmatch(r"[0-9]{1,10}", given) and int(given) <= _MOST_SEED):
        raise refusal(
            f"the trials' seeds cannot follow from {key.partition('.')[2]}={str(given)[:80]}{spec._where(key)}.",
            f"Give a whole number from 0 to {_MOST_SEED}, or leave it out.",
        )
    return int(given)


def _seeds(first: int, count: int) -> tuple[int, ...]:
    """Not consecutive, since many scripts add the rank to the seed."""
    seeds, draws = {first: None}, itertools.count()
    while len(seeds) < count:
        seeds[_derived(f"{first}:{next(draws)}")] = None
    return tuple(seeds)


def _derived(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:4], "big") % 10**9


def _notes(plan: Plan, trials: Trials) -> list[str]:
    count, option = len(trials.seeds), trials.seed_option
    seeds = ", ".join(map(str, trials.seeds[:5])) + (", ..." if count > 5 else "")
    what = f"{count} trials run in turn, with the seeds" if count > 1 else "1 trial runs, with the seed"
    again = f"--hp {option}" if option else f"--env {_SEED_VARIABLE}"
    notes = [f"{what} {seeds} (to repeat: {again}={trials.seeds[0]}), and logs named {trials.stamp}_<n>.log."]
    if not option:
        notes.append(f"No seed option was found in {plan.script}, so only ${_SEED_VARIABLE} differs between trials.")
    if trials.clears_caches:
        where = "This machine's" if plan.traits.is_rehearsal else "Each host's"
        notes.append(f"{where} page caches are dropped before each trial, which takes root or `sudo -n`.")
    if count > 1 and plan.instance:
        notes.append("The time limit, and so any budget, is for all trials together.")
    return notes
