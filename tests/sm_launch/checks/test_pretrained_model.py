"""The checks `hub` and `model`, with a stand-in for the hub on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from sm_launch import JobError, costs, make_estimator, train
from sm_launch.aws import probes
from tests.support import ROLE, write

G5 = {"instance": "ml.g5.xlarge", "skip_checks": ["data", "role", "quota"]}
COMPILER = {**G5, "smtc": True}
LLAMA = {"model_type": "llama", "num_hidden_layers": 16, "hidden_size": 2048, "vocab_size": 32000}
ANSWERS = {
    "org/open": (200, {}, LLAMA),
    "org/gated": (401, {"X-Error-Code": "GatedRepo"}, {}),
    "org/private": (401, {}, {}),
    "org/down": (503, {}, {}),
}


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """The Authorization header of each request."""
    seen = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers["Authorization"])
            status, headers, body = ANSWERS[self.path.removesuffix("/resolve/main/config.json")[1:]]
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setattr(probes, "DEADLINE_SECONDS", 60)
        yield seen
        server.shutdown()


@pytest.fixture
def said(check):
    return lambda *files, **keys: [str(f) for f in check(*files, **keys) if f.check in ("hub", "model")]


def test_a_model_that_the_images_release_lacks_is_refused(said, hub):
    (error,) = said(model="Qwen/Qwen3-0.6B", task="causal-lm", **G5, transformers_version="4.49")
    assert error.startswith("error: Qwen/Qwen3-0.6B is a qwen3 model, which the job's Transformers 4.49.0 cannot load.")
    assert not said(model="Qwen/Qwen3-0.6B", task="causal-lm", **G5)
    assert not said(model="Qwen/Qwen3-0.6B", task="causal-lm", **G5, transformers_version="4.49", image="own:1")
    script = "import transformers\ntransformers.AutoModel.from_pretrained('Qwen/Qwen3-0.6B')"
    assert [line[:7] for line in said(script, **COMPILER)] == ["warning"]
    assert not said(script, {"requirements.txt": "transformers>=4.51"}, **G5, transformers_version="4.49")
    assert not hub


@pytest.mark.parametrize(
    ("config", "tokenizer", "fault"),
    [
        ({"rope_parameters": {"rope_theta": 500_000.0, "rope_type": "default"}}, {}, "rope_parameters"),
        ({}, {"extra_special_tokens": ["<a>"]}, "extra_special_tokens"),
        ({"model_type": "my_own"}, {}, "a my_own model"),
        ({"rope_parameters": {"rope_theta": 10_000.0}}, {"extra_special_tokens": {}}, None),
    ],
)
def test_a_folder_that_transformers_4_would_misread_is_refused(said, tmp_path, config, tokenizer, fault):
    write(tmp_path / "model" / "config.json", json.dumps(LLAMA | config))
    write(tmp_path / "model" / "tokenizer_config.json", json.dumps(tokenizer))
    found = said(model=tmp_path / "model", task="causal-lm", **G5, transformers_version="4.56")
    assert [fault in line and line.startswith("error") for line in found] == ([True] if fault else [])


def test_a_gated_model_needs_a_token_in_the_job_and_not_in_the_shell(aws, said, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "only-here")
    with pytest.raises(JobError, match=r"org/gated is gated on the hub, and the job has no token.*--secret HF_TOKEN="):
        train(model="org/gated", role=ROLE, wait=False, **G5)
    with pytest.raises(JobError, match="org/private is private or does not exist"):
        make_estimator(model="org/private", role=ROLE, **G5).fit({"train": "s3://bucket/data"}, wait=False)
    assert "CreateTrainingJob" not in aws
    assert not said(model="org/gated", secrets={"HF_TOKEN": "hub"}, online=True, **G5)
    assert not said(model="org/down", online=True, **G5)
    assert hub == [None] * 4
    assert "is gated" in said(model="meta-llama/Llama-2-7b-hf", task="causal-lm", **G5)[0]
    assert not said(model="meta-llama/Llama-2-7b-hf", task="causal-lm")


def test_the_hubs_config_is_checked_and_sizes_the_volume_and_the_upload(aws, said, monkeypatch):
    monkeypatch.setattr(costs, "_UNKNOWN_MODEL_BYTES", 0)
    assert "is a llama model" in said(model="org/open", task="causal-lm", online=True, **COMPILER)[0]
    train(
        model="org/open", task="causal-lm", role=ROLE, wait=False, budget=5.531, **G5 | {"instance": "ml.m5.24xlarge"}
    )
    # 1.2 billion weights are downloaded, kept in four checkpoints with Adam's state, and saved.
    assert aws["CreateTrainingJob"]["ResourceConfig"]["VolumeSizeInGB"] == 30 + 63
    # The budget buys an hour, less the stop's 120 s, a minute, and those weights' upload at 25 MB/s.
    assert aws["CreateTrainingJob"]["StoppingCondition"]["MaxRuntimeInSeconds"] == pytest.approx(3227, abs=5)


def test_an_isolated_job_cannot_reach_the_hub(aws, said, tmp_path, monkeypatch):
    estimator = make_estimator(role=ROLE, enable_network_isolation=True, **G5)
    with pytest.raises(JobError, match="cannot be downloaded from the hub: the job has network isolation"):
        estimator.fit({"train": "s3://bucket/data"}, wait=False)
    assert "HF_HUB_OFFLINE" in said(environment={"HF_HUB_OFFLINE": "1"}, **G5)[0]
    assert not said(environment={"HF_HUB_OFFLINE": "1", "HF_HOME": "/opt/ml/input/data/hub"}, **G5)
    defaults = 'SchemaVersion: "1.0"\nSageMaker: {TrainingJob: {EnableNetworkIsolation: true}}'
    monkeypatch.setenv("SAGEMAKER_USER_CONFIG_OVERRIDE", str(write(tmp_path / "config.yaml", defaults)))
    assert [line[:5] for line in said(**G5)] == ["error"]
    assert not said(model="s3://bucket/model.tar.gz", **G5)


def test_a_vpc_needs_a_route_through_a_nat_gateway(stub, said):
    ec2 = stub("ec2")
    local = {"DestinationCidrBlock": "10.0.0.0/16", "GatewayId": "local"}
    useless = [local, {"GatewayId": "igw-1"}, {"DestinationPrefixListId": "pl-1", "GatewayId": "vpce-1"}]
    tables = [
        {"VpcId": "vpc-1", "Associations": [{"Main": True}], "Routes": useless},
        {"VpcId": "vpc-1", "Associations": [{"SubnetId": "nat"}], "Routes": [local, {"NatGatewayId": "nat-1"}]},
    ]

    def severities(*subnets):
        ec2.add_response("describe_subnets", {"Subnets": [{"SubnetId": each, "VpcId": "vpc-1"} for each in subnets]})
        ec2.add_response("describe_route_tables", {"RouteTables": tables})
        return [line.split(":")[0] for line in said(subnets=subnets, security_group_ids="sg-1", online=True, **G5)]

    assert (severities("closed"), severities("closed", "nat"), severities("nat")) == (["error"], ["warning"], [])
    assert "check --online" in said(subnets="closed", security_group_ids="sg-1", **G5)[0]
