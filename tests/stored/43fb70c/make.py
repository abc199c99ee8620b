"""Make samples.tar.xz with the release 43fb70c: `python make.py FOLDER_WITH_ITS_SOURCE`. See README.md."""

import gzip
import hashlib
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import boto3
from moto.server import ThreadedMotoServer

HERE = Path(__file__).resolve().parent
ROLE = "arn:aws:iam::123456789012:role/SageMakerRole"

SCRIPT = """\
import argparse, json, os, time
from pathlib import Path

import torch.distributed as dist
from sm_launch import Checkpoints


def model_fn(model_dir):
    return json.loads(Path(model_dir, "weights.json").read_text())


def transform_fn(model, body, content_type, accept):
    return json.dumps({"answer": model["total"] * json.loads(body)["inputs"]}), "application/json"


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--pause_at", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    dist.init_process_group("gloo")
    number = int(Path(os.environ["SM_CHANNEL_TRAIN"], "number.txt").read_text())
    checkpoints = Checkpoints(every_seconds=None)
    latest = checkpoints.latest()
    state = json.loads((latest / "state.json").read_text()) if latest else {"step": 0, "total": 0}
    began_at = state["step"]
    for step in range(began_at + 1, 6):
        state = {"step": step, "total": state["total"] + number}
        if step == args.pause_at:
            print("waiting to be stopped", flush=True)
            while not checkpoints.due():
                time.sleep(0.1)
            with checkpoints.saving(step) as folder:
                (folder / "state.json").write_text(json.dumps(state))
    Path(os.environ["SM_MODEL_DIR"], "weights.json").write_text(json.dumps(state))
    metrics = {"began_at": began_at, "global_step": state["step"], "eval_loss": 1 / state["total"]}
    Path(os.environ["SM_OUTPUT_DATA_DIR"], "metrics.json").write_text(json.dumps(metrics))
"""

# The release's command line. It also notes the text behind each of a sweep's digests, since some cover paths.
COMMAND = """
import json, os, sys
import sm_launch
from sm_launch import cli
from sm_launch.sweeps import entries

assert sm_launch.__file__.startswith(os.environ["RELEASE"]), sm_launch.__file__
real = entries._digest

def digest(value):
    with open("digested.jsonl", "a") as file:
        print(json.dumps(value, sort_keys=True), file=file)
    return real(value)

entries._digest = digest
cli.main()
"""


def start(*words):
    return subprocess.Popen([sys.executable, "-c", COMMAND, *words], stdout=subprocess.PIPE, text=True)


def run(*words):
    process = start(*words)
    output = process.communicate()[0]
    assert process.returncode == 0, words
    return output


def run_until_it_pauses(*words):
    process = start(*words)
    while True:
        for log in Path("home/runs").glob("*/log.txt"):
            is_going = json.loads(log.with_name("run.json").read_text())["status"] == "InProgress"
            if is_going and "waiting to be stopped" in log.read_text():
                run("stop", log.parent.name)
                return process.communicate()
        assert process.poll() is None, words
        time.sleep(0.2)


def make_runs():
    for name, text in {"code/train.py": SCRIPT, "data/number.txt": "7\n"}.items():
        Path(name).parent.mkdir()
        Path(name).write_text(text)
    job = ["code/train.py", "--data", "train=data"]
    run_until_it_pauses("train", *job, "--name", "stopped", "--hp", "pause_at=3")
    run_until_it_pauses("sweep", *job, "--name", "pauses", "--grid", "pause_at=0,2")
    run("train", *job, "--name", "repeated", "--trials", "3", "--hp", "seed=1")

    trust = {"Effect": "Allow", "Principal": {"Service": "sagemaker.amazonaws.com"}, "Action": "sts:AssumeRole"}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [trust]})
    boto3.client("iam").create_role(RoleName=ROLE.rpartition("/")[2], AssumeRolePolicyDocument=policy)
    run("train", *job, "--name", "cloud", "--instance", "ml.g5.xlarge", "--role", ROLE, "--spot", "--budget", "5")
    # moto trains nothing, so the job is given the model of a rehearsal.
    bucket, key = json.loads(run("status", "cloud", "--json"))["model_dir"].removeprefix("s3://").split("/", 1)
    boto3.client("s3").upload_file("home/runs/repeated/model.tar.gz", bucket, key)
    run("deploy", "cloud", "--name", "tickets")

    questions = ["runs", "status stopped", "status cloud", "report pauses", "report repeated"]
    answers = {question: json.loads(run(*question.split(), "--json")) for question in questions}
    Path("answers.json").write_text(json.dumps(answers, indent=1))

    # A script that does nothing gives the plan warnings.
    Path("code/idle.py").write_text("import torch\n")
    slurm = ["--backend", "slurm", "--set", "slurm.gpus=2", "--dry-run", "--json"]
    plan = json.loads(run("train", "code/idle.py", *slurm))["plan"]
    # These two keys are long, and no record holds them.
    del plan["workers"], plan["commands"]
    Path("slurm-plan.json").write_text(json.dumps(plan, indent=1))
    Path("code/idle.py").unlink()

    texts = [text for text in Path("digested.jsonl").read_text().splitlines() if os.getcwd() in text]
    digests = {hashlib.sha256(text.encode()).hexdigest()[:12]: text for text in texts}
    Path("digests.json").write_text(json.dumps(digests, indent=1))
    Path("digested.jsonl").unlink()


def pack(root):
    places = {str(root): "@ROOT@", sys.executable: "@PYTHON@"}
    with tarfile.open(HERE / "samples.tar.xz", "w:xz") as tar:
        for path in sorted(root.rglob("*")):
            member = tarfile.TarInfo(path.relative_to(root).as_posix())
            if path.is_dir():
                member.type, member.mode = tarfile.DIRTYPE, 0o755
                tar.addfile(member)
                continue
            content = path.read_bytes()
            if path.name.endswith(".tar.gz"):
                # Uncompressed, the launchers that all these archives hold are stored once.
                member.name, content = member.name.removesuffix(".gz"), gzip.decompress(content)
                assert not any(place.encode() in content for place in places), path
            else:
                for place, placeholder in places.items():
                    content = content.replace(place.encode(), placeholder.encode())
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


def main(release):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with tempfile.TemporaryDirectory() as scratch:
        root, defaults = Path(scratch, "samples").resolve(), Path(scratch, "sagemaker.yaml")
        defaults.write_text('SchemaVersion: "1.0"\nSageMaker: {PythonSDK: {Modules: {TelemetryOptOut: true}}}\n')
        root.mkdir()
        os.chdir(root)
        os.environ.update(
            RELEASE=release,
            PYTHONPATH=os.pathsep.join([release, str(HERE.parents[1] / "guard")]),
            PYTHONDONTWRITEBYTECODE="1",
            SM_LAUNCH_HOME=str(root / "home"),
            SM_LAUNCH_TEST_AWS_LOG=str(Path(scratch, "aws.log")),
            SAGEMAKER_USER_CONFIG_OVERRIDE=str(defaults),
            AWS_ENDPOINT_URL="http://{}:{}".format(*server.get_host_and_port()),
            AWS_ACCESS_KEY_ID="testing",
            AWS_SECRET_ACCESS_KEY="testing",
            AWS_DEFAULT_REGION="us-east-1",
            AWS_EC2_METADATA_DISABLED="true",
        )
        make_runs()
        pack(root)
    server.stop()


if __name__ == "__main__":
    main(os.path.realpath(sys.argv[1]))
