"""Planning trials, and reporting them."""

import csv
import functools
import io
import json
import tarfile
from pathlib import Path

import boto3
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlperf_logging.result_summarizer.result_summarizer import _compute_olympic_average

from sm_launch.config.layers import combine
from sm_launch.entry_points.trials import trial_results
from sm_launch.planning.draft import draft
from sm_launch.runs.finished_trials import Score, Trial
from sm_launch.sweeps.entries import sweep_name
from tests.cloud import command, descriptions, failure, faults, submitted
from tests.sm_launch.reports.test_report import Page, rehearsed, reported
from tests.support import write

PARSER = "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument({!r}, type=int)\nparser.parse_args()"


@pytest.fixture
def cli(capsys):
    return functools.partial(command, capsys)


def planned(*presets, **keys):
    return draft(combine(None, keys, presets=presets)).plan


def test_seeds_are_distinct_and_a_set_can_be_repeated_from_its_first():
    first, second = planned(trials=100), planned(trials=100)
    assert len({*first.trials.seeds}) == 100
    assert first.trials.seeds != second.trials.seeds
    assert first.options["seed"] == str(first.trials.seeds[0])
    assert planned(trials=3, hyperparameters={"seed": first.trials.seeds[0]}).trials.seeds == first.trials.seeds[:3]
    assert len({sweep_name(combine(None, {"trials": 3}), []) for _ in range(2)}) == 1


@pytest.mark.parametrize(("flag", "option"), [("--seed", "seed"), ("--manual-seed", "manual-seed"), ("--seeds", None)])
def test_a_script_gets_its_seed_only_by_an_option_that_it_has(tmp_path, flag, option):
    script = write(tmp_path / "train.py", PARSER.format(flag))
    plan = planned(script=script, trials=2, environment={"SM_LAUNCH_SEED": 5})
    assert (plan.trials.seed_option, plan.trials.seeds[0]) == (option, 5)
    assert plan.arguments == ([flag, "5"] if option else [])
    assert any("only $SM_LAUNCH_SEED differs" in note for note in plan.notes) == (not option)


def test_how_many_trials_a_job_has(tmp_path):
    preset = str(write(tmp_path / "five.yaml", "trials: 5"))
    plans = [planned(), planned(clear_caches=True), planned(preset), planned(preset, throughput_run=True)]
    plans.append(planned(preset, throughput_run=True, trials=3))
    assert [plan.trials and len(plan.trials.seeds) for plan in plans] == [None, 1, 5, None, 3]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"hyperparameters": {"seed": "-1"}}, "cannot follow from seed=-1"),
        ({"hyperparameters": {"seed": [1, 2]}}, "cannot follow from seed="),
        ({"smddp": True, "instance": "ml.p4d.24xlarge"}, "trials cannot go with SMDDP"),
    ],
)
def test_what_cannot_be_repeated_is_refused(keys, said):
    assert any(said in each.message for each in planned(trials=2, **keys).findings if each.severity == "error")


def result(number, seconds, **more):
    """None is a miss."""
    status, samples = ("missed", None) if seconds is None else ("reached", 1000 * number)
    own = dict(trial=number, seed=10 + number, log=f"s_{number}.log", seconds=100 - number, status=status)
    return own | dict(time_to_target=seconds, samples_to_target=samples) | more


def score(*results, planned=None):
    return Score([Trial(**each) for each in results], tuple(range(planned or len(results))))


@given(st.lists(st.none() | st.floats(1, 1e5), min_size=1, max_size=8))
def test_the_mean_is_that_of_mlperfs_summarizer(times):
    misses = times.count(None)
    theirs = _compute_olympic_average([t for t in times if t], misses, 1) if misses <= 1 else None
    ours = score(*(result(*each) for each in enumerate(times, 1))).mean.get("time_to_target")
    assert ours == pytest.approx(theirs)


def test_there_is_no_mean_where_it_would_mislead():
    three = [result(number, 5.0) for number in (1, 2, 3)]
    for found, why in [
        (score(*three[:2]), "at least 3"),
        (score(*three, planned=4), "3 of 4 trials"),
        (score(*three, result(4, None), result(5, None, status="diverged")), "2 trials missed or diverged"),
        (score(*three, result(4, 1.0, resumed=True, time_to_target=None)), "trial 4 was resumed"),
        (score(*three, result(4, None, status="completed")), "trial 4 gave no time to target"),
    ]:
        assert (found.mean, why in found.summary()) == ({}, True)


def test_without_a_target_the_mean_is_of_throughput_or_wall_time():
    plain = [result(number, None, status="completed") for number in (1, 2, 3)]
    assert score(*plain).summary().endswith("98.0 s of wall time.")
    timed = [{**each, "metrics": {"throughput_samples_per_second": 10 * each["trial"]}} for each in plain]
    assert ": 15.0 samples/s. Trial 4" in score(*timed, result(4, None, status="diverged")).summary()


def test_every_format_has_the_trials_and_their_mean(cli):
    seeds = [11, 12, 13, 14, 15]
    log = "{'eval_loss': 1, 'epoch': 1}\nsm-launch: trial 5 of 5, seed 15\n{'eval_loss': 3, 'epoch': 1}\n"
    record = rehearsed("set", trials={"stamp": "s", "seeds": seeds}, log=log)
    (folder := Path(record.run.checkpoint_dir)).mkdir()
    trial_results.store(folder, "s", seeds, [result(*each) for each in enumerate([30, None, 10, 20, 70], 1)])

    whole = reported(cli, "set")
    (found,) = whole["trials"]
    assert whole["runs"][0]["lowest_validation_loss"] == 3
    assert [(each["seed"], each["counted"]) for each in found["trials"]] == list(
        zip(seeds, [1, 0, 0, 1, 1], strict=True)
    )
    assert (found["mean"]["time_to_target"], round(found["mean"]["samples_to_target"])) == (40, 3333)
    _, out, errors = cli("report", "set", "--format", "csv")
    lines = {line["trial"]: line for line in csv.DictReader(io.StringIO(out))}
    assert (lines["2"]["status"], lines["2"]["seed"], lines["mean"]["time_to_target"]) == ("missed", "12", "40.0")
    markdown, page = cli("report", "set")[1], cli("report", "set", "--format", "html")[1]
    rows = Page(page[page.index("<h2>Trials") :]).rows
    assert [(row["Result"], row["Time to target (s)"]) for row in rows[1::4]] == [("missed", ""), ("", "40.00")]
    assert "| 2 | 12 | missed | | | 98.0 | no |" in " ".join(markdown.split())
    assert all("no official MLPerf submission" in text for text in (errors, markdown, page, *found["remarks"][-1:]))
    assert "seed 12: missed the target" in cli("status", "set")[1]


def test_trials_on_sagemaker_are_read_while_it_runs_and_no_metric_of_an_earlier_one_is_the_runs(
    aws, cli, monkeypatch, tmp_path
):
    jobs, seeds, s3 = descriptions(monkeypatch), [11, 12, 13], boto3.client("s3")
    run = submitted("set", task="mlm", trials={"stamp": "s", "seeds": seeds}).run
    results = [result(1, 5.0), result(2, 9.0), result(3, None, metrics={"target_reached": False})]
    bucket, kept = f"{run.checkpoint_dir.rstrip('/')}/trials.json".removeprefix("s3://").split("/", 1)
    s3.create_bucket(Bucket=bucket)
    trial_results.store(tmp_path, "s", seeds, results[:1])
    s3.upload_file(str(tmp_path / "trials.json"), bucket, kept)
    jobs["set"] = {"TrainingJobStatus": "InProgress"}
    (found,) = reported(cli, "set")["trials"]
    assert [each["status"] for each in found["trials"]] == ["reached", "unfinished", "unfinished"]

    trial_results.store(tmp_path, "s", seeds, results)
    with tarfile.open(tmp_path / "output", "w:gz") as tar:
        tar.add(tmp_path / "trials.json", "trials.json")
    s3.upload_file(str(tmp_path / "output"), bucket, run.output_dir.split("/", 3)[3])
    jobs["set"] = {"FinalMetricDataList": [{"MetricName": "time_to_target", "Value": 9.0}]}
    ended = json.loads(cli("status", "set", "--json")[1])
    assert ([each["seed"] for each in ended["trials"]], ended["metrics"]) == (seeds, {"target_reached": False})
    assert reported(cli, "set")["trials"][0]["mean"]["time_to_target"] == 9

    submitted("closed", trials={"stamp": "s", "seeds": seeds})
    faults(monkeypatch, "before-send.s3", failure("AccessDenied", 403))
    assert json.loads(cli("status", "closed", "--json")[1])["status"] == "Completed"
