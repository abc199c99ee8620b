import csv
import json
from pathlib import Path

import boto3
import pytest

from sm_launch.console import Console
from sm_launch.errors import JobError
from sm_launch.plan import Plan
from sm_launch.rehearsing import channel_samples
from tests.support import write

LARGE = {"model_type": "opt", "num_hidden_layers": 64, "hidden_size": 9216, "num_attention_heads": 72}


def sample(place, tmp_path, channel="train"):
    plan, said = Plan(name="job", backend="local", launcher="ddp", script="t.py", channels={channel: str(place)}), []
    folder = Path(channel_samples.take(plan, tmp_path / "samples", said, Console()).channels[channel])
    return {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}, said


@pytest.fixture
def put(aws):
    s3 = boto3.client("s3")
    s3.create_bucket(Bucket="data")
    return lambda key, body: s3.put_object(Bucket="data", Key=key, Body=body)


def test_a_large_table_is_cut_between_its_rows(tmp_path):
    write(tmp_path / "data" / "rows.csv", "text,label\n" + ('"' + "a line\n" * 100 + '",x\n') * 8000)
    write(tmp_path / "data" / "labels.json", "[]")
    files, said = sample(tmp_path / "data", tmp_path)
    with files["rows.csv"].open(newline="") as file:
        rows = list(csv.DictReader(file, strict=True))
    assert 5000 < len(rows) < 8000
    assert {row["label"] for row in rows} == {"x"}
    assert files["labels.json"].read_text() == "[]"
    assert said == ["The channel train has 4.0 of its 5.4 MiB, in 2 of 2 files."]


def test_every_folder_in_s3_gives_some_files(put, tmp_path, monkeypatch):
    monkeypatch.setattr(channel_samples, "_SAMPLE_FILES", 5)
    for key in ["set/info.json", *(f"set/{kind}/{number}.jpg" for kind in ("cat", "dog") for number in range(5))]:
        put(key, b"x")
    files, said = sample("s3://data/set", tmp_path)
    assert sorted(files) == ["cat/0.jpg", "cat/1.jpg", "dog/0.jpg", "dog/1.jpg", "info.json"]
    assert "5 of 11 files" in said[0]


def test_a_large_models_weights_stay_in_s3(put, tmp_path):
    for name, body in {"config.json": json.dumps(LARGE), "tokenizer.json": "{}", "model.safetensors": "w"}.items():
        put(f"model/{name}", body.encode())
    assert sorted(sample("s3://data/model/", tmp_path, "model")[0]) == ["config.json", "tokenizer.json"]


def test_what_cannot_be_sampled_is_refused(put, tmp_path, monkeypatch):
    monkeypatch.setattr(channel_samples, "MOST_DOWNLOADED_BYTES", 10)
    put("all.parquet", b"x" * 11)
    for uri, words in [
        ("data/all.parquet", "small local copy"),
        ("data/none", "no files"),
        ("absent/x", "NoSuchBucket"),
    ]:
        with pytest.raises(JobError, match=words):
            sample(f"s3://{uri}", tmp_path / words)
