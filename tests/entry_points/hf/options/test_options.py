import pytest
import torch

from sm_launch.entry_points.hf.options import parsing, renames, trainer_arguments
from sm_launch.entry_points.hf.usage_error import UsageError

OLD = {"evaluation_strategy", "no_cuda", "warmup_ratio", "warmup_steps", "gradient_checkpointing"}
NEW = {"eval_strategy", "use_cpu", "warmup_steps", "gradient_checkpointing", "activation_checkpointing"}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--learning_rate 3e-5 --seed=007", {"learning_rate": 3e-5, "seed": 7}),
        ("--weight-decay -1e-5", {"weight_decay": -1e-5}),
        ("--fp16 False --bf16=true --tf32", {"fp16": False, "bf16": True, "tf32": True}),
        ("--run_name 007", {"run_name": "007"}),
        ("--max_steps 1e3 --save_total_limit None", {"max_steps": 1000}),
        ("--logging_steps 10 --save_steps 0.5", {"logging_steps": 10, "save_steps": 0.5}),
        ('--lr_scheduler_kwargs {"power":2}', {"lr_scheduler_kwargs": {"power": 2}}),
        ("--report_to none --label_names labels", {"report_to": "none", "label_names": ["labels"]}),
        ("--report_to tensorboard mlflow", {"report_to": ["tensorboard", "mlflow"]}),
    ],
)
def test_values_get_their_types(line, expected):
    values = parsing.parse(line.split())[1]
    assert values == expected
    assert list(map(type, values.values())) == list(map(type, expected.values()))


def test_our_own_options_are_kept_apart():
    ours, values, _ = parsing.parse(["--model=a=b", "--fast_path", "False", "--group_by_length", "true"])
    assert ours == parsing.Options(model="a=b", fast_path="off", train_sampling_strategy="group_by_length")
    assert values == {}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--learning_rte 1", "no option --learning_rte. Did you mean --learning_rate?"),
        ("--learning_rate fast", "takes a number, not 'fast'"),
        ("--learning_rate nan", "takes a number, not 'nan'"),
        ("--max_steps 1.5", "takes a whole number"),
        ("--fp16 maybe", "takes true or false"),
        ("--seed", "needs a value"),
        ("--seed 1 2", "takes one value"),
        ("mlm", "belongs to no option"),
        ("--task summarize", "--task takes mlm"),
        ("--mlm_probability 15", "at most 1"),
        ("--warmup_ratio 10", "between 0 and 1"),
        ("--per_device_train_batch_size 0", "above 0"),
        ("--lr_scheduler_kwargs {power}", "not valid JSON"),
        ("--auto_find_batch_size", "does not support --auto_find_batch_size"),
        ("--eval_strategy no --evaluation_strategy epoch", "are one option"),
        ("--target_mlm_accuracy 72", "at most 1"),
        ("--max_samples_termination 0", "above 0"),
        ("--eval_iter_samples 0", "above 0"),
        ("--max_predictions_per_seq 0", "above 0"),
        ("--eval_iter_start_samples -1 --eval_iter_samples 5", "0 or more"),
        ("--eval_iter_start_samples 5", "needs an interval"),
        ("--eval_iter_samples 5 --eval_steps 5", "both say when"),
        ("--target_mlm_accuracy 0.5 --eval_strategy no", "needs evaluations"),
        ("--target_mlm_accuracy 0.5 --early_stopping_patience 1", "another model"),
        ("--task sft --target_mlm_accuracy 0.5", "sft lacks"),
        ("--task causal-lm --max_predictions_per_seq 5", "causal-lm lacks"),
        ("--start_warmup_step 3", "without a warm-up"),
        ("--start_warmup_step 3 --warmup_steps 2 --lr_scheduler_type cosine", "needs a linear decay"),
        ("--start_warmup_step 3 --warmup_steps 2 --max_steps 3", "not before --max_steps"),
        ("--from_scratch --max_seq_length 9 --num_positions 8", "more than --num_positions"),
        ("--throughput_run --max_steps 9", "no place in a throughput run"),
    ],
)
def test_a_bad_option_is_refused(line, message):
    with pytest.raises(UsageError) as raised:
        parsing.parse(line.split())
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"evaluation_strategy": "epoch"}, {"eval_strategy": "epoch"}),
        ({"no_cuda": True}, {"use_cpu": True}),
        ({"gradient_checkpointing": True}, {"activation_checkpointing": True}),
        ({"warmup_ratio": 0.1}, {"warmup_steps": 0.1}),
        ({"warmup_steps": 10}, {"warmup_steps": 10}),
    ],
)
def test_names_are_translated_both_ways(old, new):
    for given in (old, new):
        assert renames.translate(given, OLD) == (old, [])
        assert renames.translate(given, NEW) == (new, [])


def test_a_removed_option_that_changes_no_result_is_dropped_with_a_note():
    values, notes = renames.translate({"overwrite_output_dir": True}, NEW)
    assert (values, notes) == ({}, ["This Transformers has no --overwrite_output_dir: ignored."])


@pytest.mark.parametrize(("capability", "precision"), [((7, 0), "fp16"), ((7, 5), "fp16"), ((8, 6), "bf16")])
def test_a_gpu_gets_the_half_precision_that_it_has_in_hardware(monkeypatch, capability, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    assert trainer_arguments.mixed_precision("cuda") == {precision: True}
