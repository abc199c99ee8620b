import json
import venv

import pytest

from sm_launch import JobError
from sm_launch.analysis.program import read_program
from sm_launch.analysis.script_facts import ScriptFacts, read_script
from sm_launch.backends.local import local_backend
from sm_launch.entry_points.shared import failure_reasons
from sm_launch.entry_points.worker.deepspeed_hooks import changes, thread_variables
from sm_launch.planning.resolve import resolve
from sm_launch.planning.steps import deepspeed_config
from sm_launch.planning.survey import Survey
from sm_launch.spec import make_spec
from tests.support import ROLE, write

PARSES = ScriptFacts(libraries=frozenset(["transformers"]), uses_accelerate=True, parses_training_arguments=True)
BUILDS = ScriptFacts(libraries=frozenset(["transformers"]), uses_accelerate=True)
CLOUD = {"instance": "ml.g5.12xlarge", "role": ROLE}


def plan(found=None, **job):
    survey = Survey(stamp="0", script=job.get("script"), role=job.get("role"), **found or {})
    return resolve(make_spec(job), survey).unless_refused()


def test_a_job_without_a_stage_gets_nothing_of_deepspeed():
    assert "deepspeed" not in plan(task="mlm", **CLOUD).model_dump_json().lower()


@pytest.mark.parametrize(
    ("stage", "offload", "offloaded"),
    [(0, "none", []), (2, "optimizer", ["offload_optimizer"]), (3, "all", ["offload_optimizer", "offload_param"])],
)
def test_the_built_in_trainer_gets_the_file_and_the_package(stage, offload, offloaded, tmp_path, monkeypatch):
    made = plan(task="mlm", zero=stage, offload=offload, **CLOUD)
    written = json.loads(made.generated[made.environment["SM_LAUNCH_ZERO"]])["zero_optimization"]
    assert written["stage"] == stage
    assert [key for key in written if key.startswith("offload")] == offloaded
    assert any(line.startswith("deepspeed==") for line in made.requirements)
    assert "--deepspeed" not in made.arguments
    assert written.get("overlap_comm", False) == (stage > 0)
    (tmp_path / "zero.json").write_text(made.generated[made.environment["SM_LAUNCH_ZERO"]])
    monkeypatch.setenv("SM_LAUNCH_ZERO", str(tmp_path / "zero.json"))
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(48), raising=False)
    assert thread_variables(workers=4) == ({"OMP_NUM_THREADS": "12"} if offloaded else {})


def test_a_script_that_parses_training_arguments_gets_the_option():
    assert plan({"facts": PARSES}, script="t.py", zero=2).arguments == ["--deepspeed", deepspeed_config.CONFIGURATION]


def test_a_script_that_makes_its_own_gets_variables():
    made = plan({"facts": BUILDS, "has_requirements": True}, script="t.py", zero=2, **CLOUD)
    assert made.arguments == []
    assert made.environment["ACCELERATE_DEEPSPEED_CONFIG_FILE"] in made.generated


@pytest.mark.parametrize(
    ("step", "norm"),
    [
        ("pass", 0),
        ("accelerator.clip_grad_norm_(weights, 0.25)", 0.25),
        ("accelerator.clip_grad_norm_(weights, max_norm=5)", 5),
        ("accelerator.clip_grad_norm_(weights, args.clip)", "auto"),
        ("import transformers; transformers.TrainingArguments('out')", "auto"),
    ],
)
def test_a_loop_of_its_own_is_clipped_as_it_says(tmp_path, step, norm):
    script = write(tmp_path / "t.py", f"import accelerate\naccelerator = accelerate.Accelerator()\n{step}\n")
    made = plan({"facts": read_script(read_program(script, tmp_path))}, script="t.py", zero=2)
    assert json.loads(made.generated[deepspeed_config.CONFIGURATION])["gradient_clipping"] == norm


def test_weights_that_are_in_shards_are_not_saved_empty(tmp_path, monkeypatch):
    import safetensors.torch
    import torch

    monkeypatch.setenv(deepspeed_config.VARIABLE, "deepspeed.json")
    monkeypatch.setattr(safetensors.torch, "save_file", safetensors.torch.save_file)
    changes()["safetensors.torch"](safetensors.torch)
    safetensors.torch.save_file({"bias": torch.ones(2)}, tmp_path / "whole")
    with pytest.raises(RuntimeError, match="1 weights would be saved empty, such as weight"):
        safetensors.torch.save_file({"bias": torch.ones(2), "weight": torch.empty(0)}, tmp_path / "empty")
    assert [path.name for path in tmp_path.iterdir()] == ["whole"]


@pytest.mark.parametrize(
    ("facts", "job", "message"),
    [
        (ScriptFacts(), {"script": "t.py"}, "t.py shows neither"),
        (PARSES, {"script": "t.py", "hyperparameters": {"deepspeed": "mine.json"}}, "also gives deepspeed"),
        (PARSES, {"script": "t.py", **CLOUD}, "in a requirements.txt"),
        (ScriptFacts(), {"smtc": True}, "--smtc"),
        (ScriptFacts(), {"smddp": True, "instance": "ml.p4d.24xlarge", "nodes": 2}, "combined with --smddp"),
        (ScriptFacts(), {"hyperparameters": {"optim": "lamb"}}, "flat pieces"),
        (ScriptFacts(), {"hyperparameters": {"lora_r": 8, "quantization": "4bit"}}, "cannot shard packed"),
        (ScriptFacts(), {"zero": 0, "offload": "optimizer"}, "--zero [1-3]"),
        (ScriptFacts(), {"offload": "all"}, "--zero 3"),
    ],
)
def test_what_cannot_run_is_refused(facts, job, message):
    with pytest.raises(JobError, match=message):
        plan({"facts": facts}, **{"zero": 2, **job})


def test_an_old_image_is_refused():
    made = plan(task="mlm", zero=2, **CLOUD)
    old = made.model_copy(update={"image": type(made.image)("4.26.0", "1.13.1", "py39")})
    with pytest.raises(JobError, match=r"needs torch 2\.1"):
        deepspeed_config.apply(old, make_spec({}), Survey(stamp="0"))


def test_a_rehearsal_without_deepspeed_names_the_extra(tmp_path):
    venv.create(tmp_path, symlinks=True)
    with pytest.raises(JobError, match="`deepspeed`"):
        local_backend.check(plan({"python": str(tmp_path / "bin" / "python")}, task="mlm", zero=1))


def test_running_out_of_gpu_memory_names_the_flags():
    text = failure_reasons.raised("rank 0", "torch.OutOfMemoryError: CUDA out of memory", "train.py, line 1").text
    assert all(flag in text for flag in ("--zero", "--offload", "--hp lora_r="))
