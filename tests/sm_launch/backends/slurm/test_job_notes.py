"""The batch script's last step, on notes and hosts' folders of the test's own making."""

import os
import subprocess
import sys

import pytest

from sm_launch.plan import Allocation, Plan
from sm_launch.runs import records
from sm_launch.runs.status import Run
from tests.support import write


@pytest.mark.parametrize(("code", "status", "reason"), [("0", "Completed", None), ("1", "Failed", "It broke.")])
def test_the_last_step_gathers_the_results_and_records_the_end(code, status, reason):
    folder = records.run_folder("job")
    places = (str(folder / name) for name in ("model", "output", "checkpoints"))
    allocation = Allocation(options={}, python="python")
    plan = Plan(name="job", backend="slurm", launcher="ddp", script="train.py", allocation=allocation)
    records.Record(Run("job", "slurm", "InProgress", None, *places), plan).update()
    files = {
        "slurm/job": "7\n",
        "slurm/7.end": f"{code} \n",
        "slurm/7.seconds": "20\n22\n",
        "hosts/node-1/model/weights.pt": "w",
        "hosts/node-1/output/data/metrics.json": '{"loss": 0.5}',
        "hosts/node-2/output/failure": "It broke.",
    }
    for name, text in files.items():
        write(folder / name, text)
    command = [sys.executable, "-m", "sm_launch.backends.slurm", "job"]
    subprocess.run(command, env={**os.environ, "SLURM_JOB_ID": "7"}, check=True)
    run = records.load("job").run
    assert (run.status, run.failure_reason, run.seconds, run.metrics) == (status, reason, 42, {"loss": 0.5})
    assert (folder / "model" / "weights.pt").read_text() == "w"
