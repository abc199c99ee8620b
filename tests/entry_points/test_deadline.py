"""How a job on SageMaker learns its time limit. tests/engines/test_toolkit.py has it under AWS's toolkit."""

import json
import socket
import time
from datetime import datetime, timezone

import pytest

from sm_launch import Checkpoints
from sm_launch.entry_points.host.deadline import AT_LIMIT, Deadline
from sm_launch.entry_points.host.job_state import STATE_VARIABLE, JobState, end_of
from sm_launch.entry_points.host.script_call import ScriptCall
from sm_launch.entry_points.manifest import Manifest
from sm_launch.entry_points.shared.cluster import Cluster
from tests.support import make_hosts, write

COUNTER = """
import os, pathlib, time
from sm_launch import Checkpoints
checkpoints = Checkpoints(on_stop=lambda: pathlib.Path(os.environ["SM_MODEL_DIR"], "weights").write_text("w"))
for step in range(1, 10_000):
    time.sleep(0.05)
    if checkpoints.due(step):
        with checkpoints.saving(step) as folder:
            (folder / "step").write_text(str(step))
"""


def at(seconds):
    return datetime.fromtimestamp(seconds, timezone.utc)


@pytest.mark.parametrize(
    ("start", "wait", "end"), [(100, 9000, 1600), (900, 9000, 1600), (100, 1200, 1200), (None, 9000, None)]
)
def test_spot_restarts_share_the_limit_and_the_wait_between_them_counts_only_against_max_wait(start, wait, end):
    stages = [("Starting", 0, 100), ("Downloading", 100, 200), ("Training", 200, 400), ("Interrupted", 400, 410)]
    stages.append(("Starting", 410, 900))
    job = {
        "CreationTime": at(0),
        "TrainingStartTime": start and at(start),
        "StoppingCondition": {"MaxRuntimeInSeconds": 1000, "MaxWaitTimeInSeconds": wait},
        "SecondaryStatusTransitions": [
            *({"Status": status, "StartTime": at(began), "EndTime": at(ended)} for status, began, ended in stages),
            {"Status": "Training", "StartTime": at(900)},
        ],
    }
    assert end_of(job) == end


@pytest.mark.parametrize(("save_seconds", "reason"), [(1, None), (200, AT_LIMIT)])
def test_a_job_whose_saves_are_slow_stops_earlier_unless_it_cannot_save(tmp_path, monkeypatch, save_seconds, reason):
    JobState(ends=time.time() + 400).write(tmp_path / "state.json")
    monkeypatch.setenv(STATE_VARIABLE, str(tmp_path / "state.json"))
    job = ScriptCall(tmp_path / "ddp_launcher.py", "train.py", [], Manifest(), bundled=True)
    deadline = Deadline(job, Cluster(("algo-1",), "algo-1", "lo", None), leads=True)
    monkeypatch.setattr("sys.sm_launch_listener", deadline.hear, raising=False)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with Checkpoints(tmp_path).saving(1) as folder:
        (folder / "state").touch()
        later = time.monotonic() + save_seconds
        monkeypatch.setattr("time.monotonic", lambda: later)
    assert deadline.reason_to_stop(lambda: False) is None
    assert deadline.reason_to_stop(lambda: True) == reason


@pytest.mark.parametrize(
    ("elapsed", "step", "is_measured", "reason"),
    [(10, 2, False, None), (1100, 100, False, AT_LIMIT), (10, 2, True, AT_LIMIT), (1100, 990, False, None)],
)
def test_a_guess_takes_a_third_of_the_time_at_most_and_a_job_that_is_nearly_done_goes_on(
    tmp_path, monkeypatch, elapsed, step, is_measured, reason
):
    began = time.time()
    JobState(ends=began + 1500).write(tmp_path / "state.json")
    monkeypatch.setenv(STATE_VARIABLE, str(tmp_path / "state.json"))
    job = ScriptCall(tmp_path / "ddp_launcher.py", "train.py", [], Manifest(), bundled=True)
    deadline = Deadline(job, Cluster(("algo-1",), "algo-1", "lo", None), leads=True)
    report = {"last_step": 1000, "seconds_to_stop": 3000, "seconds_to_finish": 100, "is_measured": is_measured}
    deadline.hear({**report, "step": 1})
    monkeypatch.setattr("time.time", lambda: began + elapsed)
    deadline.hear({**report, "step": step})
    assert deadline.reason_to_stop(lambda: True) == reason


@pytest.mark.usefixtures("nothing_left")
def test_a_restarted_job_that_cannot_ask_saves_early_and_waits_for_sagemaker_to_stop_it(tmp_path):
    (host,) = make_hosts(tmp_path, 1)
    write(host.config / "hyperparameters.json", json.dumps({"sagemaker_region": '"us-east-1"'}))
    notes = host.root / "checkpoints" / "sm-launch-jobs"
    write(notes / "job.seconds", "15")
    write(tmp_path / "src" / "train.py", COUNTER)
    # Under AWS's own runner, as with SMDDP, the worker keeps the time itself.
    job = {"TRAINING_JOB_NAME": "job", "SM_LAUNCH_MAX_RUN": "20", "SM_LAUNCH_SPOT": "1", "TORCHELASTIC_RUN_ID": "0"}
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        began = time.time()
        host.start(cwd=tmp_path / "src", AWS_ENDPOINT_URL=f"http://127.0.0.1:{closed.getsockname()[1]}", **job)
        assert host.wait() == 0, host.log
    assert time.time() - began > 5
    assert (notes / "job.stopped").read_text().startswith("Stopped at its time limit. It got to step")
    assert (host.root / "model" / "weights").read_text() == "w"
    assert float((notes / "job.seconds").read_text()) > 15
    assert "A stop keeps only the latest checkpoint" in host.log
