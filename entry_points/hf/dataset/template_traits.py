"""What a few made-up chats show of a template: how it takes a call's arguments, and how it ends an answer."""

from __future__ import annotations

import contextlib
import re
from typing import TYPE_CHECKING, Sequence

from sm_launch.entry_points.default_handlers.chat_prompt import Message, with_arguments
from sm_launch.entry_points.hf.dataset import answers
from sm_launch.entry_points.hf.dataset.chat_template import Inexpressible, Template

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MARK = "Qzxjqz"
_QUESTION: Message = {"role": "user", "content": "Hello"}
_ANSWER: Message = {"role": "assistant", "content": _MARK}
# Mistral's templates want an id of nine characters.
_CALL = {"type": "function", "id": "call00001", "function": {"name": "find", "arguments": {"what": _MARK}}}
_RESULT: Message = {"role": "tool", "name": "find", "tool_call_id": "call00001", "content": "Found"}
_TAG = re.compile(r"\s*(<[^<>]+>|\[[^\[\]]+\])")


class Dialect:
    """How one tokenizer's template differs from others."""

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
        elif shared := answers.shared_start(last, earlier).rstrip():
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
        answer = self.closed(answers.exchange(self._template, chat, 1).answer, chat[1])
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
