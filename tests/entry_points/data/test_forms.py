import gzip
import io
import json
import sys
import tracemalloc
import zipfile

import pytest

from sm_launch.entry_points.data import DataError, decoding, json_records
from sm_launch.entry_points.data.discovery import packages_for
from sm_launch.entry_points.data.examples import Reader

PAIRS = [('A café, “nice”; he said "so"', "1"), ("two\nlines", "0"), ("NA", "1"), ("null", "0"), ("007", "1")]
BODY = '"A café, “nice”; he said ""so"""|1\n"two\nlines"|0\nNA|1\nnull|0\n007|1\n'
RECORDS = [{"text": text, "label": int(label)} for text, label in PAIRS]
COLUMNS = {key: [record[key] for record in RECORDS] for key in ("text", "label")}
ROWS = [list(record.values()) for record in RECORDS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
BY_COLUMN = {key: dict(enumerate(values)) for key, values in COLUMNS.items()}


def short(value):
    return value[:40] if isinstance(value, str) else ""


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "top",
    [
        "text|label\n",
        " Text | LABEL \n",
        "sep=|\ntext|label\n",
        "Review\ntext|label\n",
        "Tickets, May; all|\nDescription|ours\n|\n\ntext|label\n\n|\n",
        "text|label|\n",
    ],
)
def test_delimited_files(read, delimiter, top):
    assert read("a.csv", (top + BODY).replace("|", delimiter)).pairs == PAIRS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", f"text|label\n{BODY}".replace("|", ",")),
        ("a.tsv", f"text|label\n{BODY}".replace("|", "\t")),
        ("a.txt", f"text|label\n{BODY}".replace("|", "\t")),
        ("a.jsonl", LINES),
        ("a.json", LINES),
        ("a", LINES),
        ("a.json", json.dumps(RECORDS, indent=1, ensure_ascii=False)),
    ],
    ids=short,
)
def test_windows_encodings_line_ends_and_gzip(read, name, text, encoding):
    content = text.replace("\n", "\r\n").encode(encoding)
    assert read(name, content).pairs == PAIRS
    assert read(f"{name}.gz".upper(), gzip.compress(content)).pairs == PAIRS


def test_what_a_table_leaves_out_is_told(read):
    reader = read("a.csv", "Export\nid,text,label\n1,a,x\n2, ,y\nid,text,label\n3,b,x \n")
    assert (reader.pairs, reader.count, reader.dropped, reader.labels) == ([("a", "x"), ("b", "x")], 2, 1, {"x": 2})
    for told in ("title row above the header: a.csv, line 1", "not use 'id'", "empty text: a.csv, line 4"):
        assert told in reader.said
    assert "header row: a.csv, line 5" in reader.said
    assert "'x ' in a.csv, line 6" in reader.said


def test_a_total_row_is_pointed_out(read):
    assert "total and not an example: a.csv, line 3" in read("a.csv", "text,label\na,1\nTotal,1\n").said


def test_a_total_does_not_become_a_class(read):
    reader = read("a.csv", "text,label\na,1\nb,0\nc,1\nTotal,2\n")
    assert reader.labels == {"1": 2, "0": 1}
    assert "Dropped 1 row with a spreadsheet's total: a.csv, line 5" in reader.said


def test_a_number_is_one_label_however_it_is_written(read):
    rows = "".join(f"a,{label}\n" for label in ("10", "10.0", "1.00E+01", "1e+01", "\uff11\uff10", "1E5", "007"))
    assert read("a.csv", f"text,label\n{rows}").labels == {"10": 5, "1E5": 1, "007": 1}


def test_an_accent_gives_one_label_however_it_is_composed(read):
    assert read("a.csv", "text,label\na,\xe9\nb,e\u0301\n").labels == {"\xe9": 2}


@pytest.mark.parametrize(
    ("name", "content", "column", "text"),
    [
        ("part-0", '{"text": "a"}', None, "a"),
        ("a.txt", '{"text": "a"}', None, '{"text": "a"}'),
        ("a.txt", "id\tAvis\n1\ta", "avis", "a"),
        ("a.txt", "a, b", "avis", "a, b"),
        ("a.csv", "Exported,May\n\nid,text\n1,a", None, "a"),
    ],
)
def test_a_corpus_is_plain_text_or_a_column(read, name, content, column, text):
    assert read(name, content, "causal-lm", text_column=column).pairs == [(text, "")]


def test_a_tsv_that_does_not_quote(read):
    reader = read("a.tsv", 'text\tlabel\n"open\tx\n"Hi," I said\ty\nclosed"\tx\n')
    assert reader.pairs == [('"open', "x"), ('"Hi," I said', "y"), ('closed"', "x")]
    assert "quotes as part of the text" in reader.said


def test_one_column_keeps_its_commas(read):
    assert read("a.csv", 'text\na, b\n"c, d"\n', "mlm").pairs == [("a, b", ""), ("c, d", "")]


def test_a_long_cell_and_a_stray_control_character_are_text(read):
    assert read("a.csv", f"text,label\n{'a' * 200_000},x\nb\x08c,y").pairs == [("a" * 200_000, "x"), ("b\x08c", "y")]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "document",
    [
        RECORDS,
        {"version": 1.5, "data": RECORDS, "after": [1]},
        {"schema": {"fields": [{"name": "text"}]}, "data": RECORDS},
        {"tickets": RECORDS},
        COLUMNS,
        BY_COLUMN,
        dict(enumerate(RECORDS)),
        {"columns": ["text", "label"], "index": list(range(5)), "data": ROWS},
        {"data": ROWS, "columns": ["text", "label"]},
    ],
)
def test_json_shapes(read, document, indent):
    assert read("a.json", json.dumps(document, indent=indent)).pairs == PAIRS


def test_json_records_that_are_indented_alone_or_spelt_differently(read):
    assert read("a.jsonl", "\n".join(json.dumps(record, indent=1) for record in RECORDS)).pairs == PAIRS
    assert read("a.jsonl", '{"spans": [{"at": 1}], "text": "a", "label": true}').pairs == [("a", "true")]
    reader = read("a.jsonl", '{"text":"a","label":1.0}\n\n{"Text ":"b","LABEL":"1"}\n{"text":NaN,"label":1}')
    assert (reader.pairs, reader.dropped) == ([("a", "1"), ("b", "1")], 1)


def test_excel(read, workbook):
    rows = [["Export"], [], [None, " Text", "LABEL "], *([None, text, float(label)] for text, label in PAIRS), []]
    content = workbook(About=[["Made in May"]], Data=[*rows, [None, "a_x000D_\nb", 2], [None, 5, 2]])
    for reader in (read("a.xlsx", content), read("a.xlsx.gz", gzip.compress(content))):
        assert reader.pairs == [*PAIRS, ("a\nb", "2"), ("5", "2")]
        assert reader.examples[0].where.endswith("sheet 'Data', row 4")
        assert "sheet 'About'" in reader.said
        assert "title row" in reader.said


def test_a_broken_workbook_is_refused(refusal, workbook):
    assert "row 2 has text but no label" in refusal("a.xlsx", workbook(S=[["text", "label"], ["a"]]))
    assert "row 2 holds the formula error" in refusal("a.xlsx", workbook(S=[["text", "label"], ["a", "#N/A"]]))
    bomb = io.BytesIO()
    with zipfile.ZipFile(bomb, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(40 << 20))
    assert "unpacks to 40 MiB" in refusal("a.xlsx", bomb.getvalue())


def test_parquet(read, parquet):
    content = parquet({"label": COLUMNS["label"], "id": range(5), "text": COLUMNS["text"]})
    assert read("a.parquet", content).pairs == PAIRS
    assert read("a.parquet.gz", gzip.compress(content)).pairs == PAIRS


def test_parquet_gives_the_names_of_its_classes(read, refusal, parquet):
    classes = {"names": ["O", "B-PER"], "_type": "ClassLabel"}
    features = {"label": classes, "ner_tags": {"feature": classes, "_type": "Sequence"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    content = parquet({"text": ["a"], "label": [1], "tokens": [["a", "b"]], "ner_tags": [[1, 0]]}, metadata)
    assert read("a.parquet", content).pairs == [("a", "B-PER")]
    assert read("a.parquet", content, "token-classification").tagged == [("a b", "B-PER O")]
    content = parquet({"text": ["a", "b"], "label": [-1, 0]}, metadata)
    assert "row 1 has the label -1" in refusal("a.parquet", content)
    assert read("a.parquet", content, minus_one="unlabelled").pairs == [("b", "O")]
    assert "names only 0 to 1" in refusal("a.parquet", parquet({"text": ["a"], "label": [2]}, metadata))


@pytest.mark.parametrize("name", ["a.conll", "a.txt", "a.bio", "a.iob", "a.tsv"])
@pytest.mark.parametrize(
    "text",
    [
        "#\tO\nAda\tB-PER\n\t\n#fun\tB-X\n#\tO\n\n\n",
        "# newdoc\n# id = 1\n# O\nAda  B-PER\n\n# text\n#fun B-X\n# O",
        "-DOCSTART- -X- -X- O\n\n# # O O\nAda NNP B-NP B-PER\n\n#fun NN O B-X\n# # O O\n",
        "Token\tTag\n#\tO\nAda\tB-PER\n\n#fun\tB-X\n#\tO\n",
        "#\tsource\tdate\n1\t#\tO\n2\tAda\tB-PER\n\n1\t#fun\tB-X\n2\t#\tO\n",
    ],
)
def test_conll(read, name, text):
    assert read(name, text, "token-classification").tagged == [("# Ada", "O B-PER"), ("#fun #", "B-X O")]


def test_conll_columns_go_by_number(read, refusal):
    text = "1\tAda\tB-PER\tO\n"
    assert "label_column=NUMBER" in refusal("a.conll", text, "token-classification")
    assert read("a.conll", text, "token-classification", label_column="3").tagged == [("Ada", "B-PER")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"tokens": ["Ada", "ran"], "pos_tags": [1, 2], "ner_tags": ["B-PER", "O"]}'),
        ("a.json", '{"tokens": [["Ada", "ran"]], "tags": [["B-PER", "O"]]}'),
        ("a.csv", "tokens,tags\n\"['Ada', 'ran']\",['B-PER' 'O']\n"),
        ("a.tsv", "words\tlabels\nAda ran\tB-PER O\n"),
    ],
)
def test_tagged_sentences_in_tables(read, name, text):
    assert read(name, text, "token-classification").tagged == [("Ada ran", "B-PER O")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text,label\n"a\nb",x\n"open,x\nc,y\n', "a.csv, line 4 has a quote that is not closed"),
        ("a.csv", 'Title\ntext,label\n"open,x\n"c, d",y\n', "a.csv, line 3 has a quote that is not closed"),
        ("a.csv", "text,label\na,x\nb, c,y\n", "a.csv, line 3 has 3 cells where the header has 2"),
        ("a.csv", "text,label\na,x\nb, c,\n", "a.csv, line 3 has 3 cells"),
        ("a.tsv", "text\tlabel\na\n", "a.tsv, line 2 has 1 cell where"),
        ("a.csv", "text,label\na, \n", "a.csv, line 2 has text but no label"),
        ("a.csv", "text,label\n", "a.csv holds no text for the train channel"),
        ("a.csv", "", "a.csv holds no text"),
        ("a.csv", "text,label\n,x\n,y\n", "Each of its 2 rows has empty text"),
        ("a.jsonl", LINES + '{"text": "a\n', "a.jsonl, line 6 is not valid JSON"),
        ("a.jsonl", '{"text": "a",}\n' + LINES, "a.jsonl, line 1 is not valid JSON"),
        ("a.jsonl", LINES + '{"text": "a"}', "a.jsonl, line 6 has no key 'label'"),
        ("a.jsonl", LINES + "7", "a.jsonl, line 6 holds 7, not a record"),
        ("a.jsonl", '{"text": "a", "label": [[1, 2]]}', "[1, 2] as its label"),
        ("a.jsonl", r'{"text": "a\ud83d", "label": 1}', "part of a character"),
        ("a.json", json.dumps(RECORDS, indent=1)[:-2], "a.json, line 21 is not valid JSON: The file ends"),
        ("a.json", '[\n{"text": "a", "label": 1},\n{"text": "b", "label": null}]', "line 3, record 2 has text but"),
        ("a.json", json.dumps({"train": RECORDS, "test": RECORDS}), "several lists of records: 'train', 'test'"),
        ("a.json", '{"text": ["a", "b"], "label": [1]}', "different lengths"),
        ("a.json", "[" * 200_000, "nested too deeply"),
        ("a.parquet", "text,label", "cannot be read as Parquet"),
        ("a.xlsx", "text,label", "cannot be read as an Excel workbook"),
        ("a.xls", "", "Save it as .xlsx"),
        ("a.zip", "", "Unpack it"),
        ("a.conll", "a\tO\n", "--task token-classification"),
    ],
    ids=short,
)
def test_what_is_broken_is_refused_with_its_place(refusal, name, content, message):
    assert message in refusal(name, content)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.conll", "a\tO\nb\n", "a.conll, line 2 does not have the 2 columns"),
        ("a.conll", "a\nb\n", "a.conll, line 1 has a word but no tag"),
        ("a.conll", "a O\n" * 100_001, "End each with an empty line"),
        ("a.jsonl", '{"tokens": ["a", "b"], "tags": ["O"]}', "line 1 has 2 tokens but 1 tags"),
        ("a.csv", "tokens,tags\n['a' ... 'b'],O O\n", "not a whole list"),
    ],
    ids=short,
)
def test_broken_tags_are_refused(refusal, name, content, message):
    assert message in refusal(name, content, "token-classification")


def test_the_limits(refusal, monkeypatch):
    assert "times its size" in refusal("a.txt.gz", gzip.compress(b"\n" * (40 << 20)), "mlm")
    monkeypatch.setattr(decoding, "MAX_LINE", 100)
    assert "line 2 is longer than 100" in refusal("a.txt", "a\n" + "b" * 200, "mlm")
    monkeypatch.setattr(json_records, "MAX_HELD", 50)
    assert "Save it as JSON Lines" in refusal("a.json", json.dumps(BY_COLUMN))


@pytest.mark.parametrize(
    ("name", "start", "row", "end"),
    [
        ("a.txt", "", "@\n", ""),
        ("a.csv", "text,id\n", "@,1\n", ""),
        ("a.jsonl", "", '{"text": "@"}\n', ""),
        ("a.json", '{"data": [', '{"text": "@"},', "{}]}"),
    ],
)
def test_a_large_file_is_not_held_in_memory(tmp_path, name, start, row, end):
    (tmp_path / name).write_text(start + row.replace("@", "word " * 2000) * 2000 + end)
    tracemalloc.start()
    try:
        assert sum(1 for _ in Reader(tmp_path / name, "mlm")) == 2000
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


def test_a_folder_of_several_forms(tmp_path):
    files = {"b.jsonl": '{"text":"b","label":1}', "a.csv": "text,label\na,1.0", "README.md": "Hi", "empty.csv": ""}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    reader = Reader(tmp_path, "classification")
    assert [file.name for file in reader.files] == ["a.csv", "b.jsonl", "empty.csv"]
    for _ in range(2):
        assert [example.text for example in reader] == ["a", "b"]
        assert (reader.count, reader.labels) == (2, {"1": 2})
    assert all(name in " ".join(reader.notes) for name in files)


def test_a_lone_file_is_read_whatever_its_name(tmp_path):
    with pytest.raises(DataError, match="validation channel"):
        list(Reader(tmp_path, "mlm", channel="validation"))
    (tmp_path / "README.md").write_text("Hi")
    assert [example.text for example in Reader(tmp_path, "mlm")] == ["Hi"]


@pytest.mark.parametrize(("name", "package"), [("a.parquet", "pyarrow"), ("A.XLSX.gz", "openpyxl")])
def test_a_form_names_its_package(refusal, monkeypatch, name, package):
    monkeypatch.setitem(sys.modules, package, None)
    assert f"pip install {package}" in refusal(name, "")
    (line,) = packages_for([name, "a.csv"], (3, 8))
    assert line.startswith(f"{package}>=")
    assert line in packages_for(None, (3, 8))


@pytest.mark.parametrize(
    ("name", "task", "count", "labels"),
    [
        ("banking77-train.csv", "classification", 10003, 77),
        ("gsm8k-train-1000.jsonl", "sft", 1000, 0),
        ("wikitext2-valid.txt", "mlm", 2461, 0),
        ("wikitext2-valid.txt", "causal-lm", 2461, 0),
        ("wnut17-train.conll", "token-classification", 3394, 13),
        ("wnut17-dev.conll", "token-classification", 1009, 13),
    ],
)
def test_the_public_files_need_no_options(public_data, name, task, count, labels):
    reader = Reader(public_data / name, task)
    words = sum(len(example.words) for example in reader)
    assert (reader.count, reader.dropped, len(reader.labels)) == (count, 0, labels)
    assert words == {"wnut17-train.conll": 62730, "wnut17-dev.conll": 15733}.get(name, 0)
