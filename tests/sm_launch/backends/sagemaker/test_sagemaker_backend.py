import io
import json
import os
import subprocess
import sys
import tarfile
import time

import boto3
import botocore.handlers
import pytest
from botocore.exceptions import ClientError
from moto.sagemaker.models import sagemaker_backends

from sm_launch import JobError, control, train
from sm_launch.backends.sagemaker import sagemaker_backend as backend
from sm_launch.backends.sagemaker import submission
from sm_launch.cli.job_commands import start_and_follow
from sm_launch.console import Console
from sm_launch.prepare import prepare, start
from sm_launch.runs import records
from sm_launch.spec import make_spec
from tests.cloud import failure, faults, uploads_of, without_upload_id
from tests.support import ROLE, ROOT, run_json, write


@pytest.fixture
def job(aws, tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "LOG_LAG_SECONDS", 0)
    monkeypatch.setattr(backend, "POLL_SECONDS", 0)
    monkeypatch.setattr("sm_launch.aws.clients.FIRST_PAUSE_SECONDS", 0)
    script, data = write(tmp_path / "src" / "train.py", ""), write(tmp_path / "rows.txt", "a row")
    return {"script": script, "instance": "ml.g5.xlarge", "role": ROLE, "name": "job", "data": {"train": data}}


def in_moto(name):
    """moto completes every job at once. Its own object is the way to any other ending."""
    return sagemaker_backends["123456789012"]["us-east-1"].training_jobs[name]


def finish(name="job"):
    return control.finish(records.load(name), Console(), wait=True)


def test_make_train_submits_a_compiler_job(aws):
    words = ["make", "-s", "-o", f"{sys.prefix}/.ready", f"VENV={sys.prefix}", "train", "INSTANCE=ml.p3.8xlarge"]
    result = subprocess.run([*words, "SMTC=1", f"ROLE={ROLE}", "ARGS=--json"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    run = json.loads(result.stdout)
    assert (run["backend"], run["status"]) == ("sagemaker", "Completed")
    assert sum("deprecated p3" in line and "no more releases" in line for line in result.stderr.splitlines()) == 1
    job = boto3.client("sagemaker").describe_training_job(TrainingJobName=run["name"])
    assert "trcomp-training:1.11.0-transformers4.21.1" in job["AlgorithmSpecification"]["TrainingImage"]
    assert job["HyperParameters"]["sagemaker_training_compiler_enabled"] == "true"
    assert job["HyperParameters"]["sagemaker_program"] == '"smtc_launcher.py"'
    # moto drops Environment.
    assert records.load(run["name"]).request["Environment"]["GPU_NUM_DEVICES"] == "4"


def test_the_dry_run_shows_the_request_that_is_sent(aws, job):
    shown = prepare(make_spec(job)).request.documents["request"]
    assert not aws
    run = train(**job)
    assert without_upload_id(aws["CreateTrainingJob"]) == without_upload_id(shown)
    assert run.checkpoint_dir == "s3://sagemaker-us-east-1-123456789012/job/checkpoints"
    keys = [
        row["Key"] for row in boto3.client("s3").list_objects_v2(Bucket=run.checkpoint_dir.split("/")[2])["Contents"]
    ]
    bundle = "job/upload-ID/source/sourcedir.tar.gz"
    assert without_upload_id(keys) == ["job/upload-ID/input/train/rows.txt", bundle, f"{bundle}.run.json"]


def test_a_dry_run_needs_no_credentials_and_no_region(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_ACCESS", "AWS_SECRET", "AWS_DEFAULT"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SAGEMAKER_USER_CONFIG_OVERRIDE", "s3://bucket/defaults.yaml")
    words = ["--instance", "p4d.24xlarge", "--nodes", 2, "--backend", "sagemaker", "--env", "HF_TOKEN=hf_abc"]
    shown = run_json(
        "train",
        write(tmp_path / "a.py", "import torch.distributed as dist\ndist.init_process_group()"),
        *words,
        "--hp",
        "x=a b",
        "--skip-check",
        "secrets",
        "--dry-run",
    )
    assert shown["plan"]["arguments"] == ["--x", "a b"]
    assert (
        "--node_rank 1 --nproc_per_node 8 --master_addr algo-1 --master_port 7777"
        in shown["plan"]["commands"]["algo-2"]
    )
    assert "FI_PROVIDER=efa" in shown["plan"]["commands"]["algo-1"]
    assert shown["request"]["ResourceConfig"]["InstanceCount"] == 2
    assert "hf_abc" not in json.dumps(shown)


def test_following_prints_every_hosts_log_and_ends_with_the_jobs_result(job, capsys):
    assert train(**job, wait=False).status == "InProgress"
    logs, now = boto3.client("logs"), int(time.time() * 1000)
    logs.create_log_group(logGroupName="/aws/sagemaker/TrainingJobs")
    for offset, stream in enumerate(["job/algo-1-17", "job/algo-2-17", "job-2/algo-1-17"]):
        where = {"logGroupName": "/aws/sagemaker/TrainingJobs", "logStreamName": stream}
        logs.create_log_stream(**where)
        events = [{"timestamp": now + 10 * i + offset, "message": f"line {i}"} for i in range(2)]
        logs.put_log_events(**where, logEvents=events)
    in_moto("job").training_job_status = "Failed"
    capsys.readouterr()
    assert finish().status == records.load("job").run.status == "Failed"
    printed = [line for line in capsys.readouterr().err.splitlines() if line.startswith("[")]
    assert printed == ["[algo-1] line 0", "[algo-2] line 0", "[algo-1] line 1", "[algo-2] line 1"]


def test_the_reason_and_metrics_come_from_the_job(job, monkeypatch):
    train(**job, wait=False)
    described = in_moto("job").response_object
    ending = {
        "TrainingJobStatus": "Failed",
        "FailureReason": "AlgorithmError: boom",
        "FinalMetricDataList": [{"MetricName": "loss", "Value": 0.5}],
    }
    monkeypatch.setattr(type(in_moto("job")), "response_object", {**described, **ending})
    run = control.finish(control.restart("job", Console()), Console(), wait=True)
    assert (run.status, run.failure_reason, run.metrics) == ("Failed", "AlgorithmError: boom", {"loss": 0.5})


def test_the_model_is_downloaded_to_the_output_folder(job, tmp_path):
    train(**job, output_dir=tmp_path / "out", wait=False)
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        tar.add(write(tmp_path / "weights", "w"), "weights")
    boto3.client("s3").create_bucket(Bucket="models")
    boto3.client("s3").put_object(Bucket="models", Key="model.tar.gz", Body=archive.getvalue())
    in_moto("job").model_artifacts = {"S3ModelArtifacts": "s3://models/model.tar.gz"}
    assert finish().model_dir == "s3://models/model.tar.gz"
    assert (tmp_path / "out" / "weights").read_text() == "w"


def test_a_diverged_job_hands_over_its_model(job, tmp_path, monkeypatch):
    train(**{**job, "script": None}, output_dir=tmp_path / "out", wait=False)
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        tar.add(write(tmp_path / "weights", "w"), "weights")
    bucket, key = records.load("job").run.model_dir.removeprefix("s3://").split("/", 1)
    boto3.client("s3").put_object(Bucket=bucket, Key=key, Body=archive.getvalue())
    ending = {
        "TrainingJobStatus": "Failed",
        "FailureReason": "AlgorithmError: algo-1, rank 0 raised UsageError: the loss became nan at step 12. Lower it.",
        "ModelArtifacts": {"S3ModelArtifacts": ""},
        "FinalMetricDataList": [{"MetricName": "global_step", "Value": 11.0}, {"MetricName": "loss", "Value": 2.0}],
    }
    monkeypatch.setattr(type(in_moto("job")), "response_object", {**in_moto("job").response_object, **ending})
    run = finish()
    assert (run.status, json.dumps(run.metrics)) == ("Failed", '{"global_step": 11, "loss": 2.0, "diverged": 12}')
    assert (tmp_path / "out" / "weights").read_text() == "w"


def test_ctrl_c_leaves_the_job_running_and_says_how_to_stop_it(aws, job, monkeypatch, capsys):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(backend.CloudJobs, "refresh", interrupt)
    assert start_and_follow(lambda console: start(make_spec(job), console), wait=True, as_json=True) == 1
    printed = capsys.readouterr()
    assert json.loads(printed.out)["status"] == records.load("job").run.status == "InProgress"
    assert "The job goes on, and is billed: `sm-launch logs -f job` follows it, and `sm-launch stop job`" in printed.err
    assert "StopTrainingJob" not in aws


def test_resume_starts_a_new_job_on_the_same_checkpoints(aws, job, home, monkeypatch):
    train(**job, environment={"HF_TOKEN": "hf_abc"}, skip_checks=["secrets"], wait=False)
    first = aws["CreateTrainingJob"]
    assert "hf_abc" not in (home / "runs" / "job" / "run.json").read_text()
    with pytest.raises(JobError, match="had the secret HF_TOKEN"):
        control.restart("job", Console())
    monkeypatch.setenv("HF_TOKEN", "hf_abc")
    in_moto("job").training_job_status = "InProgress"
    with pytest.raises(JobError, match="still going"):
        control.restart("job", Console())
    in_moto("job").training_job_status = "Stopped"
    control.restart("job", Console())
    second = aws["CreateTrainingJob"]
    assert second["TrainingJobName"] != "job"
    assert {key for key in first if first[key] != second[key]} == {"TrainingJobName", "HyperParameters"}
    assert finish().status == "Completed"
    with pytest.raises(JobError, match="has completed"):
        control.restart("job", Console())


def test_a_refused_submission_leaves_no_run(job, home, monkeypatch):
    def refuse(**_):
        raise ClientError({"Error": {"Code": "ResourceLimitExceeded", "Message": "0 instances"}}, "CreateTrainingJob")

    monkeypatch.setattr(
        "botocore.handlers.BUILTIN_HANDLERS",
        [("before-call.sagemaker.CreateTrainingJob", refuse), *botocore.handlers.BUILTIN_HANDLERS],
    )
    with pytest.raises(JobError, match=r"0 instances.*Service Quotas"):
        train(**job)
    assert not list((home / "runs").iterdir())


def test_a_name_that_sagemaker_has_is_refused_before_any_upload(job, tmp_path, monkeypatch):
    train(**job)
    monkeypatch.setenv("SM_LAUNCH_HOME", str(tmp_path / "another laptop"))
    job["data"]["train"].write_text("other rows")
    with pytest.raises(JobError, match="already has a job named job"):
        train(**job, skip_checks=["name"])
    assert boto3.client("s3").list_objects_v2(Bucket="sagemaker-us-east-1-123456789012")["KeyCount"] == 3


def test_two_machines_that_race_for_a_name_keep_their_own_files(aws, job, tmp_path, monkeypatch):
    upload, winner = submission.s3.upload, {}

    def overtaken(*arguments):
        """The other machine submits its whole job while this one is about to upload."""
        monkeypatch.setattr(submission.s3, "upload", upload)
        with monkeypatch.context() as patch:
            patch.setenv("SM_LAUNCH_HOME", str(tmp_path / "another laptop"))
            theirs = write(tmp_path / "theirs" / "train.py", "# theirs"), write(tmp_path / "b" / "rows.txt", "theirs")
            train(**{**job, "script": theirs[0], "data": {"train": theirs[1]}}, wait=False)
        winner.update(aws["CreateTrainingJob"])
        # This machine's request then gets no answer, so it has to find out whose job that is.
        errors.append(failure("InternalFailure", 500))
        upload(*arguments)

    errors = faults(monkeypatch, "before-call.sagemaker.CreateTrainingJob")
    monkeypatch.setattr(submission.s3, "upload", overtaken)
    with pytest.raises(JobError, match="already has a job named job"):
        train(**job)
    assert uploads_of(winner) == {"train.py": b"# theirs", "train/rows.txt": b"theirs"}
    assert not records.all_names()


def test_missing_credentials_are_a_refusal(job, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(JobError, match="Set up AWS credentials"):
        train(**job)


def test_ctrl_c_during_the_upload_frees_the_name_and_its_leftovers_are_never_trained_on(aws, job, home, monkeypatch):
    upload = submission.s3.upload

    def interrupted(session, files, *rest):
        upload(session, files, *rest)
        if "rows.txt" in files:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(submission.s3, "upload", interrupted)
        train(**job)
    assert "CreateTrainingJob" not in aws
    assert not list((home / "runs").iterdir())
    train(**{**job, "data": {"train": write(home / "others.txt", "another row")}})
    assert uploads_of(aws["CreateTrainingJob"]) == {"train.py": b"", "train/others.txt": b"another row"}
