"""``make_estimator``: job keywords and the SDK's own keywords in, an estimator out."""

from __future__ import annotations

import copy
import importlib
import inspect
from typing import TYPE_CHECKING, Any

from sm_launch import names
from sm_launch.catalog import images
from sm_launch.config.layers import combine
from sm_launch.console import Console
from sm_launch.errors import Finding, refusal, suggestion
from sm_launch.estimators import sdk_call
from sm_launch.estimators.fit_checks import EstimatorCheck
from sm_launch.estimators.sdk import SMDDP, image_uri, require_v2, versions
from sm_launch.forecasts.choosing import AUTO, with_instance
from sm_launch.plan import Plan
from sm_launch.planning import builtin_trainer, repositories
from sm_launch.planning.draft import draft
from sm_launch.spec import JobSpec
from sm_launch.traits import SUBMITTED_TO

if TYPE_CHECKING:
    from sagemaker.estimator import Framework

    from sm_launch.estimators.session import Session

# The SDK's names for job keys.
_ALIASES = {
    "entry_point": "script",
    "instance_type": "instance",
    "instance_count": "nodes",
    "use_spot_instances": "spot",
    "image_uri": "image",
    "framework_version": "pytorch_version",
}
# SDK v2 still honours these names of v1's.
_AFTER_TRAIN = "instance_count instance_type max_run use_spot_instances max_wait volume_size volume_kms_key".split()
_RENAMED = {"image_name": "image_uri"} | {f"train_{name}": name for name in _AFTER_TRAIN}


def make_estimator(spec: JobSpec | None = None, /, **keywords: object) -> Framework:
    """A ``HuggingFace`` or ``PyTorch`` estimator that trains through sm-launch's launchers.

    Keywords are job keys, which outrank ``spec``, or the SDK estimator's own, which are passed on.
    A call with ``entry_point`` means what it means to the SDK. Raises ``JobError`` for a job that could not run.
    """
    require_v2()
    from sagemaker.workflow import is_pipeline_variable

    from sm_launch.estimators.classes import HuggingFace, PyTorch
    from sm_launch.estimators.session import make_session

    keywords = {_RENAMED.get(key, key): value for key, value in keywords.items()}
    job: dict[str, object] = {}
    passed: dict[str, Any] = {}
    sdk_keywords = _sdk_keywords(HuggingFace, PyTorch)
    sdk_names = {ours: theirs for theirs, ours in _ALIASES.items()}
    for key, value in keywords.items():
        job_key = _ALIASES.get(key, key)
        if job_key in job:
            raise refusal(f"{sdk_names[job_key]} and {job_key} are the same setting.", "Give one of them.")
        if job_key not in JobSpec.model_fields and key not in sdk_keywords:
            fix = suggestion(key, [*JobSpec.model_fields, *sdk_keywords], "A script's options go in hyperparameters.")
            if "entry_point" not in keywords:
                raise refusal(f"neither sm-launch nor the SDK has a keyword {key}.", fix)
            Console().say(str(Finding("warning", f"the keyword {key} is unknown, and is dropped as by the SDK.", fix)))
        elif job_key not in JobSpec.model_fields:
            passed[key] = value
        elif is_pipeline_variable(value):
            # The plan is made for a parameter's default; the pipeline fills in the real value.
            passed[sdk_names.get(job_key, job_key)] = value
            job[job_key] = getattr(value, "default_value", None)
        elif job_key in ("hyperparameters", "environment") and isinstance(value, dict):
            passed[job_key] = {name: each for name, each in value.items() if is_pipeline_variable(each)}
            job[job_key] = {name: each for name, each in value.items() if name not in passed[job_key]}
        else:
            job[job_key] = value

    session = passed.pop("sagemaker_session", None)
    if session is not None:
        job["region"] = session.boto_region_name
    chosen = spec.model_fields_set if spec else ()
    implied = {key: value for key, value in sdk_call.implied_keys(keywords).items() if key not in chosen}
    spec = builtin_trainer.settle(combine(spec, {**implied, **job, "backend": SUBMITTED_TO}))
    if "source_dir" in passed:
        raise refusal("source_dir cannot be a pipeline's parameter, since our launcher is added to it.", "Name it.")
    if session is not None and spec.source_dir and spec.source_dir.startswith("s3://"):
        # The session may have other credentials than the shell.
        spec = combine(spec, {"source_dir": repositories.download(spec.source_dir, session.s3_client)})
    if (spec.instance or "").lower() == AUTO:
        if passed.keys() & {"instance_type", "instance_count"} or not (spec.script or any(spec.data.values())):
            message = "auto chooses the instance now, for the job's data and with no pipeline's parameter for its size."
            raise refusal(message, "Give make_estimator data={'train': ...} and plain values, or name a type.")
        # The choice would ask AWS with the shell's credentials, which a session of the user's replaces.
        spec = with_instance(spec, Console(), "start" if session is None else "dry-run")
    if not spec.script:
        # Data usually comes only with fit, and must not get the default job's few steps.
        spec = combine(spec, {"task": spec.task or builtin_trainer.DEFAULT_TASK})
        if "task" in passed or "task" in passed.get("hyperparameters", {}):
            raise refusal("the task cannot be a pipeline's parameter.", "Make one estimator for each task.")
    if spec.budget and passed.keys() & {"instance_type", "instance_count", "max_run", "keep_alive_period_in_seconds"}:
        message = "a budget cannot be kept where a pipeline's parameter sets the instances or their time."
        raise refusal(message, "Give plain values, or max_run in place of budget.")
    if sdk_call.runners(passed.get("distribution")) in ([], ["torch_distributed"]):
        # Our launcher starts the same workers as torchrun, and can also keep their deadline.
        passed.pop("distribution", None)
    drafted, options = draft(spec, "start" if spec.budget else "dry-run"), job.get("hyperparameters")
    if "entry_point" in keywords and drafted.program and isinstance(options, dict):
        as_passed = combine(spec, {"hyperparameters": dict(sdk_call.toolkit_options(options, drafted.program))})
        if as_passed.hyperparameters != spec.hyperparameters:
            spec, drafted = as_passed, draft(as_passed, drafted.purpose)
    check = EstimatorCheck(spec)
    plan = check.when_made(drafted)
    if any(each.nodes != plan.nodes for each in plan.fallbacks):
        message = "v2 of the SDK cannot follow a job whose instance types need different numbers of hosts."
        raise refusal(message, "Name types with the same number of GPUs, or start it with sm_launch.train.")
    if plan.trials and passed.get("distribution"):
        raise refusal("trials are repeated by sm-launch's launcher, which distribution replaces.", "Drop one of them.")
    if "instance_type" in passed and "GPU_NUM_DEVICES" not in spec.environment:
        # Each execution may have another instance type, so the launcher has to count the GPUs.
        environment = {name: value for name, value in plan.environment.items() if name != "GPU_NUM_DEVICES"}
        plan = plan.model_copy(update={"environment": environment})
    estimator = build(plan, session or make_session(plan.region), named=spec.name is not None, **passed)
    estimator._check = check
    if not spec.volume_size and "volume_size" not in passed:
        estimator._chosen_volume = estimator.volume_size
    return estimator


def build(plan: Plan, session: Session, named: bool, **passed: Any) -> Framework:
    """The estimator for a plan. ``passed`` are the SDK's own keywords, and outrank ours."""
    from sm_launch.estimators.classes import HuggingFace, PyTorch, Staging

    image = plan.image
    assert image is not None
    if not (plan.role or "role" in passed):
        raise refusal("a job on SageMaker needs an execution role.", "Give --role (or role=), or set SAGEMAKER_ROLE.")
    keywords = {
        "entry_point": plan.entry_point,
        "role": plan.role,
        "instance_type": plan.instance,
        "instance_count": plan.nodes,
        "base_job_name": plan.name if named else names.unstamped(plan.name),
        "sagemaker_session": session,
        # Both slow a job down, and make the compiler compile again.
        "debugger_hook_config": False,
        "disable_profiler": not (passed.get("profiler_config") or passed.get("rules")),
        **versions(image),
        **plan.sagemaker.keywords(),
    }
    if passed.get("rules"):
        del keywords["debugger_hook_config"]
    if image.xla_spawner:
        keywords["compiler_config"] = importlib.import_module(f"sagemaker.{image.framework}").TrainingCompilerConfig()
    elif getattr(passed.pop("compiler_config", None), "enabled", False):
        raise refusal("compiler_config was given for a job without the compiler.", "Drop it, or smtc=False.")
    if plan.smddp:
        keywords["distribution"] = copy.deepcopy(SMDDP)
    staging = None if "source_dir" in passed else Staging()
    keywords.update({"source_dir": staging and staging.folder, **passed})
    keywords["hyperparameters"] = {**plan.hyperparameters(), **passed.get("hyperparameters", {})}
    environment = {**plan.environment, **passed.get("environment", {})}
    if passed.get("checkpoint_local_path"):
        environment.setdefault("SM_LAUNCH_CHECKPOINT_DIR", passed["checkpoint_local_path"])
    keywords["environment"] = environment or None
    max_pending = keywords.pop("max_pending", None)
    is_outside_sdk = not keywords.get("image_uri") and images.name_outside_sdk(image, str(plan.instance))
    if is_outside_sdk:
        # Only with an address does the SDK take versions that it does not know. The estimator then finds its own.
        keywords["image_uri"] = image_uri(image, session.boto_region_name, str(plan.instance), "training")
    estimator = (HuggingFace if image.transformers else PyTorch)(**keywords)
    estimator.max_pending = max_pending
    if is_outside_sdk:
        estimator.image_uri = None
    estimator._plan, estimator._staging = plan, staging
    estimator._stage()
    return estimator


def _sdk_keywords(*classes: type) -> set[str]:
    """The SDK takes any keyword and drops those that it does not know, so a typo would pass unseen."""
    constructors = (vars(ancestor).get("__init__") for each in classes for ancestor in each.__mro__)
    return {name for each in constructors if each for name in inspect.signature(each).parameters}
