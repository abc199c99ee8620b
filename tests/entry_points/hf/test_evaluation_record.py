"""evaluation.json tells by content whether two runs were scored on the same examples and tokens."""

import json

from tests.entry_points.hf.running import records, write_records


def test_the_digests_follow_the_examples_and_their_tokens_and_not_the_file(train, tmp_path):
    rows = list(records("causal-lm", 9, seed=1))

    def scored(name, rows, **options):
        validation = {"SM_CHANNEL_VALIDATION": write_records(tmp_path / name, rows)}
        run = train(validation, task="causal-lm", max_steps=1, **options)
        return json.loads((run.folder / "host-0" / "output" / "evaluation.json").read_text())

    first = scored("a.jsonl", rows)
    assert scored("b.jsonl", rows[::-1], learning_rate=0.1, seed=3) == first
    assert scored("a.jsonl", rows[1:])["examples"] != first["examples"]
    shorter = scored("a.jsonl", rows, max_seq_length=8)
    assert (shorter["examples"], shorter["tokens"] != first["tokens"]) == (first["examples"], True)
