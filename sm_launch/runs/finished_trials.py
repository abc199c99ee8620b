"""A run's finished trials, as its launcher recorded them, and their mean by MLPerf's rule."""

import contextlib
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from sm_launch.entry_points.trials.trial_results import RESULTS
from sm_launch.plan import Plan

MOST_BYTES = 16 << 20
LEAST_FOR_A_MEAN = 3
# What is averaged, by its name in a trial.
MEASURES = "time_to_target", "samples_to_target", "throughput", "seconds"
_Amount = Annotated[float, Field(ge=0, lt=1e18)]


@dataclass(frozen=True)
class Trial:
    trial: int
    seed: int
    # `completed` is for a trial without a target.
    status: Literal["reached", "missed", "diverged", "completed"]
    # A name in the run's output_dir.
    log: str
    # From the workers' start to their end. For a resumed trial, since it was resumed.
    seconds: _Amount
    time_to_target: _Amount | None = None
    samples_to_target: Annotated[int, Field(ge=0, lt=10**18)] | _Amount | None = None
    resumed: bool = False
    caches_cleared: bool = False
    metrics: dict[str, Any] = field(default_factory=dict)

    @property
    def throughput(self) -> float | None:
        value = self.metrics.get("throughput_samples_per_second")
        return value if type(value) in (int, float) and 0 < (value or 0) < 1e18 else None

    @property
    def is_miss(self) -> bool:
        return self.status in ("missed", "diverged")


class _Stored(BaseModel):
    version: Literal[1]
    stamp: str
    trials: list[Trial]


def parse(data: bytes, plan: Plan) -> list[Trial]:
    """Nothing for a damaged file, or one of another run that has the same place for checkpoints."""
    try:
        stored = _Stored.model_validate_json(data)
    except ValidationError:
        return []
    return stored.trials if plan.trials and stored.stamp == plan.trials.stamp else []


def in_folders(plan: Plan, *folders: str | Path) -> list[Trial]:
    """The most that any of the folders tells."""
    found: list[Trial] = []
    for folder in folders if plan.trials else ():
        with contextlib.suppress(OSError), Path(folder, RESULTS).open("rb") as file:
            found = max(found, parse(file.read(MOST_BYTES), plan), key=len)
    return found


@dataclass(frozen=True)
class Score:
    trials: list[Trial]
    # One for each trial, finished or not.
    seeds: tuple[int, ...]

    @property
    def measure(self) -> str:
        """What makes a trial fast."""
        if any(each.status in ("reached", "missed") or "target_reached" in each.metrics for each in self.trials):
            return "time_to_target"
        return "throughput" if any(each.throughput for each in self.trials) else "seconds"

    @property
    def obstacle(self) -> str | None:
        """Why there is no mean."""
        planned, misses = len(self.seeds), sum(each.is_miss for each in self.trials)
        if planned < LEAST_FOR_A_MEAN:
            return f"it takes at least {LEAST_FOR_A_MEAN} trials to leave out the fastest and the slowest"
        if misses > 1:
            return f"{misses} trials missed or diverged, and MLPerf's rule allows one, as the slowest"
        if len(self.trials) < planned:
            return f"{len(self.trials)} of {planned} trials have finished"
        for each in self.trials:
            if each.resumed and not each.is_miss:
                return f"trial {each.trial} was resumed from a checkpoint, so its whole time is not known"
            if getattr(each, self.measure) is None and not each.is_miss:
                return f"trial {each.trial} gave no {self.measure.replace('_', ' ')}"
        return None

    @property
    def counted(self) -> list[Trial]:
        """All but the fastest and the slowest. A miss is the slowest."""
        if self.obstacle:
            return []
        measure = self.measure
        results = [each for each in self.trials if not each.is_miss]
        ranked = sorted(results, key=lambda each: getattr(each, measure), reverse=measure == "throughput")
        return ranked[1 : len(self.trials) - 1]

    @property
    def mean(self) -> dict[str, float]:
        """Of each measure that all the counted trials have."""
        counted = self.counted
        columns = {name: [getattr(each, name) for each in counted] for name in MEASURES}
        return {name: statistics.fmean(values) for name, values in columns.items() if values and None not in values}

    def summary(self) -> str:
        mean = self.mean
        if not mean:
            return f"No mean: {self.obstacle}."
        if self.measure == "time_to_target":
            samples = f" and {mean['samples_to_target']:,.0f} samples" if "samples_to_target" in mean else ""
            value = f"{mean['time_to_target']:,.1f} s{samples} to the target"
        elif self.measure == "throughput":
            value = f"{mean['throughput']:,.1f} samples/s"
        else:
            value = f"{mean['seconds']:,.1f} s of wall time"
        miss = "".join(f" Trial {t.trial} {t.status}, and counts as the slowest." for t in self.trials if t.is_miss)
        return f"Mean without the fastest and the slowest: {value}.{miss}"
