"""Starting a sweep's runs in turn, and watching them end. All that is known of a run is in its own record."""

import dataclasses
import time
from pathlib import Path

from sm_launch import control, costs
from sm_launch.backends import backend_of
from sm_launch.console import Console
from sm_launch.entry_points.shared import fingerprints
from sm_launch.errors import JobError, refusal
from sm_launch.prepare import prepare
from sm_launch.runs import data_changes, records, source_files
from sm_launch.runs.records import Record
from sm_launch.sweeps import budget
from sm_launch.sweeps.entries import Entry, quiet
from sm_launch.sweeps.sweep_record import Sweep

QUEUED_AT_ONCE = 4
# How long a backend may be out of reach before the jobs are left to themselves.
PATIENCE_SECONDS = 600.0
# This is AWS's code for a quota that is used up.
_QUOTA = "ResourceLimitExceeded"


class Runner:
    def __init__(self, sweep: Sweep, entries: list[Entry], parallel: int | None, console: Console) -> None:
        self.sweep, self.entries, self.console = sweep, entries, console
        self.accepted = [entry for entry in entries if not entry.findings]
        unfinished = [entry for entry in self.accepted if not entry.is_done]
        self.waiting = [entry for entry in unfinished if not entry.is_running]
        self.running = [entry for entry in unfinished if entry.is_running]
        are_remote = all(entry.is_remote for entry in unfinished or self.accepted)
        self.parallel = parallel or (QUEUED_AT_ONCE if are_remote else 1)
        # These wait for another run to end, and free its instances or its money.
        self._held: set[Entry] = set()
        self._unreachable_since: float | None = None

    def run(self) -> None:
        for entry in self.entries:
            if entry.is_done:
                self._say("already done", entry)
                self._fetch_model(entry)
            elif entry.is_running or entry.findings:
                self._say("still going" if entry.is_running else "refused", entry, entry.row.refusal)
        while self.waiting or self.running:
            ready = [entry for entry in self.waiting if entry not in self._held]
            if ready and len(self.running) < self.parallel:
                self._start(ready[0])
            elif not self._poll():
                return

    def interrupt(self) -> None:
        """Stop the rehearsals, and wait for them to save."""
        for entry in self.entries:
            if entry.record:
                entry.record.release()
            if entry.row.has_run:
                entry.record = records.load(entry.row.run)
        rehearsals = [each.record for each in self.entries if each.record and each.is_running and not each.is_remote]
        for record in rehearsals:
            backend_of(record.plan).stop(record)
        for record in rehearsals:
            control.stop(record, self.console, wait=True)

    def _start(self, entry: Entry) -> None:
        verb, limit = "resumed" if entry.record else "started", entry.cap
        try:
            if self.sweep.budget and entry.plan.traits.is_billed:
                limit = self._allowance(entry, self.sweep.budget)
                if limit is None:
                    self._held.add(entry)
                    return
            entry.record = self._resume(entry, limit) if entry.record else self._submit(entry, limit)
            backend_of(entry.plan).detach(entry.record, quiet())
        except (JobError, OSError) as raised:
            error = _as_refusal(raised)
            # A submission that got no answer may have started a job.
            entry.record = records.load(entry.row.run) if entry.row.has_run else None
            if _QUOTA in str(error) and self._waits_for_quota(entry):
                return
            if not entry.is_running:
                self.waiting.remove(entry)
                entry.refuse(error)
                self.sweep.save()
                self._say("refused", entry, entry.row.refusal)
                return
        finally:
            if entry.record:
                entry.record.release()
        self.waiting.remove(entry)
        self.running.append(entry)
        assert entry.record
        most = limit and budget.committed([entry.record])
        self._say(verb, entry, f"at most {costs.dollars(most)}" if most else None)

    def _allowance(self, entry: Entry, total: float) -> float | None:
        """The budget of all of the run's jobs, or None if it has to wait for one."""
        own = budget.spent(entry.record) if entry.record else 0.0
        used = own + budget.used_by_others(self.sweep, entry.row.run)
        share = budget.share(total - used, entry.plan, [each.plan for each in self.waiting])
        if share is None and not self.running:
            raise budget.too_small(total - used, total, len(self.waiting))
        return share and min(own + share, entry.cap or total)

    def _submit(self, entry: Entry, limit: float | None) -> Record:
        assert entry.spec
        assert entry.prepared
        prepared = entry.prepared
        if limit:
            prepared = prepare(entry.spec.model_copy(update={"budget": limit}), quiet(), "start")
        plan = prepared.plan
        changes = source_files.differences(
            plan, entry.row.source or {}, source_files.take(prepared.contents, plan, entry.job_file)
        )
        data = data_changes.without_caches(plan, entry.data, data_changes.take(plan), 0, time.time())
        changes += data_changes.differences(plan, entry.data, data)
        if changes:
            message = f"it would not compare with the sweep's other runs, since {fingerprints.told(changes)}."
            raise refusal(message, "Put that back and run the sweep again, or give another --name.")
        return backend_of(plan).submit(plan, prepared.contents, quiet())

    def _resume(self, entry: Entry, limit: float | None) -> Record:
        assert entry.spec
        # The record lacks the secrets, and the command has them.
        given = {name: value for name, value in entry.spec.environment.items() if value is not None}
        return control.restart(entry.row.run, quiet(), limit, given)

    def _poll(self) -> bool:
        """Report the runs that have ended, or pause. False once they have been out of reach for too long."""
        failure = None
        for entry in self.running:
            assert entry.record
            try:
                backend_of(entry.plan).refresh(entry.record)
            except (JobError, OSError) as error:
                failure = _as_refusal(error)
        ended = [entry for entry in self.running if not entry.is_running]
        if ended or not self.running:
            self._held.clear()
        self.running = [entry for entry in self.running if entry.is_running]
        for entry in ended:
            self._end(entry)
        if failure and self._unreachable_since is None:
            self.console.say(str(dataclasses.replace(failure.findings[0], severity="warning")))
        self._unreachable_since = (self._unreachable_since or time.monotonic()) if failure else None
        if self.running and not ended:
            # The slowest backend sets the pace, or a rehearsal beside it would have it asked ten times a second.
            time.sleep(max(backend_of(entry.plan).POLL_SECONDS for entry in self.running))
        return self._unreachable_since is None or time.monotonic() - self._unreachable_since < PATIENCE_SECONDS

    def _end(self, entry: Entry) -> None:
        assert entry.record
        run = entry.record.run
        reason = (run.failure_reason or "").partition("\n")[0]
        if _QUOTA in reason and not reason.startswith("AlgorithmError") and self._waits_for_quota(entry):
            self.waiting.append(entry)
            return
        cost = None if run.cost_usd is None else costs.dollars(run.cost_usd)
        log = None if entry.is_done else f"see `{entry.record.command('logs')}`"
        self._say(entry.outcome, entry, "; ".join(filter(None, [cost, reason[:300].rstrip("."), log])))
        self._fetch_model(entry)

    def _waits_for_quota(self, entry: Entry) -> bool:
        if not (entry.plan.traits.is_billed and any(other.plan.traits.is_billed for other in self.running)):
            return False
        self._held.add(entry)
        self._say("waiting", entry, "the account's quota is in use")
        return True

    def _fetch_model(self, entry: Entry) -> None:
        """Fetch a billed run's model to its output_dir. The other backends put it there themselves."""
        folder = entry.plan.output_dir
        if entry.record and entry.is_done and entry.plan.traits.is_billed and folder and not Path(folder).exists():
            try:
                control.fetch(entry.record, Path(folder), quiet())
            except (JobError, OSError) as error:
                self.console.say(f"warning: no model was put in {folder}: {str(error).removeprefix('error: ')}")

    def _say(self, what: str, entry: Entry, more: str | None = None) -> None:
        place = f"[{self.entries.index(entry) + 1}/{len(self.entries)}]"
        self.console.say(f"{place} {what:<12} {entry.label}" + (f"  ({more})" if more else ""))


def _as_refusal(error: JobError | OSError) -> JobError:
    return error if isinstance(error, JobError) else refusal(f"{error}.", "Check that place, and run the sweep again.")
