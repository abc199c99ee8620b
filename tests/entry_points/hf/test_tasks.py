"""Each task against the stock model's own loss, with labels made here from the tokenizer alone."""

import json
import re

import pytest
import torch
import transformers
from seqeval import metrics as seqeval
from sklearn.metrics import f1_score

from sm_launch.entry_points.hf.dataset.batches import IGNORED
from sm_launch.entry_points.hf.dataset.corpus import MaskedExamples
from sm_launch.entry_points.shared.tasks import TASKS
from tests.entry_points.hf.running import LABELS, SGD, assert_same_weights, records, write_records
from tests.entry_points.hf.tokens import masked_corpus


def stock_examples(task, rows, tokenizer, folder):
    """Ids and labels as the stock models take them: unshifted, and one class for a whole example."""
    if task == "mlm":
        masked = MaskedExamples(masked_corpus(folder, [row["text"] for row in rows], tokenizer), tokenizer, 0.15, 42)
        yield from ([part.tolist() for part in masked.example(index, 0)] for index in range(len(rows)))
        return
    for row in rows:
        if task == "causal-lm":
            ids = [*tokenizer(row["text"]).input_ids, tokenizer.eos_token_id]
            yield ids, ids
        elif task == "sft":
            ids = [*tokenizer(row["prompt"] + row["completion"]).input_ids, tokenizer.eos_token_id]
            asked = len(tokenizer(row["prompt"]).input_ids)
            yield ids, [IGNORED] * asked + ids[asked:]
        elif task == "classification":
            yield tokenizer(row["text"]).input_ids, LABELS[task].index(row["label"])
        elif task == "regression":
            yield tokenizer(row["text"]).input_ids, row["score"]
        else:
            encoded = tokenizer(" ".join(row["tokens"]))
            labels = [IGNORED] * len(encoded.input_ids)
            for word, tag in zip(re.finditer(r"\S+", " ".join(row["tokens"])), row["tags"], strict=True):
                labels[encoded.char_to_token(word.start())] = LABELS[task].index(tag)
            yield encoded.input_ids, labels


def stock_batch(task, rows, tokenizer, folder):
    def padded(lists, filler):
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, lists)), True, filler)

    ids, labels = zip(*stock_examples(task, list(rows), tokenizer, folder), strict=True)
    return {
        "input_ids": padded(ids, tokenizer.pad_token_id or tokenizer.eos_token_id or 0),
        "attention_mask": padded([[1] * len(row) for row in ids], 0),
        "labels": torch.tensor(labels) if TASKS[task].head == "example" else padded(labels, IGNORED),
    }


def stock_metrics(task, model, batch):
    output, labels = model(**batch), batch["labels"]
    if task == "regression":
        return {"eval_loss": output.loss.item(), "eval_mse": output.loss.item()}
    guesses = output.logits.argmax(-1)
    if TASKS[task].generates:
        guesses, labels = guesses[:, :-1], labels[:, 1:]
    wanted = labels != IGNORED
    found = {"eval_loss": output.loss.item(), "eval_accuracy": (guesses == labels)[wanted].double().mean().item()}
    if task == "classification":
        found["eval_f1"] = f1_score(labels, guesses, average="macro")
    if task == "token-classification":
        tags = [
            [[LABELS[task][tag] for tag in row[kept]] for row, kept in zip(rows, wanted, strict=True)]
            for rows in (labels, guesses)
        ]
        found.update({f"eval_{n}": getattr(seqeval, f"{n}_score")(*tags) for n in ("f1", "precision", "recall")})
    return found


@pytest.mark.parametrize(
    ("task", "family"),
    [*((task, None) for task in TASKS), ("classification", "llama"), ("token-classification", "distilbert")],
)
def test_a_step_is_the_stock_models_own_loss_and_update(train, materials, tmp_path, task, family):
    folder, rate = materials.model(task, family), 0.01
    options = {**SGD, "num_train_epochs": 1, "learning_rate": rate}
    run = train(task=task, model=folder, per_device_train_batch_size=7, gradient_accumulation_steps=3, **options)
    assert (run.metrics["global_step"], run.metrics["fast_path"]) == (1, True)

    auto_class = getattr(transformers, TASKS[task].model_class.auto_class)
    model, tokenizer = auto_class.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
    if family == "llama":
        model.config.pad_token_id = tokenizer.eos_token_id
    validation = stock_batch(task, records(task, 13, seed=1), tokenizer, tmp_path)
    assert run.metrics["eval_loss_before"] == pytest.approx(model(**validation).loss.item(), abs=1e-5)
    loss = model(**stock_batch(task, records(task, 19), tokenizer, tmp_path)).loss
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=rate).step()
    assert run.metrics["train_loss"] == pytest.approx(loss.item(), abs=1e-4)
    saved = auto_class.from_pretrained(run.model_dir)
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=1e-6)
    expected = stock_metrics(task, saved, validation)
    assert expected.get("eval_f1") != 0
    assert {name: run.metrics[name] for name in expected} == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("task", TASKS)
def test_the_fast_path_the_stock_path_and_fixed_shapes_agree(train, task):
    split = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "gradient_checkpointing": True}
    options = {"task": task, **SGD, "num_train_epochs": 1, "label_smoothing_factor": 0 if task == "regression" else 0.1}
    stock = train(fast_path="off", per_device_train_batch_size=8, **options)
    fast, fixed = train(**split, **options), train({"SM_LAUNCH_STATIC_SHAPES": 1}, **split, **options)
    assert [run.metrics["fast_path"] for run in (stock, fast, fixed)] == [False, True, False]
    assert "--fast_path is off" in stock.outputs[0]
    assert "fixed shapes" in fixed.outputs[0]
    for run in (fast, fixed):
        assert_same_weights(run, stock, 1e-5)
        assert run.results == pytest.approx(stock.results, abs=1e-3)


def saved_labels(run):
    config = json.loads((run.model_dir / "config.json").read_text())
    assert config["label2id"] == {name: int(number) for number, name in config["id2label"].items()}
    return [config["id2label"][str(number)] for number in range(len(config["id2label"]))]


def test_a_new_head_learns_the_labels_by_name_in_whatever_order_each_channel_meets_them(train, tiny_folder, tmp_path):
    rows = [{"text": text, "label": label} for text, label in [("cat", 10), ("dog", 2), ("sky", "none")]]
    channels = {
        "SM_CHANNEL_TRAIN": write_records(tmp_path / "train.jsonl", rows * 2),
        "SM_CHANNEL_VALIDATION": write_records(tmp_path / "dev.jsonl", rows[::-1]),
    }
    run = train(channels, "classification", model=tiny_folder, max_steps=25, learning_rate=1e-2)
    assert saved_labels(run) == ["2", "10", "none"]
    assert run.metrics["eval_accuracy"] == 1
    classify = transformers.pipeline("text-classification", str(run.model_dir))
    assert [answer["label"] for answer in classify(["cat", "dog", "sky"])] == ["10", "2", "none"]


@pytest.mark.parametrize(
    ("names", "saved", "said"),
    [
        (["one", "two"], ["two", "zero", "one"], "The model knows these labels"),
        (["b", "a"], ["a", "b"], "start at random: classifier.bias, classifier.weight"),
        (
            ["one", "two", "three"],
            ["one", "three", "two"],
            "other labels, and ours start from those: one from two, three from zero",
        ),
    ],
    ids=["known", "fewer", "as many"],
)
def test_a_fine_tuned_model_keeps_its_head_if_it_fits_and_says_so(train, materials, tmp_path, names, saved, said):
    data = write_records(tmp_path / "train.jsonl", [{"text": "the cat", "label": name} for name in names])
    run = train(
        {"SM_CHANNEL_TRAIN": data, "SM_CHANNEL_VALIDATION": data}, "classification", max_steps=1, learning_rate=0
    )
    start = transformers.AutoModelForSequenceClassification.from_pretrained(materials.model("classification"))
    assert saved_labels(run) == saved
    assert run.weights["bert.pooler.dense.weight"].equal(start.bert.pooler.dense.weight)
    assert run.weights["classifier.weight"].equal(start.classifier.weight) is (len(saved) == 3)
    assert said in run.outputs[0]
