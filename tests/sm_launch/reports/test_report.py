"""`sm-launch report`, on stored runs and on jobs in moto."""

import csv
import functools
import html.parser
import io
import json
import os
import tarfile
import time

import boto3
import pytest
from markdown_it import MarkdownIt

from sm_launch.backends.sagemaker import sagemaker_backend as backend
from sm_launch.backends.sagemaker.cloudwatch import GROUP
from sm_launch.plan import Plan, Rehearsal
from sm_launch.runs import records
from sm_launch.runs.records import Record
from sm_launch.runs.status import Run
from sm_launch.sweeps.sweep_record import Row, Sweep
from tests.cloud import command, descriptions, failure, faults, submitted
from tests.support import write

TEXTS = [
    "=1+1",
    "<b>",
    "a|b",
    "$x$",
    "$\\frac$",
    "_x_",
    "`a`",
    "a\nb",
    "*a* [b](c) &amp;",
    "a\\|",
    "@x",
    "-1+1",
    "東京",
]


class Page(html.parser.HTMLParser):
    """A page's tags, its texts, and the rows of each table by their headings."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.links, self._tables, self._in_cell = [], [], [], [], False
        self.feed(text)
        self.tables = [[dict(zip(head, line, strict=True)) for line in lines] for head, *lines in self._tables]
        self.rows = self.tables[0]

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]
        if tag == "table":
            self._tables.append(lines := [])
            self._lines = lines
        elif tag == "tr":
            self._lines.append([])
        elif tag in ("td", "th"):
            self._lines[-1].append("")
            self._in_cell = True
        elif tag == "br":
            self.handle_data("\n")

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.texts.append(data)
        if self._in_cell:
            self._lines[-1][-1] += data


def markdown_page(text):
    return Page(MarkdownIt("commonmark").enable("table").render(text))


def markdown_rows(text):
    return markdown_page(text).rows


@pytest.fixture
def cli(capsys):
    return functools.partial(command, capsys)


def reported(cli, *names):
    status, out, errors = cli("report", *names, "--json")
    assert status == 0, errors
    return json.loads(out)


def rehearsed(name, status="Completed", reason=None, metrics=None, seconds=10, log="", **plan):
    plan = {"name": name, "backend": "local", "launcher": "ddp", "script": "train.py", **plan}
    plan = Plan(**plan, rehearsal=Rehearsal(hosts=1, workers=1, python="python"))
    places = [str(records.run_folder(name) / each) for each in ("model", "output", "checkpoints")]
    record = Record(Run(name, "local", status, reason, *places, metrics or {}, seconds=seconds), plan)
    record.update()
    write(record.folder / "log.txt", log)
    return record


def trainer_log(*losses):
    return "".join(
        f"[algo-1] {{'loss': '{loss}', 'epoch': '{epoch}'}}\n[algo-1] {{'eval_loss': {loss}, 'epoch': {epoch}.0}}\n"
        for epoch, loss in enumerate(losses, 1)
    )


def test_what_users_typed_stays_text(cli):
    values = [*TEXTS, "-1e-5"]
    for at in range(len(values)):
        rehearsed(f"r{at}", reason="<script>x</script>", log=trainer_log(2, 1))
    Sweep(name="s", rows=[Row(run=f"r{at}", settings={"=k": value}) for at, value in enumerate(values)]).save()
    assert [row["=k"] for row in markdown_rows(cli("report", "s")[1])] == values
    cells = [row["'=k"] for row in csv.DictReader(io.StringIO(cli("report", "s", "--format", "csv")[1]))]
    assert cells == ["'" * (value in ("=1+1", "@x", "-1+1")) + value for value in values]
    page = Page(cli("report", "s", "--format", "html")[1])
    assert [row["=k"] for row in page.rows] == values
    assert {f"r{at}: =k={' '.join(value.split())}" for at, value in enumerate(values)} <= set(page.texts)
    assert not {"b", "script", "img", "link"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)


def test_quoted_data_and_a_scripts_metrics_stay_text(cli):
    texts, secret = [*TEXTS, '"><img src=x>', "https://example.com"], "hf_" + "a1B2" * 9
    worst = [dict.fromkeys(("text", "label", "prediction", "where"), text) | {"score": 0.5} for text in texts]
    answers = [dict.fromkeys(("prompt", "expected", "before", "after"), secret)]
    details = {"pairs": [[text, None, 1] for text in texts], "worst": worst, "answers": answers}
    write(rehearsed("ours", task="classification").folder / "output" / "details.json", json.dumps(details))
    rehearsed("own", metrics={"by": {"class": 0.25}, "note": "words", **dict.fromkeys(texts, 2)})
    markdown = cli("report", "ours", "own")[1]
    for page in markdown_page(markdown), Page(cli("report", "ours", "own", "--format", "html")[1]):
        _, metrics, classes, _, mistakes, _ = page.tables
        assert {row["Metric"]: row["own"] for row in metrics} == {"by.class": "0.2500", **dict.fromkeys(texts, "2")}
        assert [row["Class"] for row in classes] == sorted(texts)
        assert [(row["Text"], row["Label"]) for row in mistakes] == [(text, text) for text in texts]
        assert not {"a", "b", "img"} & set(page.tags)
        assert secret not in "".join(page.texts)
    assert "https://" not in markdown
    assert next(csv.DictReader(io.StringIO(cli("report", "own", "--format", "csv")[1])))["metrics.=1+1"] == "2.0"


def test_a_sweep_shows_the_details_of_its_best_run_and_a_page_folds_many_classes(cli):
    for name, accuracy in ("poor", 0.1), ("good", 0.9):
        details = {"pairs": [[f"{name}{at}", f"{name}0", 1] for at in range(77)], "worst": [], "answers": []}
        record = rehearsed(name, task="classification", metrics={"eval_accuracy": accuracy})
        write(record.folder / "output" / "details.json", json.dumps(details))
    Sweep(name="s", rows=[Row(run=name, settings={}) for name in ("poor", "good")]).save()
    _, weakest, others, confusions = Page(cli("report", "s", "--format", "html")[1]).tables
    assert [len(weakest), len(others), len(confusions)] == [15, 62, 10]
    assert list(others[-1].values()) == ["good0", "0.013", "1.000", "0.026", "1"]
    assert "Confusions of poor" in cli("report", "s", "poor")[1]
    assert [len(run["classes"]) for run in reported(cli, "s")["runs"]] == [77, 77]


def test_each_kind_of_ending_has_its_row(cli):
    rehearsed("good", log=trainer_log(3, 1, 2) + "{'train_samples_per_second': 12.5, 'epoch': 3.0}", seconds=30)
    rehearsed("quick", metrics={"eval_loss": 4, "epoch": "many"})
    rehearsed("nan", log=trainer_log(3, 2, "nan"), seconds=1)
    rehearsed("gpu", "Failed", "algo-1, rank 0 raised OutOfMemoryError: CUDA out of memory")
    rehearsed("host", "Failed", "algo-1, rank 0 was killed by SIGKILL after 3 s, most likely out of host memory.")
    rehearsed("failed", "Failed", "boom", log=trainer_log(0.1), seconds=1)
    rescued = {"diverged": 30, "global_step": 30, "epochs": 3.0, "lowest_eval_loss": 1.5}
    rehearsed("rescued", "Failed", "The best model so far, from step 15, was kept.", rescued, task="mlm")
    going = rehearsed("going", "InProgress", metrics={"eval_loss": 0.0})
    going.hold(patience=1)
    write(records.run_folder("damaged") / "run.json", "{")
    names = "good quick nan gpu host failed rescued going damaged waiting".split()
    rows = [Row(run=name, settings={"n": name, "same": "1"}) for name in names]
    Sweep(name="s", rows=[*rows, Row(run="no", settings={"n": "no", "same": "1"}, refusal="out of memory")]).save()
    found = markdown_rows(cli("report", "s")[1])
    going.release()
    assert "same" not in found[0]
    columns = "Status", "Epochs", "Samples/s", "Lowest validation loss", "Best epoch", "Cost", "Marks"
    assert ["|".join(row[name] for name in columns).rstrip("|") for row in found] == [
        "Completed|3|12.5|1.0000|2||best",
        "Completed|||4.0000|||fastest",
        "Diverged|3||2.0000|2",
        "OOM",
        "OOM",
        "Failed|1||0.1000|1",
        "Diverged|3||1.5000|1.5",
        "In progress",
        "Unreadable",
        "Not started",
        "Refused",
    ]


def test_a_compiler_is_judged_only_where_nothing_else_differs(cli):
    rehearsed("plain", metrics={"eval_loss": 1.0}, options={"lr": "1"})
    rehearsed("xla", metrics={"eval_loss": 1.25}, options={"lr": "1"}, seconds=5, launcher="smtc")
    rehearsed("other", options={"lr": "2"}, compile=True)
    assert reported(cli, "plain", "other")["compiler"] == []
    verdict, caution, _ = reported(cli, "plain", "xla", "other")["compiler"]
    assert "xla took 0.50 times the time of plain" in verdict
    assert verdict.endswith("1.2500 against 1.0000.")
    assert "proves nothing" in caution


def test_jobs_on_sagemaker_have_their_cost_and_curves(aws, cli, monkeypatch):
    jobs, price = descriptions(monkeypatch), {"usd_per_hour": 3.6, "source": "a test"}
    monkeypatch.setattr(backend, "LOG_LAG_SECONDS", 0)
    for name, seconds, launcher in ("plain", 1000, "ddp"), ("xla", 600, "smtc"), ("full", 5, "ddp"):
        record = submitted(name, price=price, launcher=launcher, task="mlm" if name != "full" else None, nodes=1)
        lowest = [{"MetricName": "lowest_eval_loss", "Value": 1000 / seconds}] * (name != "full")
        jobs[name] = {"BillableTimeInSeconds": seconds, "TrainingTimeInSeconds": seconds, "FinalMetricDataList": lowest}
    reason = "ClientError: Please use an instance type with more memory, or reduce the size of training data processed"
    jobs["full"].update(TrainingJobStatus="Failed", FailureReason=reason)
    logs = boto3.client("logs")
    logs.create_log_group(logGroupName=GROUP)
    stream = {"logGroupName": GROUP, "logStreamName": "full/algo-1-1"}
    logs.create_log_stream(**stream)
    logs.put_log_events(**stream, logEvents=[{"timestamp": int(time.time() * 1000), "message": trainer_log(7)}])
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as tar:
        tar.add(write(record.folder / "made", '{"validation": [[0, 3], [1, 1], [2, "x"]]}'), "curves.json")
        tar.add(write(record.folder / "made", '{"pairs": [["a", "b", 2]], "worst": [], "answers": []}'), "details.json")
    bucket, key = records.load("plain").run.output_dir.removeprefix("s3://").split("/", 1)
    boto3.client("s3").create_bucket(Bucket=bucket)
    boto3.client("s3").put_object(Bucket=bucket, Key=key, Body=packed.getvalue())

    found = reported(cli, "plain", "xla", "full", "--format", "html")
    assert [(row["status"], row["seconds"], row["cost_usd"], row["marks"]) for row in found["runs"]] == [
        ("Completed", 1000, 1, ["best"]),
        ("Completed", 600, 0.6, ["cheapest"]),
        ("OOM", 5, 0.005, []),
    ]
    assert found["runs"][2]["lowest_validation_loss"] == 7
    (verdict,) = found["compiler"]
    assert "0.60 times the time and 0.60 times the cost" in verdict
    assert verdict.endswith("It paid.")
    texts = Page(found["report"]).texts
    assert {"Cost (USD)", "Confusions of plain"} <= set(texts)
    # In the legends: only the first has curves.
    assert [sum(text.startswith(f"{name}: ") for text in texts) for name in ("plain", "xla")] == [2, 1]

    faults(monkeypatch, "before-send.s3", failure("AccessDenied", 403))
    status, out, errors = cli("report", "plain", "xla")
    assert (status, errors.count("warning:")) == (0, 1)
    assert [row["Cost"] for row in markdown_rows(out)] == ["$1.00", "$0.60"]


def test_mistakes_are_refused_and_a_file_takes_its_format_from_its_ending(cli, tmp_path):
    rehearsed("first")
    for words, said in [
        (["frist"], "Did you mean first?"),
        (["first", "--format", "pdf"], "md, csv or html"),
        (["first", "--output", tmp_path], "cannot be written"),
    ]:
        status, out, errors = cli("report", *words)
        assert (status, out, said in errors) == (2, "", True)
    assert cli("report", "first", "--output", tmp_path / "new" / "r.csv")[:2] == (0, "")
    assert (tmp_path / "new" / "r.csv").read_text().startswith("run,status,seconds,")


@pytest.mark.parametrize("latest", ["log.txt", "lock"])
def test_time_is_summed_over_resumes_and_a_killed_attempt_ends_at_its_last_sign_of_life(cli, monkeypatch, latest):
    now = time.time()
    with monkeypatch.context() as patch:
        patch.setattr(records.time, "time", iter([now - 9000, now - 8940, now - 5000]).__next__)
        record = rehearsed("job", "InProgress", seconds=None, options={"note": "a b"})
        record.update(status="Stopped")
        record.update(status="InProgress")
    for name in "run.json", "log.txt", latest:
        (record.folder / name).touch()
        os.utime(record.folder / name, (now, now - (4970 if name == latest else 4990)))
    shown = cli("status", "job")[1]
    assert records.load("job").run.seconds == 90
    for words in "1 min 30 s", "python train.py --note 'a b'", "sm-launch logs job", "sm-launch resume job":
        assert words in shown


def test_a_failure_names_the_option_to_change_and_no_secret_is_shown(cli):
    secret = "hf_" + "a1B2" * 9
    rehearsed("bad", "Failed", "--optim cannot be x.", options={"optim": "x", "hub_token": secret})
    rehearsed("good")
    status, report = cli("status", "bad")[1], cli("report", "good", "bad")[1]
    assert "--hp optim=VALUE" in status
    for shown in status, report:
        assert "hub_token" in shown
        assert secret not in shown
