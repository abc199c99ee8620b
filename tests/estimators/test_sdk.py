"""What keeps the SDK offline, and its images' addresses. tests/engines/test_sdk_v3.py does the same for v3."""

import functools
import logging

import boto3
import pytest
from botocore.exceptions import NoCredentialsError

from sm_launch import JobError
from sm_launch.catalog import images
from sm_launch.estimators import private_names, sdk


def test_a_client_made_while_the_sdk_loads_finds_its_credentials_at_its_first_call(aws, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with private_names.credentials_put_off():
        client = boto3.Session().client("sts")
    with pytest.raises(NoCredentialsError):
        client.get_caller_identity()
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "testing")
    assert client.get_caller_identity()["Account"] == "123456789012"


def test_the_session_that_makes_a_request_calls_nothing(aws):
    from sm_launch.estimators.session import RecordingSession

    with pytest.raises(JobError, match="ListBuckets"):
        RecordingSession("us-east-1", "123456789012", None).s3_client.list_buckets()


def test_a_module_of_the_sdk_that_loads_late_does_not_turn_on_every_log():
    before = logging.root.level, logging.root.handlers[:]
    with sdk.quiet():
        # As sagemaker.experiments does, which the first estimator brings in.
        logging.root.addHandler(logging.StreamHandler())
        logging.root.setLevel(logging.INFO)
    assert (logging.root.level, logging.root.handlers) == before


def test_an_inference_image_is_found_by_region_and_processor():
    image = images.serving_image("pytorch", "2.6.0")
    inference_uri = functools.partial(sdk.image_uri, scope="inference")
    assert inference_uri(image, "cn-north-1", "ml.m5.xlarge").endswith(".com.cn/pytorch-inference:2.6.0-cpu-py312")
    assert inference_uri(image, "eu-west-1", "ml.g5.xlarge").endswith(".com/pytorch-inference:2.6.0-gpu-py312")
    with pytest.raises(JobError, match="in the region eu-middle-9"):
        inference_uri(image, "eu-middle-9", "ml.m5.xlarge")


def test_a_session_for_another_region_has_the_default_sessions_credentials(aws, monkeypatch):
    from sm_launch.estimators.session import make_session

    monkeypatch.setattr(boto3, "DEFAULT_SESSION", boto3.Session("given", "secret", region_name="us-east-1"))
    session = make_session("eu-west-1").boto_session
    assert (session.region_name, session.get_credentials().access_key) == ("eu-west-1", "given")
