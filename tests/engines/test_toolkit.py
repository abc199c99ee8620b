"""Our bundle and request under AWS's own training toolkit, beside our rehearsal of the same job."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import boto3
import pytest
from moto.sagemaker.models import sagemaker_backends
from moto.sagemaker.responses import SageMakerResponse

from sm_launch import make_estimator, train
from sm_launch.aws.s3 import split_uri
from tests.cloud import command as cli
from tests.engines.environments import python_for
from tests.support import AWKWARD, EXAMPLE, PROBE, ROLE, wait_until, with_dns, write

HOSTS = ["algo-1", "algo-2"]
TRAIN = "import torch, torch.distributed as d; d.init_process_group('gloo'); d.barrier(); d.destroy_process_group()\n"
TOOLKITS = ["toolkit-5.1.2", "toolkit-newest"]
pytestmark = pytest.mark.usefixtures("nothing_left")


def start_toolkit(name, request, folder, hosts=HOSTS, **variables):
    """Lay out what the service gives a container for the request, and run the toolkit's `train` on each host."""
    command, dns, processes = python_for(name).with_name("train"), with_dns(folder), []
    channel = {"TrainingInputMode": "File", "S3DistributionType": "FullyReplicated", "RecordWrapperType": "None"}
    group = {"instance_group_name": "homogeneousCluster", "instance_type": "local", "hosts": hosts}
    for host in hosts:
        resources = {"current_host": host, "hosts": hosts, "network_interface_name": "lo", "instance_groups": [group]}
        configs = {
            "hyperparameters": request["HyperParameters"],
            "inputdataconfig": {each["ChannelName"]: channel for each in request.get("InputDataConfig", [])},
            "resourceconfig": {
                **resources,
                "current_instance_type": "local",
                "current_group_name": "homogeneousCluster",
            },
        }
        for file, config in configs.items():
            write(folder / host / "input" / "config" / f"{file}.json", json.dumps(config))
        for path in ("model", "output/data"):
            (folder / host / path).mkdir(parents=True)
        write(folder / "dns" / host, "")
        env = {
            **os.environ,
            **dns,
            **request.get("Environment", {}),
            "SAGEMAKER_BASE_DIR": str(folder / host),
            "SAGEMAKER_TRAINING_MODULE": "sagemaker_pytorch_container.training:main",
            "TRAINING_JOB_NAME": request["TrainingJobName"],
            **variables,
        }
        with open(folder / f"{host}.log", "w") as log:
            processes.append(subprocess.Popen([command], env=env, stdout=log, stderr=subprocess.STDOUT))
    return processes


def statuses_of(processes):
    wait_until(lambda: None not in [process.poll() for process in processes], seconds=300)
    return [process.returncode for process in processes]


def run_toolkit(name, request, folder):
    return statuses_of(start_toolkit(name, request, folder))


def comparable(path, root):
    """What a worker saw, without what has to differ: the root of its tree, and where the bundle came from."""
    seen = json.loads(path.read_text().replace(str(root), "/opt/ml"))
    variables = {k: v for k, v in seen["env"].items() if k.startswith("SM_") and not k.startswith("SM_LAUNCH_")}
    variables["SM_TRAINING_ENV"] = {**json.loads(variables["SM_TRAINING_ENV"]), "module_dir": None}
    ours = {name: seen["env"][name] for name in ("RANK", "NCCL_DEBUG", "SM_LAUNCH_CHECKPOINT_DIR")}
    return {**variables, **ours, "SM_MODULE_DIR": None, "argv": seen["argv"], "cwd": seen["cwd"]}


@pytest.mark.parametrize("toolkit", TOOLKITS)
def test_the_script_sees_what_it_saw_in_the_rehearsal(aws, toolkit, tmp_path, home, monkeypatch):
    job = {
        "script": write(tmp_path / "src" / "train.py", PROBE + TRAIN),
        "data": {"train": write(tmp_path / "rows.txt", "a row")},
        "hyperparameters": {**AWKWARD, "lr": "3e-5", "n": 3, "flag": True, "layers": [1, 2]},
        "environment": {"NCCL_DEBUG": "INFO"},
        "instance": "ml.m5.xlarge",
        "nodes": 2,
        "name": "job",
    }
    rehearsed = train(**job)
    (home / "runs" / "job").rename(tmp_path / "rehearsed")
    train(**job, role=ROLE, wait=False)
    assert run_toolkit(toolkit, aws["CreateTrainingJob"], tmp_path) == [0, 0], (tmp_path / "algo-1.log").read_text()

    assert rehearsed.status == "Completed"
    for host in HOSTS:
        there = comparable(tmp_path / host / "output" / "data" / f"{host}-0.json", tmp_path / host)
        here = comparable(tmp_path / "rehearsed" / "output" / f"{host}-0.json", home / "runs" / "job" / "hosts" / host)
        assert there == here
        assert AWKWARD["shell"] in there["argv"]


def test_an_sdk_call_starts_the_script_as_the_sdk_and_its_toolkit_do(aws, tmp_path):
    from sagemaker.pytorch import PyTorch

    script = """
        import json, os, sys
        if "a branch that is not taken" in sys.argv:
            from accelerate import Accelerator
            Accelerator()
        variables = {name: os.getenv(name) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "SM_MODEL_DIR")}
        with open(os.environ["SM_OUTPUT_DATA_DIR"] + "/seen.json", "w") as file:
            json.dump([sys.argv[1:], os.getcwd(), variables], file)
    """
    options = {"a_flag": "", "fsdp_mode": '"full_shard auto_wrap"', "lr": 3e-5, "map": {"b": 2, "a": 1}, "on": True}
    call = {"entry_point": "train.py", "source_dir": str(write(tmp_path / "src" / "train.py", script).parent)}
    call |= {"instance_type": "ml.m5.xlarge", "instance_count": 1, "framework_version": "2.6.0", "py_version": "py312"}
    ours, seen = make_estimator(**call, role=ROLE, hyperparameters=options), []
    theirs = PyTorch(**call, role=ROLE, hyperparameters=options, sagemaker_session=ours.sagemaker_session)
    for estimator, folder in ((ours, tmp_path / "ours"), (theirs, tmp_path / "theirs")):
        estimator.fit(wait=False)
        assert statuses_of(start_toolkit("toolkit-5.1.2", aws["CreateTrainingJob"], folder, HOSTS[:1])) == [0]
        seen.append((folder / "algo-1" / "output" / "data" / "seen.json").read_text().replace(str(folder), ""))
    assert seen[0] == seen[1]
    assert "full_shard auto_wrap" in json.loads(seen[0])[0]


def test_a_setup_py_runs_and_a_failure_stays_a_failure(aws, tmp_path):
    write(
        tmp_path / "src" / "setup.py", "from setuptools import setup; setup(name='probe', version='1', py_modules=[])"
    )
    # The PyTorch toolkit reports success when it finds these words in what a script printed.
    message = "terminate called after throwing an instance of 'gloo::EnforceNotMet'"
    script = write(
        tmp_path / "src" / "deep" / "train.py",
        f"import os, time\nif os.environ['RANK'] == '1': raise ValueError({message!r})\ntime.sleep(600)",
    )
    train(script=script, source_dir=tmp_path / "src", instance="ml.m5.xlarge", nodes=2, role=ROLE, wait=False)
    assert run_toolkit("toolkit-newest", aws["CreateTrainingJob"], tmp_path) == [1, 1]
    for host in HOSTS:
        reason = Path(tmp_path, host, "output", "failure").read_text()
        assert reason == f"algo-2, rank 1 raised ValueError: {message} (deep/train.py, line 2)"


def test_with_no_signal_a_job_saves_at_its_limit_and_when_stopped(aws, tmp_path, monkeypatch, capsys):
    jobs, s3 = sagemaker_backends["123456789012"]["us-east-1"].training_jobs, boto3.client("s3")

    def stop_training_job(response):
        jobs[response._get_param("TrainingJobName")].training_job_status = "Stopping"
        return "{}"

    def train_until(folder, hosts, interrupt, **variables):
        """Be the service for the latest job: start it, interrupt it without a signal, and upload what it leaves."""
        request = aws["CreateTrainingJob"]
        job, log = jobs[request["TrainingJobName"]], folder / "algo-1.log"
        job.training_job_status, job.training_start_time = "InProgress", time.time()
        job.secondary_status_transitions = []
        processes = start_toolkit("toolkit-newest", request, folder, hosts, **variables)
        wait_until(lambda: " loss " in log.read_text())
        interrupt(job)
        assert statuses_of(processes) == [0] * len(hosts), log.read_text()
        assert job.training_job_status == "Stopping"
        job.training_job_status = "Stopped"
        bucket, prefix = split_uri(request["CheckpointConfig"]["S3Uri"])
        for path in filter(Path.is_file, (checkpoints := folder / "algo-1" / "checkpoints").rglob("*")):
            s3.upload_file(path, bucket, f"{prefix.rstrip('/')}/{path.relative_to(checkpoints)}")
        with tarfile.open(folder / "model.tar.gz", "w:gz") as archive:
            archive.add(folder / "algo-1" / "model", ".")
        s3.upload_file(folder / "model.tar.gz", *split_uri(job.model_artifacts["S3ModelArtifacts"]))
        return cli(capsys, "status", "job")[1], log.read_text()

    def run_out_of_time(job):
        job.training_start_time = time.time() - 3600 + 5

    monkeypatch.setattr(SageMakerResponse, "stop_training_job", stop_training_job, raising=False)
    job = {"script": EXAMPLE / "train.py", "hyperparameters": {"steps": 10**7}, "max_run": 3600}
    train(**job, instance="ml.m5.xlarge", nodes=2, role=ROLE, name="job", wait=False)
    shown, _ = train_until(tmp_path / "first", HOSTS, run_out_of_time)
    ending = r"Stopped at its time limit. It got to step [\d,]+ of 10,000,000, and left (checkpoint-\d+) and a model."
    checkpoint = re.search(ending, shown)[1]
    assert "Stopped: job" in shown and "as far as it was trained" in shown and "sm-launch resume job" in shown

    assert cli(capsys, "resume", "job", "--no-wait")[0] == 0
    second = tmp_path / "second"
    shutil.copytree(tmp_path / "first" / "algo-1" / "checkpoints", second / "algo-1" / "checkpoints")
    # This job has no route to SageMaker's API, so it hears of the stop through S3.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        no_route = {"AWS_ENDPOINT_URL_SAGEMAKER": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        shown, log = train_until(second, ["algo-1"], lambda _: cli(capsys, "stop", "job", "--no-wait"), **no_route)
    assert f"resuming from {checkpoint}" in log
    assert "`sm-launch stop` still lets it save" in log
    assert re.search(r"Stopped on request. It got to .* and a model.", shown)
    assert cli(capsys, "fetch", "job", tmp_path / "model")[0] == 0
    answer = "import inference, torch; assert inference.model_fn('..')(torch.ones(1, 2)).isfinite().all()"
    subprocess.run([sys.executable, "-c", answer], cwd=tmp_path / "model" / "code", check=True)
