"""Which examples are evaluated on, when the job has no validation channel."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from sm_launch.entry_points.hf import preparation
from sm_launch.entry_points.hf.model import pretrained
from sm_launch.entry_points.hf.options.parsing import Options
from sm_launch.entry_points.hf.usage_error import UsageError
from sm_launch.entry_points.shared.tasks import TASKS
from tests.entry_points.hf.running import write_records


@pytest.fixture
def split(materials, tmp_path):
    """The text and the labels of each row on either side, and the log with the validation digest at its end."""

    def run(rows, task="classification", length=32, first_split=False, family="bert", **options):
        write_records(tmp_path / "data" / "train.jsonl", rows)
        job, said = SimpleNamespace(train=tmp_path / "data", validation=None, cache_dir=tmp_path / "cache"), []
        source = pretrained.open_source(str(materials.model(task, family)), TASKS[task])
        report = SimpleNamespace(say=lambda *lines: said.extend(lines))
        data = preparation.prepare(job, TASKS[task], source, Options(**options), length, 7, report, None, first_split)

        said.append(data.validation_digest)

        def side(examples):
            for ids, labels in (examples.example(index, 0) for index in range(len(examples.lengths))):
                names = [data.label_names[label] for label in labels[labels >= 0]]
                yield source.tokenizer.decode(ids, skip_special_tokens=True), *names

        return list(side(data.train)), list(side(data.validation)), "\n".join(said)

    return run


def classes(**sizes):
    return [{"text": f"{name} {number}", "label": name} for name, size in sizes.items() for number in range(size)]


@pytest.mark.parametrize(
    ("sizes", "held"),
    [
        ({f"c{number}": 20 for number in range(77)}, {f"c{number}": 4 for number in range(77)}),
        ({"a": 4000, "b": 1000, "c": 3, "d": 2, "e": 1}, {"a": 200, "b": 50, "c": 1}),
        ({"a": 1500, "b": 500}, {"a": 150, "b": 50}),
        ({"a": 2, "b": 1}, {"a": 1}),
    ],
)
def test_each_class_gives_its_share_and_keeps_most(split, sizes, held):
    train, validation, _ = split(classes(**sizes))
    assert Counter(label for _, label in validation) == held
    assert Counter(label for _, label in train + validation) == sizes


def test_the_limit_on_evaluation_leaves_the_rest_to_train_on(split):
    train, validation, _ = split(classes(**{f"c{number}": 5 for number in range(20)}), max_eval_examples=8)
    assert (len(train), len({label for _, label in validation})) == (92, 8)


def test_models_are_scored_on_the_same_examples_whatever_their_tokenizers_and_lengths(split):
    def digest(rows, **options):
        return split(rows, **options)[2].split()[-1]

    rows = classes(a=20, b=20)
    assert digest(rows) == digest(rows, family="gpt2", length=2) != digest(rows, max_eval_examples=3)
    assert digest(rows) != digest([{**row, "label": row["label"] * 2} for row in rows])


def test_a_class_is_never_taken_out_of_training(split):
    with pytest.raises(UsageError, match="the only one with some label"):
        split(classes(a=1, b=1))


def test_copies_of_a_text_stay_on_one_side_or_the_log_says_that_they_cannot(split):
    rows = classes(a=30, b=30)
    train, validation, said = split([*rows, *rows, *({**row, "text": row["text"].upper()} for row in rows)])
    assert len(validation) == 36
    assert not set(train) & set(validation)
    assert "warning" not in said
    train, validation, said = split(classes(a=1, b=1) * 10)
    assert (len(train), set(validation)) == (16, set(train))
    assert "only what was memorised" in said


def test_repeated_texts_are_no_likelier_to_be_held_out_than_others(split):
    repeated = [{"text": f"cat {number}", "label": "a"} for number in range(200)] * 5
    validation = split([*repeated, *classes(a=1000, b=2)])[1]
    assert 0.3 < sum(text.startswith("cat") for text, _ in validation) / len(validation) < 0.7


def sentences():
    """Each is of one letter. The first ten have a tag of their own, far past the length limit."""
    for number, letter in enumerate("abcdefghijklmnopqrst"):
        yield {"tokens": [letter] * 30, "tags": ["O"] * 29 + [f"B-{letter}" if number < 10 else "B-usual"]}


def test_a_sentences_windows_and_a_tags_only_sentence_are_not_held_out_apart(split):
    train, validation, _ = split(sentences(), "token-classification", length=10)
    trained, held = ({text[0] for text, *_ in side} for side in (train, validation))
    assert (len(held), held & trained) == (4, set())
    assert held <= set("klmnopqrst")
    assert sum(len(tags) for _, *tags in validation) == 4 * 30


def test_a_checkpoint_without_a_record_gets_the_split_and_the_cut_that_it_was_trained_with(split):
    rows = classes(a=50, b=50)
    held = sorted(np.random.default_rng(7).permutation(100)[:5])
    assert split(rows, first_split=True)[1] == [(rows[at]["text"], rows[at]["label"]) for at in held]
    train = split(sentences(), "token-classification", length=10, first_split=True)[0]
    letters = np.delete(list("abcdefghijklmnopqrst"), np.random.default_rng(7).permutation(20)[0])
    assert train == [(" ".join(letter * 8), *"O" * 8) for letter in letters]


def test_a_folders_validation_file_is_evaluated_on_in_place_of_a_hold_out(split, tmp_path):
    write_records(tmp_path / "data" / "validation.jsonl", [{"text": "the cat", "label": "a"}])
    write_records(tmp_path / "data" / "test.jsonl", [{"text": "the dog", "label": "b"}])
    train, validation, _ = split(classes(a=5, b=5))
    assert (len(train), validation) == (10, [("the cat", "a")])
