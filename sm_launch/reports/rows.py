"""A row for each run of the sweeps and runs that were named."""

import shlex
from dataclasses import dataclass, field

from sm_launch.backends import Unreachable, backend_of
from sm_launch.console import Console
from sm_launch.errors import JobError, refusal, suggestion
from sm_launch.home import home
from sm_launch.plan import Plan
from sm_launch.redaction import scrub
from sm_launch.reports import comparison
from sm_launch.reports.measures import Measures, Metric, finished_trials, from_metrics, measure
from sm_launch.runs import records
from sm_launch.runs.finished_trials import Score
from sm_launch.runs.records import Record
from sm_launch.runs.status import is_out_of_memory
from sm_launch.sweeps import sweep_record

# Variables that follow from the other settings.
_DERIVED = "SM_LAUNCH_SPOT", "SM_LAUNCH_AUTO_CHECKPOINTS", "GPU_NUM_DEVICES"


@dataclass
class Row:
    run: str
    settings: dict[str, str]
    status: str
    # Why it has no result, or not a whole one.
    reason: str | None = None
    seconds: float | None = None
    cost_usd: float | None = None
    measures: Measures = field(default_factory=Measures)
    marks: list[str] = field(default_factory=list)
    plan: Plan | None = None
    score: Score | None = None
    # What it is judged by: the metric of the ranking, or else its task's own.
    metric: Metric | None = None
    rank: int | None = None
    # Why it could not be ranked with the others.
    obstacle: str | None = None
    # Whether it was asked for by its own name, and not only by its sweep's.
    is_named: bool = False

    @property
    def result(self) -> float | None:
        return self.measures.scores.get(self.metric) if self.metric else None


def gather(names: list[str], console: Console) -> list[Row]:
    """The rows, each with the settings in which any two differ."""
    wanted: dict[str, sweep_record.Row] = {}
    for name in names:
        if sweep_record.exists(name):
            wanted.update({row.run: row for row in sweep_record.load(name).rows})
        elif name in records.all_names():
            wanted.setdefault(name, sweep_record.Row(run=name, settings={}))
        else:
            known = [*(path.name for path in home().glob("sweeps/*")), *records.all_names()]
            fix = suggestion(name, known, "`sm-launch runs` lists the runs.")
            raise refusal(f"there is no sweep or run named {name} in {home()}.", fix)
    unreachable: set[str | None] = set()
    rows = [_row(each, unreachable, console) for each in wanted.values()]
    swept = dict.fromkeys(key for row in rows for key in row.settings)
    keys = dict(swept)
    planned = [_settings(row.plan) if row.plan else {} for row in rows]
    # Within a sweep, whatever else differs follows from what the sweep sets.
    if len(set(names)) > 1:
        keys.update(dict.fromkeys(key for settings in planned for key in settings))
    for row, settings in zip(rows, planned, strict=True):
        row.settings = {key: row.settings.get(key, settings.get(key, "")) for key in keys}
    # A run that has not started has only the settings that its sweep gives it.
    differing = [key for key in keys if len({row.settings[key] for row in rows if row.plan or key in swept}) > 1]
    for row in rows:
        row.settings, row.is_named = {key: row.settings[key] for key in differing}, row.run in names
        if row.plan and row.measures.scores:
            row.metric = comparison.metric_for(_scored([row]))
    if len(rows) > 1:
        _rank(rows)
        _mark_cheapest([row for row in rows if row.status == "Completed"])
    return rows


def _row(wanted: sweep_record.Row, unreachable: set[str | None], console: Console) -> Row:
    name, settings = wanted.run, dict(wanted.settings)
    if not wanted.has_run:
        return Row(name, settings, "Refused" if wanted.refusal else "Not started", wanted.refusal)
    try:
        record = records.load(name)
    except JobError as error:
        return Row(name, settings, "Unreadable", str(error))
    measures, finished, remote = None, None, record.plan.traits.keeps_files_in_s3
    try:
        if not (remote and record.plan.region in unreachable):
            backend_of(record.plan).refresh(record)
            finished = finished_trials(record)
            measures = None if record.run.status == "InProgress" else measure(record, console)
    except (JobError, OSError) as error:
        console.say(f"warning: {str(error).removeprefix('error: ')} The report has what was last recorded.")
        unreachable.update([record.plan.region] if isinstance(error, Unreachable) else [])
    run, plan = record.run, record.ran_as if record.jobs.instance else record.plan
    score = Score(finished or run.trials, plan.trials.seeds) if plan.trials else None
    if run.status == "InProgress":
        # Its numbers are those of an earlier attempt.
        return Row(name, settings, "In progress", run.stage, plan=plan, score=score)
    measures = measures or from_metrics(record)
    seconds = run.seconds
    if seconds is None and record.jobs.bills:
        seconds = sum(bill.trained for bill in record.jobs.bills.values())
    status = _status(record, measures)
    return Row(name, settings, status, run.failure_reason, seconds, run.cost_usd, measures, plan=plan, score=score)


def _status(record: Record, measures: Measures) -> str:
    if record.run.status == "Failed" and is_out_of_memory(record.run.failure_reason or ""):
        return "OOM"
    return "Diverged" if measures.diverged and not record.plan.trials else record.run.status


def _settings(plan: Plan) -> dict[str, str]:
    nodes, procs = plan.running_size
    job = {
        "backend": plan.backend,
        "task": plan.task,
        "script": None if plan.task else f"{plan.source_dir}/{plan.script}",
        "instance": plan.instance,
        "nodes": nodes,
        "procs": procs,
        "smtc": plan.launcher == "smtc",
        "compile": plan.compile,
        "smddp": plan.smddp,
        "trials": len(plan.trials.seeds) if plan.trials else None,
        "zero": plan.zero,
        "offload": plan.offload,
        "spot": plan.sagemaker.use_spot_instances,
    }
    settings = {key: shlex.join(text) if isinstance(text, tuple) else text or "" for key, text in plan.options.items()}
    settings |= {key: str(v).lower() if isinstance(v, bool) else str(v) for key, v in job.items() if v is not None}
    settings |= {f"data.{name}": place for name, place in plan.channels.items()}
    settings |= {f"environment.{name}": value for name, value in plan.environment.items() if name not in _DERIVED}
    # A report is made to be passed on.
    return {key: scrub(text, plan.environment, plan.options) for key, text in settings.items()}


def _scored(rows: list[Row]) -> list[comparison.Scored]:
    return [comparison.Scored(row.plan, row.measures) for row in rows if row.plan]


def _rank(rows: list[Row]) -> None:
    completed = [row for row in rows if row.metric and row.status == "Completed"]
    # A run that diverged has a result if it had learnt something by then.
    rescued = [row for row in rows if row.metric and row.status == "Diverged" and row.measures.best_epoch]
    ranked = completed or rescued
    if not ranked:
        return
    if obstacle := comparison.obstacle(_scored(ranked)):
        for row in ranked:
            row.obstacle = obstacle
        return
    if completed:
        ranked = completed + [row for row in rescued if not comparison.obstacle(_scored([*completed, row]))]
    metric = comparison.metric_for(_scored(ranked))
    sign = 1 if metric == "loss" else -1
    badness = [sign * row.measures.scores[metric] for row in ranked]
    for row, own in zip(ranked, badness, strict=True):
        row.metric, row.rank = metric, 1 + sum(other < own for other in badness)
        if row.rank == 1:
            row.marks.append("best")


def _mark_cheapest(completed: list[Row]) -> None:
    """Where no run has a cost, the fastest is marked instead."""
    has_costs = any(row.cost_usd is not None for row in completed)
    amounts = [row.cost_usd if has_costs else row.seconds for row in completed]
    least = min((amount for amount in amounts if amount is not None), default=None)
    for row, amount in zip(completed, amounts, strict=True):
        if amount is not None and amount == least:
            row.marks.append("cheapest" if has_costs else "fastest")
