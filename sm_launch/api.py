"""``sm_launch.train``: the command of that name, for Python."""

from sm_launch.config.layers import combine
from sm_launch.console import Console
from sm_launch.control import finish
from sm_launch.prepare import start
from sm_launch.runs.status import Run
from sm_launch.spec import JobSpec


def train(spec: JobSpec | None = None, /, *, wait: bool = True, **keywords: object) -> Run:
    """Run a job as ``sm-launch train`` does, printing to standard error. Keywords are job keys, and outrank ``spec``.

    A job that fails is returned with the status ``Failed``. One that cannot start raises ``JobError``.
    """
    console = Console()
    return finish(start(combine(spec, keywords), console), console, wait)
