"""Prints the installed Transformers' TrainingArguments in the terms of analysis/training_arguments.py, as JSON."""

import argparse
import contextlib
import dataclasses
import json
import re


@contextlib.contextmanager
def types_kept(of):
    """Making an HfArgumentParser rewrites the types of a class's fields, which other tests read."""
    before = [(field, field.type) for field in dataclasses.fields(of)]
    try:
        yield
    finally:
        for field, kind in before:
            field.type = kind


def describe():
    import transformers

    words = annotations()
    stock = {field.name for field in dataclasses.fields(transformers.TrainingArguments)}
    with types_kept(transformers.Seq2SeqTrainingArguments):
        parser = transformers.HfArgumentParser(transformers.Seq2SeqTrainingArguments)
    actions = parser._option_string_actions
    fields = {}
    for field in dataclasses.fields(transformers.Seq2SeqTrainingArguments):
        if field.init:
            action = actions[f"--{field.name}"]
            marks = ["seq2seq"] * (field.name not in stock) + ["required"] * action.required
            marks += ["negatable"] * isinstance(actions.get(f"--no_{field.name}"), argparse._StoreFalseAction)
            kind = {"int": "int", "float": "float", "string_to_bool": "truth"}.get(getattr(action.type, "__name__", ""))
            fields[field.name] = [kind or "any", action.nargs, sorted(marks), sorted(map(str, action.choices or ()))]
    words = {name: words[name] for name in fields}
    dashes = "--output-dir" in actions
    return {"release": transformers.__version__, "dashes": dashes, "fields": fields, "annotations": words}


def annotations():
    """Of each annotation, the words that the built-in trainer goes by."""
    import transformers

    found = {}
    for field in dataclasses.fields(transformers.Seq2SeqTrainingArguments):
        words = set(re.findall(r"\w+", str(field.type).lower())) & {"bool", "dict", "float", "int", "list", "str"}
        if "list" in words and "str" not in re.findall(r"\w+", re.sub(r"(?i)list\[.*?]", "", str(field.type))):
            words.discard("str")
        found[field.name] = "|".join(sorted(words)) or "any"
    return found


def assert_table_agrees(real):
    from sm_launch.analysis.training_arguments import Release

    release = Release.nearest(real["release"], is_sure=True)
    assert release.is_sure, f"{real['release']} is not in the table"
    assert release.has_dashes == real["dashes"]
    assert {name: field.annotation for name, field in release.fields.items()} == real["annotations"]
    listed = {name: [f.kind, f.nargs, list(f.marks), list(f.choices)] for name, f in release.fields.items()}
    assert listed == real["fields"]


if __name__ == "__main__":
    print(json.dumps(describe()))
