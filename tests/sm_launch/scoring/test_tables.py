"""`predict --file` and `evaluate`, with handlers of a script's own, which need no torch."""

import csv
import datetime
import json

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

from tests.sm_launch.serving.serving_runs import archive_with, command, finished

HANDLERS = """
    import json

    def model_fn(model_dir):
        return None

    def transform_fn(model, body, kind, accept):
        text = json.loads(body)["inputs"]
        if "boom" in text:
            raise ValueError("it went off")
        return json.dumps({"label": text.split()[0], "score": 0.5})
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    finished(archive_with(HANDLERS))
    monkeypatch.chdir(tmp_path)
    return lambda verb, *words: command(capsys, verb, "r", *words)


def test_a_csv_keeps_its_rows_columns_and_separator(run, tmp_path):
    (tmp_path / "in.csv").write_text(
        '\ufeffid;Text;score\n007;"cat; or\ndog";=1+1\n;;\n008;;\n009;=SUM(A1) é\n'[:-1] + ";\n"
    )
    assert run("predict", "--file", "in.csv", "--output", "out.csv", "--json").json["empty"] == 2
    with open("out.csv", newline="") as file:
        assert list(csv.reader(file, delimiter=";")) == [
            ["\ufeffid", "Text", "score", "prediction", "score_2"],
            ["007", "cat; or\ndog", "=1+1", "cat;", "0.5"],
            ["", "", "", "", ""],
            ["008", "", "", "", ""],
            ["009", "=SUM(A1) é", "", "'=SUM(A1)", "0.5"],
        ]


def test_text_stays_text_in_a_workbook_and_other_cells_keep_their_types(run):
    book, day = openpyxl.Workbook(), datetime.datetime(2024, 2, 1)
    for row in (["id", "text", "day"], ["007", "=cat dog", day], [], [8, "dog", "#N/A", "aside"]):
        book.active.append(row)
    book.active["B2"].data_type = "s"
    book.save("in.xlsx")
    assert run("predict", "--file", "in.xlsx", "--output", "out.xlsx").status == 0
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert list(sheet.values) == [
        ("id", "text", "day", None, "prediction", "score"),
        ("007", "=cat dog", day, None, "=cat", 0.5),
        (None,) * 6,
        (8, "dog", "#N/A", "aside", "dog", 0.5),
    ]
    assert sheet["B2"].data_type == sheet["E2"].data_type == "s"


def test_records_keep_their_keys_and_parquet_its_types(run, tmp_path):
    records = [{"text": "cat", "id": None}] * 30 + [{"text": "dog", "more": {"a": [1]}}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    run("predict", "--file", "in.jsonl", "--output", "out.json")
    wanted = [{**record, "prediction": record["text"], "score": 0.5} for record in records]
    assert json.loads((tmp_path / "out.json").read_text()) == wanted

    table = pyarrow.table({"id": pyarrow.array([1, None], "int8"), "body": ["cat", "dog"], "text": ["a", "b"]})
    parquet.write_table(table, "in.parquet")
    run("predict", "--file", "in.parquet", "--output", "out.parquet", "--hp", "text_column=body")
    wanted = table.append_column("prediction", table["body"]).append_column("score", [[0.5, 0.5]])
    assert parquet.read_table("out.parquet").equals(wanted)


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        ("text\ncat\n", ["--output", "in.csv"], "in.csv exists, and is not overwritten"),
        ("text\ncat\n", ["--output", "out.pdf"], "Use .csv, .tsv"),
        ("text\ncat\n", [], "--file in.csv --output out.csv"),
        ("text\ncat\n", ["--output", "out.csv", "--hp", "text_colum=a"], "Did you mean text_column?"),
        ("id,size\n1,2\n", ["--output", "out.csv"], "Set --hp text_column=NAME"),
        ("id,text\n1,cat\n2,dog,3\n", ["--output", "out.csv"], "in.csv, line 3 has 3 cells"),
        ("text\n" + "cat\n" * 300 + "boom\n", ["--output", "out.xlsx"], "does not answer in.csv, line 302"),
    ],
    ids=range(7),
)
def test_a_refusal_leaves_nothing_behind(run, tmp_path, text, words, message):
    (tmp_path / "in.csv").write_text(text)
    result = run("predict", "--file", "in.csv", *words)
    assert (result.status, message in result.text) == (2, True), result.text
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"in.csv": text}


@pytest.mark.parametrize(
    ("trained", "name", "text", "asked"),
    [
        ({"task": "classification"}, "in.csv", "text,response\ncat,dog\n", "cat"),
        ({"task": "classification"}, "in.csv", "question,passage\ncat,dog\n", "cat"),
        ({"task": "classification"}, "in.txt", "Review, for the cat sat down\n", "Review, for the cat sat down"),
        ({"task": "sft", "chats": True}, "in.csv", "prompt\ncat\n", [{"role": "user", "content": "cat"}]),
    ],
    ids=range(4),
)
def test_a_model_is_asked_as_it_was_trained(run, tmp_path, trained, name, text, asked):
    echo = HANDLERS.replace('{"label": text.split()[0], "score": 0.5}', '{"label": text}')
    finished(archive_with(echo, **{"sm_launch.json": json.dumps(trained)}))
    (tmp_path / name).write_text(text)
    result = run("predict", "--file", name, "--output", "out.jsonl")
    assert result.status == 0, result.text
    assert json.loads((tmp_path / "out.jsonl").read_text())["prediction"] == asked


def test_a_model_of_single_texts_is_not_scored_on_pairs(run, tmp_path):
    finished(archive_with(HANDLERS, **{"sm_launch.json": '{"task": "classification"}'}))
    (tmp_path / "in.csv").write_text("question,passage,label\ncat,dog,cat\n")
    result = run("evaluate", "--data", "in.csv")
    assert (result.status, "the training data single texts" in result.text) == (2, True), result.text


def test_evaluate_scores_the_handlers_answers(run, tmp_path):
    (tmp_path / "in.csv").write_text("text,label\ncat a,cat\ncat b,dog\ndog c,dog\nbird d,dog\n")
    found = run("evaluate", "--data", "in.csv", "--json").json
    assert found["metrics"] == pytest.approx({"eval_accuracy": 0.5, "eval_f1": (2 / 3 + 1 / 2 + 0) / 3})
    assert (found["examples"], found["starting_metrics"]) == (4, None)
