"""Trials through the real launchers, with a script that only pretends to train."""

import json
import os
import signal
from pathlib import Path

import pytest
from mlperf_logging.compliance_checker.mlp_parser import parse_file

from sm_launch.bundle import packing
from sm_launch.prepare import prepare
from sm_launch.spec import JobSpec
from tests.support import make_hosts, run_json, sm_launch, start, wait_until, write

pytestmark = pytest.mark.usefixtures("nothing_left")

SECRET = "hf_" + "a1B2" * 9
# --acts says what each trial does.
SCRIPT = """
import argparse, json, os, pathlib, sys, time
parser = argparse.ArgumentParser()
parser.add_argument("--random-seed", type=int, required=True)
parser.add_argument("--acts")
args, env = parser.parse_args(), os.environ
trial = int(env["SM_LAUNCH_TRIAL"])
act = args.acts.split(",")[trial - 1]
names = "SM_MODEL_DIR", "SM_OUTPUT_DATA_DIR", "SM_LAUNCH_CHECKPOINT_DIR"
model, output, own = (pathlib.Path(env[name]) for name in names)
fixed = pathlib.Path(env["SAGEMAKER_BASE_DIR"], "checkpoints", "last.pt")
found = [path.name for path in (*model.iterdir(), *own.iterdir(), output / "metrics.json", fixed) if path.exists()]
seeds = [args.random_seed, int(env["SM_LAUNCH_SEED"]), json.loads(env.get("SM_HPS", "{}")).get("random-seed")]
print("saw", json.dumps({"seeds": seeds, "found": found, "cleared": env.get("SM_LAUNCH_CACHES_CLEARED")}))
print(env.get("HF_TOKEN"))
if act == "crash":
    raise ValueError("a bug")
if env["RANK"] == "0":
    def event(key, time_ms, **metadata):
        line = dict(namespace="", time_ms=time_ms, event_type="POINT_IN_TIME", key=key, value=None, metadata=metadata)
        print(":::MLLOG", json.dumps(line))
    if act == "wait" and not found:
        (own / "state").write_text("half")
        print("waiting")
        time.sleep(600)
    if act != "bare":
        fixed.write_text(str(trial))
    (model / f"model-{trial}.bin").write_text("weights")
    metrics = {"diverged": 5} if act.startswith("diverge") else {"loss": trial}
    if act == "wait":
        metrics.update(target_reached=True, time_to_target=1.0, samples_to_target=70)
    (output / "metrics.json").write_text(json.dumps(metrics))
    event("run_start", 1000)
    event("run_stop", 1000 + 2000 * trial, status="success", samples_count=100 * trial)
    sys.exit(act == "diverge")
"""


@pytest.fixture
def script(tmp_path):
    return write(tmp_path / "source" / "train.py", SCRIPT)


def seen(text):
    return [json.loads(line.partition("] saw ")[2]) for line in text.splitlines() if "] saw " in line]


def test_each_trial_on_two_hosts_has_its_own_seed_log_and_files(script, tmp_path):
    caches = write(tmp_path / "drop_caches", "")
    variables = ["--env", f"HF_TOKEN={SECRET}", "--env", f"SM_LAUNCH_DROP_CACHES={caches}"]
    options = ["--hp", "acts=reach,diverge,reach", "--hp", "random-seed=7", "--clear-caches", *variables]
    run = run_json("train", script, "--name", "set", "--trials", 3, "--nodes", 2, *options)
    trials, output = run["trials"], Path(run["output_dir"])
    assert [(each["status"], each["time_to_target"], each["samples_to_target"]) for each in trials] == [
        ("reached", 2, 100),
        ("diverged", None, None),
        ("reached", 6, 300),
    ]
    assert trials[0]["seed"] == 7
    assert sorted(path.name for path in output.rglob("*_*.log")) == [each["log"] for each in trials]
    for number, each in enumerate(trials, 1):
        log, other = (output / each["log"]).read_text(), (output / f"trial-{number}" / "algo-2.txt").read_text()
        assert log.startswith(f"sm-launch: trial {number} of 3, seed {each['seed']}\n")
        assert seen(log) == seen(other) == [{"seeds": [each["seed"]] * 3, "found": [], "cleared": "1"}]
        assert "page caches were cleared" in log
        assert SECRET not in log + other
        assert Path(run["checkpoint_dir"], each["log"]).read_text() == log
        events, faults = parse_file(str(output / each["log"]), ruleset="5.1.0")
        assert ([event.key for event in events], faults) == (["run_start", "run_stop"], [])
    assert (len(seen(run["log"])), caches.read_text()) == (6, "3\n")
    assert (os.listdir(run["model_dir"]).count("model-3.bin"), run["metrics"]) == (1, {"loss": 3})
    assert not list(Path(run["model_dir"]).glob("model-[12].bin"))
    assert json.loads((output / "trial-1" / "metrics.json").read_text()) == {"loss": 1}
    assert "slowest: 6.0 s and 300 samples to the target. Trial 2 diverged" in run["log"]


def test_a_set_whose_trials_all_diverge_fails_whatever_their_exit_status(script):
    run = run_json("train", script, "--trials", 2, "--nodes", 2, "--hp", "acts=diverge,diverge-quietly", status=1)
    assert (run["status"], [each["status"] for each in run["trials"]]) == ("Failed", ["diverged"] * 2)
    assert run["failure_reason"].startswith("All 2 trials diverged. Trial 2 of 2, seed ")
    assert "sm-launch resume" not in run["log"]


def test_a_diverged_trials_model_is_never_that_of_a_completed_set(script):
    run = run_json("train", script, "--trials", 3, "--hp", "acts=reach,reach,diverge")
    assert sorted(os.listdir(run["model_dir"])) == ["code", "model-2.bin"]
    assert (run["status"], run["failure_reason"], run["metrics"]) == ("Completed", None, {"loss": 2})
    assert json.loads(Path(run["output_dir"], "trial-3", "metrics.json").read_text()) == {"diverged": 5}


def test_a_stopped_set_goes_on_with_its_unfinished_trial_and_a_bug_ends_it(script, tmp_path):
    log = tmp_path / "log"
    first = start("train", script, "--name", "set", "--trials", 4, "--hp", "acts=reach,wait,crash,reach", log=log)
    wait_until(lambda: "] waiting" in log.read_text())
    assert sm_launch("stop", "set").returncode == 0
    stopped = json.loads(first.communicate()[0])
    assert (stopped["status"], len(stopped["trials"])) == ("Stopped", 1)
    # As after a spot reclaim, only the checkpoints are left.
    for path in Path(stopped["output_dir"]).glob("*.*"):
        path.unlink()

    run = run_json("resume", "set", status=1)
    assert [each["found"] for each in seen(run["log"])] == [["state"], []]
    assert run["failure_reason"].startswith("Trial 3 of 4, seed ")
    assert "ValueError: a bug" in run["failure_reason"]
    kept, resumed = run["trials"]
    assert kept == stopped["trials"][0]
    assert (resumed["resumed"], resumed["time_to_target"], resumed["samples_to_target"]) == (True, None, 70)
    output = Path(run["output_dir"])
    assert "time_to_target" not in (output / "trial-2" / "metrics.json").read_text()
    logs = [path.read_text() for path in sorted(output.glob("*_*.log"))]
    assert [len(seen(text)) for text in logs] == [1, 1, 1]
    assert "sm-launch: failure: Trial 3" in logs[2]


def test_hosts_that_share_checkpoints_stop_between_trials_and_go_on(script, tmp_path):
    prepared = prepare(JobSpec(script=script, trials=2, clear_caches=True, hyperparameters={"acts": "bare,bare"}))
    packing.stage(prepared.contents, code := tmp_path / "code")
    state = tmp_path / "shared" / "trials.json"

    def attempt(name, *caches):
        hosts = make_hosts(tmp_path / name, len(caches))
        for host, path in zip(hosts, caches, strict=True):
            places = {"SM_LAUNCH_CHECKPOINT_DIR": str(state.parent), "SM_LAUNCH_DROP_CACHES": str(path)}
            host.start(cwd=code, launcher=code / "ddp_launcher.py", **places)
        return hosts

    # A launcher waits at a pipe until it is read, which holds it between two trials.
    pipes = [tmp_path / "first", tmp_path / "second"]
    for pipe in pipes:
        os.mkfifo(pipe)
    hosts = attempt("stopped", *pipes)
    assert [pipe.read_text() for pipe in pipes] == ["3\n"] * 2
    wait_until(state.exists)
    written = state.stat().st_mtime_ns
    for host in hosts:
        host.process.send_signal(signal.SIGTERM)
    readers = [os.open(pipe, os.O_RDONLY | os.O_NONBLOCK) for pipe in pipes]
    assert [host.wait() for host in hosts] == [143, 143]
    for reader in readers:
        os.close(reader)
    assert hosts[0].reason.startswith("After trial 1 of 2: Stopped by SIGTERM")
    assert (os.listdir(hosts[0].root / "model").count("model-1.bin"), state.stat().st_mtime_ns) == (1, written)

    leader, follower = attempt("resumed", write(tmp_path / "works", ""), tmp_path / "absent")
    assert [leader.wait(), follower.wait()] == [0, 0]
    assert f"warning: could not drop the page caches: on {follower.name} there is no" in leader.log
    assert "were cleared" not in leader.log + follower.log
    expected = {"seeds": [prepared.plan.trials.seeds[1]] * 2 + [None], "found": [], "cleared": None}
    assert seen(leader.log) == seen(follower.log) == [expected]
    whole = state.read_text()
    assert [each["caches_cleared"] for each in json.loads(whole)["trials"]] == [True, False]

    # Lost after its last trial, a job still owes a model.
    (host,) = attempt("late", tmp_path / "works")
    assert (host.wait(), (host.root / "model" / "model-2.bin").exists(), state.read_text()) == (0, True, whole)
    assert (host.root / "output" / "data" / "trials.json").read_text() == whole
    assert len(list((host.root / "output" / "data").glob("*_?.log"))) == 2
