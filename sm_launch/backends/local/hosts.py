"""Running a rehearsal's launchers, one a host, and standing in for SageMaker when one of them ends."""

import contextlib
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from sm_launch.backends.disk import disk_runs
from sm_launch.backends.local import overlay
from sm_launch.backends.local.container import Container
from sm_launch.backends.local.resume_watch import ResumeWatch
from sm_launch.entry_points.host import process_tree
from sm_launch.entry_points.host.attempt import STOPPED
from sm_launch.entry_points.host.deadline import AT_LIMIT
from sm_launch.entry_points.host.job_state import GRACE_SECONDS, STATE_VARIABLE, JobState
from sm_launch.entry_points.host.launcher_log import REASON_MARK, Relay
from sm_launch.entry_points.manifest import PACKAGE
from sm_launch.entry_points.shared.failure_reasons import signal_name
from sm_launch.runs.records import Record
from sm_launch.runs.status import Interruption

# After a host has failed, the others get this long to end by themselves.
_LINGER_SECONDS = 6.0


@dataclass
class Ending:
    failure: str | None = None
    stopped: bool = False
    reclaimed: bool = False
    interruption: Interruption | None = None


@dataclass
class Signals:
    """The signals that this process has received. `sm-launch stop` counts as SIGTERM, which is not passed on."""

    received: list[int] = field(default_factory=list)
    asked: bool = False

    def ending(self) -> Ending | None:
        if not self.received:
            return None
        return Ending(f"Stopped by {'sm-launch stop' if self.asked else signal_name(self.received[0])}.", stopped=True)

    @contextlib.contextmanager
    def asked_by(self, path: Path) -> Iterator[None]:
        """Take the file's appearing as a request to stop."""
        over = threading.Event()

        def watch() -> None:
            while not os.path.exists(path):
                if over.wait(0.1):
                    return
            self.asked = not self.received
            self.received.append(signal.SIGTERM)

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            over.set()

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        # Only the main thread may handle signals. One that is ignored, as under nohup, stays so.
        in_main = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)
        before = {n: signal.signal(n, lambda n, frame: self.received.append(n)) for n in numbers if in_main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


class Hosts:
    def __init__(self, record: Record, log: Callable[[bytes], None], signals: Signals) -> None:
        assert record.plan.rehearsal
        assert record.lock
        self.record, self.log, self.signals, self.lock = record, log, signals, record.lock.fileno()
        self.size = record.plan.rehearsal
        self.containers = [Container(record.plan, self.size, record.folder, index) for index in range(self.size.hosts)]
        # As on SageMaker, the clock starts before the hosts are set up, and goes on after a reclaim.
        self.limit = self.ends = time.time() + record.plan.sagemaker.max_run if self.size.has_time_limit else math.inf
        self.state_file = record.folder / "hosts" / ".state.json"

    def run(self) -> Ending:
        ending = self.attempt(lambda seconds: seconds > (self.size.interrupt_after or math.inf))
        if not ending.reclaimed:
            is_missed = self.size.interrupt_after and not ending.failure
            return replace(ending, interruption=Interruption("not_interrupted") if is_missed else None)
        self.log(b"sm-launch: rehearsing a spot reclaim: all hosts were killed, and start again\n")
        watch = ResumeWatch(self.record)
        ending = self.attempt(lambda seconds: False, before_start=watch.mark_unread)
        return replace(ending, interruption=watch.verdict(has_completed=not ending.failure))

    def move_limit(self, ends: float) -> None:
        """This holds until the hosts that are running have ended."""
        self.ends = ends
        JobState(ends).write(self.state_file)

    def attempt(
        self,
        reclaims: Callable[[float], bool],
        variables: Mapping[str, str] | None = None,
        before_start: Callable[[], None] = lambda: None,
    ) -> Ending:
        """Start new hosts. ``reclaims`` is asked again and again, with their seconds so far, whether to kill them."""
        folder, synced, python = self.record.folder, Path(self.record.run.checkpoint_dir), self.size.python
        # SageMaker keeps only an interrupted job's checkpoints, merged in S3, and gives every new host all of them.
        disk_runs.sync_checkpoints(self.record)
        shutil.rmtree(folder / "hosts", ignore_errors=True)
        for container in self.containers:
            container.build(self.record.bundle, synced)
        # From here the hosts' copies are the truth, so that what they delete stays deleted.
        shutil.rmtree(synced)
        synced.mkdir()
        before_start()
        if not self.record.plan.task:
            # The built-in trainer's pins are for the image, not for this machine.
            code, for_pip = self.containers[0].code, self.containers[0].install_environment()
            python = overlay.install(python, code, folder / "environment", self.log, self.signals.received, for_pip)
        return self.signals.ending() or self._launch(python, reclaims, variables or {})

    def _launch(self, python: str, reclaims: Callable[[float], bool], variables: Mapping[str, str]) -> Ending:
        mark = process_tree.new_mark()
        # The launchers stop when this pipe closes, which it does however this process ends.
        lifeline, held = os.pipe()
        ours = {**variables, mark: "1", "SM_LAUNCH_LIFELINE": str(lifeline), STATE_VARIABLE: str(self.state_file)}
        self.move_limit(self.limit)
        launchers: list[subprocess.Popen[bytes]] = []
        relays: list[Relay] = []
        with _free_ports() as ports:
            try:
                for container in self.containers:
                    output, output_end = os.pipe()
                    relays.append(Relay(output, "", self.log))
                    with open(output_end, "wb") as pipe:
                        launcher = subprocess.Popen(
                            container.command(python),
                            cwd=container.code,
                            env={**container.environment(python, ports), **ours},
                            stdin=subprocess.DEVNULL,
                            stdout=pipe,
                            stderr=subprocess.STDOUT,
                            pass_fds=(lifeline, self.lock),
                            start_new_session=True,
                        )
                    launchers.append(launcher)
                reclaimed = self._wait(launchers, reclaims)
            finally:
                statuses = [launcher.poll() for launcher in launchers]
                process_tree.kill_marked(mark, [launcher.pid for launcher in launchers if launcher.returncode is None])
                os.close(lifeline)
                os.close(held)
                for launcher in launchers:
                    launcher.wait()
                for relay in relays:
                    relay.wait(10)
        if all(status == 0 for status in statuses):
            return Ending()
        if reclaimed:
            return Ending(reclaimed=True)
        if time.time() >= self.ends + GRACE_SECONDS and None in statuses:
            return self.signals.ending() or Ending(
                f"{AT_LIMIT} It was killed {GRACE_SECONDS} s later, before it had saved.", stopped=True
            )
        stopped = STOPPED in statuses and all(status in (0, STOPPED) for status in statuses)
        return self.signals.ending() or Ending(self._reason(statuses, relays), stopped)

    def _wait(self, launchers: list[subprocess.Popen[bytes]], reclaims: Callable[[float], bool]) -> bool:
        """Return when the launchers have ended or are to be killed, with True for a rehearsed spot reclaim."""
        began, failed, forwarded = time.monotonic(), None, False
        touched, kill_at = began, None
        while None in (statuses := [launcher.poll() for launcher in launchers]):
            now = time.monotonic()
            if now - touched > 1:
                # Should this process be killed, the lock's time tells how long the run had lasted.
                with contextlib.suppress(OSError):
                    os.utime(self.lock)
                touched = now
            if failed is None and any(status not in (None, 0, STOPPED) for status in statuses):
                failed = now
            has_lingered = failed and now - failed > _LINGER_SECONDS and not forwarded
            if has_lingered or self.signals.received.count(signal.SIGINT) > 1:
                break
            if self.signals.received and not forwarded:
                forwarded = True
                again = b" Press Ctrl-C again to end it at once." if signal.SIGINT in self.signals.received else b""
                self.log(b"sm-launch: stopping, with time for the job to save.%s\n" % again)
                # A signal is passed on. So is a stop, to the launchers of an earlier release, which watch for nothing.
                if not (self.signals.asked and (self.containers[0].code / PACKAGE / "host" / "job_state.py").exists()):
                    for launcher in launchers:
                        launcher.terminate()
            if kill_at is None and (self.signals.asked or time.time() >= self.ends):
                JobState(self.ends, stopping=True).write(self.state_file)
                kill_at = now + GRACE_SECONDS
            if kill_at and now > kill_at:
                break
            if not (forwarded or kill_at or any(statuses)) and reclaims(now - began):
                return True
            time.sleep(0.02)
        return False

    def _reason(self, statuses: list[int | None], relays: list[Relay]) -> str:
        if reason := disk_runs.first_failure(self.record):
            return reason
        told = [line for relay in relays for line in relay.last_lines(50) if line.startswith(REASON_MARK)]
        if told:
            return told[0].removeprefix(REASON_MARK)
        index, status = next((index, status) for index, status in enumerate(statuses) if status)
        host = self.containers[index].host
        if status < 0:
            return f"{host} was lost: its launcher was killed by {signal_name(-status)}."
        return f"The launcher on {host} exited with status {status}:\n" + "\n".join(relays[index].last_lines(5))[-900:]


@contextlib.contextmanager
def _free_ports() -> Iterator[tuple[int, int]]:
    """Two ports on loopback. On Linux they stay bound, unlistened, so that no one else is given them meanwhile."""
    with socket.socket() as first, socket.socket() as second:
        for each in (first, second):
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            each.bind(("127.0.0.1", 0))
        ports = first.getsockname()[1], second.getsockname()[1]
        if sys.platform != "linux":
            first.close()
            second.close()
        yield ports
