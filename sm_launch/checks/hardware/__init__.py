"""Checks of a job against its instance's GPUs and storage."""
