"""A plan's request under v3 of the SDK: ``ModelTrainer``, set up to make the job that v2's estimators make.

It is given no ``source_code``, which would replace the image's entry point with its own drivers. The image's toolkit
then reads the ``sagemaker_*`` hyperparameters, and starts the launcher just as it does for an estimator.
"""

import json
import logging
from typing import Any

from sagemaker.core import shapes
from sagemaker.core.common_utils import instance_supports_kms
from sagemaker.core.fw_utils import validate_smdistributed
from sagemaker.train import configs
from sagemaker.train.model_trainer import Mode, ModelTrainer

from sm_launch.aws import s3
from sm_launch.entry_points.shared.folders import TENSORBOARD_VARIABLE
from sm_launch.estimators import private_names
from sm_launch.estimators.preferences import with_preferences
from sm_launch.estimators.sdk import SMDDP, hub_cache
from sm_launch.estimators.session import Session
from sm_launch.plan import MODEL_CHANNEL, Plan

# Without a network the toolkit cannot download the bundle, so it comes as a channel.
_CODE_CHANNEL = "code"


def trainer_request(
    plan: Plan, session: Session, image_uri: str, role: str, output_path: str, source_dir: str, checkpoint_s3_uri: str
) -> dict[str, object]:
    assert plan.instance
    # ModelTrainer passes over most of these, an administrator's VPC and keys among them.
    defaults = session.sagemaker_config["SageMaker"].get("TrainingJob", {})
    job: dict[str, Any] = {**_from_defaults(defaults, plan), **plan.sagemaker.keywords()}
    channels = _channels(plan)
    if defaults.get("EnableNetworkIsolation"):
        if _CODE_CHANNEL in plan.channels:
            raise ValueError(f"Duplicate channel {_CODE_CHANNEL} not allowed.")
        channels.append(_channel(_CODE_CHANNEL, source_dir))
        source_dir = f"/opt/ml/input/data/{_CODE_CHANNEL}/sourcedir.tar.gz"
    environment = plan.environment or defaults.get("Environment") or {}
    environment = {**hub_cache(plan, environment), **environment}
    if plan.task:
        environment = {TENSORBOARD_VARIABLE: s3.TENSORBOARD_FOLDER, **environment}
    trainer = ModelTrainer(
        # In its usual mode it asks IAM about the role as it is made.
        training_mode=Mode.LOCAL_CONTAINER,
        sagemaker_session=session,
        role=session.expand_role(role),
        base_job_name=plan.name,
        training_image=image_uri,
        training_input_mode=job.get("input_mode", "File"),
        compute=configs.Compute(
            instance_type=plan.instance,
            instance_count=plan.nodes,
            volume_size_in_gb=job.get("volume_size"),
            volume_kms_key_id=job.get("volume_kms_key"),
            keep_alive_period_in_seconds=job.get("keep_alive_period_in_seconds"),
            training_plan_arn=job.get("training_plan"),
            enable_managed_spot_training=job.get("use_spot_instances"),
        ),
        networking=configs.Networking(
            subnets=job.get("subnets"),
            security_group_ids=job.get("security_group_ids"),
            enable_network_isolation=defaults.get("EnableNetworkIsolation"),
            enable_inter_container_traffic_encryption=defaults.get("EnableInterContainerTrafficEncryption"),
        ),
        stopping_condition=shapes.StoppingCondition(
            max_runtime_in_seconds=job["max_run"],
            max_wait_time_in_seconds=job.get("max_wait"),
            max_pending_time_in_seconds=job.get("max_pending"),
        ),
        input_data_config=channels,
        output_data_config=shapes.OutputDataConfig(s3_output_path=output_path, kms_key_id=job.get("output_kms_key")),
        checkpoint_config=shapes.CheckpointConfig(s3_uri=checkpoint_s3_uri),
        environment=environment,
        hyperparameters=_hyperparameters(plan, source_dir, session.boto_region_name),
    )
    trainer.training_mode = Mode.SAGEMAKER_TRAINING_JOB
    if patterns := job.get("metric_definitions"):
        trainer.with_metric_definitions([shapes.MetricDefinition(name=p["Name"], regex=p["Regex"]) for p in patterns])
    if plan.task:
        folder = environment[TENSORBOARD_VARIABLE] or s3.TENSORBOARD_FOLDER
        trainer.with_tensorboard_output_config(
            shapes.TensorBoardOutputConfig(s3_output_path=output_path, local_path=folder)
        )
    request = private_names.request_of(trainer)
    # ModelTrainer adds a time to the name, drops a tag's empty value, and has no setting for the rest.
    request["TrainingJobName"] = plan.name
    request["AlgorithmSpecification"]["EnableSageMakerMetricsTimeSeries"] = True
    request["ResourceConfig"] = with_preferences(request["ResourceConfig"], plan)
    request["ProfilerConfig"] = {"DisableProfiler": True}
    tags = private_names.with_project_tags(job.get("tags", []))
    keys = {tag["Key"] for tag in tags}
    request["Tags"] = [*tags, *(tag for tag in defaults.get("Tags", []) if tag["Key"] not in keys)]
    # The API refuses an empty list of channels.
    return {key: value for key, value in request.items() if value}


def _from_defaults(defaults: dict[str, dict[str, object]], plan: Plan) -> dict[str, object]:
    vpc, resources = defaults.get("VpcConfig", {}), defaults.get("ResourceConfig", {})
    takes_key = any(instance_supports_kms(each.instance) for each in plan.choices)
    return {
        "subnets": vpc.get("Subnets"),
        "security_group_ids": vpc.get("SecurityGroupIds"),
        "output_kms_key": defaults.get("OutputDataConfig", {}).get("KmsKeyId"),
        # An instance with disks of its own is refused a key.
        "volume_kms_key": resources.get("VolumeKmsKeyId") if takes_key else None,
    }


def _hyperparameters(plan: Plan, source_dir: str, region: str) -> dict[str, str]:
    image = plan.image
    assert image
    values = {
        **plan.hyperparameters(),
        "sagemaker_submit_directory": source_dir,
        "sagemaker_program": plan.entry_point,
        "sagemaker_container_log_level": logging.INFO,
        "sagemaker_job_name": plan.name,
        "sagemaker_region": region,
    }
    if image.xla_spawner:
        values.update(sagemaker_training_compiler_enabled=True, sagemaker_training_compiler_debug_mode=False)
    if plan.smddp:
        validate_smdistributed(plan.instance, "pytorch", image.torch, image.python, SMDDP, plan.sagemaker.image_uri)
        values.update(
            sagemaker_distributed_dataparallel_enabled=True,
            sagemaker_instance_type=plan.instance,
            sagemaker_distributed_dataparallel_custom_mpi_options="",
        )
    # The toolkit decodes each as JSON, and ModelTrainer would leave text as it is.
    return {key: json.dumps(value) for key, value in values.items()}


def _channels(plan: Plan) -> list[shapes.Channel]:
    places = dict(plan.channels)
    model = places.pop(MODEL_CHANNEL, None) if plan.task else None
    channels = [_channel(name, uri) for name, uri in places.items()]
    if model:
        channels.append(_channel(MODEL_CHANNEL, model, content_type="application/x-sagemaker-model", input_mode="File"))
    return channels


def _channel(name: str, uri: str, **settings: str) -> shapes.Channel:
    """Spelled out, since a channel that ModelTrainer makes from a URI is in File mode, whatever the job's mode."""
    source = shapes.S3DataSource(s3_data_type="S3Prefix", s3_uri=uri, s3_data_distribution_type="FullyReplicated")
    return shapes.Channel(channel_name=name, data_source=shapes.DataSource(s3_data_source=source), **settings)
