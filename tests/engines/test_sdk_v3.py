"""With v3 of the SDK installed, ModelTrainer makes the job that v2's estimators make."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import boto3
import pytest
from moto.sagemaker.models import sagemaker_backends

from sm_launch.catalog import images
from sm_launch.entry_points.shared.folders import TENSORBOARD_VARIABLE
from sm_launch.runs import records
from tests.cloud import without_upload_id
from tests.engines.environments import python_for
from tests.service_model import assert_within_limits
from tests.support import AWKWARD, ROLE, write

SCRIPT = {"script": "src/train.py", "instance": "ml.g5.xlarge"}
TASK = {"task": "mlm", "model": "bert-base-uncased", "instance": "ml.g5.12xlarge", "data": {"train": "s3://data/t"}}
RESERVED = "arn:aws:sagemaker:us-east-1:123456789012:training-plan/spring"
VPC = {"subnets": ["subnet-1", "subnet-2"], "security_group_ids": ["sg-1"]}
KEYS = {"instance": "ml.m5.xlarge", "volume_kms_key": "alias/disk", "output_kms_key": "alias/out"}
ADMINISTRATORS = {
    "PythonSDK": {"Modules": {"Session": {"DefaultS3Bucket": "team", "DefaultS3ObjectKeyPrefix": "a/b"}}},
    "TrainingJob": {
        "EnableInterContainerTrafficEncryption": True,
        "EnableNetworkIsolation": True,
        "Environment": {"TEAM": "search"},
        "OutputDataConfig": {"KmsKeyId": "alias/team-out"},
        "ProfilerConfig": {"DisableProfiler": False},
        "ResourceConfig": {"VolumeKmsKeyId": "alias/team-disk"},
        "Tags": [{"Key": "team", "Value": "search"}, {"Key": "cost", "Value": "7"}],
        "VpcConfig": {"Subnets": ["subnet-9"], "SecurityGroupIds": ["sg-9"]},
    },
}
OTHER_CODE = {"sourceCode": {"command": "echo"}, "environment": {"A": "b"}}
# `defaults` is the SageMaker section of a defaults file, and `cwd` is where the job is made.
JOBS = {
    "plain": SCRIPT,
    "cpu, role by name": {**SCRIPT, "instance": "ml.m5.xlarge", "role": "Trainer"},
    "own image": {**SCRIPT, "image": "123456789012.dkr.ecr.us-east-1.amazonaws.com/mine:1"},
    "hyperparameters": {**SCRIPT, "hyperparameters": {**AWKWARD, "n": 3, "lr": 1e-5, "on": True, "word": "null"}},
    "toolkit's names": {**SCRIPT, "hyperparameters": {"sagemaker_program": "x.py", "sagemaker_own": "y"}},
    "environment": {**SCRIPT, "environment": {"EMPTY": "", "lower_case": "0", "TEXT": "a b"}},
    "channels": {**SCRIPT, "data": {"train": "rows.txt", "model": "s3://data/m.tar.gz", "a.b": "s3://data"}},
    "fast file": {**SCRIPT, "data": {"train": "s3://data/t/"}, "input_mode": "FastFile", "volume_size": 200},
    "pipe": {**SCRIPT, "data": {"train": "s3://data/t/"}, "input_mode": "Pipe"},
    "spot": {**SCRIPT, "spot": True, "nodes": 3, "max_run": 600, "max_wait": 900},
    "places": {**SCRIPT, "output_path": "s3://out/put", "checkpoint_s3_uri": "s3://out/kept"},
    "vpc and keys": {**SCRIPT, **VPC, **KEYS},
    "tags and metrics": {
        **SCRIPT,
        "tags": {"team": "a", "empty": ""},
        "metric_definitions": [{"Name": "loss", "Regex": r"loss=(\S+)"}],
    },
    "studio project": {**SCRIPT, "script": "../src/train.py", "cwd": "project", "tags": {"team": "a"}},
    "waiting": {**SCRIPT, "max_pending": 7200},
    "reserved": {**SCRIPT, "training_plan": RESERVED},
    "fallbacks": {**TASK, "instance": "g5.12xlarge,g6.xlarge", "training_plan": RESERVED, "defaults": ADMINISTRATORS},
    "warm pool": {**SCRIPT, "keep_alive_period_in_seconds": 600},
    "no warm pool": {**SCRIPT, "keep_alive_period_in_seconds": 0},
    "smddp": {**SCRIPT, "instance": "ml.p4d.24xlarge", "nodes": 2, "smddp": True},
    "smddp, transformers": {**SCRIPT, "instance": "ml.p3.16xlarge", "smddp": True, "framework": "huggingface"},
    "smddp, own image": {**SCRIPT, "instance": "ml.p4d.24xlarge", "smddp": True, "image": "registry/mine:1"},
    "built-in": TASK,
    "built-in, compiler": {**TASK, "instance": "ml.p3.8xlarge", "smtc": True, "nodes": 2},
    "built-in, sample": {"instance": "ml.m5.xlarge"},
    "built-in, model in S3": {**TASK, "model": "s3://data/model.tar.gz", "input_mode": "FastFile"},
    "built-in, own logs": {**TASK, "environment": {TENSORBOARD_VARIABLE: "/opt/ml/logs"}},
    "defaults": {**SCRIPT, "instance": "ml.m5.xlarge", "defaults": ADMINISTRATORS},
    "defaults, built-in": {**TASK, "defaults": ADMINISTRATORS},
    "ModelTrainer's defaults": {**SCRIPT, "defaults": {"PythonSDK": {"Modules": {"ModelTrainer": OTHER_CODE}}}},
    "defaults, outranked": {**SCRIPT, **VPC, **KEYS, "defaults": ADMINISTRATORS}
    | {"tags": {"team": "mine"}, "environment": {"A": "b"}},
    **{
        region: {**SCRIPT, "region": region, "framework": "huggingface"}
        for region in ("eu-west-1", "af-south-1", "il-central-1", "cn-north-1", "us-gov-west-1", "us-iso-east-1")
    },
    **{
        str(image): {**SCRIPT, "framework": image.framework, "smtc": bool(image.xla_spawner)}
        | {"transformers_version": image.transformers, "pytorch_version": image.torch}
        for image in images.TRAINING_IMAGES
    },
}
REFUSED = {
    "no such image": {**SCRIPT, "smtc": True, "region": "cn-north-1"},
    "code twice": {**SCRIPT, "data": {"code": "s3://data/c"}, "defaults": ADMINISTRATORS},
    "bad defaults": {**SCRIPT, "defaults": {"TrainingJob": {"EnableNetworkIsolation": "perhaps"}}},
}
RENDER = """
import gc, json, os, sys
gc.set_threshold(200_000)
from sm_launch import JobError
from sm_launch.catalog import images as catalog
from sm_launch.planning.draft import draft
from sm_launch.estimators.sdk import image_uri
from sm_launch.estimators.request import render
from sm_launch.spec import make_spec

home, made = os.getcwd(), {}
for label, job in json.load(open("jobs.json")).items():
    os.chdir(os.path.join(home, job.pop("cwd", "")))
    os.environ["SAGEMAKER_USER_CONFIG_OVERRIDE"] = path = os.path.join(home, sys.argv[1] + ".yaml")
    with open(path, "w") as file:
        if "defaults" in job:
            json.dump({"SchemaVersion": "1.0", "SageMaker": job.pop("defaults")}, file)
    try:
        made[label] = render(draft(make_spec(job)).plan.unless_refused(), upload_folder="upload")
    except JobError as error:
        made[label] = str(error)
made["inference"] = [
    image_uri(image, region, instance, "inference")
    for image in catalog.INFERENCE_IMAGES
    for region, instance in [("us-east-1", "ml.m5.xlarge"), ("cn-north-1", "ml.g4dn.xlarge")]
]
print(json.dumps(made))
"""


def with_sdk(folder, packages):
    """This environment with these in place of v2. v3 takes in every `sagemaker` folder on the path, so v2's must go."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (site,) = folder.glob("lib/*/site-packages")
    others = [path for path in Path(sysconfig.get_path("purelib")).iterdir() if not path.name.startswith("sagemaker")]
    for path in [*others, *packages]:
        (site / path.name).symlink_to(path)
    return folder / "bin" / "python"


def sdk_of(environment):
    return python_for(environment).parents[1].glob("lib/*/site-packages/sagemaker*")


def run(python, *words, cwd=None, **env):
    """With no defaults file, so that only the product turns the telemetry off. A variable set to None is removed."""
    ours = {name: value for name, value in os.environ.items() if not name.startswith("SAGEMAKER_")}
    env = {name: str(value) for name, value in {**ours, **env}.items() if value is not None}
    return subprocess.run([python, *map(str, words)], cwd=cwd, env=env, capture_output=True, text=True)


@pytest.fixture(scope="module")
def v3(tmp_path_factory):
    return with_sdk(tmp_path_factory.mktemp("v3"), sdk_of("sdk-v3"))


@pytest.fixture(scope="module")
def made(v3, tmp_path_factory):
    """What each SDK makes of the jobs."""
    folder = tmp_path_factory.mktemp("jobs")
    write(folder / "src" / "train.py", "")
    write(folder / "rows.txt", "a row")
    write(folder / "project" / ".sagemaker-code-config", '{"sagemakerProjectId": "p-1", "sagemakerProjectName": "p"}')
    jobs = {label: {"name": "job", "role": ROLE, **job} for label, job in {**JOBS, **REFUSED}.items()}
    write(folder / "jobs.json", json.dumps(jobs))
    results = [run(python, "-c", RENDER, name, cwd=folder) for name, python in [("v2", sys.executable), ("v3", v3)]]
    assert [result.stderr for result in results] == ["", ""]
    return [json.loads(result.stdout) for result in results]


@pytest.mark.parametrize("label", JOBS)
def test_both_sdks_make_the_same_request(made, label):
    old, new = made[0][label], made[1][label]
    assert isinstance(old, dict), old
    if label == "no warm pool":
        # The one difference: v3 leaves out a period of 0, which means the same.
        assert old["ResourceConfig"].pop("KeepAlivePeriodInSeconds") == 0
    assert new == old
    assert_within_limits("CreateTrainingJob", new)


@pytest.mark.parametrize("label", REFUSED)
def test_both_sdks_refuse_in_the_same_line(made, label):
    assert made[1][label] == made[0][label]
    assert made[1][label].startswith("error: the SageMaker SDK")
    assert "\n" not in made[1][label]


def test_both_sdks_find_the_same_inference_images(made):
    assert made[1]["inference"] == made[0]["inference"]


@pytest.mark.parametrize("sdk", ["v2", "v3"])
def test_a_dry_run_looks_for_no_credentials_and_reads_no_defaults_in_s3(sdk, v3, tmp_path):
    config = write(tmp_path / "config", f"[default]\ncredential_process = touch {tmp_path / 'asked'}\n")
    words = ["-m", "sm_launch", "train", write(tmp_path / "src" / "train.py", ""), "--instance", "g5.xlarge"]
    result = run(
        v3 if sdk == "v3" else sys.executable,
        *[*words, "--role", ROLE, "--dry-run", "--json"],
        AWS_ACCESS_KEY_ID=None,
        AWS_SECRET_ACCESS_KEY=None,
        AWS_CONFIG_FILE=config,
        SAGEMAKER_USER_CONFIG_OVERRIDE="s3://not-there/defaults.yaml",
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["request"]["RoleArn"] == ROLE
    assert not (tmp_path / "asked").exists()


def test_without_an_sdk_the_refusal_says_what_to_install(tmp_path):
    script = write(tmp_path / "src" / "train.py", "")
    result = run(with_sdk(tmp_path / "bare", []), "-m", "sm_launch", "train", script, "--instance", "g5.xlarge")
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert "pip install 'sagemaker>=2.257,<3.28'" in line


def test_make_estimator_says_that_it_needs_v2(v3):
    source = """if True:
        import os, sagemaker, sys
        from sm_launch import JobError, make_estimator
        assert sys.modules["sitecustomize"].refuse_aws
        assert not any("huggingface" in os.listdir(p) for p in sagemaker.__path__)
        try:
            make_estimator(script="train.py")
        except JobError as error:
            print(error)
    """
    result = run(v3, "-c", source)
    assert result.returncode == 0, result.stderr
    assert all(words in result.stdout for words in ("needs v2", "train()", "pip install 'sagemaker>=2.257,<2.258'"))


def test_a_job_is_shown_submitted_and_resumed(v3, aws, tmp_path):
    script, data = write(tmp_path / "src" / "train.py", ""), write(tmp_path / "rows.txt", "a row")
    train = ["-m", "sm_launch", "train", script, "--instance", "ml.g5.xlarge", "--data", f"train={data}", "--json"]
    train += ["--name", "job", "--role", ROLE]
    shown = run(v3, *train, "--dry-run")
    assert shown.returncode == 0, shown.stderr

    sent = run(v3, *train)
    assert sent.returncode == 0, sent.stderr
    assert json.loads(sent.stdout)["status"] == "Completed"
    request = records.load("job").request
    assert without_upload_id(request) == without_upload_id(json.loads(shown.stdout)["request"])
    client = boto3.client("sagemaker")
    assert client.describe_training_job(TrainingJobName="job")["HyperParameters"] == request["HyperParameters"]
    stored = boto3.client("s3").list_objects_v2(Bucket="sagemaker-us-east-1-123456789012")["Contents"]
    keys = without_upload_id([row["Key"] for row in stored])
    bundle = "job/upload-ID/source/sourcedir.tar.gz"
    assert keys == ["job/upload-ID/input/train/rows.txt", bundle, f"{bundle}.run.json"]

    sagemaker_backends["123456789012"]["us-east-1"].training_jobs["job"].training_job_status = "Stopped"
    records.load("job").update(status="Stopped")
    resumed = run(v3, "-m", "sm_launch", "resume", "job", "--no-wait")
    assert resumed.returncode == 0, resumed.stderr
    assert len(client.list_training_jobs()["TrainingJobSummaries"]) == 2


def test_a_release_that_takes_over_logging_prints_nothing(aws, tmp_path):
    python, script = with_sdk(tmp_path / "earlier", sdk_of("sdk-v3.15")), write(tmp_path / "src" / "train.py", "")
    result = run(python, "-m", "sm_launch", "train", script, "--instance", "g5.xlarge", "--role", ROLE, "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["status"] == "Completed"


def test_train_rehearses_a_job_with_an_instance(v3, tmp_path, nothing_left):
    script = write(tmp_path / "src" / "train.py", "")
    result = run(v3, "-c", f"import sm_launch; print(sm_launch.train(script='{script}', instance='g5.xlarge').status)")
    assert result.stdout == "Completed\n", result.stderr
    assert "/pytorch:" in result.stderr
