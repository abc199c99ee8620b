"""Nothing is paid for by surprise: the question at a terminal, and what `make train` submits."""

import json
import os
import pty
import select
import subprocess
import sys

import boto3
import pytest
from moto.sagemaker.models import sagemaker_backends

from sm_launch.backends.sagemaker import sagemaker_backend as backend
from sm_launch.runs import records
from tests.cloud import command, count_creations
from tests.support import ROLE, ROOT, write


@pytest.fixture
def paid(aws, tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "LOG_LAG_SECONDS", 0)
    monkeypatch.setattr(backend, "POLL_SECONDS", 0)
    script = write(tmp_path / "src" / "train.py", "import sys\nsys.argv")
    return [script, "--instance", "ml.g5.xlarge", "--role", ROLE, "--name", "job"]


@pytest.fixture
def keyboard(monkeypatch):
    """Standard input is a terminal. What is written to this descriptor has been typed there."""
    ours, theirs = pty.openpty()
    with open(theirs) as terminal:
        monkeypatch.setattr(sys, "stdin", terminal)
        yield ours
    os.close(ours)


@pytest.mark.parametrize("typed", [b"\n", b"no\n", b"\x04"])
def test_anything_but_yes_uploads_nothing(paid, keyboard, capsys, aws, typed):
    os.write(keyboard, typed)
    status, _, errors = command(capsys, "train", *paid)
    assert status == 2
    assert "no budget. 1 x ml.g5.xlarge: $1.41 an hour; at most $33.96" in errors
    assert "CreateTrainingJob" not in aws
    assert not boto3.client("s3").list_buckets()["Buckets"]
    assert not records.all_names()
    # Standard error is not the terminal here, and the question has to be seen.
    shown = b""
    while select.select([keyboard], [], [], 0.1)[0]:
        shown += os.read(keyboard, 4096)
    assert b"[y/N]" in shown


@pytest.mark.parametrize(("flags", "asks"), [([], True), (["--yes"], False), (["--budget", 5], False)])
def test_a_yes_or_a_budget_submits(paid, keyboard, capsys, aws, flags, asks):
    os.write(keyboard, b"Y\n")
    status, out, errors = command(capsys, "train", *paid, *flags, "--json")
    assert (status, json.loads(out)["status"], "[y/N]" in errors) == (0, "Completed", asks)


def test_resume_asks_too_and_nothing_asks_without_a_terminal(paid, capsys, monkeypatch, request):
    created = count_creations(monkeypatch)
    assert command(capsys, "train", *paid, "--no-wait")[0] == 0
    sagemaker_backends["123456789012"]["us-east-1"].training_jobs["job"].training_job_status = "Stopped"
    os.write(request.getfixturevalue("keyboard"), b"\n\n")
    status, _, errors = command(capsys, "resume", "job")
    assert (status, "at most $33.96" in errors, len(created)) == (2, True, 1)
    assert (command(capsys, "resume", "job", "--yes")[0], len(created)) == (0, 2)


def test_a_sweep_asks_once_for_all_its_runs(paid, keyboard, capsys, monkeypatch):
    created = count_creations(monkeypatch)
    os.write(keyboard, b"n\ny\n")
    status, _, errors = command(capsys, "sweep", *paid, "--grid", "lr=1,2")
    assert (status, "At most $67.91 in all" in errors, created) == (2, True, [])
    status, _, errors = command(capsys, "sweep", *paid, "--grid", "lr=1,2")
    assert (status, errors.count("[y/N]"), len(created)) == (0, 1, 2)


@pytest.mark.parametrize("source", ["variable", "defaults file"])
@pytest.mark.parametrize(
    ("variables", "where"),
    [
        ([], "local"),
        (["ROLE=", "YES=1"], "local"),
        ([f"ROLE={ROLE}"], "sagemaker"),
        (["BACKEND=sagemaker"], "sagemaker"),
        ([f"ARGS=--role {ROLE}"], "sagemaker"),
    ],
)
def test_make_submits_only_when_told_to(capsys, monkeypatch, tmp_path, source, variables, where):
    if source == "variable":
        monkeypatch.setenv("SAGEMAKER_ROLE", ROLE)
    else:
        settings = {"SchemaVersion": "1.0", "SageMaker": {"TrainingJob": {"RoleArn": ROLE}}}
        monkeypatch.setenv("SAGEMAKER_USER_CONFIG_OVERRIDE", str(write(tmp_path / "a.yaml", json.dumps(settings))))
    # The command that make runs is taken down, and run here.
    write(tmp_path / "bin" / "sm-launch", '#!/bin/sh\nprintf "%s\\n" "$@"\n').chmod(0o755)
    make = ["make", "-s", "-o", f"{tmp_path}/.ready", f"VENV={tmp_path}", "train", "INSTANCE=ml.p3.8xlarge", *variables]
    words = subprocess.run(make, cwd=ROOT, capture_output=True, text=True, check=True).stdout.splitlines()
    assert ("--yes" in words) == ("YES=1" in variables)
    script = write(tmp_path / "src" / "train.py", "")
    assert json.loads(command(capsys, *words, script, "--dry-run", "--json")[1])["plan"]["backend"] == where
    if not variables:
        direct = command(capsys, "check", script, "--instance", "ml.p3.8xlarge", "--json")[1]
        assert json.loads(direct)["plan"]["backend"] == "sagemaker"
