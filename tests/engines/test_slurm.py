"""The Slurm backend on a real cluster of two nodes, with accounting off."""

import json
import os
import re
import shlex
import shutil
import sys
import tarfile
from pathlib import Path

import pytest

from tests.engines import slurm_cluster
from tests.entry_points.startup.test_opt_ml import TRANSLATED, assert_each_host_has_its_own
from tests.support import AWKWARD, PROBE, ROOT, run_json, sm_launch, wait_until, write
from tests.tiny_model import WORDS, make_tiny_model

ON_TWO = ["--backend", "slurm", "--nodes", 2]
# Sums a tensor over the ranks at each step, until it has been resumed.
COUNTER = """
import os, pathlib, time, torch, torch.distributed as dist
from sm_launch import Checkpoints
dist.init_process_group("gloo")
weights = pathlib.Path(os.environ["SM_MODEL_DIR"], "weights")
checkpoints = Checkpoints(every_seconds=None, on_stop=lambda: dist.get_rank() or weights.write_text("w"))
latest = checkpoints.latest()
if latest:
    if dist.get_rank() == 0:
        pathlib.Path(os.environ["SM_MODEL_DIR"], "resumed").write_text((latest / "rank-1").read_text())
    dist.barrier()
    raise SystemExit
pathlib.Path(os.environ["SM_OUTPUT_DATA_DIR"], "first-attempt").touch()
for step in map(int, torch.utils.data.DataLoader(range(1, 3000), num_workers=1)):
    total = torch.ones(1)
    dist.all_reduce(total)
    if step == 1:
        print(f"training on {total.item():.0f} ranks")
    time.sleep(0.05)
    if checkpoints.due():
        with checkpoints.saving(step) as folder:
            time.sleep(3)  # longer than srun takes to pass a signal on
            (folder / f"rank-{dist.get_rank()}").write_text(str(step))
"""
SLEEPER = "import time; print('training'); time.sleep(600)"


@pytest.fixture(scope="module")
def running_cluster():
    with slurm_cluster.started() as started:
        yield started


@pytest.fixture(autouse=True)
def cluster(running_cluster, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(running_cluster.configuration))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return running_cluster


def submit(tmp_path, name, source, *flags):
    """Returns the id of the job in Slurm."""
    script = write(tmp_path / name / "train.py", source)
    run = run_json("train", script, *ON_TWO, "--name", name, "--no-wait", *flags)
    assert run["status"] == "InProgress"
    return re.match(r"Slurm job (\d+)", run["stage"])[1]


def log_of(name):
    path = Path(os.environ["SM_LAUNCH_HOME"], "runs", name, "log.txt")
    return path.read_text() if path.exists() else ""


def ended(name):
    followed = sm_launch("logs", "-f", name)
    assert followed.returncode == 0, followed.stderr
    return {**run_json("status", name), "log": followed.stdout}


def assert_resumed(run):
    assert (run["status"], run["failure_reason"]) == ("Completed", None), run["log"]
    (checkpoint,) = os.listdir(run["checkpoint_dir"])
    assert checkpoint == "checkpoint-" + Path(run["model_dir"], "resumed").read_text()
    assert Path(run["output_dir"], "first-attempt").exists()


def test_the_built_in_trainer_reaches_a_rehearsals_model_across_both_nodes(tmp_path):
    model = make_tiny_model(tmp_path / "tiny")
    text = write(tmp_path / "text.txt", "\n".join(" ".join(WORDS[i % 7 :][:9]) for i in range(80)))
    job = ["train", "--model", model, "--data", text, "--hp", "max_steps=6", "--hp", "save_steps=3", "--nodes", 2]
    run = run_json(*job, "--backend", "slurm", "--output-dir", tmp_path / "out")
    assert "hosts: node9 127.0.0.1 (leader), node10 127.0.0.1" in run["log"]
    assert "on 2 x cpu" in run["log"]
    assert (run["backend"], run["status"], run["model_dir"]) == ("slurm", "Completed", str(tmp_path / "out"))
    assert sorted(os.listdir(run["checkpoint_dir"])) == ["checkpoint-3", "checkpoint-6"]
    rehearsed = Path(run_json(*job)["model_dir"], "model.safetensors")
    assert (tmp_path / "out" / "model.safetensors").read_bytes() == rehearsed.read_bytes()


def test_names_paths_and_values_stay_text(tmp_path, home, monkeypatch, cluster):
    home = home / 'a\\b %j "c"'
    monkeypatch.setenv("SM_LAUNCH_HOME", str(home))
    # The user's own filters and defaults must not hide the job or move its log.
    monkeypatch.setenv("SQUEUE_PARTITION", "spare")
    monkeypatch.setenv("SBATCH_OUTPUT", str(tmp_path / "elsewhere"))
    name, comment, odd = 'it\'s "a" $(touch x) #5%j', "a\\b 'c' \"d\" #e", "two\nlines\r\n#SBATCH --hold `touch x` '"
    data = write(tmp_path / odd / "a b.txt", "text")
    saving = "\nopen(os.environ['SM_MODEL_DIR'] + '/seen', 'w').write(os.listdir(os.environ['SM_CHANNEL_TRAIN'])[0])"
    flags = [word for key, value in AWKWARD.items() for word in ("--hp", f"{key}={value}")]
    flags += ["--data", data, "--env", f"ODD={odd}", "--env", "MY_TOKEN=hf_neverwritten0123", "--name", name]
    flags += ["--set", f"slurm.comment={comment}", "--set", "slurm.exclusive=true", "--set", "slurm.gpus=1"]
    run = run_json("train", write(tmp_path / "src" / "train.py", PROBE + saving), *ON_TWO, *flags)

    monkeypatch.delenv("SQUEUE_PARTITION")
    job = (home / "runs" / name / "slurm" / "job").read_text().strip()
    asked = [cluster.field(job, field) for field in ("Name", "Comment", "tres-per-node", "NumCPUs", "MinMemory")]
    assert asked == [name, comment, "gres:gpu:1", "32", "0"]
    arguments = run_json("train", tmp_path / "src" / "train.py", *ON_TWO, *flags, "--dry-run")["plan"]["arguments"]
    for rank, node in enumerate(slurm_cluster.NODES):
        seen = json.loads(Path(run["output_dir"], f"{node}-0.json").read_text())
        assert seen["argv"] == arguments
        assert [seen["env"][key] for key in ("RANK", "ODD", "MY_TOKEN")] == [str(rank), odd, "hf_neverwritten0123"]
        assert not seen["env"].keys() & {"NCCL_IB_DISABLE", "NCCL_SOCKET_IFNAME"}
    stored = [path for path in (home / "runs" / name).iterdir() if path.is_file()]
    assert not [path for path in stored if b"neverwritten" in path.read_bytes()]
    assert not [*home.rglob("x"), *tmp_path.glob("elsewhere")]
    run_json("fetch", name, tmp_path / "fetched")
    assert (tmp_path / "fetched" / "seen").read_text() == "a b.txt"
    with tarfile.open(home / "runs" / name / "model.tar.gz") as archive:
        assert "code/inference.py" in archive.getnames()


def test_a_job_that_is_stopped_or_cancelled_saves_and_can_be_resumed(tmp_path, cluster):
    submit(tmp_path, "stopped", COUNTER)
    job = submit(tmp_path, "cancelled", COUNTER)
    wait_until(lambda: all(log_of(name).count("training on 2 ranks") == 2 for name in ("stopped", "cancelled")))
    assert run_json("status", "stopped")["stage"].endswith("running on node[9-10]")
    assert "still going" in sm_launch("resume", "stopped").stderr
    cluster.run("scancel", job)
    runs = run_json("stop", "stopped"), ended("cancelled")
    assert [(run["status"], run["failure_reason"]) for run in runs] == [
        ("Stopped", "Stopped by sm-launch stop."),
        ("Stopped", "It was cancelled in Slurm."),
    ]
    assert all(Path(run["model_dir"], "weights").is_file() for run in runs)
    # The run has moved on, so its old job must do nothing if it comes back.
    cluster.run("scontrol", "requeue", job)
    wait_until(lambda: "this job is over" in log_of("cancelled"))
    for name in ("stopped", "cancelled"):
        run_json("resume", name, "--no-wait")
    for name in ("stopped", "cancelled"):
        assert_resumed(ended(name))


def test_a_job_that_is_requeued_or_preempted_resumes_by_itself(tmp_path, cluster):
    job = submit(tmp_path, "requeued", COUNTER)
    wait_until(lambda: log_of("requeued").count("training on") == 2)
    cluster.run("scontrol", "requeue", job)
    submit(tmp_path, "preempted", COUNTER, "--set", "slurm.partition=spare")
    runs = [ended("requeued")]
    wait_until(lambda: log_of("preempted").count("training on") == 2)
    cluster.run("sbatch", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    runs.append(ended("preempted"))
    assert "requeued (preempted)" in runs[1]["log"]
    for run in runs:
        assert "requeued 1 times" in run["log"]
        assert_resumed(run)


def test_near_its_time_limit_a_job_is_requeued_only_if_that_gets_it_further(tmp_path, cluster):
    submit(tmp_path, "saves", COUNTER, "--set", "slurm.time=10")
    jobs = {
        "unsaved": submit(tmp_path, "unsaved", SLEEPER, "--set", "slurm.time=60"),
        "spent": submit(tmp_path, "spent", COUNTER, "--set", "slurm.time=60", "--set", "max_run=100"),
    }
    wait_until(lambda: all(log_of(name).count("] training") == 2 for name in ("saves", *jobs)))
    # Slurm itself gives the first job notice, once the limit is near. It looks every half minute.
    first = cluster.run("squeue", "--noheader", "--name=saves", "--format=%i")
    cluster.run("scontrol", "update", f"JobId={first}", "EndTime=now+150")
    cluster.run("scancel", "--batch", "--signal=USR1", *jobs.values())
    unsaved, spent, saves = ended("unsaved"), ended("spent"), ended("saves")
    assert (unsaved["status"], spent["status"]) == ("Stopped", "Stopped")
    assert "without saving a new checkpoint" in unsaved["failure_reason"]
    assert "Raise max_run" in spent["failure_reason"]
    assert re.search(r"It got to step \d+, and left checkpoint-\d+ and a model", spent["failure_reason"])
    assert Path(spent["model_dir"], "weights").is_file()
    assert "requeued (limit)" in saves["log"]
    assert_resumed(saves)


def test_a_failure_names_its_node_and_line_even_when_slurm_has_forgotten_the_job(tmp_path, home, cluster):
    source = "import os, time\nif os.environ['RANK'] == '1':\n    raise ValueError('no good')\ntime.sleep(60)"
    submit(tmp_path, "fails", source)
    # No command is watching, and the batch script records the end itself.
    wait_until(lambda: '"Failed"' in (home / "runs" / "fails" / "run.json").read_text())
    run = run_json("status", "fails", SLURM_CONF=os.devnull)
    assert re.search(r"node10, rank 1.*ValueError: no good.*train.py, line 3", run["failure_reason"], re.DOTALL)

    job = submit(tmp_path, "forgotten", SLEEPER)
    wait_until(lambda: log_of("forgotten").count("] training") == 2)
    cluster.run("scancel", job)
    wait_until(lambda: cluster.field(job, "State") == "CANCELLED")
    # Slurm forgets a job minutes after its end. It has never heard of this id, which comes to the same.
    notes = home / "runs" / "forgotten" / "slurm"
    for path in notes.glob(f"{job}.*"):
        path.rename(notes / f"999999{path.suffix}")
    (notes / "job").write_text("999999\n")
    run = run_json("status", "forgotten")
    assert (run["status"], "no longer knows which" in run["failure_reason"]) == ("Stopped", True)


def test_a_waiting_job_says_why_and_can_be_stopped(tmp_path, cluster):
    job = submit(tmp_path, "held", SLEEPER, "--set", "slurm.hold=true")
    assert run_json("status", "held")["stage"] == f"Slurm job {job}: pending (JobHeldUser)"
    assert run_json("stop", "held")["status"] == "Stopped"
    assert cluster.field(job, "State") == "CANCELLED"


def test_a_job_that_slurm_took_although_sbatch_timed_out_does_nothing(tmp_path, cluster, monkeypatch):
    submit(tmp_path, "late", SLEEPER, "--set", "slurm.hold=true")
    run_json("stop", "late")
    taken = tmp_path / "taken"
    lines = f'{shutil.which("sbatch")} "$@" >{taken}\necho "error: Socket timed out on send/recv operation" >&2\nexit 1'
    write(tmp_path / "bin" / "sbatch", f"#!/bin/sh\n{lines}").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    assert "again when `sinfo` answers" in sm_launch("resume", "late").stderr
    job = taken.read_text().strip()
    cluster.run("scontrol", "release", job)
    wait_until(lambda: cluster.field(job, "State") == "COMPLETED")
    assert log_of("late") == f"sm-launch: job {job} is not this run's job, and does nothing\n"
    assert run_json("status", "late")["status"] == "Stopped"


@pytest.mark.parametrize(
    ("setting", "words"), [("slurm.partition=nowhere", "Invalid partition name"), ("image=ubuntu", "lacks the pyxis")]
)
def test_what_the_cluster_cannot_run_is_refused_and_leaves_no_run(tmp_path, home, setting, words):
    refused = run_json("train", write(tmp_path / "train.py", SLEEPER), *ON_TWO, "--set", setting, status=2)
    assert words in refused["findings"][0]["message"]
    assert not list(home.glob("runs/*"))


def test_trials_share_one_allocation_and_sweeps_are_reported(tmp_path):
    source = """
    import argparse, json, os
    parser = argparse.ArgumentParser()
    parser.add_argument("--rate", type=float)
    metrics = {"eval_loss": parser.parse_args().rate, "job": int(os.environ["SLURM_JOB_ID"])}
    json.dump(metrics, open(os.environ["SM_OUTPUT_DATA_DIR"] + "/metrics.json", "w"))
    """
    script = write(tmp_path / "train.py", source)
    run = run_json("train", script, *ON_TWO, "--hp", "rate=1", "--trials", 2)
    assert len({trial["seed"] for trial in run["trials"]}) == 2
    assert len({trial["metrics"]["job"] for trial in run["trials"]}) == 1
    assert all(Path(run["output_dir"], trial["log"]).is_file() for trial in run["trials"])
    swept = run_json("sweep", script, "--backend", "slurm", "--grid", "rate=0.25,0.5", "--name", "rates")
    assert [(each["backend"], each["status"]) for each in swept["runs"]] == [("slurm", "Completed")] * 2
    assert [row["lowest_validation_loss"] for row in run_json("report", "rates")["runs"]] == [0.25, 0.5]


@pytest.mark.parametrize("flags", [[], TRANSLATED], ids=["as the system allows", "translated"])
def test_opt_ml_is_each_nodes_own_folder(tmp_path, flags):
    assert_each_host_has_its_own(tmp_path, "--backend", "slurm", *flags)


def test_in_a_container_the_job_finds_what_is_mounted(tmp_path, monkeypatch):
    steps = tmp_path / "steps.jsonl"
    stand_in = [sys.executable, "-m", "tests.engines.pyxis_stand_in", shutil.which("srun"), str(steps)]
    srun = write(
        tmp_path / "bin" / "srun", f'#!/bin/sh\nPYTHONPATH=$PYTHONPATH:{ROOT} exec {shlex.join(stand_in)} "$@"'
    )
    srun.chmod(0o755)
    monkeypatch.setenv("PATH", f"{srun.parent}:{os.environ['PATH']}")
    source = """
    import json, os, pathlib, sys
    channels = {name: pathlib.Path(os.environ[f"SM_CHANNEL_{name}"]) for name in ("TRAIN", "VALIDATION")}
    seen = {name: {path.name: path.read_text() for path in folder.iterdir()} for name, folder in channels.items()}
    seen.update(start=open(sys.argv[2]).read(), folder=str(channels["VALIDATION"]))
    json.dump(seen, open("/opt/ml/output/data/metrics.json", "w"))
    assert os.path.samefile("/opt/ml/model", os.environ["SM_MODEL_DIR"]) and os.path.samefile("/opt/ml/code", ".")
    open("/opt/ml/checkpoints/state", "w").close()
    """
    flags = ["--data", write(tmp_path / "a,b: $c.txt", "train"), "--python", sys.executable]
    flags += ["--data", f"validation={write(tmp_path / 'valid' / 'v.txt', 'valid').parent}"]
    flags += ["--input", f"start={write(tmp_path / 'start.pt', 'weights')}", "--set", "image=example.com/team/bert:1"]
    write(tmp_path / "src" / "requirements.txt", "pytest")
    run = run_json("train", write(tmp_path / "src" / "train.py", source), *ON_TWO, *flags)
    assert run["metrics"] == {
        "TRAIN": {"a,b: $c.txt": "train"},
        "VALIDATION": {"v.txt": "valid"},
        "start": "weights",
        "folder": "/opt/ml/input/data/validation",
    }
    assert os.listdir(run["checkpoint_dir"]) == ["state"]
    made, installed, trained = (json.loads(line) for line in steps.read_text().splitlines())
    assert [step["flags"].get("--container-image") for step in (made, installed, trained)] == [
        "example.com#team/bert:1",
        None,
        None,
    ]
    assert len({step["flags"]["--container-name"] for step in (made, installed, trained)}) == 1
    assert installed["command"][-2:] == ["-r", "requirements.txt"]


def test_resume_refuses_edited_data_and_not_the_scripts_own_cache(tmp_path):
    source = """
    import os, pathlib
    state = pathlib.Path(os.environ["SM_LAUNCH_CHECKPOINT_DIR"], "state")
    pathlib.Path(os.environ["SM_CHANNEL_TRAIN"], "cache").write_text("tokens")
    if not state.exists():
        state.write_text("1")
        raise SystemExit(3)
    """
    script, rows = write(tmp_path / "src" / "train.py", source), write(tmp_path / "data" / "rows.csv", "a,card")
    run_json("train", script, "--backend", "slurm", "--data", rows.parent, "--name", "edited", status=1)
    rows.write_text("a,ship")
    (finding,) = run_json("resume", "edited", status=2)["findings"]
    assert finding["message"].endswith(f"other data: {rows} has changed.")
    rows.write_text("a,card")
    assert run_json("resume", "edited")["status"] == "Completed"
