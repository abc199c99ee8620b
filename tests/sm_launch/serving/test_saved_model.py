"""An endpoint's size, from the job's plan, the whole archive or its start."""

import io
import json
import os
import tarfile

import boto3
import pytest
import yaml

from sm_launch.entry_points.manifest import PACKAGE
from sm_launch.serving import archive_check, deploying, saved_model
from tests.service_model import assert_within_limits
from tests.sm_launch.serving.serving_runs import OURS, archive_with, finished, in_account
from tests.support import ROLE, ROOT

LLAMA = {"model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 11008}
LLAMA.update(vocab_size=32000, architectures=["LlamaForCausalLM"])


def packed(files):
    buffer = io.BytesIO()
    with tarfile.open(None, "w:gz", buffer) as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("preset", "instance", "dtype", "spans"),
    [
        ("qwen3-0.6b", "ml.g4dn.xlarge", "float32", False),
        ("opt-1.3b", "ml.g4dn.xlarge", "float32", False),
        ("opt-6.7b", "ml.g5.2xlarge", "bfloat16", False),
        ("llama-7b", "ml.g5.2xlarge", "bfloat16", False),
        ("llama2-7b", "ml.g5.2xlarge", "bfloat16", False),
        ("opt-13b", "ml.g6e.2xlarge", "bfloat16", False),
        ("llama-13b", "ml.g6e.2xlarge", "bfloat16", False),
        ("opt-66b", "ml.g6e.12xlarge", "bfloat16", True),
    ],
)
def test_each_sft_preset_gets_an_endpoint_that_holds_it(run, preset, instance, dtype, spans):
    model = yaml.safe_load((ROOT / "sm_launch" / "presets" / f"sft-{preset}.yaml").read_text())["model"]
    record = in_s3(task="sft", options={"model": model})
    record.bundle.write_bytes(packed({f"{PACKAGE}/default_handlers/placement.py": b""}))
    requests = run("deploy", "r", "--dry-run", "--json").json["requests"]
    for operation, request in requests.items():
        assert_within_limits(operation, request)
    (variant,) = requests["CreateEndpointConfig"]["ProductionVariants"]
    assert (variant["InstanceType"], variant["InferenceAmiVersion"]) == (
        instance,
        "al2-ami-sagemaker-inference-gpu-3-1",
    )
    assert variant["ModelDataDownloadTimeoutInSeconds"] >= variant["ContainerStartupHealthCheckTimeoutInSeconds"] >= 600
    environment = requests["CreateModel"]["PrimaryContainer"]["Environment"]
    assert (environment["SM_LAUNCH_DTYPE"], "SM_LAUNCH_DEVICE_MAP" in environment) == (dtype, spans)
    assert environment.get("SAGEMAKER_MODEL_SERVER_WORKERS") == ("1" if spans else None)


def in_s3(**settings):
    request = {"TrainingJobName": "r", "RoleArn": ROLE, "OutputDataConfig": {}, "ResourceConfig": {}}
    place = {"model_dir": "s3://own/model.tar.gz", "region": "us-east-1"}
    return finished(None, request=request, instance="ml.p4d.24xlarge", **place, **settings)


def test_only_the_start_of_a_large_archive_is_read(run, aws, gaps, monkeypatch):
    monkeypatch.setattr(deploying, "MOST_CHECKED_BYTES", 40_000)
    monkeypatch.setattr(deploying, "START_BYTES", 30_000)
    record, s3, read = in_s3(), boto3.client("s3"), []
    s3.create_bucket(Bucket="own")
    files = {"./config.json": json.dumps(LLAMA).encode(), "./model.safetensors": os.urandom(100_000)}
    s3.put_object(Bucket="own", Key="model.tar.gz", Body=packed(files))
    gaps["after GetObject"] = lambda parsed: read.append(parsed["ContentLength"])
    done = run("deploy", "r", "--instance", "g4dn.xlarge")
    assert (done.status, "cannot hold a model of 6.7 billion" in done.text, "CreateModel" in aws) == (2, True, False)
    assert (run("deploy", "r", "--instance", "r5.2xlarge").status, in_account()["endpoints"]) == (0, 1)
    assert (read, record.archive.exists()) == ([30_000] * 2, False)


def test_an_adapter_in_s3_is_sized_by_its_base_model(run, aws, monkeypatch):
    monkeypatch.setattr(deploying, "MOST_CHECKED_BYTES", 40_000)
    monkeypatch.setattr(deploying, "START_BYTES", 30_000)
    base = json.dumps({"model_type": "unheard-of", "sm_launch": {"parameters": 8 * 10**9}})
    texts = archive_with(OURS, **{"adapter_config.json": "{}", "adapter_base.json": base})
    files = {"adapter_model.safetensors": os.urandom(100_000), **{name: text.encode() for name, text in texts.items()}}
    in_s3()
    boto3.client("s3").create_bucket(Bucket="own")
    boto3.client("s3").put_object(Bucket="own", Key="model.tar.gz", Body=packed(files))
    assert "cannot hold a model of 8" in run("deploy", "r", "--instance", "g4dn.xlarge").text


@pytest.mark.parametrize(("dtype", "width", "billions"), [("BF16", 2, 9), ("F32", 4, 4)])
def test_a_model_of_unknown_shape_is_sized_by_its_archive(dtype, width, billions):
    header = bytes(8) + json.dumps({"w": {"dtype": dtype}}).encode()
    start = packed({"model-00002-of-00003.safetensors": header + os.urandom(100_000)})[:50_000]
    model, has_its_files = saved_model.of_start(start, 14_400_000_000, finished(None).plan)
    assert (model.weights, model.takes, has_its_files) == ((billions * 10**9, width), None, True)


@pytest.mark.parametrize(("saved_by", "image"), [("5.27.1", "transformers5.5.3"), ("4.56.2", "transformers4.51.3")])
def test_the_image_follows_the_release_that_saved_the_model(run, saved_by, image):
    config = json.dumps({"transformers_version": saved_by})
    finished(archive_with(OURS, **{"config.json": config, "model.safetensors": "w"}), role=ROLE, region="us-east-1")
    assert image in run("deploy", "r", "--dry-run", "--json").json["image"]


def test_a_whole_archive_tells_its_size_its_request_and_how_its_handlers_load():
    def check(files):
        record = finished(files)
        return archive_check.check(record.archive, record.plan)

    files = archive_with(OURS, **{"config.json": json.dumps(LLAMA), "model.safetensors": "w"})
    found = check(files)
    assert (round(found.model.weights.parameters / 1e8), found.model.takes, found.loading) == (67, "prompt", "as told")
    del files["code/default_handlers/placement.py"]
    assert check(files).loading == "float32"
    found = check(archive_with(**{"net.pt": "w" * 400, "net.onnx": "w" * 400, "optimizer.pt": "w" * 800}))
    assert (found.model, found.loading) == (((100, 4), None, None), "unknown")


@pytest.mark.parametrize(("task", "takes"), [("sft", "prompt"), (None, None)])
def test_a_script_may_have_saved_handlers_past_the_start_of_its_archive(task, takes):
    start = packed({"config.json": json.dumps(LLAMA).encode(), "model.safetensors": os.urandom(100_000)})[:50_000]
    assert archive_check.presume(finished(None, task=task), start, 10**10).model.takes == takes
