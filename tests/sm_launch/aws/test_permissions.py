import json
import re

import boto3
import botocore.handlers

from sm_launch.runs import records
from tests.cloud import command, descriptions
from tests.sm_launch.serving.serving_runs import archive_with, pack
from tests.support import ROLE, ROOT, write

# Where IAM's name for an operation is another.
ACTIONS = {
    "s3:HeadBucket": "s3:ListBucket",
    "s3:ListObjectsV2": "s3:ListBucket",
    "s3:ListBuckets": "s3:ListAllMyBuckets",
    "s3:DeleteObjects": "s3:DeleteObject",
    "s3:HeadObject": "s3:GetObject",
}
NEEDS_NO_GRANT = {"sts:GetCallerIdentity"}


def test_the_manuals_policy_allows_every_call_of_a_runs_life(aws, tmp_path, capsys, monkeypatch):
    called = set()

    def note(model, **_):
        action = f"{model.service_model.signing_name}:{model.name}"
        called.add(ACTIONS.get(action, action))

    monkeypatch.setattr(
        botocore.handlers, "BUILTIN_HANDLERS", [*botocore.handlers.BUILTIN_HANDLERS, ("before-call", note)]
    )
    changes = descriptions(monkeypatch)
    script, rows = write(tmp_path / "src" / "train.py", ""), write(tmp_path / "rows.txt", "a row")
    job = [script, "--instance", "g5.xlarge", "--role", ROLE, "--data", rows, "--name", "job", "--no-wait"]
    assert command(capsys, "train", *job)[0] == 0
    uri = records.load("job").run.model_dir
    changes["job"] = {"ModelArtifacts": {"S3ModelArtifacts": uri}}
    archive = pack(tmp_path / "model.tar.gz", archive_with()).read_bytes()
    bucket, key = uri.removeprefix("s3://").split("/", 1)
    boto3.client("s3").put_object(Bucket=bucket, Key=key, Body=archive)
    for words in (["status"], ["logs"], ["fetch", tmp_path / "model"], ["deploy"], ["undeploy"], ["clean", "--yes"]):
        monkeypatch.setenv("SM_LAUNCH_HOME", str(tmp_path / words[0]))
        status, _, errors = command(capsys, words[0], "job", *words[1:])
        assert status == 0, errors

    policy = json.loads(re.search(r"```json(.*?)```", (ROOT / "docs" / "permissions.md").read_text(), re.S)[1])
    allowed = {action for statement in policy["Statement"] for action in statement["Action"]}
    assert {"sagemaker:CreateTrainingJob", "sagemaker:DeleteModel", "iam:GetRole"} <= called
    assert called - NEEDS_NO_GRANT - allowed == set()
