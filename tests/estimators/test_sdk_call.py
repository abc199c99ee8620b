"""A call that was written for the SDK, held against what the SDK itself makes of it."""

import json
from pathlib import Path

import pytest
from sagemaker.huggingface import HuggingFace, TrainingCompilerConfig
from sagemaker.inputs import FileSystemInput, TrainingInput
from sagemaker.pytorch import PyTorch

from sm_launch import JobError, make_estimator
from sm_launch.console import Console
from sm_launch.forecasts.choosing import options_for
from sm_launch.rehearsing import life
from sm_launch.rehearsing.stages import Outcome
from sm_launch.spec import make_spec
from tests.estimators.test_factories import decoded, uploaded_bundle
from tests.support import ROLE, write

TRAINER = "from transformers import Trainer\nTrainer(load()).train()"
HF = {"transformers_version": "4.26.0", "pytorch_version": "1.13.1", "py_version": "py39"}
COMPILED = {"transformers_version": "4.21.1", "pytorch_version": "1.11.0", "py_version": "py38"}
TORCHRUN = {"torch_distributed": {"enabled": True}}
SMDDP = {"smdistributed": {"dataparallel": {"enabled": True}}}
MPI = {"mpi": {"enabled": True, "processes_per_host": 2}}
ONE, EACH_GPU = (1, True), (None, False)


@pytest.fixture
def call(tmp_path):
    write(tmp_path / "src" / "train.py", TRAINER)
    where = {"entry_point": "train.py", "source_dir": str(tmp_path / "src")}
    return {**where, "instance_type": "ml.p4d.24xlarge", "instance_count": 1, "role": ROLE}


@pytest.mark.parametrize(
    ("kind", "keywords", "processes"),
    [
        (HuggingFace, {**HF, "distribution": {"torch_distributed": {"enabled": False}}}, ONE),
        (HuggingFace, {**HF, "distribution": SMDDP, "instance_count": 2}, EACH_GPU),
        (HuggingFace, {**COMPILED, "compiler_config": TrainingCompilerConfig(debug=True)}, ONE),
        (PyTorch, {"framework_version": "2.1.0", "py_version": "py310", "distribution": TORCHRUN}, EACH_GPU),
        (PyTorch, {"framework_version": "2.0.1", "py_version": "py310", "distribution": MPI}, (2, False)),
    ],
)
def test_the_request_is_the_sdks_own(aws, call, kind, keywords, processes):
    places = {"checkpoint_s3_uri": "s3://bucket/saved", "checkpoint_local_path": "/opt/ml/saved", "volume_size": 50}
    call = {**call, **keywords, **places, "hyperparameters": {"epochs": 3, "fp16": True}, "skip_checks": ["imports"]}
    estimator = make_estimator(**call)
    estimator.fit("s3://bucket/data", wait=False)
    ours = aws["CreateTrainingJob"]
    kind(**call, sagemaker_session=estimator.sagemaker_session).fit("s3://bucket/data", wait=False)
    theirs = aws["CreateTrainingJob"]

    for part in ("InputDataConfig", "ResourceConfig", "CheckpointConfig", "OutputDataConfig", "RoleArn"):
        assert ours[part] == theirs[part]
    assert ours["AlgorithmSpecification"]["TrainingImage"] == theirs["AlgorithmSpecification"]["TrainingImage"]
    differing = {key for key, value in decoded(theirs).items() if decoded(ours).get(key, False) != value}
    if keywords.get("distribution") == TORCHRUN:
        differing -= {"sagemaker_torch_distributed_enabled", "sagemaker_instance_type"}
    assert differing == {"sagemaker_program", "sagemaker_job_name", "sagemaker_submit_directory"}
    manifest = json.loads(uploaded_bundle(ours)["_sm_launch/manifest.json"])
    assert (manifest["workers"], manifest["ungrouped"]) == processes


def test_what_the_sdk_lets_pass_in_silence_gets_a_warning(aws, call, capsys):
    make_estimator(**{**call, "instance_count": 2}, **HF, metrics_definition=[])
    said = capsys.readouterr().err
    assert "Did you mean metric_definitions?" in said
    assert "nothing joins the 2 hosts" in said


def test_the_first_sdks_names_are_not_dropped(aws, call):
    call["train_instance_type"] = call.pop("instance_type")
    estimator = make_estimator(**call, **HF, train_use_spot_instances=True, train_max_run=900, train_max_wait=1000)
    assert (estimator.use_spot_instances, estimator.max_run, estimator.max_wait) == (True, 900, 1000)


def test_options_are_what_the_toolkits_shell_would_make_of_them(aws, call):
    one = "".join(f"p.add_argument('--{name}')\n" for name in ("fsdp", "map", "list", "empty", "unset", "prompt"))
    others = "p.add_argument('--sizes', nargs='+')\np.add_argument('--fast', action='store_true')\n"
    write(
        Path(call["source_dir"], "train.py"),
        f"import argparse\np = argparse.ArgumentParser()\n{one}{others}p.parse_args()",
    )
    same = {"empty": "", "unset": None, "prompt": "it's two"}
    options = {"fsdp": '"full_shard auto_wrap"', "map": {"b": 2, "a": 1}, "list": [1], "sizes": "1 2", "fast": ""}
    estimator = make_estimator(**call, **HF, hyperparameters=options | same)
    passed = {"fsdp": "full_shard auto_wrap", "map": "a=1,b=2", "list": "[1]", "sizes": ("1", "2"), "fast": ()}
    assert estimator._plan.options == passed | same


def test_the_estimator_is_rehearsed_as_it_is_now(aws, call, monkeypatch):
    specs, outcome = [], Outcome()
    monkeypatch.setattr(life, "rehearse", lambda spec, *_: specs.append(spec) or outcome)
    places = {"checkpoint_local_path": "/opt/ml/saved", "model_uri": "s3://bucket/model/"}
    options = {"lr": 1, "to": "/opt/ml/saved/a"}
    estimator = make_estimator(**call, **HF, **places, hyperparameters=options, environment={"A": "1", "B": "2"})
    estimator.set_hyperparameters(lr=2)
    estimator.instance_count = 3
    estimator.environment["C"] = estimator.environment.pop("B")
    assert estimator.fit(TrainingInput("s3://bucket/data"), rehearse=True) is outcome
    (spec,) = specs
    assert (spec.nodes, spec.processes) == (3, "per-host")
    assert spec.data == {"training": "s3://bucket/data", "model": "s3://bucket/model/"}
    assert spec.hyperparameters == {"lr": "2", "to": "/opt/ml/checkpoints/a"}
    assert {name: value for name, value in spec.environment.items() if value} == {"A": "1", "C": "2"}
    with pytest.raises(JobError, match="cannot read the channel train"):
        estimator.rehearse({"train": FileSystemInput("fs-1", "EFS", "/data")})


def test_a_real_rehearsal_raises_for_a_failed_stage_and_submits_nothing(aws, call, tmp_path):
    script = "import os\nraise ValueError(open(os.environ['SM_CHANNEL_TRAINING'] + '/a.txt').read())"
    write(Path(call["source_dir"], "train.py"), script)
    estimator = make_estimator(**call, image_uri="123456789012.dkr.ecr.us-east-1.amazonaws.com/own:1")
    with pytest.raises(JobError, match=r"(?s)would fail at the stage train.*ValueError: a bad row"):
        estimator.fit(write(tmp_path / "a.txt", "a bad row"), rehearse=True)
    assert "CreateTrainingJob" not in aws


def test_auto_is_the_instance_that_compare_lists_first(aws, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    job = {"task": "causal-lm", "model": "qwen2.5-1.5b", "role": ROLE, "nodes": 1}
    with pytest.raises(JobError, match="Give make_estimator data="):
        make_estimator(**job, instance="auto")
    job["data"] = {"train": write(tmp_path / "text.txt", "".join(f"line {n} {'word ' * 96}\n" for n in range(200)))}
    cheapest = options_for(make_spec(job), Console(), online=False)[0].plan
    make_estimator(**job, instance_type="auto").fit(wait=False)
    assert aws["CreateTrainingJob"]["ResourceConfig"]["InstanceType"] == cheapest.instance
    assert cheapest.hardware.gpu_memory_gb >= 40
