"""What a model has to generate for an assistant's message, after the prompt that an endpoint would give it.

A template's transcript of a whole chat is no guide to that. Many rewrite earlier turns, some begin the answer in the
prompt, and any may leave out what it has no place for. So each answer is written as the last turn of its own chat.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from typing import Iterator, NamedTuple, Sequence

from transformers import PreTrainedTokenizerBase

from sm_launch.entry_points.data.conversations import REASONING_KEYS
from sm_launch.entry_points.data.examples import Example
from sm_launch.entry_points.default_handlers.chat_prompt import Message, with_arguments
from sm_launch.entry_points.hf.dataset.chat_template import Inexpressible, Template, own_template

# Texts to look for in what a template writes. They are letters alone, which none escapes or takes for markup.
_PART, _SEAM = "Qzxjpart", "Qzxjseam"
_THOUGHT = r"[\w:]*(?:think|thought)\w*"
# Most templates put a thought between tags such as <think>. Gemma gives it a channel.
_OPENS_THOUGHT = re.compile(rf"(?:<({_THOUGHT})>(\s*)|<\|channel>thought\n)\Z")
_CLOSES_THOUGHT = re.compile(rf"(</{_THOUGHT}>|<channel\|>)\s*\Z")
_THOUGHT_TAGS = re.compile(rf"\A(\s*</?{_THOUGHT}>)+\s*")
_INLINE_THOUGHT = re.compile(r"\s*(?:<think>)?(.*?)</think>\s*", re.DOTALL)
_REMOVE_OR_CHANGE = "Remove that from the data, or choose a --model whose template has a place for it."
# The made-up chats from which `Dialect` learns.
_MARK = "Qzxjqz"
_QUESTION: Message = {"role": "user", "content": "Hello"}
_ANSWER: Message = {"role": "assistant", "content": _MARK}
# Mistral's templates want an id of nine characters.
_CALL = {"type": "function", "id": "call00001", "function": {"name": "find", "arguments": {"what": _MARK}}}
_RESULT: Message = {"role": "tool", "name": "find", "tool_call_id": "call00001", "content": "Found"}
_TAG = re.compile(r"\s*(<[^<>]+>|\[[^\[\]]+\])")


class Exchange(NamedTuple):
    prompt: str
    answer: str


class _Continuation(NamedTuple):
    """Where a prompt and the transcript with its answer part ways: what is left of each."""

    prefill: str
    text: str


class _Reply(NamedTuple):
    """An assistant's message, with its reasoning apart, whether that came in a field or before the content."""

    # Without any reasoning.
    message: Message
    reasoning: str
    # The reasoning as the content had it, with its tags.
    inline: str


def trained_turns(messages: Sequence[Message]) -> Iterator[int]:
    """A greeting that opens a chat follows no prompt, so no model is ever asked for it."""
    for turn, message in enumerate(messages):
        if turn and message["role"] == "assistant" and message.get("weight") != 0:
            yield turn


def exchange(template: Template, messages: Sequence[Message], turn: int) -> Exchange:
    """Raises `Inexpressible`."""
    history, reply = messages[:turn], _reply(messages[turn])
    prompt = template.prompt(history)
    answer = _answer(template, history, prompt, reply)
    if _squeezed(reply.message["content"]) not in _squeezed(answer):
        raise Inexpressible(f"drops or changes the text of message {turn + 1}", _REMOVE_OR_CHANGE)
    return Exchange(prompt, answer)


def refuse_dropped_parts(template: Template, messages: Sequence[Message], turn: int) -> None:
    """Mark each part of the chat up to this answer, and see that the template writes every mark where it belongs."""
    in_prompt: dict[str, str] = {}
    in_answer: dict[str, str] = {}

    def mark(wanted: dict[str, str], part: str) -> str:
        text = f"{_PART}{len(in_prompt) + len(in_answer)}q"
        wanted[text] = part
        return text

    def marked_function(entry: Message, wanted: dict[str, str], part: str) -> Message:
        function = {**entry["function"], "name": entry["function"]["name"] + mark(wanted, part)}
        if "arguments" in function:
            arguments = {_PART: mark(wanted, f"the arguments of {part}")}
            function["arguments"] = json.dumps(arguments) if isinstance(function["arguments"], str) else arguments
        return {**entry, "function": function}

    tools = [marked_function(tool, in_prompt, "the row's tools") for tool in template.tools]
    marked = [dict(message) for message in messages[: turn + 1]]
    for number, message in enumerate(marked[:turn], 1):
        if message["role"] != "assistant" and message["content"].strip():
            message["content"] += mark(in_prompt, f"message {number}, whose role is {message['role']}")
    last = marked[turn]
    if _reply(last).message["content"].strip():
        last["content"] += mark(in_answer, f"the text of message {turn + 1}")
    if "tool_calls" in last:
        part = f"a tool call of message {turn + 1}"
        last["tool_calls"] = [marked_function(call, in_answer, part) for call in last["tool_calls"]]
    written = exchange(template._replace(tools=tools), marked, turn)
    for wanted, text in ((in_answer, written.answer), (in_prompt, written.prompt)):
        for each, part in wanted.items():
            if each not in text:
                raise Inexpressible(f"drops {part}", _REMOVE_OR_CHANGE)


def shapes(example: Example) -> list[int]:
    """For each turn, a hash of what decides the parts that a template drops up to it. One check serves many chats."""
    found, shape = [], hash((bool(example.tools), repr(example.template_options)))
    for each in example.messages:
        parts = bool(each["content"].strip()), len(each.get("tool_calls", ())), bool(_reply(each).reasoning)
        shape = hash((shape, each["role"], parts))
        found.append(shape)
    return found


def _shared_start(first: str, second: str) -> str:
    """It ends within no tag, so `<think>` and `</think>` share nothing."""
    return re.sub(r"<[^<>]*\Z", "", os.path.commonprefix([first, second]))


def _reply(message: Message) -> _Reply:
    bare = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    reasoning = next((str(message[key]) for key in REASONING_KEYS if str(message.get(key) or "").strip()), "")
    inline = _INLINE_THOUGHT.match(message["content"]) if "</think>" in message["content"] else None
    if reasoning or not inline:
        return _Reply(bare, reasoning, "")
    return _Reply({**bare, "content": message["content"][inline.end() :]}, inline[1].strip(), inline[0])


def _answer(template: Template, history: Sequence[Message], prompt: str, reply: _Reply) -> str:
    def written(**changes: str) -> _Continuation:
        return _continuation(template, history, prompt, {**reply.message, **changes})

    if reply.reasoning and _CLOSES_THOUGHT.search(prompt):
        raise Inexpressible(
            f"ends the thinking before message {len(history) + 1}, which has reasoning",
            'Turn thinking on in the row, as with "chat_template_kwargs": {"enable_thinking": true}, '
            "or remove the reasoning.",
        )
    is_opened = _OPENS_THOUGHT.search(prompt)
    if reply.inline and not is_opened:
        content = reply.inline + reply.message["content"]
        as_given = written(content=content).text
        # A template that adds a thought of its own would have the model think twice.
        if _squeezed(content) in _squeezed(as_given) and as_given.count("</think>") == content.count("</think>"):
            return as_given
    bare = written()
    if not reply.reasoning:
        return _after_prefill(prompt, bare, "")
    # Templates differ in the key that they read.
    whole = written(**dict.fromkeys(REASONING_KEYS, reply.reasoning))
    if whole != bare:
        return _after_prefill(prompt, whole, "")
    if is_opened:
        return _after_prefill(prompt, bare, reply.reasoning)
    if "</think>" in str(own_template(template.tokenizer)):
        # The model thinks aloud, and its template only keeps that out of later prompts.
        return (reply.inline or f"<think>\n{reply.reasoning}\n</think>\n\n") + _THOUGHT_TAGS.sub("", bare.text)
    raise Inexpressible(f"drops the reasoning of message {len(history) + 1}", _REMOVE_OR_CHANGE)


def _continuation(template: Template, history: Sequence[Message], prompt: str, message: Message) -> _Continuation:
    transcript = template.transcript([*history, message])
    if transcript.startswith(prompt):
        return _Continuation("", transcript[len(prompt) :])
    # Earlier turns may be written differently once there is an answer, so only what follows the last is compared.
    marked = [*history[:-1], {**history[-1], "content": history[-1]["content"] + _SEAM}]
    asked = template.prompt(marked).rpartition(_SEAM)
    answered = template.transcript([*marked, message]).rpartition(_SEAM)
    shared = len(_shared_start(asked[2], answered[2]))
    prefill = asked[2][shared:]
    if not (asked[1] and answered[1]):
        raise Inexpressible(f"drops message {len(history)}, whose role is {history[-1]['role']}", _REMOVE_OR_CHANGE)
    if prefill.strip() and not (_OPENS_THOUGHT.search(prompt) or _CLOSES_THOUGHT.search(prompt)):
        raise Inexpressible(
            f"writes message {len(history) + 1} in a way that does not follow from the prompt for it",
            "Let each answer follow a user's or a tool's message, or choose another --model.",
        )
    return _Continuation(prefill, answered[2][shared:])


def _after_prefill(prompt: str, continuation: _Continuation, reasoning: str) -> str:
    """A prompt that opens a thought leaves it to the model to close it, with `reasoning` or none in between."""
    opened, text = _OPENS_THOUGHT.search(prompt), continuation.text
    if not opened:
        return _THOUGHT_TAGS.sub("", text) if continuation.prefill.strip() else text
    closing, space = (f"</{opened[1]}>", opened[2]) if opened[1] else ("<channel|>", "")
    if text.lstrip().startswith(closing) or (closing in text and not (reasoning or continuation.prefill.strip())):
        return reasoning + text
    return f"{reasoning}{space}{closing}{space * 2}{_THOUGHT_TAGS.sub('', text)}"


def _squeezed(text: str) -> str:
    """Templates may trim and indent."""
    return "".join(text.split())


class Dialect:
    """What a few made-up chats show of a template: how it takes a call's arguments, and how it ends an answer."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._template, self._tokenizer = Template(tokenizer), tokenizer
        self._markers = {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()}
        # What the template writes after the point at which a model stops.
        self._surplus = ""
        # The token that is put after an answer, and after a call, if the template leaves the turn open.
        self._after_answer = self._after_call = ""
        # The tokens that end answers, which the saved model has to stop at. The first ends a plain answer.
        self.end_tokens: list[int] = []
        # The text that closes an answer, if it is no token at which a model could stop.
        self.spelled_ending = ""
        self._wants_json_text = not self._writes_arguments()
        # A template that fails on these chats may yet take the user's, whose answers then end with the end token.
        with contextlib.suppress(Inexpressible):
            self._learn_answers()
        if tokenizer.eos_token_id is not None and tokenizer.eos_token_id not in self.end_tokens:
            self.end_tokens.append(tokenizer.eos_token_id)
        with contextlib.suppress(Inexpressible):
            self._learn_calls()

    def spelled(self, messages: Sequence[Message]) -> list[Message]:
        """The messages in the form that the template takes."""
        return [with_arguments(each, as_text=True) for each in messages] if self._wants_json_text else list(messages)

    def closed(self, answer: str, message: Message) -> str:
        """The answer up to where a model stops."""
        if self._surplus and answer.endswith(self._surplus):
            answer = answer[: -len(self._surplus)]
        return answer.rstrip() + (self._after_call if "tool_calls" in message else self._after_answer)

    def _writes_arguments(self) -> bool:
        try:
            text = self._template.transcript([_QUESTION, _calling(1)])
        except Inexpressible:
            return False
        # That is Python's spelling of a mapping, which a template gives when it expected JSON text.
        return repr({"what": _MARK}) not in text

    def _learn_answers(self) -> None:
        chat = [_QUESTION, _ANSWER]
        last = self._template.transcript(chat).rpartition(_MARK)[2]
        earlier = self._template.prompt([*chat, _QUESTION]).rpartition(_MARK)[2]
        if not last.strip():
            self._after_answer = self._after_call = self._opening_marker(earlier)
        elif self._template.prompt([_QUESTION]).endswith(last) and (tag := _TAG.match(last)):
            # This template asks for an answer whether or not it is told to.
            self._surplus = last[tag.end() :]
        elif shared := _shared_start(last, earlier).rstrip():
            # What only the last turn has ends the document, after the model has stopped.
            self._surplus = last[len(shared) :]
        self._learn_end_token(chat)
        if not self.end_tokens:
            self.spelled_ending = self.closed(last, _ANSWER)

    def _learn_calls(self) -> None:
        if self._after_answer:
            chat = self.spelled([_QUESTION, _calling(1)])
            following = self._template.prompt([*chat, _RESULT])[len(self._template.transcript(chat)) :]
            self._after_call = self._opening_marker(following) or self._after_answer
        try:
            # With two calls, a token that only closes a call is not taken for the end of the answer.
            self._learn_end_token(self.spelled([_QUESTION, _calling(2)]))
        except Inexpressible:
            self._learn_end_token(self.spelled([_QUESTION, _calling(1)]))

    def _learn_end_token(self, chat: Sequence[Message]) -> None:
        answer = self.closed(exchange(self._template, chat, 1).answer, chat[1])
        marker = max((each for each in self._markers if answer.endswith(each)), key=len, default="")
        if marker.strip() and answer.count(marker) == 1:
            token = self._tokenizer.convert_tokens_to_ids(marker)
            if token not in self.end_tokens:
                self.end_tokens.append(token)

    def _opening_marker(self, text: str) -> str:
        """The special token that a turn begins with, which is where the model's own turn ends."""
        return max(
            (each for each in self._markers if each.strip() and text.lstrip().startswith(each)), key=len, default=""
        )


def _calling(count: int) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": [_CALL] * count}
