import io

import pytest

from sm_launch.checks.review import review
from sm_launch.console import Console
from sm_launch.planning.draft import draft
from sm_launch.spec import make_spec
from tests.support import write


@pytest.fixture
def check(tmp_path):
    """All findings for a job. Takes the text of train.py (None for the built-in trainer), other files, and job keys."""
    counter = iter(range(10_000))

    def run(script=None, files=None, online=False, **keys):
        folder = tmp_path / f"source-{next(counter)}"
        for name, text in (files or {}).items():
            write(folder / name, text)
        if script is not None:
            keys["script"] = write(folder / "train.py", script)
        job = review(draft(make_spec(keys), "check-online" if online else "check"), Console(io.StringIO()))
        return list(job.plan.findings)

    return run
