"""The process that holds a model. It imports the handlers and calls them by the rules of AWS's inference toolkits.

It is run by its path, in the interpreter that ran the job, so it needs no more than Python 3.8 and imports
nothing of sm-launch. A message in either direction is a line of JSON, and then as many bytes as its ``size`` says.
"""

from __future__ import annotations

import csv
import importlib
import importlib.machinery
import inspect
import io
import json
import os
import re
import runpy
import sys
import traceback
import types
from collections.abc import Callable
from typing import IO, Any

JSON, CSV, NUMPY = "application/json", "text/csv", "application/x-npy"
STEPS = ("input_fn", "predict_fn", "output_fn")
# What torch says of a tensor that does not suit the model.
_UNSUITABLE = re.compile(r"shapes? |size of tensor|size mismatch|same dtype|scalar type|[Ee]xpected .*(input|dim)")


def send(pipe: IO[bytes], body: bytes = b"", **head: object) -> None:
    pipe.write(json.dumps({**head, "size": len(body)}).encode() + b"\n" + body)
    pipe.flush()


def receive(pipe: IO[bytes]) -> tuple[dict[str, Any], bytes]:
    line = pipe.readline()
    head = json.loads(line) if line.endswith(b"\n") else {"size": 1}
    body = pipe.read(head["size"])
    if len(body) < head["size"]:
        raise EOFError
    return head, body


class Refused(Exception):
    def __init__(self, status_code: int, message: str) -> None:
        super().__init__(message)
        self.status_code = status_code


class PyTorchDefaults:
    """Arrays in, arrays out."""

    def __init__(self) -> None:
        self.torch, self.numpy = importlib.import_module("torch"), importlib.import_module("numpy")
        self.device = "cuda" if self.torch.cuda.is_available() else "cpu"

    def model_fn(self, model_dir: str) -> object:
        found = [name for name in os.listdir(model_dir) if name.endswith((".pt", ".pth"))]
        if "model.pt" not in found and len(found) != 1:
            raise ValueError("there is no model_fn, and not exactly one TorchScript file")
        name = "model.pt" if "model.pt" in found else found[0]
        return self.torch.jit.load(os.path.join(model_dir, name), map_location=self.device)

    def input_fn(self, body: Any, content_type: str | None) -> object:
        if content_type == NUMPY:
            return self.torch.from_numpy(self.numpy.load(io.BytesIO(body), allow_pickle=False))
        if content_type not in (JSON, CSV):
            raise Refused(415, f"The content type {content_type} is not supported. Send {JSON}, {CSV} or {NUMPY}.")
        if content_type == JSON:
            array = self.numpy.array(json.loads(body))
        else:
            array = self.numpy.genfromtxt(io.StringIO(body), dtype=None, delimiter=",")
        if array.dtype.names:
            raise Refused(400, "With no input_fn, a CSV's columns must all be of one type. Write 1.0 for 1.")
        if array.dtype.kind not in "biuf" or not array.ndim:
            raise Refused(400, "With no input_fn, a request is a bare array of numbers, such as [[0.5, 1]].")
        return self.torch.FloatTensor(array)

    def predict_fn(self, data: Any, model: Any) -> object:
        with self.torch.no_grad():
            return model.to(self.device).eval()(data.to(self.device))

    def output_fn(self, prediction: Any, accept: str) -> tuple[str | bytes, str]:
        values = prediction.tolist() if isinstance(prediction, self.torch.Tensor) else prediction
        kind = next((kind for kind in accept.replace(" ", "").split(",") if kind in (JSON, CSV, NUMPY)), None)
        if kind is None:
            raise Refused(406, f"Answers are {JSON}, {CSV} or {NUMPY}, and the request accepts only {accept}.")
        if kind == JSON:
            return json.dumps(values, default=lambda array: array.tolist()), kind
        buffer = io.BytesIO()
        if kind == CSV:
            self.numpy.savetxt(buffer, values, delimiter=",", fmt="%s")
        else:
            self.numpy.save(buffer, values)
        return buffer.getvalue(), kind


class HuggingFaceDefaults:
    """``{"inputs": ..., "parameters": {...}}`` in, JSON out."""

    def model_fn(self, model_dir: str) -> object:
        path = os.path.join(os.path.dirname(os.path.abspath(__file__)), "..", "entry_points", "inference.py")
        return runpy.run_path(path)["model_fn"](model_dir)

    def input_fn(self, body: Any, content_type: str | None) -> object:
        if content_type == CSV:
            rows = list(csv.DictReader(io.StringIO(body)))
            return {"inputs": [row["inputs"] for row in rows] if "inputs" in rows[0] else rows}
        if content_type and content_type.startswith("image/"):
            return {"inputs": importlib.import_module("PIL.Image").open(io.BytesIO(body)).convert("RGB")}
        if content_type != JSON:
            raise Refused(415, f"The content type {content_type} is not supported here. Send {JSON} or {CSV}.")
        return json.loads(body)

    def predict_fn(self, data: Any, model: Callable[..., object]) -> object:
        if isinstance(data, (list, str, int, float, type(None))):
            raise Refused(400, 'With no predict_fn, a request is an object, such as {"inputs": "some text"}.')
        inputs = data.pop("inputs", data)
        return model(inputs, **(data.pop("parameters", None) or {}))

    def output_fn(self, prediction: object, accept: str) -> str:
        if accept != JSON:
            raise Refused(406, f"Answers are {JSON} here, and the request accepts only {accept}.")
        return json.dumps(prediction, allow_nan=False, default=lambda array: array.tolist())


class Service:
    def __init__(self, model_dir: str, program: str, framework: str) -> None:
        self._framework = framework
        self._module = importlib.import_module(program[: -len(".py")])
        self._context = types.SimpleNamespace(
            model_name="model", system_properties={"model_dir": model_dir, "gpu_id": 0, "batch_size": 1}
        )
        if self._has("transform_fn") and any(map(self._has, STEPS)):
            raise ValueError("transform_fn cannot be used together with input_fn, predict_fn or output_fn")
        needed = ("model_fn",) if self._has("transform_fn") else ("model_fn", *STEPS)
        if not all(map(self._has, needed)):
            self._defaults = PyTorchDefaults() if framework == "pytorch" else HuggingFaceDefaults()
        # Only PyTorch's toolkit has the two hooks.
        if framework == "pytorch" and self._has("pre_model_fn"):
            self._call("pre_model_fn", model_dir)
        self._model = self._call("model_fn", model_dir)
        if framework == "pytorch" and self._has("model_warmup_fn"):
            self._call("model_warmup_fn", model_dir, self._model)

    def answer(self, raw: bytes, headers: dict[str, str]) -> tuple[int, str, bytes]:
        """The status, the content type and the body."""
        kind, accept = headers.get("content-type"), headers.get("accept") or "*/*"
        accept = JSON if accept == "*/*" else accept
        self._context.get_request_header = lambda index, name: headers.get(name.lower())
        step = "input_fn"
        try:
            body = raw.decode() if kind in (JSON, CSV) else bytearray(raw)
            if self._has("transform_fn"):
                step = "transform_fn"
                result = self._call(step, self._model, body, kind, accept)
            else:
                data, step = self._call(step, body, kind), "predict_fn"
                prediction, step = self._call(step, data, self._model), "output_fn"
                result = self._call(step, prediction, accept)
            step = "the answer"
            if isinstance(result, tuple) and self._framework == "pytorch":
                result, accept = result[:2]
            elif "," in accept or "*" in accept:
                accept = JSON
            if not isinstance(result, (bytes, bytearray)):
                result = (result if isinstance(result, str) else json.dumps(result)).encode()
            return 200, str(accept), bytes(result)
        except Exception as error:
            status = _status(error, step)
            if status >= 500:
                traceback.print_exc()
            if isinstance(error, json.JSONDecodeError) and status < 500:
                return status, JSON, f"The request is not JSON ({error}).".encode()
            cause = str(error) if hasattr(error, "status_code") else f"{step} raised {_describe(error)}"
            return status, JSON, cause.encode(errors="replace")

    def _has(self, name: str) -> bool:
        return getattr(self._module, name, None) is not None

    def _call(self, name: str, *arguments: object) -> object:
        function = getattr(self._module if self._has(name) else self._defaults, name)
        count = len(inspect.signature(function).parameters)
        if count - len(arguments) not in (0, 1):
            raise Refused(500, f"{name} has {count} parameters, and must have {len(arguments)}, or one more: context.")
        return function(*(*arguments, self._context)[:count])


def _status(error: Exception, step: str) -> int:
    """Whose fault it is: the request's, or the model's."""
    stated = getattr(error, "status_code", None)
    if isinstance(stated, int) and 400 <= stated < 600:
        return stated
    if step == "input_fn":
        return 500 if isinstance(error, (NameError, ImportError, MemoryError, FileNotFoundError)) else 400
    if step == "output_fn":
        return 406 if re.search(r"accept|content.?type", str(error), re.IGNORECASE) else 500
    is_of_input = isinstance(error, (ValueError, TypeError, LookupError)) or type(error).__name__ == "PipelineException"
    return 400 if step != "the answer" and (is_of_input or _UNSUITABLE.search(str(error))) else 500


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _hide_sm_launch(code: str) -> None:
    """An endpoint has only what the archive holds or installs, whatever this machine has."""
    requirements = os.path.join(code, "requirements.txt")
    if os.path.isfile(requirements):
        with open(requirements, "rb") as file:
            if re.search(rb"(?im)^[^#]*sm[-_]launch", file.read()):
                return
    if not importlib.machinery.PathFinder.find_spec("sm_launch", [p for p in sys.path if p.startswith(code)]):
        sys.modules["sm_launch"] = None  # type: ignore[assignment]


def main(model_dir: str, program: str, framework: str) -> None:
    # Whatever the handlers print or read must stay out of the messages.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    if hasattr(os, "register_at_fork"):
        # A child that kept the pipe open would hide this process's death.
        os.register_at_fork(after_in_child=answers.close)
    here, code = os.path.dirname(os.path.realpath(__file__)), os.path.join(model_dir, "code")
    sys.path[:] = [code, *(place for place in sys.path if os.path.realpath(place) != here)]
    del sys.argv[1:]
    _hide_sm_launch(code)
    try:
        service = Service(model_dir, program, framework)
    except BaseException as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(code)]
        where = f" ({os.path.relpath(frames[-1].filename, model_dir)}, line {frames[-1].lineno})" if frames else ""
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        send(answers, error=_describe(error).rstrip(".") + where, missing=missing)
        return
    send(answers)
    while requests.peek(1):
        head, body = receive(requests)
        status, kind, answer = service.answer(body, head["headers"])
        send(answers, answer, status=status, kind=kind)


if __name__ == "__main__":
    main(*sys.argv[1:])
