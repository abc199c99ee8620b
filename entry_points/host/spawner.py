"""This host's spawner and workers, as their supervisor sees them."""

from __future__ import annotations

import array
import contextlib
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass
from typing import Callable

from ..shared import failure_reasons, folders
from ..shared.failure_reasons import Failure
from ..shared.socket_messages import MOST_BYTES, SOCKET_VARIABLE, STACK_SIGNAL, Channel, Message, decode
from . import process_tree
from .commands import Command
from .launcher_log import Relay, emit, own_reason, say

# How torch.distributed.launch and torch's own spawn report the first worker that failed.
_SPAWNER_REPORT = re.compile(
    r"failed \(exitcode: (?P<status>-?\d+)\) local_rank: (?P<rank>\d+)"
    r"|process (?P<index>\d+) terminated with (signal (?P<signal>SIG\w+)|exit code (?P<code>\d+))"
)
_FRAME = re.compile(r'File "(.+)", line (\d+) in (.+)')


@dataclass
class _Worker:
    name: str
    rank: int
    local_rank: int
    pid: int
    channel: Channel
    relay: Relay
    reported: bool = False


class Workers:
    def __init__(
        self, host: str, on_failure: Callable[[Failure, float], None], on_step: Callable[[Message], None]
    ) -> None:
        """``on_failure`` gets each failure, and the monotonic time at which it happened."""
        self._host, self._on_failure, self._on_step = host, on_failure, on_step
        self._mark = process_tree.new_mark()
        # The path of a Unix socket holds about 100 bytes.
        folder = tempfile.mkdtemp(prefix="sm-launch-", dir=None if len(tempfile.gettempdir()) < 60 else "/tmp")
        self._reaper = process_tree.Reaper(self._mark, folder)
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(os.path.join(folder, "workers"))
        self._listener.listen(128)
        self._listener.setblocking(False)
        self._workers: list[_Worker] = []
        self._spawner: subprocess.Popen[bytes] | None = None
        self._spawner_relays: list[Relay] = []
        self._started = self._progress = time.monotonic()
        self._expected = 0
        self._stopping = False
        self.status: int | None = None

    def start(self, command: Command, first_rank: int, progress_seconds: float) -> None:
        environment = {
            **os.environ,
            **command.variables,
            self._mark: "1",
            SOCKET_VARIABLE: self._listener.getsockname(),
            "SM_LAUNCH_FIRST_RANK": str(first_rank),
            "SM_LAUNCH_PROGRESS_SECONDS": str(progress_seconds),
        }
        (out, out_end), (errors, errors_end) = os.pipe(), os.pipe()
        self._spawner = subprocess.Popen(
            command.words,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=out_end,
            stderr=errors_end,
            start_new_session=True,
        )
        os.close(out_end)
        os.close(errors_end)
        self._reaper.watch_group(self._spawner.pid)
        # torch.distributed.launch complains at length of its own deprecation and of workers whose failure we report.
        write_errors = self._write_spawner_log if "torch.distributed.launch" in command.words[:3] else emit
        prefix = f"[{self._host}] "
        self._spawner_relays = [Relay(out, prefix, emit), Relay(errors, prefix, write_errors)]
        self._started = self._progress = time.monotonic()
        self._expected = command.workers

    @property
    def sockets(self) -> list[socket.socket]:
        return [self._listener, *(worker.channel.socket for worker in self.running)]

    @property
    def running(self) -> list[_Worker]:
        return [worker for worker in self._workers if not worker.channel.closed]

    @property
    def last_progress(self) -> float:
        return max([self._progress, *(worker.relay.active for worker in self._workers)])

    def poll(self) -> None:
        ended = self._spawner.poll() if self._spawner and self.status is None else None
        self._accept_workers()
        for worker in self.running:
            self._listen(worker)
        if ended is not None:
            self.status = ended
            if ended and not any(worker.reported for worker in self._workers):
                self._report_spawner_exit(ended)

    def can_save(self) -> bool:
        """Whether `stop` would leave the workers alive to save."""
        return bool(self.running) and all(process_tree.handles(each.pid, signal.SIGTERM) for each in self.running)

    def stop(self) -> None:
        """Ask each worker to stop. They are asked directly, because torch would allow them only 30 s."""
        if not self._stopping:
            self._stopping = True
            for worker in self.running:
                process_tree.send(worker.pid, signal.SIGTERM)

    def dump_stacks(self) -> str:
        """Have each worker write its stacks to the log. Returns where each one is, in brief."""
        places = []
        for worker in self.running:
            process_tree.send(worker.pid, STACK_SIGNAL)
        time.sleep(0.5)
        for worker in self._workers:
            place = "has finished" if worker.channel.closed else _place(worker.relay.last_lines(400))
            places.append(f"rank {worker.rank} {place}")
        if len(self._workers) < self._expected and self.status is None:
            places.append(f"{self._expected - len(self._workers)} of {self._expected} workers never started")
        return f"{self._host}: " + ", ".join(places)

    def close(self) -> None:
        """End whatever is left, and let the log catch up."""
        self._reaper.reap()
        if self._spawner:
            self._spawner.kill()
            self._spawner.wait()
        for relay in [*self._spawner_relays, *(worker.relay for worker in self._workers)]:
            relay.wait(2)
        for each in self.sockets:
            each.close()

    def _accept_workers(self) -> None:
        while True:
            try:
                connection, _ = self._listener.accept()
            except BlockingIOError:
                return
            connection.settimeout(5)
            descriptors = array.array("i")
            try:
                data, extra, _, _ = connection.recvmsg(MOST_BYTES, socket.CMSG_SPACE(descriptors.itemsize))
            except OSError:
                data, extra = b"", []
            hello = decode(data)
            if not (hello and extra):
                connection.close()
                continue
            descriptors.frombytes(extra[0][2])
            relay = Relay(descriptors[0], f"[{self._host} rank {hello['rank']}] ", emit)
            name = f"{self._host}, rank {hello['rank']}"
            worker = _Worker(name, hello["rank"], hello["local_rank"], hello["pid"], Channel(connection), relay)
            self._workers.append(worker)
            self._reaper.watch_group(hello["group"])
            if self._stopping:
                process_tree.send(worker.pid, signal.SIGTERM)
            worker.channel.send("welcome")

    def _listen(self, worker: _Worker) -> None:
        for message in worker.channel.receive():
            if message["kind"] == "progress":
                self._progress = time.monotonic()
            elif message["kind"] == "step":
                self._on_step(message)
            elif message["kind"] == "raised":
                worker.reported = True
                failure = failure_reasons.raised(worker.name, message["what"], message["where"], message["is_mistake"])
                self._on_failure(failure, time.monotonic())
        if worker.channel.closed and not worker.reported and not self._stopping:
            status = process_tree.exit_status(worker.pid)
            if status:
                self._report_exit(worker, status)

    def _report_exit(self, worker: _Worker, status: int) -> None:
        now = time.monotonic()
        worker.reported = True
        worker.relay.wait(0.2)
        lines = worker.relay.last_lines(400)
        fatal = [i for i, line in enumerate(lines) if line.startswith("Fatal Python error")]
        if fatal and status < 0:
            place = _place(lines[fatal[-1] :], "Current thread")
            lines = [*lines[: fatal[-1]][-4:], f"(It {place}.)"]
        lines = own_reason() or lines
        self._on_failure(failure_reasons.ended(worker.name, status, now - self._started, lines[-5:]), now)

    def _report_spawner_exit(self, status: int) -> None:
        self._spawner_relays[1].wait(0.2)
        lines = self._spawner_relays[1].last_lines(400)
        report = _SPAWNER_REPORT.search("\n".join(lines))
        for worker in self._workers:
            if report and worker.local_rank == int(report["rank"] or report["index"]):
                named = report["signal"] and -signal.Signals[report["signal"]]
                return self._report_exit(worker, named or int(report["status"] or report["code"]))
            if self._spawner and worker.pid == self._spawner.pid:
                return self._report_exit(worker, status)
        now = time.monotonic()
        lines = lines or self._spawner_relays[0].last_lines(5)
        if not self._stopping:
            say("the spawner failed:\n" + "\n".join(lines[-40:]))
        failure = failure_reasons.ended(f"The spawner on {self._host}", status, now - self._started, lines[-3:])
        return self._on_failure(failure, now)

    def _write_spawner_log(self, lines: bytes) -> None:
        output = folders.output_data()
        if output:
            with contextlib.suppress(OSError), open(output / "launch" / f"{self._host}.log", "ab") as file:
                file.write(lines)


def _place(lines: list[str], heading: str = "hread 0x") -> str:
    """The innermost line of the user's own code in the last stack under ``heading`` (the main thread's is last)."""
    starts = [i for i, line in enumerate(lines) if heading in line]
    frames = [match for match in map(_FRAME.search, lines[starts[-1] :] if starts else []) if match]
    if not frames:
        return "gave no stack"
    own = [frame for frame in frames if not failure_reasons.is_library(frame[1])]
    file, line, function = (own or frames)[0].groups()
    return f"is at {os.path.basename(file)}, line {line}, in {function}"
