import json
from collections import Counter

import pytest

from sm_launch.entry_points.data import DataError
from sm_launch.entry_points.data.labels import label_names

CHAT = ({"role": "user", "content": "Hi "}, {"role": "assistant", "content": " Yes"})
ADD = {"name": "add", "arguments": {"a": 1}}


@pytest.mark.parametrize(
    ("task", "header", "options"),
    [
        ("classification", "Sentence,Intent,id", {}),
        ("classification", "Review Text,sentiment,title", {}),
        ("classification", "text,label,label_text", {}),
        ("classification", "Avis,Note,text", {"text_column": "avis", "label_column": "Note"}),
        ("sft", "prompt,completion,id", {}),
        ("sft", "input,output,id", {}),
        ("sft", "q,a,messages", {"prompt_column": "q", "completion_column": "a"}),
    ],
)
def test_columns_are_found(read, task, header, options):
    assert read("a.csv", f"{header}\none,question,x\n", task, **options).pairs == [("one", "question")]


@pytest.mark.parametrize(
    ("task", "header", "options", "option"),
    [
        ("classification", "text,review,label", {}, "text_column"),
        ("classification", "text,category,label", {}, "label_column"),
        ("classification", "text,Text,label", {}, "text_column"),
        ("classification", "text,sentence,label", {}, "text_column"),
        ("classification", "first,second,label", {}, "text_column"),
        ("classification", "p,q,r", {}, "text_column"),
        ("classification", "text,label,r", {"label_column": "lable"}, "label_column"),
        ("causal-lm", "question,answer,id", {}, "text_column"),
        ("sft", "text,label,id", {}, "prompt_column"),
        ("sft", "prompt,chosen,rejected", {}, "completion_column"),
        ("sft", "prompt,completion,messages", {}, "text_column"),
    ],
)
def test_doubt_lists_the_columns_and_the_option(refusal, task, header, options, option):
    message = refusal("a.csv", f"{header}\none,question,x\n", task, **options)
    assert ", ".join(map(repr, header.split(","))) in message
    assert f"--hp {option}=NAME" in message


def test_prompts_and_completions_keep_their_spaces(read):
    reader = read("a.csv", 'prompt, completion\n"Q: a\n", yes \nQ: b, \n', "sft")
    assert (reader.pairs, reader.dropped) == ([("Q: a\n", " yes ")], 1)


def test_an_instruction_is_followed_by_its_input(read):
    records = [{"instruction": "Add", "input": "1 2", "output": 3}, {"instruction": "Greet", "output": "Hi"}]
    assert read("a.json", json.dumps(records), "sft").pairs == [("Add\n\n1 2", "3"), ("Greet", "Hi")]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT},
        {"prompt": "Hi", "messages": json.dumps(CHAT)},
        {"conversations": [{"from": "human", "value": "Hi "}, {"from": "gpt", "value": " Yes"}]},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {"messages": [{"role": "User", "content": [{"type": "text", "text": "Hi "}], "name": None}, CHAT[1]]},
        CHAT,
    ],
)
def test_conversations(read, record):
    assert [example.messages for example in read("a.jsonl", f"{json.dumps(record)}\n" * 2, "sft").examples] == [
        CHAT
    ] * 2


def test_a_tool_call_is_an_answer_and_silence_is_not(read, parquet):
    call = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": ADD}]}
    reader = read("a.parquet", parquet({"turns": [[CHAT[0], call], [CHAT[0]], None]}), "sft", text_column="turns")
    assert (reader.examples[0].messages, reader.count, reader.dropped) == ((CHAT[0], call), 1, 2)


@pytest.mark.parametrize("messages", ["Hi", [{"role": "user"}], [{"role": "asistant", "content": "a"}]])
def test_a_broken_conversation_is_refused(refusal, messages):
    assert "a.jsonl, line 1 has" in refusal("a.jsonl", json.dumps({"messages": messages}), "sft")


def test_labels_have_one_order():
    assert label_names("classification", Counter(["b", "10", "2", "a", "-1"]), Counter()) == (
        ["-1", "2", "10", "a", "b"],
        [],
    )
    assert label_names("token-classification", Counter(["I-X", "O", "B-X"]), Counter())[0] == ["O", "B-X", "I-X"]


@pytest.mark.parametrize(
    ("train", "validation", "warning"),
    [
        (["Lost card", "lostcard"], [], "'Lost card', 'lostcard' differ only by case or spaces"),
        (["a", "b"], ["c"], "cannot learn them: 'c'"),
        (map(str, range(20)), [], "wrong column"),
        (["1", "2.5"], [], "regression"),
        (["spam", "NaN"], [], "may stand for no label"),
    ],
)
def test_doubtful_labels_are_pointed_out(train, validation, warning):
    names, warnings = label_names("classification", Counter(train), Counter(validation))
    assert set(validation) <= set(names)
    assert len(warnings) == 1
    assert warning in warnings[0]


@pytest.mark.parametrize("mark", ["-1", "-1.0", "\u22121", "-100"])
def test_the_user_says_what_minus_one_means(read, refusal, mark):
    rows = f"text,label\na,0\nb,{mark}\nc,1\n"
    message = refusal("a.csv", rows)
    assert "line 3 has the label -1" in message
    assert "--hp minus_one=unlabelled" in message
    assert len(read("a.csv", rows, minus_one="class").labels) == 3
    reader = read("a.csv", rows, minus_one="unlabelled")
    assert (reader.pairs, reader.labels, reader.dropped) == ([("a", "0"), ("c", "1")], {"0": 1, "1": 1}, 1)
    assert "Dropped 1 row with the mark for no label: a.csv, line 3" in reader.said


def test_a_tag_can_be_the_mark_for_no_label(read, refusal):
    rows = "tokens,tags\na b,0 1\nc d,-100 1\n"
    assert "line 3 has the label -100" in refusal("a.csv", rows, "token-classification")
    assert read("a.csv", rows, "token-classification", minus_one="unlabelled").tagged == [("a b", "0 1")]


def test_one_label_is_refused():
    with pytest.raises(DataError, match="only the label 'a'"):
        label_names("classification", Counter("aa"), Counter("b"))
