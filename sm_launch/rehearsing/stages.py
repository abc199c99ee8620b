"""The stages of a job's life, what became of each, and how that is shown."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, get_args

from sm_launch.entry_points.shared.wording import plural
from sm_launch.errors import JobError

Name = Literal[
    "install", "train", "evaluate", "checkpoint", "kill", "resume", "deadline", "save", "pack", "serve", "answer"
]  # fmt: skip
NAMES: tuple[Name, ...] = get_args(Name)


class Failed(Exception):
    def __init__(self, stage: Name, reason: str) -> None:
        super().__init__(reason)
        self.stage, self.reason = stage, reason


@dataclass
class Stage:
    name: Name
    # This is None for a stage that was not rehearsed.
    passed: bool | None = None
    seconds: float = 0.0
    detail: str = "not reached"


@dataclass
class Outcome:
    stages: dict[Name, Stage] = field(default_factory=lambda: {name: Stage(name) for name in NAMES})
    scaled_down: list[str] = field(default_factory=list)
    log: str = ""

    @property
    def failure(self) -> Stage | None:
        return next((stage for stage in self.stages.values() if stage.passed is False), None)

    def note(self, name: Name, passed: bool | None, detail: str) -> None:
        self.stages[name].passed, self.stages[name].detail = passed, detail

    @contextlib.contextmanager
    def timing(self, name: Name) -> Iterator[None]:
        """Count the block's time for the stage, and a refusal within it as the stage's failure."""
        began = time.monotonic()
        try:
            yield
        except JobError as error:
            raise Failed(name, str(error).removeprefix("error: ")) from None
        finally:
            self.stages[name].seconds += time.monotonic() - began

    def as_json(self) -> dict[str, object]:
        stages = self.stages.values()
        return {
            "passed": not self.failure,
            "scaled_down": self.scaled_down,
            "stages": [{**vars(each), "seconds": round(each.seconds, 2)} for each in stages if each.passed is not None],
            "not_rehearsed": [{"name": each.name, "detail": each.detail} for each in stages if each.passed is None],
            "log": self.log,
        }

    def describe(self) -> str:
        lines = ["", "Scaled down:", *(f"  {sentence}" for sentence in self.scaled_down)] if self.scaled_down else []
        lines.append("")
        for stage in self.stages.values():
            word = {True: "passed", False: "FAILED", None: "-"}[stage.passed]
            seconds = "" if stage.passed is None else f"{stage.seconds:.1f} s"
            detail = stage.detail.replace("\n", "\n" + " " * 30)
            lines.append(f"  {stage.name:<10}  {word:<6} {seconds:>7}  {detail}")
        left = sum(stage.passed is None for stage in self.stages.values())
        if self.failure:
            verdict = f"The job would fail at the stage {self.failure.name}."
        elif left:
            verdict = f"The job passed, but {plural(left, 'stage')} could not be rehearsed."
        else:
            verdict = "The job passed every stage."
        return "\n".join([*lines, "", f"{verdict} Nothing was submitted. The log is {self.log}"])
