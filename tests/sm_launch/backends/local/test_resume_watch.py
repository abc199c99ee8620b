import os

import pytest

from sm_launch.backends.local.resume_watch import ResumeWatch
from sm_launch.describe_runs import describe_run
from sm_launch.runs.status import Interruption
from tests.sm_launch.serving.serving_runs import finished
from tests.support import write


def watching(*kept):
    record = finished(None)
    write(record.log, "resuming from checkpoint-1\n")
    files = [write(record.folder / "hosts" / "algo-1" / "checkpoints" / name, "state") for name in kept]
    watch = ResumeWatch(record)
    watch.mark_unread()
    return record, watch, files


@pytest.mark.parametrize(
    ("log", "step", "said"),
    [
        ("resuming from checkpoint-8\n", 8, "resumed from step 8"),
        ("training starts at step 20\ntraining starts at step 3\ntraining starts at step 0\n", 3, "from step 3"),
        ("resuming from checkpoint-8\ntraining starts at step 0\n", 0, "started again"),
        ("warning: there is no whole checkpoint, so training starts from the beginning\n", 0, "started again"),
    ],
)
def test_the_verdict_is_what_the_new_hosts_said(log, step, said):
    record, watch, _ = watching("checkpoint-8/state")
    with record.log.open("a") as file:
        file.write(log)
    record.update(interruption=watch.verdict(has_completed=True))
    assert record.run.interruption == Interruption("resumed" if step else "started_again", step)
    assert said in describe_run(record)


def test_a_script_that_says_nothing_is_judged_by_what_it_reads():
    _, watch, (_, newest) = watching("step_4.pt", "step_8.pt")
    assert watch.verdict(has_completed=False) == Interruption("unknown")
    newest.read_bytes()
    if not newest.stat().st_atime:
        assert watch.verdict(has_completed=True) == Interruption("unknown")
        return
    os.remove(newest)
    assert watch.verdict(has_completed=True) == Interruption("resumed", 8)


def test_a_job_with_no_checkpoint_has_started_again():
    assert watching()[1].verdict(has_completed=False) == Interruption("started_again", 0)
