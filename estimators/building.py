"""The estimator for a plan."""

from __future__ import annotations

import importlib
from typing import Any

from sm_launch import names
from sm_launch.errors import refusal
from sm_launch.estimators.classes import HuggingFace, PyTorch
from sm_launch.estimators.image_uris import versions
from sm_launch.estimators.staging import Staging
from sm_launch.plan import Plan


def build(plan: Plan, session: Any, named: bool, **passed: Any) -> HuggingFace | PyTorch:
    """``passed`` are the SDK's own keywords, and outrank ours."""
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
    elif passed.get("compiler_config"):
        raise refusal("compiler_config was given for a job without the compiler.", "Add smtc=True.")
    if plan.smddp:
        keywords["distribution"] = {"smdistributed": {"dataparallel": {"enabled": True}}}
    staging = None if "source_dir" in passed else Staging()
    keywords.update({"source_dir": staging and staging.folder, **passed})
    keywords["hyperparameters"] = {**plan.hyperparameters(), **passed.get("hyperparameters", {})}
    synced = (
        {"SM_LAUNCH_CHECKPOINT_DIR": passed["checkpoint_local_path"]} if passed.get("checkpoint_local_path") else {}
    )
    keywords["environment"] = {**synced, **plan.environment, **passed.get("environment", {})} or None
    estimator = (HuggingFace if image.transformers else PyTorch)(**keywords)
    estimator._plan, estimator._staging = plan, staging
    estimator._stage()
    return estimator
