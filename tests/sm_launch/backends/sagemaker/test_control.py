"""A SageMaker run's life, from the command line."""

import functools
import io
import json
import os
import signal
import subprocess
import tarfile
import time
from datetime import datetime, timedelta, timezone

import boto3
import botocore.session
import pytest
from botocore import exceptions

from sm_launch.aws import s3
from sm_launch.backends.sagemaker import sagemaker_backend as backend
from sm_launch.backends.sagemaker.cloudwatch import GROUP
from sm_launch.backends.sagemaker.training_jobs import bundle_of
from sm_launch.runs import locks, records
from tests.cloud import OLD, command, count_creations, descriptions, failure, faults, stub, submitted
from tests.support import COMMAND, write

RUNNING = {"TrainingJobStatus": "InProgress", "SecondaryStatus": "Training", "SecondaryStatusTransitions": []}
# Reading the APIs' descriptions anew would be most of each test's time.
ONE_LOADER = functools.cache(botocore.session.create_loader)
LOST = exceptions.ReadTimeoutError(endpoint_url="here")
PRICE = {"usd_per_hour": 3.6, "source": "a test"}


@pytest.fixture
def cli(aws, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(backend, "LOG_LAG_SECONDS", 0)
    monkeypatch.setattr(backend, "POLL_SECONDS", 0)
    monkeypatch.setattr("sm_launch.aws.clients.FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setattr(botocore.session, "create_loader", ONE_LOADER)
    monkeypatch.chdir(tmp_path)
    return functools.partial(command, capsys)


@pytest.fixture
def jobs(monkeypatch):
    return descriptions(monkeypatch)


def as_json(cli, *words):
    status, out, errors = cli(*words, "--json")
    assert status == 0, errors
    return json.loads(out)


def ended(status, billed, trained=None):
    return {"TrainingJobStatus": status, "BillableTimeInSeconds": billed, "TrainingTimeInSeconds": trained or billed}


def put_log(stream, *events):
    logs, now = boto3.client("logs"), int(time.time()) // 3600 * 3_600_000 - 3_600_000
    if not logs.describe_log_groups()["logGroups"]:
        logs.create_log_group(logGroupName=GROUP)
    if not logs.describe_log_streams(logGroupName=GROUP, logStreamNamePrefix=stream)["logStreams"]:
        logs.create_log_stream(logGroupName=GROUP, logStreamName=stream)
    events = [{"timestamp": now + offset, "message": text} for offset, text in events]
    logs.put_log_events(logGroupName=GROUP, logStreamName=stream, logEvents=events)


def put_model(record, files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    bucket, key = record.run.model_dir.removeprefix("s3://").split("/", 1)
    boto3.client("s3").create_bucket(Bucket=bucket)
    boto3.client("s3").put_object(Bucket=bucket, Key=s3.split_uri(bundle_of(record.request))[1], Body=b"code")
    boto3.client("s3").put_object(Bucket=bucket, Key=key, Body=packed.getvalue())


def test_a_record_of_the_first_format_opens_whole_and_resumes(aws, cli, jobs):
    stored = json.loads(OLD.read_text())
    write(records.run_folder("old") / "run.json", OLD.read_text())
    record = records.load("old")
    assert record.request == stored["request"]
    assert stored["plan"].items() <= record.plan.as_json().items()
    assert all(getattr(record.run, key) == stored[key] for key in stored.keys() - {"version", "plan", "request"})
    boto3.client("sagemaker").create_training_job(**stored["request"])
    jobs["old"] = ended("Stopped", 60)
    run = as_json(cli, "status", "old")
    assert (run["status"], run["billed_seconds"], run["cost_usd"]) == ("Stopped", 60, None)
    assert "$" not in cli("status", "old")[1]
    assert as_json(cli, "resume", "old")["status"] == "Completed"
    assert aws["CreateTrainingJob"]["StoppingCondition"] == stored["request"]["StoppingCondition"]


def test_runs_are_listed_newest_first_past_damaged_records_and_a_lost_network(cli, jobs, monkeypatch):
    assert as_json(cli, "runs") == {"runs": []}
    for day, name in enumerate(["b", "c", "a"], 1):
        submitted(name).update(created=records.timestamp(day * 86400))
    jobs.update(a=RUNNING, c=RUNNING)
    good = (records.run_folder("a") / "run.json").read_text()
    damaged = ["", "[]", "{}", "[" * 100_000, good, good.replace('"InProgress"', "7"), '{"version": 2}']
    for number, text in enumerate(damaged):
        write(records.run_folder(f"damaged-{number}") / "run.json", text)
    status, out, errors = cli("runs")
    rows = [line.split()[:2] for line in out.splitlines()[1:]]
    assert (status, rows) == (0, [["a", "InProgress"], ["c", "InProgress"], ["b", "Completed"]])
    assert errors.count("cannot be read") == len(errors.splitlines()) == len(damaged)
    faults(monkeypatch, "before-call", *[exceptions.EndpointConnectionError(endpoint_url="here")] * 9)
    status, out, errors = cli("runs", "--json")
    listed = [(run["name"], "last recorded" in (run["stage"] or "")) for run in json.loads(out)["runs"]]
    assert (status, listed) == (0, [("a", True), ("c", True), ("b", False)])
    assert errors.count("AWS cannot be reached") == 1


@pytest.mark.parametrize("verb", ["status", "logs", "stop", "fetch", "resume"])
def test_an_unknown_run_is_refused(cli, verb):
    submitted("trainer")
    status, _, errors = cli(verb, "trainr")
    assert (status, "Did you mean trainer?" in errors) == (2, True)
    assert cli(verb, "../runs/trainer")[0] == 2


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (failure("ExpiredTokenException"), "credentials have expired. Renew them"),
        (RuntimeError("Credentials were refreshed, but the refreshed credentials are still expired."), "Renew them"),
        (exceptions.UnauthorizedSSOTokenError(), "Run `aws sso login`"),
        (exceptions.TokenRetrievalError(provider="sso", error_msg="expired"), "Run `aws sso login`"),
        (exceptions.NoCredentialsError(), "Set up AWS credentials"),
        (failure("UnrecognizedClientException"), "does not know your credentials"),
        (failure("ThrottlingException"), "is throttling"),
        (failure("AccessDeniedException"), "Ask for that permission"),
        (exceptions.ConnectTimeoutError(endpoint_url="here"), "Check the network"),
    ],
)
def test_trouble_with_aws_gets_one_plain_line(cli, monkeypatch, error, words):
    submitted(create=False)
    faults(monkeypatch, "before-call", *[error] * 20)
    status, _, errors = cli("status", "job")
    assert (status, len(errors.splitlines())) == (2, 1)
    assert words in errors
    assert records.load("job").run.status == "InProgress"


def test_missing_capacity_is_explained_while_waiting_and_after_failing(cli, jobs):
    submitted()
    waiting = {"Status": "Starting", "StartTime": 0, "StatusMessage": "Insufficient capacity error from EC2, retrying!"}
    jobs["job"] = {**RUNNING, "SecondaryStatusTransitions": [waiting]}
    assert "too few spot ml.g5.xlarge instances free in us-east-1, and the job waits" in cli("status", "job")[1]
    jobs["job"] = {"TrainingJobStatus": "Failed", "FailureReason": "CapacityError: Unable to provision."}
    status, out, _ = cli("status", "job")
    assert (status, "Try `sm-launch resume job` later" in out) == (0, True)


def test_a_job_that_other_credentials_cannot_see_is_not_taken_for_one_that_never_started(aws, cli):
    record = submitted(create=False)
    record.jobs.confirmed = True
    record.update()
    for verb in ("status", "resume"):
        status, _, errors = cli(verb, "job")
        assert (status, "Use the AWS profile that submitted it" in errors) == (2, True)
    assert "CreateTrainingJob" not in aws


def test_a_job_that_never_started_is_started_once_and_one_that_arrives_late_is_found(cli, jobs, monkeypatch):
    created, late = count_creations(monkeypatch), submitted("late", create=False)
    with locks.take(submitted(create=False).folder, 0):
        assert as_json(cli, "status", "job")["status"] == "InProgress"
    for name in ("job", "late"):
        assert "never started" in as_json(cli, "status", name)["failure_reason"]
    assert as_json(cli, "resume", "job")["status"] == "Completed"
    boto3.client("sagemaker").create_training_job(**late.request)
    jobs["late"] = RUNNING
    assert "still going" in cli("resume", "late")[2]
    assert created == ["job", "late"]


@pytest.mark.parametrize(
    ("moment", "error"),
    [
        ("after-call", LOST),
        ("after-call", exceptions.IncompleteReadError(actual_bytes=1, expected_bytes=2)),
        ("after-call", failure("InternalFailure", 500)),
        ("before-call", LOST),
        ("before-call", failure("ThrottlingException")),
    ],
)
def test_a_create_call_that_goes_wrong_once_starts_one_job(cli, jobs, monkeypatch, moment, error):
    submitted()
    jobs["job"], created = ended("Stopped", 1), count_creations(monkeypatch)
    left = faults(monkeypatch, f"{moment}.sagemaker.CreateTrainingJob", error)
    assert as_json(cli, "resume", "job")["status"] == "Completed"
    assert (created, left) == ([records.load("job").job_name], [])


def test_a_refused_resume_leaves_the_run_as_it_was(cli, jobs, monkeypatch):
    submitted()
    jobs["job"] = ended("Stopped", 1)
    before = as_json(cli, "status", "job")
    faults(monkeypatch, "before-call.sagemaker.CreateTrainingJob", failure("ResourceLimitExceeded"))
    assert "Service Quotas" in cli("resume", "job")[2]
    assert as_json(cli, "status", "job") == before


@pytest.mark.parametrize(("error", "expected"), [(KeyboardInterrupt(), 1), (LOST, 2)])
def test_ctrl_c_or_a_lost_network_during_the_create_call_keeps_the_record(cli, jobs, monkeypatch, error, expected):
    submitted()
    jobs["job"], created = ended("Stopped", 1), count_creations(monkeypatch)
    left = faults(monkeypatch, "after-call.sagemaker", None, None, error, LOST, LOST)
    status, out, errors = cli("resume", "job", "--no-wait")
    assert (status, "may have started" in out + errors, "sm-launch status job" in out + errors) == (
        expected,
        True,
        True,
    )
    left.clear()
    assert (as_json(cli, "status", "job")["status"], len(created)) == ("Completed", 1)


def test_a_watcher_of_the_old_job_does_not_undo_a_resume(cli, jobs):
    watcher = submitted()
    jobs["job"] = ended("Stopped", 1)
    as_json(cli, "resume", "job", "--no-wait")
    backend.refresh(watcher)
    assert (watcher.run.status, records.load("job").run.status) == ("Completed", "InProgress")
    assert records.load("job").jobs.earlier == ["job"]


def test_status_has_the_leaders_latest_progress_and_remarks_on_a_job_without_a_model(cli, jobs):
    submitted()
    jobs["job"] = RUNNING
    assert as_json(cli, "status", "job")["metrics"] == {}
    put_log("job/algo-1-100", (0, "[##------------------] 90/900 steps loss=3.0"))
    put_log("job/algo-1-200", (1, "metric eval_rewards/margins=0.5000"), (2, "[####----] 200/900 steps loss=1.5000"))
    metrics = {"eval_rewards/margins": 0.5, "global_step": 200, "max_steps": 900, "loss": 1.5}
    assert as_json(cli, "status", "job")["metrics"] == metrics
    assert "step 200 of 900" in cli("status", "job")[1]
    jobs["job"] = {**ended("Completed", 60), "FinalMetricDataList": [{"MetricName": "saved_models", "Value": 0.0}]}
    assert "the script saved no model" in cli("status", "job")[1]


def test_status_has_the_time_left_and_the_cost_so_far_of_the_instances_that_were_given(aws, cli, jobs):
    # The first type costs $0.001 a second, and four of the other $0.004.
    others = [{"instance": "ml.g5.xlarge", "nodes": 4, "price": PRICE}]
    submitted(instance="ml.g5.12xlarge", price=PRICE, fallbacks=others, budget=20, sagemaker={"max_run": 4880})
    jobs["job"] = RUNNING | {"TrainingStartTime": None}
    assert as_json(cli, "status", "job")["cost_usd"] is None
    jobs["job"] = ended("Stopped", 1000) | {"ResourceConfig": {"SelectedInstanceType": "ml.g5.12xlarge"}}
    assert "$1.00, at $3.60" in cli("status", "job")[1]
    as_json(cli, "resume", "job", "--no-wait")
    name, limits = aws["CreateTrainingJob"]["TrainingJobName"], aws["CreateTrainingJob"]["StoppingCondition"]
    assert limits["MaxRuntimeInSeconds"] == 19 / 0.004 - 120
    began = datetime.now(timezone.utc) - timedelta(seconds=2000)
    jobs[name] = RUNNING | {"TrainingStartTime": began, "ResourceConfig": {"SelectedInstanceType": "ml.g5.xlarge"}}
    put_log(f"{name}/algo-1-100", (0, "[####----] 200/900 steps loss=1.5000 (2 h 5 s left)"))
    run, text = as_json(cli, "status", "job"), cli("status", "job")[1]
    assert (run["cost_usd"], run["metrics"]["seconds_left"]) == (pytest.approx(1 + 8, abs=0.2), 7205)
    assert "about 2 h 5 s of training, but its time limit comes in 4" in text
    assert "on 4 x ml.g5.xlarge, over 2 jobs" in text and " so far, each job at" in text
    jobs[name] |= ended("Completed", 2500)
    assert as_json(cli, "status", "job")["cost_usd"] == 11


def test_the_bill_and_the_budget_span_all_of_a_runs_jobs(aws, cli, jobs):
    # Two instances cost $0.002 a second, so $10 buys 5,000 s, of which 120 are kept for stopping.
    limits = {"use_spot_instances": True, "max_run": 4880, "max_wait": 9760}
    submitted(nodes=2, price=PRICE, budget=10, sagemaker=limits)
    jobs["job"] = ended("Stopped", 1000, 4000)
    as_json(cli, "resume", "job", "--no-wait")
    second = aws["CreateTrainingJob"]
    assert second["StoppingCondition"] == {"MaxRuntimeInSeconds": 3880, "MaxWaitTimeInSeconds": 9760}
    assert second["Environment"]["SM_LAUNCH_MAX_RUN"] == "3880"
    jobs[second["TrainingJobName"]] = {**ended("Stopped", 3900, 4000), "SecondaryStatus": "MaxRuntimeExceeded"}
    run = as_json(cli, "status", "job")
    money = [run[key] for key in ("billed_seconds", "cost_usd", "spot_savings_percent", "spot_savings_usd")]
    assert money == [4900, 9.8, 38.8, 6.2]
    shown = cli("status", "job")[1]
    for words in ("1 h 21 min 40 s on 2 x ml.g5.xlarge, over 2 jobs", "$9.80", "38.8% ($6.20)", "resume job --budget"):
        assert words in shown
    status, _, errors = cli("resume", "job")
    assert (status, "has spent $9.80 of its budget of $10.00" in errors) == (2, True)
    assert [cli("resume", "job", "--budget", amount)[0] for amount in ("nan", "0", "inf", "9")] == [2] * 4
    assert aws["CreateTrainingJob"] == second
    as_json(cli, "resume", "job", "--budget", 30.001, "--no-wait")
    third = aws["CreateTrainingJob"]
    assert third["StoppingCondition"] == {"MaxRuntimeInSeconds": 9980, "MaxWaitTimeInSeconds": 19960}
    jobs[third["TrainingJobName"]] = ended("Failed", 980)
    as_json(cli, "resume", "job", "--no-wait")
    assert aws["CreateTrainingJob"]["StoppingCondition"]["MaxRuntimeInSeconds"] == 9000


def test_a_raised_budget_keeps_the_users_own_time_limit_and_needs_a_price(aws, cli, jobs):
    submitted(price=PRICE, budget=10, sagemaker={"max_run": 600})
    submitted("unpriced")
    jobs.update(job=ended("Stopped", 600), unpriced=ended("Stopped", 600))
    as_json(cli, "resume", "job", "--budget", 100, "--no-wait")
    assert aws["CreateTrainingJob"]["StoppingCondition"]["MaxRuntimeInSeconds"] == 600
    assert "no budget can be kept" in cli("resume", "unpriced", "--budget", 100)[2]


def test_a_warm_pool_is_billed_until_it_ends(cli, jobs):
    submitted(price=PRICE)
    for state, seconds in [("Available", 10), ("Terminated", 900)]:
        pool = {"Status": state, "ResourceRetainedBillableTimeInSeconds": seconds}
        jobs["job"] = {**ended("Completed", 100), "WarmPoolStatus": pool}
        assert as_json(cli, "status", "job")["billed_seconds"] == 100 + seconds


def described(stubber, status):
    job = {
        "TrainingJobName": "job",
        "TrainingJobArn": "arn:aws:sagemaker:us-east-1:123456789012:training-job/job",
        "ModelArtifacts": {"S3ModelArtifacts": "s3://bucket/model.tar.gz"},
        "TrainingJobStatus": status,
        "SecondaryStatus": "Training" if status == "InProgress" else status,
        "CreationTime": 0,
        **{key: records.load("job").request[key] for key in ("AlgorithmSpecification", "StoppingCondition")},
    }
    stubber.add_response("describe_training_job", job, {"TrainingJobName": "job"})


def test_stop_outlasts_throttling_waits_for_the_end_and_is_harmless_afterwards(cli, monkeypatch):
    submitted()
    stubber = stub(monkeypatch, "sagemaker")
    described(stubber, "InProgress")
    stubber.add_client_error("stop_training_job", "ThrottlingException")
    stubber.add_response("stop_training_job", {}, {"TrainingJobName": "job"})
    for status in ("Stopping", "Stopping", "Stopped"):
        described(stubber, status)
    assert as_json(cli, "stop", "job")["status"] == as_json(cli, "stop", "job")["status"] == "Stopped"
    stubber.assert_no_pending_responses()


def test_stopping_a_job_in_the_moment_that_it_completes_is_harmless(cli, monkeypatch):
    submitted()
    stubber = stub(monkeypatch, "sagemaker")
    described(stubber, "InProgress")
    stubber.add_client_error("stop_training_job", "ValidationException")
    described(stubber, "Completed")
    assert as_json(cli, "stop", "job")["status"] == "Completed"


def test_logs_are_paged_and_merged_through_throttling_empty_pages_and_an_expired_token(cli, monkeypatch):
    def page(host, place, following, *events):
        answer = {"events": [{"timestamp": t, "message": text} for t, text in events], "nextForwardToken": following}
        asked = {"logGroupName": GROUP, "logStreamName": f"job/{host}-17", "startFromHead": True, **place}
        stubber.add_response("get_log_events", answer, asked)

    submitted()
    stubber, listing = stub(monkeypatch, "logs"), {"logGroupName": GROUP, "logStreamNamePrefix": "job/"}
    first, second = ({"logStreams": [{"logStreamName": f"job/algo-{number}-17"}]} for number in (1, 2))
    stubber.add_response("describe_log_streams", {**first, "nextToken": "more"}, listing)
    stubber.add_client_error("describe_log_streams", "ThrottlingException")
    stubber.add_response("describe_log_streams", second, {**listing, "nextToken": "more"})
    page("algo-1", {}, "a1", (1, "same"), (1, "same"))
    page("algo-2", {}, "b1")
    page("algo-2", {"nextToken": "b1"}, "b2", (2, "two\n\nlines"), (4, "[algo-2 rank 1] marked"))
    for _ in range(4):
        stubber.add_client_error("get_log_events", "ThrottlingException")
    stubber.add_client_error("get_log_events", "InvalidParameterException")
    page("algo-1", {"startTime": 1}, "a2", (1, "same"), (1, "same"), (1, "same"), (3, "three"))
    page("algo-1", {"nextToken": "a2"}, "a2")
    page("algo-2", {"nextToken": "b2"}, "b2")
    status, out, errors = cli("logs", "job")
    expected = ["[algo-1] same"] * 3 + ["[algo-2] two", "[algo-2] ", "[algo-2] lines", "[algo-1] three"]
    assert (status, out.splitlines()) == (0, [*expected, "[algo-2 rank 1] marked"])
    assert "throttling" in errors
    stubber.assert_no_pending_responses()


def test_following_has_earlier_jobs_late_streams_a_lost_network_and_the_last_lines(aws, cli, jobs, monkeypatch):
    submitted()
    jobs["job"] = ended("Stopped", 1)
    put_log("job/algo-1-1", (0, "first job"))
    as_json(cli, "resume", "job", "--no-wait")
    name = aws["CreateTrainingJob"]["TrainingJobName"]
    jobs[name] = RUNNING
    broken = faults(monkeypatch, "before-call.cloudwatch-logs.GetLogEvents")
    steps = [
        lambda: put_log(f"{name}/algo-1-2", (1, "second job")),
        lambda: broken.extend([None, *[exceptions.EndpointConnectionError(endpoint_url="here")] * 8]),
        lambda: put_log(f"{name}/algo-1-3", (2, "after a spot restart")),
        lambda: jobs.update({name: ended("Failed", 1)}),
        lambda: None,
        lambda: put_log(f"{name}/algo-1-3", (3, "after the end")),
    ]
    monkeypatch.setattr(backend, "time", type("Clock", (), {"sleep": lambda _: steps and steps.pop(0)()}))
    status, out, errors = cli("logs", "-f", "job")
    lines = ["first job", "second job", "after a spot restart", "after the end"]
    assert (status, out.splitlines(), broken) == (0, [f"[algo-1] {line}" for line in lines], [])
    assert "Failed: job" in errors


def test_a_real_logs_command_minds_neither_ctrl_c_nor_a_closed_pipe(aws, jobs):
    submitted()
    jobs["job"] = RUNNING
    put_log("job/algo-1-1", *((number, "x" * 500) for number in range(600)))
    closed, interrupted = (
        subprocess.Popen([*COMMAND, "logs", "-f", "job"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        for _ in range(2)
    )
    try:
        closed.stdout.readline()
        closed.stdout.close()
        assert (closed.wait(60), closed.stderr.read()) == (0, "sm-launch: Training\n")
        assert all(interrupted.stdout.readline() for _ in range(600))
        interrupted.send_signal(signal.SIGINT)
        out, errors = interrupted.communicate(timeout=60)
    finally:
        closed.kill()
        interrupted.kill()
    assert (interrupted.returncode, out) == (130, "")
    assert errors.endswith("The run goes on. To stop it: sm-launch stop job\n")


def test_fetch_unpacks_the_model_and_overwrites_nothing(cli, jobs, tmp_path):
    record = submitted()
    jobs["job"] = RUNNING
    assert "no model yet" in cli("fetch", "job")[2]
    del jobs["job"]
    assert "has no model at s3://" in cli("fetch", "job")[2]
    put_model(record, {"code/inference.py": b"code", "weights": b"w"})
    for _ in range(2):
        assert as_json(cli, "fetch", "job")["folder"] == str(tmp_path / "job")
    assert (tmp_path / "job" / "weights").read_text() == "w"
    mine = write(tmp_path / "mine" / "weights", "my own")
    for place in (mine.parent, mine, mine / "below"):
        assert cli("fetch", "job", place)[0] == 2
    assert (os.listdir(mine.parent), mine.read_text()) == (["weights"], "my own")
    mine.rename(mine.with_name("notes"))
    assert cli("fetch", "job", "mine")[0] == 0
    assert sorted(os.listdir(mine.parent)) == ["code", "notes", "weights"]


def test_a_bad_archive_leaves_nothing_and_a_resumed_run_gets_its_new_model(aws, cli, jobs, tmp_path):
    put_model(submitted(), {"weights": b"w", "../escaped": b"x"})
    jobs["job"] = ended("Stopped", 1)
    status, _, errors = cli("fetch", "job", "deep/down")
    assert (status, "points outside" in errors, os.listdir(tmp_path)) == (2, True, [])
    as_json(cli, "resume", "job")
    put_model(records.load("job"), {"weights": b"new"})
    as_json(cli, "fetch", "job", "deep/down")
    assert (tmp_path / "deep" / "down" / "weights").read_text() == "new"
