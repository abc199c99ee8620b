"""Whole runs of the trainer on a tiny model: what it writes and what it refuses."""

import re
import subprocess
import sys
import tarfile

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoTokenizer, pipeline

from sm_launch.entry_points.hf import train as script
from tests.entry_points.hf.running import SGD, assert_same_weights, write_text


def test_it_leaves_a_stock_model_and_its_metrics(train, tmp_path):
    channels = {"SM_CHANNEL_TRAIN": write_text(tmp_path, 51), "SM_CHANNEL_VALIDATION": ""}
    run = train(channels, max_steps=6, eval_steps=4, max_seq_length=16, fp16="true")
    files = {file.name for file in run.model_dir.iterdir()}
    assert files == {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "sm_launch.json"}
    assert len(pipeline("fill-mask", str(run.model_dir))("the [MASK] sat")) == 5
    assert not list(run.folder.glob("host-0/checkpoints/*"))

    output = run.outputs[0]
    assert {name: run.printed(name)[-1] for name in run.metrics} == pytest.approx(
        {name: float(value) for name, value in run.metrics.items()}, abs=1e-4
    )
    assert (run.metrics["train_examples"], run.metrics["global_step"]) == (48, 6)
    assert output.index("metric eval_loss=") < output.index("[####################] 6/6 steps loss=")
    assert "3 examples are held out" in output
    assert "fp16 turned off" in output
    long = sum(len(line.split()) > 14 for line in (tmp_path / "text.txt").read_text().splitlines())
    assert f"Read 51 examples from the train channel; {long} cut to 16 tokens" in output


def test_tensorboard_reads_the_curves(train):
    run = train(task="classification", max_steps=4, eval_steps=2, logging_steps=1, learning_rate=1e-2)
    events = EventAccumulator(str(run.folder / "host-0/output/tensorboard")).Reload()
    loss, f1, training = (
        {event.step: event.value for event in events.Scalars(tag)} for tag in ("eval/loss", "eval/f1", "train/loss")
    )
    expected = {0: run.metrics["eval_loss_before"], 2: run.printed("eval_loss")[0], 4: run.metrics["eval_loss"]}
    assert loss == pytest.approx(expected, abs=1e-4)
    assert f1[4] == pytest.approx(run.metrics["eval_f1"])
    assert list(training) == [1, 2, 3, 4]
    assert sum(training.values()) / 4 == pytest.approx(run.metrics["train_loss"])


def test_tensorboard_can_be_turned_off_or_moved(train, tmp_path):
    assert not list(train(max_steps=1, report_to="none").folder.rglob("*tfevents*"))
    assert not list(train(max_steps=1, logging_dir=tmp_path).folder.rglob("*tfevents*"))
    assert list(tmp_path.glob("*tfevents*"))


@pytest.mark.parametrize("fast_path", ["on", "off"])
def test_steps_with_no_labelled_token_add_nothing(train, fast_path):
    run = train(fast_path=fast_path, mlm_probability=1e-9, num_train_epochs=1, logging_steps=1)
    assert all(weight.isfinite().all() for weight in run.weights.values())
    assert 1 < run.metrics["train_loss"] < 2  # one step of three has a label, at a loss near 5


def test_recomputing_activations_and_loader_workers_change_nothing(train, materials):
    model = materials.model("mlm", dropout=0.1)
    plain = train(model=model, **SGD)
    assert_same_weights(train(model=model, gradient_checkpointing=True, dataloader_num_workers=1, **SGD), plain, 1e-6)


def test_the_model_channel_wins_and_may_hold_an_archive(train, materials, tmp_path):
    with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as archive:
        archive.add(materials.model("mlm"), ".")
    packed = train({"SM_CHANNEL_MODEL": tmp_path}, model="/no/such/folder", max_steps=1)
    assert_same_weights(packed, train(max_steps=1), 0)
    assert AutoTokenizer.from_pretrained(packed.model_dir).mask_token == "[MASK]"


@pytest.mark.parametrize(
    ("environment", "options", "message"),
    [
        ({"SM_CHANNEL_TRAIN": ""}, {}, "Add --data train=PATH"),
        ({"SM_CHANNEL_TRAIN": "/no/such/text"}, {}, "/no/such/text does not exist"),
        ({}, {"model": "/no/such/model"}, "/no/such/model does not exist"),
        ({}, {"max_seq_length": 129}, "Choose from 3 to 128"),
        ({}, {"lr_scheduler_type": "cosinus"}, "cosinus.*cosine"),
        ({}, {"per_device_train_batch_size": 64, "dataloader_drop_last": True}, "do not fill one step of 64"),
        ({"SM_LAUNCH_STATIC_SHAPES": 1}, {"fast_path": "on"}, "cannot be met: the compiler needs fixed shapes"),
        ({}, {"early_stopping_patience": 1, "eval_strategy": "no"}, "early_stopping_patience needs evaluations"),
        ({}, {"early_stopping_patience": 1, "metric_for_best_model": "f1"}, "takes loss or accuracy for mlm"),
        ({}, {"resume_from_checkpoint": "/no/such/checkpoint"}, "/no/such/checkpoint holds no checkpoint"),
    ],
)
def test_a_mistake_gets_one_line_with_its_fix(train, environment, options, message):
    train(environment, fails=message, **options)


def test_an_older_transformers_is_refused(tmp_path):
    (tmp_path / "transformers.py").write_text('__version__ = "4.17.0"\n')
    done = subprocess.run([sys.executable, "-m", script.__name__], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.search("needs Transformers 4.21.1 or later, and this is 4.17.0", done.stderr.splitlines()[-1])
