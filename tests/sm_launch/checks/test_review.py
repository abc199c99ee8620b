"""The checks of a job's keys, and the way that all checks are run."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from sm_launch import JobError, make_estimator
from sm_launch.errors import CHECK_NAMES
from sm_launch.prepare import prepare
from sm_launch.spec import make_spec
from tests.support import ROLE, ROOT, sm_launch, write

G5 = {"instance": "ml.g5.xlarge"}
SCRIPT = """
import argparse, os, torch
parser = argparse.ArgumentParser()
parser.add_argument("--learning_rate", type=float, required=True)
parser.add_argument("--data", default=os.environ["SM_CHANNEL_TRAIN"])
parser.parse_args()
torch.save({}, os.path.join(os.environ["SM_MODEL_DIR"], "model.pt"))
"""


def metric(pattern):
    return {"metric_definitions": [{"Name": "loss", "Regex": pattern}]}


# The check, a job with the mistake, what makes it right, and part of the message.
MISTAKES = [
    ("instance", {"instance": "g5.xlarg"}, {"instance": "g5.xlarge"}, "Did you mean ml.g5.xlarge?"),
    ("instance", {**G5, "procs": 2}, {"procs": 1}, "too few for 2 workers"),
    ("name", {**G5, "name": "my_job"}, {"name": "my-job"}, "such as my-job"),
    ("name", {**G5, "name": "a" * 64}, {"name": "a" * 63}, "up to 63"),
    ("limits", {**G5, "environment": {"A": "x" * 513}}, {"environment": {"A": "x" * 512}}, "at most 512"),
    ("limits", {**G5, "tags": {"a": "b;c"}}, {"tags": {"a": "b c/é"}}, "Tags[0].Value does not match"),
    (
        "limits",
        {**G5, "data": {f"c{n}": "s3://bucket/c" for n in range(21)}},
        {"data": {f"c{n}": "s3://bucket/c" for n in range(20)}},
        "at most 20",
    ),
    ("metrics", {**G5, **metric("loss=([0-9")}, metric("loss=([0-9]+)"), "is not valid"),
    ("metrics", {**G5, **metric("loss=(?:[0-9]+)")}, metric("loss=(?<loss>[0-9]+)"), "captures nothing"),
    ("kernels", {"instance": "p5.4xlarge", "pytorch_version": "1.13"}, {"pytorch_version": "2.2"}, "for the H100"),
    ("compiler", {"instance": "g6.xlarge", "smtc": True}, G5, "does not run on ml.g6.xlarge"),
    ("compiler", {**G5, "smtc": True, "image": "own:1"}, {"image": None}, "only in AWS's own images"),
    ("smddp", {"instance": "g5.48xlarge", "smddp": True}, {"instance": "p4d.24xlarge"}, "Use ml.p3.16xlarge"),
    ("spot", {**G5, "spot": True, "max_run": 600, "max_wait": 599}, {"max_wait": 600}, "shorter than max_run"),
    ("spot", {**G5, "spot": True, "keep_alive_period_in_seconds": 60}, {"spot": False}, "kept warm"),
]


@pytest.mark.parametrize(("name", "job", "remedy", "words"), MISTAKES)
def test_a_mistake_is_refused_its_twin_passes_and_its_check_can_be_turned_off(check, name, job, remedy, words):
    # An empty script rightly gets these warnings.
    quiet = ["model-saved", "distribution", "checkpoints", "deprecated"]
    (finding,) = check("", **job, skip_checks=quiet)
    assert (finding.severity, finding.check) == ("error", name)
    assert words in str(finding)
    assert check("", **{**job, **remedy}, skip_checks=quiet) == []
    assert check("", **job, skip_checks=[*quiet, name]) == []


def test_data_without_a_byte_is_empty(check, tmp_path):
    rows = write(tmp_path / "data" / "part" / "rows.txt", "")
    assert [finding.check for finding in check("", data={"train": tmp_path / "data"})] == ["data"]
    rows.write_text("a row")
    assert check("", data={"train": tmp_path / "data"}) == []


def test_a_runs_name_is_taken(check, home):
    assert check("", name="first") == []
    write(home / "runs" / "first" / "run.json", "{}")
    assert "already a run named first" in check("", name="first")[0].message


def test_a_missing_script_hides_no_other_mistake(check, tmp_path):
    write(
        tmp_path / "job.yaml", "script: absent.py\ninstance: g5.xlarg\nmax_wait: 5\ndata: {train: nowhere}\nname: a_b"
    )
    result = sm_launch("check", "-f", "job.yaml", "--json", cwd=tmp_path)
    findings = json.loads(result.stdout)["findings"]
    assert result.returncode == 2
    assert sorted(finding["message"].rpartition("job.yaml, line ")[2][0] for finding in findings) == list("12345")
    assert all(finding["fix"] and finding["severity"] == "error" for finding in findings)


def test_check_runs_nothing_and_imports_nothing_heavy(tmp_path, home):
    trap = "\nopen('ran', 'w')\n"
    write(tmp_path / "train.py", SCRIPT + "import helper" + trap), write(tmp_path / "helper.py", trap)
    words = ["train.py", "--instance", "g5.xlarge", "--role", ROLE, "--hp", "learning_rate=1", "--data", "s3://a-b/c"]
    command = [sys.executable, "-X", "importtime", "-m", "sm_launch", "check", *words, "--json"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, json.loads(result.stdout)["findings"]) == (0, [])
    imported = {line.rpartition("|")[2].strip().split(".")[0] for line in result.stderr.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"sagemaker", "torch", "transformers", "boto3", "helper"}
    assert not (tmp_path / "ran").exists()
    assert not (home / "runs").exists()


def test_an_instance_that_is_newer_than_the_table_can_be_used(tmp_path):
    job = {"script": write(tmp_path / "a.py", ""), "instance": "g9.2xlarge", "skip_checks": "instance"}
    request = prepare(make_spec(job)).request.documents["request"]
    assert request["ResourceConfig"]["InstanceType"] == "ml.g9.2xlarge"
    assert "-cu133-" in request["AlgorithmSpecification"]["TrainingImage"]


def test_only_known_checks_can_be_turned_off_and_the_manual_has_each():
    with pytest.raises(JobError, match="option is not one of the checks"):
        make_spec({"skip_checks": ["option"]})
    manual = Path(ROOT, "docs", "checks.md").read_text()
    assert [name for name in CHECK_NAMES if f"| `{name}` |" not in manual] == []


def test_an_estimator_is_checked_when_made_and_what_it_lacks_at_fit(aws, tmp_path, capsys):
    job = {"script": write(tmp_path / "train.py", SCRIPT), "role": ROLE, **G5}
    with pytest.raises(JobError, match="Did you mean --learning_rate"):
        make_estimator(**job, hyperparameters={"learning_rte": 1})
    estimator = make_estimator(**job)
    with pytest.raises(JobError) as refused:
        estimator.fit("s3://bucket/data")
    assert {finding.check for finding in refused.value.findings if finding.severity == "error"} == {
        "options",
        "channels",
    }
    assert "CreateTrainingJob" not in aws
    estimator.set_hyperparameters(learning_rate=0.1)
    estimator.fit({"train": "s3://bucket/data"}, wait=False)
    assert "CreateTrainingJob" in aws
    said = capsys.readouterr().err
    assert "an hour; at most $" in said
    assert [line for line in said.splitlines() if line.startswith("warning") and line.endswith("[data]")]
