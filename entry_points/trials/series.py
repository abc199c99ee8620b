"""A job that is repeated: the hosts join anew for each trial, and the leader says which one is next.

Only the leader reads and writes the results. They are in the checkpoint folder too, which outlasts an interruption.
"""

from __future__ import annotations

import contextlib
import json
import os
import time

from ..host.attempt import STOPPED, Attempt, BuildCommand, Interruptions, Verdict
from ..host.commands import Command
from ..host.deadline import Deadline
from ..host.launcher_log import FailureFile, copy_log_to, say
from ..host.script_call import ScriptCall, as_variable, read_script_call
from ..manifest import PACKAGE, TrialSet
from ..shared.cluster import Cluster
from ..shared.folders import TENSORBOARD_VARIABLE
from ..shared.socket_messages import Message, number
from ..supervisor import Supervisor
from . import page_caches, trial_results
from .trial_folders import TrialFiles

_CLEARED = "SM_LAUNCH_CACHES_CLEARED"
_MOST_CAUSES = 3


class Trials(Attempt):
    """Stands for each trial's attempt in turn."""

    def __init__(
        self, job: ScriptCall, build_command: BuildCommand, trials: TrialSet, cluster: Cluster, failure: FailureFile
    ) -> None:
        super().__init__(job, build_command)
        self._set, self._cluster, self._failure = trials, cluster, failure
        self._files = TrialFiles(trials.stamp)
        self._tensorboard = os.environ.get(TENSORBOARD_VARIABLE)
        self._finished: list[trial_results.Result] = []
        # The latest trial that this launcher has seen end without diverging.
        self._last_good: int | None = None
        self._number, self._began, self._resumes, self._cleared = 0, 0.0, False, False

    def run(self, interruptions: Interruptions, deadline: Deadline) -> int:
        if self._cluster.leads:
            self._load_finished()
        with contextlib.closing(self._files):
            return self._run_all(interruptions, deadline)

    def _run_all(self, interruptions: Interruptions, deadline: Deadline) -> int:
        while self._number < len(self._set.seeds):
            if self._number:
                self._failure.heading = f"After trial {self._number} of {len(self._set.seeds)}: "
            if self._set.clears_caches and not interruptions.reason():
                self.note = page_caches.clear()
            if reason := interruptions.reason():
                self._failure.write(reason)
                return STOPPED
            self._files.make_room(self._number, keep=self._last_good == self._number)
            verdict = Supervisor(self, self._cluster, self._failure, interruptions, deadline).run()
            if verdict.status and not verdict.is_result:
                return verdict.status
            self._end(verdict)
        return self._after_divergence(verdict.reason) if verdict.is_result else 0

    def _after_divergence(self, reason: str) -> int:
        """The last trial has diverged, and its model must not pass for that of a job that completed."""
        if self._last_good:
            self._files.make_room(self._number, keep=False)
            self._files.bring_back()
            if self._cluster.leads:
                say(f"the last trial diverged, so the run's model and metrics are those of trial {self._last_good}")
                self._repeat_metrics()
            return 0
        if not self._cluster.leads:
            # The job fails with its leader, which alone knows the results.
            return 0
        if any(each["status"] != "diverged" for each in self._finished):
            lost = "The last trial diverged, and the earlier trials' models were lost in an interruption."
            self._failure.heading = f"{lost} {self._failure.heading}"
        elif len(self._finished) > 1:
            self._failure.heading = f"All {len(self._finished)} trials diverged. {self._failure.heading}"
        self._failure.write(reason or "its metrics.json says that it diverged. Lower the learning rate.")
        return 1

    def _repeat_metrics(self) -> None:
        """SageMaker takes the built-in trainer's final metrics from their last lines in the log."""
        if self.job.manifest.script.startswith(PACKAGE):
            for name, value in trial_results.read_metrics(self._files.output).items():
                if isinstance(value, (int, float)):
                    say(f"metric {name}={float(value)}")

    def order(self, notes: dict[str, str]) -> Message:
        causes = [f"on {host} {note}" for host, note in notes.items() if note]
        if len(causes) > _MOST_CAUSES:
            causes[_MOST_CAUSES:] = [f"and on {len(causes) - _MOST_CAUSES} more hosts"]
        trial = min(len(self._finished) + 1, len(self._set.seeds))
        self._resumes = self._files.begin(trial)
        return {"trial": trial, "uncleared": "; ".join(causes)}

    def begin(self, order: Message) -> Command:
        self._number, self._began = int(number(order, "trial")), time.monotonic()
        self._cleared = self._set.clears_caches and not order.get("uncleared")
        name = f"{self._number} of {len(self._set.seeds)}, seed {self._seed}"
        self._failure.heading = f"Trial {name}: "
        if not self._cluster.leads:
            copy_log_to(self._files.own_output(self._number) / f"{self._cluster.current}.txt")
        elif self._is_new:
            copy_log_to(self._files.log(self._number))
        say(f"trial {name}" if self._cluster.leads else f"trial {name}, on {self._cluster.current}")
        if self._cluster.leads and self._resumes:
            say("this trial was interrupted and has checkpoints, so its time will not count")
        if self._cluster.leads and self._cleared:
            say("page caches were cleared on every host")
        elif self._cluster.leads and self._set.clears_caches:
            say(f"warning: could not drop the page caches: {order['uncleared']}.")
        self._set_variables()
        option = self._set.seed_option
        job = read_script_call(self.job.launcher, [], {option: str(self._seed)}) if option else self.job
        return self._build_command(job)

    def failure_is_result(self) -> bool:
        return trial_results.has_diverged(trial_results.read_metrics(self._files.output))

    @property
    def _seed(self) -> int:
        return self._set.seeds[self._number - 1]

    @property
    def _is_new(self) -> bool:
        return self._number > len(self._finished)

    def _load_finished(self) -> None:
        self._finished = trial_results.load(self._files.checkpoints, self._set.stamp)
        done, count = len(self._finished), len(self._set.seeds)
        for trial in range(1, done + 1):
            if not self._files.restore_log(trial):
                say(f"warning: the log of trial {trial} was lost with its host. Its lines are in the run's log.")
        trial_results.store(self._files.output, self._set.stamp, self._set.seeds, self._finished)
        if done >= count:
            say("every trial has finished. The last runs again for its model, which was lost; its result stays")
        elif done:
            say(f"{done} of {count} trials had finished before the interruption")

    def _set_variables(self) -> None:
        environment, option = os.environ, self._set.seed_option
        environment.update(
            SM_LAUNCH_TRIAL=str(self._number),
            SM_LAUNCH_SEED=str(self._seed),
            SM_LAUNCH_CHECKPOINT_DIR=str(self._files.own_checkpoints(self._number)),
        )
        environment.pop(_CLEARED, None)
        if self._cleared:
            environment[_CLEARED] = "1"
        if self._tensorboard:
            environment[TENSORBOARD_VARIABLE] = os.path.join(self._tensorboard, f"trial-{self._number}")
        if option and "SM_HPS" in environment:
            environment[f"SM_HP_{option.upper()}"] = str(self._seed)
            environment["SM_HPS"] = as_variable({**json.loads(environment["SM_HPS"]), option: self._seed})

    def _end(self, verdict: Verdict) -> None:
        seconds = round(time.monotonic() - self._began, 3)
        if not verdict.is_result:
            self._last_good = self._number
        if self._number < len(self._set.seeds):
            self._files.gather_checkpoints(self._number)
        if self._cluster.leads and self._resumes:
            trial_results.drop_partial_time(self._files.output)
        if self._cluster.leads and self._is_new:
            self._record(seconds, verdict)
        copy_log_to(None)

    def _record(self, seconds: float, verdict: Verdict) -> None:
        files, log = self._files, self._files.log(self._number)
        # The built-in trainer's metrics say whether it had a target.
        events = None if self.job.manifest.script.startswith(PACKAGE) else log
        found = trial_results.outcome(trial_results.read_metrics(files.output), events, self._resumes)
        facts = {"trial": self._number, "seed": self._seed, "log": log.name, "seconds": seconds}
        self._finished.append({**facts, "caches_cleared": self._cleared, **found})
        ending = {"reached": "reached the target", "missed": "missed the target"}.get(found["status"], found["status"])
        line = f"trial {self._number} {ending} after {seconds:.1f} s of wall time"
        say(f"{line}: {verdict.reason}" if verdict.reason else line)
        files.keep_log(self._number)
        for folder in (files.checkpoints, files.output):
            trial_results.store(folder, self._set.stamp, self._set.seeds, self._finished)
