"""The test channel, `evaluate` and `predict --file` on trained models, against the trainer and scikit-learn."""

import json
import shutil
import tarfile

import pandas
import pytest
from sklearn import metrics

from tests.entry_points.hf.running import SGD, Materials, records, run_cases, write_records
from tests.sm_launch.serving.serving_runs import command, finished
from tests.support import ENTRY_POINTS

TASKS = ("classification", "token-classification", "sft")


def scores(found, start="eval_"):
    return {name[5:]: value for name, value in found.items() if name.startswith(start) and "before" not in name}


@pytest.fixture(scope="module")
def materials(tmp_path_factory):
    return Materials(tmp_path_factory.mktemp("materials"))


@pytest.fixture(scope="module")
def trained(materials, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    cases = {task: materials.case(task, **SGD, report_to="none") for task in TASKS}
    for case in cases.values():
        case["environment"]["SM_CHANNEL_TEST"] = case["environment"]["SM_CHANNEL_VALIDATION"]
    # Some of the model's labels, in another order, and one that it lacks.
    rows = [row for row in records("classification", 40, seed=2) if row["label"] != "two"]
    rows = [{"text": "the cat", "label": "new"}, *sorted(rows, key=lambda row: row["label"])]
    cases["classification"]["environment"]["SM_CHANNEL_TEST"] = write_records(folder / "test.jsonl", rows)
    return cases, run_cases(folder, cases, hosts=2)


@pytest.fixture
def ask(trained, capsys, tmp_path):
    def ask(task, verb, *words):
        case, run = (each[task] for each in trained)
        shutil.copytree(ENTRY_POINTS / "default_handlers", run.model_dir / "code/default_handlers", dirs_exist_ok=True)
        shutil.copy(ENTRY_POINTS / "inference.py", run.model_dir / "code")
        record = finished(None, task=task, options={name: str(value) for name, value in case["options"].items()})
        with tarfile.open(record.archive, "w:gz") as tar:
            tar.add(run.model_dir, ".")
        result = command(capsys, verb, "r", *map(str, words), "--json")
        assert result.status == 0, result.text
        return result.json

    return ask


def test_the_test_channel_evaluate_and_scikit_learn_agree(trained, ask, tmp_path):
    case, run = (each["classification"] for each in trained)
    file = case["environment"]["SM_CHANNEL_TEST"]
    ask("classification", "predict", "--file", file, "--output", tmp_path / "out.csv")
    table = pandas.read_csv(tmp_path / "out.csv")
    assert list(table.text) == [json.loads(line)["text"] for line in file.read_text().splitlines()]
    wanted = {
        "accuracy": metrics.accuracy_score(table.label, table.prediction),
        "f1": metrics.f1_score(table.label, table.prediction, average="macro"),
    }
    assert scores(run.metrics, "test_") == pytest.approx(wanted)
    found = ask("classification", "evaluate", "--data", file)
    assert scores(found["metrics"]) == pytest.approx(wanted)
    assert scores(found["starting_metrics"]).keys() == wanted.keys()


@pytest.mark.parametrize("task", TASKS[1:])
def test_the_validation_file_scores_as_it_did_in_training(trained, ask, task):
    case, run = (each[task] for each in trained)
    assert scores(run.metrics, "test_") == pytest.approx(scores(run.metrics))
    found = ask(task, "evaluate", "--data", case["environment"]["SM_CHANNEL_TEST"])
    assert scores(found["metrics"]) == pytest.approx(scores(run.metrics), abs=1e-4)
    assert found["starting_metrics"]["eval_loss"] == pytest.approx(run.metrics["eval_loss_before"], abs=1e-4)
