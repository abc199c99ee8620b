"""Importing the SageMaker SDK, which talks on standard output and may read its defaults from S3 as it loads."""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import warnings
from collections.abc import Iterator

from sm_launch.aws_config import DEFAULTS_FILES
from sm_launch.errors import refusal


def import_sdk() -> None:
    with quiet(), offline_defaults():
        try:
            importlib.import_module("sagemaker.huggingface")
        except ImportError as error:
            fix = "Install it with: pip install 'sagemaker>=2.257,<3'"
            raise refusal(f"this needs version 2 of the SageMaker SDK ({error}).", fix) from None


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hold back the SDK's log and warnings."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


@contextlib.contextmanager
def offline_defaults() -> Iterator[None]:
    """Hide from the SDK any defaults file that is in S3."""
    remote = {name: os.environ.pop(name) for name in DEFAULTS_FILES if os.environ.get(name, "").startswith("s3://")}
    try:
        yield
    finally:
        os.environ.update(remote)
