"""Runs from another machine, and ``clean``."""

import json
import sys
import time
from datetime import datetime, timedelta, timezone

import boto3
import pytest

from sm_launch.backends.sagemaker.training_jobs import next_job_name
from sm_launch.cli import consent
from sm_launch.runs import records
from tests.cloud import OLD, count_creations, failure, faults, submitted
from tests.sm_launch.backends.sagemaker.test_control import RUNNING, as_json, ended
from tests.sm_launch.backends.sagemaker.test_control import cli as cli
from tests.sm_launch.backends.sagemaker.test_control import jobs as jobs
from tests.sm_launch.serving.serving_runs import finished
from tests.support import write

BUCKET = "sagemaker-us-east-1-123456789012"


@pytest.fixture
def on(monkeypatch, tmp_path):
    return lambda machine: monkeypatch.setenv("SM_LAUNCH_HOME", str(tmp_path / machine))


def put(*keys):
    s3 = boto3.client("s3")
    s3.create_bucket(Bucket=BUCKET)
    for key in keys:
        s3.put_object(Bucket=BUCKET, Key=key, Body=b"x")
    return set(keys)


def keys():
    return {each["Key"] for each in boto3.client("s3").list_objects_v2(Bucket=BUCKET).get("Contents", [])}


def old_job(name, run=None, checkpoints=None, data=None):
    """As release 43fb70c submitted it, on a machine that is gone."""
    request = json.loads(OLD.read_text().replace("/old/", f"/{run or name}/"))["request"]
    if checkpoints:
        request["CheckpointConfig"]["S3Uri"] = f"s3://{BUCKET}/{checkpoints}"
    if data:
        request["InputDataConfig"][0]["DataSource"]["S3DataSource"]["S3Uri"] = f"s3://{BUCKET}/{data}"
    boto3.client("sagemaker").create_training_job(**{**request, "TrainingJobName": name})
    return put(f"{run or name}/source/sourcedir.tar.gz")


def kept(cli, *words):
    return {each["kind"]: each["kept"] for each in as_json(cli, "clean", *words, "--yes")["holdings"] if each["kept"]}


def test_a_job_of_the_last_release_is_found_with_its_resumes_and_is_resumed_once(cli, jobs, on, monkeypatch):
    later = "job-20260101-000000-abcdef"
    old_job("job"), old_job(later, run="job"), old_job("job-2")
    jobs.update({"job": ended("Stopped", 1), later: ended("Failed", 2)})
    assert "one of the jobs of the run job" in cli("status", later)[2]
    assert as_json(cli, "status", "job")["billed_seconds"] == 3
    created = count_creations(monkeypatch)
    faults(monkeypatch, "before-call.sagemaker.CreateTrainingJob", failure("ResourceInUse"))
    assert "resumed from another machine" in cli("resume", "job")[2]
    as_json(cli, "resume", "job", "--no-wait")
    on("second")
    assert ("has completed" in cli("resume", "job")[2], len(created)) == (True, 1)


def test_clean_leaves_namesakes_the_users_files_and_what_other_jobs_use(cli, jobs, on):
    others = put("job/checkpoints-old/x", "job/input/train/mine", "job/output/notes", "job-2/checkpoints/x")
    own = old_job("job") | put("job/checkpoints/checkpoint-1/x", "job/output/model.tar.gz")
    others |= old_job("job-2")
    old_job("tuned", data="job/output/model.tar.gz"), old_job("onward", checkpoints="job/checkpoints/")
    jobs["job"] = ended("Stopped", 1)
    status, out, errors = cli("clean", "job")
    assert (status, "add --yes" in errors, "to remove" in out, own <= keys()) == (2, True, True, True)
    assert kept(cli, "job", "--model") == {"checkpoints": "used by the job onward", "model": "used by the job tuned"}
    assert kept(cli, "tuned") == {}
    assert kept(cli, "onward", "--model") == {}
    assert keys() <= others | own
    assert kept(cli, "job") == {"model": "goes only with --model"}
    assert keys() == others | {"job/output/model.tar.gz"}
    on("second")
    assert "has been cleaned" in cli("resume", "job")[2]


def test_in_a_named_place_only_the_runs_own_checkpoints_go(cli, jobs, monkeypatch):
    now, day = datetime.now(timezone.utc), timedelta(days=1)
    old_job("early", checkpoints="team"), old_job("job", checkpoints="team"), old_job("near", checkpoints="team-2")
    jobs["early"] = {"CreationTime": now - 2 * day, "TrainingEndTime": now - day}
    jobs["job"] = ended("Stopped", 1)
    others = put("team/data.csv", "team/checkpoint-notes/x", "team/b/checkpoint-1/x", "team-2/checkpoint-1/x")
    put("team/checkpoint-2/x")
    assert kept(cli, "job") == {"checkpoints": "used by the job early"}
    assert kept(cli, "early") == {}
    assert "team/checkpoint-2/x" in keys()
    faults(monkeypatch, "before-call.sagemaker.ListModels", failure("AccessDeniedException"))
    assert "nothing was removed" in cli("clean", "job", "--yes")[2]
    assert kept(cli, "job") == {}
    assert keys() == others | {"near/source/sourcedir.tar.gz"}


def test_a_run_that_is_resumed_while_the_question_is_open_is_not_cleaned(cli, jobs, monkeypatch):
    submitted()
    own = put("job/source/sourcedir.tar.gz", "job/checkpoints/x")
    jobs["job"] = ended("Stopped", 1)

    def resume_elsewhere(_):
        record = records.load("job")
        name = next_job_name(record)
        boto3.client("sagemaker").create_training_job(**{**record.request, "TrainingJobName": name})
        jobs[name] = RUNNING
        return True

    monkeypatch.setattr(consent, "_is_yes", resume_elsewhere)
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True, raising=False)
    assert ("still going" in cli("clean", "job")[2], keys()) == (True, own)


def test_on_disk_only_the_runs_folder_is_cleaned_and_not_what_another_run_reads(cli, tmp_path):
    mine = write(tmp_path / "mine" / "weights", "w")
    record = finished({"weights": "w"}, model_dir=str(mine.parent))
    record.update(status="Stopped", checkpoint_dir=str(mine.parent))
    write(record.folder / "model" / "weights", "w"), write(record.bundle, "b")
    write(record.folder / "checkpoints" / "checkpoint-1" / "x", "x")
    (record.folder / "checkpoints" / "link").symlink_to(mine.parent)
    (record.folder / "output").symlink_to(mine.parent)
    write(finished(None, "tuned", channels={"model": str(record.folder / "model")}).bundle, "b")
    assert kept(cli, "r", "--model") == {"model": "used by the run tuned"}
    assert ((record.folder / "checkpoints").exists(), "has been cleaned" in cli("resume", "r")[2]) == (False, True)
    assert kept(cli, "tuned") == kept(cli, "r", "--model") == {}
    assert {path.name for path in record.folder.iterdir() if path.is_file()} == {"run.json", "lock"}
    assert (mine.read_text(), "has been cleaned" in cli("fetch", "r")[2]) == ("w", True)


def test_the_checkpoints_of_a_run_that_saved_no_model_are_its_model(cli):
    record = finished(None)
    record.update(lacks_model=True)
    weights = write(record.folder / "checkpoints" / "checkpoint-1" / "weights", "w")
    assert (kept(cli, "r"), weights.exists()) == ({"checkpoints": "goes only with --model"}, True)
    assert (kept(cli, "r", "--model"), weights.exists()) == ({}, False)


def test_a_completed_job_without_an_archive_keeps_its_checkpoints(cli):
    own = old_job("job") | put("job/checkpoints/checkpoint-2/weights")
    assert (kept(cli, "job"), keys()) == (dict.fromkeys(["code", "checkpoints"], "goes only with --model"), own)


def test_shared_checkpoints_stay_for_a_cleaned_job_that_completed_without_an_archive(cli, jobs):
    old_job("job"), old_job("onward", checkpoints="job/checkpoints/")
    jobs["job"] = ended("Stopped", 1)
    left = put("job/checkpoints/checkpoint-2/weights") | {"onward/source/sourcedir.tar.gz"}
    kept(cli, "onward")
    assert (kept(cli, "job"), keys()) == ({"checkpoints": "used by the job onward"}, left)


def test_what_a_slurm_job_wrote_in_its_working_folder_is_its_output(cli):
    record = finished({"weights": "w"})
    code = record.folder / "code"
    write(code / "train.py", ""), write(code / "best.pt", "shipped"), write(record.folder / "batch.sh", "")
    time.sleep(0.02)
    write(code / "best.pt", "trained"), write(code / "results" / "scores.csv", ""), write(code / "train.pyc", "")
    assert kept(cli, "r").keys() == {"model", "output"}
    assert {path.name for path in code.rglob("*.*")} == {"best.pt", "scores.csv"}
    assert (kept(cli, "r", "--model"), code.exists()) == ({}, False)


def test_a_place_is_in_use_wherever_a_setting_has_it_or_if_a_record_cannot_be_read(cli, jobs):
    record = submitted()
    jobs["job"] = ended("Stopped", 1)
    write(record.archive, "m")
    weights = put("job/checkpoints/checkpoint-2/weights")
    teachers = f"teachers=[{record.archive},s3://{BUCKET}/job/checkpoints/checkpoint-2]"
    other = finished(None, "student", environment={"OVERRIDES": teachers})
    assert kept(cli, "job", "--model") == dict.fromkeys(("checkpoints", "model"), "used by the run student")
    write(other.folder / "run.json", '{"version": 99}')
    assert ("from a newer sm-launch" in cli("clean", "job", "--yes")[2], keys()) == (True, weights)
