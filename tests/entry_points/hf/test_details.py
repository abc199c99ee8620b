"""details.json against the saved model's own predictions."""

import json

import pytest
import torch
import transformers
from sklearn.metrics import precision_recall_fscore_support

from sm_launch.entry_points.hf.loop import details
from sm_launch.reports.measures import Details
from sm_launch.reports.sections import by_class
from tests.entry_points.hf.running import records, write_records


def details_of(run):
    assert "details.json" not in [file.name for file in run.model_dir.iterdir()]
    return Details.model_validate_json((run.folder / "host-0" / "output" / "details.json").read_text())


def test_classes_and_the_worst_examples_are_those_of_the_saved_model(train, tmp_path):
    rows = [{**row, "text": f"{row['text'].title()} 東京 {at}"} for at, row in enumerate(records("classification", 13))]
    validation = {"SM_CHANNEL_VALIDATION": write_records(tmp_path / "v.jsonl", rows)}
    run = train(validation, task="classification", max_steps=2)
    found = details_of(run)
    guesses = transformers.pipeline("text-classification", str(run.model_dir))([row["text"] for row in rows])
    classes = by_class(found)
    expected = precision_recall_fscore_support(
        [row["label"] for row in rows],
        [guess["label"] for guess in guesses],
        labels=[each.label for each in classes],
        zero_division=0,
    )
    assert [each[1:] for each in classes] == [pytest.approx(each) for each in zip(*expected, strict=True)]
    assert found.worst
    for each in found.worst:
        at = int(each.where.removeprefix("v.jsonl, line ")) - 1
        assert (each.text, each.label, each.prediction) == (rows[at]["text"], rows[at]["label"], guesses[at]["label"])
    wrong = [guess["score"] for row, guess in zip(rows, guesses, strict=True) if guess["label"] != row["label"]]
    assert [each.score for each in found.worst] == pytest.approx(sorted(wrong, reverse=True)[:10], abs=1e-5)


def test_several_labels_are_counted_apart_and_a_number_is_given_in_its_own_units(train, tmp_path):
    texts = [f"{row['text']} {at}" for at, row in enumerate(records("classification", 12))]

    def run_on(task, rows):
        file = write_records(tmp_path / f"{task}.jsonl", rows)
        return train({"SM_CHANNEL_TRAIN": file, "SM_CHANNEL_VALIDATION": file}, task=task, max_steps=1)

    run = run_on("classification", [{"text": t, "labels": ["a", "b", "c"][: at % 4]} for at, t in enumerate(texts)])
    classes = by_class(details_of(run))
    assert {each.label: each.support for each in classes} == {"a": 9, "b": 6, "c": 3}
    assert sum(each.f1 for each in classes) / 3 == pytest.approx(run.metrics["eval_f1"])

    prices = [{"sentence1": t, "sentence2": "the cat", "label": 1000 * at**2} for at, t in enumerate(texts[:10])]
    run = run_on("regression", prices)
    worst = details_of(run).worst
    assert (worst[0].text, worst[0].label) == (f"{texts[9]}\n\nthe cat", "81000")
    errors = [abs(float(each.label) - float(each.prediction)) for each in worst]
    assert sum(errors) / 10 == pytest.approx(run.metrics["eval_mae"], rel=1e-4)


def test_entities_add_up_to_the_metrics_also_of_sentences_in_several_windows(train):
    run = train(task="token-classification", max_steps=2, max_seq_length=10)
    found = details_of(run)
    right = sum(count for label, prediction, count in found.pairs if label == prediction)
    present, predicted = (sum(pair[2] for pair in found.pairs if pair[side]) for side in (0, 1))
    assert (right / predicted, right / present) == (run.metrics["eval_precision"], run.metrics["eval_recall"])
    named = [(each.text, entity) for each in found.worst for entity in each.label.split(", ") if entity]
    assert named
    for text, entity in named:
        words, kind = entity.split(" (")
        assert words in text
        assert kind == ("SPOT)" if words == "on" else "PET)")


def test_the_answers_are_those_that_the_two_models_generate(train, materials):
    run = train(task="sft", max_steps=3, learning_rate=0.05)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model_dir)
    answers = details_of(run).answers
    assert len(answers) == 3
    for when, folder in ("before", materials.model("sft")), ("after", run.model_dir):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        for each in answers:
            ids = torch.tensor([tokenizer(each.prompt).input_ids])
            new = model.generate(ids, max_new_tokens=24, do_sample=False)[0, ids.shape[1] :]
            shown, generated = getattr(each, when), tokenizer.decode(new, skip_special_tokens=True).strip()
            assert generated.startswith(shown[:-4]) if shown.endswith("...") else generated == shown
    assert any(each.before != each.after for each in answers)


def test_a_fault_in_the_details_does_not_fail_the_job(train, monkeypatch):
    monkeypatch.setattr(details, "checksums", None)
    run = train(task="classification", max_steps=1)
    assert "warning: the report will lack" in run.outputs[0]
    assert json.loads((run.model_dir / "config.json").read_text())


@pytest.mark.parametrize("task", ["classification", "sft"])
def test_a_signal_after_the_last_step_leaves_the_time_to_the_model(train, monkeypatch, task):
    monkeypatch.setattr(details.TrainerCheckpoints, "is_signalled", True)
    run = train(task=task, max_steps=1)
    assert run.weights
    assert not (run.folder / "host-0" / "output" / "details.json").exists()
