"""Runs, as people read them."""

import re
import shlex
import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from sm_launch.costs import dollars
from sm_launch.describe_plans import MOST_SHOWN, table
from sm_launch.entry_points.shared import model_files
from sm_launch.entry_points.shared.wording import duration as duration
from sm_launch.entry_points.shared.wording import plural
from sm_launch.redaction import scrub
from sm_launch.runs.finished_trials import Score, Trial, in_folders
from sm_launch.runs.holdings import Holding
from sm_launch.runs.records import Record
from sm_launch.runs.status import Run, has_remedy, left_a_model

_MOST_TRIALS_SHOWN = 10
_VERDICTS = {
    "resumed": "resumed: it read its checkpoint, and did not say of which step",
    "started_again": "started again from nothing",
    "not_interrupted": "none: the job was over before that time",
    "unknown": "its checkpoints were kept, and it was not seen whether it read them",
}


def describe_run(record: Record, more: Sequence[tuple[str, str]] = ()) -> str:
    """``more`` has rows for the end of the table."""
    run, metrics = record.run, dict(record.run.metrics)
    if run.status == "InProgress":
        rows = [("stage", run.stage or "")]
        # A record's own metrics are an earlier attempt's, and never have this one.
        if last_step := metrics.pop("max_steps", None):
            rows.append(("progress", f"step {metrics.pop('global_step', 0):,} of {last_step:,}"))
            rows += [("time left", _time_left(record, metrics.pop("seconds_left", None))), _metrics(metrics)]
        rows += [*_money(record), ("follow", record.command("logs -f")), ("stop", record.command("stop"))]
        if record.plan.trials:
            rows.append(("trials", f"{len(record.plan.trials.seeds)}; `{record.command('report')}` has those finished"))
        return f"InProgress: {run.name}\n" + table([*rows, ("model", f"will be at {run.model_dir}"), *more])
    rows = [("reason", run.failure_reason or "")]
    if all(isinstance(metrics.get(key), float) for key in ("eval_loss_before", "eval_loss")):
        rows.append(
            ("eval loss", f"{metrics.pop('eval_loss_before'):.4f} before, {metrics.pop('eval_loss'):.4f} after")
        )
    rows += [_metrics(metrics), *_trials(record)]
    if seen := run.interruption:
        rows.append(("reclaim", f"resumed from step {seen.step}" if seen.step else _VERDICTS[seen.verdict]))
    rows += [("time", "" if run.seconds is None else duration(run.seconds)), *_money(record)]
    if run.status == "Failed":
        rows += _after_failure(record)
    if run.lacks_model:
        rows.append(("model", "none: the script saved no model. Have it save one in $SM_MODEL_DIR."))
    elif run.status == "Completed":
        rows.append(("model", "" if record.plan.is_throughput_run else run.model_dir))
    elif record.diverged:
        # Resuming would take the same steps to the same end.
        rows.append(("model", f"{run.model_dir} (the best before the loss diverged)"))
    elif not _all_trials_diverged(record):
        if run.status == "Stopped" and _has_model(record):
            rows.append(("model", f"{run.model_dir} (as far as it was trained)"))
        rows.append(("continue", "" if record.jobs.is_cleaned else record.command("resume")))
    rows.append(("output", run.output_dir))
    if record.jobs.is_cleaned:
        rows.append(("cleaned", f"`{record.command('clean')}` shows what is left"))
    return f"{run.status}: {run.name}\n" + table([*rows, *more])


def describe_all(records: list[Record]) -> str:
    if not records:
        return "There are no runs yet. Start one with `sm-launch train`."
    rows = [("NAME", "STATUS", "BACKEND", "INSTANCE", "CREATED", "BILLED", "COST")]
    for record in records:
        run = record.run
        billed = "" if run.billed_seconds is None else duration(run.billed_seconds)
        cost = "" if run.cost_usd is None else dollars(run.cost_usd)
        instances = _instances(record) if record.plan.traits.is_billed else ""
        rows.append((run.name, run.status, run.backend, instances, _created(run), billed, cost))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def describe_holdings(holdings: list[Holding], fate: str) -> str:
    """``fate`` is said of those that have no reason to stay."""
    rows = []
    for each in sorted(holdings, key=lambda each: bool(each.kept)):
        size = f"{sum(each.files.values()) / 1e6:,.1f} MB in {plural(len(each.files), 'file')}"
        why = f" ({each.kept})" if each.kept else ""
        rows.append(("kept" if each.kept else fate, f"{each.kind}, {size}: {each.place}{why}"))
    return table(rows) if rows else "The run keeps nothing but its record."


def _metrics(metrics: dict[str, object]) -> tuple[str, str]:
    shown = (f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}" for key, value in metrics.items())
    return "metrics", " ".join(shown)[:MOST_SHOWN]


def _time_left(record: Record, seconds: int | None) -> str:
    if seconds is None:
        return ""
    text, began = f"about {duration(seconds)} of training", record.jobs.billed_since
    if began and record.request and not record.plan.may_restart:
        allowed = max(began + record.request["StoppingCondition"]["MaxRuntimeInSeconds"] - time.time(), 0)
        if allowed < seconds:
            text += f", but its time limit comes in {duration(allowed)}; `{record.command('resume')}` then goes on"
    return text


def _has_model(record: Record) -> bool:
    if record.plan.traits.keeps_files_in_s3:
        return left_a_model(record.run.failure_reason or "")
    saved = model_files.in_folder(Path(record.run.model_dir))
    return bool(saved) and not model_files.fault(saved, is_finished=False)


def _all_trials_diverged(record: Record) -> bool:
    planned, diverged = record.plan.trials, sum(each.status == "diverged" for each in record.run.trials)
    return planned is not None and diverged == len(planned.seeds)


def _trials(record: Record) -> list[tuple[str, str]]:
    planned, finished, place = record.plan.trials, record.run.trials, record.run.output_dir
    if not planned:
        return []
    # A run that was killed outright has gathered nothing.
    kept = [] if record.plan.traits.keeps_files_in_s3 else in_folders(record.plan, record.run.checkpoint_dir)
    if len(kept) > len(finished):
        finished, place = kept, record.run.checkpoint_dir
    rows = [(f"trial {each.trial}", f"seed {each.seed}: {_result(each)}") for each in finished[-_MOST_TRIALS_SHOWN:]]
    summary = Score(finished, planned.seeds).summary() if len(planned.seeds) > 1 else ""
    logs = f"{planned.stamp}_<n>.log in {place}"
    return [*rows, ("trials", summary), ("trial logs", logs), ("report", record.command("report"))]


def _result(trial: Trial) -> str:
    if trial.status == "reached":
        seconds = "" if trial.time_to_target is None else f" in {trial.time_to_target:,.1f} s"
        samples = "" if trial.samples_to_target is None else f" after {trial.samples_to_target:,.0f} samples"
        said = f"reached the target{seconds}{samples}"
    elif trial.is_miss:
        said = "missed the target" if trial.status == "missed" else "diverged"
    else:
        said = f"{trial.throughput:,.1f} samples/s" if trial.throughput else f"{trial.seconds:,.1f} s"
    return f"{said} (resumed, so not timed)" if trial.resumed else said


def _after_failure(record: Record) -> list[tuple[str, str]]:
    plan, reason = record.plan, record.run.failure_reason or ""
    command = scrub(shlex.join(["python", plan.script, *plan.arguments]), plan.environment, plan.options)
    shown = command if len(command) <= MOST_SHOWN else f"{command[:MOST_SHOWN]} ..."
    rows = [("command", shown), ("log", record.command("logs"))]
    if has_remedy(reason):
        return rows
    if named := [name for name in dict.fromkeys(re.findall(r"--([\w-]+)", reason)) if name in plan.options]:
        return [*rows, ("to change", f"give another value with --hp {named[0]}=VALUE, and train again")]
    what = "option or the data" if plan.task else "line or the option"
    rows.append(("to change", f"if the reason names the {what} at fault, mend that and train again"))
    return rows


def _money(record: Record) -> list[tuple[str, str]]:
    run, plan, is_going = record.run, record.ran_as, record.run.status == "InProgress"
    jobs = len(record.jobs.bills) + bool(is_going and record.jobs.billed_since)
    if run.billed_seconds is None:
        return []
    over = f", over {jobs} jobs" if jobs > 1 else ""
    warm = ", and a warm pool is still being billed" if record.jobs.is_still_warm else ""
    rows = [("billed", f"{duration(run.billed_seconds)} on {_instances(record)}{over}{warm}")]
    if plan.price and run.cost_usd is not None:
        rate = f"at {dollars(plan.price.usd_per_hour)} an instance-hour"
        if any(bill.instance != record.jobs.instance for bill in record.jobs.bills.values()):
            rate = "each job at the price of its own instance type"
        elif plan.sagemaker.training_plan:
            rate += " on demand, which the training plan has paid for ahead"
        elif is_going and plan.sagemaker.use_spot_instances:
            rate += ", before spot's discount"
        rows.append(("cost", f"{dollars(run.cost_usd)}{' so far' if is_going else ''}, {rate}"))
    if run.spot_savings_percent is not None:
        amount = "" if run.spot_savings_usd is None else f" ({dollars(run.spot_savings_usd)})"
        rows.append(("spot saved", f"{run.spot_savings_percent:g}%{amount}"))
    return rows


def _instances(record: Record) -> str:
    given = [record.ran_as] if record.jobs.instance else record.plan.choices
    return " or ".join(f"{each.nodes} x {each.instance}" for each in given)


def _created(run: Run) -> str:
    return datetime.fromisoformat(run.created).astimezone().strftime("%Y-%m-%d %H:%M") if run.created else ""
