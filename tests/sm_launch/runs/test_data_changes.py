"""Resuming after the data has changed, and taking a model from a run whose save failed."""

import dataclasses
import json
import os
import signal

import boto3
import pytest

from sm_launch import Checkpoints
from sm_launch.entry_points.checkpoints import provenance, seals
from sm_launch.entry_points.shared import fingerprints
from sm_launch.plan import Allocation
from sm_launch.runs import data_changes, records
from tests import cloud
from tests.cloud import count_creations, descriptions
from tests.sm_launch.serving.serving_runs import archive_with, finished
from tests.support import ROLE, write

# It fails until it is resumed, and before its checkpoint if the data says so.
SCRIPT = """
import os
from sm_launch import Checkpoints
data = os.environ["SM_CHANNEL_TRAIN"]
open(data + "/cache", "w").write(os.urandom(8).hex())
checkpoints = Checkpoints()
assert "broken" not in open(data + "/rows.csv").read()
if not checkpoints.latest():
    with checkpoints.saving(1) as folder:
        (folder / "state").write_text("1")
    raise SystemExit(3)
"""


def command(capture, *words):
    status, out, errors = cloud.command(capture, *words)
    return status, out + errors


def stored(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def script(tmp_path):
    return write(tmp_path / "source" / "train.py", SCRIPT)


def test_a_rehearsal_resumes_only_on_the_data_of_its_checkpoints(script, tmp_path, capfd, nothing_left):
    rows = write(tmp_path / "data" / "rows.csv", "broken")
    assert command(capfd, "train", script, "--data", rows.parent, "--name", "r")[0] == 1
    rows.write_text("a,card")
    status, said = command(capfd, "resume", "r")
    assert (status, "exited with status 3" in said) == (1, True)

    before = stored(records.run_folder("r"))
    rows.write_text("a,ship")
    status, said = command(capfd, "resume", "r")
    assert (status, f"{rows} has changed" in said, "--allow-changed-data" in said) == (2, True, True)
    rows.write_text("a,card")
    more = write(tmp_path / "data" / "more.csv", "b,card")
    assert f"{more} is new" in command(capfd, "resume", "r")[1]
    assert stored(records.run_folder("r")) == before

    more.rename(more.with_name(".DS_Store"))
    os.utime(rows, (1, 1))
    status, said = command(capfd, "resume", "r")
    assert (status, "resuming from checkpoint-1" in said) == (0, True)


def test_changed_data_can_be_allowed(script, tmp_path, capfd, nothing_left):
    rows = write(tmp_path / "rows.csv", "a,card")
    assert command(capfd, "train", script, "--data", rows, "--name", "r")[0] == 1
    rows.write_text("a,ship")
    assert command(capfd, "resume", "r", "--allow-changed-data")[0] == 0


def test_a_script_that_is_pointed_at_another_datas_checkpoints_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setenv("SM_CHANNEL_TRAIN", str(write(tmp_path / "a" / "rows.csv", "a,card").parent))
    with Checkpoints(tmp_path).saving(1) as folder:
        (folder / "state").write_text("1")
    monkeypatch.setenv("SM_CHANNEL_TRAIN", str(rows := write(tmp_path / "b" / "copy.csv", "a,card")))
    assert Checkpoints(tmp_path).latest() == folder
    rows.write_text("a,ship")
    with pytest.raises(RuntimeError, match=r"other data: copy\.csv in the channel train has changed"):
        Checkpoints(tmp_path).latest()
    (folder / provenance.FILE).unlink()
    seals.write_seal(folder, [seals.list_files(folder)])
    assert Checkpoints(tmp_path).latest() == folder


def test_logs_and_results_in_a_jobs_copy_of_its_data_are_no_change(tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    data = write(tmp_path / "data" / "rows.csv", "a,card").parent
    write(data / "train.log", "started")
    monkeypatch.setenv("SM_CHANNEL_TRAIN", str(data))
    with Checkpoints(tmp_path).saving(1) as folder:
        (folder / "state").write_text("1")
    for name in ("train.log", "slurm-7.out", "out/job/upload-0123456789ab/train/rows.csv", "out/job/checkpoints/a.pt"):
        write(data / name, "more")
    assert Checkpoints(tmp_path).latest() == folder
    write(data / "out" / "rows.csv", "more")
    with pytest.raises(RuntimeError, match=r"other data: out/rows\.csv in the channel train is new\. "):
        Checkpoints(tmp_path).latest()


def test_logs_that_were_there_before_the_command_are_data(tmp_path):
    log = write(tmp_path / "data" / "server.log", "a line")
    write(log.with_name("labels.csv"), "1")
    os.utime(log, (1, 1))
    record = finished(None, channels={"train": str(log.parent)})
    data_changes.remember(record)
    for path in (log, log.with_name("second.log")):
        os.utime(write(path, "another line"), (2, 2))
    changes = data_changes.since_start(record, data_changes.take(record.plan))
    assert changes == [f"{log.with_name('second.log')} is new", f"{log} has changed"]


def test_on_slurm_what_the_job_left_beside_its_data_is_no_change(tmp_path):
    rows = write(tmp_path / "data" / "rows.csv", "a,card")
    nodes = Allocation(options={}, python="python")
    record = finished(None, channels={"train": str(rows.parent)}, allocation=nodes)
    record.run = dataclasses.replace(record.run, created=records.timestamp(1))
    data_changes.remember(record)
    write(rows.with_name("cache"), "tokens")
    write(record.log, "the job's last line")
    assert data_changes.since_start(record, data_changes.take(record.plan)) == []
    os.utime(record.log, (2, 2))
    assert data_changes.since_start(record, data_changes.take(record.plan)) == [f"{rows.with_name('cache')} is new"]


def test_past_the_limit_small_files_are_still_read_whole_and_large_ones_sampled(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "MOST_BYTES", 10_000)
    labels, images = write(tmp_path / "labels", "0" * 3000), write(tmp_path / "images", "x" * 100_000)
    before = fingerprints.take(fingerprints.files_in(tmp_path))
    labels.write_text("0" * 1501 + "1" + "0" * 1498)
    images.write_text("x" * 99_999 + "y")
    changes = fingerprints.changes(before, fingerprints.take(fingerprints.files_in(tmp_path)))
    assert changes == [("images", "has changed"), ("labels", "has changed")]


def test_sagemaker_is_not_asked_for_a_job_that_would_go_on_with_other_data(aws, script, tmp_path, capsys, monkeypatch):
    s3, ends, created = boto3.client("s3"), descriptions(monkeypatch), count_creations(monkeypatch)
    s3.create_bucket(Bucket="bucket")
    s3.put_object(Bucket="bucket", Key="dev/rows.csv", Body=b"a,card")
    rows = write(tmp_path / "rows.csv", "a,card")
    job = [script, "--instance", "g5.xlarge", "--role", ROLE, "--no-wait", "--data", rows]
    job += ["--data", "dev=s3://bucket/dev/", "--set", "checkpoint_s3_uri=s3://bucket/saved"]
    assert command(capsys, "train", *job, "--name", "job")[0] == 0
    ends["job"] = {"TrainingJobStatus": "Stopped"}
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with monkeypatch.context() as container:
        container.setenv("SM_CHANNEL_TRAIN", str(rows))
        with Checkpoints(tmp_path).saving(5) as folder:
            (folder / "state").write_text("5")
    for path in folder.iterdir():
        s3.upload_file(str(path), "bucket", f"saved/{folder.name}/{path.name}")

    rows.write_text("a,ship")
    status, said = command(capsys, "train", *job, "--name", "other")
    assert (status, f"holds checkpoint-5, which was trained on other data: {rows} has" in said) == (2, True)
    s3.put_object(Bucket="bucket", Key="dev/rows.csv", Body=b"a,ship")
    status, said = command(capsys, "resume", "job", "--no-wait")
    assert (status, "other data: s3://bucket/dev/rows.csv has changed" in said) == (2, True)
    assert (created, records.all_names()) == (["job"], ["job"])

    s3.put_object(Bucket="bucket", Key="dev/rows.csv", Body=b"a,card")
    status, said = command(capsys, "resume", "job", "--no-wait")
    assert (status, len(created), "reads the copy that was uploaded" in said) == (0, 2, True)


CONFIG = json.dumps({"model_type": "bert"})
CUT = "PK\x03\x04 and then the disk was full"


@pytest.mark.parametrize(
    ("status", "files", "fault"),
    [
        ("Failed", {"config.json": CONFIG, "tokenizer.json": "{}", ".tmpX1": "half"}, "no weights were saved"),
        ("Failed", {"config.json": CONFIG, "notes.txt": "x", "training_args.bin": "x"}, "no weights were saved"),
        ("Stopped", {"config.json": CONFIG, "model-00001-of-00002.safetensors": "x"}, "only 1 of the 2 shards"),
        ("Failed", {"model.pt": CUT}, "model.pt is cut short"),
        ("Completed", {"model.pt": CUT}, "model.pt is cut short"),
        ("Failed", {"last.pt": CUT, "best.pt": "whole"}, None),
        ("Stopped", {"trained_booster.json": "{}"}, None),
        ("Failed", {"config.json": CONFIG, "net.onnx": "x"}, None),
        ("Completed", {"vocab.txt": "a tokenizer is all that it trains"}, None),
    ],
)
def test_only_a_model_with_weights_is_fetched_or_served(tmp_path, capsys, status, files, fault):
    code = {name: text for name, text in archive_with().items() if name.startswith("code/")}
    finished({**code, **files}).update(status=status)
    fetched, said = command(capsys, "fetch", "r", tmp_path / "model")
    assert (fetched, (tmp_path / "model").exists()) == ((2, False) if fault else (0, True))
    if fault:
        assert fault in said
        for words in (["predict", "r", "a text"], ["deploy", "r", "--dry-run"]):
            refused, said = command(capsys, *words)
            assert (refused, fault in said) == (2, True)


@pytest.mark.parametrize("files", [{"config.json": CONFIG}, {"model-00001-of-00002.safetensors": "x"}])
def test_a_save_whose_error_the_script_swallowed_is_not_fetched(tmp_path, capsys, files):
    finished({**files, "tokenizer.json": "{}"})
    status, said = command(capsys, "fetch", "r", tmp_path / "model")
    assert (status, "Completed, with no model" in said, (tmp_path / "model").exists()) == (2, True, False)
