"""A job's options, held against those that its script or the built-in trainer takes."""

from collections.abc import Iterator

from sm_launch.checks.options import quotes, script_options, trainer_options
from sm_launch.errors import Finding
from sm_launch.planning.draft import Draft


def findings(job: Draft) -> Iterator[Finding]:
    yield from quotes.findings(job)
    if job.plan.task:
        yield from trainer_options.findings(job)
    elif job.program:
        yield from script_options.findings(job, job.program)
