"""The built-in trainer on the Transformers releases in AWS's images, and its models on the serving image's."""

import functools
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from sm_launch.entry_points.hf.model.families import ENCODERS
from sm_launch.entry_points.shared.tasks import TASKS
from tests.engines.environments import python_for
from tests.entry_points.hf.running import (
    LABELS,
    SGD,
    Materials,
    assert_same_weights,
    flags,
    run_cases,
    run_workers,
    write_records,
)

COMPILER = "transformers-4.21.1"
IMAGES = [COMPILER, "transformers-4.49.0", "transformers-5.3.0"]
# Old and new spellings together, so that each release has some to translate.
OPTIONS = {
    "num_train_epochs": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 3e-3,
    "weight_decay": 0.01,
    "adam_epsilon": 1e-4,  # or Adam would blow up rounding in gradients that are zero in theory
    "warmup_steps": 0.25,
    "evaluation_strategy": "epoch",
    "use_cpu": True,
    "overwrite_output_dir": True,
    "fp16": True,
}
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{{ '<s>assistant:' * add_generation_prompt }}"
)
MODELS = [*TASKS, "chat", "own-template"]
SERVE = """
import json, sys, transformers
answers = []
for folder in sys.argv[1:]:
    config = transformers.AutoConfig.from_pretrained(folder)
    model = getattr(transformers, config.architectures[0]).from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text, messages = "the cat is on a mat", [{"role": "user", "content": "a dog"}]
    if tokenizer.chat_template:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    logits = model(**tokenizer(text, return_tensors="pt")).logits
    answers.append([text, list(config.id2label.values()), logits[..., :8].flatten().tolist()])
print(json.dumps([transformers.__version__, answers]))
"""
PREDICT = """
import json, sys, transformers
print(json.dumps(transformers.pipeline("fill-mask", sys.argv[1])(sys.argv[2])[0]["token_str"]))
"""
TWINS = """
import json, sys, torch, transformers
from sm_launch.entry_points.hf.fast import twin_check
from sm_launch.entry_points.shared.tasks import TASKS
differences = {}
for name, task in json.loads(sys.argv[1]):
    if name in transformers.CONFIG_MAPPING:
        config = transformers.AutoConfig.for_model(name, pad_token_id=1, use_cache=False, num_hidden_layers=2)
        with torch.device("meta"):
            model = getattr(transformers, TASKS[task].model_class.auto_class).from_config(config)
        found = twin_check.verdict(model, TASKS[task].head, torch.device("cpu"))
        differences[f"{name} {task}"] = found.obstacle and ("loss only" if found.loss_only else found.obstacle)
print(json.dumps(differences))
"""


def evaluate(python, code, *arguments):
    done = subprocess.run([python, "-c", code, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def materials(tmp_path_factory):
    return Materials(tmp_path_factory.mktemp("materials"))


@pytest.fixture(scope="module")
def jobs(materials, tmp_path_factory):
    """Makes the cases that must give one model on every release, for a batch size."""
    folder = tmp_path_factory.mktemp("chats")
    turns = [[("user", "a dog" + " is" * length), ("assistant", "the cat")] * 2 for length in range(11)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    chats = {"SM_CHANNEL_TRAIN": write_records(folder / "chats.jsonl", rows)}
    templated = shutil.copytree(materials.model("sft", "gpt2"), folder / "templated")
    (templated / "chat_template.jinja").write_text(TEMPLATE)

    def make(size):
        options = {**OPTIONS, "per_device_train_batch_size": size}
        return {
            **{task: materials.case(task, **options) for task in TASKS},
            "chat": {**materials.case("sft", **options), "environment": chats},
            "own-template": {**materials.case("sft", **options, model=templated), "environment": chats},
        }

    return make


@pytest.fixture(scope="module")
def today(tmp_path_factory, jobs):
    return run_cases(tmp_path_factory.mktemp("today"), jobs(4))


@pytest.fixture(scope="module")
def runs_on(tmp_path_factory, materials, jobs):
    """All of an image's runs, on two hosts that share no disk."""

    def runs(image):
        cases = jobs(2)
        small = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        cases["unbroken"] = materials.case("classification", dropout=0.1, **small, max_steps=8, save_steps=5)
        cases["resumed"] = {**cases["unbroken"], "resumes": ("unbroken", 5)}
        # Asked for the highest loss, the best is the first evaluation's.
        worsening = {**SGD, **small, "eval_steps": 1, "greater_is_better": True}
        cases["best"] = materials.case("causal-lm", **worsening, early_stopping_patience=2)
        cases["diverged"] = materials.case("causal-lm", **{**SGD, **small, "learning_rate": 1e30}, save_steps=1)
        other_labels = materials.model("token-classification", "distilbert")
        cases["new-head"] = materials.case("classification", model=other_labels, max_steps=1)
        for case in cases.values():
            case["environment"] = {**case["environment"], "SM_LAUNCH_STATIC_SHAPES": int(image == COMPILER)}
        return run_cases(tmp_path_factory.mktemp(image), cases, hosts=2, python=python_for(image))

    with ThreadPoolExecutor(1) as pool:  # a future keeps a failure too, so that it is not run again for each test
        started = functools.cache(functools.partial(pool.submit, runs))
        yield lambda image: started(image).result()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("image", IMAGES)
def test_two_workers_on_an_image_train_todays_model(runs_on, today, image, name):
    run = runs_on(image)[name]
    # These two train OPT, whose attention cannot be replaced in 4.49.
    stays_padded = image == COMPILER or ("4.49" in image and name in ("sft", "chat"))
    assert run.metrics["fast_path"] is not stays_padded
    assert run.metrics["eval_loss"] != pytest.approx(run.metrics["eval_loss_before"], abs=2e-3)
    assert run.results == pytest.approx(today[name].results, abs=1e-3)
    assert_same_weights(run, today[name], 1e-4)
    assert run.exchanges == run.metrics["global_step"]
    assert run.outputs[1] == ""


@pytest.mark.parametrize("image", IMAGES)
def test_a_job_resumes_to_the_same_bits(runs_on, image):
    unbroken, resumed = runs_on(image)["unbroken"], runs_on(image)["resumed"]
    assert "resuming from checkpoint-5" in resumed.outputs[0]
    assert resumed.results == unbroken.results
    assert_same_weights(resumed, unbroken, 0)


@pytest.mark.parametrize("image", IMAGES)
def test_early_stopping_and_divergence_keep_the_best_model(runs_on, image):
    first, _, last, kept = runs_on(image)["best"].printed("eval_loss")
    assert kept == first > last
    metrics = runs_on(image)["diverged"].metrics
    assert (metrics["diverged"], metrics["eval_loss"]) == (2, metrics["eval_loss_before"])


@pytest.mark.parametrize("image", IMAGES)
def test_a_head_for_other_labels_is_replaced(runs_on, image):
    run = runs_on(image)["new-head"]
    assert len(run.weights["classifier.bias"]) == len(LABELS["classification"])
    assert "start at random: classifier.bias, classifier.weight" in run.outputs[0]


def test_every_releases_models_answer_on_the_serving_image_as_todays_do_here(runs_on, today):
    _, expected = evaluate(sys.executable, SERVE, *(today[name].model_dir for name in MODELS))
    folders = [runs[name].model_dir for runs in (today, *map(runs_on, IMAGES)) for name in MODELS]
    version, served = evaluate(python_for("serving"), SERVE, *folders)
    assert version == "4.51.3"
    assert [text for text, _, _ in expected[-2:]] == ["<s>User: a dog\nAssistant:", "<s>user:a dog</s><s>assistant:"]
    for folder, answer, (text, labels, logits) in zip(folders, served, expected * 4, strict=True):
        assert answer == [text, labels, pytest.approx(logits, abs=2e-3)], folder


@pytest.mark.parametrize("image", IMAGES[1:])
def test_every_family_and_head_passes_the_twin_check(image):
    decoders = (
        "gpt2",
        "opt",
        "llama",
        "qwen2",
        "qwen3",
        "mistral",
        "gemma2",
        "gemma3_text",
        "phi3",
        "gpt_neox",
        "mixtral",
    )
    pairs = [(name, "mlm") for name in ENCODERS] + [(name, "sft") for name in decoders]
    pairs += [
        (name, task) for name in (*ENCODERS, "gpt2", "llama") for task in ("classification", "token-classification")
    ]
    found = evaluate(python_for(image), TWINS, json.dumps(pairs))
    assert len(found) >= len(pairs) - 2  # 4.49 has neither Qwen3 nor Gemma 3.
    # Nor can its OPT be given another attention function.
    assert {name: why for name, why in found.items() if why} == ({"opt sft": "loss only"} if "4.49" in image else {})


@pytest.mark.parametrize("image", [COMPILER, None], ids=[COMPILER, "today"])
def test_a_hub_model_with_safetensors_weights_trains_and_serves(image, tmp_path):
    (tmp_path / "text.txt").write_text("The children walked to school in the morning with their friends.\n" * 60)
    words = flags(model="distilbert/distilbert-base-uncased", max_steps=1, mlm_probability=0.2, learning_rate=1e-6)
    python = python_for(image) if image else sys.executable
    run = run_workers(tmp_path / "run", words, {"SM_CHANNEL_TRAIN": tmp_path / "text.txt"}, python=python)
    assert run.metrics["eval_loss_before"] < 5  # random weights give 10
    assert evaluate(python_for("serving"), PREDICT, run.model_dir, "Paris is the [MASK] of France.") == "capital"
