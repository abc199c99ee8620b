"""Every task and family on two real workers, against one process on the stock path."""

import re

import pytest

from sm_launch.entry_points.hf.model.families import ENCODERS
from sm_launch.entry_points.shared.tasks import TASKS
from tests.entry_points.hf.running import SGD, Materials, assert_same_weights, flags, run_cases, run_workers, sync

PAIRS = [
    (task.name, name)
    for task in TASKS.values()
    for name in (*ENCODERS, "gpt2", "opt", "llama")
    if (task.head != "vocabulary" or task.generates != (name in ENCODERS)) and (task.head, name) != ("token", "opt")
    if not task.regresses or name in ("bert", "llama")
]
PAIRS += [
    ("sft", name) for name in ("qwen2", "qwen3", "mistral", "gemma2", "gemma3_text", "phi3", "gpt_neox", "mixtral")
]
PAIRS += [("classification", "qwen3"), ("token-classification", "gemma2")]
EPOCH = {**SGD, "num_train_epochs": 1, "report_to": "none"}
SPLIT = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "per_device_eval_batch_size": 3}


@pytest.fixture(scope="module")
def materials(tmp_path_factory):
    return Materials(tmp_path_factory.mktemp("materials"))


@pytest.fixture(scope="module")
def alone(materials, tmp_path_factory):
    stock = {**EPOCH, "fast_path": "off", "per_device_train_batch_size": 8, "per_device_eval_batch_size": 13}
    return run_cases(tmp_path_factory.mktemp("alone"), {"-".join(p): materials.case(*p, **stock) for p in PAIRS})


@pytest.fixture(scope="module")
def pair(materials, tmp_path_factory):
    cases = {
        "-".join(names): materials.case(*names, **EPOCH, **SPLIT, fast_path="on", gradient_checkpointing=at % 2 == 0)
        for at, names in enumerate(PAIRS)
    }
    falling = {**SGD, **SPLIT, "num_train_epochs": 4, "eval_steps": 1}
    cases["stops"] = materials.case("causal-lm", **falling, early_stopping_patience=2, greater_is_better=True)
    cases["diverges"] = materials.case("causal-lm", **{**SGD, **SPLIT, "learning_rate": 1e30})
    cases["unbroken"] = materials.case("classification", dropout=0.1, **SPLIT, max_steps=6, save_steps=4)
    cases["resumed"] = {**cases["unbroken"], "resumes": ("unbroken", 4)}
    return run_cases(tmp_path_factory.mktemp("pair"), cases, hosts=2)


@pytest.mark.parametrize("name", ["-".join(pair) for pair in PAIRS])
def test_two_workers_reach_the_weights_and_metrics_of_one_process(alone, pair, name):
    run = pair[name]
    assert run.metrics["eval_loss"] != pytest.approx(run.metrics["eval_loss_before"], abs=1e-3)
    assert_same_weights(run, alone[name], 1e-5)
    assert run.results == pytest.approx(alone[name].results, abs=1e-4)
    assert run.exchanges == run.metrics["global_step"] == 3


def test_both_workers_stop_early_and_get_the_best_model(pair):
    first, _, last, kept = pair["stops"].printed("eval_loss")
    assert kept == first > last
    assert pair["stops"].metrics["stopped_early"] == 3


def test_both_workers_fail_at_the_step_that_diverged(pair):
    run = pair["diverges"]
    assert run.outputs[1].startswith("error: the loss became nan at step 2.")
    assert run.outputs[0].endswith(run.outputs[1])
    assert run.metrics["diverged"] == 2
    assert run.metrics["eval_loss"] == run.metrics["eval_loss_before"]


def test_two_workers_resume_to_the_same_bits(pair):
    assert "resuming from checkpoint-4" in pair["resumed"].outputs[0]
    assert_same_weights(pair["resumed"], pair["unbroken"], 0)


def test_two_hosts_of_two_workers_speak_once_and_tokenise_once_a_host(materials, alone, tmp_path):
    words = flags(**materials.case("mlm", **EPOCH, per_device_train_batch_size=2)["options"])
    group = run_workers(tmp_path, words, materials.channels("mlm"), hosts=2, workers=2)
    assert_same_weights(group, alone["mlm-distilbert"], 1e-5)
    assert group.outputs[1:] == ["", "", ""]
    assert not list(tmp_path.glob("host-1/**/*.*"))
    assert [len(list(tmp_path.glob(f"cache-{host}/*/tokens.bin"))) for host in range(2)] == [2, 2]  # one a channel
    ours = r"\[[#-]{20}] \d/3 steps loss=\d+\.\d{4}( \(.+ left\))?|metric \w+=[-+0-9.eE]+"
    ours += r"|(Fast path on|Read|Took|An example|Training for|Verified)\b.*"
    assert [line for line in group.outputs[0].splitlines() if not re.fullmatch(ours, line)] == []


def test_a_spot_job_resumes_from_what_every_host_had_saved(materials, tmp_path):
    job = materials.case("mlm", dropout=0.1, **SPLIT, max_steps=12, save_total_limit=20)
    words, environment = flags(**job["options"]), {**job["environment"], "SM_LAUNCH_SPOT": 1}
    unbroken = run_workers(tmp_path / "unbroken", words, environment, hosts=2)
    # The second host was cut off one checkpoint sooner than the first, within the second epoch.
    for host, steps in enumerate([(4, 6), (4,)]):
        for step in steps:
            sync(unbroken.folder, host, step, tmp_path / "resumed")
    resumed = run_workers(tmp_path / "resumed", words, environment, hosts=2)

    assert "checkpoint-6 cannot be used: it lacks rng_state_1.pth" in resumed.outputs[0]
    assert "resuming from checkpoint-4" in resumed.outputs[0]
    assert_same_weights(resumed, unbroken, 0)
    assert resumed.metrics["train_loss"] == unbroken.metrics["train_loss"]
