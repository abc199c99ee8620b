"""A real sweep of the built-in trainer, with a good run, one that diverges and one that fails, and its report."""

import csv
import io
import json

import pytest

from sm_launch.runs import records
from tests.entry_points.hf.running import write_text
from tests.sm_launch.reports.test_report import Page, markdown_rows
from tests.support import run_json, sm_launch, write
from tests.tiny_model import make_tiny_model

# In the second row the weight decay is harmless while the rate warms up, and then overshoots more at each step.
JOB = """
task: mlm
model: ./tiny
data: {train: train/text.txt, validation: validation/text.txt}
hyperparameters: {num_train_epochs: 8, per_device_train_batch_size: 8, eval_strategy: epoch, fast_path: "off"}
sweep:
  rows:
    - {learning_rate: 5e-3, run_name: "=1+1"}
    - {learning_rate: 5e-3, weight_decay: 1500, warmup_steps: 40, run_name: "<b>"}
    - {learning_rate: 5e-3, metric_for_best_model: f1, load_best_model_at_end: true, run_name: "_a|b $x$"}
"""


def test_a_good_a_diverging_and_a_failing_run(tmp_path, nothing_left):
    make_tiny_model(tmp_path / "tiny")
    write_text(tmp_path / "train", 77)
    write_text(tmp_path / "validation", 40, seed=1)
    swept = sm_launch("sweep", "-f", write(tmp_path / "job.yaml", JOB), "--name", "tiny", OMP_NUM_THREADS="1")
    assert swept.returncode == 1, swept.stdout + swept.stderr

    good, diverged, failed = rows = run_json("report", "tiny")["runs"]
    statuses, texts = ["Completed", "Diverged", "Failed"], ["=1+1", "<b>", "_a|b $x$"]
    assert [row["status"] for row in rows] == statuses
    assert [row["marks"] for row in rows] == [["best", "fastest"], [], []]
    assert all(row["cost_usd"] is None and row["seconds"] > 0 for row in rows)
    assert "learning_rate" not in good["settings"]
    assert "--metric_for_best_model" in failed["reason"]
    assert (failed["epochs"], failed["lowest_validation_loss"]) == (None, None)

    record = records.load(good["run"])
    assert good["epochs"] == 8
    assert good["samples_per_second"] == pytest.approx(8 * 77 / record.run.metrics["train_runtime"])
    assert good["seconds"] > record.run.metrics["train_runtime"]
    for row in good, diverged:
        log = sm_launch("logs", row["run"]).stdout.split("metric eval_loss_before")[0]
        losses = [float(line.split("=")[1]) for line in log.splitlines() if "metric eval_loss=" in line]
        assert row["lowest_validation_loss"] == pytest.approx(min(losses), abs=1e-4)
        assert row["best_epoch"] == losses.index(min(losses)) + 1
        curves = json.loads((records.run_folder(row["run"]) / "output" / "curves.json").read_text())
        assert curves["validation"][0][0] == 0 < curves["train"][0][0]
    assert diverged["best_epoch"] < diverged["epochs"] < 8

    table = list(csv.DictReader(io.StringIO(sm_launch("report", "tiny", "--format", "csv").stdout)))
    assert [(row["status"], row["run_name"]) for row in table] == list(
        zip(statuses, ["'=1+1", *texts[1:]], strict=True)
    )
    assert float(table[1]["lowest_validation_loss"]) == diverged["lowest_validation_loss"]
    assert sm_launch("report", "tiny", "--output", tmp_path / "report.html").stdout == ""
    page = Page((tmp_path / "report.html").read_text())
    for table in page.rows, markdown_rows(sm_launch("report", "tiny").stdout):
        assert [(row["Status"], row["run_name"]) for row in table] == list(zip(statuses, texts, strict=True))
        assert table[1]["Best epoch"] == f"{diverged['best_epoch']:g}"
        assert table[0]["Lowest validation loss"] == f"{good['lowest_validation_loss']:.4f}"
    assert page.tags.count("svg") == 3
    assert {"Training", "Validation", "Time (s)"} <= set(page.texts)
