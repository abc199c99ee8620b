"""What the release 43fb70c stored is listed, resumed and served by today's command line."""

import gzip
import hashlib
import json
import shutil
import sys
import tarfile
from pathlib import Path

import boto3
import pytest

from sm_launch.plan import Plan
from tests.cloud import command
from tests.support import ROLE

SAMPLES = Path(__file__).parent / "43fb70c" / "samples.tar.xz"
FINISHED_ROW, STOPPED_ROW = "pauses-99c2eb79", "pauses-878f1766"


@pytest.fixture(autouse=True)
def root(tmp_path, home, monkeypatch):
    """The samples as if they had been made here: the runs in the home folder, and the user's files beside it."""
    places = {"@ROOT@/home": str(home), "@ROOT@": str(tmp_path), "@PYTHON@": sys.executable}
    with tarfile.open(SAMPLES) as tar:
        for member in tar:
            path = home / member.name[5:] if member.name.startswith("home/") else tmp_path / member.name
            if member.isdir():
                path.mkdir(exist_ok=True)
            elif path.suffix == ".tar":
                path.with_suffix(".tar.gz").write_bytes(gzip.compress(tar.extractfile(member).read(), 1))
            else:
                path.write_bytes(replaced(tar.extractfile(member).read().decode(), places).encode())
    # A sweep knows a row's job by a digest that covers its paths. These are the texts that the release digested.
    digests = json.loads((tmp_path / "digests.json").read_text())
    here = {digest: hashlib.sha256(text.encode()).hexdigest()[:12] for digest, text in digests.items()}
    sweep = home / "sweeps" / "pauses" / "sweep.json"
    sweep.write_text(replaced(sweep.read_text(), here))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def ask(capfd):
    def run(*words):
        status, out, err = command(capfd, *words, "--json")
        assert status == 0, err
        return json.loads(out)

    return run


@pytest.fixture
def endpoint(aws, home):
    """The account as the release's `deploy` left it."""
    made = json.loads((home / "runs" / "cloud" / "endpoint.json").read_text())
    name, sagemaker = made["name"], boto3.client("sagemaker")
    container = {"Image": made["image"], "ModelDataUrl": made["model_data"]}
    variant = {"VariantName": "AllTraffic", "ModelName": name, "InstanceType": made["instance"]}
    sagemaker.create_model(ModelName=name, PrimaryContainer=container, ExecutionRoleArn=ROLE)
    sagemaker.create_endpoint_config(EndpointConfigName=name, ProductionVariants=[variant])
    sagemaker.create_endpoint(EndpointName=made["endpoint"], EndpointConfigName=name)


def replaced(text, changes):
    for old, new in changes.items():
        text = text.replace(old, new)
    return text


def as_far_as(old, new):
    """Today's value without the keys that have been added since the old one."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: as_far_as(old[key], value) for key, value in new.items() if key in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(as_far_as, old, new))
    return new


def test_runs_status_and_report_answer_as_the_release_did(root, ask, endpoint):
    answers = json.loads((root / "answers.json").read_text())
    assert {run["name"]: run["status"] for run in answers["runs"]["runs"]} == {
        **dict.fromkeys(["cloud", "repeated", FINISHED_ROW], "Completed"),
        **dict.fromkeys(["stopped", STOPPED_ROW], "Stopped"),
    }
    for question, answer in answers.items():
        assert as_far_as(answer, ask(*question.split())) == answer, question


def test_stored_plans_are_written_back_as_they_were(root, home):
    plans = {path.parent.name: json.loads(path.read_text())["plan"] for path in home.glob("runs/*/run.json")}
    plans["slurm"] = json.loads((root / "slurm-plan.json").read_text())
    # A dry run prints these beside what a record would hold.
    del plans["slurm"]["max_cost"], plans["slurm"]["origins"]
    assert plans["slurm"]["slurm"]["gpus"] == 2
    assert plans["slurm"]["warnings"]
    for stored in plans.values():
        written = Plan.model_validate(stored).as_json()
        assert as_far_as(stored, written) == stored
        assert written["sagemaker"] == stored["sagemaker"]


def test_a_stopped_run_goes_on_from_its_checkpoint(root, ask, nothing_left):
    # The run's bundle has all of the code.
    shutil.rmtree(root / "code")
    run = ask("resume", "stopped")
    assert (run["status"], run["metrics"]["began_at"], run["metrics"]["global_step"]) == ("Completed", 3, 5)
    ask("fetch", "stopped", "model")
    assert json.loads((root / "model" / "weights.json").read_text()) == {"step": 5, "total": 35}


def test_a_sweep_is_taken_up_where_it_stood(home, ask, nothing_left):
    finished = (home / "runs" / FINISHED_ROW / "run.json").read_text()
    sweep = ask("sweep", "code/train.py", "--data", "train=data", "--name", "pauses", "--grid", "pause_at=0,2")
    rows = [(run["name"], run["status"], run["metrics"]["began_at"]) for run in sweep["runs"]]
    assert rows == [(FINISHED_ROW, "Completed", 0), (STOPPED_ROW, "Completed", 2)]
    assert (home / "runs" / FINISHED_ROW / "run.json").read_text() == finished


def test_a_stored_model_answers_through_its_own_handlers(capfd, nothing_left):
    status, out, err = command(capfd, "predict", "repeated", '{"inputs": 2}')
    assert (status, json.loads(out or "null")) == (0, {"answer": 70}), err


def test_an_endpoint_is_listed_and_removed(ask, endpoint):
    [listed] = ask("runs")["endpoints"]
    assert (listed["name"], listed["status"]) == ("tickets", "InService")
    assert listed["usd_per_day"] == pytest.approx(24 * 0.7364)
    assert ask("undeploy", "cloud") == {"name": "cloud", "endpoint": "tickets", "left": []}
    sagemaker = boto3.client("sagemaker")
    assert sagemaker.list_endpoints()["Endpoints"] == []
    assert sagemaker.list_endpoint_configs()["EndpointConfigs"] == []
    assert sagemaker.list_models()["Models"] == []
    assert "endpoints" not in ask("runs")
