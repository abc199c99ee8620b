import io
import json
import signal

import boto3
import pytest
from botocore.exceptions import ReadTimeoutError

from sm_launch.catalog import images
from sm_launch.plan import Allocation, SdkSettings
from sm_launch.serving import endpoint_record
from tests.sm_launch.serving.serving_runs import archive_with, error, finished, in_account, pack
from tests.support import ROLE

BUCKET = "sagemaker-us-east-1-123456789012"
VPC = {"Subnets": ["subnet-1", "subnet-2"], "SecurityGroupIds": ["sg-1"]}
TAGS = [{"Key": "team", "Value": "a"}]


def passing_through(gaps, *states):
    """The endpoint's states, one a look. SIGTERM is sent at its turn. As on AWS, Creating cannot be deleted."""
    coming, now = list(states), [None]

    def describe(parsed):
        if "EndpointStatus" in parsed:
            state = coming.pop(0) if coming else now[0]
            if state is signal.SIGTERM:
                signal.raise_signal(state)
            now[0] = state
            parsed.update(EndpointStatus=state, FailureReason="The container did not pass the ping health check.")

    gaps["after DescribeEndpoint"] = describe
    gaps["DeleteEndpoint"] = lambda: error("ValidationException")() if now[0] == "Creating" else None


ONE_OF_EACH = dict.fromkeys(["endpoints", "configurations", "models", "buckets", "objects"], 1)


def test_a_rehearsal_is_deployed_once_asked_and_removed(run, aws, gaps):
    record = finished(archive_with(), name="my run")
    done = run("deploy", "my run", "--role", "SageMakerRole", "--json")
    assert (done.status, done.json["status"], done.json["endpoint"]) == (0, "InService", "my-run")
    assert f"${done.json['usd_per_hour']:.2f} an hour" in done.text
    container = aws["CreateModel"]["PrimaryContainer"]
    assert aws["CreateModel"]["ExecutionRoleArn"] == ROLE
    assert container["Environment"]["SAGEMAKER_PROGRAM"] == "ddp_launcher.py"
    assert "/pytorch-inference:2.6.0-cpu" in container["Image"]
    uploaded = boto3.client("s3").get_object(Bucket=BUCKET, Key=container["ModelDataUrl"].split("/", 3)[3])
    assert uploaded["Body"].read() == record.archive.read_bytes()

    assert run("deploy", "my run", "--json").json == done.json
    for flags in (["--region", "eu-west-1"], ["--name", "other"]):
        assert "already has the endpoint" in run("deploy", "my run", *flags, "--json").json["findings"][0]["message"]
    assert in_account() == ONE_OF_EACH

    gaps["InvokeEndpoint"] = lambda: {"Body": io.BytesIO(b"[1]"), "ContentType": "application/json"}
    assert run("predict", "my run", "text", "--endpoint").out == "[1]\n"
    gaps["InvokeEndpoint"] = error("ModelError", OriginalStatusCode=400, OriginalMessage="no mask")
    assert "(400): no mask" in run("predict", "my run", "text", "--endpoint").text

    assert [run("undeploy", "my run").status for _ in range(2)] == [0, 0]
    assert in_account() == {}
    assert "has no endpoint" in run("predict", "my run", "text", "--endpoint").text


def test_a_cloud_run_keeps_its_archive_network_keys_and_tags(run, aws, gaps, tmp_path):
    s3 = boto3.client("s3")
    s3.create_bucket(Bucket="own")
    s3.upload_file(pack(tmp_path / "model.tar.gz", archive_with()), "own", "r/model.tar.gz")
    request = {"TrainingJobName": "r", "RoleArn": ROLE, "VpcConfig": VPC, "Tags": TAGS, "OutputDataConfig": {}}
    request["ResourceConfig"] = {"VolumeKmsKeyId": "key"}
    settings = {"instance": "ml.p3.2xlarge", "region": "us-east-1", "image": images.Image("4.28.1", "2.0.0", "py310")}
    finished(None, request=request, model_dir="s3://own/r/model.tar.gz", **settings)

    planned = run("deploy", "r", "--dry-run", "--json")
    assert (aws, "not checked" in planned.text) == ({}, True)
    assert "could not keep it" in run("deploy", "r", "--region", "eu-west-1").text
    assert run("deploy", "r", "--no-wait", "--json").json["status"] == "Creating"
    names = planned.json["requests"]["CreateModel"]["ModelName"], aws["CreateModel"]["ModelName"]
    for operation, sent in json.loads(json.dumps(planned.json["requests"]).replace(*names)).items():
        assert (aws[operation], sent["Tags"]) == (sent, TAGS)
    assert (aws["CreateModel"]["VpcConfig"], aws["CreateEndpointConfig"]["KmsKeyId"]) == (VPC, "key")
    assert "transformers4.28.1-gpu" in aws["CreateModel"]["PrimaryContainer"]["Image"]
    assert aws["CreateModel"]["PrimaryContainer"]["ModelDataUrl"] == "s3://own/r/model.tar.gz"
    assert run("undeploy", "r").status == 0
    assert in_account() == {"buckets": 1, "objects": 1}


@pytest.mark.parametrize(
    ("files", "flags", "cause"),
    [
        ({}, ["--role", ROLE], "is empty"),
        (archive_with(), [], "needs an execution role"),
        (archive_with(), ["--role", "arn:x"], "not an execution role"),
        (archive_with(), ["--role", ROLE, "--instance", "ml.g4dn.xlarg"], "Did you mean ml.g4dn.xlarge?"),
        (archive_with(), ["--role", ROLE, "--instance", "ml.c7g.large"], "another kind of image"),
        (archive_with(), ["--role", ROLE, "--name", "a_b"], "--name a-b"),
        (archive_with(), ["--role", ROLE, "--region", "us east"], "not the name of a region"),
    ],
)
def test_a_mistake_is_refused_before_aws_is_asked(run, aws, files, flags, cause):
    finished(files)
    done = run("deploy", "r", *flags)
    assert (done.status, cause in done.text, aws) == (2, True, {})


@pytest.mark.parametrize("operation", ["PutObject", "CreateModel", "CreateEndpointConfig", "CreateEndpoint"])
def test_a_refusal_at_any_step_leaves_nothing(run, gaps, operation):
    finished(archive_with(), role=ROLE)
    gaps[operation] = error("ResourceLimitExceeded", "over the quota")
    done = run("deploy", "r")
    assert (done.status, "over the quota" in done.text) == (2, True)
    assert (in_account(), endpoint_record.load("r")) == ({}, None)


def test_an_endpoint_whose_answer_was_lost_is_on_record_and_removed(run, gaps):
    def lose(parsed):
        assert "endpoint" in endpoint_record.load("r").parts
        raise ReadTimeoutError(endpoint_url="")

    finished(archive_with(), role=ROLE)
    gaps["after CreateEndpoint"] = lose
    assert (run("deploy", "r").status, in_account()) == (2, {})


@pytest.mark.parametrize(
    ("states", "cause"),
    [
        (["Creating", "Failed"], "did not pass the ping"),
        (["Creating", signal.SIGTERM, "Creating", "Creating", "InService"], "interrupted"),
    ],
)
def test_a_failed_or_interrupted_endpoint_leaves_nothing(run, gaps, states, cause):
    finished(archive_with(), role=ROLE)
    passing_through(gaps, *states)
    done = run("deploy", "r", "--json")
    assert (done.status, cause in done.json["failure_reason"], done.json["left"]) == (1, True, [])
    assert (in_account(), endpoint_record.load("r")) == ({}, None)


def test_what_cannot_be_removed_is_named_and_stays_on_record(run, gaps):
    finished(archive_with(), role=ROLE)
    passing_through(gaps, signal.SIGTERM, "Creating", signal.SIGTERM, "InService")
    done = run("deploy", "r")
    assert done.status == 1
    assert "Left in us-east-1: the endpoint r, " in done.text and "To remove: sm-launch undeploy r" in done.text

    gaps["GetCallerIdentity"] = lambda: {"Account": "999999999999"}
    assert "in the account 123456789012" in run("undeploy", "r").text
    assert in_account() == ONE_OF_EACH
    del gaps["GetCallerIdentity"]
    gaps["DeleteModel"] = error("AccessDeniedException")
    done = run("undeploy", "r", "--json")
    assert (done.status, len(done.json["left"]), in_account()) == (1, 1, {"models": 1})
    del gaps["DeleteModel"]
    assert (run("undeploy", "r").status, in_account()) == (0, {})


def test_an_endpoint_that_failed_unwatched_is_replaced(run, gaps):
    finished(archive_with(), role=ROLE)
    first = run("deploy", "r", "--no-wait", "--json").json
    passing_through(gaps, "Failed", "Failed", "InService")
    second = run("deploy", "r", "--json").json
    assert (second["status"], in_account()) == ("InService", ONE_OF_EACH)
    assert second["model_data"] != first["model_data"]


def test_a_job_with_one_subnet_is_refused_until_it_is_given_another(run, aws, gaps):
    finished(archive_with(), role=ROLE, sagemaker=SdkSettings(subnets=["subnet-1"], security_group_ids=["sg-1"]))
    done = run("deploy", "r")
    assert (done.status, "two availability zones" in done.text, aws) == (2, True, {})
    assert (run("deploy", "r", "--subnet", "subnet-2").status, aws["CreateModel"]["VpcConfig"]) == (0, VPC)


def test_an_endpoint_is_removed_though_its_runs_record_is_damaged(run, gaps):
    record = finished(archive_with(), role=ROLE)
    assert run("deploy", "r").status == 0
    (record.folder / "run.json").write_text("{")
    assert (run("undeploy", "r").status, in_account()) == (0, {})
    assert "no run named ../r" in run("undeploy", "../r").text


@pytest.mark.parametrize(("gpus", "instance"), [(0, "ml.m5.xlarge"), (8, "ml.g4dn.xlarge")])
def test_a_slurm_runs_archive_is_uploaded(run, gaps, gpus, instance):
    finished(archive_with(), role=ROLE, allocation=Allocation(options={}, python="python3", gpus=gpus))
    done = run("deploy", "r", "--json")
    assert (done.status, done.json["instance"], in_account()) == (0, instance, ONE_OF_EACH)


def test_what_others_made_is_left_alone(run, gaps):
    for name in "ab":
        finished(archive_with(), name=name, role=ROLE)
    assert run("deploy", "a", "--name", "shared").status == 0
    finished(archive_with(), name="shared", role=ROLE)
    done = run("deploy", "shared")
    assert (done.status, "give --name shared" in done.text, in_account()) == (2, True, ONE_OF_EACH)

    sagemaker = boto3.client("sagemaker")
    sagemaker.create_endpoint(EndpointName="theirs", EndpointConfigName=endpoint_record.load("a").name)
    assert "did not make" in run("deploy", "b", "--name", "theirs").text
    for name in ("shared", "theirs"):
        sagemaker.delete_endpoint(EndpointName=name)
    assert run("deploy", "b", "--name", "shared").status == 0
    assert (run("undeploy", "a").status, in_account()) == (0, ONE_OF_EACH)
    with endpoint_record.locked("b"):
        assert "another sm-launch is at work" in run("undeploy", "b").text


def test_an_unknown_price_is_said_and_not_guessed(run, gaps):
    finished(archive_with(), role=ROLE)
    done = run("deploy", "r", "--region", "sa-east-1", "--instance", "m4.xlarge", "--json")
    assert (done.status, done.json["usd_per_hour"], "is not known" in done.text) == (0, None, True)
    assert (
        boto3.client("s3").get_bucket_location(Bucket=endpoint_record.load("r").bucket)["LocationConstraint"]
        == "sa-east-1"
    )
