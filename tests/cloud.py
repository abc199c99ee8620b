"""Filling moto's gaps: jobs that do not end at once, faults, and answers from botocore's Stubber."""

import io
import json
import re
import sys
import tarfile
from pathlib import Path

import boto3
import botocore.handlers
import pytest
from botocore.exceptions import ClientError
from botocore.stub import Stubber
from moto.sagemaker.models import FakeTrainingJob, SageMakerModelBackend

from sm_launch import cli
from sm_launch.aws import clients
from sm_launch.runs import records
from tests.support import write

# As sm-launch wrote it before records had `jobs`, prices or budgets.
OLD = Path(__file__).parent / "stored" / "format-1.json"


def submitted(name="job", create=True, **plan):
    """A run on SageMaker, made without the seconds that the SDK takes."""
    data = json.loads(OLD.read_text().replace('"old', f'"{name}').replace("/old/", f"/{name}/"))
    data["plan"].update(plan)
    write(records.run_folder(name) / "run.json", json.dumps({**data, "jobs": {"confirmed": create}}))
    if create:
        boto3.client("sagemaker").create_training_job(**data["request"])
    return records.load(name)


def command(capture, *words):
    """The exit status, standard output and standard error of the command line, in this process."""
    capture.readouterr()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.setattr(sys, "argv", ["sm-launch", *map(str, words)])
        patch.setattr(cli.gc, "set_threshold", lambda _: None)
        cli.main()
    return ended.value.code, *capture.readouterr()


def descriptions(monkeypatch):
    """A mapping from a job's name to keys that outrank moto's own in its description."""
    changes, real = {}, FakeTrainingJob.response_object.fget
    described = property(lambda job: {**real(job), **changes.get(job.training_job_name, {})})
    monkeypatch.setattr(FakeTrainingJob, "response_object", described)
    return changes


def count_creations(monkeypatch):
    """The names of the jobs that moto is asked for. It takes a name twice, so that a repeat shows here."""
    names, real = [], SageMakerModelBackend.create_training_job

    def create(self, **keywords):
        names.append(keywords["training_job_name"])
        return real(self, **keywords)

    monkeypatch.setattr(SageMakerModelBackend, "create_training_job", create)
    return names


def failure(code, status=400):
    return ClientError({"Error": {"Code": code, "Message": "no"}, "ResponseMetadata": {"HTTPStatusCode": status}}, "It")


def faults(monkeypatch, event, *errors):
    """Raise each error of the returned list in turn at that event of botocore's, in clients made from now on."""
    left = list(errors)

    def fail(**_):
        if left and (error := left.pop(0)):
            raise error

    monkeypatch.setattr(botocore.handlers, "BUILTIN_HANDLERS", [*botocore.handlers.BUILTIN_HANDLERS, (event, fail)])
    monkeypatch.setattr("boto3.DEFAULT_SESSION", None)
    return left


def stub(monkeypatch, service):
    real = clients.client
    stubber = Stubber(real(service, "us-east-1"))
    stubber.activate()
    monkeypatch.setattr(
        clients, "client", lambda name, *a, **k: stubber.client if name == service else real(name, *a, **k)
    )
    return stubber


def without_upload_id(data):
    """Each submission, and each dry run, names a folder of its own."""
    return json.loads(re.sub(r"upload-[0-9a-f]{12}", "upload-ID", json.dumps(data)))


def uploads_of(request):
    """What a job would find in S3: its script, and every file of its channels."""
    s3 = boto3.resource("s3")
    bucket, key = json.loads(request["HyperParameters"]["sagemaker_submit_directory"])[5:].split("/", 1)
    with tarfile.open(fileobj=io.BytesIO(s3.Object(bucket, key).get()["Body"].read())) as tar:
        found = {"train.py": tar.extractfile("train.py").read()}
    for channel in request["InputDataConfig"]:
        bucket, prefix = channel["DataSource"]["S3DataSource"]["S3Uri"][5:].split("/", 1)
        for each in s3.Bucket(bucket).objects.filter(Prefix=prefix):
            found[f"{channel['ChannelName']}/{each.key.removeprefix(prefix)}"] = each.get()["Body"].read()
    return found
