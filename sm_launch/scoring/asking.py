"""Asking a loaded model about many examples, and reading its answers."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sm_launch.checks.data.data_check import columns_of
from sm_launch.entry_points.data import DataError
from sm_launch.entry_points.data.charsets import check_name
from sm_launch.entry_points.data.columns import Columns
from sm_launch.entry_points.data.examples import Example
from sm_launch.entry_points.data.labels import Shape
from sm_launch.entry_points.hf.dataset.objective import SEVERAL_LABELS
from sm_launch.entry_points.shared.tasks import TASKS, Task
from sm_launch.errors import JobError, refusal, suggestion
from sm_launch.plan import Plan
from sm_launch.planning.workload import GivenOptions
from sm_launch.serving.handler_worker import JSON
from sm_launch.serving.model_process import Model, Unpacked

_TASKS = {"MaskedLM": "mlm", "CausalLM": "sft", "LMHeadModel": "sft", "TokenClassification": "token-classification"}
_ANSWERS = ("label", "prediction", "token_str", "generated_text")


class Prediction(NamedTuple):
    value: object = None
    score: float | None = None
    # Each label's probability, if those were asked for.
    chances: dict[str, float] | None = None


@contextlib.contextmanager
def refusing_bad_data() -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise as_refusal(str(error)) from None


def as_refusal(text: str) -> JobError:
    """The readers' and the trainer's messages end with their fix, as the last sentence."""
    message, stop, fix = text.rpartition(". ")
    return refusal(f"{message}.", fix) if stop else refusal(text, "Check the file.")


def reading(plan: Plan, saved: Unpacked, given: Sequence[str]) -> tuple[Task, Columns]:
    """The model's task, and how its files are read: as in training, but for the ``given`` KEY=VALUE."""
    chosen = {key.replace("-", "_"): value for key, _, value in (each.partition("=") for each in given)}
    keys = ["task", *(field.name for field in dataclasses.fields(Columns))]
    for key in chosen.keys() - keys:
        raise refusal(
            f"--hp {key} says nothing on how to read a file.", suggestion(key, keys, f"Use {', '.join(keys)}.")
        )
    other = "regression" if saved.config.get("problem_type") == "regression" else "classification"
    kind = str(saved.config.get("architectures"))
    known = plan.task or saved.trained.task
    name = chosen.pop("task", known or next((task for ending, task in _TASKS.items() if ending in kind), other))
    if name not in (tasks := [known] if known else TASKS):
        raise refusal(f"the model's task cannot be {name}.", f"Give --hp task one of: {', '.join(tasks)}.")
    columns = dataclasses.replace(columns_of(plan) if plan.task else Columns(), **chosen)
    check_name(columns.encoding or "utf-8")
    return TASKS[name], columns


def trained_shape(plan: Plan, saved: Unpacked) -> Shape | None:
    """None for a script's model, of which it is not known."""
    return Shape(saved.trained.pairs, _has_several_labels(saved)) if plan.task or saved.trained.task else None


def _has_several_labels(saved: Unpacked) -> bool:
    return saved.config.get("problem_type") == SEVERAL_LABELS


class Asker:
    def __init__(self, model: Model, saved: Unpacked, plan: Plan, task: Task, with_chances: bool = False) -> None:
        self._model, self._task = model, task
        self._has_several = _has_several_labels(saved)
        self._is_ours, self._is_old = saved.contents.loading != "unknown", saved.contents.loading == "float32"
        # Other handlers might misread a list, so they get one only if they refuse a single text.
        self._takes_lists = self._is_ours
        self._wants_chats = saved.trained.chats or any(channel.has_chats for channel in plan.data.values())
        # How many examples are best given at a time.
        self.size = 16 if task.generates else 256
        self._parameters: dict[str, object] = {"return_full_text": False} if task.generates else {}
        if not (self._is_old and task.generates):  # The handlers of 43fb70c would pad a prompt on the wrong side.
            self._parameters["batch_size"] = 8 if task.generates else 32
        if task.head == "example" and (with_chances or self._has_several):
            self._parameters["top_k"] = None
        # Neither those handlers nor a starting model know the length of training.
        if task.head == "example" and plan.task and (length := GivenOptions(plan.options).number("max_seq_length")):
            self._parameters["max_length"] = length

    def predictions(self, examples: Sequence[Example]) -> list[Prediction]:
        # Texts of like length need the least padding.
        order = sorted(range(len(examples)), key=lambda at: len(examples[at].text) + len(examples[at].text_pair))
        answers = dict(zip(order, self._answers([examples[at] for at in order]), strict=True))
        return [self._read(answers[at]) for at in range(len(examples))]

    def _answers(self, examples: list[Example]) -> Iterator[object]:
        requests = [self._request(example) for example in examples]
        if self._takes_lists and len(requests) > 1 and all(each[1] == requests[0][1] for each in requests):
            answers, _ = self._ask([inputs for inputs, _ in requests], requests[0][1])
            if isinstance(answers, list) and len(answers) == len(requests):
                yield from answers
                return
        # One by one, which also finds the row that is at fault.
        for example, (inputs, parameters) in zip(examples, requests, strict=True):
            answer, cause = self._ask([inputs] if self._takes_lists and not self._is_ours else inputs, parameters)
            if cause and not self._takes_lists and not (in_list := self._ask([inputs], parameters))[1]:
                (answer, cause), self._takes_lists = in_list, True
            if cause:
                ours, theirs = "Correct the row.", 'Correct the row, or have the handlers take {"inputs": "text"}.'
                raise refusal(f"the model does not answer {example.where}: {cause}.", ours if self._is_ours else theirs)
            yield answer

    def _request(self, example: Example) -> tuple[object, dict[str, object]]:
        parameters = dict(self._parameters)
        if example.words:
            if self._is_old or not self._is_ours:
                return " ".join(example.words), parameters
            return example.words, {**parameters, "is_split_into_words": True}
        if example.messages or self._wants_chats:
            beside = {"tools": example.tools, "chat_template_kwargs": example.template_options}
            parameters.update((name, value) for name, value in beside.items() if value)
            return example.messages or [{"role": "user", "content": example.text}], parameters
        return {"text": example.text, "text_pair": example.text_pair} if example.text_pair else example.text, parameters

    def _ask(self, inputs: object, parameters: dict[str, object]) -> tuple[object, str]:
        """The answer, or why there is none."""
        request = {"inputs": inputs, "parameters": parameters} if self._is_ours else {"inputs": inputs}
        answer = self._model.ask(json.dumps(request).encode(), {"content-type": JSON, "accept": JSON})
        if answer.status != 200:
            return None, " ".join(json.loads(answer.body)["error"].split()).rstrip(".")
        try:
            return json.loads(answer.body), ""
        except ValueError:
            return answer.body.decode(errors="replace").strip(), ""

    def _read(self, answer: Any) -> Prediction:
        if self._task.head == "token":
            return Prediction(answer)
        each = answer if isinstance(answer, list) else [answer]
        if not all(isinstance(one, dict) and one.keys() & _ANSWERS for one in each):
            return Prediction(each[0] if len(each) == 1 else answer)
        chances = {str(one["label"]): one["score"] for one in each if one.keys() >= {"label", "score"}}
        if self._has_several or not each:
            return Prediction([name for name, chance in chances.items() if chance >= 0.5], None, chances)
        best = max(each, key=lambda one: one.get("score") or 0)
        if self._task.regresses and chances:
            return Prediction(best["score"])
        return Prediction(next(best[key] for key in _ANSWERS if key in best), best.get("score"), chances)
