"""The user's AWS settings and the description of SageMaker's API, read from this machine alone."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING

from platformdirs import site_config_dir, user_config_dir
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from sm_launch.errors import refusal

if TYPE_CHECKING:
    from botocore.model import ServiceModel

# Where SageMaker's defaults files are: the user's outranks the administrator's.
DEFAULTS_FILES = {
    "SAGEMAKER_USER_CONFIG_OVERRIDE": user_config_dir("sagemaker"),
    "SAGEMAKER_ADMIN_CONFIG_OVERRIDE": site_config_dir("sagemaker"),
}


def configured_role() -> str | None:
    role = os.environ.get("SAGEMAKER_ROLE") or job_default("RoleArn")
    return str(role) if role else None


def job_default(*keys: str) -> object:
    """What the defaults files on this machine set at these keys of their section TrainingJob, or None."""
    for variable, usual_folder in DEFAULTS_FILES.items():
        path = Path(os.environ.get(variable) or usual_folder)
        path = path / "config.yaml" if path.is_dir() else path
        if path.is_file():
            try:
                setting = YAML(typ="safe").load(path)
            except (OSError, YAMLError) as error:
                raise refusal(f"SageMaker's defaults file {path} cannot be read: {error}.", "Mend it.") from None
            for key in ("SageMaker", "TrainingJob", *keys):
                setting = setting.get(key) if isinstance(setting, dict) else None
            if setting is not None:
                return setting
    return None


def configured_region() -> str | None:
    """Also refuses a profile that does not exist, on which every AWS client would fail."""
    import botocore.session
    from botocore.exceptions import BotoCoreError

    try:
        session = botocore.session.Session()
        session.get_scoped_config()
        return os.environ.get("AWS_REGION") or session.get_config_variable("region") or None
    except BotoCoreError as error:
        raise refusal(
            f"the AWS configuration cannot be read: {error}.", "Check AWS_PROFILE and ~/.aws/config."
        ) from None


@functools.cache
def sagemaker_api() -> ServiceModel:
    from botocore.loaders import create_loader
    from botocore.model import ServiceModel

    return ServiceModel(create_loader().load_service_model("sagemaker", "service-2"))
