"""A model is served on the releases that saved it, and the default handlers answer alike on an image's."""

import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from sm_launch.entry_points.shared.tasks import TASKS
from tests.engines.environments import python_for
from tests.entry_points.hf import served
from tests.entry_points.hf.running import Materials, records, run_cases
from tests.support import run_json, sm_launch, write

TEXTS = [row["text"] for row in records("mlm", 5)]
REQUESTS = {
    "mlm": [f"{text} [MASK]" for text in TEXTS],
    "token-classification": [*TEXTS, "the cat, KX-204 and a dog. " * 20],
}

# Each model takes a step and is saved. The handlers answer with the logits of what they have loaded.
THREE_MODELS = """
import json, os, torch, transformers
SIZES = dict(vocab_size=32, hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2)
ROTARY = dict(num_key_value_heads=2, head_dim=8, rope_theta=500000.0, initializer_range=0.5)
KINDS = {"llama": "AutoModelForCausalLM", "qwen3": "AutoModelForCausalLM", "bert": "AutoModelForMaskedLM"}
TOKENS = torch.arange(24)[None]

def told(models):
    logits = {kind: model.eval()(TOKENS).logits[0, -1].tolist() for kind, model in models.items()}
    return json.dumps({"transformers": transformers.__version__, **logits})

def model_fn(folder):
    return {kind: getattr(transformers, auto).from_pretrained(f"{folder}/{kind}") for kind, auto in KINDS.items()}

def transform_fn(models, body, content_type, accept):
    return told(models)

if __name__ == "__main__":
    models = {}
    for kind, auto in KINDS.items():
        config = transformers.AutoConfig.for_model(kind, **SIZES, **({} if kind == "bert" else ROTARY))
        model = models[kind] = getattr(transformers, auto).from_config(config)
        model(TOKENS, labels=TOKENS).loss.backward()
        torch.optim.SGD(model.parameters(), 0.01).step()
        model.save_pretrained(os.path.join(os.environ["SM_MODEL_DIR"], kind))
    config.save_pretrained(os.environ["SM_MODEL_DIR"])
    open(os.path.join(os.environ["SM_OUTPUT_DATA_DIR"], "logits.json"), "w").write(told(models))
"""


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


@pytest.mark.parametrize("engine", ["serving", None], ids=["another release", "this release"])
def test_the_logits_in_serving_are_those_after_training(tmp_path, engine):
    python = write(tmp_path / "python", f'#!/bin/sh\nexec "{python_for(engine) if engine else sys.executable}" "$@"')
    python.chmod(0o755)
    run = run_json("train", write(tmp_path / "source" / "train.py", THREE_MODELS), "--python", python, "--name", "r")
    trained = json.loads(Path(run["output_dir"], "logits.json").read_text())
    assert trained["transformers"] == ("4.51.3" if engine else metadata.version("transformers"))
    # An endpoint installs this file.
    pins = Path(run["model_dir"], "code", "requirements.txt").read_text()
    assert f"transformers=={trained['transformers']} " in pins and "tokenizers==" in pins

    # As after a job on SageMaker, the interpreter that trained the model is not here.
    python.unlink()
    answer = sm_launch("predict", "r", "{}")
    assert answer.returncode == 0, answer.stderr
    assert json.loads(answer.stdout) == approximately(trained)
