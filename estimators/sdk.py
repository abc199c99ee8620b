"""Importing the SageMaker SDK, which talks on standard output and may read its defaults from S3 as it loads."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.metadata
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from sm_launch.aws.configuration import DEFAULTS_FILES
from sm_launch.errors import refusal

# Where each major version keeps the modules that both have, and what makes its training jobs.
_MODULES = {
    "jobs": {2: "sagemaker.huggingface", 3: "sagemaker.train.model_trainer"},
    "session": {2: "sagemaker.session", 3: "sagemaker.core.helper.session_helper"},
    "utils": {2: "sagemaker.utils", 3: "sagemaker.core.common_utils"},
    "config": {2: "sagemaker.config", 3: "sagemaker.core.config.config"},
    "image_uris": {2: "sagemaker.image_uris", 3: "sagemaker.core.image_uris"},
}
# These parts of v3 would stay behind, and they share files with v2.
CHANGE_TO_V2 = "pip uninstall -y sagemaker-train sagemaker-serve sagemaker-mlops; pip install 'sagemaker>=2.257,<3'"


@functools.cache
def major_version() -> int:
    """2 or 3, without importing anything."""
    fix = "Install it with: pip install 'sagemaker>=2.257,<4'"
    try:
        version = importlib.metadata.version("sagemaker")
    except importlib.metadata.PackageNotFoundError:
        raise refusal("this needs the SageMaker SDK, which is not installed.", fix) from None
    if not version.startswith(("2.", "3.")):
        raise refusal(f"this needs version 2 or 3 of the SageMaker SDK, not {version}.", fix)
    return int(version[0])


def sdk_module(name: str) -> Any:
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


def require_v2() -> None:
    if major_version() != 2:
        raise refusal(
            "make_estimator needs v2 of the SageMaker SDK, and v3, which has no estimators, is installed.",
            f"Use train() or the command line, which work with v3, or change to v2: {CHANGE_TO_V2}",
        )
    import_sdk()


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


class _LaterCredentials:
    def __init__(self, find: Callable[[], Any]) -> None:
        self._find = find

    def get_deferred_property(self, name: str) -> Callable[[], Any]:
        return lambda: getattr(self._find(), name, None)

    def get_frozen_credentials(self) -> Any:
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

    find = Session.get_credentials
    Session.get_credentials = lambda session: _LaterCredentials(functools.partial(find, session))
    try:
        yield
    finally:
        Session.get_credentials = find
