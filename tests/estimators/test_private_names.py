"""A release of the SDK that lacks a name we rely on is refused with what to install."""

import re

import pytest
import sagemaker.estimator
import sagemaker.pytorch

from sm_launch import JobError, make_estimator
from sm_launch.estimators import classes, private_names
from tests.engines.environments import ENVIRONMENTS
from tests.support import ROLE, ROOT, write


def test_an_estimator_is_refused_if_a_hook_that_it_overrides_is_gone(tmp_path, monkeypatch):
    monkeypatch.delattr(sagemaker.estimator.EstimatorBase, "_assign_s3_prefix")
    with pytest.raises(JobError, match=r"needs sagemaker\.pytorch\.PyTorch\._assign_s3_prefix, .*tested.*pip install"):
        make_estimator(script=write(tmp_path / "train.py", ""), instance="ml.g5.xlarge", role=ROLE)


def test_a_private_module_that_is_gone_is_named():
    # v2 is installed here, and lacks this module of v3.
    with pytest.raises(JobError, match=r"needs sagemaker\.core\._studio\._append_project_tags"):
        private_names.with_project_tags([])


def test_every_protected_method_that_is_overridden_is_checked():
    ours = {name for each in classes.HuggingFace.__mro__[:2] for name in vars(each) if re.match("_[a-z]", name)}
    overridden = {name for name in ours if callable(getattr(sagemaker.pytorch.PyTorch, name, None))}
    assert overridden
    assert overridden <= set(private_names.ESTIMATOR_HOOKS)


def test_the_refusal_names_the_releases_that_are_tested():
    pins = [pin for environment in ENVIRONMENTS.values() for pin in environment.pins]
    pins += (ROOT / "constraints.txt").read_text().split()
    with pytest.raises(JobError) as refused:
        private_names.require("sagemaker", "gone")
    for pin in pins:
        if pin.startswith(("sagemaker==", "botocore==")):
            assert pin.partition("==")[2] in str(refused.value)
