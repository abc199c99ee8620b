"""A checkpoint goes on only with what it was trained on, and says why it cannot be written."""

import json
import shutil
from datetime import datetime
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from sm_launch.entry_points.checkpoints import provenance, seals
from sm_launch.entry_points.hf.loop import saved_state, trained_on
from sm_launch.entry_points.hf.loop.trainer import BuiltinTrainer
from tests.entry_points.hf.running import assert_same_weights, records, write_records
from tests.entry_points.shared.test_write_errors import file_size_limit

ROWS = list(records("classification", 40))
STEPS = {"task": "classification", "per_device_train_batch_size": 4, "lr_scheduler_type": "constant", "save_steps": 1}


def job(folder, rows=ROWS, name="train.jsonl"):
    data = write_records(folder / "data" / name, rows)
    return {"SM_CHANNEL_TRAIN": data, "SM_CHANNEL_VALIDATION": "", "SM_LAUNCH_CHECKPOINT_DIR": folder / "checkpoints"}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def renamed(rows):
    return [{**row, "label": row["label"].replace("one", "uno")} for row in rows]


def forget(checkpoint):
    """Make it a checkpoint as they were before they had the record."""
    (checkpoint / provenance.FILE).unlink()
    seals.write_seal(checkpoint, [seals.list_files(checkpoint)])


def test_anything_else_is_refused_before_an_evaluation_and_the_checkpoints_stay(
    train, materials, tmp_path, monkeypatch
):
    model = materials.model("classification")
    other_weights, other_words = (shutil.copytree(model, tmp_path / name) for name in ("weights", "words"))
    loaded = AutoModelForSequenceClassification.from_pretrained(model)
    loaded.base_model.encoder.layer[0].output.dense.weight.data += 0.01
    loaded.save_pretrained(other_weights)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["the cat"])
    tokenizer.save_pretrained(other_words)
    loaded = AutoModelForSequenceClassification.from_pretrained(model)
    loaded.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    loaded.save_pretrained(other_words)
    swapped = [{**row, "label": {"one": "two", "two": "one"}.get(row["label"], "zero")} for row in ROWS]

    train(job(tmp_path), **STEPS, max_steps=2)
    before = contents(tmp_path / "checkpoints")
    monkeypatch.setattr(BuiltinTrainer, "validate", lambda _: pytest.fail("it evaluated"))
    for rows, options, change in [
        (renamed(ROWS), {}, "train.jsonl in the train data has changed; the label 'one' is gone and the label 'uno'"),
        (ROWS[1:], {}, "train.jsonl in the train data has changed"),
        (ROWS[::-1], {}, "train.jsonl in the train data has changed"),
        (swapped, {}, "train.jsonl in the train data has changed"),
        (ROWS, {"seed": 7}, r"the seed of the data .* was 42, and is 7"),
        (ROWS, {"per_device_train_batch_size": 2}, "a step's examples .* was 4, and is 2"),
        (ROWS, {"optim": "sgd"}, "--optim was adamw, and is sgd"),
        (ROWS, {"max_seq_length": 6}, r"--max_seq_length was \d+, and is 6"),
        (ROWS, {"max_eval_examples": 3}, "--max_eval_examples was not set, and is 3"),
        (ROWS, {"model": other_weights}, "the starting model's weights changed"),
        (ROWS, {"model": other_words}, ".*the tokenizer's vocabulary changed"),
        (ROWS, {"task": "mlm"}, "--task was classification, and is mlm. Put that back, or start a new run"),
    ]:
        fails = f"^checkpoint-2 was trained on something else: {change}"
        train(job(tmp_path, rows), **{**STEPS, **options}, max_steps=4, fails=fails)
    named = {"resume_from_checkpoint": tmp_path / "checkpoints" / "checkpoint-1"}
    train(job(tmp_path / "new", ROWS[1:]), **STEPS, **named, fails="^checkpoint-1 was trained on something else")
    assert contents(tmp_path / "checkpoints") == before


def test_lora_saves_no_base_and_resumes_only_on_the_same_one(train, materials, tmp_path, monkeypatch):
    lora = {**STEPS, "lora_r": 2, "learning_rate": 0.1, "max_steps": 3}
    unbroken = train(job(tmp_path), **lora)
    saved = tmp_path / "checkpoints" / "checkpoint-1"
    (file,) = saved.glob("*.safetensors")
    assert {name.split(".")[0] for name in load_file(file) if ".lora_" not in name} == {"classifier"}
    with monkeypatch.context() as patch:  # Earlier releases saved the base too, and had no digest of it.
        patch.delattr(saved_state.SavingTrainer, "save_model")
        patch.setattr(saved_state, "BASE", "another name")
        train(job(tmp_path / "earlier"), **{**lora, "max_steps": 1})
    whole = tmp_path / "earlier" / "checkpoints" / "checkpoint-1"
    assert (whole / "model.safetensors").exists()

    # One value that no sample takes in.
    other = shutil.copytree(materials.model("classification"), tmp_path / "other")
    weights = load_file(other / "model.safetensors")
    weights["bert.embeddings.position_embeddings.weight"][0, 1] += 1e-6
    save_file(weights, other / "model.safetensors", {"format": "pt"})
    for name, checkpoint in (("adapter", saved), ("whole", whole)):
        resuming = {**lora, "resume_from_checkpoint": checkpoint}
        train(job(tmp_path / name), **resuming, model=other, fails="something else: the frozen base changed")
        assert_same_weights(train(job(tmp_path / name), **resuming), unbroken, 0)
    train(job(tmp_path / "new"), **STEPS, checkpoint=saved, fails="unmerged adapters. Give that run's finished model")


def test_lora_goes_back_to_its_best_adapter(train, tmp_path):
    lora = {**STEPS, "lora_r": 2, "learning_rate": 0.01, "eval_steps": 1}
    worst_is_best = {"load_best_model_at_end": True, "greater_is_better": True}
    run = train(job(tmp_path), **lora, **worst_is_best, max_steps=4)
    *during, kept = run.printed("eval_loss")
    assert "Keeping the best model" in run.outputs[0]
    assert kept == max(during) != during[-1]


def test_more_steps_other_paths_and_another_split_of_the_batch_resume(train, materials, tmp_path):
    unbroken = train(job(tmp_path / "unbroken"), **STEPS, max_steps=4, optim="sgd")
    train(job(tmp_path), **STEPS, max_steps=2, optim="sgd")
    moved = job(tmp_path, [{**row, "note": "unread"} for row in ROWS], "renamed.jsonl")
    halves = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    model = shutil.copytree(materials.model("classification"), tmp_path / "copy")
    resumed = train(moved, **{**STEPS, **halves}, max_steps=4, optim="sgd", model=model)
    assert "resuming from checkpoint-2" in resumed.outputs[0]
    assert_same_weights(resumed, unbroken, 1e-7)


@pytest.mark.parametrize("schedule", ["linear", "reduce_lr_on_plateau"])
def test_a_resumed_job_has_its_own_rate_decay_and_intervals(train, tmp_path, schedule):
    options = {**STEPS, "lr_scheduler_type": schedule, "eval_strategy": "steps"}
    train(job(tmp_path), **options, max_steps=1, learning_rate=1e-2, eval_steps=1)
    changed = {"learning_rate": 1e-3, "weight_decay": 0.5, "adam_beta1": 0.7, "eval_steps": 3, "save_steps": 2}
    train(job(tmp_path), **{**options, **changed}, max_steps=4)
    saved = tmp_path / "checkpoints"
    assert sorted(path.name for path in saved.iterdir()) == ["checkpoint-1", "checkpoint-2", "checkpoint-4"]
    group = torch.load(saved / "checkpoint-2" / "optimizer.pt", weights_only=True)["param_groups"][0]
    rate = 5e-4 if schedule == "linear" else 1e-3
    assert (group["lr"], group["weight_decay"], group["betas"][0]) == (pytest.approx(rate), 0.5, 0.7)
    log = json.loads((saved / "checkpoint-4" / "trainer_state.json").read_text())["log_history"]
    assert [entry["step"] for entry in log if "eval_loss" in entry][:2] == [1, 3]
    # The first schedule had ended at a rate of 0.
    assert len({(saved / f"checkpoint-{step}" / "model.safetensors").read_bytes() for step in (1, 2)}) == 2


def test_another_chat_template_is_refused_and_another_day_is_not(train, materials, tmp_path, monkeypatch):
    model = shutil.copytree(materials.model("sft"), tmp_path / "model")
    template = (
        "{{ 'cat' if strftime_now('%d') == '01' else 'dog' }} "
        "{% for m in messages %}{{ m['content'] }} {{ eos_token if m['role'] == 'assistant' else 'on ' }}{% endfor %}"
    )
    (model / "chat_template.jinja").write_text(template)
    turns = (("user", "prompt"), ("assistant", "completion"))
    rows = [{"messages": [{"role": r, "content": row[k].strip()} for r, k in turns]} for row in records("sft", 9)]
    options = {**STEPS, "task": "sft", "model": model}
    digests = []
    for day in (1, 2):
        clock = SimpleNamespace(now=lambda day=day: datetime(2030, 1, day))
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
        run = train(job(tmp_path, rows), **options, max_steps=day)
        digests.append(trained_on.recorded(tmp_path / "checkpoints" / f"checkpoint-{day}").examples)
    assert digests[0] != digests[1]
    assert "resuming from checkpoint-1" in run.outputs[0]
    (model / "chat_template.jinja").write_text(f"bird {template}")
    train(job(tmp_path, rows), **options, max_steps=3, fails="something else: the chat template changed")


def test_a_checkpoint_without_the_record_keeps_its_hold_out_and_its_labels(train, tmp_path):
    first = train(job(tmp_path), **STEPS, max_steps=1)
    assert first.metrics["train_examples"] < 38
    forget(tmp_path / "checkpoints" / "checkpoint-1")
    train(job(tmp_path, renamed(ROWS)), **STEPS, max_steps=2, fails="the label 'one' is gone")
    for steps in (2, 3):  # the second time from a checkpoint that has the record
        resumed = train(job(tmp_path), **STEPS, max_steps=steps)
        assert f"resuming from checkpoint-{steps - 1}" in resumed.outputs[0]
        assert resumed.metrics["train_examples"] == 38
    seal = json.loads((tmp_path / "checkpoints" / "checkpoint-3" / seals.SEAL).read_text())
    assert provenance.FILE in seal["files"]


@pytest.mark.parametrize(
    ("saves", "room", "what", "file"),
    [
        # Only a checkpoint that another step follows is written in the background.
        *((saves, 1.5, "checkpoint-1", "optimizer.pt") for saves in (1, 2)),
        *((saves, 0.5, "checkpoint-1", "safetensors") for saves in (1, 2)),
        (0, 0.5, "the model", ""),
    ],
)
def test_a_file_that_is_too_large_is_named_and_no_half_of_a_model_is_left(train, materials, saves, room, what, file):
    size = (materials.model("causal-lm") / "model.safetensors").stat().st_size
    options = {
        "task": "causal-lm",
        "max_steps": saves or 1,
        "save_strategy": "steps" if saves else "no",
        "save_steps": 1,
    }
    with file_size_limit(int(size * room)):
        run = train(**options, fails=rf"^{what} cannot be written: File too large \(.*{file}\)\. .*ulimit -f")
    assert not list(run.model_dir.glob("*"))
