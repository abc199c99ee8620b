"""Small scripts through the whole of `rehearse`."""

import json
import signal
import sys
import textwrap

import pytest

from tests.support import ROLE, run_json, sm_launch, start, wait_until, write

SCRIPT = """
    import argparse, json, os, time
    from pathlib import Path
    from sm_launch import Checkpoints

    parser = argparse.ArgumentParser()
    parser.add_argument("--flaw", default="")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    host = os.environ["SM_CURRENT_HOST"]
    if os.environ.get("WORLD_SIZE", "1") != "1":
        import torch.distributed
        torch.distributed.init_process_group("gloo")

    def trip(number):
        if args.flaw == str(number):
            raise ZeroDivisionError("tripped")

    def evaluate():
        trip(1)

    def save_model():
        trip(2)
        if host == "algo-1":
            Path(os.environ["SM_MODEL_DIR"], "weights.dat").write_text("2")

    checkpoints, done = Checkpoints(on_stop=save_model), 0
    if args.flaw != "restarts" and (latest := checkpoints.latest()):
        done = int((latest / "state").read_text())
        trip(3)
    if host == "algo-2":
        trip(4)
    for step in range(done + 1, args.steps + 1):
        time.sleep(0.01)
        if checkpoints.due(step, args.steps):
            with checkpoints.saving(step) as folder:
                trip(5)
                (folder / "state").write_text(str(step))
    evaluate()
    save_model()
"""
PLAIN = "import os\nopen(os.environ['SM_MODEL_DIR'] + '/weights.dat', 'w').write('1')\n"
HANGS = "import time\nwhile True:\n    time.sleep(0.1)\n"
HANDLERS = """
    import json, pathlib

    def model_fn(folder):
        return int(pathlib.Path(folder, "weights.dat").read_text())

    def transform_fn(model, body, kind, accept):
        return json.dumps(model * len(json.loads(body)["words"]))
"""


@pytest.fixture
def script(tmp_path):
    write(tmp_path / "source" / "inference.py", HANDLERS)
    return write(tmp_path / "source" / "train.py", SCRIPT)


def rehearse(*words, status=0):
    result = sm_launch("rehearse", *words, "--json")
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout)


def failures(outcome):
    assert outcome["passed"] is False
    return {stage["name"]: stage["detail"] for stage in outcome["stages"] if not stage["passed"]}


@pytest.mark.parametrize(
    ("flaw", "stage", "words"),
    [
        ("1", "evaluate", "tripped"),
        ("2", "save", "tripped"),
        ("3", "resume", "tripped"),
        ("4", "train", "algo-2"),
        ("5", "checkpoint", "tripped"),
        ("restarts", "resume", "started again from nothing"),
    ],
)
def test_a_flaw_is_named_by_its_stage(flaw, stage, words, script, nothing_left):
    found = failures(rehearse(script, "--hp", f"flaw={flaw}", "--nodes", 2 if words == "algo-2" else 1, status=1))
    assert list(found) == [stage]
    assert words in found[stage]


@pytest.mark.parametrize(
    ("old", "new", "stage"), [("weights.dat", "other.dat", "serve"), ("json.dumps", "jsn.dumps", "answer")]
)
def test_handlers_that_are_broken(old, new, stage, script, nothing_left):
    write(script.with_name("inference.py"), HANDLERS.replace(old, new))
    result = sm_launch("rehearse", write(script, PLAIN), "--request", '{"words": "abc"}')
    assert result.returncode == 1
    assert f"The job would fail at the stage {stage}." in result.stdout


def test_a_model_with_an_image_processor_is_asked_with_a_picture(script, nothing_left):
    handlers = HANDLERS.replace("import json,", "import io, json, PIL.Image,")
    picture = "PIL.Image.open(io.BytesIO(body)).getpixel((31, 31))"
    write(script.with_name("inference.py"), handlers.replace('json.loads(body)["words"]', picture))
    processor = """open(os.environ['SM_MODEL_DIR'] + '/preprocessor_config.json', 'w').write('{"image_mean": 0}')"""
    answer = rehearse(write(script, PLAIN + processor), "--nodes", 1)["stages"][-1]
    assert (answer["name"], answer["detail"][-4:]) == ("answer", "-> 3")


def test_a_job_that_hangs_fails_with_its_place(script, nothing_left):
    found = failures(rehearse(write(script, HANGS), "--patience", "6", status=1))
    assert "train.py, line 3" in found["train"]


def test_what_a_plain_script_does_not_do_is_not_claimed(tmp_path, nothing_left):
    outcome = rehearse(write(tmp_path / "train.py", PLAIN))
    assert [stage["name"] for stage in outcome["stages"]] == ["install", "train", "save", "pack"]
    assert "starts again from nothing" in outcome["not_rehearsed"][2]["detail"]


def test_a_script_whose_steps_are_not_seen_is_still_resumed(tmp_path, nothing_left):
    resuming = """
        state = os.environ["SM_LAUNCH_CHECKPOINT_DIR"] + "/state"
        if os.path.exists(state):
            int(open(state).read())
        open(state, "w").write("no number")
    """
    script = write(tmp_path / "train.py", PLAIN + textwrap.dedent(resuming))
    assert list(failures(rehearse(script, status=1))) == ["resume"]


def test_a_script_for_gpus_runs_here_only_if_its_job_may_have_one(tmp_path, nothing_left):
    script = """
        import os, torch
        torch.distributed.init_process_group("nccl")
        torch.cuda.set_device(0)
        bf16 = torch.cuda.get_device_capability()[0] == 8
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).cuda(), device_ids=[0])
        model(torch.ones(1, 2, device="cuda:0")).sum().backward()
        torch.save(model.state_dict(), os.environ["SM_MODEL_DIR"] + "/weights.pt")
    """
    words = [write(tmp_path / "train.py", script), "--nodes", "1", "--python", sys.executable]
    assert "stand in where the script asks for CUDA" in rehearse(*words)["scaled_down"][0]
    assert list(failures(rehearse(*words, "--instance", "ml.m5.xlarge", status=1))) == ["train"]


def test_a_job_that_saves_nothing_fails(tmp_path, nothing_left):
    assert list(failures(rehearse(write(tmp_path / "train.py", "print(1)"), status=1))) == ["save"]


def test_a_job_that_check_refuses_is_refused_at_its_full_size(script):
    refused = run_json("rehearse", script, "--instance", "ml.g5.xlarge", "--procs", "4", "--role", ROLE, status=2)
    assert "too few for 4 workers" in refused["findings"][0]["message"]


def test_ctrl_c_leaves_nothing(script, tmp_path, home, nothing_left):
    log = tmp_path / "log"
    process = start("rehearse", write(script, HANGS), log=log)
    wait_until(lambda: "starts 1 worker" in log.read_text())
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=60)
    assert process.returncode == 130
    assert not list((home / "runs").iterdir())


def test_handlers_that_quantize_for_a_gpu_are_no_failure(script, nothing_left):
    complaint = "Make sure you have enough GPU RAM to fit\n    the quantized model."
    write(script.with_name("inference.py"), HANDLERS.replace("return int(", f"raise ValueError({complaint!r})  # "))
    skipped = rehearse(write(script, PLAIN), "--nodes", 1)["not_rehearsed"]
    assert [each["name"] for each in skipped if "needs a GPU" in each["detail"]] == ["serve", "answer"]
