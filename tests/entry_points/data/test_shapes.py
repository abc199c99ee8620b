"""Pairs of texts, several labels for one text, and numbers."""

import json

import pytest

from sm_launch.entry_points.data import DataError
from sm_launch.entry_points.data.labels import Shape, refuse_other_shape

SETS = [("a", "b"), ("a",), ()]


def classes(reader):
    return [example.classes for example in reader.examples]


@pytest.mark.parametrize(
    ("header", "options"),
    [
        ("Hypothesis,premise", {}),
        ("sentence_B,sentence_A", {}),
        ("reply,text", {"text_pair_column": "reply"}),
        ("sentence2,sentence1", {"text_pair_column": "sentence2"}),
        ("zwei,eins", {"text_column": "eins", "text_pair_column": "zwei"}),
    ],
)
def test_pairs_are_read_in_their_own_order(read, header, options):
    reader = read("a.csv", f"{header},label\nsecond,first,x\n,lone,y\n", **options)
    assert [(each.text, each.text_pair, each.label) for each in reader.examples] == [("first", "second", "x")]
    assert (reader.shape, reader.dropped) == (Shape(pairs=True), 1)


def test_what_may_be_a_pair_is_read_only_once_the_user_has_said(read, refusal):
    table = "question,answer,label\nwhy,because,x\n"
    assert "text_pair_column=answer to read both, or --hp text_column=question" in refusal("a.csv", table)
    assert read("a.csv", table, text_column="question").shape == Shape()


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.jsonl", "\n".join(json.dumps({"text": "t", "labels": labels[::-1]}) for labels in SETS), {}),
        ("a.csv", "text,labels\nt,\"['a', 'b']\"\nt,['a']\nt,[]\n", {}),
        ("a.csv", "text,labels\nt,['a' 'b' 'a']\nt,a\nt,[]\n", {}),
        ("a.csv", 'text,labels\nt,"a, b,"\nt,a\nt,\n', {"label_separator": "comma"}),
        ("a.tsv", "text\ttags\nt\t('a', 'b')\nt\t('a',)\nt\t()\n", {"label_separator": ","}),
        ("a.csv", "text,labels\nt,a#b\nt,a\nt,\n", {"label_separator": "#"}),
        ("a.csv", "id;text;A b;a;b\n1;t;0;1.0;TRUE\n2;t;0;x;0\n3;t;1;;no\n", {"label_column": "a, b"}),
    ],
)
def test_several_labels_in_each_form(read, name, content, options):
    reader = read(name, content, **options)
    assert (classes(reader), reader.shape, reader.labels) == (SETS, Shape(several=True), {"a": 2, "b": 1})


def test_lists_of_one_label_are_plain_labels(read):
    reader = read("a.csv", "text,labels\nt,['a']\nu,['b']\n")
    assert (reader.pairs, reader.shape) == ([("t", "a"), ("u", "b")], Shape())


@pytest.mark.parametrize(
    ("labels", "name"),
    [
        (["a", "a,b"], "comma"),
        (["a|b", "b|c", "c|a"], "bar"),
        (["a", "b", "b a"], "space"),
        (["8", "8;20"], "semicolon"),
    ],
)
def test_joined_labels_are_never_taken_for_one_unasked(read, refusal, labels, name):
    table = "text\tlabel\n" + "".join(f"t\t{label}\n" for label in labels)
    assert f"label_separator={name} if so" in refusal("a.tsv", table)
    assert list(read("a.tsv", table, label_separator="none").labels) == labels
    assert read("a.tsv", table, label_separator=name).shape.several


def test_names_with_marks_in_them_stay_whole(read):
    labels = ["Arts, culture", "Sci/Tech", "good", "very good", "very bad", "Toys|Cars", "Toys|Dolls"]
    assert list(read("a.tsv", "text\tlabel\n" + "".join(f"t\t{label}\n" for label in labels)).labels) == labels


def test_other_ways_to_give_several_labels_are_pointed_out(read, refusal):
    assert "a 0 or a 1 for each label" in refusal("a.csv", 'text,labels\nt,"[0.0, 1.0, 0.0]"\n')
    assert "more labels in 'label 2'" in refusal("a.csv", "text,label,label 2\nt,a,b\n")
    assert "A,B,C for columns of 0 and 1" in refusal("a.csv", "text,toxic,insult\nt,1,0\n")
    assert "line 2 has '2' in the column 'b'" in refusal("a.csv", "text,a,b\nt,1,2\n", label_column="a,b")
    rows = "".join(f"text {number},{label}\n" for number in range(10) for label in "ab")
    assert "repeats 10 texts with another label" in read("a.csv", f"text,label\n{rows}").warnings[0]


def test_numbers_as_people_write_them(read):
    reader = read("a.csv", "text;score\na;3,5\nb;-1\nc;\u22120.25\nd;1.2E+03\ne;0,125\nTotal;1202\n", "regression")
    assert [example.value for example in reader.examples] == [3.5, -1, -0.25, 1200, 0.125]


@pytest.mark.parametrize(
    ("cell", "said"),
    [("1,234", "decimals or thousands"), ("", "has nothing"), ("nan", "plain number"), ("2.0", "has the number 2.")],
)
def test_what_is_no_number_to_learn(refusal, cell, said):
    assert said in refusal("a.csv", f"text;score\na;2\nb;{cell}\n", "regression")


def test_channels_have_one_shape():
    refuse_other_shape(Shape(several=True), Shape(), "test")
    for train, other in [(Shape(), Shape(several=True)), (Shape(pairs=True), Shape()), (Shape(), Shape(pairs=True))]:
        with pytest.raises(DataError, match="test data"):
            refuse_other_shape(train, other, "test")
