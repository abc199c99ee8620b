"""The order of the stages. The job starts up to three times: to be killed, to meet its deadline, and to end."""

import contextlib
import dataclasses
import shutil
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from sm_launch.backends.disk import disk_runs
from sm_launch.backends.local import image_releases, local_backend
from sm_launch.backends.local.hosts import Hosts, Signals
from sm_launch.backends.local.overlay import InstallError
from sm_launch.bundle import packing
from sm_launch.console import Console
from sm_launch.entry_points.host.deadline import AT_LIMIT
from sm_launch.entry_points.shared import model_files
from sm_launch.entry_points.shared.wording import plural
from sm_launch.entry_points.worker.probe import holds_checkpoint
from sm_launch.entry_points.worker.short_loops import LOOP_SECONDS
from sm_launch.home import home
from sm_launch.plan import Plan
from sm_launch.rehearsing import first_answer, scaling_down
from sm_launch.rehearsing.first_answer import Request
from sm_launch.rehearsing.stages import Failed, Name, Outcome
from sm_launch.rehearsing.starts import Goal, Start
from sm_launch.runs import records
from sm_launch.spec import JobSpec

_PATIENCE_SECONDS, _COMPILING_SECONDS = 90.0, 600.0


def rehearse(spec: JobSpec, console: Console, request: Request | None, patience: float | None) -> Outcome:
    """Raises ``JobError`` for a job that is refused before anything starts. It leaves only its log."""
    plan, outcome = scaling_down.checked(spec, console), Outcome()
    patience = patience or (_COMPILING_SECONDS if plan.compile or plan.launcher == "smtc" else _PATIENCE_SECONDS)
    # The launcher then shows where each rank is, before the patience is at its end.
    stall = min(plan.timeouts.stall_timeout or patience, patience / 2)
    plan = plan.model_copy(update={"timeouts": plan.timeouts.model_copy(update={"stall_timeout": stall})})
    with _scratch(plan.name) as (folder, lock):
        plan, outcome.scaled_down = scaling_down.scale_down(plan, folder, console)
        local_backend.check(plan)
        contents = packing.collect(plan)
        log = home() / "rehearsals" / f"{plan.name}.log"
        log.parent.mkdir(exist_ok=True)
        outcome.log = str(log)
        console.say("\n".join(["Rehearsing the job's whole life on this machine.", *map(str, plan.findings)]))
        with open(log, "ab", buffering=0) as file:
            try:
                with outcome.timing("install"):
                    plan = image_releases.provide(plan, console)
                    record = disk_runs.new_record(plan, contents, lock)
                life = _Life(record, outcome, patience, console, file)
                life.train()
                first_answer.rehearse(record, outcome, request, life.inputs, console)
            except Failed as failed:
                outcome.note(failed.stage, False, failed.reason)
    return outcome


@contextlib.contextmanager
def _scratch(name: str) -> Iterator[tuple[Path, BinaryIO]]:
    """The run's folder never gets a record, so that no command takes a model of random weights for a real one."""
    with records.reserved(name) as lock, lock:
        try:
            yield Path(tempfile.mkdtemp(prefix="samples-", dir=records.run_folder(name))), lock
        finally:
            shutil.rmtree(records.run_folder(name), ignore_errors=True)


class _Life:
    def __init__(
        self, record: records.Record, outcome: Outcome, patience: float, console: Console, file: BinaryIO
    ) -> None:
        self._record, self._outcome, self._patience = record, outcome, patience
        self._console, self._file, self._signals = console, file, Signals()
        self._hosts = Hosts(record, self._log, self._signals)
        # What the script gave its model, as JSON.
        self.inputs: list[str] = []

    def train(self) -> None:
        """Leaves the record with the model of a completed job."""
        note = self._outcome.note
        note("evaluate", None, "the model was never called without gradients")
        note("checkpoint", None, "it wrote none in $SM_LAUNCH_CHECKPOINT_DIR while it trained")
        start = self._start("kill")
        if start.interrupted:
            note("checkpoint", True, "it wrote one, and went on")
            note("kill", True, "every host was killed, and only the checkpoints were kept")
            start = self._start("stop")
            self._judge_resume(start)
            if start.ending.stopped:
                self._judge_stop(start)
                self._start("end")
            elif start.interrupted:
                note("deadline", True, "it ended before its time limit")
            else:
                note("deadline", None, "it does not save when it is stopped, so a time limit leaves no model")
        elif self._has_left_checkpoint():
            note("checkpoint", True, "it wrote one, and no step was seen after that")
            note("kill", True, "the hosts were taken away at the very end, and only the checkpoints were kept")
            note("deadline", None, "it ended before it could be stopped")
            self._judge_resume(self._start("end"))
        else:
            for name in ("kill", "resume", "deadline"):
                note(name, None, "with no checkpoint, an interrupted job starts again from nothing")
        self._keep_model()

    def _has_left_checkpoint(self) -> bool:
        disk_runs.sync_checkpoints(self._record)
        return holds_checkpoint(self._record.run.checkpoint_dir)

    def _start(self, goal: Goal) -> Start:
        start = Start(self._hosts, goal, self._patience, lambda text: self._log(f"sm-launch: {text}\n".encode()))
        try:
            with self._signals.caught():
                start.run()
        except (InstallError, OSError) as error:
            if not self._signals.received:
                raise Failed("install", str(error)) from None
        finally:
            self._take_in(start)
        if self._signals.received:
            signal.default_int_handler(signal.SIGINT, None)
        ending, is_at_limit = start.ending, start.interrupted and AT_LIMIT in (start.ending.failure or "")
        if start.is_out_of_patience:
            fix = "Make the work smaller with --hp, or allow it more with --patience."
            self._fail(start.broken_stage(), f"it was still at work after {self._patience:g} s. {fix}")
        if ending.failure and not is_at_limit:
            self._fail(start.broken_stage(), ending.failure)
        # A worker that raises while the job is being stopped does not change how the job ends.
        for raised in start.texts("raised"):
            self._fail(start.broken_stage(), f"as the job was stopped, a worker raised {raised}")
        return start

    def _fail(self, stage: Name, reason: str) -> None:
        for each in self._outcome.stages.values():
            if each.passed is None:
                each.detail = "not reached"
        if stage == "train" and self._record.plan.nodes < len(self._hosts.containers) and not self._record.plan.task:
            reason += "\nIf the job will never have a second host, rehearse it with --nodes 1."
        raise Failed(stage, reason)

    def _take_in(self, start: Start) -> None:
        outcome, plan = self._outcome, self._record.plan
        seconds = start.seconds()
        for name, stage in outcome.stages.items():
            stage.seconds += seconds[name]
        cuts = [f"The loop at {place} ends after about {LOOP_SECONDS:g} s." for place in start.texts("cut")]
        outcome.scaled_down = list(dict.fromkeys([*outcome.scaled_down, *start.texts("shrunk"), *cuts]))
        self.inputs = self.inputs or start.texts("input")
        if start.launched and start.goal == "kill":
            outcome.note("install", True, _releases(plan))
        has_ended = start.workers("ended") and not start.ending.failure
        if has_ended or start.workers("stepped"):
            hosts, workers = plan.running_size
            zero = "" if plan.zero is None else f", at ZeRO stage {plan.zero}"
            outcome.note("train", True, f"on {plural(hosts, 'host')} with {plural(workers, 'worker')} each{zero}")
        if "evaluate" in start.texts("stage") and (has_ended or start.interrupted):
            outcome.note("evaluate", True, "the model was called without gradients")

    def _judge_resume(self, start: Start) -> None:
        if start.workers("sought") and not start.workers("resumed"):
            cause = "its Trainer had other data or arguments at the second start, and so began again from nothing."
            self._outcome.note("resume", None, f"{cause} Give a seed to whatever splits or shuffles the data.")
            return
        if not start.workers("resumed"):
            fix = "Load the newest one at the start; Checkpoints.latest() finds it."
            self._fail(
                "resume", f"the script writes checkpoints and read none, so it started again from nothing. {fix}"
            )
        self._outcome.note("resume", True, "new hosts read the checkpoint, and went on")

    def _judge_stop(self, start: Start) -> None:
        progress = disk_runs.progress(self._record)
        if "nothing new" in progress or (self._record.plan.task and "a model" not in progress):
            self._fail("deadline", f"the job was stopped for its time limit. {progress}")
        if "a model" not in progress:
            progress += " Checkpoints(on_stop=...) would leave a model too."
        self._outcome.note("deadline", True, progress.strip())

    def _keep_model(self) -> None:
        record, outcome = self._record, self._outcome
        with outcome.timing("pack"):
            record.run = dataclasses.replace(disk_runs.collect(record, self._log, completed=True), status="Completed")
        files = [
            file for file in model_files.in_folder(Path(record.run.model_dir)) if not file.name.startswith("code/")
        ]
        if not files:
            raise Failed("save", "the job ended with no model. Only what the script saves in $SM_MODEL_DIR is kept.")
        outcome.note("save", True, plural(len(files), "file"))
        outcome.note("pack", True, f"model.tar.gz, {record.archive.stat().st_size / 1e6:,.1f} MB")

    def _log(self, lines: bytes) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._file.write(lines)
        self._console.relay(lines)


def _releases(plan: Plan) -> str:
    return image_releases.describe(plan).replace("\n", ". ") or f"on {plan.python}"
