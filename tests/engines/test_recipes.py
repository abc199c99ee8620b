"""LoRA and pre-training in real workers: two on the fast path against one process on the stock path."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

from sm_launch.entry_points.hf.model.families import ENCODERS, INNER_SIZES
from tests.entry_points.hf.running import SGD, Materials, assert_same_weights, run_cases

SIZES = {"num_layers": 3, "hidden_size": 24, "num_heads": 3, "inner_size": 40, "max_seq_length": 12}
QUIET = {"report_to": "none"}
LORA = {**SGD, "lora_r": 2, "learning_rate": 0.5}
PRETRAINING = {"from_scratch": True, **SIZES, "optim": "lamb", "learning_rate": 0.02, "weight_decay": 0.01}
PRETRAINING.update(min_lr_ratio=0.1, warmup_tokens=150, max_tokens=900, freeze_below=1, logging_steps=1)
SCRATCH = {"from_scratch": True, **SIZES, **SGD}
COMPARED = {
    "lora-opt": ("sft", "opt", LORA),
    "lora-llama": ("sft", "llama", {**LORA, "lora_target_modules": "q_proj,v_proj", "freeze_below": 1}),
    "lora-gemma2": ("sft", "gemma2", LORA),
    "lora-gpt2": ("causal-lm", "gpt2", LORA),
    "lora-bert": ("classification", "bert", LORA),
    "scratch-llama": ("causal-lm", "llama", SCRATCH),
}


@pytest.fixture(scope="module")
def materials(tmp_path_factory):
    return Materials(tmp_path_factory.mktemp("materials"))


def compared(materials, **shared):
    return {name: materials.case(*kind, **options, **QUIET, **shared) for name, (*kind, options) in COMPARED.items()}


@pytest.fixture(scope="module")
def alone(materials, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    reentrant = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": '{"use_reentrant": true}'}
    cases = compared(materials, fast_path="off", per_device_train_batch_size=8, **reentrant)
    for name, (task, family, _) in COMPARED.items():
        model = folder / name / "host-0" / "model"
        cases[f"{name}-again"] = materials.case(task, family, **QUIET, model=model, max_steps=1)
    del cases["scratch-llama-again"]
    for name in INNER_SIZES:
        task = "mlm" if name in ENCODERS else "causal-lm"
        cases[name] = materials.case(task, name, **SCRATCH, **QUIET, max_steps=2, fast_path="on")
    cases["best"] = materials.case(
        "sft", **LORA, **QUIET, eval_steps=1, load_best_model_at_end=True, greater_is_better=True
    )
    cases["diverges"] = materials.case("sft", **{**LORA, "learning_rate": 1e30}, **QUIET)
    weightless = folder / "configuration"
    transformers.AutoConfig.from_pretrained(materials.model("causal-lm")).save_pretrained(weightless)
    transformers.AutoTokenizer.from_pretrained(materials.model("causal-lm")).save_pretrained(weightless)
    cases["weightless"] = materials.case("causal-lm", model=weightless, **PRETRAINING, **QUIET)
    trained = folder / "weightless" / "host-0" / "model"
    cases["continued"] = materials.case("causal-lm", **PRETRAINING, **QUIET, max_steps=2, checkpoint=trained)
    return run_cases(folder, cases)


@pytest.fixture(scope="module")
def pair(materials, tmp_path_factory):
    split = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    cases = compared(materials, fast_path="on", gradient_checkpointing=True, **split)
    cases["lora"] = materials.case("sft", lora_r=2, lora_dropout=0.1, max_steps=6, save_steps=4, **split, **QUIET)
    cases["lamb"] = materials.case("causal-lm", **PRETRAINING, save_steps=4, **split, **QUIET)
    cases.update({f"{name}-resumed": {**cases[name], "resumes": (name, 4)} for name in ("lora", "lamb")})
    return run_cases(tmp_path_factory.mktemp("pair"), cases, hosts=2)


@pytest.mark.parametrize("name", COMPARED)
def test_two_workers_on_the_fast_path_reach_the_weights_of_one_on_the_stock_path(alone, pair, name):
    assert pair[name].metrics["eval_loss"] != pytest.approx(pair[name].metrics["eval_loss_before"], abs=1e-3)
    assert_same_weights(pair[name], alone[name], 2e-5)
    assert pair[name].outputs[0].count("\nVerified ") == 1


@pytest.mark.parametrize("name", [name for name in COMPARED if name.startswith("lora")])
def test_the_merged_model_has_the_adapted_models_loss_and_differs_only_where_it_trained(alone, materials, name):
    assert alone[f"{name}-again"].metrics["eval_loss_before"] == pytest.approx(alone[name].metrics["eval_loss"], 1e-5)
    start, end = load_file(materials.model(*COMPARED[name][:2]) / "model.safetensors"), alone[name].weights
    assert set(start) == set(end)
    trained = {
        "lora-opt": r".*layers\.\d\.(self_attn\.\w+_proj|fc\d)\.weight",
        "lora-llama": r".*layers\.1\.self_attn\.[qv]_proj\.weight",
        "lora-gemma2": r".*_proj\.weight",
        "lora-gpt2": r".*\.c_\w+\.weight",
        "lora-bert": r".*layer\.\d\..*(query|key|value|dense)\.weight|classifier\..*",
    }[name]
    changed = {key for key in start if not torch.equal(start[key], end[key])}
    assert changed == {key for key in start if re.fullmatch(trained, key)}


@pytest.mark.parametrize("name", ["lora", "lamb"])
def test_a_resumed_run_reaches_the_same_bits(pair, name):
    assert "resuming from checkpoint-4" in pair[f"{name}-resumed"].outputs[0]
    assert_same_weights(pair[f"{name}-resumed"], pair[name], 0)


def test_adapters_go_back_to_the_best_step_and_to_the_start(alone):
    *steps, kept = alone["best"].printed("eval_loss")
    assert kept == max(steps) != steps[-1]
    assert alone["diverges"].metrics["eval_loss"] == alone["diverges"].metrics["eval_loss_before"]
    assert "Verified" in alone["diverges"].outputs[0]


@pytest.mark.parametrize("name", INNER_SIZES)
def test_each_family_trains_from_scratch_in_the_sizes_given(alone, name):
    config = transformers.AutoConfig.from_pretrained(alone[name].model_dir)
    inner = getattr(config, INNER_SIZES[name])
    assert (config.num_hidden_layers, config.hidden_size, config.num_attention_heads, inner) == (3, 24, 3, 40)
    assert alone[name].metrics["eval_loss"] != alone[name].metrics["eval_loss_before"]


def test_pretraining_needs_no_weights_and_ends_at_its_tokens(alone):
    run = alone["weightless"]
    config = json.loads((run.model_dir / "config.json").read_text())
    assert [config[f"n_{name}"] for name in ("layer", "embd", "head", "inner", "positions")] == [3, 24, 3, 40, 12]
    tokens = int(re.search(r"A step has (\d+) tokens", run.outputs[0])[1])
    assert run.metrics["global_step"] == pytest.approx(900 / tokens + 0.5, abs=0.6)
    assert run.metrics["eval_loss"] < run.metrics["eval_loss_before"] - 0.05
    layer = "transformer.h.{}.ln_1.weight"
    assert [bool((run.weights[layer.format(at)] == 1).all()) for at in range(3)] == [True, False, False]
    assert alone["continued"].metrics["eval_loss_before"] == pytest.approx(run.metrics["eval_loss"])
    assert alone["continued"].metrics["global_step"] == 2


def test_the_rate_rises_and_then_falls_towards_its_floor(pair):
    (last,) = pair["lamb"].folder.glob(f"host-0/checkpoints/checkpoint-{pair['lamb'].metrics['global_step']}")
    assert torch.load(last / "scheduler.pt")["_last_lr"][0] == pytest.approx(0.002)
    assert "trust_ratio" in torch.load(last / "optimizer.pt")["state"][0]
    history = json.loads((last / "trainer_state.json").read_text())["log_history"]
    rates = [entry["learning_rate"] for entry in history if "learning_rate" in entry]
    assert rates[:3] == pytest.approx([0, 0.01, 0.02])
