import pytest

from sm_launch import JobError, JobSpec
from sm_launch.config.layers import combine
from sm_launch.prepare import prepare
from tests.support import write

OWN = {"base_batch": 32, "batch_key": "batch_size", "lr_key": "lr", "min_lr_key": "eta_min", "min_lr_ratio": 0.1}


@pytest.fixture
def plan_of(tmp_path):
    def plan(scale=None, **keys):
        script = write(tmp_path / "train.py", "import torch\ntorch.distributed.init_process_group()")
        spec = JobSpec(script=script, scale_lr=scale and {**OWN, **scale}, **keys)
        return prepare(spec, purpose="check").plan

    return plan


@pytest.mark.parametrize(
    ("scale", "options", "nodes", "rates"),
    [
        ({"base_lr": 0.000125 * 5 / 3}, {"batch_size": 96}, 1, ("0.005", "0.0005")),
        ({"base_lr": "0.00020833"}, {"batch_size": 96}, 1, ("0.005", "0.0005")),
        ({"base_lr": 0.00025}, {"batch_size": 16}, 8, ("0.008", "0.0008")),
        ({"base_lr": 0.00012345}, {"batch_size": 96}, 1, ("0.0029628", "0.00029628")),
        ({"base_lr": 0.1, "accumulation_key": "chunks"}, {"batch_size": 4, "chunks": 3}, 1, ("0.3", "0.03")),
        ({"base_lr": 0.001, "rule": "sqrt"}, {"batch_size": 8}, 2, ("0.002", "0.0002")),
    ],
)
def test_the_rate_is_that_of_the_job_at_full_size(plan_of, scale, options, nodes, rates):
    plan = plan_of(scale, hyperparameters=options, instance="ml.p3dn.24xlarge", nodes=nodes)
    assert plan.arguments[-4:] == ["--lr", rates[0], "--eta_min", rates[1]]


def test_the_plan_shows_the_sum():
    spec = combine(None, {"instance": "ml.p3dn.24xlarge"}, ["nodes=8"], ["lm-large"])
    assert (
        "Global batch: 16 a device x 8 GPUs x 8 instances x 1 accumulation = 1024. "
        "learning_rate = 0.00025 x 1024 / 32 = 0.008."
    ) in prepare(spec, purpose="check").plan.notes


def test_a_given_rate_wins_and_its_floor_follows(plan_of):
    plan = plan_of({"base_lr": 1}, hyperparameters={"lr": "3e-4"})
    assert plan.arguments == ["--lr", "3e-4", "--eta_min", "3e-05"]
    assert any("scale_lr does not set it" in note for note in plan.notes)


def test_scale_lr_outranks_a_rate_in_a_lower_layer(tmp_path):
    file = write(tmp_path / "job.yaml", "hyperparameters: {learning_rate: 1}")
    plan = prepare(combine(file, {"scale_lr": {"base_lr": 0.001, "base_batch": 4}}), purpose="check").plan
    assert plan.options["learning_rate"] == "0.004"  # the default job: two hosts with 8 each


@pytest.mark.parametrize(
    ("scale", "options", "message"),
    [
        ({}, {}, "batch_size is not given. Add --hp batch_size=N"),
        ({}, {"batch_size": "auto"}, "cannot work with batch_size = 'auto'"),
        ({}, {"batch_size": 0}, "Give a whole number"),
        ({}, {"batch_size": [1, 2]}, "Give a whole number"),
        ({"min_lr_key": None}, {"batch_size": 1}, "but no min_lr_key"),
        ({"min_lr_ratio": None}, {"batch_size": 1}, "but no min_lr_ratio"),
    ],
)
def test_a_rate_that_cannot_be_worked_out_is_refused(plan_of, scale, options, message):
    with pytest.raises(JobError, match=message):
        plan_of({"base_lr": 1, **scale}, hyperparameters=options)


def test_nccl_has_the_images_names_and_the_environment_outranks_it(plan_of):
    rings = {"nccl": {"rings": 16}, "instance": "ml.p4d.24xlarge"}
    new = {"NCCL_MIN_NCHANNELS": "16", "NCCL_MAX_NCHANNELS": "16"}
    assert plan_of(**rings, pytorch_version="1.9").environment == new
    custom = plan_of(**rings, image="123456789012.dkr.ecr.us-east-1.amazonaws.com/mine:1")
    assert custom.environment == {**new, "NCCL_MIN_NRINGS": "16", "NCCL_MAX_NRINGS": "16"}
    own = {"NCCL_MIN_NRINGS": "2", "NCCL_MAX_NCHANNELS": "4"}
    assert plan_of(**rings, environment=own).environment == own


@pytest.mark.parametrize(("nccl", "message"), [({"ring": 1}, "Did you mean rings"), ({"rings": 0}, "from 1 to 64")])
def test_bad_nccl_tuning_is_refused(plan_of, nccl, message):
    with pytest.raises(JobError, match=message):
        plan_of(nccl=nccl)
