"""One start of a job's hosts, watched through the events that its workers write."""

import json
import time
from collections.abc import Callable
from typing import Literal

from sm_launch.backends.local.hosts import Ending, Hosts
from sm_launch.entry_points.worker.probe import EVENTS, Event, Order
from sm_launch.entry_points.worker.run_script import PROBE_VARIABLE
from sm_launch.rehearsing.stages import NAMES, Name

Goal = Literal["kill", "stop", "end"]
_LEADER = "algo-1/0"
# The limit is put this near, so that the launcher has to stop the job at once.
_LIMIT_SECONDS = 2.0


class Start:
    def __init__(self, hosts: Hosts, goal: Goal, patience: float, say: Callable[[str], None]) -> None:
        self._hosts, self.goal, self._patience, self._say = hosts, goal, patience, say
        self._file = hosts.record.folder / "probe" / goal / EVENTS
        self._file.parent.mkdir(parents=True)
        self._file.touch()
        self._read_bytes = 0
        self.events: list[Event] = []
        self.ending = Ending()
        self.is_out_of_patience = False
        # When the hosts were set up, launched, interrupted and gone.
        self.began = self.launched = self.interrupted = self.ended = 0.0

    def run(self) -> None:
        plan = self._hosts.record.plan
        order = Order(str(self._file.parent), self.goal, self.goal != "kill", bool(plan.gpus) or not plan.has_full_size)
        self.began = time.time()
        try:
            self.ending = self._hosts.attempt(self._should_kill, {PROBE_VARIABLE: json.dumps(order)})
        finally:
            self.ended = time.time()
            self._read()

    def texts(self, kind: str) -> list[str]:
        return list(dict.fromkeys(event.text for event in self.events if event.kind == kind))

    def workers(self, *kinds: str) -> set[str]:
        return {event.worker for event in self.events if event.kind in kinds}

    def broken_stage(self) -> Name:
        """That of the first worker to fail. One that crashed or hangs has told only of the stage that it entered."""
        ended = self.workers("ended")
        stages = [event.text for event in self.events if event.kind == "stage" and event.worker not in ended]
        # A job whose workers have all ended well can fail only for what they saved.
        found = [*self.texts("failed"), *stages[::-1], "save" if ended else "train"][0]
        return next(name for name in NAMES if name == found)

    def seconds(self) -> dict[str, float]:
        """The time that the leader spent in each stage."""
        marks = [(self.began, "install" if self.goal == "kill" else "resume")]
        marks += [(self.launched, "train")] if self.goal == "kill" and self.launched else []
        marks += [(each.time, each.text) for each in self.events if each.kind == "stage" and each.worker == _LEADER]
        if self.interrupted:
            marks = [mark for mark in marks if mark[0] < self.interrupted]
            marks.append((self.interrupted, "kill" if self.goal == "kill" else "deadline"))
        seconds: dict[str, float] = dict.fromkeys(NAMES, 0.0)
        for (since, stage), (until, _) in zip(marks, [*marks[1:], (self.ended, "")], strict=True):
            seconds[stage] += until - since
        return seconds

    def _should_kill(self, seconds: float) -> bool:
        self.launched = self.launched or time.time()
        self._read()
        size = self._hosts.size
        are_all_at_work = len(self.workers("stepped", "ended")) >= size.hosts * size.workers
        if self.workers("waiting") and are_all_at_work and not (self.interrupted or self.workers("failed")):
            self.interrupted = time.time()
            if self.goal == "kill":
                self._say("killing every host without warning, as a spot reclaim does")
                return True
            self._say("bringing the time limit forward to now")
            self._hosts.move_limit(self.interrupted + _LIMIT_SECONDS)
        self.is_out_of_patience = seconds > self._patience
        return self.is_out_of_patience

    def _read(self) -> None:
        with self._file.open("rb") as file:
            file.seek(self._read_bytes)
            lines = [line for line in file if line.endswith(b"\n")]
        self._read_bytes += sum(map(len, lines))
        self.events += [Event(*json.loads(line)) for line in lines]
