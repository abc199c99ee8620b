"""The Slurm backend's plan and batch script, which need no Slurm. tests/engines/test_slurm.py runs them."""

import json
import os
import re
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sm_launch import JobError
from sm_launch.backends.slurm import pyxis
from sm_launch.backends.slurm.batch_script import for_bash
from sm_launch.config.layers import combine
from sm_launch.prepare import prepare as prepare_spec
from tests import pyxis as documented
from tests.cloud import command
from tests.support import EXAMPLE, ROLE, write

SCRIPT = str(EXAMPLE / "train.py")


def prepare(**job):
    return prepare_spec(combine(None, {"script": SCRIPT, "backend": "slurm", **job}))


def directives(**job):
    return re.findall(r"(?m)^#SBATCH --(.*)", prepare(**job).request.documents["batch_script"])


def steps(script, folder):
    """The words of each srun that a batch script starts, with Slurm's commands replaced by shell functions."""
    commands = r"""
    srun() { [[ $1 == --help ]] && echo --container-image && return; printf '%s\0' "$@" END >>"$STEPS"; }
    scontrol() { [[ $2 == hostnames ]] && echo one two || echo "   NodeAddr=10.0.0.1 NodeHostName=$3"; }
    """
    (folder / "slurm").mkdir(parents=True)
    environment = {**os.environ, "SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "STEPS": str(folder / "steps")}
    until_its_end = script[: script.index("# Gathers the results")]
    subprocess.run(["bash", "-c", commands + until_its_end], env=environment, check=True, capture_output=True)
    return [step.split("\0") for step in (folder / "steps").read_bytes().decode().split("\0END\0")[:-1]]


def test_a_job_file_becomes_a_batch_script_without_slurm_or_aws(tmp_path, capsys, monkeypatch, home):
    job = write(
        tmp_path / "job.yaml",
        f"""
        script: {SCRIPT}
        name: a b
        instance: ml.p4d.24xlarge
        role: {ROLE}
        nodes: 4
        slurm: {{partition: gpu, account: "007", time: 04:00:00, exclusive: true, qos: high, mail_type: END}}
        """,
    )
    monkeypatch.setenv("PATH", str(tmp_path))
    status, out, _ = command(capsys, "train", "-f", job, "--backend", "slurm", "--dry-run", "--json")
    printed = json.loads(out)
    assert (status, sorted(printed), printed["plan"]["workers"]) == (0, ["batch_script", "plan"], 8)
    assert set(re.findall(r"(?m)^#SBATCH --(.*)", printed["batch_script"])) == {
        *('job-name="a b"', "nodes=4", "ntasks-per-node=1", "partition=gpu", "account=007", "time=04:00:00"),
        *("exclusive", "mem=0", "qos=high", "mail-type=END", "gres=gpu:8", "requeue", "signal=B:USR1@140"),
        *(f'output="{home}/runs/a b/log.txt"', "open-mode=append"),
    }
    assert printed["batch_script"] in command(capsys, "train", "-f", job, "--backend", "slurm", "--dry-run")[1]
    status, _, said = command(capsys, "train", "-f", job, "--backend", "slurm")
    assert (status, "sbatch is not on PATH" in said, list(home.glob("runs/*"))) == (2, True, [])


@pytest.mark.parametrize(
    ("job", "wanted", "unwanted"),
    [
        ({}, [], ["gres", "cpus", "time", "mem"]),
        ({"slurm": {"gpus": "a100:2"}}, ["gres=gpu:a100:2", "cpus-per-task=8"], []),
        ({"slurm": {"gres": "gpu:2,nvme:1", "cpus-per-task": 3}}, ["gres=gpu:2,nvme:1", "cpus-per-task=3"], []),
        (
            {"slurm": {"gpus-per-node": 2}, "instance": "ml.p3.8xlarge"},
            ["gpus-per-node=2", "cpus-per-task=8"],
            ["gres"],
        ),
        ({"slurm": {"gpus": 0}, "instance": "ml.p3.8xlarge", "procs": 4}, ["cpus-per-task=4"], ["gres"]),
        ({"slurm": {"exclusive": True, "mem": "100G"}}, ["exclusive", "mem=100G"], ["mem=0"]),
        ({"slurm": {"exclusive": False, "comment": "true"}}, ["comment=true"], ["exclusive", "mem"]),
        ({"slurm": {"requeue": False}}, ["no-requeue"], ["requeue"]),
        ({"max_run": 61}, ["time=2", "signal=B:USR1@40"], []),
        ({"slurm": {"time": "0-1"}, "launcher": {"stop_timeout": 5000}}, ["signal=B:USR1@1200"], []),
        ({"slurm": {"time": "5:30"}}, ["signal=B:USR1@120"], []),
    ],
)
def test_keys_become_options(job, wanted, unwanted):
    found = directives(**job)
    assert set(wanted) <= set(found)
    assert not [line for line in found if line.startswith(tuple(unwanted))]


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"slurm": {"partiton": "gpu"}}, "Did you mean partition?"),
        ({"slurm": {"partiton": "gpu"}, "backend": "local"}, "Did you mean partition?"),
        ({"slurm": {"time": "4h"}}, "HH:MM:SS"),
        ({"slurm": {"gpus": "all"}}, "a100:8"),
        ({"slurm": {"gpus": 2, "gres": "gpu:2"}}, "twice"),
        ({"slurm": {"gpus": 2}, "procs": 4}, "too few"),
        ({"slurm": {"exclusive": "maybe"}}, "true or false"),
        ({"slurm": {"comment": "a\n#SBATCH --hold"}}, "one line"),
        ({"slurm": {"qos=a --hold": "b"}, "skip_checks": ["slurm-option"]}, "long name"),
        ({"slurm": {"output": "x.log"}}, "sm-launch logs"),
        ({"smddp": True}, "--no-smddp"),
        ({"data": {"train": "s3://bucket/data"}}, "--data train=PATH"),
    ],
)
def test_mistakes_are_refused(job, words):
    with pytest.raises(JobError, match=re.escape(words)):
        prepare_spec(combine(None, {"script": SCRIPT, "backend": "slurm", **job}), purpose="check")


def test_a_plugins_option_passes_when_the_check_is_skipped():
    assert "site-flag" in directives(slurm={"site-flag": True}, skip_checks=["slurm-option"])


def test_the_learning_rate_scales_with_the_clusters_gpus():
    scale = {"base_lr": 0.1, "base_batch": 8, "batch_key": "global_batch", "lr_key": "lr"}
    plan = prepare(slurm={"gpus": 4}, nodes=2, scale_lr=scale, hyperparameters={"global_batch": 8}).plan
    assert float(plan.options["lr"]) == pytest.approx(0.8)


@settings(max_examples=15)
@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0")) | st.text("\n\r'\\$`\" a1!"), min_size=1)
)
def test_any_text_is_one_word_on_one_line(texts):
    words = " ".join(map(for_bash, texts))
    assert len(words.splitlines()) == 1
    printed = subprocess.run(["bash", "-c", rf"printf '%s\0' {words}"], capture_output=True, check=True).stdout
    assert printed.decode().split("\0")[:-1] == texts


def test_secrets_stay_out_of_the_script():
    token = "hf_" + "a1" * 17
    script = prepare(environment={"HF_TOKEN": token}, skip_checks=["secrets"]).request.documents["batch_script"]
    assert token not in script
    assert "--secret=HF_TOKEN" in script


def test_pyxis_gets_only_its_documented_flags_and_every_channel(tmp_path, home):
    train = write(tmp_path / 'odd, "$(name)":\n' / "a b.txt", "some words\n" * 40)
    validation = write(tmp_path / "valid.txt", "some words\n")
    model = write(tmp_path / "model" / "config.json", '{"model_type": "bert"}').parent
    job = {"script": None, "model": str(model), "data": {"train": train, "validation": validation}, "name": "run"}
    prepared = prepare(**job, image="nvcr.io/nvidia/pytorch:24.01-py3", hyperparameters={"optim": "lamb"})
    made, installed, trained = steps(prepared.request.documents["batch_script"], home / "runs" / "run")
    assert documented.parse(made) == {
        "--container-image": "nvcr.io#nvidia/pytorch:24.01-py3",
        "--container-name": "sm-launch-7",
    }
    assert {"transformers", "pytorch-optimizer"} <= set(installed)
    flags = documented.parse(word for word in trained if word.startswith("--container"))
    assert (flags["--container-name"], "--container-image" in flags) == ("sm-launch-7", False)
    pyxis.make_links(prepared.plan)
    assert {target: (os.path.realpath(source), how) for source, target, how in flags["--container-mounts"]} == {
        "/opt/ml/run": (str(home / "runs" / "run"), ""),
        "/opt/ml/checkpoints": (str(home / "runs" / "run" / "checkpoints"), ""),
        "/opt/ml/input/data/train/file": (str(train), "ro"),
        "/opt/ml/input/data/validation/valid.txt": (str(validation), "ro"),
        "/opt/ml/input/data/model": (str(model), "ro"),
    }
    assert {"--nodes=one 10.0.0.1\ntwo 10.0.0.1", "--file-name=train=a b.txt"} <= set(trained)


@pytest.mark.parametrize(
    ("image", "name"),
    [
        ("ubuntu:22.04", "ubuntu:22.04"),
        ("pytorch/pytorch:2.5.1", "pytorch/pytorch:2.5.1"),
        ("localhost:5000/a/b", "localhost:5000#a/b"),
        ("nvcr.io#nvidia/pytorch", "nvcr.io#nvidia/pytorch"),
        ("/images/a.b/c.sqsh", "/images/a.b/c.sqsh"),
    ],
)
def test_images_are_named_as_pyxis_wants(image, name):
    assert documented.parse([f"--container-image={pyxis.image_name(image)}"]) == {"--container-image": name}


def test_a_job_that_meets_no_pyxis_on_its_node_says_so(home):
    script = prepare(image="ubuntu", name="run").request.documents["batch_script"]
    (home / "runs" / "run" / "slurm").mkdir(parents=True)
    commands = "srun() { :; }; scontrol() { :; }; SLURM_JOB_ID=7\n"
    ended = subprocess.run(["bash", "-c", commands + script], capture_output=True, text=True)
    assert (ended.returncode, "lacks the pyxis plugin" in ended.stdout) == (1, True)
