"""For every task, asking the served model about the validation file gives the score that training reported."""

import itertools
import json
import math
import random
import shutil

import pytest
import torch
import transformers
from seqeval.metrics.sequence_labeling import get_entities
from sklearn.metrics import f1_score

from sm_launch.entry_points.hf.dataset.batches import IGNORED
from sm_launch.entry_points.hf.dataset.corpus import MaskedExamples
from tests.entry_points.hf.running import records, write_records
from tests.entry_points.hf.served import client
from tests.entry_points.hf.tokens import masked_corpus

FIT = {"learning_rate": 2e-2, "per_device_train_batch_size": 16, "report_to": "none"}
# Unlike the entities that they stand beside, these are one token each.
FILLERS = ["the", "is", "of", "and", "on", "."]
ENTITIES = [("PART", ["KX-204"]), ("PRICE", ["12.50"]), ("ORG", ["red", "cat", "Inc."]), ("LOC", ["sea"])]
SCHEMES = {"BIO": "BBII", "IOBES": "SBIE", "BILOU": "UBIL", "bare": None}
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}{{ mood or '' }}"
    "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}{{ '<s>a:' * add_generation_prompt }}"
)


def fit(train, tmp_path, task, rows, validation=None, **options):
    channels = {
        "SM_CHANNEL_TRAIN": write_records(tmp_path / "train.jsonl", rows),
        "SM_CHANNEL_VALIDATION": write_records(tmp_path / "dev.jsonl", validation or rows),
    }
    run = train(channels, task, **{**FIT, **options})
    return run.metrics, client(run.model_dir)


def changed(folder, to, name, **settings):
    """A copy of a model, with other settings in one of its files."""
    file = shutil.copytree(folder, to, dirs_exist_ok=True) / name
    file.write_text(json.dumps({**(json.loads(file.read_text()) if file.exists() else {}), **settings}))
    return to


def sentences(count, scheme, seed=0, longest=12):
    draw, prefixes = random.Random(seed), SCHEMES[scheme]
    for _ in range(count):
        words, tags = [], []
        for _ in range(draw.randint(1, longest)):
            kind, entity = draw.choice(ENTITIES) if draw.random() < 0.5 else (None, [draw.choice(FILLERS)])
            words += entity
            if kind and prefixes:
                tags += [f"{prefix}-{kind}" for prefix in (prefixes[0] if len(entity) == 1 else prefixes[1:])]
            else:
                tags += [kind or "O"] * len(entity)
        yield {"tokens": words, "tags": tags}


def spans_of(row):
    """The entities of a row by their characters, as seqeval reads its tags."""
    tags = [tag if "-" in tag or tag == "O" else f"I-{tag}" for tag in row["tags"]]
    tags = [{"L-": "E-", "U-": "S-"}.get(tag[:2], tag[:2]) + tag[2:] for tag in tags]
    starts = [0, *itertools.accumulate(len(word) + 1 for word in row["tokens"])]
    return {(starts[first], starts[last + 1] - 1, kind) for kind, first, last in get_entities(tags)}


def entity_scores(ask, rows):
    answers = ask([" ".join(row["tokens"]) for row in rows], batch_size=5)
    found = {(at, each["start"], each["end"], each["entity_group"]) for at, one in enumerate(answers) for each in one}
    present = {(at, *span) for at, row in enumerate(rows) for span in spans_of(row)}
    right = len(found & present)
    return {
        "eval_precision": right / len(found),
        "eval_recall": right / len(present),
        "eval_f1": 2 * right / (len(found) + len(present)),
    }


def found(answer):
    return [(entity["entity_group"], entity["word"]) for entity in answer]


@pytest.mark.parametrize(
    ("scheme", "family"), [("BIO", "bert"), ("IOBES", "roberta"), ("BILOU", "gpt2"), ("bare", "distilbert")]
)
def test_entities_of_a_half_trained_model_in_sentences_of_several_windows(train, materials, tmp_path, scheme, family):
    validation = [
        *sentences(12, scheme, seed=1, longest=40),
        # BERT's tokenizer makes nothing of a zero-width space.
        {"tokens": ["the", "\u200b", "sea"], "tags": ["O", "B-PART", "B-LOC"]},
        {"tokens": ["\u200b"], "tags": ["B-PART"]},
    ]
    rows, model = list(sentences(16, scheme)), materials.model("token-classification", family)
    options = {"model": model, "max_seq_length": 16, "max_steps": 12, "per_device_eval_batch_size": 3}
    metrics, ask = fit(train, tmp_path, "token-classification", rows, validation, **options)
    served = entity_scores(ask, validation)
    assert 0 < served["eval_f1"] < 1
    assert served == pytest.approx({name: metrics[name] for name in served})


def test_a_fitted_tagger_finds_whole_entities_in_text_as_people_write_it(train, materials, tmp_path):
    # This entity is only ever past the limit, and its word has a space in it.
    late = {"tokens": ["the"] * 40 + ["big dog", "."], "tags": ["O"] * 40 + ["S-PET", "O"]}
    rows, model = [*sentences(40, "IOBES", longest=6), late, late], materials.model("token-classification", "bert")
    metrics, ask = fit(train, tmp_path, "token-classification", rows, model=model, max_seq_length=32, max_steps=50)
    assert metrics["eval_f1"] == entity_scores(ask, rows)["eval_f1"] == 1
    assert found(ask("the KX-204 is 12.50")) == [("PART", "KX-204"), ("PRICE", "12.50")]
    assert found(ask("the red cat Inc. on\n sea  sea.")) == [("ORG", "red cat Inc."), ("LOC", "sea"), ("LOC", "sea")]
    assert found(ask("(KX-204), 12.50.")) == [("PART", "KX-204"), ("PRICE", "12.50")]
    assert found(ask(["the", "sea."], is_split_into_words=True, ignore_labels=[])) == [("O", "the"), ("LOC", "sea.")]


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_classes_of_texts_that_are_cut_and_batched(train, materials, tmp_path, family):
    sides = {"padding_side": "left", "truncation_side": "left"}
    model = changed(materials.model("classification", family), tmp_path / "base", "tokenizer_config.json", **sides)
    rows = [{**row, "text": f" {row['text']}\n"} for row in records("classification", 40)]
    metrics, ask = fit(train, tmp_path, "classification", rows, model=model, max_seq_length=6, max_steps=2)
    texts, labels = [row["text"] for row in rows], [row["label"] for row in rows]
    guesses = [answer["label"] for answer in ask(texts, batch_size=7)]
    assert sum(map(str.__eq__, guesses, labels)) / len(rows) == pytest.approx(metrics["eval_accuracy"])
    assert f1_score(labels, guesses, average="macro") == pytest.approx(metrics["eval_f1"])
    chances = [{each["label"]: each["score"] for each in answer} for answer in ask(texts, top_k=None, batch_size=7)]
    loss = -sum(math.log(chance[label]) for chance, label in zip(chances, labels, strict=True)) / len(rows)
    assert loss == pytest.approx(metrics["eval_loss"], abs=1e-5)


def test_masked_words(train, materials, tmp_path, monkeypatch):
    def example(self, index, epoch):
        # A request cannot say which of its words to predict, except with the mask token.
        inputs, labels = masked(self, index, epoch)
        inputs[labels != IGNORED] = self._mask_id
        return inputs, labels

    masked = MaskedExamples.example
    monkeypatch.setattr(MaskedExamples, "example", example)
    rows = list(records("mlm", 30))
    metrics, ask = fit(train, tmp_path, "mlm", rows, max_steps=8)
    tokenizer = transformers.AutoTokenizer.from_pretrained(materials.model("mlm"))
    examples = MaskedExamples(masked_corpus(tmp_path, [row["text"] for row in rows], tokenizer), tokenizer, 0.15, 42)
    asked = [pair for pair in map(examples.example, range(len(rows)), itertools.repeat(0)) if (pair[1] >= 0).any()]
    answers = ask([tokenizer.decode(ids[1:-1]) for ids, _ in asked], top_k=1, batch_size=4)
    guesses = [(each if isinstance(each, dict) else each[0])["token"] for answer in answers for each in answer]
    labels = [label for _, row in asked for label in row if label != IGNORED]
    right = sum(guess == label for guess, label in zip(guesses, labels, strict=True))
    assert 0 < right / len(labels) == pytest.approx(metrics["eval_accuracy"])


@pytest.fixture
def sampling_base(materials, tmp_path):
    """A base model that samples and penalises, and whose tokenizer puts a token on each side of a text."""
    folder = changed(
        materials.model("causal-lm", "gpt2"),
        tmp_path / "base",
        "generation_config.json",
        _from_model_config=False,
        do_sample=True,
        temperature=50.0,
        repetition_penalty=50.0,
        min_new_tokens=9,
    )
    return changed(folder, tmp_path / "closing", "tokenizer_config.json", tokenizer_class="RobertaTokenizer")


def test_next_words(train, materials, tmp_path, sampling_base):
    rows = list(records("causal-lm", 6))
    metrics, ask = fit(train, tmp_path, "causal-lm", rows, model=sampling_base, max_steps=8)
    tokenizer = transformers.AutoTokenizer.from_pretrained(sampling_base)
    lines = [tokenizer(row["text"]).input_ids for row in rows]
    beginnings = [ids[:end] for ids in lines for end in range(1, len(ids))]
    prompts = [tokenizer.decode(ids[1:]) for ids in beginnings]
    answers = [
        one["generated_token_ids"] for (one,) in ask(prompts, max_new_tokens=1, return_tensors=True, batch_size=9)
    ]
    assert [ids[:-1] for ids in answers] == beginnings
    right = [ids[-1] == token for ids, token in zip(answers, (each for ids in lines for each in ids[1:]), strict=True)]
    assert 0 < sum(right) / len(right) == pytest.approx(metrics["eval_accuracy"])


def test_completions_in_one_batch_however_long(train, tmp_path, sampling_base):
    pairs = [
        ("the cat", " dog dog ."),
        ("a dog is on the cat and on the bird", " fish"),
        # The usual room for an answer would cost this prompt its first word, and would not hold the next answer.
        ("bird" + " a" * 110, " cat"),
        ("fish" + " a" * 110, " bird"),
        ("in", " 0123456789abcdefghijklmnopqrstuvwxyz"),
    ]
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    metrics, ask = fit(train, tmp_path, "sft", rows, model=sampling_base, max_steps=90, learning_rate=1e-2)
    assert metrics["eval_accuracy"] == 1
    answers = ask([prompt for prompt, _ in pairs], batch_size=5)
    assert answers == [[{"generated_text": prompt + completion}] for prompt, completion in pairs]
    torch.manual_seed(0)
    assert ask("the cat", do_sample=True, return_full_text=False) != [{"generated_text": " dog dog ."}]


def test_chats_whose_answers_depend_on_their_tools_and_options(train, materials, tmp_path):
    model = changed(materials.model("sft", "gpt2"), tmp_path / "base", "tokenizer_config.json", chat_template=TEMPLATE)
    question = {"role": "user", "content": "the"}
    besides = {
        "cat": {"tools": [{"name": "cat"}]},
        "dog": {"tools": [{"type": "function", "function": {"name": "dog"}}]},
        "bird": {"chat_template_kwargs": {"mood": "on a"}},
        "fish": {},
    }
    rows = [{"messages": [question, {"role": "assistant", "content": word}], **more} for word, more in besides.items()]
    metrics, ask = fit(train, tmp_path, "sft", rows, model=model, max_steps=60, learning_rate=1e-2)
    assert metrics["eval_accuracy"] == 1
    for row, more in zip(rows, besides.values(), strict=True):
        assert ask([question], **more) == ask([question], beside=more) == [{"generated_text": row["messages"]}]
