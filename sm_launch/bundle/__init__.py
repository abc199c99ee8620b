"""Choosing a job's files, packing and unpacking them."""
