"""Whole rehearsals, from the command line."""

import json
import os
import random
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch

from sm_launch import train
from sm_launch.entry_points import inference
from tests.support import AWKWARD, EXAMPLE, PROBE, run_json, sm_launch, start, wait_until, write
from tests.tiny_model import WORDS, make_tiny_model

pytestmark = pytest.mark.usefixtures("nothing_left")


def seen(run, name="algo-1-0"):
    return json.loads(Path(run["output_dir"], f"{name}.json").read_text())


def ask(model_dir, program, expression):
    """Evaluate an expression on the handlers, imported from the archive's code/ as an endpoint imports them."""
    probe = f"import sys; sys.path.insert(0, 'code'); import {program} as h; m = h.model_fn('.'); print({expression})"
    result = subprocess.run([sys.executable, "-I", "-c", probe], cwd=model_dir, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()[-1]


def test_arguments_data_and_variables_reach_a_nested_script(tmp_path, monkeypatch):
    of_the_shell = {"MY_SETTING": "1", "HF_TOKEN": "t", "WANDB_API_KEY": "k", "TOKENIZERS_PARALLELISM": "true"}
    of_the_machine = {"no_proxy": "localhost", "HF_HUB_CACHE": str(tmp_path), "PIP_TIMEOUT": "99", "LC_TIME": "C"}
    for name, value in {**of_the_shell, **of_the_machine}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "only-here"), prepend=":")
    parse = f"""
import argparse, helper, sibling
assert sys.modules["sitecustomize"].refuse_aws
parser = argparse.ArgumentParser()
for name in {[*AWKWARD, "lr"]}:
    parser.add_argument("--" + name)
json.dump(vars(parser.parse_args()), open(os.environ["SM_OUTPUT_DATA_DIR"] + "/parsed.json", "w"))
with open(os.environ["SM_CHANNEL_TRAIN"] + "/rows.txt", "r+") as rows:
    print("read", rows.read())
    rows.write("spoiled")
"""
    write(tmp_path / "src" / "jobs" / "my train.py", PROBE + parse)
    write(tmp_path / "src" / "jobs" / "sibling.py", "")
    write(tmp_path / "src" / "helper.py", "")
    rows = write(tmp_path / "rows.txt", "a row")
    job = write(
        tmp_path / "job.yaml", "source_dir: src\nscript: jobs/my train.py\nnodes: 5\nhyperparameters: {lr: 3e-5}"
    )
    options = [word for key, value in AWKWARD.items() for word in ("--hp", f"{key}={value}")]
    run = run_json("train", "-f", job, *options, "--data", rows, "--env", "NCCL_DEBUG=INFO", "--name", "my run")

    assert (run["name"], run["backend"], run["status"], run["failure_reason"]) == ("my run", "local", "Completed", None)
    assert "nothing was submitted" in run["log"].splitlines()[0]
    assert "[algo-2 rank 1] read a row" in run["log"]
    assert "saved no model" in run["log"]
    assert run["lacks_model"]
    assert json.loads(Path(run["output_dir"], "parsed.json").read_text()) == {**AWKWARD, "lr": "3e-5"}
    assert rows.read_text() == "a row"
    env = seen(run, "algo-2-0")["env"]
    assert (env["SM_HOSTS"], env["NCCL_DEBUG"], env["SM_HP_ZEROS"]) == ('["algo-1","algo-2"]', "INFO", "007")
    assert json.loads(env["SM_HPS"])["shell"] == AWKWARD["shell"]
    assert of_the_machine.items() <= env.items()
    assert not env.keys() & {*of_the_shell, "AWS_SECRET_ACCESS_KEY"}
    assert "only-here" not in env["PYTHONPATH"]
    for name in ("HF_TOKEN_PATH", "GIT_CONFIG_GLOBAL"):
        assert Path(env[name]).parent == Path(env["SAGEMAKER_BASE_DIR"])
    assert sm_launch("train", "-f", job, "--name", "my run").returncode == 2


def test_two_hosts_of_two_workers_reach_one_process_weights(tmp_path):
    job = ["train", EXAMPLE / "train.py", "--hp", "steps=20", "--hp", "quiet=true"]
    # Side by side, which also shows that two rehearsals share no port.
    alone = start(*job, "--output-dir", tmp_path / "alone", log=tmp_path / "log")
    spread = run_json(*job, "--nodes", 2, "--procs", 2)
    assert json.loads(alone.communicate()[0])["model_dir"] == str(tmp_path / "alone")
    one, four = (torch.load(Path(folder, "weights.pt")) for folder in (tmp_path / "alone", spread["model_dir"]))
    torch.testing.assert_close(four, one, rtol=1e-4, atol=1e-5)
    assert spread["metrics"]["accuracy"] > 0.55
    assert ask(tmp_path / "alone", "ddp_launcher", "type(m).__name__") == "Sequential"


def test_a_script_that_raises_fails_with_its_exception(tmp_path):
    script = """import os; open(os.environ['SM_MODEL_DIR'] + '/partial', 'w').write('x')
open(os.environ['SM_OUTPUT_DATA_DIR'] + '/metrics.json', 'w').write('{"a": NaN, "b": 1e999, "c": 0.5}')
raise ValueError('bad [red] value')"""
    run = run_json("train", write(tmp_path / "train.py", script), "--output-dir", tmp_path / "out", status=1)
    assert not (tmp_path / "out").exists()
    assert Path(run["model_dir"], "partial").exists()
    assert Path(run["model_dir"], "code", "inference.py").exists()
    assert run["metrics"] == {"a": None, "b": None, "c": 0.5}
    assert run["status"] == "Failed"
    assert run["failure_reason"] == "algo-1, rank 0 raised ValueError: bad [red] value (train.py, line 3)"
    assert "script.py" not in run["log"]


def test_the_archive_has_the_model_and_handlers_and_no_checkpoints(tmp_path, home):
    script = """
    import os, pathlib
    def model_fn(model_dir):
        return pathlib.Path(model_dir, "weights").read_text()
    if __name__ == "__main__":
        model = pathlib.Path(os.environ["SM_MODEL_DIR"])
        (model / "weights").write_text("from " + os.environ["SM_CURRENT_HOST"])
        (model / "checkpoint-5").mkdir()
        (model / "checkpoint-5" / "state").write_text("x")
        pathlib.Path("scratch").write_text("x")
    """
    run = run_json("train", write(tmp_path / "train.py", script), "--nodes", 2, "--name", "a")
    with tarfile.open(home / "runs" / "a" / "model.tar.gz") as tar:
        names = {member.name for member in tar if member.isfile() and "sm_launch/" not in member.name}
    assert names == {
        "weights",
        *(f"code/{name}.py" for name in ("train", "inference", "ddp_launcher", "smtc_launcher", "sitecustomize")),
    }
    assert Path(run["output_dir"], "checkpoints", "checkpoint-5", "state").exists()
    assert "several hosts saved weights" in run["log"]
    assert ask(run["model_dir"], "inference", "m") == "from algo-1"


def test_checkpoints_that_are_the_only_weights_stay_together(tmp_path):
    script = """
    import os, pathlib
    for name in (f"checkpoint-5/shard-{os.environ['RANK']}", "runs/events", "config.json"):
        path = pathlib.Path(os.environ["SM_MODEL_DIR"], name)
        path.parent.mkdir(exist_ok=True)
        path.touch()
    """
    run = run_json("train", write(tmp_path / "train.py", script), "--nodes", 2)
    assert sorted(path.name for path in Path(run["model_dir"], "checkpoint-5").iterdir()) == ["shard-0", "shard-1"]
    assert "no final model" in run["log"]


def test_a_stop_during_an_install_ends_pip(tmp_path):
    write(tmp_path / "src" / "setup.py", f"import time; open({str(tmp_path / 'building')!r}, 'w'); time.sleep(600)")
    process = start("train", write(tmp_path / "src" / "train.py", ""), log=tmp_path / "log")
    wait_until((tmp_path / "building").exists)
    process.terminate()
    assert json.loads(process.communicate()[0])["status"] == "Stopped"


def test_requirements_and_setup_py_are_installed_beside_the_users_environment(tmp_path):
    setup = "from setuptools import setup; setup(name='{0}', version='1', packages=['{0}'], package_dir={{'': 'lib'}})"
    for root, name in ((tmp_path, "own_package"), (tmp_path / "vendored", "required_package")):
        write(root / "setup.py", setup.format(name))
        write(root / "lib" / name / "__init__.py", "")
    write(tmp_path / "requirements.txt", "/opt/ml/code/vendored\ntorch\n")
    script = write(tmp_path / "train.py", "import own_package, required_package; print('imported both')")
    assert "imported both" in run_json("train", script)["log"]
    assert subprocess.run([sys.executable, "-c", "import own_package"], capture_output=True).returncode == 1

    write(tmp_path / "requirements.txt", "not a requirement")
    unchecked = run_json("train", script, "--skip-check", "requirements", status=1)
    assert "Invalid requirement" in unchecked["failure_reason"]


def test_no_wait_leaves_the_rehearsal_running(tmp_path, home):
    script = write(tmp_path / "train.py", PROBE)
    run = train(script=script, name="later", environment={"API_KEY": "k3y"}, wait=False)
    assert run.status == "InProgress"
    record = home / "runs" / "later" / "run.json"
    wait_until(lambda: json.loads(record.read_text())["status"] == "Completed")
    assert seen({"output_dir": run.output_dir})["env"]["API_KEY"] == "k3y"
    assert "k3y" not in record.read_text()


def test_classification_trains_on_a_messy_csv_and_serves_label_names(tmp_path, home):
    rows = ["Café notes, March", "", " Text ;LABEL", *["the cat sat;pet", "red blue sky;colour"] * 40, ";pet", ";"]
    (tmp_path / "notes.csv").write_bytes("\r\n".join(rows).encode("cp1252"))
    job = ["--task", "classification", "--model", make_tiny_model(tmp_path / "tiny"), "--data", tmp_path / "notes.csv"]
    run = run_json("train", *job, "--hp", "max_steps=30", "--hp", "learning_rate=5e-3")
    assert "80 examples, 2 labels, 1 row dropped" in run["log"]
    assert (run["metrics"]["eval_accuracy"], repr(run["metrics"]["global_step"])) == (1, "30")
    assert list(Path(run["output_dir"], "tensorboard").rglob("events.out.*"))
    assert any((home / "cache" / "tokens").iterdir())
    answer = inference.predict_fn({"inputs": ["the cat sat", "red blue sky"]}, inference.model_fn(run["model_dir"]))
    assert [row["label"] for row in answer] == ["pet", "colour"]


def test_a_diverged_run_fails_and_hands_over_a_model_that_serves(tmp_path):
    text = write(tmp_path / "text.txt", "the cat sat on the mat in the park\n" * 80)
    job = ["--model", make_tiny_model(tmp_path / "tiny"), "--data", text, "--output-dir", tmp_path / "out"]
    run = run_json("train", *job, "--hp", "max_steps=50", "--hp", "learning_rate=1e20", status=1)
    assert (run["status"], run["model_dir"]) == ("Failed", str(tmp_path / "out"))
    assert f"at step {run['metrics']['diverged']}" in run["failure_reason"]
    assert "the best before the loss diverged" in run["log"]
    assert "sm-launch resume" not in run["log"]
    assert (tmp_path / "out" / "code" / "inference.py").is_file()
    answer = inference.predict_fn({"inputs": "the [MASK] sat"}, inference.model_fn(run["model_dir"]))
    assert 0 < answer[0]["score"] <= 1


def test_the_compilers_job_is_rehearsed_without_xla_and_its_model_serves(tmp_path):
    draw = random.Random(0)
    text = write(tmp_path / "text.txt", "\n".join(" ".join(draw.choices(WORDS[:6], k=12)) for _ in range(200)))
    job = ["--model", make_tiny_model(tmp_path / "tiny"), "--data", text, "--instance", "ml.p3.8xlarge", "--smtc"]
    run = run_json("train", *job, "--hp", "max_steps=20", "--hp", "learning_rate=1e-2", "--hp", "max_seq_length=16")
    assert "nothing was submitted" in run["log"].splitlines()[0]
    assert "1 x ml.p3.8xlarge (4 x V100)" in run["log"]
    assert "the compiler itself is not rehearsed" in run["log"]
    assert "That differs from the job, which gets Transformers 4.21.1" in run["log"]
    assert "transformers==4.49.0" in Path(run["model_dir"], "code", "requirements.txt").read_text()
    assert run["metrics"]["fast_path"] is False
    assert run["metrics"]["eval_loss"] < run["metrics"]["eval_loss_before"]
    request = """h.input_fn(b'{"inputs": "the [MASK] is", "parameters": {"top_k": 2}}', 'application/json')"""
    answer = ask(run["model_dir"], "smtc_launcher", f"h.output_fn(h.predict_fn({request}, m), 'application/json')")
    assert [row["token_str"] in WORDS[:6] for row in json.loads(answer)] == [True, True]


def test_a_model_in_output_dir_is_kept_without_what_was_there_before_even_if_the_script_then_fails(tmp_path):
    script = """
    import pathlib, sys
    for name in ("weights.pt", "labels.txt", "optimizer.pt"):
        pathlib.Path(sys.argv[2], name).write_text("new")
    sys.exit(3)
    """
    os.utime(write(tmp_path / "out" / "old.pt", "old"), (0, 0))
    words = write(tmp_path / "src" / "train.py", script), "--hp", f"output_dir={tmp_path / 'out'}"
    run = run_json("train", *words, status=1)
    assert sorted(os.listdir(run["model_dir"])) == ["code", "labels.txt", "weights.pt"]


def test_a_tokenizer_alone_is_no_model(tmp_path):
    script = "import os, pathlib; pathlib.Path(os.environ['SM_MODEL_DIR'], 'spiece.model').write_text('pieces')"
    run = run_json("train", write(tmp_path / "train.py", script))
    assert (run["lacks_model"], "metric saved_models=0" in run["log"]) == (True, True)
