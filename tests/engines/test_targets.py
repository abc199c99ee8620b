"""Pairs, several labels and numbers: against the stock model's own step, on two workers, and as they are served."""

import json
import shutil
import subprocess

import pytest
import torch
import transformers
from scipy import stats
from sklearn import metrics

from sm_launch.entry_points.default_handlers.payloads import BadRequest
from sm_launch.serving import first_request
from tests.engines.environments import python_for
from tests.engines.test_served import approximately
from tests.entry_points.hf import served
from tests.entry_points.hf.running import LABELS, SGD, Materials, records, run_cases, write_records

NAMES, LENGTH, RATE = LABELS["classification"], 20, 0.01
TARGETS = {
    "one": lambda number: NAMES[number % 3],
    "several": lambda number: [name for at, name in enumerate(NAMES) if number >> at & 1],
    "number": lambda number: number % 7 / 4,
}
CASES = {
    "one": ("one", "bert", {}),
    "several": ("several", "bert", {}),
    "several-padded": ("several", "bert", {"fast_path": "off"}),
    "several-decoder": ("several", "llama", {}),
    "number": ("number", "roberta", {}),
    "number-fixed": ("number", "bert", {}),
}


def rows(kind, count, seed=0):
    texts = zip(records("mlm", count, seed), records("mlm", count, seed + 9), strict=True)
    return [
        {"text": first["text"], "text_pair": second["text"], "label": TARGETS[kind](number)}
        for number, (first, second) in enumerate(texts)
    ]


def pairs(kind):
    return [{key: row[key] for key in ("text", "text_pair")} for row in rows(kind, 13, 1)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Each case's run, and the folder of its starting model."""
    folder = tmp_path_factory.mktemp("targets")
    materials, cases = Materials(folder), {}

    def add(name, task, model, train, validation, **options):
        files = {"TRAIN": train, "VALIDATION": validation}
        channels = {f"SM_CHANNEL_{key}": write_records(folder / f"{name}-{key}.jsonl", files[key]) for key in files}
        cases[name] = {
            "options": {"task": task, "model": model, "max_seq_length": LENGTH, "report_to": "none", **options},
            "environment": {**channels, "SM_LAUNCH_STATIC_SHAPES": int(name.endswith("fixed"))},
        }

    for name, (kind, family, options) in CASES.items():
        task = "regression" if kind == "number" else "classification"
        model = shutil.copytree(materials.model(task, family), folder / name)
        if family == "bert":  # This tokenizer gives token types.
            settings = model / "tokenizer_config.json"
            settings.write_text(settings.read_text().replace("DistilBert", "Bert"))
        # One step, in which some pass of each worker has fewer examples than another, and one of evaluation has none.
        step = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3, "per_device_eval_batch_size": 3}
        options = {**SGD, "num_train_epochs": 1, "learning_rate": RATE, **step, **options}
        add(name, task, model, rows(kind, 19), rows(kind, 13, 1), **options)
    prices = [{"text": text, "score": price} for text, price in [("cat", 250_000), ("dog", 310_000), ("sky", 400_000)]]
    learning = {"max_steps": 40, "learning_rate": 1e-2, "eval_steps": 10, "load_best_model_at_end": True}
    add("prices", "regression", materials.model("mlm"), prices * 2, prices, metric_for_best_model="mae", **learning)
    add("prices-again", "regression", folder / "runs/prices/host-0/model", prices, prices, max_steps=1, learning_rate=0)
    runs = run_cases(folder / "runs", cases, hosts=2)
    return {name: (run, cases[name]["options"]["model"]) for name, run in runs.items()}


def stock_batch(kind, examples, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts, seconds, labels = zip(*(row.values() for row in examples), strict=True)
    if kind != "number":
        labels = [NAMES.index(each) if kind == "one" else [float(name in each) for name in NAMES] for each in labels]
    batch = tokenizer(list(texts), list(seconds), truncation=True, max_length=LENGTH, padding=True, return_tensors="pt")
    return {**batch, "labels": torch.tensor(labels)}


@pytest.mark.parametrize("name", CASES)
def test_the_step_the_scores_and_the_answers_are_the_stock_models(trained, name):
    (run, start), (kind, family, _) = trained[name], CASES[name]
    assert run.metrics["fast_path"] is not name.endswith(("padded", "fixed"))
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    model, saved = load(start), load(run.model_dir)
    model.config.pad_token_id = saved.config.pad_token_id
    batch = stock_batch(kind, rows(kind, 19), run.model_dir)
    assert ("token_type_ids" in batch) is (family == "bert")
    model(**batch).loss.backward()
    torch.optim.SGD(model.parameters(), lr=RATE).step()
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=1e-6)
    assert saved.config.problem_type == model.config.problem_type
    assert json.loads((run.model_dir / "tokenizer.json").read_text())["truncation"] is None

    batch = stock_batch(kind, rows(kind, 13, 1), run.model_dir)
    with torch.no_grad():
        output, labels = saved(**batch), batch["labels"]
    ask, logits = served.client(run.model_dir), output.logits
    if kind == "number":
        given = logits[:, 0]
        expected = {"mse": metrics.mean_squared_error(labels, given), "mae": metrics.mean_absolute_error(labels, given)}
        expected.update(pearson=stats.pearsonr(given, labels)[0], spearman=stats.spearmanr(given, labels)[0])
        answers = [{"label": "value", "score": number} for number in given.tolist()]
    else:
        given = logits.argmax(1) if kind == "one" else logits > 0
        expected = {"accuracy": metrics.accuracy_score(labels, given)}
        expected["f1"] = metrics.f1_score(labels, given, average="macro", zero_division=0)
        answers = [
            [{"label": label, "score": score} for score, label in sorted(zip(scores, NAMES, strict=True), reverse=True)]
            for scores in (logits.softmax(1) if kind == "one" else logits.sigmoid()).tolist()
        ]
        assert ask(pairs(kind), top_k=None) == approximately(answers)
        if kind == "several":
            expected["f1_micro"] = metrics.f1_score(labels, given, average="micro")
            assert ask(pairs(kind)[0], threshold=0) == approximately(answers[0])
        answers = [row[0] if kind == "one" else [each for each in row if each["score"] >= 0.5] for row in answers]
    expected["loss"] = output.loss.item()
    assert {key: run.metrics[f"eval_{key}"] for key in expected} == pytest.approx(expected, abs=1e-4)
    assert ask(pairs(kind), batch_size=4) == approximately(answers)
    with pytest.raises(BadRequest, match="trained on pairs") as refused:
        ask(["the cat", "a dog"])
    # This is how `deploy` and `rehearse` find their first request.
    assert isinstance(ask(json.loads(first_request.corrected(b"", str(refused.value)))["inputs"]), list)


def test_large_numbers_are_learnt_and_the_saved_head_gives_them_as_they_are(trained):
    run, again = trained["prices"][0], trained["prices-again"][0]
    assert run.printed("eval_mae")[-1] == min(run.printed("eval_mae")) < 10_000
    given = transformers.pipeline("text-classification", str(run.model_dir))(["cat", "dog", "sky"])
    error = metrics.mean_absolute_error([250_000, 310_000, 400_000], [each["score"] for each in given])
    assert (run.metrics["eval_mae"], again.metrics["eval_mae"]) == pytest.approx((error, error), abs=1)


def test_the_serving_image_answers_alike(trained, tmp_path):
    requests = [[str(trained[kind][0].model_dir), pairs(kind), {"batch_size": 4}] for kind in TARGETS]
    (tmp_path / "requests.json").write_text(json.dumps(requests))
    command = [python_for("serving"), served.__file__, tmp_path / "requests.json"]
    there = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[-1])
    assert there == approximately([served.client(folder)(inputs) for folder, inputs, _ in requests])
