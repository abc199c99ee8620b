"""Everything that relies on the inner workings of the SageMaker SDK or botocore, where they offer no public way.

A release may take any of it away, so each name is checked before it is used.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from sm_launch.errors import refusal
from sm_launch.estimators.preferences import with_preferences

if TYPE_CHECKING:
    from botocore.credentials import Credentials, ReadOnlyCredentials
    from sagemaker.train.model_trainer import ModelTrainer
    from sagemaker.workflow.steps import Step

_INSTALL_TESTED = (
    "It is tested with sagemaker 2.257.7, 3.15.0 and 3.27.0, and botocore 1.45.8. For v3, run `pip install "
    "sagemaker==3.27.0 sagemaker-core==2.27.0 sagemaker-train==1.27.0`, and for v2, `pip install sagemaker==2.257.7`."
)
# The protected members of v2's estimators that ours override or use. An override of one that is gone would never run.
ESTIMATOR_HOOKS = (
    "_assign_s3_prefix",
    "_ensure_base_job_name",
    "_framework_name",
    "_get_instance_type",
    "_get_or_create_name",
    "_prepare_for_training",
    "_prepare_init_params_from_job_description",
)
# The SDK's defaults, as text, that are known to match its schema.
valid_defaults: set[str] = set()


def require(module: str, path: str) -> Any:
    """What the module has at this dotted path. Raises ``JobError`` if the installed release lacks it."""
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        raise refusal(f"sm-launch needs {module}.{path}, which the installed release lacks.", _INSTALL_TESTED) from None


def require_estimator_hooks() -> None:
    for name in ESTIMATOR_HOOKS:
        require("sagemaker.pytorch", f"PyTorch.{name}")


@functools.cache
def extend_job_config() -> None:
    """Have v2 send what it has no keyword for. ``fit``, tuners and pipelines all read an estimator here."""
    load = require("sagemaker.job", "_Job._load_config")

    def load_with_ours(inputs: object, estimator: object, *args: object, **keywords: object) -> object:
        config = load(inputs, estimator, *args, **keywords)
        if seconds := getattr(estimator, "max_pending", None):
            config["stop_condition"]["MaxPendingTimeInSeconds"] = seconds
        if plan := getattr(estimator, "_plan", None):
            config["resource_config"] = with_preferences(config["resource_config"], plan)
        return config

    require("sagemaker.job", "_Job")._load_config = staticmethod(load_with_ours)


def step_being_defined() -> Step | None:
    """A step of a v2 pipeline has its estimator make the request, and tells it nothing of itself."""
    from sagemaker.workflow.steps import Step

    require("sagemaker.workflow.steps", "TrainingStep.arguments")
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "arguments" and isinstance(frame.f_locals.get("self"), Step):
            return frame.f_locals["self"]
    return None


def request_of(trainer: ModelTrainer) -> dict[str, Any]:
    """v3's public ``train`` would send the request at once, through a client that the whole process may share."""
    return require("sagemaker.train.model_trainer", "ModelTrainer._create_training_job_args")(trainer, boto3=True)


def with_project_tags(tags: list[dict[str, str]]) -> list[dict[str, str]]:
    """Add the tags of the Studio project that the working directory is in, under v3."""
    return require("sagemaker.core._studio", "_append_project_tags")(tags)


def validate_defaults_once(major_version: int) -> None:
    """The SDK checks its defaults against their schema at each of a job's many look-ups, which adds up to seconds."""

    def validate_once(settings: dict[str, object]) -> None:
        if repr(settings) not in valid_defaults:
            validate(settings)
            valid_defaults.add(repr(settings))

    if major_version == 2:
        validate = require("sagemaker.utils", "validate_sagemaker_config")
        require("sagemaker", "utils").validate_sagemaker_config = validate_once
    else:
        module = "sagemaker.core.config.config_manager"
        validate = require(module, "SageMakerConfig.validate_sagemaker_config")
        require(module, "SageMakerConfig").validate_sagemaker_config = staticmethod(validate_once)


class _LaterCredentials:
    def __init__(self, find: Callable[[], Credentials | None]) -> None:
        self._find = find

    def get_deferred_property(self, name: str) -> Callable[[], object]:
        return lambda: getattr(self._find(), name, None)

    def get_frozen_credentials(self) -> ReadOnlyCredentials:
        from botocore.exceptions import NoCredentialsError

        if (found := self._find()) is None:
            raise NoCredentialsError
        return found.get_frozen_credentials()


@contextlib.contextmanager
def credentials_put_off() -> Iterator[None]:
    """Clients made meanwhile look for credentials only if they are called.

    The SDK makes some as it loads and for each estimator, and the search can end at EC2's metadata address.
    """
    from botocore.session import Session

    find = require("botocore.session", "Session.get_credentials")
    Session.get_credentials = lambda session: _LaterCredentials(functools.partial(find, session))
    try:
        yield
    finally:
        Session.get_credentials = find
