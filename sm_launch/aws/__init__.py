"""Clients for AWS, its errors in plain words, and S3."""
