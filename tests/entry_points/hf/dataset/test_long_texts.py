"""Of a long text, only what is kept is tokenised, and that as if the whole had been."""

import random

import pytest
import transformers

from sm_launch.entry_points.data.examples import Example
from sm_launch.entry_points.default_handlers.tokens import STRETCH, shortened
from sm_launch.entry_points.hf.dataset import tokenizing
from sm_launch.entry_points.shared.tasks import TASKS
from tests.entry_points.hf.served import client
from tests.tiny_model import WORDS

_DRAW = random.Random(0)
PIECES = [*WORDS, "KX-204", "café", "北京", "🙂", "\n", "  ", "12.50", "<mask>", "[SEP]", "z" * 150]
LONG = STRETCH * 2 + 100
TEXTS = {
    "prose": "".join(_DRAW.choice(PIECES) + _DRAW.choice(["", " "]) for _ in range(4000)),
    "one word": "the" * LONG + " cat",
    "a gap": "the cat" + " " * LONG + "a dog " * 100,
    "short": "the cat",
}


@pytest.fixture(params=["bert", "roberta"])
def tokenizer(request, materials):
    return transformers.AutoTokenizer.from_pretrained(materials.model("mlm", request.param))


@pytest.mark.parametrize("name", TEXTS)
def test_the_kept_tokens_are_those_of_the_whole_text(tokenizer, name):
    text, encoder = TEXTS[name], tokenizing.Encoder(tokenizer, 50)
    whole = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    tokens = [(token, start) for token, (start, _) in zip(whole.input_ids, whole.offset_mapping, strict=True)]
    assert [token[:2] for token in encoder.tokens([text])[0]] == tokens
    assert encoder.first_ids([text], special=False) == [whole.input_ids[:51]]
    cut = tokenizer(text, truncation=True, max_length=50).input_ids
    assert next(tokenizing.mlm(encoder, [Example("", text)])).ids == cut
    assert tokenizer(shortened(tokenizer, text, 50), truncation=True, max_length=50).input_ids == cut


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that a tokenizer is given."""
    lengths, call = [], transformers.PreTrainedTokenizerBase.__call__

    def counting(self, text, *args, **keywords):
        lengths.extend(map(len, [text] if isinstance(text, str) else text))
        return call(self, text, *args, **keywords)

    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "__call__", counting)
    return lengths


HUGE = "the cat sat " * 100_000
ASKED = {"role": "user", "content": "a"}


@pytest.mark.parametrize(
    ("task", "example"),
    [
        *((task, Example("", HUGE, "one")) for task in ("mlm", "causal-lm", "classification")),
        ("sft", Example("", "a", completion=HUGE)),
        ("sft", Example("", messages=(ASKED, {"role": "assistant", "content": HUGE}))),
    ],
)
def test_the_trainer_does_not_tokenise_what_it_cuts_off(materials, tokenised, task, example):
    encoder = tokenizing.Encoder(transformers.AutoTokenizer.from_pretrained(materials.model(task)), 32)
    (encoded,) = tokenizing.encode(TASKS[task], encoder, [example])
    assert encoded.cut
    assert 0 < sum(tokenised) < len(HUGE) / 10


def test_a_sentence_of_any_length_is_tokenised_in_stretches_and_each_word_tagged_once(tokenizer, tokenised):
    words = tuple(TEXTS["prose"].split())
    encoder, tags = tokenizing.Encoder(tokenizer, 32), tuple(map(str, range(len(words))))
    (encoded,) = tokenizing.token_classification(encoder, [Example("", words=words, tags=tags)])
    assert max(tokenised) < STRETCH * 1.5 < len(TEXTS["prose"])
    assert max(len(part.ids) for part in encoded.parts) == 32
    assert [label for part in encoded.parts for label in part.labels if label >= 0] == list(range(len(words)))


def test_the_endpoint_does_not_tokenise_what_it_cuts_off(materials, tokenised):
    classify, generate = client(materials.model("classification")), client(materials.model("causal-lm"))
    assert classify(HUGE) == classify(HUGE[:2000])
    assert generate(HUGE, return_tensors=True) == generate(HUGE[-2000:], return_tensors=True)
    with pytest.raises(ValueError, match="too many tokens"):
        client(materials.model("mlm"))(HUGE + "[MASK]")
    assert 0 < sum(tokenised) < len(HUGE) / 10
