"""The built-in trainer's jobs: tasks, models, packages, metrics and logs."""

import re

import pytest

from sm_launch import JobError, JobSpec, make_estimator
from sm_launch.backends import Request
from sm_launch.backends.local.container import Container
from sm_launch.entry_points.shared.tasks import TASKS
from sm_launch.prepare import prepare
from sm_launch.runs import metrics
from sm_launch.spec import make_spec
from tests.support import ROLE, write

IN_S3 = {"train": "s3://bucket/rows"}


def plan(**job):
    return prepare(make_spec(job)).plan


def test_the_job_key_takes_the_readers_tasks():
    assert set(JobSpec.model_json_schema()["properties"]["task"]["anyOf"][0]["enum"]) == set(TASKS)


@pytest.mark.parametrize("task", TASKS)
def test_each_task_has_a_model_and_a_name_and_only_two_have_the_sample(task):
    made = plan(task=task, data=IN_S3)
    model = "distilbert/distilgpt2" if task in ("causal-lm", "sft") else "distilbert/distilbert-base-uncased"
    assert made.arguments == ["--task", task, "--model", model]
    assert made.name.startswith(f"{task}-2")
    if task in ("mlm", "causal-lm"):
        assert plan(task=task).data["train"].examples > 100
    else:
        with pytest.raises(JobError, match=f"the task {task} needs data.*Add --data"):
            plan(task=task)


@pytest.mark.parametrize(
    ("job", "installs"),
    [
        ({}, True),
        ({"instance": "ml.g4dn.xlarge"}, False),
        ({"task": "classification"}, False),
        ({"task": "classification", "hyperparameters": {"use_liger_kernel": True}}, True),
        ({"hyperparameters": {"use-liger-kernel": False}}, False),
        ({"hyperparameters": {"fast_path": "off"}}, False),
        ({"subnets": ["subnet-0123abcd"], "security_group_ids": ["sg-0123abcd"]}, False),
    ],
)
def test_liger_is_installed_where_it_can_run_and_pip_can_find_it(job, installs):
    made = plan(**{"task": "sft", "data": IN_S3, "instance": "ml.g5.xlarge", **job})
    assert ("liger-kernel==0.8.7" in made.requirements) == installs


def test_the_options_task_and_model_are_the_job_keys(tmp_path):
    model = write(tmp_path / "model" / "config.json", "{}").parent
    made = plan(hyperparameters={"task": "sft", "model": model}, data=IN_S3)
    assert (made.task, made.options["task"], made.channels["model"]) == ("sft", "sft", str(model))
    with pytest.raises(JobError, match="the task is mlm, but the hyperparameter task is sft"):
        plan(task="mlm", hyperparameters={"task": "sft"})
    with pytest.raises(JobError, match="task cannot be 'ner'"):
        plan(hyperparameters={"task": "ner"})
    assert plan(script=write(tmp_path / "a.py", ""), hyperparameters={"task": "ner"}).arguments == ["--task", "ner"]


def test_an_estimators_task_cannot_change(aws):
    estimator = make_estimator(hyperparameters={"task": "sft"}, instance="ml.g5.xlarge", role=ROLE)
    estimator.set_hyperparameters(task="sft", model="org/other")
    for values in ({"task": "mlm"}, {"model": "s3://bucket/model"}):
        with pytest.raises(JobError, match="cannot be changed"):
            estimator.set_hyperparameters(**values)


def test_a_container_installs_only_what_the_job_needs(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "sm_launch.backends.sagemaker.rendering.render", lambda *_: Request([])
    )  # slow, and beside the point

    def installed(**job):
        lines = prepare(make_spec({"instance": "ml.g5.xlarge", **job})).contents.get("requirements.txt", b"")
        return set(re.findall(r"(?m)^\w+", lines.decode()))

    rows = {"train": write(tmp_path / "rows.jsonl", '{"prompt": "a", "completion": "b"}')}
    assert installed(task="sft", data=rows) == {"jinja2", "liger"}
    assert installed(data=IN_S3) >= {"pyarrow", "openpyxl"}
    assert installed(smtc=True) == {"huggingface_hub", "safetensors", "tensorboardX"}
    assert not installed(data=IN_S3, image="123456789012.dkr.ecr.us-east-1.amazonaws.com/own:1")


def test_the_patterns_find_what_the_trainer_prints(capsys):
    from sm_launch.entry_points.hf.trainer_log import Report
    from sm_launch.entry_points.shared.wording import ProgressLines

    printed = {"eval_loss_before": 2.5, "eval_loss": 0.25, "eval_f1": 1.0, "diverged": 7, "fast_path": True}
    for name, value in {**printed, "train_loss": float("-inf")}.items():
        Report(speaks=True).metric(name, value)
    log = capsys.readouterr().out + ProgressLines().line(3, 10, 1.5)
    found = {name: float(m[1]) for name, pattern in metrics.DEFINITIONS.items() if (m := re.search(pattern, log))}
    assert repr(sorted(metrics.typed(found, None).items())) == repr(sorted({**printed, "loss": 1.5}.items()))


def test_event_files_go_to_s3_or_stay_with_the_run(tmp_path, home):
    prepared = prepare(make_spec({"instance": "ml.g5.xlarge"}))
    synced = prepared.request.documents["request"]["TensorBoardOutputConfig"]
    assert synced["S3OutputPath"] == prepared.request.documents["request"]["OutputDataConfig"]["S3OutputPath"]
    assert prepared.request.documents["request"]["Environment"] == {
        "SM_LAUNCH_TENSORBOARD_DIR": synced["LocalPath"],
        "HF_HOME": "/tmp/huggingface",
    }
    rehearsal = prepared.plan.rehearsal
    variables = Container(prepared.plan, rehearsal, tmp_path, 0).environment(rehearsal.python, (1, 2))
    assert variables["SM_LAUNCH_TENSORBOARD_DIR"] == str(tmp_path / "output" / "tensorboard")
    assert variables["SM_LAUNCH_CACHE_DIR"].startswith(str(home / "cache"))
    script = write(tmp_path / "a.py", "")
    assert (
        "TensorBoardOutputConfig"
        not in prepare(make_spec({"instance": "ml.g5.xlarge", "script": script})).request.documents["request"]
    )
