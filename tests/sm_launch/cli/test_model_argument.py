"""A folder, an archive or a sweep, where a command wants a model."""

import io
import os
import tarfile

import boto3

from sm_launch.runs import records
from sm_launch.sweeps.sweep_record import Row, Sweep
from tests.sm_launch.serving.conftest import gaps, run  # noqa: F401
from tests.sm_launch.serving.serving_runs import archive_with, finished, in_account, pack
from tests.support import ROLE, write

HANDLERS = "def model_fn(folder): return 7\ndef transform_fn(model, body, kind, accept): return str(model), accept\n"
DEPLOY = "--role", ROLE, "--no-wait", "--json"


def test_a_folder_answers_and_leaves_nothing(run, tmp_path, home):  # noqa: F811
    write(tmp_path / "m" / "weights.bin", "w")
    assert "has neither config.json" in run("predict", tmp_path / "m", "{}").text
    write(tmp_path / "m" / "code" / "inference.py", HANDLERS)
    assert run("predict", tmp_path / "m", "{}").out == "7\n"
    assert "no folder or archive at" in run("predict", tmp_path / "n", "{}").text
    assert [path for path in home.rglob("*") if path.is_file()] == []


def test_an_archive_in_s3_is_deployed_in_place_and_a_plain_folder_gets_handlers(run, gaps, tmp_path):  # noqa: F811
    s3 = boto3.client("s3")
    s3.create_bucket(Bucket="own")
    s3.upload_file(pack(tmp_path / "model.tar.gz", archive_with()), "own", "a/model.tar.gz")
    assert run("fetch", "s3://own/a/model.tar.gz", tmp_path / "copy").status == 0
    assert (tmp_path / "copy" / "weights.bin").read_text() == "w"
    made = run("deploy", "s3://own/a/model.tar.gz", *DEPLOY).json
    assert made["model_data"] == "s3://own/a/model.tar.gz"
    assert run("undeploy", made["endpoint"]).status == 0
    assert in_account() == {"buckets": 1, "objects": 1}

    for name in ("config.json", "weights.bin", ".env", "checkpoint-5/optimizer.pt"):
        write(tmp_path / "m" / name, "{}")
    made = run("deploy", tmp_path / "m", *DEPLOY).json
    bucket, key = made["model_data"][5:].split("/", 1)
    with tarfile.open(fileobj=io.BytesIO(s3.get_object(Bucket=bucket, Key=key)["Body"].read())) as tar:
        packed = {name for name in tar.getnames() if "default_handlers" not in name}
    assert packed == {"config.json", "weights.bin", "code/inference.py"}
    assert "already has the endpoint" in run("deploy", tmp_path / "m", *DEPLOY).text
    os.utime(tmp_path / "m" / "weights.bin", (4e9, 4e9))
    assert "update  of the model" in run("deploy", tmp_path / "m", "--dry-run", *DEPLOY).text
    assert records.all_names() == []


def test_a_sweep_stands_for_its_best_run(run, tmp_path):  # noqa: F811
    Sweep(name="grid", rows=[Row(run=name, settings={}) for name in "abc"]).save()
    assert "has no best run" in run("fetch", "grid", tmp_path / "m").text
    for name, loss in zip("abc", (0.5, 0.25, 0.75), strict=True):
        finished({"weights": name}, name).update(metrics={"eval_loss": loss})
    assert run("fetch", "grid", tmp_path / "m", "--json").json["name"] == "b"
    assert (tmp_path / "m" / "weights").read_text() == "b"
