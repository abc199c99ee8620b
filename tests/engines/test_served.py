"""The default handlers on the serving image's Transformers give the answers that they give here."""

import json
import subprocess
import sys

import pytest

from sm_launch.entry_points.shared.tasks import TASKS
from tests.engines.environments import python_for
from tests.entry_points.hf import served
from tests.entry_points.hf.running import Materials, records, run_cases

TEXTS = [row["text"] for row in records("mlm", 5)]
REQUESTS = {
    "mlm": [f"{text} [MASK]" for text in TEXTS],
    "token-classification": [*TEXTS, "the cat, KX-204 and a dog. " * 20],
}


def approximately(value):
    if isinstance(value, dict):
        return {key: approximately(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(approximately, value))
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value


def without_sequences(text):
    """Releases spell a filled sentence differently."""
    return json.loads(text, object_hook=lambda row: {key: part for key, part in row.items() if key != "sequence"})


def test_a_batch_on_the_serving_image_gets_the_answers_of_single_requests_here(tmp_path):
    materials = Materials(tmp_path / "materials")
    pairs = [*((task, None) for task in TASKS), ("classification", "gpt2")]
    cases = {f"{task}-{family}": materials.case(task, family, max_steps=2, max_seq_length=24) for task, family in pairs}
    runs = run_cases(tmp_path / "runs", cases)

    def answers(python, size):
        requests = [
            [str(run.model_dir), REQUESTS.get(task, TEXTS), {"batch_size": size}]
            for (task, _), run in zip(pairs, runs.values(), strict=True)
        ]
        (tmp_path / "requests.json").write_text(json.dumps(requests))
        done = subprocess.run([python, served.__file__, tmp_path / "requests.json"], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return without_sequences(done.stdout.splitlines()[-1])

    assert answers(python_for("serving"), 4) == approximately(answers(sys.executable, 1))
