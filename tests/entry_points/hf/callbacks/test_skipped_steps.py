"""Steps that a real loss scaler leaves out are counted, and never pass in silence when they are many."""

import itertools
import math

import pytest
import torch

from sm_launch.entry_points.hf.loop.forward import ForwardPass
from sm_launch.entry_points.hf.loop.trainer import BuiltinTrainer
from tests.entry_points.hf.running import SGD


@pytest.fixture
def overflowing(train, monkeypatch):
    """Train with a scaler, which Accelerate makes only for a GPU, and with infinite gradients at the given steps."""
    start = BuiltinTrainer.start

    def run(steps, **options):
        def with_scaler(trainer):
            trainer.accelerator.scaler, counter = torch.amp.GradScaler("cpu"), itertools.count(1)
            trainer.model.classifier.bias.register_hook(
                lambda found: found * (math.inf if next(counter) in steps else 1)
            )
            start(trainer)

        monkeypatch.setattr(BuiltinTrainer, "start", with_scaler)
        return train(task="classification", **{**SGD, "learning_rate": 1e-3, **options})

    return run


def test_a_few_are_only_counted(overflowing):
    run = overflowing({1, 2}, max_steps=20, logging_steps=7)
    assert run.metrics["skipped_steps"] == 2
    assert "were skipped" not in run.outputs[0]


def test_many_are_told_while_the_job_runs_and_at_its_end(overflowing):
    run = overflowing(range(3, 23), max_steps=30, logging_steps=10)
    assert run.metrics["skipped_steps"] == 20
    assert "warning: 18 of 20 steps were skipped" in run.outputs[0]
    assert "warning: 20 of 30 steps were skipped" in run.outputs[0]


def test_a_job_that_skipped_every_step_fails(overflowing):
    run = overflowing(range(9), max_steps=3, fails="nothing was learnt: .* at all 3 steps")
    assert not list(run.model_dir.glob("*.safetensors"))


@pytest.mark.parametrize("spoilt", [{4, 6}, range(4, 99)], ids=["twice", "for good"])
def test_in_fp16_a_loss_that_overflows_is_skipped_unless_it_keeps_on(overflowing, monkeypatch, spoilt):
    loss, step, counter = ForwardPass.loss, BuiltinTrainer.training_step, itertools.count(1)

    def in_fp16(trainer, *arguments, **keywords):
        trainer.args.fp16 = True
        return step(trainer, *arguments, **keywords)

    monkeypatch.setattr(BuiltinTrainer, "training_step", in_fp16)
    monkeypatch.setattr(ForwardPass, "loss", lambda *given: loss(*given) * (math.nan if next(counter) in spoilt else 1))
    if len(spoilt) > 2:
        assert overflowing((), max_steps=20, fails="the loss became nan at step 4").metrics["global_step"] == 13
    else:
        metrics = overflowing((), max_steps=8, logging_steps=4).metrics
        assert metrics["skipped_steps"] == 2
        assert 0 < metrics["train_loss"] < 2
