"""Checks of a job against AWS's limits and the user's account."""
