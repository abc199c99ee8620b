"""The addresses of AWS's images, from the tables of the SDK that is installed."""

from __future__ import annotations

from typing import Any

from sm_launch.catalog.images import Image
from sm_launch.errors import refusal
from sm_launch.estimators.sdk import quiet, sdk_module


def inference_uri(image: Image, region: str, instance: str) -> str:
    return _uri(image, region, instance, "inference")


def training_uri(image: Image, region: str, instance: str) -> str:
    # As v2's estimator asks. The tables name the CUDA version of all but the oldest images.
    names_cuda = image.transformers and not image.xla_spawner
    return _uri(
        image,
        region,
        instance,
        "training",
        training_compiler_config=bool(image.xla_spawner),
        container_version="cu110-ubuntu18.04" if names_cuda else None,
    )


def versions(image: Image) -> dict[str, str]:
    """The keywords with which an estimator finds the image."""
    if image.transformers:
        return {"transformers_version": image.transformers, "pytorch_version": image.torch, "py_version": image.python}
    return {"framework_version": image.torch, "py_version": image.python}


def _uri(image: Image, region: str, instance: str, scope: str, **more: Any) -> str:
    retrieve = sdk_module("image_uris").retrieve
    version = image.transformers or image.torch
    if image.transformers:
        more["base_framework_version"] = f"pytorch{image.torch}"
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
