"""How a run stands: the part of its record that changes. Records store these, so a new field needs a default."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel

from sm_launch.runs.finished_trials import Trial

Status = Literal["InProgress", "Completed", "Failed", "Stopped"]

# SageMaker hands back the text of a failure and nothing else, so its kind has to be read from that. Only this module
# does so. The launchers and the trainer end a reason with such a sentence where they know the fix.
_ADVICE = re.compile(r"[.\n] ?(Try|Lower|Raise|Choose|Give|Set|Add|Leave|End|Ask|Use|Check|Install|Did you mean)\b")
# Nothing in the job is at fault, and resuming is the remedy.
_LOST = re.compile(r" was lost: |went down|nodes (failed|did not boot)|before Slurm had the job")
# The launchers' words, those of torch, XLA, Python and C++, and SageMaker's and Slurm's own.
_OUT_OF_MEMORY = re.compile(
    r"out.of.(host )?memory|MemoryError|can(no|')t allocate memory|not enough memory|std::bad_alloc"
    r"|use an instance type with more memory",
    re.IGNORECASE,
)
_MODEL_LEFT = re.compile(r"left (checkpoint-\d+ and )?a model\.")
_KEPT = re.compile(r"from step (\d+), was kept")
_DIVERGED = re.compile(r"the loss became \S+ at step (\d[\d,]*)")


@dataclass(frozen=True)
class Interruption:
    """What a job was seen to do after a rehearsed spot reclaim."""

    verdict: Literal["resumed", "started_again", "not_interrupted", "unknown"]
    # None if it resumed, and the step is not known.
    step: int | None = None


@dataclass(frozen=True)
class Run:
    """How a run stands. Its three places are folders for a rehearsal and S3 URIs on SageMaker."""

    name: str
    backend: str
    status: Status
    failure_reason: str | None
    model_dir: str
    output_dir: str
    checkpoint_dir: str
    metrics: dict[str, Any] = field(default_factory=dict)
    # In ISO 8601 and UTC.
    created: str | None = None
    # What a run in progress is doing.
    stage: str | None = None
    # Of a run on SageMaker, over all of its jobs. The time is that of each instance.
    billed_seconds: int | None = None
    cost_usd: float | None = None
    spot_savings_percent: float | None = None
    spot_savings_usd: float | None = None
    # The time taken, over all of its attempts that have ended. On SageMaker, without the wait for instances.
    seconds: float | None = None
    # Those that had finished when the run last ended.
    trials: list[Trial] = field(default_factory=list)
    # Whether it completed with no weights in its model folder.
    lacks_model: bool = False
    interruption: Interruption | None = None


class Bill(BaseModel):
    """A finished job's seconds on each instance. Spot is billed as fewer seconds at the on-demand price."""

    billed: int = 0
    trained: int = 0
    warm_pool: int = 0
    still_warm: bool = False
    # The type that SageMaker chose, if the job named several.
    instance: str | None = None


class Jobs(BaseModel):
    """What is known of a run's training jobs. Each resume starts a new one."""

    earlier: list[str] = []
    # Whether SageMaker has been seen to have the latest.
    confirmed: bool = False
    bills: dict[str, Bill] = {}
    # From `resume --budget`, in place of the plan's.
    budget: float | None = None
    # When the attempt that is going on began, for a run that SageMaker does not time.
    since: float | None = None
    # When SageMaker began to bill the latest job, and the type that it chose if the job named several.
    billed_since: float | None = None
    instance: str | None = None
    # Whether what other machines need to know of the run was put in S3.
    is_shared: bool = False
    # Whether `clean` has removed any of the run's files.
    is_cleaned: bool = False

    def next(self, latest: str, budget: float | None) -> "Jobs":
        """What is known when a job follows the one named ``latest``."""
        earlier = [*self.earlier, latest] if self.confirmed else self.earlier
        return Jobs(earlier=earlier, bills=self.bills, budget=budget or self.budget, is_shared=self.is_shared)

    @property
    def is_still_warm(self) -> bool:
        return any(bill.still_warm for bill in self.bills.values())


def has_remedy(failure_reason: str) -> bool:
    return bool(_ADVICE.search(failure_reason) or _LOST.search(failure_reason))


def is_out_of_memory(failure_reason: str) -> bool:
    return bool(_OUT_OF_MEMORY.search(failure_reason))


def left_a_model(stop_reason: str) -> bool:
    return bool(_MODEL_LEFT.search(stop_reason))


def step_kept(failure_reason: str) -> int | None:
    """The step of the model that a run kept after it diverged."""
    match = _KEPT.search(failure_reason)
    return int(match[1]) if match else None


def diverged_at(failure_reason: str) -> int | None:
    match = _DIVERGED.search(failure_reason)
    return int(match[1].replace(",", "")) if match else None
