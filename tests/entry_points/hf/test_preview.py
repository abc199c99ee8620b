"""Each task's examples, as a preview and the job's log show them."""

import json

import pytest

from sm_launch.entry_points.hf import preview
from sm_launch.entry_points.hf.dataset.marking import Piece, marked
from tests.entry_points.hf.running import flags, write_records

ROWS = {
    "mlm": {"text": "the cat"},
    "causal-lm": {"text": "the cat is"},
    "sft": {"prompt": "the cat", "completion": " is a"},
    "classification": {"text": "the cats", "label": "pet"},
    "token-classification": {"tokens": ["the", "cats"], "tags": ["O", "B-PET"]},
}


@pytest.fixture
def shown(materials, tmp_path, monkeypatch):
    def show(task, count=1, **options):
        data = write_records(tmp_path / "rows.jsonl", [ROWS[task]] * 3)
        monkeypatch.setenv("SM_CHANNEL_TRAIN", str(data))
        monkeypatch.setattr(preview, "silence_libraries", lambda: None)
        preview.main(tmp_path / "answer", count, flags(task=task, model=materials.model(task), **options))
        examples = json.loads((tmp_path / "answer").read_text())["examples"]
        return [marked(Piece(*piece) for piece in pieces) for _, pieces, _ in examples]

    return show


@pytest.mark.parametrize(
    ("task", "options", "examples"),
    [
        # With this seed one word is masked, and the other is replaced by a random one.
        ("mlm", {"mlm_probability": 1, "seed": 1}, ["[CLS] [[[MASK] -> the]] [[mat -> cat]] [SEP]"]),
        ("causal-lm", {}, ["the[[ cat is</s>]]"]),
        ("causal-lm", {"from_scratch": True, "max_seq_length": 5}, ["the[[ cat is</s>the cat]]"]),
        ("sft", {}, ["the cat[[ is a</s>]]"]),
        ("classification", {}, ["[CLS] the cats [SEP] -> [[pet]]"]),
        ("token-classification", {}, ["<s>[[the -> O]] [[cat -> B-PET]]s</s>"]),
    ],
)
def test_what_the_loss_reads_is_marked(shown, task, options, examples):
    assert shown(task, **options) == examples


def test_a_job_logs_an_example_before_it_trains(train, tmp_path):
    data = write_records(tmp_path / "rows.jsonl", [{"prompt": "the\nmetric cat=1", "completion": " is a"}])
    log = train({"SM_CHANNEL_TRAIN": data, "SM_CHANNEL_VALIDATION": data}, "sft", max_steps=1).outputs[0]
    assert log.index("[[ ]]: the\\nmetric cat=1[[ is a</s>]]\n") < log.index("Training for")
