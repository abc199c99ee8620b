import json
import subprocess
import sys

import boto3
import pytest

from sm_launch import JobError, train
from sm_launch.aws import probes
from sm_launch.checks.account import online_checks
from sm_launch.errors import CHECK_NAMES
from sm_launch.planning.draft import draft
from sm_launch.spec import make_spec
from tests.support import ROLE, write

CPU, GB = "ml.m5.xlarge", 2**30
ONLINE = ("role", "quota", "name", "data", "volume", "bucket-region")
EVERYTHING = {"name": "mine", "data": {"train": "s3://rows/set/"}}


@pytest.fixture
def job(tmp_path):
    return {"script": write(tmp_path / "source" / "train.py", "print()"), "instance": CPU, "role": ROLE}


@pytest.fixture
def ask(job, stub):
    """The answers to the named checks, with all others turned off."""

    def run(*checks, session=None, **keys):
        skipped = [name for name in CHECK_NAMES if name not in checks]
        return online_checks.ask(draft(make_spec({**job, "skip_checks": skipped, **keys})), session)

    return run


def said(answers):
    return [f"{each.severity}: {each.message} [{each.check}]" for each in answers.findings] + list(answers.notes)


def make_role(name, principal, path="/"):
    policy = {"Statement": [{"Effect": "Allow", "Principal": principal, "Action": "sts:AssumeRole"}]}
    made = boto3.client("iam").create_role(RoleName=name, Path=path, AssumeRolePolicyDocument=json.dumps(policy))
    return made["Role"]["Arn"]


def make_bucket(name, region=None, objects=None):
    s3 = boto3.client("s3", region_name=region)
    s3.create_bucket(Bucket=name, **({"CreateBucketConfiguration": {"LocationConstraint": region}} if region else {}))
    for key, body in (objects or {}).items():
        s3.put_object(Bucket=name, Key=key, Body=body)


def quota(name, value, code="L-1"):
    return {"QuotaName": name, "Value": value, "QuotaCode": code}


def listing(*sizes, more=None):
    rows = [{"Key": f"set/{index}", "Size": size} for index, size in enumerate(sizes)]
    return {"Contents": rows, "IsTruncated": bool(more), **({"NextContinuationToken": more} if more else {})}


def test_a_role_must_exist_unless_it_is_another_accounts(ask):
    with_path = make_role("Deep", {"Service": ["glue.amazonaws.com", "sagemaker.amazonaws.com"]}, "/service-role/a/")
    for role in (ROLE, "SageMakerRole", with_path, "Deep", make_role("Open", "*")):
        assert said(ask("role", role=role)) == []
    for role in (f"{ROLE}2", "Absent"):
        assert said(ask("role", role=role)) == [f"error: the role {role} does not exist. [role]"]
    for name in ("SageMakerRole", "Absent"):
        answers = ask("role", role=f"arn:aws:iam::999999999999:role/{name}")
        assert said(answers) == ["Not checked (role): the role is another account's."]
    (warning,) = ask("role", role=with_path.replace("service-role/a/", "")).findings
    assert (warning.severity, warning.fix) == ("warning", f"Give it as {with_path}.")


def test_a_role_must_trust_sagemaker(ask):
    for severity, principal in {"error": {"Service": "ec2.amazonaws.com"}, "warning": {"AWS": ROLE}}.items():
        (line,) = said(ask("role", role=make_role(severity, principal)))
        assert line.startswith(f"{severity}: the trust policy")


@pytest.mark.parametrize(("spot", "kind", "code"), [(False, "", "L-B6D80D9C"), (True, "spot ", "L-DE07CBDF")])
def test_a_gpu_types_quota_takes_one_call(ask, stub, spot, kind, code):
    name, api = f"ml.g5.xlarge for {kind}training job usage", stub("service-quotas")
    for value in (2, 1):
        expected = {"ServiceCode": "sagemaker", "QuotaCode": code}
        api.add_response("get_service_quota", {"Quota": quota(name, value, code)}, expected)
    assert said(ask("quota", instance="ml.g5.xlarge", nodes=2, spot=spot)) == []
    (error,) = ask("quota", instance="ml.g5.xlarge", nodes=2, spot=spot).findings
    assert (error.severity, error.message) == ("error", f'the quota "{name}" is 1 in us-east-1, and the job needs 2.')
    assert f"--quota-code {code} --desired-value 2" in error.fix


def test_other_quotas_are_found_in_the_list_and_their_codes_remembered(ask, stub, home):
    (home / "quota-codes.json").write_text("[broken")
    api, ours = stub("service-quotas"), quota(f"{CPU} for training job usage", 0, "L-2")
    api.add_response("list_service_quotas", {"Quotas": [quota(f"{CPU} for endpoint usage", 5)], "NextToken": "2"})
    api.add_response("list_service_quotas", {"Quotas": [ours], "NextToken": "3"})
    api.add_response("get_service_quota", {"Quota": ours}, {"ServiceCode": "sagemaker", "QuotaCode": "L-2"})
    assert ask("quota").findings[0].severity == ask("quota").findings[0].severity == "error"
    # A code that has come to mean something else is not believed.
    api.add_response("get_service_quota", {"Quota": quota("Something else", 0)})
    api.add_response("list_service_quotas", {"Quotas": []})
    assert said(ask("quota")) == [f'Not checked (quota): AWS lists no quota "{CPU} for training job usage".']


def test_without_a_warm_pools_quota_the_job_still_runs(ask, stub):
    quotas = [quota(f"{CPU} for training job usage", 1), quota(f"{CPU} for training warm pool usage", 0, "L-2")]
    api = stub("service-quotas")
    api.add_response("list_service_quotas", {"Quotas": quotas})
    assert said(ask("quota", keep_alive_period_in_seconds=0)) == []
    # The two are asked at once, so the answer goes by the code.
    answers = {each["QuotaCode"]: each for each in quotas}
    api.client.get_service_quota = lambda QuotaCode, **_: {"Quota": answers[QuotaCode]}
    (line,) = said(ask("quota", keep_alive_period_in_seconds=60))
    assert line.startswith(f'warning: the quota "{CPU} for training warm pool usage" is 0')


def test_a_list_that_is_throttled_or_too_long_is_given_up(ask, stub, monkeypatch):
    api, page = stub("service-quotas"), {"Quotas": [], "NextToken": "2"}
    api.add_response("list_service_quotas", page)
    api.add_client_error("list_service_quotas", "TooManyRequestsException")
    assert said(ask("quota")) == ["Not checked (quota): AWS is throttling requests."]
    monkeypatch.setattr(probes, "time_left", lambda: lambda: False)
    api.add_response("list_service_quotas", page)
    assert said(ask("quota")) == ["Not checked (quota): the list of quotas is too long to wait for."]


def test_a_name_must_be_free_and_a_generated_one_is_not_looked_up(ask, aws):
    assert (said(ask("name")), aws) == ([], {})
    assert said(ask("name", name="mine")) == []
    boto3.client("sagemaker").create_training_job(
        TrainingJobName="mine",
        RoleArn=ROLE,
        AlgorithmSpecification={"TrainingInputMode": "File"},
        OutputDataConfig={"S3OutputPath": "s3://out"},
        ResourceConfig={"InstanceType": CPU, "InstanceCount": 1, "VolumeSizeInGB": 1},
        StoppingCondition={"MaxRuntimeInSeconds": 1},
    )
    assert said(ask("name", name="mine")) == ["error: SageMaker already has a job named mine. [name]"]
    assert said(ask("name", name="mine", session=boto3.Session(region_name="eu-west-1"))) == []


def test_data_in_s3_must_hold_a_byte(ask):
    make_bucket("rows", objects={"set/": b"", "set/_SUCCESS": b"", "set/a.csv": b"1", "void/": b"", "void/a": b""})
    for uri in ("s3://rows", "s3://rows/set", "s3://rows/set/", "s3://rows/set/a.csv"):
        answers = ask("data", "bucket-region", "volume", data={"train": uri})
        assert (said(answers), answers.s3.meta.service_model.service_name) == ([], "s3")
    problems = {"rows/void": "is empty", "rows/sat/": "no files", "absent/a": "no bucket absent", "": "names no bucket"}
    for place, problem in problems.items():
        (line,) = said(ask("data", "bucket-region", data={"train": f"s3://{place}"}))
        assert line.startswith("error: the data of the channel train")
        assert line.endswith(f"{problem}. [data]")
    (line,) = said(ask("data", script=None, task="mlm", model="s3://rows/bert/"))
    assert line.startswith("error: the model is not at s3://rows/bert/")


@pytest.mark.parametrize("key", ["data", "output_path", "checkpoint_s3_uri"])
def test_each_bucket_must_be_in_the_jobs_region(ask, key):
    make_bucket("far", "eu-west-1")
    keys = {key: {"train": "s3://far/a"} if key == "data" else "s3://far/a"}
    (line,) = said(ask("bucket-region", **keys))
    assert line.endswith("is in the bucket far in eu-west-1, and the job is in us-east-1. [bucket-region]")
    assert said(ask("bucket-region", region="eu-west-1", **keys)) == []


def test_an_output_bucket_must_exist_unless_the_sdk_makes_it(ask):
    (line,) = said(ask("bucket-region", output_path="s3://absent/a"))
    assert line == "error: output_path is in the bucket absent, which does not exist. [bucket-region]"
    assert said(ask("bucket-region", output_path="s3://sagemaker-us-east-1-123456789012/a")) == []


def test_a_bucket_that_denies_us_still_tells_its_region(ask, stub):
    headers = {"HTTPHeaders": {"x-amz-bucket-region": "us-east-1"}}
    stub("s3").add_client_error("head_bucket", "403", http_status_code=403, response_meta=headers)
    assert said(ask("bucket-region", output_path="s3://theirs")) == []


def test_local_data_and_all_pages_of_s3s_must_fit_the_volume(ask, stub, tmp_path, monkeypatch):
    s3, local = stub("s3"), write(tmp_path / "a.bin", "")
    with open(local, "wb") as file:
        file.truncate(10 * GB)
    data = {"train": "s3://rows/set/", "test": local}
    for _ in range(2):
        s3.add_response("list_objects_v2", listing(5 * GB, 6 * GB, more="2"))
        s3.add_response("list_objects_v2", listing(10 * GB))
    assert said(ask("volume", data=data, volume_size=30)) == [
        "error: the data, 31.0 GB, does not fit the volume of 30 GB. [volume]"
    ]
    assert said(ask("volume", data=data, volume_size=40)) == []
    s3.add_response("list_objects_v2", listing(50 * GB, more="2"))
    assert said(ask("volume", "data", data=data, input_mode="FastFile")) == []
    monkeypatch.setattr(probes, "time_left", lambda: lambda: False)
    s3.add_response("list_objects_v2", listing(GB, more="2"))
    assert said(ask("volume", data=data)) == ["Not checked (volume): there are too many files in S3 to list them all."]


def test_checks_that_are_denied_share_one_note(ask, stub):
    stub("iam").add_client_error("get_role", "AccessDenied")
    stub("service-quotas").add_client_error("list_service_quotas", "AccessDeniedException")
    stub("sagemaker").add_client_error("describe_training_job", "ThrottlingException")
    stub("s3").add_client_error("list_objects_v2", "AccessDenied")
    assert said(ask("role", "quota", "name", "data", **EVERYTHING)) == [
        "Not checked (role, quota, data): AWS denied access.",
        "Not checked (name): AWS is throttling requests.",
    ]


def test_checks_that_are_off_or_have_nothing_to_go_on_ask_nothing(ask, monkeypatch):
    monkeypatch.setattr(probes, "signed_in", lambda _: pytest.fail("AWS was asked"))
    assert ask(**EVERYTHING) == online_checks.Answers()
    assert ask(*ONLINE, instance=None, role=None, name="mine") == online_checks.Answers()
    assert ask(*ONLINE, instance="ml.g99.large", role="not a role", name="not_a_name") == online_checks.Answers()


def test_without_a_region_or_credentials_there_is_a_note(ask, monkeypatch):
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    assert said(ask(*ONLINE, **EVERYTHING))[1:] == ["Not checked (quota, name, bucket-region): no region is set."]
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)
    assert said(ask(*ONLINE, **EVERYTHING)) == [f"Not checked ({', '.join(ONLINE)}): no AWS credentials were found."]


def test_with_no_answer_every_check_is_skipped(job, silent):
    answers = online_checks.ask(draft(make_spec(job | EVERYTHING)))
    assert answers == online_checks.Answers(notes=(f"Not checked ({', '.join(ONLINE)}): AWS did not answer.",))


def test_a_question_that_never_ends_does_not_keep_the_process():
    code = (
        "import threading, sm_launch.aws.probes as a; a.DEADLINE_SECONDS = 0; a.side_by_side([threading.Event().wait])"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_a_submission_is_refused_with_every_finding_and_uploads_nothing(job, stub, aws, home):
    make_bucket("far", "eu-west-1", {"set/a": b""})
    with pytest.raises(JobError) as refused:
        train(**job | {"role": "Absent"}, data={"train": "s3://far/set", "test": job["script"]}, wait=False)
    assert {each.check for each in refused.value.findings if each.severity == "error"} == {
        "role",
        "data",
        "bucket-region",
    }
    assert [bucket["Name"] for bucket in boto3.client("s3").list_buckets()["Buckets"]] == ["far"]
    assert "CreateTrainingJob" not in aws
    assert not (home / "runs").exists()
