import csv
import io
import json

import pytest


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def tool(name, argument):
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def calling(name, **arguments):
    return turn("assistant", "", tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}])


ASK, ANSWER, SYSTEM = turn("user", "Tide?"), turn("assistant", "High."), turn("system", "Be brief")
TIDE, TIME = tool("tide", "port"), tool("time", "zone")
CALL = {"name": "tide", "arguments": '{"port": "Hull"}'}


@pytest.fixture
def chats(read):
    return lambda *records: read("a.jsonl", "\n".join(map(json.dumps, records)), "sft")


@pytest.mark.parametrize(
    "record",
    [
        {
            "system": "Be brief",
            "conversations": [{"from": "human", "value": "Tide?"}, {"from": "gpt", "value": "High."}],
        },
        {"system": "Be brief", "messages": [SYSTEM, ASK, ANSWER]},
        {"system": "Be brief", "messages": [turn("system", ""), ASK, ANSWER]},
        {"system": None, "messages": [SYSTEM, ASK, ANSWER]},
        {"system_prompt": "Be brief", "question": "Tide?", "response": "High."},
        {"System": "Be brief", "instruction": "Tide?", "input": "", "output": "High.", "history": []},
        {"system": "Be brief", "prompt": [ASK], "completion": [ANSWER]},
        {"prompt": json.dumps([SYSTEM, ASK]), "completion": json.dumps([ANSWER])},
    ],
)
def test_a_system_prompt_is_the_first_message(chats, record):
    assert chats(record).examples[0].messages == (SYSTEM, ASK, ANSWER)


@pytest.mark.parametrize(
    "columns",
    [
        {"tools": [TIDE]},
        {"tools": json.dumps([TIDE])},
        {"tools": [json.dumps(TIDE)]},
        {"tools": repr([TIDE])},
        {"functions": [TIDE["function"]]},
        {"tools": [{**TIDE, "strict": None}]},
    ],
)
@pytest.mark.parametrize("row", [{"messages": [ASK, ANSWER]}, {"prompt": [ASK], "completion": [ANSWER]}])
def test_tools_are_read(chats, columns, row):
    (example,) = chats({**row, **columns}).examples
    assert (example.tools, example.messages) == ((TIDE,), (ASK, ANSWER))


def test_keys_that_only_the_last_record_has_are_read(chats):
    row = {"instruction": "Tide?", "output": "High."}
    late = {"input": "Hull", "system": "Be brief", "tools": [TIDE], "chat_template_kwargs": {"enable_thinking": False}}
    first, *_, last = chats(*[row] * 30, {**row, **late}).examples
    assert (first.messages, first.tools, first.template_options) == ((ASK, ANSWER), (), {})
    assert last.messages == (SYSTEM, turn("user", "Tide?\n\nHull"), ANSWER)
    assert (last.tools, last.template_options) == ((TIDE,), {"enable_thinking": False})


@pytest.mark.parametrize(
    "turns",
    [
        [turn("assistant", None, tool_calls=[{"type": "function", "function": CALL}]), turn("tool", {"m": 4})],
        [{"role": "assistant", "function_call": CALL}, turn("function", '{"m": 4}')],
        [{"from": "function_call", "value": json.dumps(CALL)}, {"from": "observation", "value": '{"m": 4}'}],
    ],
)
def test_calls_have_one_shape(chats, turns):
    (example,) = chats({"messages": [ASK, *turns, {**ANSWER, "tool_calls": []}]}).examples
    assert example.messages == (ASK, calling("tide", port="Hull"), turn("tool", '{"m": 4}'), ANSWER)


def test_tables_give_the_rows_as_they_were_written(read, chats, parquet):
    import pyarrow

    rows = [
        {"messages": [ASK, calling("tide", port="Hull")], "tools": [TIDE]},
        {"messages": [ASK, calling("time", zone="UTC")], "tools": [TIME]},
        {"messages": [ASK, ANSWER], "tools": []},
    ]
    table, saved = pyarrow.Table.from_pylist(rows), io.StringIO()
    csv.writer(saved).writerows([rows[0], *(map(json.dumps, row.values()) for row in rows)])
    readers = read("a.parquet", parquet(table.to_pydict()), "sft"), read("a.csv", saved.getvalue(), "sft")
    for reader in (*readers, chats(*table.to_pylist())):
        assert [{"messages": list(each.messages), "tools": list(each.tools)} for each in reader.examples] == rows


def test_a_null_that_was_written_stays(chats):
    call = calling("tide", port=None)
    assert chats({"messages": [ASK, call], "tools": [TIDE]}).examples[0].messages == (ASK, call)


def test_history_is_learnt_and_the_answers_in_a_prompt_are_not(chats):
    alpaca = {"instruction": "Tide?", "output": "High.", "history": [["Tide?", "High."]]}
    assert chats(alpaca).examples[0].messages == (ASK, ANSWER, ASK, ANSWER)
    trl = {"prompt": [ASK, ANSWER, ASK], "completion": [ANSWER]}
    assert chats(trl).examples[0].messages == (ASK, {**ANSWER, "weight": 0}, ASK, ANSWER)


def test_rows_with_an_empty_question_or_answer_are_dropped_and_counted(chats):
    kept = [[ASK, turn("assistant", "", reasoning_content="Hm")], [ASK, {**ANSWER, "weight": 0}, ASK, ANSWER]]
    dropped = [
        [turn("user", " "), ANSWER],
        [SYSTEM, ASK, ANSWER, turn("user", None), ANSWER],
        [ASK, turn("assistant", ""), ASK, ANSWER],
        [ASK, {**ANSWER, "weight": 0}],
        [ANSWER],
    ]
    reader = chats(*({"messages": messages} for messages in kept + dropped))
    assert ([list(example.messages) for example in reader.examples], reader.dropped) == (kept, 5)
    assert "Dropped 5 rows" in reader.said


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"system": "Be rude", "messages": [SYSTEM, ASK, ANSWER]}, "two system prompts"),
        ({"tools": "[{", "messages": [ASK, ANSWER]}, "as its tools"),
        ({"messages": [ASK, turn("assistant", "", function_call={**CALL, "arguments": '{"port'})]}, "not valid JSON"),
        ({"messages": [ASK, turn("assistant", "", tool_calls=[{"id": "1"}])]}, "names no function"),
        ({"messages": [ASK, {**ANSWER, "weight": 0.5}]}, "weight is 0.5"),
        ({"instruction": "Tide?", "output": "High.", "history": ["Tide?"]}, "in its history"),
    ],
)
def test_what_is_unclear_is_refused_by_row(refusal, record, cause):
    message = refusal("a.jsonl", json.dumps(record), "sft")
    assert "a.jsonl, line 1 has" in message
    assert cause in message
