"""The last two stages: the archive is loaded as an endpoint would load it, and is asked once."""

import contextlib
import json
import re
from collections.abc import Sequence
from pathlib import Path

from sm_launch.console import Console
from sm_launch.entry_points.worker.small_models import RANDOM
from sm_launch.errors import JobError
from sm_launch.rehearsing.stages import Failed, Outcome
from sm_launch.runs.records import Record
from sm_launch.serving import archive_check, first_request, model_process
from sm_launch.serving.handler_worker import JSON
from sm_launch.serving.model_process import Model

# A body and its content type.
Request = tuple[bytes, str]
_QUANTIZES = re.compile(r"enough GPU RAM to fit\s+the quantized model|A GPU is needed for quantization")
_MISSING_KEY = re.compile(r"raised KeyError: '(\w+)'")
_AFTER_DECODING = re.compile(r"(predict_fn|output_fn|transform_fn|the answer) raised")
_OWN_REQUEST = "give one that the handlers take with --request"
_MOST_SHOWN = 100
# A grey square in the PPM format, which needs no library to write.
_PICTURE = b"P6 32 32 255 " + b"x" * (32 * 32 * 3), "image/x-image"


def rehearse(record: Record, outcome: Outcome, given: Request | None, inputs: Sequence[str], console: Console) -> None:
    """``inputs`` are what the script gave its model in training, as JSON."""
    plan, obstacle = record.plan, ""
    with contextlib.ExitStack() as stack:
        with outcome.timing("serve"):
            try:
                takes = archive_check.check(record.archive, plan).model.takes
            except JobError as error:
                # A script without handlers may never be meant for an endpoint.
                if plan.task or plan.handlers or given or "has no handler" not in str(error):
                    raise
                obstacle = "an endpoint needs an inference.py with model_fn to load this model"
            is_shrunk = any(RANDOM in sentence for sentence in outcome.scaled_down)
            if is_shrunk and not plan.task and Path(record.run.model_dir, "adapter_config.json").exists():
                obstacle = obstacle or "the handlers would load the full model, which this adapter does not fit"
            try:
                model = None if obstacle else stack.enter_context(model_process.loaded(record, console))
            except JobError as error:
                if not _QUANTIZES.search(str(error)):
                    raise
                model, obstacle = None, "the handlers quantize the model, which needs a GPU here and on the endpoint"
            if model is None:
                outcome.note("serve", None, obstacle)
                outcome.note("answer", None, obstacle)
                return
        outcome.note("serve", True, "the archive loads in an endpoint's handlers")
        with outcome.timing("answer"):
            values = [
                *map(json.loads, inputs),
                "The sky is blue.",
                {"question": "What is blue?", "context": "The sky is blue."},
            ]
            guesses = [body for value in values for body in (value, {"inputs": value})]
            if takes:
                guesses = [first_request.REQUESTS[takes], *(guesses if plan.handlers else ())]
            requests = [given] if given else [(json.dumps(guess).encode(), JSON) for guess in guesses]
            processor = Path(record.run.model_dir, "preprocessor_config.json")
            if not (given or takes) and processor.is_file() and b'"image_' in processor.read_bytes():
                requests.insert(0, _PICTURE)
            _ask(model, requests, [] if given else values, bool(given or (takes and not plan.handlers)), outcome)


def _ask(model: Model, requests: list[Request], values: list[object], is_sure: bool, outcome: Outcome) -> None:
    """Where the request is a guess, a complaint may show a better one."""
    faults: list[tuple[bool, bool, int, str, str]] = []
    for body, kind in requests:
        answer = model.ask(body, {"content-type": kind, "accept": JSON})
        if answer.status == 200:
            outcome.note("answer", True, f"{_brief(body)} -> {_brief(answer.body)}")
            return
        cause = json.loads(answer.body)["error"]
        faults.append((answer.status >= 500, bool(_AFTER_DECODING.match(cause)), -len(faults), _brief(body), cause))
        better = [first_request.corrected(body, cause)]
        if key := _MISSING_KEY.search(cause):
            better += [json.dumps({key[1]: value}).encode() for value in values]
        requests += [(each, kind) for each in better if (each, kind) not in requests]
    is_models_fault, was_decoded, _, shown, cause = max(faults)
    if is_sure:
        raise Failed("answer", f"{shown} -> {cause}")
    if is_models_fault or was_decoded:
        raise Failed("answer", f"{shown} -> {cause}\nThat request was a guess. If it is wrong, {_OWN_REQUEST}.")
    outcome.note("answer", None, f"every request that was guessed was refused; {_OWN_REQUEST}")


def _brief(body: bytes) -> str:
    text = " ".join(body.decode(errors="replace").split())
    return text if len(text) <= _MOST_SHOWN else f"{text[:_MOST_SHOWN]} ..."
