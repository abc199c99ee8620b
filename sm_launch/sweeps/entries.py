"""From a sweep's rows to checked jobs, each matched with the run that an earlier command started for it."""

import dataclasses
import hashlib
import io
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from sm_launch import control, names
from sm_launch.console import Console
from sm_launch.entry_points.shared import fingerprints
from sm_launch.errors import Finding, JobError, refusal
from sm_launch.plan import Plan
from sm_launch.planning.draft import Draft, draft
from sm_launch.planning.survey import Purpose
from sm_launch.prepare import Prepared, prepare
from sm_launch.redaction import hide_secrets
from sm_launch.runs import data_changes, records, source_files
from sm_launch.runs.records import Record
from sm_launch.spec import JobSpec, Mark, keys_marked, local_path
from sm_launch.sweeps import budget
from sm_launch.sweeps.grid import Point
from sm_launch.sweeps.sweep_record import Row, Sweep


@dataclass(eq=False)
class Entry:
    """A row of a sweep, with what this command knows of its job and its run."""

    row: Row
    # The spec lacks the sweep's budget. It is None if the row's values make no job.
    spec: JobSpec | None = None
    record: Record | None = None
    prepared: Prepared | None = None
    # A budget that the row sets for itself.
    cap: float | None = None
    findings: tuple[Finding, ...] = ()
    # Its data as this command found it.
    data: data_changes.Channels = field(default_factory=dict)
    # The job file does not count as code, since it changes whenever a row is added.
    job_file: Path | None = None

    @property
    def plan(self) -> Plan:
        source = self.record or self.prepared
        assert source
        return source.plan

    @property
    def is_done(self) -> bool:
        """Resuming a run that diverged would take the same steps to the same end."""
        return bool(self.record and (self.record.run.status == "Completed" or self.record.diverged))

    @property
    def is_running(self) -> bool:
        return bool(self.record and self.record.run.status == "InProgress")

    @property
    def is_remote(self) -> bool:
        """Whether its run needs nothing of this machine, as on SageMaker or a cluster."""
        return not self.plan.traits.is_rehearsal

    @property
    def outcome(self) -> str:
        if not self.record:
            return "refused" if self.findings else "not started"
        if self.record.diverged:
            return "diverged"
        return "still going" if self.is_running else self.record.run.status.lower()

    @property
    def label(self) -> str:
        settings = " ".join(f"{key}={text}" for key, text in self.row.settings.items())
        return f"{self.row.run}  {settings if settings.isprintable() else repr(settings)[1:-1]}".rstrip()

    def refuse(self, error: JobError) -> None:
        self.findings = tuple(finding for finding in error.findings if finding.severity == "error")
        self.row.refusal = " ".join(str(finding).removeprefix("error: ") for finding in self.findings)


def sweep_name(base: JobSpec, points: list[Point]) -> str:
    if base.name and not names.is_run_name(base.name):
        fix = "Give up to 200 bytes, with no slash, that start with a letter or a digit."
        raise refusal(f"{base.name[:80]!r} cannot name a sweep.", fix)
    if base.name:
        return base.name
    job = draft(base)
    stem = names.tidy(job.plan.task or PurePosixPath(job.plan.script).stem)[:30].rstrip("-")
    return f"{stem}-sweep-{_digest([_job_digest(base, job), sorted({key for p in points for key in p.values})])[:6]}"


def plan_rows(
    sweep: Sweep,
    points: list[Point],
    spec_of: Callable[[Mapping[str, object]], JobSpec],
    purpose: Purpose,
    job_file: Path | None,
) -> tuple[list[Entry], list[Finding]]:
    """Check every row and store it in ``sweep``. Gives the entries and their warnings, or refuses if none can run."""
    known = sweep.started
    entries, warnings = [], []
    data: dict[str, data_changes.Channels] = {}
    for point in points:
        identity = _digest(point.values)
        tried = [row for row in known if row.identity == identity]
        row = Row(run=_run_name(sweep.name, identity, known), settings=point.shown(), identity=identity)
        entry = Entry(row, job_file=job_file)
        entries.append(entry)
        try:
            spec = spec_of(point.values)
        except JobError as error:
            entry.refuse(error)
            continue
        job = draft(spec)
        is_paid = job.plan.traits.is_billed
        entry.cap = spec.budget if is_paid and "budget" in point.values else None
        try:
            # Most rows share their data, which is then read once.
            if (places := _digest([job.plan.channels, job.plan.task, job.plan.backend])) not in data:
                data[places] = data_changes.take(job.plan, ask_aws=purpose != "dry-run")
            entry.data, entry.row.source = data[places], source_files.take(job.contents, job.plan, job_file)
        except JobError as error:
            entry.refuse(error)
            continue
        entry.row.job = _job_digest(spec, job)
        if tried:
            warnings += _reuse_run(entry, tried[-1], job.plan, sweep, purpose)
        entry.spec = _for_run(spec, entry.row.run, entry.cap)
        try:
            if not entry.record:
                limited = entry.spec.model_copy(update={"budget": (entry.cap or sweep.budget) if is_paid else None})
                entry.prepared = prepare(limited, quiet(), purpose)
                # A row's warning is of the whole budget, of which it gets only a share.
                warnings += (each for each in entry.plan.findings if entry.cap or "give --budget" not in each.fix)
        except JobError as error:
            entry.refuse(error)
    refuse_if_none_runs(entries)
    sweep.rows = [entry.row for entry in entries]
    sweep.earlier = [row for row in known if row.run not in {each.run for each in sweep.rows}]
    sharing = [each.plan for each in entries if each.prepared and each.plan.traits.is_billed and not each.cap]
    warnings += budget.shortfall(sweep.budget, sharing) if sweep.budget else ()
    return entries, list(dict.fromkeys(warnings))


def refuse_if_none_runs(entries: list[Entry]) -> None:
    if all(entry.findings and not entry.record for entry in entries):
        raise JobError(*dict.fromkeys(finding for entry in entries for finding in entry.findings))


def quiet() -> Console:
    return Console(io.StringIO())


def _reuse_run(entry: Entry, old: Row, plan: Plan, sweep: Sweep, purpose: Purpose) -> list[Finding]:
    """Keep the row's earlier run if nothing has changed. Otherwise one that failed is replaced."""
    record = records.load(old.run) if purpose == "dry-run" else control.current(old.run)
    before, row = dataclasses.replace(entry, record=record), entry.row
    what, files = _what_changed(entry, old, plan, record, sweep)
    if not what:
        row.run, row.source, entry.record = old.run, old.source, record
        if entry.data and data_changes.remembered(record) is None:
            message = f"some runs of {sweep.name} did not record their data, so it is taken to be the same."
            return [Finding("warning", message, "If it has changed, give another --name.")]
        return []
    which = f": {fingerprints.told(files)}" if files else ""
    if before.is_done or before.is_running:
        message = f"the {what} has changed since the sweep {sweep.name} started its run {old.run}{which}."
        raise refusal(message, f"Give another --name for a new sweep, or put the {what} back as it was.")
    message = f"the {what} has changed, so a new run replaces {old.run}{which}."
    return [Finding("warning", message, "It starts from the beginning, without that run's checkpoints.")]


def _what_changed(entry: Entry, old: Row, plan: Plan, record: Record, sweep: Sweep) -> tuple[str | None, list[str]]:
    """The job, the code, the data or nothing, and a phrase for each file that is known to differ."""
    row = entry.row
    if old.job != row.job:
        return "job", []
    now = row.source or {}
    before = source_files.of_bundle(record, now) if old.source is None else old.source
    if files := source_files.differences(plan, before, now, has_failed=record.run.status == "Failed"):
        return "code", files
    files = data_changes.since_start(record, entry.data, sweep.last_logged if plan.traits.shares_disk else None)
    return "data" if files else None, files


def _for_run(spec: JobSpec, run: str, cap: float | None) -> JobSpec:
    own: dict[str, object] = {"name": run, "budget": cap}
    if spec.output_dir:
        own["output_dir"] = os.path.join(spec.output_dir, run)
    if spec.checkpoint_s3_uri:
        # In one place, each run would resume from the others' checkpoints.
        own["checkpoint_s3_uri"] = f"{spec.checkpoint_s3_uri.rstrip('/')}/{run}/"
    return spec.model_copy(update=own)


def _run_name(sweep: str, identity: str, known: list[Row]) -> str:
    stem, taken = names.tidy(sweep)[:50].rstrip("-"), {row.run for row in known}
    candidates = (f"{stem}-{_digest([sweep, identity, attempt])[:8]}" for attempt in range(len(taken) + 1))
    return next(name for name in candidates if name not in taken)


def _job_digest(spec: JobSpec, job: Draft) -> str:
    """The digest is the same from any working folder, and with a renewed token. Sweep records store it."""

    def place(text: str | None) -> str | None:
        if text and "://" in text:
            return text.partition("?")[0]
        return str(local_path(text)) if text and os.path.exists(local_path(text)) else text

    values = spec.model_dump(mode="json", exclude=keys_marked(Mark.INCIDENTAL), exclude_defaults=True)
    values = {"data": {}, "inputs": {}} | values
    for key in keys_marked(Mark.PATH) & values.keys() - {"dependencies"}:
        given = values[key]
        values[key] = {name: place(text) for name, text in given.items()} if isinstance(given, dict) else place(given)
    values |= job.plan.model_dump(include={"backend", "script", "source_dir", "output_dir"})
    if job.plan.dependencies:
        values["dependencies"] = job.plan.dependencies
    environment = hide_secrets({name: text for name, text in spec.environment.items() if text is not None})
    return _digest(values | {"model": place(spec.model), "environment": environment})


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
