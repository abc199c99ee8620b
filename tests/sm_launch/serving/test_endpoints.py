"""Endpoints by their own names, and in `runs` and `status`, against moto."""

import io

import boto3
import pytest

from sm_launch.serving import endpoint_record
from tests.sm_launch.serving.serving_runs import archive_with, error, finished, in_account
from tests.support import ROLE


@pytest.fixture
def deployed(run, gaps):
    def deploy(**endpoints):
        for name, endpoint in endpoints.items():
            finished(archive_with(), name=name, role=ROLE)
            assert run("deploy", name, "--name", endpoint).status == 0

    return deploy


def endpoint_names():
    return sorted(each["EndpointName"] for each in boto3.client("sagemaker").list_endpoints()["Endpoints"])


def test_an_endpoint_is_shown_asked_and_removed_by_its_own_name(run, gaps, deployed):
    deployed(v1="tickets")
    finished(archive_with(), name="tickets-old")
    daily = 24 * endpoint_record.load("v1").usd_per_hour
    for words in (["runs"], ["status", "v1"], ["status", "tickets"]):
        shown = run(*words).out
        assert f"tickets (InService), one ml.m5.xlarge in us-east-1: ${daily:.2f} a day" in shown
        assert "sm-launch undeploy tickets\n" in shown
    listed, own = run("runs", "--json").json, run("status", "v1", "--json").json["endpoint"]
    assert (own["name"], own["status"], own["usd_per_day"]) == ("tickets", "InService", pytest.approx(daily))
    assert listed["endpoints"] == [own]
    assert {each["name"]: each.get("endpoint") for each in listed["runs"]} == {"v1": own, "tickets-old": None}

    mistyped, other = run("undeploy", "ticket"), run("undeploy", "tickets-old")
    assert (mistyped.status, "tickets-old" in mistyped.text) == (2, False)
    assert all("the endpoint tickets of the run v1" in each.text for each in (mistyped, other))
    gaps["InvokeEndpoint"] = lambda: {"Body": io.BytesIO(b"\x1b[2Jyes"), "ContentType": "text/plain"}
    assert run("predict", "tickets", "text", "--endpoint").out == "\\x1b[2Jyes\n"

    done = run("undeploy", "tickets", "--json")
    assert (done.status, done.json, in_account()) == (0, {"name": "v1", "endpoint": "tickets", "left": []}, {})
    assert "a day" not in run("runs").out


def test_a_name_that_means_two_endpoints_removes_neither(run, deployed):
    deployed(a="b", b="a")
    done = run("undeploy", "a")
    assert (done.status, endpoint_names()) == (2, ["a", "b"])
    unique = endpoint_record.load("a").name
    assert f"{unique} for the endpoint b of the run a" in done.text
    assert f"sm-launch undeploy {unique}" in run("status", "a").out
    assert (run("undeploy", unique).status, endpoint_names()) == (0, ["a"])
    # The run a has no endpoint now, so its name means the endpoint a.
    assert (run("undeploy", "a").status, endpoint_names()) == (0, [])


def test_an_endpoint_that_stays_is_never_a_success(run, gaps, deployed):
    deployed(v1="tickets")
    gaps["after DescribeEndpoint"] = lambda parsed: parsed.update(EndpointConfigName="resized")
    for _ in range(2):
        done = run("undeploy", "tickets", "--json")
        assert (done.status, done.json["left"][-1], endpoint_names()) == (1, "the endpoint tickets", ["tickets"])
        assert "aws sagemaker delete-endpoint --region us-east-1 --endpoint-name tickets" in done.text
    del gaps["after DescribeEndpoint"]
    gaps["DeleteEndpoint"] = dict
    assert "did not delete the endpoint tickets" in run("undeploy", "tickets").text
    assert "a day" in run("runs").out
    del gaps["DeleteEndpoint"]

    request = {"TrainingJobName": "tickets", "OutputDataConfig": {}}
    finished(None, name="tickets", request=request, region="us-east-1")
    endpoint_record.load("v1").file.unlink()
    done = run("undeploy", "tickets")
    assert (done.status, "--endpoint-name tickets" in done.text, endpoint_names()) == (2, True, ["tickets"])


def test_an_endpoint_is_listed_until_aws_says_that_it_is_gone(run, gaps, deployed):
    deployed(v1="tickets")
    (endpoint_record.load("v1").file.parent / "run.json").write_text("{")
    for operation, answer in (
        ("DescribeEndpoint", error("AccessDenied")),
        ("GetCallerIdentity", lambda: {"Account": "9"}),
    ):
        gaps[operation] = answer
        done = run("runs", "--json")
        assert (done.status, [each["status"] for each in done.json["endpoints"]]) == (0, ["Unknown"])
        del gaps[operation]
    boto3.client("sagemaker").delete_endpoint(EndpointName="tickets")
    assert run("runs", "--json").json == {"runs": []}
