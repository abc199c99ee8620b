"""`rehearse` on jobs that are far too large or too long for this machine."""

import json
from pathlib import Path

from tests.entry_points.hf.running import records, write_records
from tests.sm_launch.rehearsing.test_life import HANDLERS, SCRIPT, rehearse
from tests.support import ROLE, run_json, write
from tests.tiny_model import make_tiny_model

TRAINER_SCRIPT = """
    import os
    import transformers
    from transformers.trainer_utils import get_last_checkpoint

    source, folder = os.environ["SM_CHANNEL_START"], os.environ["SM_LAUNCH_CHECKPOINT_DIR"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        source, num_labels=3, attn_implementation="flash_attention_2", device_map={"": 0}
    )
    rows = [{**tokenizer(text), "label": label} for label, text in enumerate(["the cat", "a dog", "red sky"])] * 50
    args = transformers.TrainingArguments(
        folder, num_train_epochs=10**5, eval_strategy="steps", report_to="none", gradient_accumulation_steps=64
    )
    trainer = transformers.Trainer(model, args, train_dataset=rows, eval_dataset=rows[:6], processing_class=tokenizer)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
    trainer.save_model(os.environ["SM_MODEL_DIR"])
"""


def test_opt_66b_at_zero_3_without_the_hub(tmp_path, nothing_left):
    data = write_records(tmp_path / "rows.jsonl", records("sft", 60))
    flags = ["--preset", "sft-opt-66b,multi-node", "--zero", "3", "--data", data]
    outcome = run_json("rehearse", *flags, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert [stage["passed"] for stage in outcome["stages"]] == [True] * 11
    assert "(opt), but its layers are 2, not 64, and its width is 64, not 9,216" in outcome["scaled_down"][-1]
    assert "DeepSpeed 0.20.3 runs ZeRO stage 3" in outcome["log"]
    assert "adapters merged in" in outcome["log"]


def test_a_trainer_script_with_a_model_that_has_no_weights_here(tmp_path, nothing_left):
    model = make_tiny_model(tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps({**config, "n_layers": 80, "dim": 8192, "n_heads": 64}))
    outcome = run_json("rehearse", write(tmp_path / "source" / "train.py", TRAINER_SCRIPT), "--data", f"start={model}")
    assert outcome["passed"]
    assert not outcome["not_rehearsed"]
    assert "and a model" in next(stage["detail"] for stage in outcome["stages"] if stage["name"] == "deadline")
    assert "LABEL_" in outcome["stages"][-1]["detail"]
    for words in ("trainer.py", "accumulates 2", "without device_map and attn_implementation"):
        assert any(words in sentence for sentence in outcome["scaled_down"])


def test_an_endless_job_goes_through_every_stage_and_leaves_only_a_log(tmp_path, home, nothing_left):
    write(tmp_path / "source" / "inference.py", HANDLERS)
    script = write(tmp_path / "source" / "train.py", SCRIPT)
    flags = ["--hp", "steps=1000000000", "--output-dir", tmp_path / "out", "--name", "mine", "--nodes", "64"]
    outcome = rehearse(script, *flags, "--role", ROLE)
    stages = {stage["name"]: stage for stage in outcome["stages"]}
    assert outcome["passed"] is True
    assert " ".join(stages) == "install train checkpoint kill resume deadline save pack serve answer"
    assert [each["name"] for each in outcome["not_rehearsed"]] == ["evaluate"]
    assert all(stage["passed"] is True and stage["seconds"] >= 0 for stage in stages.values())
    assert "and a model" in stages["deadline"]["detail"]
    assert stages["answer"]["detail"] == '{"words": "The sky is blue."} -> 32'
    assert outcome["scaled_down"] == [
        "2 x 1 workers on the CPU stand in for the job's 64 x 1.",
        "The loop at train.py, line 33 ends after about 6 s.",
    ]
    assert "resuming from checkpoint-2" in Path(outcome["log"]).read_text()
    assert not list((home / "runs").iterdir())
    assert not (tmp_path / "out").exists()
