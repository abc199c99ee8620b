"""The types that weights are trained and saved in. A GPU's 16 bits are stood in for by the CPU's autocast."""

import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from sm_launch.entry_points import inference
from sm_launch.entry_points.hf.model import adapters, precision, pretrained, starting_model
from sm_launch.entry_points.hf.options import extra_packages
from sm_launch.entry_points.hf.options.parsing import Options
from sm_launch.entry_points.hf.usage_error import UsageError
from sm_launch.entry_points.shared.tasks import TASKS
from tests.entry_points.hf.running import assert_same_weights

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
CPU = torch.device("cpu")
SHORT = {"task": "sft", "max_steps": 4, "learning_rate": 0.01}
QLORA = {**SHORT, "lora_r": 2, "quantization": "4bit"}


@pytest.fixture
def stored(materials, tmp_path):
    def store(dtype, family="llama"):
        folder = shutil.copytree(materials.model("sft", family), tmp_path / "stored")
        AutoModelForCausalLM.from_pretrained(materials.model("sft", family)).to(dtype).save_pretrained(folder)
        return folder

    return store


def start_from(folder, **options):
    return starting_model.build(pretrained.open_source(str(folder), TASKS["sft"]), Options(**options), TASKS["sft"], [])


def is_mapped(weight):
    if sys.platform != "linux":
        pytest.skip("only Linux lists the mappings of a process")
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if ".safetensors" in line or "sm-launch-weight" in line]
    return any(int(start, 16) <= weight.data_ptr() < int(end, 16) for start, end in spans)


def test_a_loaded_model_is_only_mapped_from_its_file(stored):
    assert all(weight.dtype == BF16 and is_mapped(weight) for weight in start_from(stored(BF16)).model.parameters())


def test_starting_weights_bring_their_own_precision(stored, materials):
    start = start_from(stored(BF16), checkpoint=str(materials.model("sft", "llama")))
    assert {start.types[name] for name, _ in start.model.named_parameters()} == {FP32}


@pytest.mark.parametrize(
    ("options", "half", "types"),
    [
        ({"lora_r": 2}, BF16, [BF16, BF16, BF16]),
        ({"lora_r": 2}, FP16, [FP32, FP32, FP16]),
        ({"lora_r": 2}, None, [FP32, FP32, FP32]),
        ({"freeze_below": 1}, BF16, [FP32, FP32, BF16]),
        ({}, BF16, [FP32, FP32, FP32]),
    ],
)
def test_only_frozen_weights_are_held_in_16_bits(stored, options, half, types):
    model = start_from(stored(BF16), **options).model
    precision.place(model, CPU, half)
    layer = model.model.layers[0]
    assert [part.weight.dtype for part in (model.model.embed_tokens, layer.input_layernorm, layer.mlp.up_proj)] == types
    assert {weight.dtype for weight in model.parameters() if weight.requires_grad} == {FP32}


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_rounding_keeps_a_change_that_is_smaller_than_a_step(dtype):
    weights = (1 + torch.rand(1100, 1000)).to(dtype)
    change = torch.finfo(dtype).eps / 8
    assert torch.equal((weights.float() + change).to(dtype), weights)
    for sign in (1, -1):
        moved = precision.rounded(sign * (weights.float() + change), dtype).float() - sign * weights.float()
        assert moved.mean().item() == pytest.approx(sign * change, rel=0.02)
        assert moved.abs().max() <= 2 * torch.finfo(dtype).eps
    assert torch.equal(precision.rounded(weights.float(), dtype), weights)


def test_weights_go_to_disk_when_the_host_is_short_of_memory(monkeypatch):
    weight = torch.randn(1100, 1000).to(BF16)
    monkeypatch.setattr(precision, "_available_bytes", lambda: 0)
    kept = precision.on_host(weight)
    assert is_mapped(kept)
    assert torch.equal(kept, weight)


def test_a_model_is_saved_as_it_came_and_served_in_fp32_on_a_cpu(train, stored):
    run = train(**SHORT, model=stored(BF16))
    assert {weight.dtype for weight in run.weights.values()} == {BF16}
    assert AutoModelForCausalLM.from_pretrained(run.model_dir).dtype == BF16
    assert inference.model_fn(str(run.model_dir)).model.dtype == FP32
    again = train(**{**SHORT, "max_steps": 1}, model=run.model_dir)
    assert again.metrics["eval_loss_before"] == pytest.approx(run.metrics["eval_loss"], abs=0.01)


def test_a_base_that_trains_in_bf16_is_saved_with_all_its_bits_and_resumes_exactly(train, stored, monkeypatch):
    monkeypatch.setattr("sm_launch.entry_points.hf.options.trainer_arguments.PRECISIONS", ())
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")  # Some releases set it, and no later test may find it.
    folder = stored(FP16)
    options = {**SHORT, "model": folder, "bf16": True, "fast_path": "off", "lora_r": 2, "lora_target_modules": "v_proj"}
    run = train(**options, save_steps=2)
    assert run.metrics["eval_loss"] < run.metrics["eval_loss_before"]
    for name, weight in AutoModelForCausalLM.from_pretrained(folder).state_dict().items():
        assert run.weights[name].dtype == FP16
        assert torch.equal(run.weights[name], weight) == ("v_proj" not in name), name
    resumed = train(**options, resume_from_checkpoint=run.folder / "host-0/checkpoints/checkpoint-2")
    assert_same_weights(resumed, run, 0)


def test_qlora_trains_resumes_and_merges_into_the_original_weights(train, stored):
    options = {**QLORA, "model": stored(FP32, "gpt2"), "gradient_checkpointing": True}
    run = train(**options, save_steps=2)
    assert "frozen weights are held in 4 bits" in run.outputs[0]
    assert run.metrics["eval_loss"] < run.metrics["eval_loss_before"] - 0.01
    checkpoint = run.folder / "host-0/checkpoints/checkpoint-2"
    assert_same_weights(train(**options, resume_from_checkpoint=checkpoint), run, 0)
    part, trained = "transformer.h.1.mlp.c_fc", load_file(checkpoint.with_name("checkpoint-4") / "trained.safetensors")
    change = 2 * trained[f"{part}.lora_B.default.weight"] @ trained[f"{part}.lora_A.default.weight"]
    original = load_file(options["model"] / "model.safetensors")[f"{part}.weight"]
    torch.testing.assert_close(run.weights[f"{part}.weight"], original + change.T)
    assert inference.predict_fn({"inputs": "the cat"}, inference.model_fn(str(run.model_dir)))
    train(**{**options, "quantization": None}, resume_from_checkpoint=checkpoint, fails="--quantization was 4bit")


def test_a_quantised_run_that_diverges_keeps_its_start(train):
    run = train(**{**QLORA, "learning_rate": 1e30}, optim="sgd", max_grad_norm=0, fails="starting model was kept")
    assert run.metrics["eval_loss"] == pytest.approx(run.metrics["eval_loss_before"])


def test_packed_weights_take_an_eighth_of_fp32_and_compute_nearly_the_same(stored):
    model = start_from(stored(FP32), lora_r=2).model
    part, rows = model.model.layers[0].mlp.up_proj, torch.randn(20, 16)
    size, exact = part.weight.nbytes, part(rows)
    precision.quantize(model, CPU, BF16)
    assert part.weight.nbytes == size / 8
    assert (part(rows) - exact).norm() < 0.15 * exact.norm()


def test_quantization_is_refused_where_it_cannot_work(train, stored):
    train(**SHORT, quantization="4bit", fails="needs adapters")
    train(**SHORT, lora_r=2, quantization="8bit", fails="takes 4bit")
    assert "bitsandbytes==0.49.2" in extra_packages.requirements(QLORA, "2.9.0")
    assert "needs torch 2.3" in extra_packages.quantization_obstacle("2.0.0")
    folder = stored(BF16)
    model = start_from(folder, lora_r=2).model
    adapters.layers_of(model)[1][0].experts = torch.nn.Parameter(torch.zeros(8, 32, 32), requires_grad=False)
    with pytest.raises(UsageError, match="they hold only"):
        precision.quantize(model, CPU, None)
    model.config.quantization_config = {"quant_method": "gptq"}
    model.config.save_pretrained(folder)
    train(**QLORA, model=folder, fails=r"quantised already \(gptq\)")
