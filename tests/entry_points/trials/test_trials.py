"""What the launcher makes of a trial's files, and its clearing of caches, on files of the test's own."""

import json

import pytest

from sm_launch.entry_points.shared.failure_reasons import LaunchError
from sm_launch.entry_points.trials import page_caches, trial_results
from tests.support import write


def event(key, time_ms, **metadata):
    return f"[algo-1 rank 0] :::MLLOG {json.dumps({'key': key, 'time_ms': time_ms, 'metadata': metadata})}\n"


START = event("run_start", 500)


@pytest.mark.parametrize(
    ("metrics", "log", "expected"),
    [
        ("{", "plain\n:::MLLOG [1\n", ("completed", None, None)),
        ('{"diverged": false}', "", ("completed", None, None)),
        ('{"eval_loss": NaN}', "", ("diverged", None, None)),
        ('{"eval_loss": null, "loss": 1}', "", ("completed", None, None)),
        ('{"diverged": 0, "target_reached": false}', "", ("diverged", None, None)),
        ('{"target_reached": true, "time_to_target": NaN, "samples_to_target": "x"}', "", ("reached", None, None)),
        ('{"target_reached": false}', START + event("run_stop", 900, status="success"), ("missed", None, None)),
        ("", START + event("run_stop", 900, status="aborted", samples_count=8), ("missed", None, None)),
        ("", START, ("missed", None, None)),
        (
            "",
            START + event("eval_accuracy", 600, samples_count=8) + event("run_stop", 2000, status="success"),
            ("reached", 1.5, 8),
        ),
    ],
)
def test_a_result_comes_from_the_metrics_or_else_from_mlperfs_events(tmp_path, metrics, log, expected):
    write(tmp_path / "metrics.json", metrics)
    found = trial_results.outcome(trial_results.read_metrics(tmp_path), write(tmp_path / "log", log), False)
    assert (found["status"], found["time_to_target"], found["samples_to_target"]) == expected
    json.dumps(found, allow_nan=False)


def test_two_sets_in_one_place_keep_their_own_results_and_a_damaged_file_is_not_passed_over(tmp_path):
    trial_results.store(tmp_path, "first", [1, 2], [{"trial": 1}])
    assert trial_results.load(tmp_path, "second") == []
    trial_results.store(tmp_path, "second", [3, 4], [{"trial": 1}, {"trial": 2}])
    assert [len(trial_results.load(tmp_path, stamp)) for stamp in ("first", "first", "second")] == [1, 1, 2]
    write(tmp_path / "trials.json", "[]")
    with pytest.raises(LaunchError, match="remove it to start again"):
        trial_results.load(tmp_path, "first")


@pytest.mark.parametrize(
    ("sudo", "cause"),
    [
        (None, "and there is no sudo"),
        ("echo a password is required >&2; exit 1", "failed (a password is required)"),
        ('read text; echo "$1 $2 $text" > "$3/asked"', ""),
    ],
)
def test_caches_that_cannot_be_written_are_left_to_sudo(tmp_path, monkeypatch, sudo, cause):
    # A folder, since root can write any file. The only sudo on the path is the test's.
    monkeypatch.setenv("SM_LAUNCH_DROP_CACHES", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(page_caches.os, "sync", lambda: None)
    if sudo:
        write(tmp_path / "sudo", f"#!/bin/sh\n{sudo}\n").chmod(0o755)
    said = page_caches.clear()
    assert said.endswith(cause) if cause else (said, (tmp_path / "asked").read_text()) == ("", "-n tee 3\n")
