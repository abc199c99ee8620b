import asyncio
import contextlib
import http.client
import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import botocore.session
import psutil
import pytest

from sm_launch.errors import JobError
from sm_launch.plan import Allocation, Rehearsal
from sm_launch.serving import predict_input
from sm_launch.serving.model_process import MOST_BYTES
from sm_launch.serving.server import bind
from tests.sm_launch.serving.serving_runs import MODEL_FN, OURS, archive_with, command, finished
from tests.support import COMMAND, wait_until, write

HANDLERS = """
import json, os, time
print("noise at import")
def model_fn(model_dir, context):
    assert context.system_properties["model_dir"] == model_dir
    return open(os.path.join(model_dir, "weights.bin")).read()
def input_fn(body, content_type):
    return json.loads(body)
def predict_fn(data, model):
    os.write(1, b"noise\\n")
    if data["inputs"] == "fault":
        raise RuntimeError("the model broke")
    if data["inputs"] == "crash":
        os._exit(7)
    if "mark" in data:
        open(data["mark"], "w").close()
    while "until" in data and not os.path.exists(data["until"]):
        time.sleep(0.01)
    if data["inputs"] == "hang":
        time.sleep(600)
    return "x" * (7 << 20) if data["inputs"] == "long" else [model, data["inputs"], os.environ["SAGEMAKER_PROGRAM"]]
def output_fn(prediction, accept):
    if accept not in ("application/json", "text/plain"):
        raise ValueError(f"cannot accept {accept}")
    return json.dumps(prediction)
"""
TRANSFORM = "def transform_fn(model, body, content_type, accept): return body, 'text/x-echo'\n"


@contextlib.contextmanager
def serving(record, ending):
    before = set(os.listdir(record.folder))
    words = [*COMMAND, "serve", record.run.name, "--port", "0"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield server, int(re.search(r"http://127\.0\.0\.1:(\d+)", server.stdout.readline())[1])
            server.send_signal(ending)
            assert "KeyboardInterrupt" not in server.communicate(timeout=60)[1]
        finally:
            server.kill()
    assert server.returncode == 0
    assert set(os.listdir(record.folder)) == before


def post(port, body, **headers):
    body = json.dumps(body).encode() if isinstance(body, dict) else body
    headers = {"Content-Type": "application/json", **headers}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/invocations", body, headers)
    try:
        response = urllib.request.urlopen(request, timeout=60)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, json.load(response), response.headers["Content-Type"]


def test_the_contract_and_every_kind_of_failure(nothing_left):
    with serving(finished(archive_with(HANDLERS)), signal.SIGINT) as (server, port):
        assert urllib.request.urlopen(f"http://127.0.0.1:{port}/ping").status == 200
        listening = [each.laddr for each in psutil.Process(server.pid).net_connections() if each.status == "LISTEN"]
        assert listening == [("127.0.0.1", port)]
        for body, headers, status, cause in [
            (b"{", {}, 400, "not JSON"),
            (b"\xff", {}, 400, "utf-8"),
            (b"[" * 100_000, {}, 400, "Recursion"),
            (b"{}", {}, 400, "'inputs'"),
            ({"inputs": "a"}, {"Accept": "image/png"}, 406, "image/png"),
            ({"inputs": "fault"}, {}, 500, "the model broke"),
            ({"inputs": "crash"}, {}, 500, "status 7"),
            ({"inputs": "long"}, {}, 500, "The answer is larger"),
            (b" " * (MOST_BYTES + 1), {}, 413, "6,291,456"),
        ]:
            answer = post(port, body, **headers)
            assert (answer[0], cause in answer[1]["error"]) == (status, True), answer
        assert post(port, b'{"inputs": "a"}'.ljust(MOST_BYTES))[0] == 200
        assert post(port, {"inputs": "é"}, Accept="text/plain") == (200, ["w", "é", "ddp_launcher.py"], "text/plain")
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(lambda n: post(port, {"inputs": n})[1][1], range(12))) == list(range(12))

        # Neither request is ever finished.
        chunk = b"%x\r\n%s\r\n" % (MOST_BYTES + 1, bytes(MOST_BYTES + 1))
        for header, sent in [(("Content-Length", 1 << 40), b""), (("Transfer-Encoding", "chunked"), chunk)]:
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
                connection.putrequest("POST", "/invocations")
                connection.putheader(*header)
                connection.endheaders(sent)
                assert connection.getresponse().status == 413


def test_a_request_ends_with_its_client_if_it_is_waiting_and_with_sigterm_if_it_is_not(tmp_path, nothing_left):
    with ThreadPoolExecutor(1) as pool:
        with serving(finished(archive_with(HANDLERS)), signal.SIGTERM) as (_, port):
            busy, free, unwanted = (tmp_path / name for name in ("busy", "free", "unwanted"))
            first = pool.submit(post, port, {"inputs": 1, "mark": str(busy), "until": str(free)})
            wait_until(busy.exists)
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as impatient:
                impatient.request("POST", "/invocations", json.dumps({"inputs": 2, "mark": str(unwanted)}))
                # Each of these is answered only after the server has seen what came before it.
                urllib.request.urlopen(f"http://127.0.0.1:{port}/ping").close()
            urllib.request.urlopen(f"http://127.0.0.1:{port}/ping").close()
            free.touch()
            assert (first.result()[0], post(port, {"inputs": 3})[0], unwanted.exists()) == (200, 200, False)

            pending = pool.submit(post, port, {"inputs": "hang", "mark": str(tmp_path / "mark")})
            wait_until((tmp_path / "mark").exists)
        assert pending.result()[0] == 503


def test_answers_are_not_held_back_by_nagles_algorithm():
    async def accept():
        accepted = asyncio.Queue()
        async with await asyncio.start_server(lambda _, writer: accepted.put_nowait(writer), sock=bind(0)) as server:
            with (
                socket.create_connection(server.sockets[0].getsockname()),
                contextlib.closing(await accepted.get()) as w,
            ):
                return w.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)

    assert asyncio.run(accept())


def test_the_limit_is_sagemakers():
    operation = botocore.session.Session().get_service_model("sagemaker-runtime").operation_model("InvokeEndpoint")
    assert {shape.members["Body"].metadata["max"] for shape in (operation.input_shape, operation.output_shape)} == {
        MOST_BYTES
    }


def test_a_busy_port_is_one_line(capfd):
    finished(archive_with(HANDLERS))
    with socket.create_server(("127.0.0.1", 0)) as other:
        done = command(capfd, "serve", "r", "--port", str(other.getsockname()[1]))
    assert done.status == 2 and re.fullmatch(r"error: the port \d+ is in use\. .*--port.*\n", done.text)


@pytest.mark.parametrize(
    ("handlers", "cause"),
    [
        ("def model_fn(d):\n  open('absent')\n" + TRANSFORM, r"FileNotFoundError.*code/inference.py, line 2"),
        ("import os\nos.absent\n" + MODEL_FN + TRANSFORM, "has no attribute 'absent'"),
        ("import os\ndef model_fn(d): os._exit(3)\n" + TRANSFORM, "status 3"),
        ("def model_fn(a, b, c): pass\n" + TRANSFORM, "model_fn has 3 parameters"),
        ("import sm_launch.runs.records\n" + MODEL_FN + TRANSFORM, "ModuleNotFoundError.*sm_launch"),
    ],
)
def test_a_model_that_does_not_load_is_one_line(capfd, handlers, cause):
    record = finished(archive_with(handlers))
    done = command(capfd, "serve", "r", "--port", "0")
    assert done.status == 2 and re.fullmatch(f"error: the model does not load: .*{cause}.*\n", done.text)
    assert sorted(os.listdir(record.folder)) == ["model.tar.gz", "run.json"]


def test_a_missing_torch_is_one_line(capfd, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    rehearsal = Rehearsal(hosts=1, workers=1, python=str(tmp_path / "bin" / "python"))
    finished(archive_with(OURS, **{"model.pt": ""}), rehearsal=rehearsal)
    done = command(capfd, "predict", "r", "[1]")
    assert done.status == 2 and re.fullmatch(r"error: serving this model needs torch, .*`local`\.\n", done.text)


@pytest.mark.parametrize("image", [None, "trainer.sqsh"])
def test_a_slurm_run_is_served_by_its_interpreter_unless_that_is_in_an_image(capfd, tmp_path, image):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    python = str(tmp_path / "bin" / "python")
    handlers = f"import sys\n{MODEL_FN}def transform_fn(model, body, kind, accept): return sys.executable"
    finished(archive_with(handlers), allocation=Allocation(options={}, python=python, image=image))
    assert command(capfd, "predict", "r", "[1]").out == f"{sys.executable if image else python}\n"


def test_predict_prints_the_answer_alone(capfd):
    finished(archive_with(HANDLERS))
    done = command(capfd, "predict", "r", "[MASK] is [b]bold")
    assert (done.status, json.loads(done.out)) == (0, ["w", "[MASK] is [b]bold", "ddp_launcher.py"])
    for given, status, cause in [('{"inputs": ', 2, "(400): The request is not JSON"), ("fault", 1, "model broke")]:
        done = command(capfd, "predict", "r", given)
        assert (done.status, done.out, cause in done.text) == (status, "", True)


def test_an_older_archives_handlers_find_the_helper_that_it_holds(capfd):
    helper = {"code/_sm_launch/sm_launch/__init__.py": "SHIPPED = 1"}
    finished(archive_with("from sm_launch import SHIPPED\n" + MODEL_FN + TRANSFORM, **helper))
    assert command(capfd, "predict", "r", "[1]").out == "[1]\n"


def test_the_spellings_of_an_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"piped\n")))
    (tmp_path / "a.json").write_text("[1]")
    (tmp_path / "a.csv").write_text("1,2")
    (tmp_path / "words").write_text("from a file\n")
    (tmp_path / "image").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    (tmp_path / "large").write_bytes(b"x" * (MOST_BYTES - 1))
    texts = {"-": "piped", "@words": "from a file", **{text: text for text in ("words", "007", "42", "@you are kind")}}
    assert {given: json.loads(predict_input.read(given, None)[0])["inputs"] for given in texts} == texts
    assert predict_input.read("a.json", None) == predict_input.read("[1]", None) == (b"[1]", "application/json")
    assert predict_input.read("@a.csv", None) == predict_input.read("1,2", "text/csv") == (b"1,2", "text/csv")
    for given, cause in [("@absent", "cannot be read"), (" ", "empty"), ("@large", "limit"), ("@image", "not text")]:
        with pytest.raises(JobError, match=cause):
            predict_input.read(given, None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_gives_its_text_in_any_encoding_and_a_guess_is_said(tmp_path, capsys, encoding):
    text = "Die Gebühr für die Überweisung ist zu hoch, schöne Grüße"
    (tmp_path / "a.txt").write_bytes(f"{text}\r\n".encode(encoding))
    assert json.loads(predict_input.read(str(tmp_path / "a.txt"), None)[0]) == {"inputs": text}
    assert ("Guessed the encoding" in capsys.readouterr().err) is (encoding == "cp1252")


def test_a_files_name_is_never_taken_for_a_text_and_a_sentence_always_is(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("new.csv", "my rows.csv", "rows.jsonl", "data/validation.csv"):
        write(tmp_path / name, "a")
    refused = {
        **dict.fromkeys(["neww.csv", "new.cvs"], "does not exist.* Did you mean new.csv"),
        **dict.fromkeys(["other.TXT", "dta/a.parquet", "~/no such.json", "data/more rows.xlsx"], "does not exist"),
        "my rowss.csv": "Did you mean my rows.csv",
        "rows.jsonl": "@rows.jsonl",
        "data/": "is a folder",
    }
    for given, cause in refused.items():
        with pytest.raises(JobError, match=f"(?s){cause}"):
            predict_input.read(given, None)
    sentences = ["I cannot open new.csv", "see data/validation.csv", "data", "example.com", "12.50", "and/or", "..."]
    for text in [*sentences, "https://example.com/a.json", "Hello.", "/help"]:
        assert json.loads(predict_input.read(text, None)[0]) == {"inputs": text}


def test_handlers_may_spell_out_the_endpoints_model_folder(capfd):
    handlers = "def model_fn(model_dir): return open('/opt/ml/model/weights.bin').read()\n"
    finished(archive_with(handlers + "def transform_fn(model, body, kind, accept): return model * 3, 'text/plain'\n"))
    done = command(capfd, "predict", "r", "hello")
    assert done.out.strip() == "www", done.text


def test_an_image_reaches_the_handlers_as_hugging_faces_toolkit_decodes_it():
    import io

    from PIL import Image

    from sm_launch.serving.handler_worker import HuggingFaceDefaults

    Image.new("L", (3, 2)).save(body := io.BytesIO(), "png")
    image = HuggingFaceDefaults().input_fn(body.getvalue(), "image/x-image")["inputs"]
    assert (image.size, image.mode) == ((3, 2), "RGB")
