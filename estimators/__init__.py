"""Real SageMaker estimators for a job. This is the only package that imports the SDK, and only when asked to."""

from sm_launch.estimators.factory import make_estimator

__all__ = ["make_estimator"]
