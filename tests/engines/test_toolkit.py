"""Our bundle and request under AWS's own training toolkit, beside our rehearsal of the same job."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from sm_launch import train
from tests.engines.environments import python_for
from tests.support import AWKWARD, PROBE, ROLE, wait_until, with_dns, write

HOSTS = ["algo-1", "algo-2"]
TRAIN = "import torch, torch.distributed as d; d.init_process_group('gloo'); d.barrier(); d.destroy_process_group()\n"
TOOLKITS = ["toolkit-5.1.2", "toolkit-newest"]
pytestmark = pytest.mark.usefixtures("nothing_left")


def run_toolkit(name, request, folder):
    """Lay out what the service gives a container for the request, and run the toolkit's `train` on each host."""
    command, dns, processes = python_for(name).with_name("train"), with_dns(folder), []
    channel = {"TrainingInputMode": "File", "S3DistributionType": "FullyReplicated", "RecordWrapperType": "None"}
    group = {"instance_group_name": "homogeneousCluster", "instance_type": "local", "hosts": HOSTS}
    for host in HOSTS:
        resources = {"current_host": host, "hosts": HOSTS, "network_interface_name": "lo", "instance_groups": [group]}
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
        }
        with open(folder / f"{host}.log", "w") as log:
            processes.append(subprocess.Popen([command], env=env, stdout=log, stderr=subprocess.STDOUT))
    wait_until(lambda: None not in [process.poll() for process in processes], seconds=300)
    return [process.returncode for process in processes]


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
