"""The check of a new endpoint, and updates. moto has no UpdateEndpoint and no containers, so both are played here."""

import io
import json
import re
import signal
import time

import boto3
import pytest
from botocore.exceptions import ReadTimeoutError
from moto.sagemaker.models import sagemaker_backends

from sm_launch.serving import endpoint_record, first_request
from tests.sm_launch.serving.serving_runs import OURS, archive_with, error, finished, in_account
from tests.support import ROLE

ONE_OF_EACH = dict.fromkeys(["endpoints", "configurations", "models", "buckets", "objects"], 1)
TRANSFORMERS = {"config.json": "{}", "model.safetensors": "w"}
NOT_LOADED = error("ModelError", OriginalStatusCode=400, OriginalMessage='{"message": "no file named weights"}')
SILENT = error("ModelError", OriginalStatusCode=0, OriginalMessage="Your invocation timed out")


def answering():
    return {"Body": io.BytesIO(b"[]")}


class Crash(BaseException):
    """The process dies, so nothing is cleaned up."""


class Fleet:
    """SageMaker's updates, and containers that answer as ``answer(endpoint, run)`` says."""

    def __init__(self, gaps, aws):
        self.aws, self.answer, self.updates, self.bodies = aws, lambda endpoint, run: answering(), [], []
        self.fails_updates, self._updating = False, False
        self.endpoints = sagemaker_backends["123456789012"]["us-east-1"].endpoints
        gaps.update({"UpdateEndpoint": self.update, "after DescribeEndpoint": self.describe})
        gaps["InvokeEndpoint"] = self.invoke

    def run_at(self, endpoint):
        configuration = self.endpoints[endpoint].endpoint_config_name
        return next(each.run for each in endpoint_record.everything() if each.name == configuration)

    def update(self):
        name, configuration = (self.aws["UpdateEndpoint"][key] for key in ("EndpointName", "EndpointConfigName"))
        assert list(self.endpoints) == [name]
        (claimant,) = (each for each in endpoint_record.everything() if each.name == configuration)
        assert {"model", "configuration", "endpoint"} <= set(claimant.parts)
        self.updates.append(claimant.run)
        self._updating = name, configuration
        return {}

    def describe(self, parsed):
        if self._updating and parsed.get("EndpointName") == self._updating[0]:
            parsed["EndpointStatus"] = "Updating"
            if not self.fails_updates:
                self.endpoints[self._updating[0]].endpoint_config_name = self._updating[1]
            self._updating = False
        elif self.fails_updates:
            parsed["FailureReason"] = "Unable to provision requested ML compute capacity."

    def invoke(self):
        sent = self.aws["InvokeEndpoint"]
        self.bodies.append(sent["Body"])
        return self.answer(sent["EndpointName"], self.run_at(sent["EndpointName"]))


@pytest.fixture
def fleet(gaps, aws):
    return Fleet(gaps, aws)


@pytest.fixture
def live(run, fleet):
    """The endpoint `tickets` serves v1, and v2 is ready to be deployed."""
    for name in ("v1", "v2"):
        finished(archive_with(), name=name, role=ROLE)
    assert run("deploy", "v1", "--name", "tickets").status == 0


def write_log(endpoint, *lines):
    logs, names = boto3.client("logs"), {"logGroupName": first_request.log_group(endpoint), "logStreamName": "i-1"}
    logs.create_log_group(logGroupName=names["logGroupName"])
    logs.create_log_stream(**names)
    logs.put_log_events(**names, logEvents=[{"timestamp": int(time.time() * 1000), "message": line} for line in lines])


def on_record():
    return [(each.run, each.file.name) for each in endpoint_record.everything()]


@pytest.mark.parametrize(
    ("flags", "answer", "cause"), [([], NOT_LOADED, "(400): no file named"), (["--no-wait"], SILENT, "does not load")]
)
def test_a_model_that_never_loaded_is_removed_and_its_log_is_shown(run, fleet, flags, answer, cause):
    finished(archive_with(), role=ROLE)
    failure = ["Traceback (most recent call last):", "OSError: out of luck", "Failed to load model model"]
    write_log("r", *failure * 3, *['"GET /ping HTTP/1.1" 200'] * 100)
    fleet.answer = lambda *_: answer()
    if flags:
        assert (run("deploy", "r", *flags).status, fleet.bodies) == (0, [])
    done = run("deploy", "r", "--json")
    assert (done.status, done.json["status"], cause in done.json["failure_reason"]) == (1, "Failed", True)
    assert ("OSError: out of luck" in done.text, "/ping" in done.text) == (True, False)
    assert (in_account(), on_record()) == ({}, [])


def test_silence_is_waited_out_for_as_long_as_the_model_may_take_to_load(run, fleet, monkeypatch):
    def unanswered():
        raise ReadTimeoutError(endpoint_url="")

    for name in "ab":
        finished(archive_with(), name=name, role=ROLE)
    answers = iter([error("ValidationError"), SILENT, unanswered, error("ThrottlingException"), answering])
    fleet.answer = lambda *_: next(answers)()
    assert run("deploy", "a").status == 0
    monkeypatch.setattr("sm_launch.catalog.endpoint_sizes._LEAST_SECONDS", 0)
    fleet.answer = lambda *_: SILENT()
    done = run("deploy", "b")
    assert (done.status, "timed out" in done.text, list(fleet.endpoints)) == (1, True, ["a"])


def test_handlers_that_take_unknown_requests_only_have_to_load(run, fleet):
    def toolkit(*_):
        with pytest.raises((UnicodeDecodeError, KeyError)) as refused:
            json.loads(fleet.bodies[-1].decode())["pixels"]
        return error("ModelError", OriginalStatusCode=500, OriginalMessage=str(refused.value))()

    finished(archive_with(), role=ROLE)
    fleet.answer = toolkit
    assert (run("deploy", "r").status, len(fleet.bodies), in_account()) == (0, 2, ONE_OF_EACH)


def test_the_trainers_model_is_asked_with_its_own_mask_token_and_has_to_answer(run, fleet):
    complaint = json.dumps({"message": "No mask_token (<mask>) found on the input"}).replace("<", "\\u003c")
    refuse = error("ModelError", OriginalStatusCode=400, OriginalMessage=complaint)
    fleet.answer = lambda *_: answering() if b"<mask>" in fleet.bodies[-1] else refuse()
    for task, status in (("mlm", 0), ("sft", 1)):
        finished(archive_with(OURS, **TRANSFORMERS), name=task, role=ROLE, task=task)
        assert run("deploy", task).status == status
    assert json.loads(fleet.bodies[-1])["parameters"] == {"max_new_tokens": 2}


def test_an_endpoint_stays_if_it_may_not_be_asked_or_has_answered_before(run, fleet):
    finished(archive_with(), role=ROLE)
    for answer, status in [
        (error("AccessDeniedException"), "Unknown"),
        (answering, "InService"),
        (NOT_LOADED, "Failed"),
    ]:
        fleet.answer = lambda *_, answer=answer: answer()
        done = run("deploy", "r", "--json")
        assert (done.status, done.json["status"], in_account()) == (int(status != "InService"), status, ONE_OF_EACH)


@pytest.mark.parametrize("flags", [[], ["--no-wait"]])
def test_another_runs_model_takes_over_a_live_endpoint(run, fleet, live, flags):
    assert "update  of the model of v1" in run("deploy", "v2", "--name", "tickets", "--dry-run").text
    done = run("deploy", "v2", "--name", "tickets", *flags, "--json")
    if flags:
        assert (fleet.updates, len(run("runs", "--json").json["endpoints"])) == ([], 2)
        assert run("status", "tickets", "--json").json["name"] == "v1"
        assert "is being updated with the model of the run v2" in run("deploy", "v1").text
        done = run("deploy", "v2", "--json")
    assert (done.status, done.json["endpoint"], done.json["status"]) == (0, "tickets", "InService")
    assert (fleet.updates, fleet.run_at("tickets"), in_account()) == (["v2"], "v2", ONE_OF_EACH)
    assert on_record() == [("v2", "endpoint.json")]
    assert (run("undeploy", "tickets").status, in_account()) == (0, {})


def test_the_command_for_what_an_update_left_behind_spares_the_endpoint(run, gaps, fleet):
    for name in ("v1", "v2"):
        finished(archive_with(), name=name, role=ROLE)
    assert run("deploy", "v1").status == 0
    gaps["DeleteModel"] = error("AccessDeniedException")
    advice = re.search(r"Left in .* To remove: sm-launch (.*)", run("deploy", "v2", "--name", "v1").text)[1]
    del gaps["DeleteModel"]
    assert (run(*advice.split()).status, fleet.run_at("v1"), in_account()) == (0, "v2", ONE_OF_EACH)


def test_a_resumed_run_or_another_instance_updates_the_runs_own_endpoint(run, fleet):
    record = finished(archive_with(), role=ROLE)
    record.update(status="Stopped", seconds=5.0)
    first = run("deploy", "r", "--json").json
    resized = run("deploy", "r", "--instance", "g4dn.xlarge", "--json").json
    record.update(status="Stopped", seconds=9.0)
    resumed, again = (run("deploy", "r", "--json").json for _ in range(2))
    assert [each["instance"] for each in (first, resized, resumed)] == ["ml.m5.xlarge", *["ml.g4dn.xlarge"] * 2]
    assert (resumed["model_data"] != resized["model_data"], again, fleet.updates) == (True, resumed, ["r", "r"])
    assert (in_account(), on_record()) == (ONE_OF_EACH, [("r", "endpoint.json")])
    # Release 43fb70c takes no other keys.
    assert list(json.loads(endpoint_record.load("r").file.read_text()))[-2:] == ["parts", "trained"]


@pytest.mark.parametrize(
    ("mishap", "updates"),
    [("on trial", []), ("interrupted", []), ("refused", []), ("no capacity", ["v2"]), ("when live", ["v2", "v1"])],
)
def test_the_old_model_goes_on_serving_if_the_new_one_does_not(run, gaps, fleet, live, mishap, updates):
    def answer(endpoint, model):
        if mishap == "interrupted":
            signal.raise_signal(signal.SIGTERM)
        is_broken = mishap == "on trial" or (mishap, endpoint) == ("when live", "tickets")
        return NOT_LOADED() if is_broken and model == "v2" else answering()

    fleet.answer, fleet.fails_updates = answer, mishap == "no capacity"
    if mishap == "refused":
        gaps["UpdateEndpoint"] = error("ResourceLimitExceeded")
    done = run("deploy", "v2", "--name", "tickets", "--json")
    assert (done.status, done.json["left"], fleet.updates, fleet.run_at("tickets")) == (1, [], updates, "v1")
    assert (in_account(), on_record()) == (ONE_OF_EACH, [("v1", "endpoint.json")])


@pytest.mark.parametrize(
    ("operation", "words", "serving"),
    [
        ("DeleteEndpoint", ["deploy", "v2", "--name", "tickets"], "v2"),
        ("UpdateEndpoint", ["deploy", "v2"], "v2"),
        ("UpdateEndpoint", ["undeploy", "v2"], "v1"),
        ("UpdateEndpoint", ["undeploy", "tickets"], None),
        ("DeleteEndpointConfig", ["undeploy", "v1"], "v2"),
    ],
)
def test_an_update_that_crashed_is_finished_or_undone(run, gaps, fleet, live, monkeypatch, operation, words, serving):
    def crash(*_, **__):
        raise Crash

    def die(_):
        dead.setattr("sm_launch.serving.hosting.Hosting.remove", crash)
        crash()

    gaps[f"after {operation}"] = die
    with monkeypatch.context() as dead, pytest.raises(Crash):
        run("deploy", "v2", "--name", "tickets")
    del gaps[f"after {operation}"]
    assert run(*words).status == 0
    assert (in_account(), on_record()) == ((ONE_OF_EACH, [(serving, "endpoint.json")]) if serving else ({}, []))
    assert not serving or fleet.run_at("tickets") == serving
