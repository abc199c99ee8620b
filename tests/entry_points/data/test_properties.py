import contextlib
import csv
import io
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sm_launch.entry_points.data import DataError, json_records
from sm_launch.entry_points.shared.tasks import TASKS

# Each example overwrites the one file, so the fixtures can be shared.
quick = settings(max_examples=50, suppress_health_check=[HealthCheck.function_scoped_fixture])

texts = st.text(" \n\t\"',;|#\\{}[]ab0é€", min_size=1, max_size=12).map(str.strip).filter(bool)
pairs = st.lists(st.tuples(texts, st.sampled_from(["0", "1", "NA", "not so", "é"])), min_size=1, max_size=6)
words = st.text("#\"',=ab1é-", min_size=1, max_size=4)
sentences = st.lists(
    st.lists(st.tuples(words, st.sampled_from(["O", "B-x", "I-x"])), min_size=1, max_size=4), min_size=1
)
keys = st.sampled_from("text label messages role content tokens tags prompt completion data columns 0".split())
documents = st.recursive(
    st.none() | st.booleans() | st.floats() | texts | st.just("user"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=8,
)


@quick
@given(
    pairs=pairs,
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    title=st.sampled_from([[], [["An export, May"], []]]),
    swap=st.sampled_from([1, -1]),
)
def test_a_table_comes_back(read, pairs, delimiter, quoting, encoding, title, swap):
    saved = io.StringIO()
    rows = [row[::swap] for row in [("text", "label"), *pairs]]
    csv.writer(saved, delimiter=delimiter, quoting=quoting).writerows(title + rows)
    named = encoding if encoding == "cp1252" else None
    assert read("a.csv", saved.getvalue().encode(encoding), encoding=named).pairs == pairs


@quick
@given(pairs=pairs, size=st.integers(1, 9), indent=st.sampled_from([None, 1]), escaped=st.booleans())
def test_json_comes_back_wherever_its_pieces_end(read, monkeypatch, pairs, size, indent, escaped):
    records = [{"text": text, "label": label, "score": -1.5e-7} for text, label in pairs]
    text = json.dumps({"version": 1.25e30, "data": records}, indent=indent, ensure_ascii=escaped)
    monkeypatch.setattr(json_records, "pieces", lambda _: (text[at : at + size] for at in range(0, len(text), size)))
    monkeypatch.setattr(json_records, "_LOOKAHEAD", 1)
    monkeypatch.setattr(json_records, "_is_json_lines", lambda _: False)
    assert read("a.json", text).pairs == pairs


@settings(quick, max_examples=15)
@given(pairs=pairs)
def test_the_other_forms_agree(read, workbook, parquet, pairs):
    records = [{"text": text, "label": label} for text, label in pairs]
    assert read("a.jsonl", "\n".join(map(json.dumps, records))).pairs == pairs
    assert read("a.xlsx", workbook(S=[("text", "label"), *pairs])).pairs == pairs
    assert (
        read("a.parquet", parquet(dict(zip(("text", "label"), zip(*pairs, strict=True), strict=True)))).pairs == pairs
    )


@quick
@given(sentences=sentences, separator=st.sampled_from(" \t"), end=st.sampled_from(["\n\n", "\n\t\n", "\r\n\r\n\r\n"]))
def test_conll_comes_back(read, sentences, separator, end):
    text = end.join("\n".join(map(separator.join, sentence)) for sentence in sentences)
    examples = read("a.conll", text, "token-classification").examples
    assert [list(zip(example.words, example.tags, strict=True)) for example in examples] == sentences


@quick
@given(document=documents)
def test_any_json_is_read_or_refused(read, document):
    for task in TASKS:
        with contextlib.suppress(DataError):
            read("a.json", json.dumps(document), task)


@pytest.mark.parametrize("form", ["csv", "tsv", "json", "conll", "xlsx", "parquet"])
@settings(quick, max_examples=30)
@given(at=st.floats(0, 1), cut=st.integers(0, 9), noise=st.binary(max_size=3) | texts.map(str.encode))
def test_a_damaged_file_is_read_or_refused(read, workbook, parquet, form, at, cut, noise):
    whole = {
        "csv": lambda: b'text,label\n"a, b",x\n',
        "tsv": lambda: b'text\tlabel\n"a\nb"\tx\n',
        "json": lambda: b'{"data": [{"text": "a", "label": 1}]}',
        "conll": lambda: b"# id\na\tO\n\nb\tO\n",
        "xlsx": lambda: workbook(S=[("text", "label"), ("a", "x")]),
        "parquet": lambda: parquet({"text": ["a"], "label": ["x"]}),
    }[form]()
    start = int(at * len(whole))
    task = "token-classification" if form == "conll" else "classification"
    with contextlib.suppress(DataError):
        read(f"a.{form}", whole[:start] + noise + whole[start + cut :], task)
