"""Where a job's files are in S3, and putting local ones there."""

import posixpath
import re
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sm_launch.console import Console

# The folder that SageMaker syncs unless it is told another.
TENSORBOARD_FOLDER = "/opt/ml/output/tensorboard"


def default_root(session: Any) -> str:
    """The SDK's default ``output_path``."""
    return posixpath.join(f"s3://{session.default_bucket()}", (session.default_bucket_prefix or "").strip("/"), "")


def default_bucket(region: str, account: str) -> str:
    return f"sagemaker-{region}-{account}"


def default_owner(bucket: str, region: str) -> str | None:
    """The account whose default bucket has this name, if it is such a name."""
    match = re.fullmatch(default_bucket(region, r"(\d{12})"), bucket)
    return match[1] if match else None


def job_place(root: str, job_name: str, *parts: str) -> str:
    return posixpath.join(root, job_name, *parts)


def new_upload_folder() -> str:
    """Each submission has its own folder, because SageMaker only says after the upload whether the name is free."""
    return f"upload-{secrets.token_hex(6)}"


def bundle_uri(root: str, job_name: str, folder: str) -> str:
    return job_place(root, job_name, folder, "source", "sourcedir.tar.gz")


def channel_uri(root: str, job_name: str, folder: str, channel: str) -> str:
    # Without its last slash, the prefix of `train` would take in `train2` too.
    return job_place(root, job_name, folder, "input", channel, "")


def split_uri(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


def upload_arguments(kms_key: object, owner: str | None) -> dict[str, str]:
    """A default bucket's name can be guessed, so S3 is asked to check that nobody but ``owner`` has made it."""
    arguments = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": kms_key} if isinstance(kms_key, str) else {}
    return {**arguments, "ExpectedBucketOwner": owner} if owner else arguments


def upload(session: Any, files: Mapping[str, Path], prefix: str, kms_key: object, label: str, console: Console) -> None:
    """Put each file at ``prefix`` followed by its name, with a progress bar."""
    # boto3 is slow to import, and most users of this module only handle URIs.
    from boto3.s3.transfer import ProgressCallbackInvoker, TransferConfig, create_transfer_manager

    bucket, key = split_uri(prefix)
    extra = upload_arguments(kms_key, default_owner(bucket, session.boto_region_name))
    size = sum(path.stat().st_size for path in files.values())
    config = TransferConfig(preferred_transfer_client="classic")
    with console.transfer(label, size) as advance, create_transfer_manager(session.s3_client, config) as manager:
        progress = [ProgressCallbackInvoker(advance)]
        started = [manager.upload(str(path), bucket, key + name, dict(extra), progress) for name, path in files.items()]
        for transfer in started:
            transfer.result()
