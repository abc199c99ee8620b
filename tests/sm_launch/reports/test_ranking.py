"""`report` ranks by each task's own metric, and only runs whose scores mean the same."""

import csv
import io
import json
from pathlib import Path

import pytest

from sm_launch.console import Console
from sm_launch.reports import remarks, rows
from tests.cloud import command
from tests.sm_launch.reports.test_report import Page, markdown_rows, rehearsed
from tests.support import write

# The first has the lower loss and the lower F1, and the second the lower accuracy.
SCORES = {
    "a": {"eval_loss": 1.0, "eval_accuracy": 0.07, "eval_f1": 0.1},
    "b": {"eval_loss": 3.0, "eval_accuracy": 0.22, "eval_f1": 0.2},
    "c": {"eval_loss": 2.0, "eval_accuracy": 0.15, "eval_f1": 0.3},
}
SAME = {"examples": "x", "tokens": "t", "labels": ["no", "yes"]}


def scored(name, evaluation=SAME, **plan):
    record = rehearsed(name, metrics=SCORES[name], **plan)
    if evaluation:
        write(Path(record.run.output_dir, "evaluation.json"), json.dumps(evaluation))


def report(capsys, *words):
    status, out, errors = command(capsys, "report", *words)
    assert status == 0, errors
    return out


@pytest.mark.parametrize(
    ("plan", "metric", "ranks"),
    [
        ({"task": "classification"}, "eval_accuracy", [3, 1, 2]),
        ({"task": "classification", "options": {"metric_for_best_model": "f1"}}, "eval_f1", [3, 2, 1]),
        ({"task": "token-classification"}, "eval_f1", [3, 2, 1]),
        ({"task": "sft"}, "eval_loss", [1, 3, 2]),
        ({}, "eval_f1", [3, 2, 1]),
    ],
)
def test_runs_are_ranked_by_their_tasks_own_metric(capsys, plan, metric, ranks):
    for name in SCORES:
        scored(name, **plan)
    found = json.loads(report(capsys, *SCORES, "--json"))["runs"]
    assert [(row["metric"], row["rank"], "best" in row["marks"]) for row in found] == [
        (metric, n, n == 1) for n in ranks
    ]
    assert [row[metric] for row in found] == [each[metric] for each in SCORES.values()]


def test_every_format_shows_the_metric_and_classifiers_may_differ_in_their_tokenizers(capsys):
    for name in "ab":
        scored(name, {**SAME, "tokens": name}, task="classification", options={"model": name})
    page = Page(report(capsys, "a", "b", "--format", "html"))
    for table in (page.rows, markdown_rows(report(capsys, "a", "b"))):
        assert [(row["Accuracy"], row["Rank"]) for row in table] == [("0.0700", "2"), ("0.2200", "1")]
    assert {"Ranked by accuracy.", "Accuracy against time, since no run has a cost"} <= set(page.texts)
    table = csv.DictReader(io.StringIO(report(capsys, "a", "b", "--format", "csv")))
    assert [(row["eval_accuracy"], row["rank"]) for row in table] == [("0.07", "2"), ("0.22", "1")]
    assert remarks.ranked_lines(rows.gather(["a", "b"], Console())) == [
        "Ranked by accuracy.",
        "   1. accuracy 0.2200  b  model=b",
        "   2. accuracy 0.0700  a  model=a",
    ]


def test_the_kept_model_counts_and_a_scripts_accuracy_is_read_from_its_log(capsys):
    rehearsed("overfit", metrics={"lowest_eval_loss": 1.0, "eval_loss": 3.0}, task="sft")
    rehearsed("steady", metrics={"lowest_eval_loss": 2.0, "eval_loss": 2.0}, task="sft")
    rehearsed("a", log="{'eval_loss': '1', 'eval_accuracy': '0.07', 'epoch': '1'}\n")
    rehearsed("b", log="{'eval_loss': '3', 'eval_accuracy': '0.22', 'epoch': '1'}\n")
    for names in (["overfit", "steady"], ["a", "b"]):
        assert [row["rank"] for row in json.loads(report(capsys, *names, "--json"))["runs"]] == [2, 1]


BY_LOSS = {"options": {"metric_for_best_model": "loss"}}
UNRECORDED = {"evaluation": None}


@pytest.mark.parametrize(
    ("both", "second", "why"),
    [
        ({"task": "classification"}, {"task": "mlm"}, "different tasks or scripts (classification, mlm)"),
        ({"task": "classification"}, {"evaluation": {**SAME, "examples": "y"}}, "different validation data"),
        ({"task": "causal-lm"}, {"evaluation": {**SAME, "tokens": "u"}}, "different tokens"),
        ({"task": "classification", **BY_LOSS}, {"evaluation": {**SAME, "labels": ["no"]}}, "sets of labels"),
        ({"task": "classification"}, UNRECORDED, "which examples they held out"),
        ({"task": "classification", **UNRECORDED}, {"options": {"seed": "1"}}, "validation data, as seed differs"),
        ({"task": "sft", **UNRECORDED}, {"options": {"model": "gpt2"}}, "different tokens, as model differs"),
        ({}, {"channels": {"validation": "/other.csv"}}, "different validation data"),
        ({}, {"script": "other.py"}, "different tasks or scripts"),
        (BY_LOSS, {"options": {**BY_LOSS["options"], "label_smoothing_factor": "0.1"}}, "smoothed differently"),
    ],
)
def test_no_run_is_best_where_scores_cannot_be_compared(capsys, both, second, why):
    scored("a", **both)
    scored("b", **{**both, **second})
    found = json.loads(report(capsys, "a", "b", "--json", "--format", "md"))
    assert [(row["rank"], "best" in row["marks"]) for row in found["runs"]] == [(None, False)] * 2
    assert found["ranking"].startswith("No run is marked best: ")
    assert why in found["ranking"]
    assert why in found["report"]
