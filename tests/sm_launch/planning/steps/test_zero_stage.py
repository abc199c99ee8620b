import re

import pytest

from sm_launch.catalog.model_shapes import shape_by_name
from sm_launch.entry_points.shared.instances import INSTANCES
from sm_launch.errors import JobError
from sm_launch.planning import builtin_trainer
from sm_launch.planning.memory_estimate import Step, estimate
from sm_launch.planning.resolve import resolve
from sm_launch.planning.steps import zero_stage
from sm_launch.planning.survey import Survey
from sm_launch.planning.workload import GivenOptions, model_shape
from sm_launch.spec import make_spec

A10G, L40S, A100S = "ml.g5.xlarge", "ml.g6e.4xlarge", "ml.p4d.24xlarge"
OPTIONS = {"per_device_train_batch_size": 4, "max_seq_length": 512, "gradient_checkpointing": True}


def shape_for(spec):
    return model_shape(GivenOptions(builtin_trainer.options(spec, is_default_job=False)), None)


def decide(model, instance, zero="auto", hp=None, **keys):
    """The plan after this step alone, with only its own notes and findings."""
    job = {"task": "sft", "model": model, "instance": instance, "hyperparameters": {**OPTIONS, **(hp or {})}, **keys}
    spec = make_spec({**job, "zero": zero})
    survey = Survey("stamp", model_shape=shape_for(spec))
    plan = resolve(make_spec({**job, "offload": None}), survey).model_copy(update={"notes": (), "findings": ()})
    return zero_stage.apply(plan, spec, survey)


@pytest.mark.parametrize(
    ("model", "instance", "keys", "choice"),
    [
        (None, A10G, {}, (None, "none")),
        ("facebook/opt-1.3b", A100S, {"offload": "all"}, (None, "none")),
        ("facebook/opt-2.7b", A100S, {}, (1, "none")),
        ("facebook/opt-6.7b", A100S, {}, (2, "none")),
        ("facebook/opt-6.7b", A100S, {"hp": {"lora_r": 16}}, (None, "none")),
        ("facebook/opt-66b", A100S, {"nodes": 16}, (3, "none")),
        ("facebook/opt-2.7b", L40S, {"offload": "optimizer"}, (2, "optimizer")),
        ("me/unknown", A10G, {"hp": {"lora_r": 16, "quantization": "4bit"}}, (None, "none")),
        ("me/unknown", None, {"offload": "all"}, (None, "none")),
        ("facebook/opt-66b", "ml.c5.xlarge", {}, (None, "none")),
    ],
)
def test_auto_takes_the_quickest_way_that_fits(model, instance, keys, choice):
    plan = decide(model, instance, **keys)
    assert (plan.zero, plan.offload, plan.findings) == (*choice, ())
    (note,) = plan.notes
    assert note.startswith(f"ZeRO stage {choice[0]}" if choice[0] else "No ZeRO")


@pytest.mark.parametrize(
    ("model", "instance", "hp", "expected"),
    [
        ("facebook/opt-6.7b", "ml.g5.4xlarge", {}, ["lora_r", "--nodes", "--instance"]),
        ("facebook/opt-2.7b", L40S, {}, ["--offload optimizer"]),
        ("facebook/opt-66b", A100S, {}, ["--nodes", "--instance"]),
        ("gpt2", A10G, {"per_device_train_batch_size": 500, "gradient_checkpointing": False}, ["batch_size"]),
    ],
)
def test_each_way_out_of_a_refusal_fits(model, instance, hp, expected):
    (finding,) = decide(model, instance, hp=hp).findings
    assert (finding.severity, finding.check) == ("error", "zero")
    assert all(part in finding.message for part in ("weights", "gradients", "optimizer", "activations", "headroom"))
    assert all(words in finding.fix for words in expected)
    for way in finding.fix.removesuffix(".").split(", or "):
        keys = {"instance": instance, **dict(re.findall(r"--(zero|offload|nodes|instance) (\S+)", way))}
        assert not decide(model, hp={**hp, **dict(re.findall(r"--hp (\w+)=(\S+)", way))}, **keys).findings, way


def test_the_host_has_to_hold_what_is_loaded_and_offloaded():
    assert not decide("facebook/opt-6.7b", A10G, hp={"lora_r": 8}).findings
    (finding,) = decide("facebook/opt-6.7b", A10G, hp={"lora_r": 8, "from_scratch": True}).findings
    assert "each host needs 25 GiB" in finding.message
    (finding,) = decide("facebook/opt-2.7b", A10G, offload="all").findings
    assert "each host needs" in finding.message
    assert not decide("facebook/opt-2.7b", "ml.g5.8xlarge", offload="all").findings
    assert all(each.host_memory_gb for each in INSTANCES.values() if each.gpus and each.family != "p2")


@pytest.mark.parametrize(("stage", "words"), [(0, "may run out of memory"), (3, "more than this job needs")])
def test_a_named_stage_is_kept_with_a_warning(stage, words):
    plan = decide("facebook/opt-6.7b", A100S, zero=stage)
    (finding,) = plan.findings
    assert (plan.zero, finding.severity, finding.check) == (stage, "warning", "zero")
    assert words in finding.message
    assert "--zero 2" in finding.fix
    assert not decide("facebook/opt-6.7b", A100S, zero=2).findings
    assert not decide("me/unknown", A100S, zero=stage).findings


@pytest.mark.parametrize(("model", "keys"), [("me/unknown", {}), ("me/mistral-7b", {}), (None, {"script": "train.py"})])
def test_auto_needs_a_shape(model, keys):
    with pytest.raises(JobError, match=r"zero: auto .* Name a stage"):
        decide(model, A100S, **keys)


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("facebook/opt-1.3b", 1.316),
        ("facebook/opt-66b", 65.7),
        ("huggyllama/llama-13b", 13.0),
        ("meta-llama/Llama-2-7b-chat-hf", 6.74),
        ("Qwen/Qwen2.5-1.5B-Instruct", 1.54),
        ("Qwen/Qwen3-0.6B", 0.596),
        ("HuggingFaceTB/SmolLM2-360M-Instruct", 0.362),
    ],
)
def test_known_models_have_their_sizes(name, billions):
    assert shape_by_name(name).parameters(True) == pytest.approx(billions * 1e9, rel=0.005)


def test_a_model_from_scratch_has_the_sizes_asked_for_and_frozen_layers_only_weights():
    sizes = {"from_scratch": True, "num_layers": 54, "hidden_size": 1024, "num_heads": 16, "inner_size": 4096}
    shape = shape_for(make_spec({"task": "causal-lm", "hyperparameters": sizes}))
    assert shape.body == pytest.approx(54 * 12 * 1024**2 + 50257 * 1024, rel=0.005)
    whole, frozen = estimate(shape, Step(0)), estimate(shape, Step(0, frozen_layers=18))
    count = 18 * 12 * 1024**2
    assert (whole.weights - frozen.weights, whole.state - frozen.state) == (2 * count, 14 * count)


def test_offload_without_a_stage_is_refused():
    with pytest.raises(JobError, match="needs a ZeRO stage"):
        decide(None, A10G, zero=None, offload="optimizer")
