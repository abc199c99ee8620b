"""What is the same under both versions of the SageMaker SDK: importing it, and finding AWS's images in its tables.

The SDK talks on standard output, and may read its defaults from S3 as it loads.
"""

import contextlib
import functools
import importlib
import importlib.metadata
import logging
import os
import sys
import warnings
from collections.abc import Collection, Iterator
from types import ModuleType

from sm_launch.aws.configuration import DEFAULTS_FILES
from sm_launch.catalog.images import INFERENCE_IMAGES, TRAINING_IMAGES, Image, Scope, name_outside_sdk
from sm_launch.errors import refusal
from sm_launch.estimators.private_names import credentials_put_off, extend_job_config, require_estimator_hooks
from sm_launch.plan import Plan

# Where each major version keeps the modules that both have, and what makes its training jobs.
_MODULES = {
    "jobs": {2: "sagemaker.huggingface", 3: "sagemaker.train.model_trainer"},
    "session": {2: "sagemaker.session", 3: "sagemaker.core.helper.session_helper"},
    "image_uris": {2: "sagemaker.image_uris", 3: "sagemaker.core.image_uris"},
}
# The value of `distribution` that turns on SMDDP.
SMDDP = {"smdistributed": {"dataparallel": {"enabled": True}}}
# These parts of v3 would stay behind, and they share files with v2.
CHANGE_TO_V2 = "pip uninstall -y sagemaker-train sagemaker-serve sagemaker-mlops; pip install 'sagemaker>=2.257,<2.258'"


@functools.cache
def major_version() -> int:
    """2 or 3, without importing anything."""
    fix = "Install it with: pip install 'sagemaker>=2.257,<3.28'"
    try:
        version = importlib.metadata.version("sagemaker")
    except importlib.metadata.PackageNotFoundError:
        raise refusal("this needs the SageMaker SDK, which is not installed.", fix) from None
    if not version.startswith(("2.", "3.")):
        raise refusal(f"this needs version 2 or 3 of the SageMaker SDK, not {version}.", fix)
    return int(version[0])


def sdk_module(name: str) -> ModuleType:
    """One of ``_MODULES``, from the SDK that is installed."""
    major = major_version()
    with quiet(), offline_defaults(), credentials_put_off():
        try:
            return importlib.import_module(_MODULES[name][major])
        except ImportError as error:
            fix = f"Mend it with: pip install --force-reinstall 'sagemaker=={major}.*'"
            raise refusal(f"version {major} of the SageMaker SDK does not load ({error}).", fix) from None


def import_sdk() -> None:
    sdk_module("jobs")
    if major_version() == 2:
        require_estimator_hooks()
        extend_job_config()


def require_v2() -> None:
    if major_version() != 2:
        raise refusal(
            "make_estimator needs v2 of the SageMaker SDK, and v3, which has no estimators, is installed.",
            f"Use train() or the command line, which work with v3, or change to v2: {CHANGE_TO_V2}",
        )
    import_sdk()


def image_uri(image: Image, region: str, instance: str, scope: Scope) -> str:
    if name := name_outside_sdk(image, instance):
        # It lies in the registry of the newest image of its kind that the SDK knows.
        table = TRAINING_IMAGES if scope == "training" else INFERENCE_IMAGES
        known = [each for each in table if each.framework == image.framework and not name_outside_sdk(each, instance)]
        return f"{image_uri(known[-1], region, instance, scope).partition('/')[0]}/{name}"
    retrieve = sdk_module("image_uris").retrieve
    more: dict[str, object] = {}
    if image.transformers:
        more["base_framework_version"] = f"pytorch{image.torch}"
    # These are as v2's estimator gives them. The tables name the CUDA version of all but the oldest images.
    if scope == "training" and image.xla_spawner:
        more["training_compiler_config"] = True
    elif scope == "training" and image.transformers:
        more["container_version"] = "cu110-ubuntu18.04"
    version = image.transformers or image.torch
    try:
        with quiet():
            return str(retrieve(image.framework, region, version, image.python, instance, image_scope=scope, **more))
    except ValueError as error:
        problem = str(error).split(". ")[0].rstrip(".")
    what = f"{scope} image with {image}"
    if problem.startswith("Unsupported region"):
        raise refusal(f"the SageMaker SDK knows no {what} in the region {region}.", "Choose a region that has it.")
    raise refusal(
        f"the SageMaker SDK knows no {what} for {instance} ({problem}).",
        "Choose another instance or version, or upgrade the SDK.",
    )


def versions(image: Image) -> dict[str, str]:
    """The keywords with which an estimator finds the image."""
    if image.transformers:
        return {"transformers_version": image.transformers, "pytorch_version": image.torch, "py_version": image.python}
    return {"framework_version": image.torch, "py_version": image.python}


def hub_cache(plan: Plan, variables: Collection[str]) -> dict[str, str]:
    """The variable that moves the hub's cache from the small system disk to /tmp, which is on the job's volume.

    No folder under /opt/ml will do, since those are uploaded. An image of the user's own may have a filled cache.
    """
    return {} if plan.sagemaker.image_uri or "XDG_CACHE_HOME" in variables else {"HF_HOME": "/tmp/huggingface"}


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hold back the SDK's log and warnings.

    Some of its modules turn on every library's log as they load, and earlier releases of v3 take over tracebacks too.
    """
    before = logging.root.manager.disable
    handlers, level, hook = logging.root.handlers[:], logging.root.level, sys.excepthook
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
        logging.root.handlers[:], sys.excepthook = handlers, hook
        logging.root.setLevel(level)


@contextlib.contextmanager
def offline_defaults() -> Iterator[None]:
    """Hide from the SDK any defaults file that is in S3."""
    remote = {name: os.environ.pop(name) for name in DEFAULTS_FILES if os.environ.get(name, "").startswith("s3://")}
    try:
        yield
    finally:
        os.environ.update(remote)
