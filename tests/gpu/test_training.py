"""The built-in trainer on a GPU, which `make bench-gpu` runs. Without one, the same jobs run on the CPU."""

import importlib.util
import json
import random
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from transformers.trainer_callback import CallbackHandler

from benchmarks import gpu_jobs
from sm_launch.entry_points.hf.kernels import flash

ON_GPU = torch.cuda.is_available()
needs_a_gpu = pytest.mark.skipif(not ON_GPU, reason="there is no GPU")
SIZES = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
SIZES |= {"vocab_size": 256, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
SHARED_KEYS = {"num_key_value_heads": 2, "head_dim": 64}
FAMILIES = {
    "llama": {**SHARED_KEYS, "tie_word_embeddings": True},
    "qwen2": SHARED_KEYS,
    "qwen3": SHARED_KEYS,
    "mistral": {**SHARED_KEYS, "sliding_window": 8},
    "gemma2": {**SHARED_KEYS, "sliding_window": 8, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    "gemma3_text": {**SHARED_KEYS, "sliding_window": 8},
    "phi3": {},
    "gpt_neox": {},
    # Each token goes to both experts, so that rounding cannot change its route.
    "mixtral": {**SHARED_KEYS, "num_local_experts": 2},
}
LORA = {"lora_r": 8, "lora_alpha": 16, "lora_dropout": 0}
draw = random.Random(0)
EXAMPLES = [[draw.choices(list(gpu_jobs.LETTERS), k=draw.randint(3, 30)) for _ in range(2)] for _ in range(8)]


def train(family, folder, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder / "start")
    gpu_jobs.write_tokenizer(folder / "start")
    gpu_jobs.train_ours(EXAMPLES, {"fast_path": "on", **options}, folder)
    return json.loads((folder / "output" / "metrics.json").read_text())


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in FAMILIES),
        ("qwen3", LORA),
        ("llama", {"gradient_checkpointing": True, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 4}),
        ("llama", {"fast_path": "off"}),
    ],
)
def test_a_step_has_the_loss_and_gradients_of_the_stock_model_in_fp32(family, options, tmp_path, monkeypatch):
    weights, found = {}, {}

    def on_pre_optimizer_step(handler, args, state, control):
        for name, weight in handler.model.named_parameters():
            weights[name] = weight.detach().to("cpu", torch.float32, copy=True)
            if weight.grad is not None:
                found[name] = weight.grad.to_dense().to("cpu", torch.float32, copy=True)
        return control

    monkeypatch.setattr(CallbackHandler, "on_pre_optimizer_step", on_pre_optimizer_step)
    metrics = train(family, tmp_path, max_steps=1, max_grad_norm=0, **options)

    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "start", attn_implementation="eager").float()
    if "lora_r" in options:
        peft.inject_adapter_in_model(peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"), stock)
    assert not stock.load_state_dict(weights, strict=False).unexpected_keys
    loss, labelled = 0, sum(len(answer) for _, answer in EXAMPLES)
    for question, answer in EXAMPLES:
        logits = stock(torch.tensor([question + answer[:-1]])).logits[0, len(question) - 1 :]
        loss += torch.nn.functional.cross_entropy(logits, torch.tensor([*answer[:-1], 1]), reduction="sum") / labelled
    loss.backward()
    expected = {name: weight.grad for name, weight in stock.named_parameters() if weight.requires_grad}
    assert metrics["train_loss"] == pytest.approx(loss.item(), rel=0.01)
    assert found.keys() == expected.keys()
    # Some gradients are zero but for rounding, such as those of the keys' bias.
    floor = 1e-3 * max(each.norm() for each in expected.values())
    errors = {name: float((found[name] - each).norm() / (each.norm() + floor)) for name, each in expected.items()}
    assert {name: error for name, error in errors.items() if not error < (0.08 if ON_GPU else 1e-3)} == {}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fp16": True},
        pytest.param({"use_liger_kernel": True}, marks=needs_a_gpu),
        LORA,
        pytest.param(
            {**LORA, "quantization": "4bit"},
            marks=pytest.mark.skipif(not importlib.util.find_spec("bitsandbytes"), reason="bitsandbytes is missing"),
        ),
    ],
)
def test_a_job_learns_and_saves_its_model(options, tmp_path):
    metrics = train("llama", tmp_path, max_steps=12, learning_rate=2e-3, **options)
    assert metrics["eval_loss"] < metrics["eval_loss_before"] - 0.3
    assert (tmp_path / "model" / "model.safetensors").is_file()


@needs_a_gpu
@pytest.mark.parametrize("name", gpu_jobs.JOBS)
def test_every_kernel_is_in_use_and_a_step_never_waits_for_the_gpu(name, capsys):
    job = gpu_jobs.JOBS[name]
    job = replace(job, sizes=(job.sizes[0], 2, *job.sizes[2:]))
    try:
        gpu_jobs.train(gpu_jobs.OURS, job, 4, "cuda", lambda done: torch.cuda.set_sync_debug_mode(2 * (done > 1)))
    finally:
        torch.cuda.set_sync_debug_mode(0)
    log = capsys.readouterr().out
    assert "Kernels checked" in log
    assert "Kernels left out" not in log


@needs_a_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_model_with_dropout_gets_flash_attention(dtype):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("flash attention needs a later GPU")
    kernel, remark = flash.choose(torch.device("cuda"), dtype, 64, flash.Needs(dropout=True))
    assert kernel, remark
