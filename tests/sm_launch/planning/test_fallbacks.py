"""A list of instance types, and reserved capacity."""

import boto3
import pytest
from botocore.stub import Stubber
from botocore.validate import validate_parameters

from sm_launch import costs, make_estimator
from sm_launch.aws.configuration import sagemaker_api
from sm_launch.checks.account import quotas
from sm_launch.checks.review import offline_findings
from sm_launch.errors import JobError
from sm_launch.estimators.request import render
from sm_launch.planning.draft import draft
from sm_launch.spec import make_spec
from tests.support import write

RESERVED = "arn:aws:sagemaker:us-east-1:123456789012:training-plan/spring"
JOB = {"task": "mlm", "backend": "sagemaker", "role": "arn:aws:iam::123456789012:role/r", "region": "us-east-1"}


def drafted(instance, **keys):
    return draft(make_spec({**JOB, "instance": instance, **keys}))


def resources(plan):
    request = render(plan.unless_refused())
    validate_parameters(request, sagemaker_api().operation_model("CreateTrainingJob").input_shape)
    return {key: value for key, value in request["ResourceConfig"].items() if key != "VolumeSizeInGB"}


def test_every_type_gets_the_same_workers_precision_and_image_within_the_budget():
    plan = drafted(["ml.g5.12xlarge", "p3.2xlarge"], budget=50, training_plan=RESERVED).plan
    assert resources(plan) == {
        "InstancePreferences": [
            {"InstanceType": "ml.g5.12xlarge", "InstanceCount": 1, "TrainingPlanArns": [RESERVED]},
            {"InstanceType": "ml.p3.2xlarge", "InstanceCount": 4},
        ]
    }
    assert (plan.options["fp16"], plan.image) == ("true", drafted("ml.p3.2xlarge").plan.image)
    assert plan.dearest.instance == "ml.p3.2xlarge" and 49.9 < costs.ceiling(plan) <= 50


def test_types_that_are_alike_share_a_count_and_keep_their_precision():
    plan = drafted("g5.xlarge, g6.xlarge", nodes=2).plan
    types = [{"InstanceType": "ml.g5.xlarge"}, {"InstanceType": "ml.g6.xlarge"}]
    assert resources(plan) == {"InstancePreferences": types, "InstanceCount": 2} and "fp16" not in plan.options


def test_a_rehearsal_is_not_held_to_a_fallbacks_hosts():
    plan = drafted("p5.48xlarge,g5.xlarge", nodes=16, backend="local").plan.unless_refused()
    assert (plan.running_size, plan.fallbacks[0].nodes) == ((16, 1), 128)


def test_a_single_process_minds_the_number_of_gpus_only_if_it_takes_them_all(tmp_path):
    def plan(text):
        return drafted("g5.12xlarge,g5.xlarge", task=None, script=write(tmp_path / "train.py", text)).plan

    assert plan("import torch").unless_refused().fallbacks[0].nodes == 1
    assert "global batch" in str(plan("import torch\ntorch.nn.DataParallel(torch.nn.Linear(1, 1))").errors)


def test_zero_auto_takes_the_stage_that_the_smallest_type_needs():
    keys = {"task": "causal-lm", "model": "facebook/opt-6.7b", "zero": "auto"}
    assert "no ZeRO stage fits" in str(drafted("p5.48xlarge,g5.48xlarge", **keys).plan.errors)
    keys["hyperparameters"] = {"per_device_train_batch_size": 1}
    large, small, both = (
        drafted(each, **keys).plan for each in ("p5e.48xlarge", "p4d.24xlarge", "p5e.48xlarge,p4d.24xlarge")
    )
    assert (large.zero, large.offload) != (small.zero, small.offload) == (both.zero, both.offload)
    assert not both.findings


@pytest.mark.parametrize(
    ("instance", "keys", "said"),
    [
        ("g5.xlarge,g5.12xlarge", {}, "the global batch would change"),
        ("g5.xlarge,g4dn.xlarge", {"hyperparameters": {"bf16": True}}, "T4 of ml.g4dn.xlarge"),
        ("g5.12xlarge,g5.xlarge", {"procs": 4}, "too few for 4 workers"),
        ("g5.xlarge,p5e.48xlarge", {"procs": 1, "budget": 9}, "price of ml.p5e.48xlarge"),
        ("g5.xlarge,g5.xlarg", {}, "Did you mean ml.g5.xlarge"),
        ("g5.xlarge,g6.xlarge", {"spot": True}, "drop --spot"),
        ("g5.xlarge,ml.g5.xlarge", {}, "named twice"),
        ("g5.xlarge,m5.large", {}, "without GPUs"),
        ("g5.xlarge,auto", {}, "up to 5"),
        ("g5.xlarge", {"training_plan": "spring"}, "the plan's ARN"),
        ("g5.xlarge", {"training_plan": RESERVED, "spot": True}, "reserved, not spot"),
        ("g5.xlarge", {"training_plan": RESERVED, "region": "us-west-2"}, "--region us-east-1"),
    ],
)
def test_what_would_fail_or_differ_on_any_type_is_refused(instance, keys, said):
    with pytest.raises(JobError, match=said):
        job = drafted(instance, **keys)
        job.plan.adding(findings=offline_findings(job)).unless_refused()


def test_a_training_plan_is_sent_and_has_to_hold_the_job():
    plan = drafted("p5.48xlarge", nodes=2, training_plan=RESERVED).plan
    assert resources(plan) == {"InstanceType": "ml.p5.48xlarge", "InstanceCount": 2, "TrainingPlanArn": RESERVED}
    capacity = {"InstanceType": "ml.p5.48xlarge", "TotalInstanceCount": 2, "Status": "Active"}
    capacity["ReservedCapacityArn"] = RESERVED.replace("training-plan", "reserved-capacity")
    usual = {"TrainingPlanArn": RESERVED, "TrainingPlanName": "spring", "Status": "Active", "TotalInstanceCount": 2}
    usual |= {"TargetResources": ["training-job"], "ReservedCapacitySummaries": [capacity]}
    client = boto3.client("sagemaker", region_name="us-east-1")
    with Stubber(client) as stub:
        for change in ({}, {"TotalInstanceCount": 1}, {"Status": "Expired"}):
            stub.add_response("describe_training_plan", usual | change, {"TrainingPlanName": "spring"})
        stub.add_client_error("describe_training_plan", "ResourceNotFound")
        assert quotas.of_training_plan(client, plan) == []
        for said in ("has 1 x ml.p5.48xlarge", "is Expired", "there is no"):
            assert said in quotas.of_training_plan(client, plan)[0].message


def test_an_estimator_submits_its_list_until_its_instances_are_changed(aws, tmp_path):
    keys = {"script": write(tmp_path / "src" / "train.py", ""), "role": JOB["role"], "skip_checks": ["quota", "role"]}
    estimator = make_estimator(instance="g5.xlarge,g6.xlarge", **keys)
    estimator.fit(wait=False)
    assert len(aws["CreateTrainingJob"]["ResourceConfig"]["InstancePreferences"]) == 2
    estimator.instance_type = "ml.g6e.xlarge"
    estimator.fit(wait=False)
    assert aws["CreateTrainingJob"]["ResourceConfig"]["InstanceType"] == "ml.g6e.xlarge"
    with pytest.raises(JobError, match="different numbers of hosts"):
        make_estimator(instance="g5.12xlarge,g5.xlarge", task="mlm", role=JOB["role"])
