"""A script that knows nothing of SageMaker's folders, from its save to the first answer."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import run_json, sm_launch, write
from tests.tiny_model import make_family_model

SCRIPT = """
import json, os, peft, torch, transformers as t
base = os.environ["SM_CHANNEL_BASE"]
tokenizer = t.AutoTokenizer.from_pretrained(base)
tokenizer.add_tokens(["zebra"])
model = t.AutoModelForSequenceClassification.from_pretrained(base, id2label=dict(enumerate("xyz")))
model.resize_token_embeddings(len(tokenizer))
model.save_pretrained("untrained")
torch.save([*"xyz"], os.environ["SM_MODEL_DIR"] + "/labels.pkl")
model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query", "value"]))
rows = [{**tokenizer("the zebra sat"), "labels": 2}] * 8
arguments = t.TrainingArguments("out", max_steps=3, learning_rate=0.02, report_to=[], use_cpu=True)
t.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer).train()
print("scores", json.dumps(model.eval()(**tokenizer("a zebra", return_tensors="pt")).logits.softmax(-1)[0].tolist()))
"""


def test_the_adapter_in_a_trainers_last_checkpoint_is_kept_and_answers_as_it_did_in_training(tmp_path):
    # Such a model has no pooler, so the script's is a random one that the adapter does not hold.
    base = make_family_model(tmp_path / "base", "bert", "AutoModelForMaskedLM")
    run = run_json("train", write(tmp_path / "src" / "train.py", SCRIPT), "--data", f"base={base}")
    shutil.rmtree(base)
    kept = {path.name for path in Path(run["model_dir"]).iterdir()}
    assert {"adapter_model.safetensors", "base_model", "labels.pkl"} <= kept
    assert not kept & {"optimizer.pt", "config.json"}
    assert "peft==" in Path(run["model_dir"], "code", "requirements.txt").read_text()
    scores = json.loads(run["log"].partition("scores ")[2].splitlines()[0])
    answer = sm_launch("predict", run["name"], '{"inputs": "a zebra", "parameters": {"top_k": 3}}')
    assert answer.returncode == 0, answer.stderr
    served = {row["label"]: row["score"] for row in json.loads(answer.stdout)}
    assert served == pytest.approx(dict(zip("xyz", scores, strict=True)), abs=1e-5)
    deployed = run_json("deploy", run["name"], "--dry-run", "--role", "trainer", "--region", "us-east-1")
    assert "huggingface-pytorch-inference" in deployed["image"]
