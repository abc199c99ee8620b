"""What every check is given."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from sm_launch.analysis.program import Program
from sm_launch.bundle.packing import Bundle
from sm_launch.plan import Plan


@dataclass(frozen=True)
class Draft:
    # It may have faults already: with an instance its image can be None, and a channel's path need not exist.
    plan: Plan
    # None for the built-in trainer, and for a script that is not there.
    program: Program | None
    # Empty if it could not be collected.
    contents: Bundle
    # Given a dotted job key, " (job.yaml, line 9)" or nothing.
    where: Callable[[str], str]
    # The channels that are not downloaded yet, as the survey has them.
    urls: dict[str, tuple[str, str]] = field(default_factory=dict)
    # False for an estimator before its ``fit``: more options and channels may come, so none counts as missing.
    is_complete: bool = True
    # Options whose values only a pipeline's execution will give.
    deferred: frozenset[str] = frozenset()
