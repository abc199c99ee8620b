"""One property of sft, over every published chat template and every shape of conversation.

The loss reads exactly what the model would have to generate for each answer, after exactly the prompt that an endpoint
would give it, up to a token at which the saved model stops. Otherwise the row is refused, and `refused_chats.txt`
lists the template with that refusal.
"""

import functools
import itertools
import json
import re
from pathlib import Path

import pytest
from jinja2 import TemplateError

from sm_launch.entry_points.data import DataError
from sm_launch.entry_points.data.examples import Example
from sm_launch.entry_points.hf.dataset import chat_template, sft
from sm_launch.entry_points.hf.dataset.answers import Dialect
from sm_launch.entry_points.hf.dataset.batches import IGNORED
from sm_launch.entry_points.hf.dataset.encoder import Encoder
from tests.published_templates import TEMPLATES, make_tokenizer

ROW = "chats.jsonl, line 7"
# Each text of a conversation is a word in capitals that stands nowhere else.
WORD = re.compile(r"\b[A-Z]+_\d\b")
# Where each family's models stop: after an answer, and after a call if that differs. The first match counts.
END_TOKENS = {
    "olmo3_instruct.*_training": ["<|im_end|>"],
    "plain|mistral|olmo3": ["</s>"],
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "gemma4_v[26]": ["<turn|>"],
    "gemma4|diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama3": ["<|eot_id|>"],
    "muse": ["<|eot|>"],
    "phi3|phi4_mini": ["<|end|>"],
    "": ["<|im_end|>"],
}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(number):
    function = {"name": f"FIND_{number}", "arguments": {"town": f"TOWN_{number}"}}
    return {"type": "function", "id": f"call0000{number}", "function": function}


def result(number):
    return {"role": "tool", "name": "find", "tool_call_id": f"call0000{number}", "content": f"RESULT_{number}"}


PARAMETERS = {"type": "object", "properties": {"town": {"type": "string", "description": "A town"}}, "required": []}
TOOL = {"type": "function", "function": {"name": "FIND_1", "description": "TOOL_1", "parameters": PARAMETERS}}
ASK, AGAIN, SAY = user("ASK_1"), user("ASK_2"), assistant("SAY_1")
CALLING = assistant("", tool_calls=[call(1)])
THINKING = {"enable_thinking": True, "thinking": True}
SHAPES = {
    "one turn": {"messages": [ASK, assistant('<b> SAY_1, café\n\n  東京 "SAY_2"')]},
    "two turns": {"messages": [ASK, SAY, AGAIN, assistant("SAY_2")]},
    "system": {"messages": [{"role": "system", "content": "RULE_1"}, ASK, SAY, AGAIN, assistant("SAY_2")]},
    "unanswered end": {"messages": [ASK, SAY, AGAIN]},
    "weight 0": {"messages": [ASK, assistant("SAY_1", weight=0), AGAIN, assistant("SAY_2")]},
    "reasoning field": {"messages": [ASK, SAY, AGAIN, assistant("SAY_2", reasoning_content="THINK_2")]},
    "earlier reasoning": {
        "messages": [ASK, assistant("SAY_1", thinking="THINK_1"), AGAIN, assistant("SAY_2", thinking="THINK_2")],
        "template_options": THINKING,
    },
    "inline reasoning": {
        "messages": [ASK, assistant("<think>\nTHINK_1\n</think>\n\nSAY_1"), AGAIN, assistant("SAY_2")]
    },
    "thinking off": {"messages": [ASK, SAY], "template_options": {"enable_thinking": False}},
    "call": {"messages": [ASK, CALLING, result(1), SAY]},
    "tools": {"messages": [ASK, CALLING, result(1), SAY, AGAIN, assistant("SAY_2")], "tools": (TOOL,)},
    "two calls": {"messages": [ASK, assistant("", tool_calls=[call(1), call(2)]), result(1), result(2), SAY]},
    "text and call": {"messages": [ASK, assistant("SAY_1", tool_calls=[call(1)])]},
    "reasoning and call": {
        "messages": [ASK, assistant("", reasoning="THINK_1", tool_calls=[call(1)]), result(1), SAY],
        "template_options": THINKING,
    },
}


def listed_refusals():
    """Each template and shape, with the cause in its refusal."""
    refusals = {}
    for block in Path(__file__).with_name("refused_chats.txt").read_text(encoding="utf-8").split("\n\n")[1:]:
        lines = block.splitlines()
        names = " ".join(line for line in lines if not line.startswith(" ")).split()
        for shapes, cause in (line.strip().split(": ", 1) for line in lines if line.startswith(" ")):
            refusals.update(dict.fromkeys(itertools.product(names, shapes.split(", ")), cause))
    return refusals


REFUSALS = listed_refusals()


@pytest.fixture(scope="module")
def tokenizer():
    return make_tokenizer()


def trained_runs(encoded):
    """Each unbroken run of labels, with all the tokens before it."""
    for part in encoded.parts:
        assert all(label in (IGNORED, after) for label, after in zip(part.labels, part.ids[1:], strict=False))
        for is_trained, run in itertools.groupby(enumerate(part.labels), key=lambda pair: pair[1] != IGNORED):
            places, labels = zip(*run, strict=True)
            if is_trained:
                yield list(part.ids[: places[0] + 1]), list(labels)


def words_of(message):
    parts = [message.get(key, "") for key in ("reasoning_content", "thinking", "reasoning", "content", "tool_calls")]
    return set(WORD.findall(json.dumps(parts).replace("\\n", " ")))


def answered_turns(messages):
    return [turn for turn, each in enumerate(messages) if each["role"] == "assistant" and each.get("weight") != 0]


def prompt_words(example, turn):
    context = [each for each in example.messages[:turn] if each["role"] != "assistant"]
    return WORD.findall(json.dumps([context, example.tools]))


def write(tokenizer, example, messages, prompts):
    keywords = {"tools": list(example.tools) or None, "add_generation_prompt": prompts, **example.template_options}
    return tokenizer.apply_chat_template(messages, tokenize=False, **keywords)


def is_written_whole(tokenizer, dialect, example):
    """Whether the template has a place for every part, and no prompt has ended the thinking before a thought."""
    messages = dialect.spelled(example.messages)
    for turn in answered_turns(messages):
        try:
            prompt = write(tokenizer, example, messages[:turn], True)
            transcript = write(tokenizer, example, messages[: turn + 1], False)
        except (TemplateError, TypeError):
            return False
        words = words_of(messages[turn])
        if not all(word in prompt for word in prompt_words(example, turn)):
            return False
        if not all(word in transcript for word in words):
            return False
        if any("THINK_" in word for word in words) and prompt.rstrip().endswith(("</think>", "<channel|>")):
            return False
    return True


def assert_teaches_each_answer(name, tokenizer, dialect, example, encoded):
    written = functools.partial(write, tokenizer, example)
    messages = dialect.spelled(example.messages)
    ends = next(tokens for pattern, tokens in END_TOKENS.items() if re.match(pattern, name))
    for turn, (before, labels) in zip(answered_turns(messages), trained_runs(encoded), strict=True):
        message, prompt, answer = example.messages[turn], written(messages[:turn], True), tokenizer.decode(labels)
        assert before == tokenizer(prompt, add_special_tokens=False)["input_ids"]
        assert all(word in prompt for word in prompt_words(example, turn))
        assert set(WORD.findall(answer)) == words_of(message)
        assert all(answer.count(word) == 1 for word in words_of(message) if not word.startswith("FIND_"))
        end = ends[-1] if "tool_calls" in message else ends[0]
        assert answer.endswith(end)
        assert [token in dialect.end_tokens for token in labels] == [False] * (len(labels) - 1) + [True]
        # A thought that the prompt or the answer opens is closed once, before the reply.
        for opening, closing in (("<think>", "</think>"), ("<|channel>thought", "<channel|>")):
            opened = prompt.rstrip().endswith(opening) + answer.count(opening)
            assert opened == answer.count(closing) <= 1
            assert not opened or "SAY_" not in answer.partition(closing)[0]
        transcript = written(messages[: turn + 1], False)
        if transcript.startswith(prompt) and not any("THINK_" in word for word in words_of(message)):
            assert transcript.startswith(prompt + answer.removesuffix(end))


@pytest.mark.parametrize("name", ["plain", *TEMPLATES])
def test_the_loss_reads_what_the_model_has_to_generate_or_the_row_is_refused(tokenizer, name):
    tokenizer.chat_template = TEMPLATES.get(name, chat_template.PLAIN_TEMPLATE)
    encoder, chats, dialect, refused = Encoder(tokenizer, 10_000), sft.Chats(tokenizer), Dialect(tokenizer), {}
    for shape, fields in SHAPES.items():
        example = Example(ROW, **fields)
        try:
            encoded = chats.encode(encoder, example)
        except DataError as error:
            refused[name, shape] = re.fullmatch(rf"{ROW}: the model's chat template (.*)\. [^.]+\.", str(error))[1]
            assert not is_written_whole(tokenizer, dialect, example)
        else:
            assert_teaches_each_answer(name, tokenizer, dialect, example, encoded)
    assert refused == {key: cause for key, cause in REFUSALS.items() if key[0] == name}
