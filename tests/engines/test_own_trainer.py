"""Unedited Trainer scripts on two hosts that share no disk: broken down, resumed, and then stopped."""

import itertools
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import MixtralConfig, MixtralForCausalLM

from tests.engines.environments import python_for
from tests.support import make_hosts, run_json, start, wait_until, write
from tests.tiny_model import make_family_model, make_tiny_model

# The first step after the restart. The checkpoint of step 9 in `synced` is torn.
FIRST_STEPS = {
    "mid-epoch": 5, "by-length": 8, "best": 11, "patience": 12, "synced": 9, "experts": 8, "stream's end": 7,
    "custom": 4, "dpo": 5, "precomputed": 5,
}  # fmt: skip


@pytest.mark.parametrize("engine", [None, "transformers-4.56.2"])
def test_each_trainer_resumes_to_the_weights_of_an_unbroken_run(engine, tmp_path, home, nothing_left):
    (tmp_path / "source").mkdir()
    script = shutil.copy(Path(__file__).with_name("own_trainers.py"), tmp_path / "source")
    decoder = make_family_model(tmp_path / "decoder", "llama", "AutoModelForCausalLM", dropout=0.1)
    data = ["--data", f"encoder={make_tiny_model(tmp_path / 'encoder', dropout=0.1)}", "--data", f"decoder={decoder}"]
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    experts = MixtralConfig(vocab_size=50, num_hidden_layers=1, num_local_experts=2, **sizes)
    MixtralForCausalLM(experts).save_pretrained(tmp_path / "experts")
    data += ["--data", f"experts={tmp_path / 'experts'}"]
    flags = ["--name", "run", "--nodes", 2, "--python", python_for(engine) if engine else sys.executable]
    # Today's TRL passes the precomputed scores through a file on rank 0's disk, so it fails on several hosts by itself.
    cases = {case: step for case, step in FIRST_STEPS.items() if engine or case != "precomputed"}
    flags += ["--set", "auto_checkpoints=0.001", "--hp", f"cases={','.join(cases)}"]
    broken = run_json("train", script, *data, *flags, status=1)
    assert "The host was lost." in broken["failure_reason"], broken["log"]
    for line in ("added to DPOTrainer: checkpoints in", "15/15 steps", "metric eval_loss=", "metric train_loss="):
        assert line in broken["log"]
    checkpoints, output = Path(broken["checkpoint_dir"]), Path(broken["output_dir"])
    assert kept(checkpoints / "synced-whole") == [8, 12, 14, 15]
    (checkpoints / "synced" / "checkpoint-9" / "rng_state_1.pth").unlink()
    first = [json.loads((output / f"first-{rank}.json").read_text()) for rank in range(2)]

    process = start("resume", "run", log=tmp_path / "log")
    wait_until(lambda: list(home.glob("runs/run/hosts/algo-1/output/data/training")) or process.poll() is not None)
    process.terminate()
    stopped, log = json.loads(process.communicate()[0]), (tmp_path / "log").read_text()
    assert stopped["status"] == "Stopped", log
    assert "checkpoint-9 cannot be used: it lacks rng_state_1.pth" in log
    for rank in range(2):
        second = json.loads((output / f"second-{rank}.json").read_text())
        for case, step in cases.items():
            # The Trainer's mean loss is partly that of the rank's own batches.
            whole = {**first[rank][case], "loss": pytest.approx(first[rank][case]["loss"], rel=0.05)}
            assert second[case] == {**whole, "steps": []}, case
            assert second[f"{case}, broken"] == {**whole, "steps": whole["steps"][step - 1 :]}, case
            assert whole["result"]["weights"] == first[0][case]["result"]["weights"], case
    assert first[0]["patience"]["result"]["step"] < 45

    assert not (output / "published").exists()
    newest = max(checkpoints.glob("*/checkpoint-*/model.safetensors"), key=lambda file: file.stat().st_mtime)
    assert newest.parent.name == f"checkpoint-{stopped['metrics']['global_step']}"
    torch.testing.assert_close(load_file(Path(stopped["model_dir"], "model.safetensors")), load_file(newest))


@pytest.mark.parametrize(
    ("engine", "cases"),
    [("transformers-5.3.0", "1-SHARDED-all,2-SHARDED-adapters,2-FULL-adapters"), (None, "1-FULL-adapters")],
)
def test_trainers_under_fsdp_resume_to_the_weights_of_an_unbroken_run(engine, cases, tmp_path):
    (tmp_path / "source").mkdir()
    script = shutil.copy(Path(__file__).with_name("fsdp_trainers.py"), tmp_path / "source")
    decoder = make_family_model(tmp_path / "decoder", "llama", "AutoModelForCausalLM")
    flags = ["--name", "run", "--nodes", 2, "--python", python_for(engine) if engine else sys.executable]
    flags += ["--set", "auto_checkpoints=0.001", "--data", f"decoder={decoder}", "--hp", f"cases={cases}"]
    broken = run_json("train", script, *flags, status=1)
    assert "The host was lost." in broken["failure_reason"], broken["log"]
    output = Path(broken["output_dir"])
    first = [json.loads((output / f"first-{rank}.json").read_text()) for rank in range(2)]
    run_json("resume", "run")
    for rank in range(2):
        second = json.loads((output / f"second-{rank}.json").read_text())
        assert second == {case: [[weights, []], [weights, [3, 4]]] for case, [[weights, _]] in first[rank].items()}


UNSAVABLE = """
    import sys
    sys.modules["datasets"] = None
    import torch, transformers

    class Line(torch.nn.Linear):
        def forward(self, x, labels):
            return (super().forward(x).square().mean(),)

    class Trainer(transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            if self.state.global_step == 3:
                raise OSError(28, "No space left on device")
            super()._save(output_dir, state_dict)

    # Once there is a best checkpoint, this release has a barrier after rank 0's weights.
    best = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "metric_for_best_model": "loss"}
    args = transformers.TrainingArguments("out", max_steps=4, per_device_train_batch_size=2, report_to="none", **best)
    rows = [{"x": x, "labels": 0} for x in torch.ones(32, 3)]
    Trainer(Line(3, 1), args, train_dataset=rows, eval_dataset=rows).train()
"""


def test_training_goes_on_when_only_rank_0_cannot_write_a_checkpoint(tmp_path):
    script = write(tmp_path / "source" / "train.py", UNSAVABLE)
    flags = ["--nodes", 2, "--python", python_for("transformers-5.3.0"), "--set", "auto_checkpoints=0.001"]
    run = run_json("train", script, *flags)
    assert "the Trainer could not save checkpoint-3: OSError" in run["log"]
    assert [kept(folder) for folder in Path(run["checkpoint_dir"]).glob("Trainer-*")] == [[2, 4]]


SMALL = """
    import os, sys, torch, transformers

    class Line(torch.nn.Linear):
        def forward(self, x):
            return (super().forward(x).square().mean(),)

    class Kill(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 5 and "KILL" in os.environ:
                os._exit(9)

    del os.environ["LOCAL_RANK"]  # This release would ask for NCCL.
    torch.manual_seed(int(os.environ.get("FOLD", 0)))
    args = transformers.TrainingArguments("out", max_steps=8, save_steps=2, learning_rate=0.1, report_to="none")
    rows = [{"x": x} for x in torch.rand(24, 3)]
    trainer = transformers.Trainer(Line(3, 1), args, train_dataset=rows, callbacks=[Kill])
    trainer.train()
    print("weights", trainer.model.weight.tolist())
"""


def test_only_the_same_code_and_options_resume_in_a_folder_and_one_key_turns_it_off(tmp_path):
    script, numbers = write(tmp_path / "source" / "train.py", SMALL), itertools.count()

    def log(*words, **variables):
        [host] = make_hosts(tmp_path / str(next(numbers)), 1)
        variables["SM_LAUNCH_CHECKPOINT_DIR"] = str(tmp_path / "synced")
        python = [python_for("transformers-4.21.1")]
        host.start("--training_script", "train.py", *words, cwd=script.parent, python=python, **variables).wait()
        return host.log

    untouched = log("--text", "a", SM_LAUNCH_AUTO_CHECKPOINTS="0")
    assert "added to" not in untouched and not any((tmp_path / "synced").iterdir())
    log("--text", "a", KILL="1")
    resumed = log("--text", "a", "--logging_steps", "3")
    assert "training starts at step 4" in resumed
    assert re.search("weights .*", untouched)[0] in resumed
    assert "training starts at step 0" in log("--text", "a", "--retrieval", "b")
    assert "training starts at step 0" in log("--text", "a", FOLD="1")
    script.write_text(script.read_text() + "# Mended.\n")
    mended = log("--text", "a")
    assert "training starts at step 0" in mended and "are of other code, options, data or models" in mended


STAGES = """
    import os, sys, transformers
    from pathlib import Path

    base, done = os.environ["SM_CHANNEL_BASE"], Path(os.environ["SM_LAUNCH_CHECKPOINT_DIR"], "done")
    is_restart, batches = done.exists(), []

    class Lose(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 2 and args.lr_scheduler_type == "cosine" and not is_restart:
                sys.exit("The host was lost.")

    def collate(rows):
        batches.append(len(rows))
        return transformers.default_data_collator(rows)

    def train(steps=4, size=2, **options):
        model = transformers.AutoModelForSequenceClassification.from_pretrained(base)
        options.update(per_device_train_batch_size=size, gradient_accumulation_steps=2 // size)
        args = transformers.TrainingArguments("out", max_steps=steps, save_strategy="no", report_to=[], **options)
        rows = [{"input_ids": [5 + at], "label": at % 2} for at in range(8)]
        transformers.Trainer(model, args, collate, rows, callbacks=[Lose]).train()

    if os.environ["STAGE"] == "schedules":
        if not is_restart:
            train(lr_scheduler_type="constant")
            train(steps=3, seed=1)
            done.touch()
        train(size=1 if is_restart else 2, lr_scheduler_type="cosine")
        print("batches of", set(batches))
    else:
        train(steps=3, seed=1)
"""


def test_a_shell_scripts_modules_resume_each_trainer_and_keep_the_last_ones_model(tmp_path):
    write(tmp_path / "source" / "stages" / "__main__.py", STAGES)
    # An option would make them trainers of different jobs.
    lines = "set -e\nSTAGE=schedules python -m stages\nSTAGE=finished python -m stages"
    flags = ["--name", "run", "--python", python_for("transformers-4.56.2"), "--set", "auto_checkpoints=0.001"]
    base = make_tiny_model(tmp_path / "base")
    run_json("train", write(tmp_path / "source" / "run.sh", lines), "--data", f"base={base}", *flags, status=1)
    resumed = run_json("resume", "run")
    # The trainer that was skipped differs from the first of these in one word.
    assert re.findall(r"training starts at step (\d)", resumed["log"])[-2:] == ["2", "3"]
    assert "batches of {1}" in resumed["log"]
    assert resumed["metrics"]["global_step"] == 3
    [last] = (each for each in Path(resumed["checkpoint_dir"]).glob("*/checkpoint-3") if max(kept(each.parent)) == 3)
    assert Path(resumed["model_dir"], "model.safetensors").read_bytes() == (last / "model.safetensors").read_bytes()


def kept(folder):
    return sorted(int(seal.parent.name.removeprefix("checkpoint-")) for seal in folder.glob("*/sm-launch-seal.json"))
