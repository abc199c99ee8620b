import copy
import functools
import gc
import json
import logging
import os
import runpy
import signal
import tempfile
import time
import urllib.request
from pathlib import Path

import pytest
from botocore.loaders import JSONFileLoader
from hypothesis import settings

from tests.support import ROLE, ROOT, processes_of

GUARD = Path(__file__).parent / "guard"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_configure(config):
    """Cut the run off from the developer's AWS set-up before any test module imports a client."""
    scratch = tempfile.TemporaryDirectory(prefix="sm-launch-tests-")
    config.add_cleanup(scratch.cleanup)
    defaults = Path(scratch.name, "sagemaker.yaml")
    defaults.write_text('SchemaVersion: "1.0"\nSageMaker: {PythonSDK: {Modules: {TelemetryOptOut: true}}}\n')
    for name in list(os.environ):
        if name.startswith(("AWS_", "SAGEMAKER_", "SM_", "NCCL_")) and name != "SM_LAUNCH_TEST_DATA":
            del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testing",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        SAGEMAKER_ADMIN_CONFIG_OVERRIDE=str(defaults),
        SAGEMAKER_USER_CONFIG_OVERRIDE=str(defaults),
        SAGEMAKER_SUPPRESS_V2_WARNING="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        SM_LAUNCH_TEST_AWS_LOG=str(Path(scratch.name, "aws.log")),
        SM_LAUNCH_TEST_SHARED=scratch.name,
        # Each test has a home of its own, and all share the environments that rehearsals build.
        SM_LAUNCH_ENVIRONMENTS=str(ROOT / ".engines" / "rehearsals"),
        PYTHONPATH=str(GUARD),
    )
    runpy.run_path(str(GUARD / "sitecustomize.py"))
    # Each new session would parse the same service models, which the collector would then search again and again.
    # botocore rewrites S3's in place, so that one cannot be shared.
    load = JSONFileLoader().load_file
    shared = functools.cache(load)
    JSONFileLoader.load_file = lambda _, path: (load if "/s3/" in path else shared)(path)
    gc.set_threshold(200_000)
    # A shell's background job ignores SIGINT, and the commands that tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def no_aws():
    yield
    log = Path(os.environ["SM_LAUNCH_TEST_AWS_LOG"])
    if log.exists():
        attempts = log.read_text()
        log.unlink()
        pytest.fail(f"something reached for AWS:\n{attempts}")


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("SM_LAUNCH_HOME", str(folder))
    return folder


@pytest.fixture(scope="session")
def public_data():
    folder = os.environ.get("SM_LAUNCH_TEST_DATA", "")
    if not os.path.isdir(folder):
        missing("SM_LAUNCH_TEST_DATA does not name the folder of public data sets")
    return Path(folder)


def missing(reason):
    """Skip on a developer's machine; in CI a missing component is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture
def nothing_left(home):
    """Fails the test if any process that it started is still there at its end."""
    yield
    deadline = time.monotonic() + 3
    while (left := processes_of(home)) and time.monotonic() < deadline:
        time.sleep(0.05)
    commands = [process.cmdline() for process in left]
    for process in left:
        process.kill()
    assert not commands


@pytest.fixture(scope="session")
def moto_server():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def aws(moto_server, monkeypatch):
    """A fresh moto account with ROLE. Holds this process's SageMaker requests by operation, checked against the API."""
    import boto3
    import botocore.handlers
    from moto.iam.models import iam_backends

    from tests.service_model import assert_within_limits

    urllib.request.urlopen(urllib.request.Request(f"{moto_server}/moto-api/reset", method="POST")).close()
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_server)
    monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)
    trust = {"Effect": "Allow", "Principal": {"Service": "sagemaker.amazonaws.com"}, "Action": "sts:AssumeRole"}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [trust]})
    iam_backends["123456789012"]["aws"].create_role(ROLE.rpartition("/")[2], policy, "/", None, "", [], None)
    requests = {}

    def record(params, model, **_):
        assert_within_limits(model.name, params)
        requests[model.name] = copy.deepcopy(params)

    handlers = [*botocore.handlers.BUILTIN_HANDLERS, ("provide-client-params.sagemaker", record)]
    monkeypatch.setattr(botocore.handlers, "BUILTIN_HANDLERS", handlers)
    return requests
