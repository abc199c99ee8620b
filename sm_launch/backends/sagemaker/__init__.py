"""A training job on SageMaker."""
