import pytest
from hypothesis import given
from hypothesis import strategies as st
from sagemaker import image_uris
from sagemaker.pytorch import TrainingCompilerConfig

from sm_launch import JobError, names
from sm_launch.analysis.script_facts import ScriptFacts
from sm_launch.catalog import images
from sm_launch.catalog.image_packages import pinned_packages
from sm_launch.entry_points.shared.instances import INSTANCES
from sm_launch.planning.resolve import resolve
from sm_launch.planning.survey import Survey
from sm_launch.prepare import prepare
from sm_launch.spec import make_spec
from tests import service_model
from tests.support import ROLE, write


def plan(origins=None, found=None, **job):
    survey = Survey(stamp="0", script=job.get("script"), role=job.get("role"), **found or {})
    return resolve(make_spec(job, origins), survey).unless_refused()


@pytest.mark.parametrize(
    ("job", "backend"),
    [
        ({}, "local"),
        ({"role": ROLE}, "local"),
        ({"instance": "ml.g5.xlarge"}, "local"),
        ({"instance": "ml.g5.xlarge", "role": ROLE}, "sagemaker"),
        ({"instance": "ml.g5.xlarge", "role": ROLE, "backend": "local"}, "local"),
    ],
)
def test_a_job_is_submitted_only_with_an_instance_and_a_role(job, backend):
    assert plan(**job).backend == backend


def test_the_role_may_come_from_the_environment_or_the_defaults_file(tmp_path, monkeypatch):
    spec = make_spec({"instance": "ml.g5.xlarge"})
    write(tmp_path / "config.yaml", f'SchemaVersion: "1.0"\nSageMaker: {{TrainingJob: {{RoleArn: "{ROLE}"}}}}')
    monkeypatch.setenv("SAGEMAKER_USER_CONFIG_OVERRIDE", str(tmp_path))
    assert prepare(spec).request.documents["request"]["RoleArn"] == ROLE
    monkeypatch.setenv("SAGEMAKER_ROLE", f"{ROLE}2")
    assert prepare(spec).request.documents["request"]["RoleArn"] == f"{ROLE}2"


def test_only_flags_enlarge_a_rehearsal():
    job = {"script": "a.py", "instance": "ml.p3.8xlarge", "nodes": 8, "procs": 2}
    from_file = plan({"nodes": "job.yaml, line 1", "procs": "job.yaml, line 2"}, **job)
    assert (from_file.rehearsal.hosts, from_file.rehearsal.workers, from_file.nodes) == (2, 1, 8)
    assert "scaled down from 8 x 2 workers to 2 x 1" in from_file.notes[0]
    assert (plan(**job).rehearsal.hosts, plan(**job).rehearsal.workers, plan(**job).notes) == (8, 2, ())


def test_a_rehearsal_uses_gpus_only_when_each_worker_can_have_one():
    assert plan(found={"gpus": ("0", "1", "2")}, procs=2).rehearsal.gpus == ("0", "1")
    assert plan(found={"gpus": ("0", "1", "2")}, procs=2, nodes=2).rehearsal.gpus == ()


def test_a_torch_xla_without_spawners_rehearses_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(write(tmp_path / "torch_xla" / "__init__.py", "").parent.parent))
    assert prepare(make_spec({"smtc": True})).plan.rehearsal.hosts == 1
    with pytest.raises(JobError, match="rehearses one process"):
        prepare(make_spec({"smtc": True, "nodes": 2}))
    write(tmp_path / "torch_xla" / "distributed" / "xla_spawn.py", "")
    assert prepare(make_spec({"smtc": True})).plan.rehearsal.hosts == 2


def test_a_profile_that_does_not_exist_is_refused(monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "nope")
    with pytest.raises(JobError, match="Check AWS_PROFILE"):
        prepare(make_spec({"instance": "ml.g5.xlarge", "region": "us-east-1"}))


def test_the_framework_follows_the_scripts_imports():
    found = {"facts": ScriptFacts(libraries=frozenset(["trl"]))}
    assert plan(script="a.py", instance="ml.g5.xlarge").image.framework == "pytorch"
    assert plan(found=found, script="a.py", instance="ml.g5.xlarge").image.framework == "huggingface"


def test_every_instance_is_one_of_the_apis_and_gets_an_image_with_kernels():
    assert set(INSTANCES) <= set(service_model.model().shape_for("TrainingInstanceType").enum)
    for instance in INSTANCES.values():
        assert images.has_kernels(plan(instance=instance.name).image, instance), instance
    assert plan(instance="ml.p3.2xlarge").image.torch == "2.5.1"


@pytest.mark.parametrize(
    ("scope", "table"), [("training", images.TRAINING_IMAGES), ("inference", images.INFERENCE_IMAGES)]
)
def test_every_image_is_one_of_the_sdks_or_has_its_name_here(scope, table):
    for image in table:
        assert pinned_packages(image, scope).get("transformers") == image.transformers
        if name := images.name_outside_sdk(image, "ml.g5.xlarge"):
            assert f":{image.torch}-" in name
            continue
        uri = image_uris.retrieve(
            image.framework,
            "us-east-1",
            version=image.transformers or image.torch,
            py_version=image.python,
            instance_type="ml.g5.xlarge",
            image_scope=scope,
            training_compiler_config=TrainingCompilerConfig() if image.xla_spawner else None,
            base_framework_version=f"pytorch{image.torch}" if image.transformers else None,
        )
        assert f"{'-trcomp' * bool(image.xla_spawner)}-{scope}:{image.torch}" in uri


@given(st.text())
def test_any_script_gives_a_valid_job_name(text):
    service_model.assert_within_limits(
        "DescribeTrainingJob", {"TrainingJobName": names.stamped(text, names.new_stamp())}
    )


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"instance": "ml.p3.8xlarg"}, "Did you mean ml.p3.8xlarge"),
        ({"instance": "ml.p3.2xlarge", "transformers_version": "4.55"}, "kernels for the V100"),
        ({"backend": "sagemaker"}, "needs an instance type"),
        ({"instance": "ml.p5.48xlarge", "smtc": True}, "does not run on ml.p5.48xlarge"),
        ({"instance": "ml.g5.xlarge", "smtc": True, "transformers_version": "4.49"}, "no Training Compiler image"),
        ({"instance": "ml.g5.xlarge", "smtc": True, "transformers_version": "4.11"}, "4.21.1 or later"),
        ({"instance": "ml.g5.xlarge", "smtc": True, "image": "own"}, "only in AWS's own images"),
        ({"instance": "ml.g5.48xlarge", "smddp": True}, "Use ml.p3.16xlarge"),
        ({"instance": "ml.m5.large", "framework": "huggingface"}, "for a CPU instance"),
        ({"instance": "ml.g5.xlarge", "procs": 2}, "has 1 GPUs"),
        ({"instance": "ml.g5.xlarge", "name": "my_job"}, "such as my-job"),
        ({"instance": "ml.g5.xlarge", "role": "arn:aws:iam::12:user/me"}, "not an IAM role"),
        ({"name": "../up"}, "cannot be a job's name"),
        ({"smtc": True, "smddp": True}, "does not work with SMDDP"),
        ({"spot": True, "max_wait": 5}, "shorter than max_run"),
        ({"spot": True, "keep_alive_period_in_seconds": 60}, "cannot be kept warm"),
        ({"subnets": "subnet-1"}, "both subnets and security_group_ids"),
        ({"script": "a.py", "task": "mlm"}, "both given"),
        ({"data": {"training": "x"}}, "reads the channel train"),
        ({"nodes": 64}, "at most 32 workers"),
    ],
)
def test_refusals(job, message):
    with pytest.raises(JobError, match=message):
        plan(**job)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"environment": {"A": "x" * 513}}, "Environment.A is 513 characters long, and must be at most 512"),
        ({"tags": {"a": "semi;colon"}}, r"Tags\[0\].Value does not match"),
        ({"keep_alive_period_in_seconds": 99999}, "KeepAlivePeriodInSeconds is 99999"),
        ({"smtc": True, "transformers_version": "4.21", "region": "xx-none-1"}, "(?i)region"),
    ],
)
def test_a_request_that_aws_would_refuse_is_refused_here(job, message):
    with pytest.raises(JobError, match=message):
        prepare(make_spec({"instance": "ml.g5.xlarge", **job}))


@pytest.mark.parametrize(
    ("job", "has_limit"), [({}, False), ({"max_run": 86_400}, True), ({"instance": "ml.g5.xlarge"}, True)]
)
def test_a_job_for_this_machine_alone_has_no_time_limit(job, has_limit):
    assert resolve(make_spec(job), Survey("stamp")).rehearsal.has_time_limit == has_limit
