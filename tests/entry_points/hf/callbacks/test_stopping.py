"""The best model, early stopping, resuming and divergence."""

import json
import math
import shutil
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file
from transformers import TrainingArguments

from sm_launch.entry_points.hf.callbacks.best_model import BestModel
from sm_launch.entry_points.hf.loop.forward import ForwardPass
from sm_launch.entry_points.shared.tasks import TASKS
from tests.entry_points.hf.running import SGD, assert_same_weights

# Every step lowers this task's loss. Asked for the highest, the best is the first, which no final model matches.
FALLING = {**SGD, "task": "causal-lm", "lr_scheduler_type": "constant", "num_train_epochs": 4}
WORSENING = {**FALLING, "greater_is_better": True}


def checkpoint(run, step, folder):
    """The environment of a job that restarts with that checkpoint and the ones before it."""
    for saved in (run.folder / "host-0/checkpoints").glob("checkpoint-*"):
        if int(saved.name.split("-")[1]) <= step:
            shutil.copytree(saved, folder / saved.name)
    return {"SM_LAUNCH_CHECKPOINT_DIR": folder}


def test_the_best_model_is_the_one_saved(train):
    run = train(**WORSENING, load_best_model_at_end=True, eval_steps=2, max_steps=5, eval_on_start=True)
    _, first, second, last, kept = run.printed("eval_loss")
    assert kept == first > second > last
    assert_same_weights(run, train(**FALLING, max_steps=2), 0)


def test_the_last_step_competes_even_between_two_evaluations(train):
    run = train(**FALLING, load_best_model_at_end=True, eval_steps=2, max_steps=3)
    first, last, kept = run.printed("eval_loss")
    assert kept == last < first


def test_save_strategy_best_saves_each_new_best(train):
    run = train(**WORSENING, save_strategy="best", metric_for_best_model="loss", eval_steps=2, max_steps=5)
    saved = {folder.name for folder in run.folder.glob("host-0/checkpoints/*")}
    assert saved - {"checkpoint-5"} == {"checkpoint-2"}


def test_a_plateau_lowers_the_learning_rate(train):
    plateau = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": '{"patience":0,"mode":"max"}'}
    run = train(**{**FALLING, **plateau}, eval_steps=1, max_steps=3, save_steps=3)
    state = json.loads((run.folder / "host-0/checkpoints/checkpoint-3/trainer_state.json").read_text())
    assert [entry["learning_rate"] for entry in state["log_history"] if "loss" in entry] == pytest.approx(
        [0.1, 0.1, 0.01]
    )


@pytest.mark.parametrize(
    ("scores", "threshold", "best", "stops"),
    [
        ([0.5, 0.4], 0, 1, False),
        ([0.5, 0.5, 0.5], 0, 1, True),
        ([0.5, 0.4, 0.6, 0.5], 0, 3, False),
        ([0.5, 0.55, 0.6], 0.1, 3, True),
    ],
)
def test_patience_counts_evaluations_since_the_last_real_gain(tmp_path, scores, threshold, best, stops):
    args = TrainingArguments(str(tmp_path), metric_for_best_model="f1", use_cpu=True)
    history = [{"step": step, "eval_f1": score, "eval_loss": 1.0} for step, score in enumerate(scores, 1)]
    judge, state = BestModel(args, TASKS["classification"], 2, threshold), SimpleNamespace(log_history=history)
    assert (judge.step(state), judge.out_of_patience(state)) == (best, stops)


def test_early_stopping_keeps_the_best_and_a_resumed_run_stops_at_the_same_step(train, tmp_path):
    options = {**WORSENING, "early_stopping_patience": 2, "save_steps": 1, "save_total_limit": 20}
    unbroken = train(**options)  # three steps an epoch, and an evaluation after each epoch
    assert (unbroken.metrics["global_step"], unbroken.metrics["stopped_early"]) == (9, 9)
    assert_same_weights(unbroken, train(**FALLING, max_steps=3), 0)
    for step in (6, 7, 9):
        resumed = train(checkpoint(unbroken, step, tmp_path / str(step)), **options)
        assert f"resuming from checkpoint-{step}" in resumed.outputs[0]
        assert resumed.results == unbroken.results
        assert_same_weights(resumed, unbroken, 0)


def test_classification_resumes_to_the_same_bits(train, materials, tmp_path):
    # Few of this vocabulary's rows ever move, so the optimizer keeps to its sparse step.
    model = materials.model("classification", "roberta", 0.1)
    options = {"task": "classification", "model": model, "max_steps": 8, "learning_rate": 1e-2, "weight_decay": 0.1}
    options.update(per_device_train_batch_size=2, gradient_accumulation_steps=2, save_steps=1, save_total_limit=20)
    unbroken = train(**options)
    for step in (1, 5, 8):  # within an epoch, at its end, and at the run's end
        resumed = train(checkpoint(unbroken, step, tmp_path / str(step)), **options)
        assert f"resuming from checkpoint-{step}" in resumed.outputs[0]
        assert resumed.results == unbroken.results
        assert_same_weights(resumed, unbroken, 0)


@pytest.mark.parametrize(
    ("options", "kept"),
    [({"eval_steps": 2}, 4), ({"eval_steps": 2, "load_best_model_at_end": True}, 4), ({"save_steps": 3}, 3)],
)
def test_divergence_stops_at_once_and_keeps_the_best_so_far(train, monkeypatch, options, kept):
    expected, passes, loss = train(**FALLING, max_steps=kept), [], ForwardPass.loss

    def spoilt_at_the_fifth(*arguments):
        passes.append(None)
        return loss(*arguments) * (math.nan if len(passes) == 5 else 1)

    monkeypatch.setattr(ForwardPass, "loss", spoilt_at_the_fifth)
    message = f"^the loss became nan at step 5. The best model so far, from step {kept}, was kept"
    run = train(**FALLING, **options, fails=message)
    assert len(passes) == run.metrics["diverged"] == run.metrics["global_step"] == 5
    assert run.metrics["eval_loss"] == expected.metrics["eval_loss"]
    assert_same_weights(run, expected, 0)


@pytest.mark.parametrize("steps", [1, 9], ids=["in the last update", "midway"])
def test_a_run_that_never_improved_keeps_the_starting_model(train, materials, steps):
    options = {**FALLING, "learning_rate": 1e30, "max_steps": steps, "save_steps": 1}
    run = train(
        **options, fails=r"the loss became \w+ at step [12]\. The starting model was kept. Lower --learning_rate"
    )
    metrics = json.loads((run.folder / "host-0/output/metrics.json").read_text(), parse_constant=pytest.fail)
    assert metrics["eval_loss"] == metrics["eval_loss_before"]
    start = load_file(materials.model("causal-lm") / "model.safetensors")
    assert all(weight.equal(start[name]) for name, weight in run.weights.items())
