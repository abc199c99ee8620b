"""Archives from real rehearsals, under the handler services of AWS's inference toolkits and under our own server."""

import json
import os
import subprocess
import sys

import pytest

from sm_launch.entry_points.shared.unpacking import unpack
from sm_launch.serving.first_request import COMPLAINT, UNDECODABLE
from sm_launch.serving.model_process import Model
from tests.engines.environments import python_for
from tests.entry_points.hf.running import write_text
from tests.support import EXAMPLE, run_json, write
from tests.tiny_model import make_tiny_model

PROGRAMS = ("ddp_launcher.py", "smtc_launcher.py", "")
JSON = "application/json"
# A model server's worker, without its Java front end. Each program gets a process, forked after the slow imports.
WORKER = """
import json, os, sys
toolkit, model_dir, programs, requests = json.loads(sys.argv[1])
if toolkit == "pytorch":
    from sagemaker_pytorch_serving_container.handler_service import HandlerService
    from ts.context import Context, RequestProcessor
else:
    from mms.context import Context, RequestProcessor
    from sagemaker_huggingface_inference_toolkit.handler_service import HuggingFaceHandlerService as HandlerService
from mms.metrics.metrics_store import MetricsStore
from mms.service import PredictionException
if os.path.exists(model_dir + "/config.json"):
    from transformers import DistilBertForMaskedLM, pipeline

def ask(service, context, body, kind, accept):
    context.request_processor = [RequestProcessor({"Content-Type": kind, "Accept": accept})]
    try:
        (answer,) = service.handle([{"body": bytearray(body.encode("latin-1"))}], context)
    except PredictionException as error:
        return error.error_code, error.message
    return context.get_response_status(0)[0], answer if isinstance(answer, str) else answer.decode()

for program in programs:
    if os.fork() == 0:
        if program:
            os.environ["SAGEMAKER_PROGRAM"] = program
        context = Context("model", model_dir, {}, 1, None, "1")
        context.metrics = MetricsStore({0: "request"}, "model")
        service = HandlerService()
        service.initialize(context)
        # An image has no sm-launch but the archive's.
        assert "sm_launch" not in sys.modules or sys.modules["sm_launch"].__file__.startswith(model_dir)
        print("answers", json.dumps([ask(service, context, *request) for request in requests]), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0, program
"""
SCRIPT = """
import json, os
from sm_launch import Checkpoints
def model_fn(model_dir, context):
    return open(os.path.join(model_dir, "weights")).read()
def transform_fn(model, body, content_type, accept):
    return json.dumps([model, json.loads(body), Checkpoints.__name__])
if __name__ == "__main__":
    open(os.path.join(os.environ["SM_MODEL_DIR"], "weights"), "w").write("w")
"""


def rehearse(folder, *words):
    run_json("train", *words, "--nodes", 1, "--name", "r", SM_LAUNCH_HOME=str(folder))
    unpack(folder / "runs" / "r" / "model.tar.gz", folder / "model")
    return folder / "model"


def under(toolkit, model, *requests):
    """Each program's answers. The worker starts as the toolkits start it: with code/ on PYTHONPATH."""
    environment = {
        "SAGEMAKER_PROGRAM": "",
        "PYTHONPATH": f"{model / 'code'}:{os.environ['PYTHONPATH']}",
        "OMP_NUM_THREADS": "1",
    }
    job = json.dumps([toolkit, str(model), PROGRAMS, requests])
    command = [python_for("inference-toolkits"), "-c", WORKER, job]
    done = subprocess.run(command, cwd=model, env={**os.environ, **environment}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    answers = [json.loads(line[8:]) for line in done.stdout.splitlines() if line.startswith("answers ")]
    assert len(answers) == len(PROGRAMS)
    return answers


def here(framework, model, *requests):
    with Model(model, sys.executable, "ddp_launcher.py", framework) as loaded:
        answers = [loaded.ask(body.encode(), {"content-type": a, "accept": b}) for body, a, b in requests]
    return [(answer.status, answer.body.decode()) for answer in answers]


def test_the_built_in_trainers_archive(tmp_path):
    model, data = make_tiny_model(tmp_path / "tiny"), write_text(tmp_path / "data", 20)
    model = rehearse(tmp_path, "--task", "mlm", "--model", model, "--data", data, "--hp", "max_steps=2")
    requests = [
        ('{"inputs": "the [MASK] sat", "parameters": {"top_k": 2}}', JSON, JSON),
        # Only our handlers take plain text, so this shows that they were found.
        ("the [MASK] sat", "text/plain", "*/*"),
        ('{"inputs": "the cat"}', JSON, JSON),
        ("{", JSON, JSON),
    ]
    ours = here("huggingface", model, *requests)
    assert [status for status, _ in ours] == [200, 200, 400, 400]
    for toolkit in ("huggingface", "pytorch"):
        for answers in under(toolkit, model, *requests):
            assert [status for status, _ in answers] == [200, 200, 400, 400]
            for (_, answer), (_, expected) in zip(answers[:2], ours, strict=False):
                assert json.loads(answer) == [pytest.approx(row, abs=1e-5) for row in json.loads(expected)]
            assert "mask_token" in answers[2][1] and "not JSON" in answers[3][1]

    # With a predict_fn alone, the other three are Hugging Face's own.
    write(model / "code" / "inference.py", "def predict_fn(data, model): return model(data['inputs'])[0]['token']")
    requests = [requests[0], ("inputs\nthe [MASK] sat", "text/csv", JSON)]
    ours = here("huggingface", model, *requests)
    assert [status for status, _ in ours] == [200, 200]
    assert under("huggingface", model, *requests) == [[list(answer) for answer in ours]] * len(PROGRAMS)


def test_the_example_with_its_own_model_fn_and_the_toolkits_defaults(tmp_path):
    model = rehearse(tmp_path, "-f", EXAMPLE / "job.yaml")
    # A point of each spiral.
    requests = [("[[-0.5, 0], [0.5, 0]]", JSON, JSON), ("-0.5,0.0\n0.5,0.0", "text/csv", "text/csv")]
    refused = [("[[1, 2]]", "text/plain", JSON), ("[[1, 2]]", JSON, "image/png"), ('{"inputs": [[1, 2]]}', JSON, JSON)]
    refused += [("[[1, 2, 3]]", JSON, JSON), ("0.5,0\n0.5,0", "text/csv", JSON)]
    ours = here("pytorch", model, *requests, *refused)
    assert [row.index(max(row)) for row in json.loads(ours[0][1])] == [0, 1]
    assert [status for status, _ in ours] == [200, 200, 415, 406, 400, 400, 400]
    for answers in under("pytorch", model, *requests, *refused):
        assert [tuple(answer) for answer in answers[:2]] == ours[:2]
        assert all(status >= 400 for status, _ in answers[2:])


def test_handlers_in_a_script_that_uses_the_checkpoint_helper(tmp_path):
    model = rehearse(tmp_path, write(tmp_path / "source" / "train.py", SCRIPT))
    request, expected = ("[1]", JSON, JSON), [200, '["w", [1], "Checkpoints"]']
    assert here("pytorch", model, request) == [tuple(expected)]
    for toolkit in ("huggingface", "pytorch"):
        for answer, (_, complaint) in under(toolkit, model, request, (UNDECODABLE.decode("latin-1"), JSON, JSON)):
            # This is how deploy knows that a model has loaded.
            assert (answer, COMPLAINT in complaint) == (expected, True)
