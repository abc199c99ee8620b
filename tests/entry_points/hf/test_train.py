"""Whole runs of the trainer on a tiny model."""

import json
import re
import subprocess
import sys
import tarfile

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForMaskedLM, AutoTokenizer, pipeline

from sm_launch.entry_points.data import DataError
from sm_launch.entry_points.data.text import read_lines
from sm_launch.entry_points.hf import train as script
from sm_launch.entry_points.hf.batches import IGNORED, Batches, Share
from sm_launch.entry_points.hf.corpus import tokenize
from sm_launch.entry_points.hf.errors import UsageError
from sm_launch.entry_points.hf.mlm import MaskedExamples
from tests.entry_points.hf.running import Run, assert_same_weights, flags, host_folders, run_workers, sync, write_text
from tests.tiny_model import make_tiny_model

# Plain SGD, unclipped: Adam and clipping would both hide a loss that is scaled wrongly.
SGD = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "num_train_epochs": 2}


@pytest.fixture(scope="module")
def channels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    # In steps of 16, the last has 3 examples, so some workers have none; 13 divide among no group either.
    return {
        "SM_CHANNEL_TRAIN": write_text(folder / "train", 51),
        "SM_CHANNEL_VALIDATION": write_text(folder / "validation", 13, seed=1),
    }


@pytest.fixture
def train(tmp_path_factory, tiny_folder, channels, capsys):
    """Train in this process, with no group."""

    def run(environment=None, **options):
        folder = tmp_path_factory.mktemp("run")
        capsys.readouterr()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("signal.signal", lambda *_: None)  # SIGTERM must still end the tests
            for name, value in {**channels, **host_folders(folder), **(environment or {})}.items():
                patch.setenv(name, str(value))
            script.train(flags(**{"model": tiny_folder, "use_cpu": True, **options}), folder / "scratch")
        return Run(folder, [capsys.readouterr().out])

    return run


def test_two_hosts_of_two_workers_reach_the_weights_of_one_process(train, tiny_folder, channels, tmp_path):
    alone = train(per_device_train_batch_size=16, **SGD)
    arguments = flags(model=tiny_folder, per_device_train_batch_size=2, gradient_accumulation_steps=2, **SGD)
    group = run_workers(tmp_path, arguments, channels, hosts=2, workers=2)

    assert_same_weights(group, alone, 1e-5)
    assert {**group.metrics, "train_runtime": 0} == pytest.approx({**alone.metrics, "train_runtime": 0}, abs=1e-4)
    assert group.metrics["fast_path"] is True
    assert group.metrics["eval_loss"] < group.metrics["eval_loss_before"] - 0.1
    assert group.outputs[1:] == ["", "", ""]
    assert not list(tmp_path.glob("host-1/**/*.*"))
    ours = r"\[[#-]{20}] \d+/8 steps loss=\d+\.\d{4}|metric \w+=[-+0-9.eE]+|(Fast path on|Read|Training for)\b.*"
    assert [line for line in group.outputs[0].splitlines() if not re.fullmatch(ours, line)] == []


@pytest.mark.parametrize(
    ("environment", "options", "reason"),
    [({}, {"fast_path": "off"}, "--fast_path is off"), ({"SM_LAUNCH_STATIC_SHAPES": 1}, {}, "fixed shapes")],
)
def test_the_stock_path_reaches_the_fast_paths_weights(train, environment, options, reason):
    fast, stock = train(fast_path="on", **SGD), train(environment, **options, **SGD)
    assert_same_weights(fast, stock, 1e-5)
    assert (fast.metrics["fast_path"], stock.metrics["fast_path"]) == (True, False)
    assert reason in stock.outputs[0]


def test_a_step_is_the_stock_models_own_loss_and_gradient(train, tiny_folder, tokenizer, channels):
    run = train(**{**SGD, "num_train_epochs": 1}, per_device_train_batch_size=17, gradient_accumulation_steps=3)

    def whole(channel):
        corpus, _ = tokenize(read_lines(channels[channel]), tokenizer, 128)
        batch = Batches(MaskedExamples(corpus, tokenizer, 0.15, seed=42))[Share(range(len(corpus)))]
        del batch["loss_scale"]
        return batch

    model = AutoModelForMaskedLM.from_pretrained(tiny_folder)
    validation = whole("SM_CHANNEL_VALIDATION")
    assert run.metrics["eval_loss_before"] == pytest.approx(model(**validation).loss.item(), abs=1e-5)
    loss = model(**whole("SM_CHANNEL_TRAIN")).loss
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert run.metrics["train_loss"] == pytest.approx(loss.item(), abs=1e-4)
    torch.testing.assert_close(run.weights, dict(model.named_parameters()), rtol=0, atol=1e-6)
    labelled = validation["labels"] != IGNORED
    logits, labels = model(**validation).logits[labelled], validation["labels"][labelled]
    assert run.metrics["eval_loss"] == pytest.approx(F.cross_entropy(logits, labels).item(), abs=1e-5)
    assert run.metrics["eval_accuracy"] == pytest.approx((logits.argmax(1) == labels).float().mean().item())


def test_it_leaves_a_stock_model_and_its_metrics(train):
    run = train({"SM_CHANNEL_VALIDATION": ""}, max_steps=6, eval_steps=4, max_seq_length=16, fp16="true")
    files = {file.name for file in run.model_dir.iterdir()}
    assert files == {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
    assert len(pipeline("fill-mask", str(run.model_dir))("the [MASK] sat")) == 5
    assert not list(run.folder.glob("host-0/checkpoints/*"))

    output = run.outputs[0]
    printed = dict(re.findall(r"^metric (\w+)=([-+0-9.eE]+)$", output, re.MULTILINE))
    assert {name: float(value) for name, value in printed.items()} == pytest.approx(
        {name: float(value) for name, value in run.metrics.items()}, abs=1e-4
    )
    assert (run.metrics["train_examples"], run.metrics["global_step"]) == (48, 6)
    assert output.index("metric eval_loss=") < output.index("[####################] 6/6 steps loss=")
    assert "3 examples are held out" in output
    assert "fp16 turned off" in output
    assert re.search(r"Read 51 examples from the train channel; [1-9]\d cut to 16 tokens", output)


@pytest.mark.parametrize("fast_path", ["on", "off"])
def test_steps_with_no_labelled_token_add_nothing(train, fast_path):
    run = train(fast_path=fast_path, mlm_probability=1e-9, num_train_epochs=1, logging_steps=1)
    assert all(weight.isfinite().all() for weight in run.weights.values())
    assert 0 < run.metrics["train_loss"] < 1  # one step of seven has a label, at a loss near 5


def test_a_spot_job_resumes_to_the_same_bits_on_hosts_that_share_no_disk(channels, tmp_path):
    model = make_tiny_model(tmp_path / "tiny", dropout=0.1)
    arguments = flags(
        model=model, max_steps=12, per_device_train_batch_size=3, gradient_accumulation_steps=2, save_total_limit=20
    )
    environment = {**channels, "SM_LAUNCH_SPOT": 1}
    unbroken = run_workers(tmp_path / "unbroken", arguments, environment, hosts=2)
    # The second host was cut off one checkpoint sooner than the first, within the second epoch.
    for host, steps in enumerate([(6, 8), (6,)]):
        for step in steps:
            sync(unbroken.folder, host, step, tmp_path / "resumed")
    resumed = run_workers(tmp_path / "resumed", arguments, environment, hosts=2)

    assert "checkpoint-8 cannot be used: it lacks rng_state_1.pth" in resumed.outputs[0]
    assert "resuming from checkpoint-6" in resumed.outputs[0]
    assert_same_weights(resumed, unbroken, 0)
    assert resumed.metrics["train_loss"] == unbroken.metrics["train_loss"]


def test_a_spot_job_reclaimed_after_its_last_step_takes_no_extra_step(train):
    first = train({"SM_LAUNCH_SPOT": 1}, max_steps=3)
    again = train({"SM_LAUNCH_SPOT": 1, "SM_LAUNCH_CHECKPOINT_DIR": first.folder / "host-0/checkpoints"}, max_steps=3)
    assert again.metrics["global_step"] == 3
    assert_same_weights(again, first, 0)


def test_the_best_model_is_the_one_saved(train):
    # Asked for the highest loss, the best is the first evaluation's, which no final model would match by chance.
    run = train(**SGD, load_best_model_at_end=True, eval_steps=2, greater_is_better=True)
    *during, final = re.findall(r"metric eval_loss=(\S+)", run.outputs[0])
    assert final == max(during) != during[-1]


def test_recomputing_activations_and_loader_workers_change_nothing(train, tmp_path):
    model = make_tiny_model(tmp_path, dropout=0.1)
    plain = train(model=model, **SGD)
    assert_same_weights(train(model=model, gradient_checkpointing=True, dataloader_num_workers=1, **SGD), plain, 1e-6)


def test_the_model_channel_wins_and_may_hold_an_archive(train, tiny_folder, tmp_path):
    with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as archive:
        archive.add(tiny_folder, ".")
    packed = train({"SM_CHANNEL_MODEL": tmp_path}, model="/no/such/folder", max_steps=1)
    assert_same_weights(packed, train(max_steps=1), 0)
    assert AutoTokenizer.from_pretrained(packed.model_dir).mask_token == "[MASK]"


def test_a_diverged_run_fails_with_strict_metrics_and_no_model(train, tmp_path):
    with pytest.raises(UsageError, match="Lower --learning_rate"):
        train(host_folders(tmp_path), **{**SGD, "learning_rate": 1e30})
    text = (tmp_path / "host-0/output/metrics.json").read_text()
    assert json.loads(text, parse_constant=pytest.fail)["eval_loss"] is None
    assert not (tmp_path / "host-0/model").exists()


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
    ],
)
def test_a_mistake_gets_one_line_with_its_fix(train, environment, options, message):
    with pytest.raises((UsageError, DataError), match=message) as raised:
        train(environment, **options)
    assert "\n" not in str(raised.value)


def test_an_older_transformers_is_refused(tmp_path):
    (tmp_path / "transformers.py").write_text('__version__ = "4.17.0"\n')
    done = subprocess.run([sys.executable, "-m", script.__name__], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "needs Transformers 4.21.1 or later, and this is 4.17.0" in done.stderr.splitlines()[-1]
