import io
import json
import tarfile

import boto3
import pytest
import sagemaker.huggingface
import sagemaker.pytorch
import sagemaker.session
from sagemaker.tuner import ContinuousParameter, HyperparameterTuner
from sagemaker.workflow.parameters import ParameterFloat, ParameterString
from sagemaker.workflow.pipeline import Pipeline
from sagemaker.workflow.pipeline_context import PipelineSession
from sagemaker.workflow.steps import CacheConfig, TrainingStep

from sm_launch import JobError, JobSpec, make_estimator
from sm_launch.bundle import packing
from tests.cloud import uploads_of
from tests.service_model import assert_within_limits
from tests.support import ROLE, write

HF, PT = sagemaker.huggingface.HuggingFace, sagemaker.pytorch.PyTorch


@pytest.fixture(autouse=True)
def no_pause_between_polls(monkeypatch):
    wait = sagemaker.session._wait_until
    monkeypatch.setattr(sagemaker.session, "_wait_until", lambda check, poll: wait(check, 0))


@pytest.fixture
def script(tmp_path):
    return write(tmp_path / "src" / "train.py", "print('training')")


def decoded(request):
    return {key: json.loads(value) for key, value in request["HyperParameters"].items()}


def read_s3(uri):
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return boto3.client("s3").get_object(Bucket=bucket, Key=key)["Body"].read()


def uploaded_bundle(request):
    with tarfile.open(fileobj=io.BytesIO(read_s3(decoded(request)["sagemaker_submit_directory"]))) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar if member.isfile()}


# fmt: off
JOBS = [
    (dict(instance="ml.g5.xlarge"), PT, "/pytorch:2.13.0-cu133", "pytorch-inference:2.6.0-gpu"),
    (dict(instance="ml.m5.xlarge", nodes=2), PT, "/pytorch:2.13.0-cpu", "pytorch-inference:2.6.0-cpu"),
    (dict(instance="ml.p3.8xlarge", nodes=4), PT, "pytorch-training:2.5.1-gpu", "pytorch-inference:2.5.1-gpu"),
    (dict(instance="ml.g5.12xlarge", framework="huggingface"), HF,
     "huggingface-pytorch-training:2.9.0-transformers5.3.0", "huggingface-pytorch-inference:2.6.0-transformers5.5.3"),
    (dict(instance="ml.p3.2xlarge", nodes=3, framework="huggingface"), HF,
     "huggingface-pytorch-training:2.5.1-transformers4.49.0", "huggingface-pytorch-inference:2.6.0-transformers4.49.0"),
    (dict(instance="ml.p3.8xlarge", smtc=True, framework="huggingface"), HF,
     "trcomp-training:1.11.0-transformers4.21.1", "huggingface-pytorch-inference:1.13.1-transformers4.26.0"),
    (dict(instance="ml.p3.2xlarge", smtc=True, transformers_version="4.11"), HF,
     "trcomp-training:1.9.0-transformers4.11.0", "huggingface-pytorch-inference:1.9.0-transformers4.11.0"),
    (dict(instance="ml.p3.16xlarge", nodes=2, smtc=True, transformers_version="4.17.0"), HF,
     "trcomp-training:1.10.2-transformers4.17.0", "huggingface-pytorch-inference:1.10.2-transformers4.17.0"),
    (dict(instance="ml.g5.48xlarge", nodes=2, smtc=True), PT, "trcomp-training:1.13.1", "pytorch-inference:1.13.1"),
    (dict(instance="ml.g4dn.xlarge", smtc=True, pytorch_version="1.12"), PT,
     "trcomp-training:1.12.0", "pytorch-inference:1.12.0"),
    (dict(instance="ml.p4d.24xlarge", nodes=2, smddp=True), PT, "pytorch-training:2.2.0", "pytorch-inference:2.2.0"),
    (dict(instance="ml.p3.16xlarge", smddp=True, framework="huggingface"), HF,
     "training:2.0.0-transformers4.28.1", "huggingface-pytorch-inference:2.0.0-transformers4.28.1"),
    (dict(instance="ml.g5.xlarge", image="123456789012.dkr.ecr.us-east-1.amazonaws.com/own:1"), PT,
     "own:1", "pytorch-inference:2.6.0-gpu"),
    (dict(instance="ml.p3.8xlarge", smtc=True, script=None), HF,
     "trcomp-training:1.11.0-transformers4.21.1", "huggingface-pytorch-inference:2.6.0-transformers4.51.3"),
    (dict(instance="ml.m5.xlarge", script=None), PT,
     "/pytorch:2.13.0-cpu", "huggingface-pytorch-inference:2.6.0-transformers5.5.3-cpu"),
]
# fmt: on
GPUS = {"ml.p3.2xlarge": "1", "ml.p3.8xlarge": "4", "ml.p3.16xlarge": "8", "ml.g5.48xlarge": "8", "ml.g4dn.xlarge": "1"}


@pytest.mark.parametrize(("job", "kind", "training_image", "serving_image"), JOBS)
def test_fit_then_bare_deploy(aws, script, job, kind, training_image, serving_image):
    estimator = make_estimator(**{"script": script, "role": ROLE, **job})
    assert isinstance(estimator, kind)
    estimator.fit({"train": "s3://bucket/data"}, wait=False)

    request = aws["CreateTrainingJob"]
    hyperparameters = decoded(request)
    assert training_image in request["AlgorithmSpecification"]["TrainingImage"]
    assert request["ResourceConfig"]["InstanceCount"] == job.get("nodes", 1)
    assert hyperparameters["sagemaker_program"] == ("smtc_launcher.py" if job.get("smtc") else "ddp_launcher.py")
    assert {hyperparameters["sagemaker_program"], hyperparameters["training_script"]} <= uploaded_bundle(request).keys()
    assert hyperparameters.get("sagemaker_training_compiler_enabled") == job.get("smtc")
    assert hyperparameters.get("sagemaker_distributed_dataparallel_enabled") == job.get("smddp")
    assert "sagemaker_pytorch_xla_multi_worker_enabled" not in hyperparameters
    waits = {"ml.m5": None, "ml.p3": 3600}.get(job["instance"][:5], 86_400)
    assert request["StoppingCondition"].get("MaxPendingTimeInSeconds") == waits
    assert request.get("Environment", {}).get("GPU_NUM_DEVICES") == (GPUS[job["instance"]] if "smtc" in job else None)

    predictor = estimator.deploy()
    container = aws["CreateModel"]["PrimaryContainer"]
    assert serving_image in container["Image"]
    assert container["Environment"]["SAGEMAKER_PROGRAM"] == "inference.py"
    assert container["ModelDataUrl"] == estimator.model_data
    endpoint = boto3.client("sagemaker").describe_endpoint(EndpointName=predictor.endpoint_name)
    assert endpoint["EndpointStatus"] == "InService"


def test_a_bare_deploy_is_sized_for_the_model_and_needs_two_subnets(aws):
    job = {"task": "sft", "model": "facebook/opt-1.3b", "instance": "ml.g6e.2xlarge", "skip_checks": ["hub"]}
    estimator = make_estimator(**job, role=ROLE, subnets=["subnet-1"], security_group_ids=["sg-1"])
    estimator.fit({"train": "s3://bucket/data"}, wait=False)
    with pytest.raises(JobError, match="two availability zones"):
        estimator.deploy()
    with pytest.raises(JobError, match="cannot hold a model"):
        estimator.deploy(1, "ml.c5.large", vpc_config_override=None)
    assert "CreateModel" not in aws
    estimator.deploy(vpc_config_override=None, env={"A": "b"})
    (variant,) = aws["CreateEndpointConfig"]["ProductionVariants"]
    assert variant["InferenceAmiVersion"].startswith("al2-") and variant["ModelDataDownloadTimeoutInSeconds"] > 600
    assert {"A", "SAGEMAKER_MODEL_SERVER_TIMEOUT"} <= aws["CreateModel"]["PrimaryContainer"]["Environment"].keys()


@pytest.mark.parametrize(("line", "served_by"), [("==4.46.3", "4.48.0"), ("<5", "4.51.3"), (">=4.40", "5.5.3")])
def test_the_endpoints_image_follows_the_scripts_own_transformers(tmp_path, line, served_by):
    (tmp_path / "requirements.txt").write_text(f"transformers{line}\n")
    (tmp_path / "train.py").write_text("import transformers\n")
    estimator = make_estimator(script=tmp_path / "train.py", instance="ml.g5.xlarge", role=ROLE, region="us-east-1")
    assert estimator._serving_image().transformers == served_by


def test_the_oracle_sees_what_moto_lets_through():
    with pytest.raises(AssertionError, match="breaks"):
        assert_within_limits("DescribeTrainingJob", {"TrainingJobName": "under_score"})
    with pytest.raises(AssertionError, match="too large"):
        assert_within_limits("DescribeTrainingJob", {"TrainingJobName": "a" * 64})


def test_settings_and_sdk_keywords_reach_the_request(aws, script):
    estimator = make_estimator(
        JobSpec(script=str(script), instance="m5.xlarge", volume_size=50),
        role=ROLE,
        volume_size=200,
        instance_count=2,
        subnets=["subnet-1"],
        security_group_ids=["sg-1"],
        output_kms_key="alias/output",
        volume_kms_key="alias/volume",
        tags={"team": "nlp"},
        keep_alive_period_in_seconds=600,
        input_mode="FastFile",
        max_retry_attempts=3,
        encrypt_inter_container_traffic=True,
    )
    estimator.fit("s3://bucket/data", wait=False)
    request = aws["CreateTrainingJob"]
    assert request["ResourceConfig"] == {
        "InstanceType": "ml.m5.xlarge",
        "InstanceCount": 2,
        "VolumeSizeInGB": 200,
        "VolumeKmsKeyId": "alias/volume",
        "KeepAlivePeriodInSeconds": 600,
    }
    assert request["VpcConfig"] == {"Subnets": ["subnet-1"], "SecurityGroupIds": ["sg-1"]}
    assert request["OutputDataConfig"]["KmsKeyId"] == "alias/output"
    assert request["Tags"] == [{"Key": "team", "Value": "nlp"}]
    assert request["AlgorithmSpecification"]["TrainingInputMode"] == "FastFile"
    assert request["RetryStrategy"] == {"MaximumRetryAttempts": 3}
    assert request["EnableInterContainerTrafficEncryption"] is True
    assert [channel["ChannelName"] for channel in request["InputDataConfig"]] == ["training"]


def test_each_spot_job_has_its_own_name_and_checkpoints(aws, tmp_path):
    script = write(tmp_path / f"my_very.long {'x' * 80}.py", "")
    estimator = make_estimator(script=script, instance="ml.g5.xlarge", role=ROLE, spot=True, max_run=600)
    places = set()
    for _ in range(2):
        estimator.fit(wait=False)
        request = aws["CreateTrainingJob"]
        assert request["EnableManagedSpotTraining"] is True
        assert request["StoppingCondition"] == {"MaxRuntimeInSeconds": 600, "MaxWaitTimeInSeconds": 1200}
        assert request["CheckpointConfig"]["S3Uri"].endswith(f"/{request['TrainingJobName']}/checkpoints")
        places.add(request["CheckpointConfig"]["S3Uri"])
    assert len(places) == 2
    estimator.checkpoint_s3_uri = "s3://bucket/earlier"
    estimator.fit(wait=False)
    assert aws["CreateTrainingJob"]["CheckpointConfig"]["S3Uri"] == "s3://bucket/earlier"


def test_a_job_that_is_not_on_spot_has_its_own_checkpoints_too(aws, script):
    estimator, places = make_estimator(script=script, instance="ml.g5.xlarge", role=ROLE), []
    metrics = [{"Name": "loss", "Regex": "loss=(.+)"}]
    for name in ("one", "two"):
        estimator.fit(wait=False)
        places.append(aws["CreateTrainingJob"]["CheckpointConfig"]["S3Uri"])
        assert places[-1].endswith(f"/{estimator.latest_training_job.name}/checkpoints")
        HyperparameterTuner(estimator, "loss", {"lr": ContinuousParameter(0.1, 1)}, metrics).fit(
            job_name=name, wait=False
        )
        places.append(aws["CreateHyperParameterTuningJob"]["TrainingJobDefinition"]["CheckpointConfig"]["S3Uri"])
    assert len(set(places)) == 4
    estimator.checkpoint_s3_uri = ""
    estimator.fit(wait=False)
    assert "CheckpointConfig" not in aws["CreateTrainingJob"]


def test_two_fits_under_one_name_keep_their_own_files(aws, tmp_path):
    requests = {}
    for who in ("mine", "theirs"):
        script, rows = write(tmp_path / who / "train.py", f"# {who}"), write(tmp_path / f"{who} data" / "a.txt", who)
        make_estimator(script=script, instance="ml.g5.xlarge", role=ROLE).fit({"train": rows}, False, job_name="same")
        requests[who] = aws["CreateTrainingJob"]
    for who, request in requests.items():
        assert uploads_of(request) == {"train.py": f"# {who}".encode(), "train/a.txt": who.encode()}


def test_the_script_as_it_is_at_fit_decides_how_many_processes_it_gets(aws, script, capsys):
    def fit(estimator):
        estimator.fit(wait=False)
        manifest = json.loads(uploaded_bundle(aws["CreateTrainingJob"])["_sm_launch/manifest.json"])
        return manifest["workers"], manifest["ungrouped"]

    job = {"entry_point": script, "instance_type": "ml.g5.12xlarge", "role": ROLE}
    spreading = "from transformers import Trainer\nTrainer(load(device_map='auto'))"
    script.write_text(spreading)
    estimator = make_estimator(**job)
    assert "one process a host, which sees all 4 GPUs: it spreads one model" in capsys.readouterr().err
    assert fit(estimator) == (1, True)
    script.write_text("import torch\ntorch.distributed.init_process_group()")
    assert fit(estimator) == (None, False)
    script.write_text(spreading)
    assert fit(make_estimator(**job, procs=2)) == (2, False)
    assert fit(make_estimator(**job, distribution={"torch_distributed": {"enabled": True}})) == (None, False)


def test_quotes_for_the_toolkits_shell_are_pointed_out(aws, script, capsys):
    job = {"script": script, "instance": "ml.g5.xlarge", "role": ROLE}
    estimator = make_estimator(**job, hyperparameters={"fsdp": '"full_shard auto_wrap"'})
    assert "'fsdp': 'full_shard auto_wrap'" in capsys.readouterr().err
    estimator.set_hyperparameters(prompt="'say hello'")
    estimator.fit(wait=False)
    assert "'prompt': 'say hello'" in capsys.readouterr().err


def test_a_budget_holds_when_attributes_are_changed(aws, script):
    estimator = make_estimator(script=script, instance="ml.g5.xlarge", role=ROLE, budget=5)
    dearer = {"instance_type": "ml.p4d.24xlarge", "instance_count": 2, "keep_alive_period_in_seconds": 600}
    for key, value in {**dearer, "max_run": estimator.max_run + 1}.items():
        with pytest.MonkeyPatch.context() as patch, pytest.raises(JobError, match=r"\$5.00 is no ceiling"):
            patch.setattr(estimator, key, value)
            estimator.fit(wait=False)
    assert "CreateTrainingJob" not in aws
    estimator.fit(wait=False)
    assert aws["CreateTrainingJob"]["StoppingCondition"]["MaxRuntimeInSeconds"] == estimator.max_run


def test_an_unchanged_bundle_is_staged_once(aws, script, monkeypatch):
    folders, stage = [], packing.stage
    monkeypatch.setattr(packing, "stage", lambda contents, folder: (folders.append(folder), stage(contents, folder)))
    make_estimator(script=script, instance="ml.g5.xlarge", role=ROLE).fit(wait=False)
    assert len(folders) == 1
    assert "train.py" in uploaded_bundle(aws["CreateTrainingJob"])


def test_local_data_and_model_are_uploaded(aws, tmp_path):
    write(tmp_path / "data" / "part" / "a.txt", "one")
    validation, model = write(tmp_path / "held.txt", "two"), write(tmp_path / "model" / "config.json", "{}").parent
    estimator = make_estimator(model=model, data={"train": tmp_path / "data"}, instance="ml.g5.xlarge", role=ROLE)
    estimator.fit({"validation": str(validation)}, wait=False)
    channels = aws["CreateTrainingJob"]["InputDataConfig"]
    uris = {channel["ChannelName"]: channel["DataSource"]["S3DataSource"]["S3Uri"] for channel in channels}
    assert read_s3(uris["train"] + "part/a.txt") == b"one"
    assert read_s3(uris["validation"] + "held.txt") == b"two"
    assert read_s3(uris["model"] + "config.json") == b"{}"


def test_data_that_comes_with_fit_gets_a_whole_run(aws):
    estimator = make_estimator(instance="ml.g5.xlarge", role=ROLE, spot=True, checkpoint_local_path="/opt/ml/saved")
    with pytest.raises(JobError, match="reads the channel train"):
        estimator.fit({"training": "s3://bucket/data"})
    estimator.fit({"train": "s3://bucket/data"}, wait=False)
    request = aws["CreateTrainingJob"]
    assert "max_steps" not in request["HyperParameters"]
    assert request["Environment"]["SM_LAUNCH_CHECKPOINT_DIR"] == request["CheckpointConfig"]["LocalPath"]


def test_changes_before_fit_are_shipped(aws, script):
    estimator = make_estimator(script=script, instance="ml.g5.xlarge", role=ROLE, hyperparameters={"a": 1, "b": "x"})
    estimator.set_hyperparameters(a=0.5, b="two words; ls", c="text")
    estimator.environment = {"NCCL_DEBUG": "INFO"}
    script.write_text("print('edited')")
    estimator.fit(wait=False)
    request = aws["CreateTrainingJob"]
    assert {k: v for k, v in decoded(request).items() if len(k) == 1} == {"a": 0.5, "c": "text"}
    files = uploaded_bundle(request)
    manifest = json.loads(files["_sm_launch/manifest.json"])
    assert manifest["options"] == {"a": "0.5", "b": "two words; ls", "c": "text"}
    assert manifest["environment"] == {"NCCL_DEBUG": "INFO"}
    assert files["train.py"] == b"print('edited')"


def test_hyperparameters_past_the_limits_travel_in_the_manifest(aws, script):
    options = {"long": "x" * 5000, **{f"option{number}": number for number in range(150)}}
    make_estimator(script=script, instance="ml.g5.xlarge", role=ROLE, hyperparameters=options).fit(wait=False)
    manifest = json.loads(uploaded_bundle(aws["CreateTrainingJob"])["_sm_launch/manifest.json"])
    assert manifest["options"] == {key: str(value) for key, value in options.items()}


@pytest.mark.parametrize("job", [{}, {"smtc": True}, {"script": None}, {"script": None, "smtc": True}])
def test_an_attached_job_deploys(aws, script, job):
    # The SDK reads a key from every job's description, and moto gives one only if it was set.
    job = {"script": script, "instance": "ml.g5.xlarge", "role": ROLE, "output_kms_key": "alias/key", **job}
    estimator = make_estimator(**job)
    estimator.fit(wait=False)
    attached = type(estimator).attach(estimator.latest_training_job.name, estimator.sagemaker_session)
    attached.deploy(1, "ml.m5.xlarge")
    assert "-inference:" in aws["CreateModel"]["PrimaryContainer"]["Image"]


def test_a_tuner_ships_the_bundle(aws, script):
    estimator = make_estimator(script=script, instance="ml.g5.xlarge", role=ROLE, hyperparameters={"lr": 0.1, "n": 2})
    metrics = [{"Name": "loss", "Regex": "loss=(.+)"}]
    tuner = HyperparameterTuner(estimator, "loss", {"lr": ContinuousParameter(1e-5, 1e-3)}, metrics, max_jobs=2)
    tuner.fit({"train": "s3://bucket/data"}, wait=False)
    static = aws["CreateHyperParameterTuningJob"]["TrainingJobDefinition"]["StaticHyperParameters"]
    assert "lr" not in static
    assert static["n"] == "2"
    assert "ddp_launcher.py" in uploaded_bundle({"HyperParameters": static})


def test_a_pipeline_takes_parameters(aws, script):
    boto3.client("s3").create_bucket(Bucket="pipelines")
    session = PipelineSession(default_bucket="pipelines")
    rate, instance = ParameterFloat("rate", 0.1), ParameterString("instance", "ml.g5.xlarge")
    job = {"script": script, "instance": instance, "role": ROLE, "spot": True, "smtc": True}
    estimator = make_estimator(**job, hyperparameters={"lr": rate}, sagemaker_session=session)
    with pytest.warns(UserWarning, match="PipelineSession"):
        step = TrainingStep("train", step_args=estimator.fit({"train": "s3://bucket/data"}))
    pipeline = Pipeline("p", parameters=[rate, instance], steps=[step], sagemaker_session=session)
    arguments = json.loads(pipeline.definition())["Steps"][0]["Arguments"]
    assert arguments["ResourceConfig"]["InstanceType"] == {"Get": "Parameters.instance"}
    assert "Parameters.rate" in json.dumps(arguments["HyperParameters"]["lr"])
    assert "GPU_NUM_DEVICES" not in arguments["Environment"]
    assert "PipelineExecutionId" in json.dumps(arguments["CheckpointConfig"])
    assert "CreateTrainingJob" not in aws

    # The place of the code decides whether a cached step runs again.
    script.write_text("print('edited')")
    with pytest.warns(UserWarning, match="PipelineSession"):
        step = TrainingStep("train", step_args=estimator.fit({"train": "s3://bucket/data"}))
    pipeline = Pipeline("p", parameters=[rate, instance], steps=[step], sagemaker_session=session)
    edited = json.loads(pipeline.definition())["Steps"][0]["Arguments"]
    assert len({each["HyperParameters"]["sagemaker_submit_directory"] for each in (arguments, edited)}) == 2


@pytest.mark.filterwarnings("ignore")
def test_a_step_keeps_its_cache_or_gets_checkpoints_for_each_execution(aws, script):
    boto3.client("s3").create_bucket(Bucket="pipelines")
    session = PipelineSession(default_bucket="pipelines")
    job = {"script": script, "instance": "ml.g5.xlarge", "role": ROLE}

    def arguments(**step):
        pipeline = Pipeline("p", steps=[TrainingStep("train", **step)], sagemaker_session=session)
        return json.loads(pipeline.definition())["Steps"][0]["Arguments"]

    estimator = make_estimator(**job, sagemaker_session=session)
    first, second = (arguments(step_args=estimator.fit(), cache_config=CacheConfig(True, "30d")) for _ in range(2))
    assert first == second
    assert "CheckpointConfig" not in first
    # This older form of a step takes an estimator with an ordinary session.
    assert "PipelineExecutionId" in json.dumps(arguments(estimator=make_estimator(**job))["CheckpointConfig"])


def test_tuners_and_endpoints_get_no_credentials(aws, script):
    token = "hf_" + "aB3dE6gH9" * 4
    estimator = make_estimator(script=script, instance="ml.g5.xlarge", role=ROLE)
    estimator.fit(wait=False)
    with pytest.raises(JobError, match="env's HF_TOKEN holds a token"):
        estimator.deploy(env={"HF_TOKEN": token})
    script.write_text(f"login({token!r})")
    with pytest.raises(JobError, match=r"the SDK would upload it whole: train\.py"):
        estimator.deploy(entry_point="train.py", source_dir=str(script.parent))
    metrics = [{"Name": "loss", "Regex": "loss=(.+)"}]
    with pytest.raises(JobError, match=r"train\.py, line 1, holds a Hugging Face token"):
        HyperparameterTuner(estimator, "loss", {"lr": ContinuousParameter(1e-5, 1e-3)}, metrics).fit(wait=False)
    assert not aws.keys() & {"CreateModel", "CreateHyperParameterTuningJob"}
    estimator.deploy(env={"HF_TOKEN": token}, skip_checks=["secrets"])
    assert aws["CreateModel"]["PrimaryContainer"]["Environment"]["HF_TOKEN"] == token


def test_telemetry_is_off_without_a_defaults_file(aws, script, monkeypatch):
    monkeypatch.delenv("SAGEMAKER_USER_CONFIG_OVERRIDE")
    monkeypatch.delenv("SAGEMAKER_ADMIN_CONFIG_OVERRIDE")
    monkeypatch.setattr("sagemaker.telemetry.telemetry_logging._send_telemetry_request", lambda *_: pytest.fail("sent"))
    make_estimator(script=script, instance="ml.g5.xlarge", role=ROLE).fit(wait=False)
    assert "CreateTrainingJob" in aws


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"instnace": "x"}, "Did you mean instance"),
        ({"tensorflow_version": "2.6"}, "sm-launch runs PyTorch"),
        ({"role": None}, "needs an execution role"),
        ({"instance_type": "ml.g5.xlarge"}, "the same setting"),
        ({"trials": 2, "distribution": {"mpi": {"enabled": True}}}, "which distribution replaces"),
        ({"script": None, "smtc": True, "transformers_version": "4.17"}, "4.21.1 or later"),
    ],
)
def test_refusals(script, keywords, message):
    with pytest.raises(JobError, match=message):
        make_estimator(**{"script": script, "instance": "ml.g5.xlarge", "role": ROLE, **keywords})
