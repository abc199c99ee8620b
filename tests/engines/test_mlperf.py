"""Runs to a target on two workers, their MLPerf events, and trials of the real mlperf-bert-tiny."""

import json
import os
import re
import sys
from pathlib import Path

import mlperf_logging
import pytest
from mlperf_logging.compliance_checker import mlp_compliance, mlp_parser

from tests.engines.environments import python_for
from tests.entry_points.hf.running import SGD, Materials, assert_same_weights, run_cases
from tests.support import run_json, sm_launch

# 19 examples in steps of 8: the steps end at 8, 16, 19, 27, 35, 38, 46, 54 and 57 samples.
STEPS = {**SGD, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 9}
MISSED = {
    **STEPS,
    "target_mlm_accuracy": 1,
    "eval_iter_start_samples": 17,
    "eval_iter_samples": 15,
    "max_samples_termination": 55,
    "save_steps": 1,
    "save_total_limit": 20,
}
REACHED = {**MISSED, "target_mlm_accuracy": 0.15, "optim": "adamw_torch", "learning_rate": 0.003}
REACHED |= {"max_samples_termination": 900, "num_train_epochs": 99, "mlm_probability": 0.4, "save_total_limit": 200}
FEW_MASKS = {**STEPS, "num_train_epochs": 1, "mlm_probability": 1, "max_predictions_per_seq": 3}
TOO_INACCURATE = "Failed checks for eval_accuracy : (v['value'] >= 0.720) and v['value'] < 1.0"


def events(log, key):
    lines, errors = mlp_parser.parse_file(log, ruleset="5.0.0")
    assert lines
    assert not errors
    return [
        {**line.value["metadata"], "value": line.value["value"], "ms": line.timestamp}
        for line in lines
        if line.key == key
    ]


def of(run, key, field="value"):
    return [event[field] for event in events(run.folder / "rank-0.log", key)]


def objections(log, rules):
    checker = mlp_compliance.make_checker("training", rules, quiet=False, werror=True)
    checker.check_file(str(log), f"training_{rules}/common.yaml")
    return [message.partition(" in line")[0] for message in (*checker.overwritable.values(), *checker.not_overwritable)]


@pytest.fixture(scope="module")
def materials(tmp_path_factory):
    return Materials(tmp_path_factory.mktemp("materials"))


@pytest.fixture(scope="module", params=["installed", "transformers-4.21.1"])
def runs(request, materials, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")

    def case(options, resumes=None, family="bert", **environment):
        made = materials.case("mlm", family, **options)
        return {**made, "environment": {**made["environment"], **environment}, "resumes": resumes}

    whole = {**FEW_MASKS, "allreduce_16bit": True, "ddp_bucket_cap_mb": 2048}
    warm = {**STEPS, "max_steps": 8, "warmup_steps": 4, "logging_steps": 1, "save_steps": 8}
    cases = {
        "missed": case(MISSED, SM_LAUNCH_CACHES_CLEARED="1"),
        "resumed at an evaluation": case(MISSED, ("missed", 3)),
        "resumed before one": case(MISSED, ("missed", 4)),
        "resumed at the end": case(MISSED, ("missed", 9)),
        "other seed": case({**MISSED, "seed": 7, "max_samples_termination": 1}),
        "diverged": case({**MISSED, "learning_rate": 1e30}),
        "reached": case(REACHED),
        "reached after a resume": case(REACHED, ("reached", 2)),
        "resumed at the target": case(REACHED, ("reached", "*")),
        "fp32": case(whole),
        "fp16": case(whole, AS_IF_FP16="1"),
        "stock": case({**FEW_MASKS, "fast_path": "off"}),
        "late warm-up": case({**warm, "start_warmup_step": 1}),
        "early warm-up": case({**warm, "start_warmup_step": -2}),
        "throughput": case({**STEPS, "num_train_epochs": None, "throughput_run": True}, SM_LAUNCH_SPOT="1"),
        "phase 1": case({**FEW_MASKS, "from_scratch": True, "max_seq_length": 8, "num_positions": 32}),
    }
    # The image's Python gets this one package, without its pandas and scipy.
    (folder / "packages").mkdir()
    (folder / "packages" / "mlperf_logging").symlink_to(Path(mlperf_logging.__file__).parent)
    python = sys.executable if request.param == "installed" else python_for(request.param)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder / "packages"), prepend=os.pathsep)
        return run_cases(folder, cases, hosts=2, python=python)


def test_evaluations_follow_the_samples_and_a_missed_target_is_no_failure(runs):
    run = runs["missed"]
    assert of(run, "eval_accuracy", "samples_count") == [19, 35, 54, 57]
    assert (of(run, "run_stop", "status"), of(run, "run_stop", "samples_count")) == (["aborted"], [57])
    assert (run.metrics["target_reached"], run.metrics["samples_trained"]) == (False, 57)
    assert run.metrics["eval_mlm_accuracy"] == of(run, "eval_accuracy")[-1]
    assert not {"time_to_target", "samples_to_target", "stopped_early"} & set(run.metrics)
    assert "9/9 steps" in run.outputs[0]
    assert "MLLOG" not in run.outputs[1]
    assert of(runs["diverged"], "run_stop", "status") == ["aborted"]
    assert runs["diverged"].metrics["target_reached"] is False


def test_the_events_say_what_was_so(runs):
    run, other = runs["missed"], runs["other seed"]
    assert (of(run, "cache_clear"), of(other, "cache_clear")) == ([True], [False])
    keys = ("seed", "global_batch_size", "train_samples", "eval_samples", "opt_name", "opt_lamb_beta_1")
    assert [of(other, key) for key in keys] == [[7], [8], [19], [13], ["sgd"], []]
    assert other.metrics["eval_loss_before"] == run.metrics["eval_loss_before"]  # every seed has the same masks


@pytest.mark.parametrize(
    ("name", "left"),
    [("resumed at an evaluation", [35, 54, 57]), ("resumed before one", [35, 54, 57]), ("resumed at the end", [])],
)
def test_a_resumed_run_evaluates_where_an_unbroken_one_does(runs, name, left):
    assert of(runs[name], "eval_accuracy", "samples_count") == left
    assert_same_weights(runs[name], runs["missed"], 0)


def test_all_workers_stop_at_the_first_evaluation_that_reaches_the_target(runs):
    run = runs["reached"]
    *earlier, last = of(run, "eval_accuracy")
    assert max(earlier) < REACHED["target_mlm_accuracy"] <= last == run.metrics["eval_mlm_accuracy"]
    assert of(run, "run_stop", "status") == ["success"]
    assert (
        of(run, "run_stop", "samples_count") == [run.metrics["samples_to_target"]] == [run.metrics["samples_trained"]]
    )
    assert run.metrics["time_to_target"] == (of(run, "run_stop", "ms")[0] - of(run, "run_start", "ms")[0]) / 1000
    assert "stopped_early" not in run.metrics


def test_the_clock_goes_on_after_a_resume(runs):
    run, resumed, finished = (runs[name] for name in ("reached", "reached after a resume", "resumed at the target"))
    since = (of(resumed, "run_stop", "ms")[0] - of(resumed, "run_start", "ms")[0]) / 1000
    assert resumed.metrics["time_to_target"] > since
    assert resumed.metrics["samples_to_target"] == run.metrics["samples_to_target"]
    assert finished.metrics["time_to_target"] == run.metrics["time_to_target"]
    assert_same_weights(finished, run, 0)


def test_a_step_has_one_all_reduce_in_the_type_of_its_passes(runs):
    assert runs["fp32"].all_reduces == [[0, "torch.float32"]] * 3
    assert "--allreduce_16bit does nothing here" in runs["fp32"].outputs[0]
    assert runs["fp16"].all_reduces == [[0, "torch.float16"]] * 3
    assert_same_weights(runs["fp16"], runs["fp32"], 1e-3)


def test_both_paths_agree_on_few_masks(runs):
    assert_same_weights(runs["stock"], runs["fp32"], 1e-5)
    assert runs["stock"].metrics["eval_accuracy"] == runs["fp32"].metrics["eval_accuracy"]


@pytest.mark.parametrize(
    ("name", "shares"),
    [("late warm-up", [0, 0, 2, 4, 6, 3, 2, 1, 0]), ("early warm-up", [4, 6, 6, 5, 4, 3, 2, 1, 0])],
)
def test_the_warm_up_starts_where_it_is_told(runs, name, shares):
    state = json.loads((runs[name].folder / "host-0/checkpoints/checkpoint-8/trainer_state.json").read_text())
    eighths = [round(entry["learning_rate"] * 80, 6) for entry in state["log_history"] if "learning_rate" in entry]
    assert eighths in (shares[:-1], shares[1:])  # older releases log the next step's rate


def test_a_throughput_run_takes_four_steps_and_leaves_nothing_else(runs):
    run = runs["throughput"]
    assert (run.metrics["global_step"], run.exchanges) == (4, 4)
    assert run.metrics["throughput_samples_per_second"] == run.metrics["train_samples_per_second"] > 0
    assert "eval_" not in run.outputs[0]
    assert sorted(file.name for file in run.folder.glob("host-*/*/*")) == ["curves.json", "metrics.json"]


def test_phase_1_keeps_positions_for_phase_2(runs):
    assert json.loads((runs["phase 1"].model_dir / "config.json").read_text())["max_position_embeddings"] == 32


def test_three_trials_of_the_tiny_preset(public_data, home, nothing_left):
    words = ("--preset", "mlperf-bert-tiny", "--data", public_data / "wikitext2-valid.txt", "--hp", "seed=1")
    job = run_json("train", *words, "--trials", 3, "--name", "tiny", timeout=600)
    logs = sorted(Path(job["output_dir"]).glob("*_?.log"))
    assert (job["status"], len(logs)) == ("Completed", 3)
    assert len({events(log, "seed")[0]["value"] for log in logs}) == 3
    report = sm_launch("report", "tiny", "--format", "md")
    assert report.returncode == 0, report.stderr
    for log in logs:
        (stop,) = events(log, "run_stop")
        assert stop["status"] == "success"
        assert float(re.search(r"metric eval_mlm_accuracy_before=(\S+)", log.read_text())[1]) < 0.35
        assert str(stop["samples_count"]) in report.stdout.replace(",", "")
        assert objections(log, "5.0.0") == [TOO_INACCURATE]
        # These rules still have BERT's file, but no longer list it as a benchmark.
        assert objections(log, "5.1.0") == ["CHECK for 'submission_benchmark' failed", TOO_INACCURATE]
    assert not list(home.rglob("checkpoint-*"))
