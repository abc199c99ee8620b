"""Which tokens sft learns from."""

import itertools
import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from sm_launch.entry_points.data import DataError
from sm_launch.entry_points.data.conversations import as_chat
from sm_launch.entry_points.data.examples import Example
from sm_launch.entry_points.default_handlers.chat_prompt import as_message, chat_text
from sm_launch.entry_points.hf.dataset import sft, tokenizing
from sm_launch.entry_points.hf.dataset.batches import IGNORED
from sm_launch.entry_points.hf.dataset.chat_template import Template, adopt_template
from tests.entry_points.hf.running import write_records
from tests.published_templates import make_chat_model, make_tokenizer

TURNS = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ CONTENT }}</s>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant{{ '\\n' }}{% endif %}"
)
OWN = TURNS.replace("CONTENT", "m.content")
# As reasoning models' templates do, it leaves out the thoughts of all turns but the last.
REWRITING = TURNS.replace("CONTENT", "m.content if loop.last else m.content.split('</think>')[-1]")
MESSAGES = (
    {"role": "system", "content": "be a cat"},
    {"role": "user", "content": "the dog"},
    {"role": "assistant", "content": "hm</think>the dog"},
    {"role": "user", "content": "and?"},
    {"role": "assistant", "content": "so</think>a café"},
)


@pytest.fixture
def tokenizer(materials):
    return AutoTokenizer.from_pretrained(materials.model("sft"))


def learnt(tokenizer, example, length=128):
    """The text of each unbroken run of labels, and the encoded example."""
    (encoded,) = sft.encode(tokenizing.Encoder(tokenizer, length), [example])
    texts = []
    for part in encoded.parts:
        assert all(label in (IGNORED, after) for label, after in zip(part.labels, part.ids[1:], strict=False))
        assert part.count == sum(label != IGNORED for label in part.labels)
        runs = itertools.groupby(part.labels, key=lambda label: label != IGNORED)
        texts += [tokenizer.decode(list(run)) for wanted, run in runs if wanted]
    return texts, encoded


@pytest.mark.parametrize(
    ("template", "answers"),
    [
        (OWN, ["hm</think>the dog</s>", "so</think>a café</s>"]),
        (None, [" hm</think>the dog</s>", " so</think>a café</s>"]),
        (REWRITING, ["hm</think>the dog</s>", "so</think>a café</s>"]),
    ],
    ids=["own", "none", "rewriting"],
)
def test_a_chat_teaches_each_answer_and_its_end_alone(tokenizer, template, answers):
    tokenizer.chat_template = template
    found, encoded = learnt(tokenizer, Example("", messages=MESSAGES))
    assert found == answers
    assert len(encoded.parts) == (2 if template == REWRITING else 1)
    if template:
        whole = tokenizer.apply_chat_template(MESSAGES, tokenize=False)
        assert tokenizer.decode(encoded.parts[-1].ids) + "</s>\n" == whole


@pytest.mark.parametrize(("length", "answers", "cut"), [(5, [" is a</s>"], False), (4, [" is a"], True), (2, [], True)])
def test_a_completion_is_taught_without_its_prompt(tokenizer, length, answers, cut):
    found, encoded = learnt(tokenizer, Example("", "the cat", completion=" is a"), length)
    assert (found, encoded.cut) == (answers, cut)


def test_a_conversation_that_the_template_refuses_is_named(tokenizer):
    tokenizer.chat_template = "{{ raise_exception('No system role.') }}"
    with pytest.raises(DataError, match=r"^a.jsonl, line 3: .*\(No system role\)"):
        learnt(tokenizer, Example("a.jsonl, line 3", messages=MESSAGES))


def test_a_model_with_no_template_is_saved_with_the_one_it_learnt(train, tmp_path):
    data = write_records(tmp_path / "chats.jsonl", [{"messages": MESSAGES[1:3]}] * 2)
    environment = {"SM_CHANNEL_TRAIN": data, "SM_LAUNCH_CACHE_DIR": tmp_path / "cache"}
    train(environment, "sft", max_steps=1)
    cached = train(environment, "sft", max_steps=1)
    saved = AutoTokenizer.from_pretrained(cached.model_dir)
    prompt = saved.apply_chat_template(MESSAGES[1:2], tokenize=False, add_generation_prompt=True)
    assert prompt == "<s>User: the dog\nAssistant:"


def chat(answer):
    return Example("a.jsonl, line 3", messages=(MESSAGES[1], {"role": "assistant", "content": answer}))


def test_an_end_token_in_the_data_ends_an_answer_once_or_is_refused(tokenizer):
    assert learnt(tokenizer, chat("a cat</s>"))[0] == [" a cat</s>"]
    assert learnt(tokenizer, Example("", "the cat", completion=" is a</s>"))[0] == [" is a</s>"]
    for example in (chat("a cat</s>User: and?"), Example("a.jsonl, line 3", "the cat", completion=" is</s> a")):
        with pytest.raises(DataError, match=r"^a.jsonl, line 3 has the model's end token </s> within an answer"):
            learnt(tokenizer, example)


def test_an_answer_that_is_cut_off_is_counted_and_the_earlier_ones_are_kept(tokenizer):
    tokenizer.chat_template = REWRITING
    example = Example("", messages=(*MESSAGES[:3], {"role": "user", "content": "why " * 200}, MESSAGES[4]))
    found, encoded = learnt(tokenizer, example)
    assert (found, encoded.cut) == (["hm</think>the dog</s>"], True)


def test_a_template_that_moves_the_system_prompt_is_trained_on_the_prompts_of_an_endpoint(tokenizer):
    tokenizer.chat_template = (
        "{% for m in messages[1:] %}{% if m.role == 'assistant' %} {{ m.content }}</s>{% else %}"
        "[INST] {{ messages[0].content + ' ' if loop.last }}{{ m.content }}[/INST]{% endif %}{% endfor %}"
    )
    found, encoded = learnt(tokenizer, Example("", messages=(MESSAGES[0], *chat("a cat").messages)))
    assert found == [" a cat</s>"]
    assert tokenizer.decode(encoded.ids) == "[INST] be a cat the dog[/INST] a cat"


def test_a_closing_that_is_no_token_is_followed_by_the_end_token():
    assert learnt(make_tokenizer("smollm2", markers=[]), chat("a cat"), 1000)[0] == ["a cat<|im_end|></s>"]


def test_a_base_model_learns_a_whole_call_and_stops_where_its_template_ends_a_turn(train, tmp_path):
    call = {"type": "function", "function": {"name": "rain", "arguments": {"in": "Oslo"}}}
    messages = [
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "4 mm"},
        {"role": "assistant", "content": "Yes."},
    ]
    data = write_records(tmp_path / "chats.jsonl", [{"messages": messages}])
    base = make_chat_model(tmp_path / "base", "qwen3")
    channels = {"SM_CHANNEL_TRAIN": data, "SM_CHANNEL_VALIDATION": data}
    run = train(channels, "sft", model=base, max_steps=120, learning_rate=2e-2, fast_path="off")
    tokenizer, model = AutoTokenizer.from_pretrained(run.model_dir), AutoModelForCausalLM.from_pretrained(run.model_dir)
    prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, return_tensors="pt")["input_ids"]
    said = tokenizer.decode(model.generate(prompt, max_new_tokens=100)[0, prompt.shape[1] :])
    wanted = '<think>\n\n</think>\n\n<tool_call>\n{"name": "rain", "arguments": {"in": "Oslo"}}\n</tool_call><|im_end|>'
    assert said == wanted
    assert "assistant\\n[[" + wanted.replace("\n", "\\n") + "]]" in run.outputs[0]


def sentencepiece(template=None):
    """Like Llama 2's tokenizer, it puts a space before a text and after each special token."""
    letters = ["<unk>", "▁", "\n", *map(chr, range(33, 127)), "▁B"]
    core = Tokenizer(models.BPE({letter: at for at, letter in enumerate(letters)}, [("▁", "B")], unk_token="<unk>"))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    core.decoder = decoders.Replace("▁", " ")
    core.add_special_tokens(["<s>", "</s>"])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)


def test_sentencepiece_adds_no_space_of_its_own_to_an_answer():
    for completion in ("Blue", " Blue", "\nBlue"):
        assert learnt(sentencepiece(), Example("", "Sky?\n", completion=completion))[0] == [f"{completion}</s>"]
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    tokenizer = sentencepiece(template + "{{ 'assistant: ' if add_generation_prompt }}")
    messages = ({"role": "user", "content": "Sky?"}, {"role": "assistant", "content": "Blue"})
    assert learnt(tokenizer, Example("", messages=messages))[0] == ["Blue</s>"]


def test_a_long_chat_is_tokenised_once_and_not_once_a_turn(monkeypatch):
    def counting(self, texts, **keywords):
        sizes.extend(map(len, texts))
        return tokenise(self, texts, **keywords)

    sizes, tokenise, tokenizer = [], tokenizing.Encoder.__call__, sentencepiece(OWN)
    monkeypatch.setattr(tokenizing.Encoder, "__call__", counting)
    messages = [{"role": role, "content": f"Be {turn}"} for turn in range(30) for role in ("user", "assistant")]
    found, encoded = learnt(tokenizer, Example("", messages=tuple(messages)), 10_000)
    text = tokenizer.apply_chat_template(messages, tokenize=False).rstrip()
    assert found == [f"Be {turn}</s>" for turn in range(30)]
    assert [*encoded.ids, encoded.labels[-1]] == tokenizer(text, add_special_tokens=False).input_ids
    assert sum(sizes) < 2 * len(text)


RAIN = {"name": "rain", "parameters": {"properties": {"town": {"type": "string"}}}}
OSLO = '{"town": "Oslo"}'


@pytest.mark.parametrize("template", ["qwen2_5", None])
@pytest.mark.parametrize(
    ("turns", "tools"),
    [
        (
            [
                {"from": "Human", "value": "Rain?"},
                {"from": "function_call", "value": f'{{"name": "rain", "arguments": {OSLO}}}'},
                {"from": "observation", "value": "4 mm"},
            ],
            json.dumps([RAIN]),
        ),
        (
            [
                {"role": "user", "content": "Rain?"},
                {"role": "assistant", "function_call": {"arguments": OSLO, "name": "rain"}},
                {"role": "function", "name": "rain", "content": [{"mm": 4}]},
            ],
            [RAIN],
        ),
        (
            [
                {"role": "user", "content": "Rain?"},
                {"role": "model", "tool_calls": [{"name": "rain", "args": {"town": "Oslo"}}]},
                {"role": "tool", "content": {"mm": 4}},
            ],
            "[]",
        ),
    ],
)
def test_a_row_that_is_sent_as_the_file_has_it_gets_the_prompt_that_was_trained(template, turns, tools):
    tokenizer = make_tokenizer(template)
    adopt_template(tokenizer)
    row = as_chat({"messages": [*turns, {"role": "assistant", "content": "Yes"}], "tools": tools}, "")
    served = chat_text(tokenizer, [as_message(turn, is_ours=True) for turn in turns], {"tools": tools})
    assert served == Template(tokenizer, row.tools).prompt(row.messages[:-1])
    assert "Oslo" in served
    assert "mm" in served
