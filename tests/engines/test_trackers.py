"""Real MLflow, on files, and real wandb, offline. Neither may send telemetry, or ask about this machine."""

import re
from pathlib import Path

import yaml

from tests.engines.environments import python_for
from tests.entry_points.hf.running import records, write_records
from tests.support import run_json, write
from tests.tiny_model import make_tiny_model

QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "WANDB_ERROR_REPORTING": "false"}
QUIET |= {"WANDB_MODE": "offline", "WANDB_X_DISABLE_STATS": "true", "WANDB_X_DISABLE_MACHINE_INFO": "true"}
SCRIPT = """
    import os, pathlib, time, torch, transformers

    class Line(torch.nn.Linear):
        def forward(self, x, labels):
            return (super().forward(x).square().mean(),)

    class Break(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            self.is_first = not state.global_step

        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 5 and self.is_first:
                raise RuntimeError("The host was lost.")

    # The run's name differs at each start, as logging_dir does in Transformers 4.
    args = transformers.TrainingArguments(
        "out", max_steps=8, save_steps=2, logging_steps=1, report_to=["mlflow", "wandb"], run_name=str(time.time())
    )
    rows = [{"x": x, "labels": 0} for x in torch.ones(24, 3)]
    torch.manual_seed(0)
    trainer = transformers.Trainer(Line(3, 1), args, train_dataset=rows, callbacks=[Break])
    trainer.train()
    trainer.evaluate(rows)
"""


def flags(tmp_path):
    variables = {**QUIET, "MLFLOW_TRACKING_URI": tmp_path / "mlruns", "MLFLOW_ALLOW_FILE_STORE": "true"}
    variables |= {f"WANDB_{kind}_DIR": tmp_path / "wandb-home" for kind in ("CACHE", "CONFIG", "DATA")}
    return ["--name", "run", "--python", python_for("trackers"), *(f"--env={k}={v}" for k, v in variables.items())]


def only_mlflow_run(tmp_path):
    """Its description, and the steps at which each metric was logged."""
    (meta,) = tmp_path.glob("mlruns/0/*/meta.yaml")
    lines = {file.name: file.read_text().splitlines() for file in meta.parent.glob("metrics/*")}
    return yaml.safe_load(meta.read_text()), {name: [int(row.split()[2]) for row in lines[name]] for name in lines}


def test_a_resumed_script_goes_on_in_the_same_runs(tmp_path, nothing_left):
    broken = run_json("train", write(tmp_path / "source" / "train.py", SCRIPT), *flags(tmp_path), status=1)
    assert "The host was lost." in broken["failure_reason"], broken["log"]
    name = only_mlflow_run(tmp_path)[0]["run_name"]
    run = run_json("resume", "run")
    assert "training starts at step 4" in run["log"] and "Changing param values" not in run["log"]
    meta, steps = only_mlflow_run(tmp_path)
    assert (sorted(set(steps["loss"])), steps["eval_loss"], meta["run_name"]) == ([*range(1, 9)], [8], name)
    first, second = (file.name for file in Path(run["output_dir"]).glob("wandb/offline-run-*/*.wandb"))
    assert first == second


def test_the_built_in_trainer_reports_its_loss_and_its_final_scores(tmp_path, nothing_left):
    data, model = (
        write_records(tmp_path / "rows.jsonl", records("classification", 40)),
        make_tiny_model(tmp_path / "model"),
    )
    options = ["--hp", "max_steps=3", "--set", "hyperparameters.report_to=[mlflow, wandb]"]
    run = run_json("train", "--task", "classification", "--model", model, "--data", data, *options, *flags(tmp_path))
    meta, steps = only_mlflow_run(tmp_path)
    assert (meta["run_name"], sorted(steps["loss"]), steps["eval_accuracy"]) == ("run", [1, 2, 3], [3])
    (file,) = Path(run["output_dir"]).glob("wandb/offline-run-*/*.wandb")
    assert re.search(b"eval/accuracy", file.read_bytes())
