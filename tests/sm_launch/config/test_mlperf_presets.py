"""The plans of the mlperf presets, and of throughput runs."""

import pytest

from sm_launch import JobError
from sm_launch.config.layers import combine
from sm_launch.prepare import prepare
from sm_launch.runs import metrics
from tests.support import write

FIGURES = """max_seq_length=512 max_predictions_per_seq=76 optim=lamb learning_rate=4e-3 adam_beta1=0.9 adam_beta2=0.999
    weight_decay=0.01 warmup_steps=0 per_device_train_batch_size=10 gradient_accumulation_steps=2 fp16=true
    allreduce_16bit=true target_mlm_accuracy=0.720 eval_iter_start_samples=500000 eval_iter_samples=500000
    per_device_eval_batch_size=16 max_samples_termination=14000000 max_steps=1536000 save_strategy=no""".split()


def plan_of(preset, *settings, **flags):
    return prepare(combine(None, flags, settings, [preset] if preset else []), purpose="check").plan


def asks_for_weights(plan):
    return any("--input checkpoint=" in finding.fix for finding in plan.findings)


def test_the_presets_figures_and_packages():
    plan = plan_of("mlperf-bert,single-node")
    assert set(FIGURES) <= {f"{key}={value}" for key, value in plan.options.items()}
    assert len(plan.trials.seeds) == 5
    assert "mlperf-logging==4.1.68" in plan.requirements
    assert len(metrics.DEFINITIONS) <= 40


def test_only_a_phase_2_without_its_checkpoint_warns(tmp_path):
    assert asks_for_weights(plan_of("mlperf-bert"))
    assert not asks_for_weights(plan_of("mlperf-bert", inputs={"checkpoint": write(tmp_path / "weights.pt", "x")}))
    assert not asks_for_weights(plan_of("mlperf-bert", "inputs.checkpoint=null"))
    assert not asks_for_weights(plan_of("mlperf-bert-phase1"))
    assert not asks_for_weights(plan_of("mlperf-bert-tiny"))


def test_check_refuses_a_target_on_another_task():
    with pytest.raises(JobError, match="masked tokens, which causal-lm lacks"):
        plan_of("mlperf-bert-tiny", task="causal-lm")


@pytest.mark.parametrize("preset", ["mlperf-bert", "lm-small", None])
def test_a_throughput_run_outranks_every_length_and_evaluation(preset):
    plan = plan_of(preset, "hyperparameters.save-steps=2", throughput_run=True)
    assert (plan.options["max_steps"], plan.trials, asks_for_weights(plan)) == ("4", None, False)
    assert not {"max_tokens", "target_mlm_accuracy", "eval_iter_samples", "save-steps"} & set(plan.options)


def test_a_script_has_no_throughput_run(tmp_path):
    with pytest.raises(JobError, match=r"needs the built-in trainer.* Drop --throughput-run"):
        plan_of(None, script=write(tmp_path / "train.py", "print(1)"), throughput_run=True)
