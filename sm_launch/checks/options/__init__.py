"""A job's options, held against those that its script or the built-in trainer takes."""

from __future__ import annotations

from collections.abc import Iterator

from sm_launch.checks.job import Job
from sm_launch.checks.options import quotes, script, trainer
from sm_launch.errors import Finding


def findings(job: Job) -> Iterator[Finding]:
    yield from quotes.findings(job)
    if job.plan.task:
        yield from trainer.findings(job)
    elif job.program:
        yield from script.findings(job, job.program)
