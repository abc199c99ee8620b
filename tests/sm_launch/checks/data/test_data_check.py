import json
import os
import subprocess
import sys

import boto3
import botocore.handlers
import pytest
from botocore.exceptions import ClientError
from sagemaker.inputs import TrainingInput

from sm_launch import JobError, console, make_estimator, train
from sm_launch.bundle import packing
from sm_launch.checks.data import s3_sample
from sm_launch.checks.data.data_check import DataCheck
from sm_launch.cli.job_commands import show_plan
from sm_launch.planning.resolve import resolve
from sm_launch.planning.survey import Survey
from sm_launch.runs import records
from sm_launch.spec import make_spec
from tests.support import ROLE, sm_launch, write

ROWS = "text,label\n" + "good film,yes\nbad film,no\n" * 100
BROKEN = '{"text": "good", "label": "yes"}\n{"text": "bad", "label": "no"}\n{"text": \n'
CLOUD = {"task": "classification", "instance": "ml.g5.xlarge", "role": ROLE}


def in_s3(**files):
    s3 = boto3.client("s3")
    s3.create_bucket(Bucket="rows")
    for name, text in files.items():
        s3.put_object(Bucket="rows", Key=f"set/{name.replace('_', '.')}", Body=text.encode())
    return "s3://rows/set/"


def submit(uri):
    return records.load(train(**CLOUD, data={"train": uri}, wait=False).name).plan


def check(uri):
    plan = resolve(make_spec(CLOUD), Survey(stamp="0"))
    return DataCheck(console.Console()).run(plan, {"train": uri}, boto3.client("s3"))


@pytest.fixture
def readings(monkeypatch):
    """The channel of each pass over data."""
    seen, read = [], DataCheck._read
    monkeypatch.setattr(DataCheck, "_read", lambda self, *given: seen.append(given[-1]) or read(self, *given))
    return seen


def test_the_plan_shows_what_was_found_and_a_long_read_shows_itself(tmp_path, capsys, readings, monkeypatch):
    monkeypatch.setattr(console, "PATIENCE_SECONDS", 0)
    rows = write(
        tmp_path / "rows.csv", ROWS.replace("text,", "said,id,", 1).replace("film,", "film,1,") + ",2,no\nok,3,Yes\n"
    )
    job = {"task": "classification", "data": {"train": rows}, "hyperparameters": {"text-column": "said"}}
    show_plan(make_spec(job), as_json=True)
    printed = capsys.readouterr()
    assert "Reading the train data" in printed.err
    assert "201 examples, 3 labels, 1 row dropped" in printed.err
    (warning,) = json.loads(printed.out)["plan"]["warnings"]
    assert "Yes" in warning["message"]
    assert readings == ["train"]


def test_a_broken_row_is_refused_in_one_line(tmp_path, home):
    result = sm_launch("train", "--task", "classification", "--data", write(tmp_path / "rows.jsonl", BROKEN), "--json")
    assert result.returncode == 2
    (line,), (finding,) = result.stderr.splitlines(), json.loads(result.stdout)["findings"]
    assert "rows.jsonl, line 3" in finding["message"]
    assert line == "{severity}: {message} {fix} [data]".format(**finding)
    assert not (home / "runs").exists()


def test_s3_is_read_on_submission_and_not_in_a_dry_run(aws, capsys):
    uri = in_s3(a_csv=ROWS)
    plan = submit(uri)
    assert (plan.data["train"].examples, plan.requirements) == (200, ())
    in_s3(b_jsonl=BROKEN)
    show_plan(make_spec({**CLOUD, "data": {"train": uri}}), as_json=False)
    assert "read only when the job is submitted" in capsys.readouterr().out
    aws.clear()
    with pytest.raises(JobError, match=r"b\.jsonl, line 3") as refused:
        submit(uri)
    assert "sm-launch-data-" not in str(refused.value)
    assert "CreateTrainingJob" not in aws


def test_of_large_data_the_beginning_is_checked(aws, monkeypatch):
    monkeypatch.setattr(s3_sample, "MOST_BYTES", 100)
    assert check(in_s3(README_md="About this", b_parquet="x" * 200)).data["train"].examples is None
    plan = check(in_s3(a_csv=ROWS))
    assert plan.data["train"].examples == 6
    assert plan.tokens["train"].examples > 2 * 6  # The forecast is of the whole, by its bytes.
    assert "in 1 of 2 files, were checked" in plan.data["train"].notes[-1]
    assert [line for line in plan.requirements if line.startswith("pyarrow")]
    # Cut inside a quoted field, a sound file looks broken.
    plan = check(in_s3(a_csv='text,label\nfine,no\n"' + "line\n" * 50 + '",yes\n'))
    assert "in the part that was read" in plan.findings[0].message


def test_data_that_cannot_be_read_from_here_is_left_to_the_job(aws, monkeypatch):
    assert "no bucket absent" in check("s3://absent/rows").data["train"].notes[0]

    def deny(**_):
        raise ClientError({"Error": {"Code": "AccessDenied"}}, "GetObject")

    uri = in_s3(a_jsonl=BROKEN)
    handlers = [("before-call.s3.GetObject", deny), *botocore.handlers.BUILTIN_HANDLERS]
    monkeypatch.setattr(botocore.handlers, "BUILTIN_HANDLERS", handlers)
    monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)
    plan = check(uri)
    assert "AccessDenied" in plan.data["train"].notes[0]
    assert not plan.findings


def test_a_folder_and_a_prefix_bring_their_splits(aws, tmp_path):
    files = {"train_csv": ROWS, "dev_csv": "text,label\nfine,yes\n", "test_csv": "text\nunlabelled\n"}
    for name, text in files.items():
        write(tmp_path / "set" / name.replace("_", "."), text)
    for place in (str(tmp_path / "set"), in_s3(**files)):
        plan = check(place)
        assert {name: data.examples for name, data in plan.data.items()} == {"train": 200, "validation": 1}
        assert "The test split is not trained on: 'test.csv'." in plan.data["train"].notes


def test_held_out_files_are_not_trained_on_by_a_slip(aws, tmp_path):
    with pytest.raises(JobError, match="a test file is not trained on"):
        check(str(write(tmp_path / "lone" / "test.csv", ROWS).parent))
    write(tmp_path / "set" / "a.csv", ROWS)
    places = {"train": str(tmp_path / "set"), "validation": str(write(tmp_path / "set" / "b.csv", ROWS))}
    with pytest.raises(JobError, match=r"b\.csv is in both the train and the validation channel"):
        DataCheck(console.Console()).run(resolve(make_spec(CLOUD), Survey(stamp="0")), places)


def test_the_job_takes_the_encoding_that_the_check_showed_and_needs_no_library(aws, tmp_path):
    rows = tmp_path / "rows.csv"
    rows.write_bytes("text,label\nzgubiłem kartę,karta\nprzelew nie doszedł,płatność\n".encode("cp1250"))
    plan = check(str(rows))
    assert "Guessed the encoding cp1250" in plan.findings[0].message
    assert not plan.requirements
    packing.stage(packing.collect(plan), tmp_path / "code")
    program = "import sys; from sm_launch.entry_points.data.examples import Reader as R\n"
    program += "print(ascii([example.label for example in R(sys.argv[1], 'classification')]))"
    command = [sys.executable, "-S", "-c", program, rows]
    done = subprocess.run(command, cwd=tmp_path / "code" / packing.OURS, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == ascii(["karta", "płatność"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "cp1252"])
def test_a_download_that_was_cut_keeps_its_whole_lines(encoding):
    whole = "Un café, s'il vous plaît\n" * 9
    assert s3_sample.whole_lines(f"{whole}été".encode(encoding)[:-1]).decode(encoding) == whole


def test_a_key_cannot_lead_out_of_the_scratch_folder(tmp_path):
    keys = ["../a.csv", f"{tmp_path}/b.csv", "c/../../d.csv", "e/f.csv"]
    assert s3_sample._data_among(keys, "train", tmp_path / "scratch", "s3://rows/") == (["e/f.csv"], False)
    assert os.listdir(tmp_path) == ["scratch"]


def test_an_estimator_checks_its_data_once_and_whatever_fit_is_given(aws, tmp_path, readings):
    rows, broken = write(tmp_path / "rows.csv", ROWS), write(tmp_path / "rows.jsonl", BROKEN)
    with pytest.raises(JobError, match="line 3"):
        make_estimator(**CLOUD, data={"train": broken})
    readings.clear()
    estimator = make_estimator(**CLOUD, data={"train": rows})
    estimator.fit(wait=False)
    assert readings == ["train"]
    assert "SM_LAUNCH_TENSORBOARD_DIR" in aws.pop("CreateTrainingJob")["Environment"]
    assert not os.path.exists(os.path.join(estimator.source_dir, "requirements.txt"))
    uri = in_s3(a_jsonl=BROKEN)
    for given in (str(broken), uri, {"validation": TrainingInput(uri)}):
        with pytest.raises(JobError, match="line 3"):
            estimator.fit(given, wait=False)
    rows.write_text("text,label\n")
    with pytest.raises(JobError):
        estimator.fit(wait=False)
    assert "CreateTrainingJob" not in aws
