"""One host's supervisor. It starts the workers when all hosts are there, and sees that all end with one reason.

Followers report to the leader, which decides how the job ends and tells them. A follower decides for itself only when
the leader is gone.
"""

from __future__ import annotations

import contextlib
import os
import selectors
import time
from typing import Callable

from .checkpoints import provenance
from .host import model_folder
from .host.attempt import STOPPED, Attempt, Interruptions, Verdict
from .host.commands import Command
from .host.deadline import Deadline
from .host.launcher_log import MOST_REASON, FailureFile, say
from .host.model_folder import Saved
from .host.peers import SILENCE_SECONDS, Peers, bind
from .host.spawner import Workers
from .shared import failure_reasons, folders, model_files, write_errors
from .shared.cluster import Cluster
from .shared.failure_reasons import Failure, LaunchError
from .shared.socket_messages import Message, number
from .shared.wording import plural

# How long the leader waits for an earlier failure than the one it has: briefly, unless that one is a consequence.
_GATHER_SECONDS, _CONSEQUENCE_SECONDS = 0.5, 3.0
_FAILURE_GRACE_SECONDS = 3.0
_ORPHAN_GRACE_SECONDS = 8.0
_STACK_SECONDS = 3.0


class Supervisor:
    def __init__(
        self, attempt: Attempt, cluster: Cluster, failure: FailureFile, interruptions: Interruptions, deadline: Deadline
    ) -> None:
        self._attempt, self._job, self._cluster = attempt, attempt.job, cluster
        self._failure_file, self._interruptions, self._deadline = failure, interruptions, deadline
        self._peers = Peers(cluster, attempt.note)
        self._workers = Workers(cluster.current, self._report, deadline.hear)
        self._verdict: Verdict | None = None
        # Each is whether it is a consequence, its time and its text, so that the earliest cause sorts first.
        self._failures: list[tuple[bool, float, str]] = []
        self._saved: dict[str, Saved] = {}
        self._stack_summaries: dict[str, str] = {}
        self._order: Message | None = None
        self._last_heartbeat = self._peer_progress = time.monotonic()

    def run(self) -> Verdict:
        try:
            try:
                self._join()
                if not self._verdict:
                    self._start(self._attempt.begin(self._order or {}))
            except LaunchError as error:
                self._decide(Verdict(1, str(error)))
            except OSError as error:
                self._decide(Verdict(1, failure_reasons.os_error(self._cluster.current, error)))
            while not self._verdict:
                self._poll()
                self._check_for_end()
            self._wind_down(self._verdict)
        finally:
            self._peers.close()
            self._workers.close()
        self._finish(self._verdict)
        return self._verdict

    def _join(self) -> None:
        cluster, timeout = self._cluster, self._job.manifest.join_timeout
        began = told = time.monotonic()

        def wait_for(missing: Callable[[], list[str]], trouble: str, pause: float) -> None:
            nonlocal told
            while not self._verdict and (hosts := missing()):
                if self._failures:
                    raise LaunchError(self._failures[0][2])
                if time.monotonic() - began > timeout:
                    raise LaunchError(
                        f"{', '.join(hosts)} did not join within {timeout:g} s ({trouble}). Check that the hosts' "
                        "security group or firewall lets them reach each other, or raise launcher.join_timeout."
                    )
                if time.monotonic() - told > 10:
                    told = time.monotonic()
                    say(f"waiting for {', '.join(hosts)} ({trouble})")
                self._poll(pause)

        def unreached() -> list[str]:
            self._peers.call_leader()
            return [] if self._peers.joined else [cluster.leader]

        wait_for(cluster.unresolved, "the name does not resolve", 0.5)
        if self._verdict:
            return
        say(cluster.describe())
        if self._cluster.leads:
            if len(cluster.hosts) > 1:
                self._peers.listen()
            absent = f"no call to {cluster.leader} on port {self._peers.port}"
            wait_for(lambda: [host for host in cluster.hosts[1:] if host not in self._peers.joined], absent, 0.5)
            bind(cluster, cluster.port).close()
            if not self._verdict:
                self._order = self._attempt.order(self._peers.notes)
                self._peers.send("start", **self._order)
        else:
            wait_for(unreached, f"no answer on port {self._peers.port}", 0.02)
            while not (self._order or self._verdict):
                self._poll()

    def _start(self, command: Command) -> None:
        self._peer_progress = time.monotonic()
        say(f"{self._cluster.current} starts {plural(command.workers, 'worker')}")
        output = folders.output_data()
        if output:
            (output / "launch").mkdir(parents=True, exist_ok=True)
            (output / "launch" / f"{self._cluster.current}.sh").write_bytes(os.fsencode(command.as_shell() + "\n"))
        os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(int(self._job.manifest.stop_timeout) + 1))
        os.environ.setdefault(provenance.STARTED_VARIABLE, str(time.time()))
        look_every = min(30.0, self._job.manifest.stall_timeout / 8)
        self._workers.start(command, self._cluster.index * command.workers, look_every)

    def _poll(self, pause: float = 0.05) -> None:
        """Wait a moment for news, and take it in."""
        with selectors.DefaultSelector() as selector:
            for each in (*self._peers.sockets, *self._workers.sockets):
                selector.register(each, selectors.EVENT_READ)
            selector.select(pause)
        if reason := self._interruptions.reason():
            self._decide(Verdict(STOPPED, reason))
        self._workers.poll()
        for host, message in self._peers.poll():
            self._on_message(host, message)
        now = time.monotonic()
        if now - self._last_heartbeat > min(1.0, self._job.manifest.stall_timeout / 8 or 1.0):
            self._last_heartbeat = now
            self._peers.send("beat", quiet=now - self._workers.last_progress)

    def _on_message(self, host: str, message: Message) -> None:
        kind, text, now = message["kind"], str(message.get("text", ""))[:MOST_REASON], time.monotonic()
        if kind == "verdict":
            status = int(number(message, "status")) % 256
            is_result, seconds = bool(message.get("is_result")), number(message, "seconds_to_save")
            self._decide(Verdict(status, text, _saved(message), is_result, seconds))
        elif kind == "lost":
            sign = f"has been silent for {SILENCE_SECONDS:g} s" if message.get("silent") else "closed its connection"
            role = " (the leader)" if host == self._cluster.leader else ""
            lost = f"{host}{role} was lost: its launcher {sign}. The machine failed or was taken back; resume the job."
            if self._cluster.leads:
                self._report(Failure(lost), now)
            else:
                self._decide(Verdict(1, lost))
        elif kind == "start":
            self._order = message
        elif kind == "failure":
            self._report(Failure(text, bool(message.get("consequence"))), now - number(message, "ago"))
        elif kind == "beat":
            self._peer_progress = max(self._peer_progress, now - number(message, "quiet"))
        elif kind == "done":
            self._saved[host] = _saved(message)
        elif kind == "dump":
            self._peers.send("place", text=self._workers.dump_stacks()[:MOST_REASON])
        elif kind == "place":
            self._stack_summaries[host] = text

    def _report(self, failure: Failure, when: float) -> None:
        if self._cluster.leads:
            self._failures.append((failure.consequence, when, failure.text))
        else:
            # Hosts' clocks differ, so the age of a failure travels rather than its time.
            text = failure.text[:MOST_REASON]
            self._peers.send("failure", text=text, consequence=failure.consequence, ago=time.monotonic() - when)

    def _check_for_end(self) -> None:
        host = self._cluster.current
        if self._workers.status == 0 and host not in self._saved:
            self._saved[host] = model_folder.what_is_saved()
            if reason := _bad_save(host):
                self._report(Failure(reason), time.monotonic())
            if not self._cluster.leads:
                self._peers.send("done", saved=self._saved[host])
        if not self._cluster.leads:
            return
        if self._failures:
            consequence, when, text = min(self._failures)
            if time.monotonic() - when > (_CONSEQUENCE_SECONDS if consequence else _GATHER_SECONDS):
                # This comes first, since SageMaker may not wait for this host once another has failed.
                model_folder.finish_failed_model(self._job)
                self._decide(Verdict(1, text, is_result=self._attempt.failure_is_result()))
        elif len(self._saved) == len(self._cluster.hosts):
            self._decide(Verdict(0, saved=max(self._saved.values()), is_result=self._attempt.failure_is_result()))
        elif reason := self._deadline.reason_to_stop(self._workers.can_save):
            self._decide(Verdict(STOPPED, reason, seconds_to_save=self._deadline.seconds_to_save()))
        elif self._stalled():
            self._fail_stalled()

    def _stalled(self) -> bool:
        timeout = self._job.manifest.stall_timeout
        return bool(timeout) and time.monotonic() - max(self._peer_progress, self._workers.last_progress) > timeout

    def _fail_stalled(self) -> None:
        timeout = self._job.manifest.stall_timeout
        say(f"no rank has made progress for {timeout:g} s; each one's Python stack follows")
        self._peers.send("dump")
        self._stack_summaries[self._cluster.current] = self._workers.dump_stacks()
        deadline = time.monotonic() + _STACK_SECONDS
        while len(self._stack_summaries) < len(self._cluster.hosts) and time.monotonic() < deadline:
            self._poll()
        places = "; ".join(self._stack_summaries[host] for host in self._cluster.hosts if host in self._stack_summaries)
        reason = (
            f"The job stalled: no rank made progress for {timeout:g} s. Every rank's stack is in the log. "
            f"If this was a long, quiet phase, raise launcher.stall_timeout.\n{places}"
        )
        self._decide(Verdict(1, reason))

    def _decide(self, verdict: Verdict) -> None:
        if not self._verdict:
            self._verdict = verdict
            status, reason, saved, is_result, seconds = verdict
            facts = {"status": status, "saved": saved, "is_result": is_result, "seconds_to_save": seconds}
            self._peers.send("verdict", text=reason[:MOST_REASON], **facts)
            if seconds:
                self._deadline.begin_stop(reason)
            elif status and not is_result:
                # It is written now, since SageMaker may not wait for this host once another has failed.
                self._failure_file.write(verdict.reason)

    def _wind_down(self, verdict: Verdict) -> None:
        if not verdict.status:
            return
        self._workers.stop()
        began = time.monotonic()
        grace = _FAILURE_GRACE_SECONDS
        if verdict.status == STOPPED:
            grace = verdict.seconds_to_save or self._job.manifest.stop_timeout
        # The leader's spawner serves torch's store, which workers on other hosts may need while they save.
        while self._workers.running or (self._cluster.leads and self._peers.joined):
            grace = min(grace, _ORPHAN_GRACE_SECONDS) if self._interruptions.orphaned else grace
            if time.monotonic() - began > grace:
                say(f"workers that are still running after {time.monotonic() - began:.0f} s are killed")
                return
            self._poll()

    def _finish(self, verdict: Verdict) -> None:
        if verdict.status == 0:
            model, is_benchmark = folders.model(), "throughput_run" in self._job.manifest.options
            saved = model_folder.finish_model(self._job, verdict.saved, self._cluster.leads)
            is_in_doubt = self._cluster.leads and saved < Saved.MODEL and not is_benchmark
            if is_in_doubt and model and model_files.fault(model_files.in_folder(model), is_finished=False):
                say(f"warning: the job saved no model. Only what is saved in $SM_MODEL_DIR ({model}) is kept.")
                say("metric saved_models=0")
        elif verdict.status == STOPPED and self._cluster.leads:
            with contextlib.suppress(OSError):
                model_folder.finish_model(self._job, model_folder.what_is_saved(), leads=True)
        elif self._cluster.leads:
            # A script may fail after its save, as when it pushes to the hub.
            with contextlib.suppress(OSError):
                model_folder.gather_model(self._job, model_folder.what_is_saved())
                model_folder.finish_failed_model(self._job)


def _bad_save(host: str) -> str | None:
    """Why a job whose workers have all succeeded has failed nonetheless."""
    full, model = failure_reasons.full_disk(), folders.model()
    if full:
        return f"The disk of {full} on {host} is full, so what the job saved may be cut short. {write_errors.MAKE_ROOM}"
    fault = model_files.fault(model_files.in_folder(model), is_finished=True) if model else None
    if model and fault:
        obstacle = write_errors.obstacle([model])
        advice = write_errors.ADVICE.get(obstacle, "Check that the script lets its save finish or fail.")
        return f"The model that {host} saved cannot be loaded: {fault}. {advice}"
    return None


def _saved(message: Message) -> Saved:
    return Saved(min(int(number(message, "saved")), Saved.MODEL))
