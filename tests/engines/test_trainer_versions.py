"""The built-in trainer on the Transformers releases in AWS's images, and its models on the serving image's."""

import json
import re
import subprocess
import sys

import pytest

from tests.engines.environments import python_for
from tests.entry_points.hf.running import assert_same_weights, flags, run_workers, sync, write_text
from tests.tiny_model import make_tiny_model

COMPILER = "transformers-4.21.1"
IMAGES = [COMPILER, "transformers-4.49.0", "transformers-4.56.2"]
SENTENCE = "the a is [MASK] and in"
PREDICT = """
import json, sys, transformers
best = transformers.pipeline("fill-mask", sys.argv[1])(sys.argv[2])[0]
print(json.dumps([transformers.__version__, best["token_str"], best["score"]]))
"""
TWINS = """
import json, torch, transformers
from sm_launch.entry_points.hf import families, fast_path
differences = {}
for name, family in families.FAMILIES.items():
    sizes = {"vocab_size": 9, "hidden_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1}
    model = transformers.AutoModelForMaskedLM.from_config(transformers.AutoConfig.for_model(name, **sizes))
    differences[name] = fast_path.twin_difference(model, torch.device("cpu"))
print(json.dumps(differences))
"""


def evaluate(python, code, *arguments):
    done = subprocess.run([python, "-c", code, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def channels(tmp_path_factory):
    return {"SM_CHANNEL_TRAIN": write_text(tmp_path_factory.mktemp("text"), 108)}


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    """Old and new spellings together, so that each release has some to translate."""
    return flags(
        model=make_tiny_model(tmp_path_factory.mktemp("tiny")),
        max_seq_length=24,
        num_train_epochs=2,
        gradient_accumulation_steps=2,
        learning_rate=3e-3,
        weight_decay=0.01,
        adam_epsilon=1e-4,  # or Adam would blow up rounding in gradients that are zero in theory
        warmup_steps=0.25,
        evaluation_strategy="epoch",
        use_cpu=True,
        overwrite_output_dir=True,
        fp16=True,
    )


@pytest.fixture(scope="module")
def today(tmp_path_factory, arguments, channels):
    return run_workers(tmp_path_factory.mktemp("today"), [*arguments, "--per_device_train_batch_size=8"], channels)


@pytest.fixture(scope="module")
def prediction(today):
    return evaluate(sys.executable, PREDICT, today.model_dir, SENTENCE)[1:]


def assert_serves(run, prediction):
    served = evaluate(python_for("serving"), PREDICT, run.model_dir, SENTENCE)
    assert served == ["4.51.3", prediction[0], pytest.approx(prediction[1], rel=1e-3)]


def test_todays_model_serves(today, prediction):
    assert_serves(today, prediction)


@pytest.mark.parametrize("image", IMAGES)
def test_two_workers_on_an_image_train_todays_model(image, tmp_path, arguments, channels, today, prediction):
    environment = {**channels, "SM_LAUNCH_STATIC_SHAPES": int(image == COMPILER)}
    words = [*arguments, "--per_device_train_batch_size=4"]
    run = run_workers(tmp_path, words, environment, workers=2, python=python_for(image))

    assert run.metrics["fast_path"] is (image != COMPILER)
    assert run.metrics["eval_loss"] < run.metrics["eval_loss_before"] - 0.3
    for name in ("eval_loss_before", "eval_loss", "eval_accuracy", "train_loss", "train_examples", "global_step"):
        assert run.metrics[name] == pytest.approx(today.metrics[name], abs=1e-3)
    assert_same_weights(run, today, 1e-4)
    assert run.outputs[1] == ""
    assert_serves(run, prediction)


@pytest.mark.parametrize("image", IMAGES)
def test_a_spot_job_resumes_to_the_same_bits(image, tmp_path, channels):
    model = make_tiny_model(tmp_path / "tiny", dropout=0.1)
    words = flags(model=model, max_steps=9, gradient_accumulation_steps=2, save_steps=5, max_seq_length=24)
    environment = {**channels, "SM_LAUNCH_SPOT": 1, "SM_LAUNCH_STATIC_SHAPES": int(image == COMPILER)}
    unbroken = run_workers(tmp_path / "unbroken", words, environment, hosts=2, python=python_for(image))
    for host in range(2):
        sync(unbroken.folder, host, 5, tmp_path / "resumed")
    resumed = run_workers(tmp_path / "resumed", words, environment, hosts=2, python=python_for(image))
    assert "resuming from checkpoint-5" in resumed.outputs[0]
    assert resumed.metrics["train_loss"] == unbroken.metrics["train_loss"]
    assert_same_weights(resumed, unbroken, 0)


@pytest.mark.parametrize("image", [COMPILER, IMAGES[-1]])
def test_the_best_model_is_loaded_on_hosts_that_share_no_disk(image, tmp_path, channels):
    # Asked for the highest loss, the best is the first evaluation's.
    words = flags(model=make_tiny_model(tmp_path / "tiny"), max_steps=12, learning_rate=3e-3, eval_steps=2)
    words += flags(load_best_model_at_end=True, greater_is_better=True)
    run = run_workers(tmp_path / "run", words, channels, hosts=2, python=python_for(image))
    *during, final = re.findall(r"metric eval_loss=(\S+)", run.outputs[0])
    assert final == during[0] != during[-1]


@pytest.mark.parametrize("image", IMAGES[1:])
def test_every_family_passes_the_twin_check(image):
    assert evaluate(python_for(image), TWINS) == dict.fromkeys(["bert", "distilbert", "roberta", "xlm-roberta"])


@pytest.mark.parametrize("image", [COMPILER, None], ids=[COMPILER, "today"])
def test_a_hub_model_with_safetensors_weights_trains_and_serves(image, tmp_path):
    (tmp_path / "text.txt").write_text("The children walked to school in the morning with their friends.\n" * 60)
    words = flags(model="distilbert/distilbert-base-uncased", max_steps=1, mlm_probability=0.2, learning_rate=1e-6)
    python = python_for(image) if image else sys.executable
    run = run_workers(tmp_path / "run", words, {"SM_CHANNEL_TRAIN": tmp_path / "text.txt"}, python=python)
    assert run.metrics["eval_loss_before"] < 5  # random weights give 10
    assert evaluate(python_for("serving"), PREDICT, run.model_dir, "Paris is the [MASK] of France.")[1] == "capital"
