"""Stand-ins for AWS where moto has gaps: scripted answers, and a server that never answers."""

import socket

import pytest
from botocore.stub import Stubber

from sm_launch.aws import probes


@pytest.fixture
def stub(aws, monkeypatch):
    """Given a service, the Stubber that answers for it in place of moto. Every answer must be used."""
    stubbers, make = {}, probes.client

    def add(service, region="us-east-1"):
        stubber = stubbers[service, region] = Stubber(make(probes.signed_in(), service, region))
        stubber.activate()
        return stubber

    def client(session, *key):
        return stubbers[key].client if key in stubbers else make(session, *key)

    monkeypatch.setattr(probes, "client", client)
    # moto loads each service when it is first asked, which on a busy machine outlasts the real deadline.
    monkeypatch.setattr(probes, "DEADLINE_SECONDS", 60)
    yield add
    for stubber in stubbers.values():
        stubber.assert_no_pending_responses()


@pytest.fixture
def silent(monkeypatch):
    """AWS's address is a socket that takes connections and says nothing."""
    with socket.create_server(("127.0.0.1", 0), backlog=64) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setattr("boto3.DEFAULT_SESSION", None)
        monkeypatch.setattr(probes, "DEADLINE_SECONDS", 0.3)
        yield
