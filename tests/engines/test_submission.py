"""Real kills at each step of a submission and of a resume, and commands that race, against a moto server."""

import itertools
import json
import subprocess
import sys

import pytest

from sm_launch import control
from sm_launch.runs import records
from tests.cloud import command, count_creations, descriptions, submitted
from tests.support import ROLE, write

# Forks once a command, so that the SDK is loaded only once. Each dies at its given step, if it gets that far.
FORKER = """
import functools, gc, json, os, signal, sys
import boto3, botocore.handlers, botocore.session
import sm_launch.backends.sagemaker.submission, sm_launch.cli.consent, sm_launch.prepare, sm_launch.sweeps.resuming
from sm_launch.estimators.sdk import import_sdk
import_sdk()
botocore.session.create_loader = functools.cache(botocore.session.create_loader)
for service in ("sagemaker", "s3", "sts", "iam", "pricing", "service-quotas"):
    boto3.Session().client(service)
gc.freeze()

def step(*_, **__):
    global left
    left -= 1
    if left == 0:
        os.kill(os.getpid(), signal.SIGKILL)

def replace(source, target, real=os.replace):
    step()
    real(source, target)
    step()

os.replace, CREATE = replace, "sagemaker.CreateTrainingJob"
for event in ("before-send.s3.PutObject", f"before-send.{CREATE}", f"after-call.{CREATE}"):
    botocore.handlers.BUILTIN_HANDLERS.append((event, step))
for line in sys.stdin:
    children = []
    for left, words in json.loads(line):
        children.append(os.fork())
        if not children[-1]:
            os.dup2(2, 1)
            sys.argv[1:] = words
            try:
                sm_launch.cli.main()
            except SystemExit as ending:
                os._exit(ending.code)
    print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]), flush=True)
"""


@pytest.fixture
def together(aws):
    """Run commands at once, each a step to die at (0 for none) and its words, and return their exit statuses."""
    with subprocess.Popen([sys.executable, "-c", FORKER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as forker:

        def run(*commands):
            forker.stdin.write(json.dumps(commands).encode() + b"\n")
            forker.stdin.flush()
            return json.loads(forker.stdout.readline())

        yield run


@pytest.fixture
def job(tmp_path):
    script, rows = write(tmp_path / "src" / "train.py", ""), write(tmp_path / "rows.txt", "a row")
    return ["train", str(script), "--instance=ml.g5.xlarge", f"--role={ROLE}", f"--data={rows}", "--no-wait", "--name"]


def test_a_kill_at_any_step_of_a_submission_leaves_no_job_unrecorded_and_none_twice(together, job, monkeypatch, capsys):
    created, outcomes = count_creations(monkeypatch), set()
    for step in itertools.count(1):
        name = f"job-{step}"
        if together([step, [*job, name]]) == [0]:
            break
        if name not in records.all_names():
            outcomes.add("the name is free")
            assert name not in created
            assert together([0, [*job, name]]) == [0]
        elif name not in created:
            outcomes.add("never started")
            assert "never started" in command(capsys, "status", name)[1]
            assert command(capsys, "resume", name, "--no-wait")[0] == 0
        else:
            outcomes.add("started")
            assert command(capsys, "resume", name, "--no-wait")[0] == 2
        assert (control.current(name).run.status, created.count(name), len(created)) == ("Completed", 1, step)
    assert len(outcomes) == 3


def test_a_kill_at_any_step_of_a_resume_does_the_same(together, monkeypatch, capsys):
    created, jobs, outcomes = count_creations(monkeypatch), descriptions(monkeypatch), set()
    for step in itertools.count(1):
        name = f"job-{step}"
        created.clear()
        jobs[name] = {"TrainingJobStatus": "Stopped"}
        submitted(name)
        if together([step, ["resume", name, "--no-wait"]]) == [0]:
            break
        started = len(created) == 2
        outcomes.add(control.current(name).run.status)
        assert command(capsys, "resume", name, "--no-wait")[0] == (2 if started else 0)
        record = control.current(name)
        assert (record.run.status, [*record.jobs.earlier, record.job_name]) == ("Completed", created)
        assert len(created) == 2
    assert outcomes == {"Stopped", "Failed", "Completed"}


def test_commands_that_race_on_one_name_start_one_job(together, job, monkeypatch):
    created, jobs = count_creations(monkeypatch), descriptions(monkeypatch)
    assert sorted(together(*[[0, [*job, "job"]]] * 3)) == [0, 2, 2]
    assert created == ["job"]
    jobs["job"] = {"TrainingJobStatus": "Stopped"}
    assert sorted(together(*[[0, ["resume", "job", "--no-wait"]]] * 3)) == [0, 2, 2]
    assert created == ["job", records.load("job").job_name]
