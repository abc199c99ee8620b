"""`sm-launch preview`, and the refusal of chats before a job starts."""

import json

import pytest

from sm_launch import JobError, JobSpec
from sm_launch.prepare import prepare
from tests.entry_points.hf.running import write_records
from tests.published_templates import make_chat_model
from tests.support import run_json, sm_launch

HELLO = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "rain", "arguments": {"in": "Oslo"}}}]}


def test_preview_shows_the_first_rows_with_what_the_loss_reads_and_needs_no_weights(tmp_path):
    model = make_chat_model(tmp_path / "base", "qwen2_5")
    (model / "model.safetensors").unlink()
    rows = [{"system": f"Rule {number}", "messages": HELLO} for number in range(5)]
    data = write_records(tmp_path / "data" / "train.jsonl", rows)
    shown = run_json("preview", "--task", "sft", "--model", model, "--data", data.parent, "--instance", "g5.xlarge")
    prompt = "<|im_start|>system\nRule {}<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert shown["examples"] == [
        [{"text": prompt.format(number), "trained": False}, {"text": "Hello<|im_end|>", "trained": True}]
        for number in range(3)
    ]
    assert shown["rows"] == [f"{data}, line {number}" for number in (1, 2, 3)]


def test_a_late_row_that_the_template_cannot_express_is_refused_before_the_job_starts(tmp_path):
    data = write_records(tmp_path / "chats.jsonl", [*[{"messages": HELLO}] * 40, {"messages": [HELLO[0], CALL]}])
    spec = JobSpec(task="sft", model=str(make_chat_model(tmp_path / "base", "smollm2")), data={"train": str(data)})
    with pytest.raises(JobError, match=f"{data}, line 41: the model's chat template drops a tool call of message 2"):
        prepare(spec)


def test_chats_that_cannot_be_checked_here_are_left_to_the_job_with_a_note(tmp_path):
    data = write_records(tmp_path / "chats.jsonl", [{"messages": HELLO}] * 2)
    spec = JobSpec(task="sft", model="s3://bucket/model.tar.gz", data={"train": str(data)}, instance="g5.xlarge")
    assert any("Only the job can hold the chats" in note for note in prepare(spec, purpose="check").plan.notes)


def test_a_script_has_no_preview(tmp_path):
    (tmp_path / "train.py").touch()
    refused = sm_launch("preview", tmp_path / "train.py", "--json")
    assert refused.returncode == 2
    assert "built-in trainer" in json.loads(refused.stdout)["findings"][0]["message"]
