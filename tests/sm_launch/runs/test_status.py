"""The kind of a failure is read from its text, so these tests fail if a message and its pattern drift apart."""

import pytest

from sm_launch.backends.local import local_backend
from sm_launch.backends.slurm import job_notes
from sm_launch.entry_points.shared import failure_reasons
from sm_launch.runs.status import has_remedy


@pytest.mark.parametrize(
    "reason",
    [
        local_backend._KILLED,
        *(reason for status, reason in job_notes._BY_SLURM.values() if status == "Failed"),
        failure_reasons.raised("algo-1", "RuntimeError: CUDA out of memory", "train.py, line 3").text,
        failure_reasons.ended("algo-1", -9, 5, []).text,
    ],
)
def test_a_reason_that_gives_advice_or_blames_the_machine_has_a_remedy(reason):
    assert has_remedy(reason)


def test_a_script_s_own_error_has_no_remedy():
    assert not has_remedy(failure_reasons.raised("algo-1", "KeyError: 'text'", "train.py, line 3").text)
