import json
import re

import pytest

from sm_launch.catalog.model_shapes import shape_by_name, shape_of
from sm_launch.planning.memory_estimate import Step, estimate
from sm_launch.planning.workload import GivenOptions, model_shape
from tests.support import write

T4, V100, A10G = "ml.g4dn.xlarge", "ml.p3.2xlarge", "ml.g5.xlarge"
IN_S3 = {"train": "s3://bucket/data"}


@pytest.fixture
def found(check):
    return lambda name, *words, **keys: [each for each in check(*words, **keys) if each.check == name]


@pytest.mark.parametrize(
    "options",
    [
        {"bf16": True},
        {"use-bf16": "1"},
        {"mixed_precision": "bf16"},
        {"precision": "bf16-mixed"},
        {"dtype": "bfloat16"},
    ],
)
def test_bf16_by_option_needs_a_newer_gpu(found, options):
    for instance in (T4, V100):
        assert [each.severity for each in found("bf16", "pass", instance=instance, hyperparameters=options)] == [
            "error"
        ]
    assert not found("bf16", "pass", instance=A10G, hyperparameters=options)


def test_options_that_ask_for_no_bf16_pass(found):
    options = {"bf16": False, "no_bf16": True, "name": "bf16", "save_dtype": "bf16", "precision": "fp16", "tf32": True}
    assert not found("bf16", "pass", instance=T4, hyperparameters=options)
    assert found("bf16", task="mlm", data=IN_S3, instance=T4, hyperparameters={"tf32": True})


@pytest.mark.parametrize(
    ("script", "severity"),
    [
        ("def main():\n  TrainingArguments('out', bf16=True)\nmain()", "error"),
        ("TrainingArguments('out', tf32=True)", "error"),
        ("def unused():\n  TrainingArguments('out', bf16=True)", "warning"),
        ("TrainingArguments('out', bf16=torch.cuda.is_bf16_supported())", None),
        ("if ampere:\n  TrainingArguments('out', bf16=True)", None),
    ],
)
def test_bf16_written_in_the_script(found, script, severity):
    script = f"from transformers import TrainingArguments\n{script}\n"
    assert [each.severity for each in found("bf16", script, instance=T4)] == [severity] * bool(severity)
    assert not found("bf16", script, instance=A10G)


def test_a_model_whose_state_is_too_large_gets_an_instance_that_holds_it(found):
    job = {"task": "causal-lm", "model": "gpt2-xl", "data": IN_S3}
    (finding,) = found("gpu-memory", instance=T4, **job)
    assert finding.severity == "warning"
    assert not found("gpu-memory", instance=re.search(r"ml\.\S+", finding.fix)[0], **job)
    assert not found("gpu-memory", instance=T4, hyperparameters={"optim": "adafactor"}, **job)
    assert found("gpu-memory", instance=A10G, **{**job, "model": "meta-llama/Llama-2-7b-hf"})


def test_a_batch_is_as_large_as_its_examples_are_long(found, tmp_path):
    def job(words, batch, **keys):
        data = write(tmp_path / f"{words}.txt", f"{'word ' * words}\n" * 300)
        options = {"per_device_train_batch_size": batch, "max_seq_length": 512}
        keys.update(task="mlm", model="bert-large-uncased", data={"train": str(data)}, hyperparameters=options)
        return found("gpu-memory", instance=T4, **keys)

    (finding,) = job(600, 128)
    assert "128 examples of 512 tokens" in finding.message
    assert not job(600, re.search(r"batch_size=(\d+)", finding.fix)[1])
    assert not job(12, 128)
    # The compiler pads to the longest example, and not to max_seq_length.
    assert not job(12, 128, smtc=True)


def test_long_examples_count_wherever_they_are_and_on_every_type(found, tmp_path):
    data = write(tmp_path / "text.txt", "short\n" * 300 + f"{'字' * 600}\n" * 300)
    options = {"per_device_train_batch_size": 32, "max_seq_length": 512}
    keys = {"task": "mlm", "model": "bert-large-uncased", "data": {"train": str(data)}, "hyperparameters": options}
    (finding,) = found("gpu-memory", instance=f"p5.4xlarge,{T4}", **keys)
    assert "32 examples of 512 tokens" in finding.message and T4 in finding.message


@pytest.mark.parametrize("name", ["hf/tiny-random-llama-7b", "me/llama-160m-10b-tokens", "me/run-7b", "e5-small-v2"])
def test_a_name_that_may_not_give_the_size_gives_none(name):
    assert shape_by_name(name) is None


def test_a_config_is_read_from_a_folder_or_the_cache(tmp_path, monkeypatch):
    config = {"model_type": "gpt2", "n_layer": 3, "n_embd": 64, "vocab_size": 100}
    write(tmp_path / "models--me--mine" / "refs" / "main", "abc")
    path = write(tmp_path / "models--me--mine" / "snapshots" / "abc" / "config.json", json.dumps(config))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    assert (
        model_shape(GivenOptions({"model": "me/mine"}), None).layers
        == model_shape(GivenOptions({}), str(path.parent)).layers
        == 3
    )
    for text in ("[" * 100_000, "[]", '{"model_type": ["gpt2"], "n_embd": "wide"}'):
        path.write_text(text)
        assert model_shape(GivenOptions({"model": "me/mine"}), None) is None


@pytest.mark.parametrize("kind", "bert distilbert gpt2 opt llama mistral mixtral qwen2 gemma2 gpt_neox".split())
def test_the_parameter_count_is_just_under_the_real_models(kind):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(kind)
    auto = transformers.AutoModelForMaskedLM if "bert" in kind else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        real = auto.from_config(config).num_parameters()
    assert 0.985 * real <= shape_of(json.loads(config.to_json_string())).parameters(True) <= real


@pytest.mark.parametrize("kind", ["bert", "gpt2", "opt", "llama"])
def test_activations_are_at_least_what_a_real_model_keeps(kind):
    import torch
    import transformers

    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 100}
    inner = {"gpt2": {}, "opt": {"ffn_dim": 256, "word_embed_proj_dim": 64}}.get(kind, {"intermediate_size": 256})
    config = transformers.AutoConfig.for_model(kind, **sizes, **inner)
    model, kept = transformers.AutoModel.from_config(config), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model.eval()(torch.ones(8, 32, dtype=torch.long))
    weights = {each.untyped_storage().data_ptr() for each in model.parameters()}
    real = sum(storage.nbytes() for address, storage in kept.items() if address not in weights)
    step = Step(8 * 32, language_head=False, fast=False, precision="fp32", accumulates=True)
    assert real <= estimate(shape_of(config.to_dict()), step).likely_activations <= 1.7 * real


def test_memory_is_warned_of_once_and_knows_lora_and_zero(found):
    job = {"task": "sft", "model": "facebook/opt-2.7b", "data": IN_S3, "instance": "ml.p4d.24xlarge"}
    options = {"gradient_checkpointing": True}
    (finding,) = found("gpu-memory", hyperparameters=options, **{**job, "model": "facebook/opt-6.7b"})
    assert "--zero" in finding.fix
    assert "lora_r" in finding.fix or "--instance" in finding.fix
    assert not found("gpu-memory", hyperparameters={**options, "lora_r": 8}, **{**job, "model": "facebook/opt-6.7b"})
    assert found("zero", zero=0, **job)
    assert not found("gpu-memory", zero=0, **job)


@pytest.mark.parametrize("word", ["off", "no", "0"])
def test_without_the_fast_path_whole_logits_count(found, tmp_path, word):
    data = {"train": str(write(tmp_path / "long.txt", f"{'word ' * 1100}\n" * 20))}
    job, options = {"task": "causal-lm", "model": "distilgpt2", "data": data}, {"per_device_train_batch_size": 24}
    assert not found("gpu-memory", instance=T4, hyperparameters=options, **job)
    assert found("gpu-memory", instance=T4, hyperparameters={**options, "fast_path": word}, **job)


def test_qwen_on_an_a10g_is_judged_by_the_path_that_will_run(found, tmp_path):
    data = {"train": str(write(tmp_path / "long.txt", f"{'word ' * 1100}\n" * 20))}

    def warnings(model, **options):
        return found("gpu-memory", instance=A10G, task="causal-lm", model=model, data=data, hyperparameters=options)

    assert not warnings("Qwen/Qwen2.5-0.5B")
    (finding,) = warnings("Qwen/Qwen2.5-0.5B", fast_path="off")
    assert re.search(r"8 examples of 1024 tokens needs about 3[34]\.\d GiB", finding.message)
    (finding,) = warnings("Qwen/Qwen2.5-1.5B", per_device_train_batch_size=1)
    assert "at least 23.0 GiB" in finding.message


def test_a_base_that_is_too_large_in_16_bits_is_advised_to_take_4(found):
    job = {"task": "sft", "model": "meta-llama/Llama-2-13b-hf", "data": IN_S3, "instance": A10G}
    (finding,) = found("gpu-memory", hyperparameters={"lora_r": 16}, **job)
    assert "--hp quantization=4bit" in finding.fix
    assert not found("gpu-memory", hyperparameters={"lora_r": 16, "quantization": "4bit"}, **job)
