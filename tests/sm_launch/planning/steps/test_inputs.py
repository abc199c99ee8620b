import gzip
import http.server
import json
import socket
import threading
from pathlib import Path

import boto3
import pytest

from sm_launch import JobError, make_estimator, train
from sm_launch.bundle import downloads
from sm_launch.console import Console
from sm_launch.prepare import prepare
from sm_launch.spec import make_spec
from tests.support import ROLE, run_json, write

BODY = b"weights" * 1000
PACKED = gzip.compress(BODY)
READER = """
import argparse, json, os, pathlib
parser = argparse.ArgumentParser()
for name in ("checkpoint", "optimizer-state", "folder"):
    parser.add_argument("--" + name, type=pathlib.Path, required=True)
args = parser.parse_args()
assert json.loads(os.environ["SM_HPS"])["checkpoint"] == str(args.checkpoint)
seen = [str(args.checkpoint), args.checkpoint.read_text(), args.optimizer_state.read_text(), os.listdir(args.folder)]
pathlib.Path(os.environ["SM_OUTPUT_DATA_DIR"], os.environ["SM_CURRENT_HOST"]).write_text(json.dumps(seen))
"""
# Each path's status, headers and body.
ANSWERS = {
    "/my%20model.pt": (200, {"Content-Length": len(BODY), "ETag": '"1"'}, BODY),
    "/caf%C3%A9%201.pt": (200, {"Content-Length": len(BODY)}, BODY),
    "/moved.pt": (302, {"Location": "/my%20model.pt"}, b""),
    "/short.pt": (200, {"Content-Length": len(BODY)}, BODY[:100]),
    "/chunks.pt": (200, {"Transfer-Encoding": "chunked"}, b"2\r\nab\r\n"),
    "/loop.pt": (302, {"Location": "/loop.pt"}, b""),
    "/packed.gz": (200, {"Content-Encoding": "gzip", "Content-Length": len(PACKED)}, PACKED),
    "/gone.pt": (404, {}, b""),
    "/login.pt": (200, {"Content-Type": "text/html"}, b"<html>"),
    "/empty.pt": (200, {"Content-Length": 0}, b""),
    "/huge.pt": (200, {"Content-Length": 1 << 60}, b"x"),
    "/ftp.pt": (302, {"Location": "ftp://127.0.0.1:1/x"}, b""),
}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.server.headers = self.headers
        status, headers, body = ANSWERS[self.path.partition("?")[0]]
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server():
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_every_host_gets_each_input_and_its_path(server, tmp_path, home):
    state, folder = write(tmp_path / "it's.pt", "state"), write(tmp_path / "more" / "part", "x").parent
    inputs = [f"checkpoint={server.url}/my%20model.pt?signature=s3cr3t", f"optimizer-state={state}", f"folder={folder}"]
    script = write(tmp_path / "src" / "train.py", READER)
    run = run_json("train", script, "--nodes", 2, "--name", "a", *(f"--input={each}" for each in inputs))
    for host in ("algo-1", "algo-2"):
        path, *contents = json.loads(Path(run["output_dir"], host).read_text())
        assert path.endswith(f"{host}/input/data/input_checkpoint/my model.pt")
        assert contents == [BODY.decode(), "state", ["part"]]
    assert "s3cr3t" not in run["log"] + (home / "runs" / "a" / "run.json").read_text()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("short", "cut off after 100 of 7,000 bytes"),
        ("chunks", "cut off"),
        ("gone", "answered 404"),
        ("loop", "answered 302"),
        ("login", "a web page"),
        ("empty", "is empty"),
        ("huge", "free space"),
        ("ftp", "not HTTPS"),
    ],
)
def test_a_bad_download_stops_the_job_and_leaves_nothing(server, tmp_path, home, name, cause):
    with pytest.raises(JobError, match=f"the input checkpoint, .*{cause}"):
        train(script=write(tmp_path / "train.py", ""), inputs={"checkpoint": f"{server.url}/{name}.pt"})
    assert [path for path in home.rglob("*") if path != home / "downloads"] == []


def test_an_unchanged_file_is_kept_and_a_redirect_followed(server):
    first = downloads.fetch(f"{server.url}/moved.pt", "it", Console())
    written = first.stat().st_ino
    assert downloads.fetch(f"{server.url}/moved.pt", "it", Console()).stat().st_ino == written
    assert (first.name, first.read_bytes()) == ("moved.pt", BODY)


def test_a_query_may_name_another_file_but_a_new_signature_does_not(server):
    queries = "id=1&X-Amz-Signature=a", "id=1&X-Amz-Signature=b", "id=2&X-Amz-Signature=a"
    first, signed_anew, other = (downloads.fetch(f"{server.url}/moved.pt?{each}", "it", Console()) for each in queries)
    assert first == signed_anew != other


def test_an_address_is_taken_as_a_browser_shows_it(server):
    assert downloads.fetch(f"{server.url}/café 1.pt?é=%2F", "it", Console()).name == "café 1.pt"
    assert server.asked[-1] == "/caf%C3%A9%201.pt?%C3%A9=%2F"


def test_a_file_arrives_as_it_is_sent_and_no_password_goes_with_the_request(server, tmp_path, monkeypatch):
    monkeypatch.setenv("NETRC", str(write(tmp_path / "netrc", "default login me password mine")))
    assert downloads.fetch(f"{server.url}/packed.gz", "it", Console()).read_bytes() == PACKED
    downloads.fetch(f"{server.url}/moved.pt", "it", Console())
    assert "Authorization" not in server.headers


def test_a_failed_connection_is_reported_without_the_signature(server, monkeypatch):
    monkeypatch.setattr(downloads, "SILENCE_SECONDS", 0.5)
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as silent:
        closed.bind(("127.0.0.1", 0))
        causes = {
            f"http://127.0.0.1:{closed.getsockname()[1]}": "refused",
            f"http://127.0.0.1:{silent.getsockname()[1]}": "timed out",
            server.url.replace("http:", "https:"): "SSL",
            "http://127.0.0.1:port": "bad host or port",
        }
        for origin, cause in causes.items():
            with pytest.raises(JobError, match=cause) as refused:
                downloads.fetch(f"{origin}/a.pt?signature=s3cr3t", "it", Console())
            assert "s3cr3t" not in str(refused.value)


def test_a_dry_run_downloads_nothing_and_shows_the_paths_on_sagemaker(server, tmp_path):
    server.asked.clear()
    inputs = {"a": f"{server.url}/gone.pt", "b": "s3://bucket/x/state.pt", "c": "s3://bucket/x/", "d": None}
    job = {"script": write(tmp_path / "train.py", ""), "instance": "g5.xlarge", "inputs": inputs}
    prepared = prepare(make_spec(job))
    paths = [f"/opt/ml/input/data/input_{end}" for end in ("a/gone.pt", "b/state.pt", "c")]
    assert prepared.plan.arguments == ["--a", paths[0], "--b", paths[1], "--c", paths[2]]
    assert [each["ChannelName"] for each in prepared.request.documents["request"]["InputDataConfig"]] == [
        "input_a",
        "input_b",
        "input_c",
    ]
    assert server.asked == []


def test_an_estimator_uploads_its_inputs_beside_the_data_of_fit(aws, server):
    estimator = make_estimator(instance="g5.xlarge", role=ROLE, inputs={"checkpoint": f"{server.url}/moved.pt"})
    estimator.fit({"train": "s3://bucket/data"}, wait=False)
    channels = aws["CreateTrainingJob"]["InputDataConfig"]
    uris = {each["ChannelName"]: each["DataSource"]["S3DataSource"]["S3Uri"] for each in channels}
    bucket, key = uris["input_checkpoint"].removeprefix("s3://").split("/", 1)
    assert boto3.client("s3").get_object(Bucket=bucket, Key=key + "moved.pt")["Body"].read() == BODY
    assert uris["train"] == "s3://bucket/data"


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"inputs": {"checkpoint": "nowhere.pt"}}, "the input checkpoint is not at nowhere.pt"),
        ({"inputs": {"checkpoint": "http://files.invalid/a.pt"}}, "of the kind http"),
        ({"inputs": {"checkpoint": "s3://bucket/a"}, "hyperparameters": {"checkpoint": "b"}}, "a hyperparameter too"),
        ({"inputs": {"checkpont": "s3://bucket/a"}}, "Did you mean --checkpoint"),
    ],
)
def test_mistakes(job, words):
    with pytest.raises(JobError, match=words):
        prepare(make_spec(job), purpose="check")
