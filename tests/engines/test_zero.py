"""Real DeepSpeed on two hosts that share no folder, against plain DDP."""

import itertools
import json
import os
import re
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from sm_launch.plan import Plan, Rehearsal
from sm_launch.planning.steps import deepspeed_config
from tests.engines.environments import python_for
from tests.entry_points.hf.running import SGD, Materials, assert_same_weights, run_cases

STAGES = (0, 1, 2, 3)
# Two passes a step, with unequal numbers of tokens, and a last step in which some pass has no example.
STEPS = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
ADAM = {"learning_rate": 0.003, "adam_epsilon": 1e-4, "weight_decay": 0.1, "max_grad_norm": 0.5, "save_steps": 2}
LORA = {**SGD, "lora_r": 2, "gradient_checkpointing": True, "save_steps": 2}
BEST = {**SGD, "eval_steps": 1, "early_stopping_patience": 2, "greater_is_better": True}
HEADS = [("mlm", "bert"), ("sft", "gemma2"), ("classification", "qwen3")]
DIVERGING = {**SGD, "learning_rate": 1e30, "eval_steps": 1}


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    materials = Materials(folder / "materials")

    def make(stage, options, offload="none", family=None, resumes=None, task="sft"):
        made = {**materials.case(task, family, **{**STEPS, **options}), "resumes": resumes}
        if stage is not None:
            rehearsal = Rehearsal(hosts=2, workers=1, python=sys.executable)
            job = {"name": "z", "backend": "local", "launcher": "ddp", "script": "s", "rehearsal": rehearsal}
            job["task"] = "sft"
            file = folder / f"{stage}-{offload}.json"
            configuration = deepspeed_config.configuration(Plan(**job, zero=stage, offload=offload))
            if stage == 3:  # small weights stay whole, and here all are small
                configuration["zero_optimization"]["stage3_param_persistence_threshold"] = 0
            if stage in (1, 2):  # as in a large model, the gradients fill several buckets
                configuration["zero_optimization"]["reduce_bucket_size"] = 6000
            file.write_text(json.dumps(configuration))
            made["environment"]["SM_LAUNCH_ZERO"] = file
        return made

    return make


@pytest.fixture(scope="module")
def runs(tmp_path_factory, case):
    cases = {}
    for stage in (3, 2, 1, 0, None):  # 3 first, since it needs the most of a fresh process
        cases[f"adam-{stage}"] = case(stage, ADAM)
        cases[f"sgd-{stage}"] = case(stage, SGD, family="llama")
        if stage is not None:
            cases[f"resumed-{stage}"] = case(stage, ADAM, resumes=(f"adam-{stage}", 2))
    for stage in (None, 2, 3):
        cases[f"best-{stage}"] = case(stage, BEST)
        cases[f"diverging-{stage}"] = case(stage, DIVERGING)
        cases[f"lora-{stage}"] = case(stage, LORA)
        if stage:
            cases[f"lora-resumed-{stage}"] = case(stage, LORA, resumes=(f"lora-{stage}", 2))
    for (task, family), stage in itertools.product(HEADS, (3, None)):
        cases[f"{family}-{stage}"] = case(stage, {**SGD, "max_steps": 3}, family=family, task=task)
    cases["finished"] = case(3, ADAM, resumes=("adam-3", 6))
    cases["other-stage"] = case(2, ADAM, resumes=("adam-3", 2))
    cases["no-stage"] = case(None, ADAM, resumes=("adam-3", 2))
    cases["adafactor"] = case(1, {"optim": "adafactor"})
    cases["offload-2"], cases["offload-3"] = case(2, ADAM, "optimizer"), case(3, ADAM, "all")
    return run_cases(tmp_path_factory.mktemp("zero"), cases, hosts=2)


def assert_alike(run, other, tolerance=1e-5):
    for name in ("eval_loss_before", "eval_loss", "train_loss", "global_step"):
        assert run.metrics[name] == pytest.approx(other.metrics[name], abs=2e-4), name
    assert_same_weights(run, other, tolerance)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_each_stage_trains_as_stage_0_and_plain_ddp_do(runs, optimizer, stage):
    run = runs[f"{optimizer}-{stage}"]
    assert run.metrics["zero_stage"] == stage
    assert ("with fused AdamW" in run.outputs[0]) == (optimizer == "adam")
    assert ("overlapped communication" in run.outputs[0]) == (stage > 0)
    assert run.metrics["eval_loss"] < run.metrics["eval_loss_before"] - 0.01
    assert run.metrics["fast_path"]
    assert_alike(run, runs[f"{optimizer}-0"])
    assert_alike(run, runs[f"{optimizer}-None"])


@pytest.mark.parametrize("family", [family for _, family in HEADS])
def test_the_fast_paths_heads_get_their_weights_from_shards(runs, family):
    assert runs[f"{family}-3"].metrics["fast_path"]
    assert_alike(runs[f"{family}-3"], runs[f"{family}-None"])


@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_shards_one_more_part_of_the_state(runs, stage):
    run = runs[f"adam-{stage}"]
    whole = sum(weight.nbytes for weight in run.weights.values())
    lines = re.findall(r"Rank \d holds, in bytes: weights (\S+), gradients (\S+), optimizer (\S+)", run.outputs[0])
    # In fp32, stages 1 and 2 keep a second copy of their share of the weights beside Adam's two moments.
    # Stage 2 keeps the whole gradient of a weight that lies in both shares, which counts in so small a model.
    expected = {0: (1, 1, 2), 1: (1, 1, 1.5), 2: (1, 0.5, 1.5), 3: (0.5, 0.5, 1)}[stage]
    assert len(lines) == 2
    for line in lines:
        weights, gradients, optimizer = (int(size.replace(",", "")) / whole for size in line)
        assert [weights, optimizer] == pytest.approx(expected[::2], rel=0.05)
        assert expected[1] * 0.95 <= gradients <= expected[1] + 0.25


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_each_host_writes_only_its_own_half_of_the_moments(runs, stage):
    run = runs[f"adam-{stage}"]
    count = sum(weight.numel() for weight in run.weights.values())
    for host in range(2):
        (file,) = (run.folder / f"host-{host}/checkpoints/checkpoint-2").glob("*/*optim_states.pt")
        assert f"pp_rank_{host}_" in file.name
        saved = torch.load(file, weights_only=False)["optimizer_state_dict"]
        state = saved["optimizer_state_dict" if stage == 3 else "base_optimizer_state"]["state"]
        assert sum(each["exp_avg"].numel() for each in state.values()) == pytest.approx(count / 2, rel=0.02)


@pytest.mark.parametrize("stage", STAGES)
def test_a_run_resumed_from_both_hosts_shards_ends_as_the_unbroken_one(runs, stage):
    assert "resuming from checkpoint-2" in runs[f"resumed-{stage}"].outputs[0]
    assert_alike(runs[f"resumed-{stage}"], runs[f"adam-{stage}"], 1e-7)


@pytest.mark.parametrize("image", ["transformers-4.49.0", "transformers-5.3.0"])
def test_the_images_releases_shard_and_resume_too(case, tmp_path, image):
    cases = {f"adam-{stage}": case(stage, ADAM) for stage in (3, 2, 0)}
    cases["resumed"] = case(3, ADAM, resumes=("adam-3", 2))
    cases["ddp"] = case(None, ADAM)
    *sharded, ddp = run_cases(tmp_path, cases, hosts=2, python=python_for(image)).values()
    assert [run.metrics["zero_stage"] for run in sharded] == [3, 2, 0, 3]
    for run in sharded:
        assert_alike(run, ddp)


def test_a_run_resumed_at_its_end_saves_the_same_model(runs):
    assert runs["finished"].metrics["train_runtime"] == 0
    assert_alike(runs["finished"], runs["adam-3"], 0)


@pytest.mark.parametrize("name", ["adam-1", "adam-2", "adam-3", "lora-3"])
def test_plain_from_pretrained_opens_the_one_model(runs, name):
    _, found = AutoModelForCausalLM.from_pretrained(runs[name].model_dir, output_loading_info=True)
    assert not any(found.values())
    assert not any((runs[name].folder / "host-1" / "model").glob("*"))


@pytest.mark.parametrize("stage", [2, 3])
def test_offloading_changes_no_result(runs, stage):
    assert_alike(runs[f"offload-{stage}"], runs["adam-None"])


@pytest.mark.parametrize("stage", [2, 3])
def test_adapters_train_with_gradient_checkpointing(runs, stage):
    run = runs[f"lora-{stage}"]
    assert run.metrics["eval_loss"] < run.metrics["eval_loss_before"]
    assert run.metrics["gradients_bytes"] < runs[f"adam-{stage}"].metrics["gradients_bytes"] / 2
    assert_alike(run, runs["lora-None"])


@pytest.mark.parametrize("stage", [2, 3])
def test_a_checkpoint_of_adapters_holds_no_base_and_resumes(runs, stage):
    run, resumed = runs[f"lora-{stage}"], runs[f"lora-resumed-{stage}"]
    (file,) = run.folder.glob("host-0/checkpoints/checkpoint-2/*/*model_states.pt")
    saved = torch.load(file, weights_only=False)
    assert all(".lora_" in name for name in saved["module"]) and not saved["frozen_param_fragments"]
    assert "resuming from checkpoint-2" in resumed.outputs[0]
    assert_alike(resumed, run, 1e-7)


@pytest.mark.parametrize("stage", [2, 3])
def test_early_stopping_goes_back_to_the_best_model(runs, stage):
    assert "Keeping the best model, from step 1" in runs[f"best-{stage}"].outputs[0]
    assert runs[f"best-{stage}"].metrics["stopped_early"] == 3
    assert_alike(runs[f"best-{stage}"], runs["best-None"])


@pytest.mark.parametrize("stage", [2, 3])
def test_a_diverged_run_keeps_the_starting_model(runs, stage):
    run = runs[f"diverging-{stage}"]
    assert run.metrics["diverged"] == runs["diverging-None"].metrics["diverged"]
    assert run.metrics["eval_loss"] == pytest.approx(run.metrics["eval_loss_before"])
    assert_same_weights(run, runs["diverging-None"], 0)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("other-stage", "checkpoint-2 was saved with --zero 3 by 2 workers"),
        ("no-stage", "checkpoint-2 was saved with --zero."),
        ("adafactor", "Adafactor needs each layer's weights whole"),
    ],
)
def test_what_cannot_work_is_refused(runs, name, message):
    assert f"error: {message}" in runs[name].outputs[0]


SCRIPT = """
import json, os, torch, transformers
from transformers import GPT2Config, GPT2LMHeadModel, HfArgumentParser, Trainer, TrainingArguments

out = os.environ["SM_MODEL_DIR"]
GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=16, n_embd=16, n_layer=1, n_head=2)).save_pretrained("base")
args = ARGUMENTS
model = GPT2LMHeadModel.from_pretrained("base")
rows = [{"input_ids": torch.arange(n, n + 8), "labels": torch.arange(n, n + 8)} for n in range(16)]
trainer = Trainer(model=model, args=args, train_dataset=rows)
trainer.train()
stage = trainer.model_wrapped.zero_optimization_stage()
print(f"stage {stage} on rank {args.process_index} of {args.world_size} after {trainer.state.global_step} steps")
trainer.save_model(out)
"""
PARSED = "HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()[0]"
BUILT = (
    'TrainingArguments(os.environ["SM_LAUNCH_CHECKPOINT_DIR"], max_steps=2, save_steps=1, fp16=True, report_to="none")'
)


@pytest.mark.parametrize(
    ("arguments", "stage", "flags"),
    [(PARSED, 2, ["--hp", "max_steps=2", "--hp", "output_dir=out", "--hp", "report_to=none"]), (BUILT, 3, [])],
    ids=["parsed", "built"],
)
def test_a_users_trainer_script_is_rehearsed_with_deepspeed(tmp_path, arguments, stage, flags):
    script = tmp_path / "source" / "train.py"
    script.parent.mkdir()
    script.write_text(
        SCRIPT.replace("ARGUMENTS", arguments).replace("HfArgumentParser, ", "HfArgumentParser, " * bool(flags))
    )
    command = [sys.executable, "-m", "sm_launch", "train", script, "--zero", str(stage), "--nodes", "2", "--json"]
    environment = {**os.environ, "SM_LAUNCH_HOME": str(tmp_path / "home")}
    done = subprocess.run([*command, *flags], env=environment, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    for rank in range(2):
        assert f"stage {stage} on rank {rank} of 2 after 2 steps" in done.stderr
    model, found = AutoModelForCausalLM.from_pretrained(json.loads(done.stdout)["model_dir"], output_loading_info=True)
    assert not any(found.values())
    assert model.lm_head.weight.shape == (32, 16)
