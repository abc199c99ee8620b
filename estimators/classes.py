"""The SDK's two estimators, taught to ship our bundle and to deploy with no arguments."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import tempfile
import weakref
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import sagemaker.huggingface
import sagemaker.pytorch
from sagemaker.debugger import TensorBoardOutputConfig
from sagemaker.estimator import Framework
from sagemaker.model import Model
from sagemaker.predictor import Predictor
from sagemaker.vpc_utils import VPC_CONFIG_DEFAULT
from sagemaker.workflow import is_pipeline_variable
from sagemaker.workflow.entities import PipelineVariable
from sagemaker.workflow.execution_variables import ExecutionVariables
from sagemaker.workflow.functions import Join
from sagemaker.workflow.pipeline_context import PipelineSession
from sagemaker.workflow.steps import TrainingStep

from sm_launch import names
from sm_launch.aws import s3
from sm_launch.bundle import packing
from sm_launch.bundle.selection import data_files
from sm_launch.catalog import images
from sm_launch.catalog.endpoint_sizes import EndpointSize, Weights, endpoint_size
from sm_launch.console import Console
from sm_launch.entry_points.shared.arguments import SCRIPT_KEY, mirror
from sm_launch.entry_points.shared.folders import TENSORBOARD_VARIABLE
from sm_launch.errors import refusal
from sm_launch.estimators.fit_checks import EstimatorCheck, refuse_leaks, refuse_leaks_of_model
from sm_launch.estimators.private_names import step_being_defined
from sm_launch.estimators.sdk import hub_cache, image_uri, versions
from sm_launch.estimators.sdk_call import runners
from sm_launch.plan import MODEL_CHANNEL, TRAINER, Plan
from sm_launch.planning.survey import Network, is_place
from sm_launch.planning.workload import planned_weights
from sm_launch.spec import local_path, make_spec

if TYPE_CHECKING:
    from sm_launch.rehearsing.stages import Outcome


class Staging:
    """The folder in which an estimator's bundle is laid out for the SDK to pack."""

    def __init__(self) -> None:
        self.folder = tempfile.mkdtemp(prefix="sm-launch-bundle-")
        self._holds: dict[str, object] = {}
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)

    def __deepcopy__(self, _: object) -> Staging:
        """Copies of an estimator share the folder, so they must share what is known of it."""
        return self

    def update(self, contents: packing.Bundle) -> None:
        wanted = {name: _identity(content) for name, content in contents.items()}
        if wanted != self._holds or not all(os.path.exists(os.path.join(self.folder, name)) for name in wanted):
            self._holds = {}
            packing.stage(contents, Path(self.folder))
            self._holds = wanted


class _Launched(Framework):
    """What both estimators share. One from ``attach`` or ``best_estimator`` has no plan, and can still deploy."""

    _plan: Plan | None = None
    _staging: Staging | None = None
    _check: EstimatorCheck | None = None
    # The checkpoint location that was chosen for the latest job, if the user gave none.
    _chosen_checkpoints: object = None
    # The volume's size, if it was chosen for the job and not by the user.
    _chosen_volume: int | None = None
    # The SDK's estimators have no keyword for MaxPendingTimeInSeconds.
    max_pending: object = None
    volume_size: object
    # The folder for the uploads of the submission that is being made.
    _upload_folder: str | None = None
    # What set_hyperparameters has been given.
    _later_options: Mapping[str, object] = {}
    checkpoint_s3_uri: object
    model_uri: object
    _hyperparameters: dict[str, object]
    environment: dict[str, object] | None
    tensorboard_output_config: TensorBoardOutputConfig | None

    def fit(
        self,
        inputs: object = None,
        wait: bool = True,
        logs: str = "All",
        job_name: str | None = None,
        *,
        rehearse: bool = False,
        **rest: object,
    ) -> object:
        """As the SDK's, but the job's ``data`` is the default for ``inputs``, and local paths are uploaded.

        The job is checked first, with these inputs. Raises ``JobError`` if it could not run.
        With ``rehearse``, nothing is submitted, and the method of that name is called instead.
        """
        if rehearse:
            return self.rehearse(inputs)
        job_name, plan = self._get_or_create_name(job_name), self._plan
        folder = s3.new_upload_folder()
        self._refuse_leaks()
        if not isinstance(inputs, list):
            channels = self._channels(inputs)
            if plan and self._check:
                # A pipeline's inputs need not exist before it runs.
                session = None if self._in_pipeline else self.sagemaker_session.boto_session
                plan = self._check.at_fit(self._as_now(plan), channels, self._deferred, self._network, session)
                if self.volume_size == self._chosen_volume and plan.sagemaker.volume_size:
                    self.volume_size = self._chosen_volume = plan.sagemaker.volume_size
            inputs = {name: self._in_s3(place, name, job_name, folder) for name, place in channels.items()} or None
        with self._for_one_job(plan, folder):
            if self._in_pipeline:
                # A pipeline hashes the folder, for its cache and the upload's place, before it prepares the job.
                self._stage()
            return super().fit(inputs, wait=wait, logs=logs, job_name=job_name, **rest)

    def rehearse(
        self,
        inputs: object = None,
        *,
        request: str | None = None,
        content_type: str | None = None,
        patience: float | None = None,
    ) -> Outcome:
        """Do as ``sm-launch rehearse`` does with the job that ``fit`` would submit. A failure raises ``JobError``."""
        from sm_launch.rehearsing import life
        from sm_launch.serving import predict_input

        if not (self._plan and self._check) or self._deferred or isinstance(inputs, list):
            fix = "Call make_estimator with plain values, and give the inputs by their channels' names."
            raise refusal("an attached job, a pipeline's parameters or a list of inputs cannot be rehearsed.", fix)
        console, started_by = Console(), runners(self.distribution)
        if "modelparallel" in started_by:
            message = "SageMaker's model parallel library needs GPUs and AWS's image, so it cannot be rehearsed."
            raise refusal(message, "Rehearse the rest of the job with an estimator that has no distribution.")
        if started_by:
            console.say(f"AWS's runner for {started_by[0]} is not here, so the rehearsal uses plain DDP.")
        channels = ({self.model_channel_name: self.model_uri} if self.model_uri else {}) | self._channels(inputs)
        spec = self._check.to_rehearse(self._as_now(self._plan), channels, self._changes(self._plan))
        outcome = life.rehearse(spec, console, predict_input.read(request, content_type) if request else None, patience)
        console.end_progress()
        console.say(outcome.describe())
        if failure := outcome.failure:
            raise refusal(f"the job would fail at the stage {failure.name}: {failure.detail}", f"See {outcome.log}")
        return outcome

    def set_hyperparameters(self, **values: object) -> None:
        """As the SDK's, but values reach the script as given. The SDK's would encode them twice."""
        known = {key: value for key, value in values.items() if not is_pipeline_variable(value)}
        if self._plan is None:
            self._hyperparameters.update(values)
            return
        if self._plan.task:
            _refuse_another_job(self._plan, values)
        script = str(known.pop(SCRIPT_KEY, self._plan.script))
        self._later_options = {**self._later_options, **known}
        options = make_spec({"hyperparameters": {**self._plan.options, **known}}).hyperparameters
        for key in [*self._plan.hyperparameters(), *values]:
            self._hyperparameters.pop(key, None)
        self._plan = self._plan.model_copy(update={"options": options, "script": script})
        variables = {key: value for key, value in values.items() if is_pipeline_variable(value)}
        self._hyperparameters = {**mirror({SCRIPT_KEY: script, **options}), **self._hyperparameters, **variables}
        self._stage()

    def training_image_uri(self, region: str | None = None) -> str:
        """As the SDK's, which lacks the newest images."""
        torch = getattr(self, "pytorch_version", None)
        image = images.Image(
            self.framework_version if torch else None, torch or self.framework_version, self.py_version
        )
        instance = self._get_instance_type()
        instance = str(getattr(instance, "default_value", instance))
        if not self.image_uri and images.name_outside_sdk(image, instance):
            return image_uri(image, region or self.sagemaker_session.boto_region_name, instance, "training")
        return super().training_image_uri(region)

    def deploy(
        self,
        initial_instance_count: int | None = None,
        instance_type: str | None = None,
        *args: object,
        **keywords: object,
    ) -> Predictor:
        """As the SDK's. With no arguments: one instance that holds the model, with a GPU if the job had one."""
        if not (keywords.get("serverless_inference_config") or keywords.get("inference_recommendation_id")):
            if len(self._network.subnets) == 1 and "vpc_config_override" not in keywords:
                message = "an endpoint needs subnets in two availability zones, and the job has only one."
                raise refusal(message, "Give vpc_config_override with another subnet of the same VPC.")
            size = self._endpoint_size(instance_type)
            instance_type, initial_instance_count = instance_type or size.instance, initial_instance_count or 1
            ours = {
                "model_data_download_timeout": size.download_seconds,
                "container_startup_health_check_timeout": size.startup_seconds,
                "volume_size": size.volume_gb,
                "inference_ami_version": size.ami,
            }
            own_env = keywords.get("env")
            keywords = {**ours, **keywords, "env": size.environment | (own_env if isinstance(own_env, dict) else {})}
        return super().deploy(initial_instance_count, instance_type, *args, **keywords)

    def create_model(
        self,
        model_server_workers: int | None = None,
        role: str | None = None,
        vpc_config_override: object = VPC_CONFIG_DEFAULT,
        entry_point: str | None = None,
        source_dir: str | None = None,
        dependencies: list[str] | None = None,
        skip_checks: Collection[str] = (),
        inference_ami_version: str | None = None,
        **keywords: Any,
    ) -> Model:
        """A model on a real inference image. The archive holds its handlers, so nothing is repacked."""
        skipped = [*skip_checks, *(self._plan.skip_checks if self._plan else ())]
        refuse_leaks_of_model(keywords.get("env") or {}, [source_dir or entry_point, *(dependencies or ())], skipped)
        image = self._serving_image()
        if image.transformers:
            model_class = HuggingFaceModel
            defaults: dict[str, object] = {"transformers_version": image.transformers, "pytorch_version": image.torch}
        else:
            model_class, defaults = sagemaker.pytorch.PyTorchModel, {"framework_version": image.torch}
            if self._plan and not self._plan.handlers:
                # Our handlers take JSON, which this predictor sends.
                defaults["predictor_cls"] = sagemaker.huggingface.HuggingFacePredictor
        defaults.update(
            model_data=keywords.get("model_data") or self.model_data,
            py_version=image.python,
            container_log_level=self.container_log_level,
            code_location=self.code_location,
            sagemaker_session=self.sagemaker_session,
            vpc_config=self.get_vpc_config(vpc_config_override),
        )
        program = {"SAGEMAKER_PROGRAM": "inference.py", "SAGEMAKER_SUBMIT_DIRECTORY": "/opt/ml/model/code"}
        keywords["env"] = {**program, **(keywords.get("env") or {})}
        keywords["name"] = self._get_or_create_name(keywords.get("name"))
        model = model_class(
            role=role or self.role,
            entry_point=entry_point,
            source_dir=source_dir,
            dependencies=dependencies,
            model_server_workers=model_server_workers,
            **{**defaults, **keywords},
        )
        if inference_ami_version:
            # An estimator's deploy hands this keyword to create_model, and only the model's deploy knows it.
            model.deploy = functools.partial(model.deploy, inference_ami_version=inference_ami_version)
        return model

    @property
    def _in_pipeline(self) -> bool:
        return isinstance(self.sagemaker_session, PipelineSession)

    def _channels(self, inputs: object) -> dict[str, object]:
        plan = self._plan
        channels: dict[str, object] = dict(plan.channels) if plan else {}
        task = plan.task if plan else None
        if task:
            # The starting model travels as model_uri, which tuners pass on too.
            channels.pop(MODEL_CHANNEL, None)
        if inputs is not None:
            given = inputs if isinstance(inputs, dict) else {"train" if task else "training": inputs}
            if plan and plan.uses_sample:
                del channels["train"]
            channels.update(given)
        if task and "train" not in channels:
            raise refusal("the built-in trainer reads the channel train.", "Call fit({'train': ...}).")
        return channels

    def _changes(self, plan: Plan) -> dict[str, object]:
        """The job keys in which a rehearsal differs from the job as it was made."""
        now = self.environment or {}
        variables = {
            name: now.get(name) for name in {*now, *plan.environment} if now.get(name) != plan.environment.get(name)
        }
        options = dict(self._later_options)
        if own := self.checkpoint_local_path:
            # A rehearsed host keeps only the usual folder when it is killed.
            variables["SM_LAUNCH_CHECKPOINT_DIR"] = None
            for key, value in plan.options.items():
                if isinstance(value, str) and PurePosixPath(value).is_relative_to(own):
                    options[key] = str("/opt/ml/checkpoints" / PurePosixPath(value).relative_to(own))
        return {"environment": variables, "hyperparameters": options}

    def _serving_image(self) -> images.Image:
        if self._plan and self._plan.task:
            return images.endpoint_image("huggingface", self._plan.transformers, is_trainer=True)
        version = None if self.image_uri else self.framework_version
        if self._plan and self._plan.required_transformers and self._framework_name == "huggingface":
            version = self._plan.required_transformers
        return images.endpoint_image(self._framework_name, version, self._hyperparameters.get(SCRIPT_KEY) == TRAINER)

    def _endpoint_size(self, instance: str | None) -> EndpointSize:
        plan, trained_on = self._plan, self.instance_type
        had_gpus = isinstance(trained_on, str) and bool(images.instance_named(trained_on).gpus)
        weights, image = planned_weights(plan) if plan else Weights(), self._serving_image()
        named = instance if instance and instance.startswith("ml.") else None
        return endpoint_size(weights, "as told" if plan and not plan.handlers else "unknown", image, had_gpus, named)

    @property
    def _network(self) -> Network:
        subnets = self.subnets if isinstance(self.subnets, list | tuple) else ()
        return Network(self.enable_network_isolation() is True, tuple(s for s in subnets if isinstance(s, str)))

    @property
    def _deferred(self) -> frozenset[str]:
        return frozenset(key for key, value in self._hyperparameters.items() if is_pipeline_variable(value))

    def _as_now(self, plan: Plan) -> Plan:
        """The plan with the attributes and the script as they are now, since users change them."""
        keys = "max_run", "keep_alive_period_in_seconds", "volume_size", "input_mode", "output_path"
        now: dict[str, object] = {key: value for key in keys if isinstance(value := getattr(self, key), str | int)}
        if self.volume_size == self._chosen_volume:
            now["volume_size"] = None
        changes: dict[str, object] = {"sagemaker": plan.sagemaker.model_copy(update=now)}
        changes["has_closed_network"] = self._network.is_closed
        if isinstance(self.instance_type, str) and isinstance(self.instance_count, int):
            changes.update(instance=self.instance_type, nodes=self.instance_count)
            if self.instance_type != plan.instance:
                changes["price"] = None
            if (self.instance_type, self.instance_count) != (plan.instance, plan.nodes):
                changes["fallbacks"] = ()
        plan = plan.model_copy(update=changes)
        return self._check.with_processes(plan, self._deferred) if self._check else plan

    @contextlib.contextmanager
    def _for_one_job(self, plan: Plan | None, upload_folder: str) -> Iterator[None]:
        """Settings for one ``fit``. A tuner's jobs have other data, and no synced logs."""
        before, self._upload_folder = (self._plan, self.environment), upload_folder
        if plan and plan.task:
            own = (self.environment or {}).get(TENSORBOARD_VARIABLE)
            if not self.tensorboard_output_config:
                root = self.output_path or self._root()
                self.tensorboard_output_config = TensorBoardOutputConfig(root, own or s3.TENSORBOARD_FOLDER)
            folder = self.tensorboard_output_config.container_local_output_path or s3.TENSORBOARD_FOLDER
            self._plan, self.environment = plan, {TENSORBOARD_VARIABLE: folder, **(self.environment or {})}
        try:
            yield
        finally:
            self._plan, self._upload_folder = before[0], None
            # A pipeline makes its request later.
            if not self._in_pipeline:
                self.environment = before[1]

    def _get_or_create_name(self, name: str | None = None) -> str:
        self._ensure_base_job_name()
        return name or names.stamped(self.base_job_name, names.new_stamp())

    def _prepare_for_training(self, job_name: str | None = None) -> None:
        """``fit``, tuners and pipelines all come through here."""
        job_name = self._get_or_create_name(job_name)
        self._refuse_leaks()
        if self._plan and self._check:
            self._check.of_source(self._plan)
        self._stage()
        if self._plan:
            self.environment = {**hub_cache(self._plan, self.environment or {}), **(self.environment or {})} or None
        if self._plan and self._plan.task and MODEL_CHANNEL in self._plan.channels and not self.model_uri:
            folder = self._upload_folder or s3.new_upload_folder()
            self.model_uri = self._in_s3(self._plan.channels[MODEL_CHANNEL], MODEL_CHANNEL, job_name, folder)
        is_chosen = self.checkpoint_s3_uri is None or self.checkpoint_s3_uri is self._chosen_checkpoints
        if self._plan and is_chosen:
            self.checkpoint_s3_uri = self._chosen_checkpoints = self._checkpoint_place(job_name)
        super()._prepare_for_training(job_name)

    def _checkpoint_place(self, job_name: str) -> str | PipelineVariable | None:
        place, step = s3.job_place(self._root(), job_name, "checkpoints"), step_being_defined()
        is_cached = isinstance(step, TrainingStep) and step.cache_config and step.cache_config.enable_caching
        if is_cached and not self.use_spot_instances:
            # The place is part of the cache's key, so with one the step would be trained and billed every time.
            return None
        # One execution must not resume from another's.
        return Join("/", [place, ExecutionVariables.PIPELINE_EXECUTION_ID]) if step or self._in_pipeline else place

    def _refuse_leaks(self) -> None:
        if self._plan and self._check:
            is_ours = self._staging and self.source_dir == self._staging.folder
            packed = [*(self.dependencies or ()), None if is_ours else self.source_dir]
            refuse_leaks(self._plan, self.environment, self.tags, packed)

    def _assign_s3_prefix(self, key_prefix: str = "") -> str:
        """Where the SDK puts the bundle. A pipeline's place is named for its content, and its cache relies on that."""
        prefix: str = super()._assign_s3_prefix(key_prefix)
        if not prefix.endswith("/source"):
            return prefix
        return f"{prefix.removesuffix('/source')}/{self._upload_folder or s3.new_upload_folder()}/source"

    def _stage(self) -> None:
        """Lay the bundle out anew, so that it has the edits since the estimator was made."""
        if self._plan and self._staging and self.source_dir == self._staging.folder:
            environment = {k: v for k, v in (self.environment or {}).items() if isinstance(v, str)}
            plan = self._as_now(self._plan).model_copy(update={"environment": environment})
            self._staging.update(packing.collect(plan))

    def _root(self) -> str:
        return self.output_path if isinstance(self.output_path, str) else s3.default_root(self.sagemaker_session)

    def _in_s3(self, place: object, channel: str, job_name: str, folder: str) -> object:
        if not isinstance(place, str | Path) or str(place).startswith("s3://"):
            return place
        files = data_files(local_path(str(place)))
        uri = s3.channel_uri(self._root(), job_name, folder, channel)
        s3.upload(self.sagemaker_session, files, uri, self.output_kms_key, f"uploading {channel}", Console())
        return uri


class HuggingFaceModel(sagemaker.huggingface.HuggingFaceModel):
    def serving_image_uri(
        self, region_name: str, instance_type: object = None, *args: object, **keywords: object
    ) -> str:
        """As the SDK's, which lacks the newest image. An endpoint without an instance type is serverless."""
        image = images.Image(self.framework_version, self.pytorch_version, self.py_version)
        instance = getattr(instance_type, "default_value", instance_type) or "ml.m5.xlarge"
        if images.name_outside_sdk(image, str(instance)):
            return image_uri(image, region_name, str(instance), "inference")
        return super().serving_image_uri(region_name, instance_type, *args, **keywords)


class HuggingFace(_Launched, sagemaker.huggingface.HuggingFace):
    @classmethod
    def _prepare_init_params_from_job_description(
        cls, job_details: object, model_channel_name: str | None = None
    ) -> dict[str, object]:
        """The SDK cannot read the versions back from the tags of its own current images, so they are looked up."""
        parameters = Framework._prepare_init_params_from_job_description(job_details, model_channel_name)
        tag = parameters["image_uri"].rpartition(":")[2]
        for image in images.TRAINING_IMAGES:
            if tag.startswith(f"{image.torch}-transformers{image.transformers}-"):
                parameters.update(versions(image))
        return {"py_version": "py3", **parameters}


class PyTorch(_Launched, sagemaker.pytorch.PyTorch):
    pass


def _identity(content: Path | bytes) -> object:
    if isinstance(content, bytes):
        return content
    found = content.stat()
    return content, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _refuse_another_job(plan: Plan, values: dict[str, object]) -> None:
    """The task decides the plan, and a model that is not on the hub travels as a channel."""
    task, model = values.get("task", plan.task), values.get("model", plan.options["model"])
    needs_channel = MODEL_CHANNEL in plan.channels or (isinstance(model, str | Path) and is_place(str(model)))
    key = "task" if task != plan.task else "model" if model != plan.options["model"] and needs_channel else None
    if key:
        raise refusal(f"this estimator's {key} cannot be changed.", f"Make another with make_estimator({key}=...).")
