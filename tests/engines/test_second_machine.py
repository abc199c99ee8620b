"""A job's life, shared between machines that have only the account in common."""

import json

import boto3

from sm_launch.backends.sagemaker.training_jobs import BUDGET_VARIABLE
from sm_launch.runs import records
from tests.sm_launch.backends.sagemaker.test_control import RUNNING, as_json, ended, put_log, put_model
from tests.sm_launch.backends.sagemaker.test_control import cli as cli
from tests.sm_launch.backends.sagemaker.test_control import jobs as jobs
from tests.sm_launch.serving.conftest import gaps as gaps
from tests.sm_launch.serving.serving_runs import archive_with, error, in_account
from tests.sm_launch.test_team import BUCKET, kept, keys, old_job, put
from tests.sm_launch.test_team import on as on
from tests.support import ROLE, write

TOKEN = "hf_" + "aB3x" * 9


def test_a_second_machine_follows_resumes_fetches_deploys_and_cleans(aws, gaps, cli, jobs, on, tmp_path, monkeypatch):
    script, rows = write(tmp_path / "src" / "train.py", ""), write(tmp_path / "rows.txt", "a row")
    put("mine/valid.txt")
    gaps["ListServiceQuotas"] = gaps["GetServiceQuota"] = error("AccessDeniedException")
    job = [script, "--instance", "g5.xlarge", "--role", ROLE, "--name", "job", "--budget", 10, "--data", rows]
    job += ["--data", f"valid=s3://{BUCKET}/mine/", "--env", f"HF_TOKEN={TOKEN}", "--skip-check", "secrets"]
    on("first")
    as_json(cli, "train", *job, "--set", "tags={team: a}", "--no-wait")
    first = aws["CreateTrainingJob"]
    shared = boto3.resource("s3").Object(BUCKET, next(key for key in keys() if key.endswith(".run.json")))
    stored = json.load(shared.get()["Body"])
    assert TOKEN not in str(stored)
    assert str(tmp_path) not in str(stored)
    stored["plan"].update(output_dir="/etc", rehearsal={"hosts": 1, "workers": 1, "python": "/bin/false"}, name="..")
    shared.put(Body=json.dumps(stored))

    on("second")
    jobs["job"] = RUNNING
    put_log("job/algo-1-1", (0, "a line"))
    assert [(run["name"], run["status"]) for run in as_json(cli, "runs", "--remote")["runs"]] == [("job", "InProgress")]
    assert cli("logs", "job")[1] == "[algo-1] a line\n"
    plan = records.load("job").plan
    assert (plan.output_dir, plan.python, plan.name, plan.budget) == (None, None, "job", 10)
    assert "still going" in cli("clean", "job", "--yes")[2]
    jobs["job"] = ended("Stopped", 3600)
    put("job/checkpoints/checkpoint-1/weights", "mine/more.txt")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    resume = "resume", "job", "--skip-check", "secrets", "--budget", 20, "--no-wait"
    assert "would put HF_TOKEN" in cli("resume", "job")[2]
    assert "mine/more.txt" in cli(*resume)[2]
    boto3.client("s3").delete_object(Bucket=BUCKET, Key="mine/more.txt")
    as_json(cli, *resume)
    second = aws["CreateTrainingJob"]
    assert first["Environment"].keys() <= second["Environment"].keys()
    for key in first.keys() - {"TrainingJobName", "StoppingCondition", "Environment", "HyperParameters"}:
        # moto forgets the one and rewrites the other.
        assert key in ("ProfilerConfig", "AlgorithmSpecification") or (first[key] or None) == second.get(key), key

    on("first")
    jobs[second["TrainingJobName"]] = {**RUNNING, "Environment": {BUDGET_VARIABLE: "20.000000"}}
    assert "still going" in cli(*resume)[2]
    assert (as_json(cli, "status", "job")["status"], records.load("job").jobs.budget) == ("InProgress", 20)
    jobs[second["TrainingJobName"]] = ended("Completed", 400)
    assert [(run["name"], run["billed_seconds"]) for run in as_json(cli, "runs", "--remote")["runs"]] == [("job", 4000)]

    on("second")
    put_model(records.load("job"), {name: text.encode() for name, text in archive_with().items()})
    as_json(cli, "fetch", "job")
    assert (tmp_path / "job" / "weights.bin").read_text() == "w"
    as_json(cli, "deploy", "job", "--name", "live", "--no-wait")
    on("first")
    assert "model live-" in kept(cli, "job", "--model")["model"]
    assert keys() == {"mine/valid.txt", shared.key, f"{second['TrainingJobName']}/output/model.tar.gz"}
    assert as_json(cli, "undeploy", "job")["endpoint"] == "live"
    on("third")
    assert kept(cli, "job", "--model") == {}
    assert (keys(), in_account()) == ({"mine/valid.txt"}, {"buckets": 1, "objects": 1})


def test_checkpoints_that_are_another_runs_only_model_outlive_the_run_whose_place_they_share(cli, jobs):
    old_job("job"), old_job("onward", checkpoints="job/checkpoints/")
    jobs["job"] = ended("Stopped", 1)
    jobs["onward"] = {"FinalMetricDataList": [{"MetricName": "saved_models", "Value": 0}]}
    theirs = put("job/checkpoints/checkpoint-2/weights", "onward/output/model.tar.gz", "onward/source/sourcedir.tar.gz")
    kept(cli, "onward")
    assert (kept(cli, "job", "--model"), keys()) == ({"checkpoints": "used by the job onward"}, theirs)
    assert (kept(cli, "onward", "--model"), keys()) == ({}, set())
