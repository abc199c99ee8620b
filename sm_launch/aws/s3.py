"""Where a job's files are in S3, and putting local ones there."""

from __future__ import annotations

import posixpath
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


def job_place(root: str, job_name: str, *parts: str) -> str:
    return posixpath.join(root, job_name, *parts)


def new_upload_folder() -> str:
    """One submission's folder under its job's place. A name is not enough: SageMaker gives it out after the upload."""
    return f"upload-{secrets.token_hex(6)}"


def bundle_uri(root: str, job_name: str, folder: str) -> str:
    return job_place(root, job_name, folder, "source", "sourcedir.tar.gz")


def channel_uri(root: str, job_name: str, folder: str, channel: str) -> str:
    # Without its last slash, the prefix of `train` would take in `train2` too.
    return job_place(root, job_name, folder, "input", channel, "")


def split_uri(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


def upload(session: Any, files: Mapping[str, Path], prefix: str, kms_key: Any, label: str, console: Console) -> None:
    """Put each file at ``prefix`` followed by its name, with a progress bar."""
    # boto3 is slow to import, and most users of this module only handle URIs.
    from boto3.s3.transfer import ProgressCallbackInvoker, TransferConfig, create_transfer_manager

    bucket, key = split_uri(prefix)
    extra = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": kms_key} if isinstance(kms_key, str) else {}
    # A default bucket's name can be guessed, so someone else could have made it.
    owner = session._get_account_id_if_default_bucket(bucket)
    if owner:
        extra["ExpectedBucketOwner"] = owner
    size = sum(path.stat().st_size for path in files.values())
    config = TransferConfig(preferred_transfer_client="classic")
    with console.transfer(label, size) as advance, create_transfer_manager(session.s3_client, config) as manager:
        progress = [ProgressCallbackInvoker(advance)]
        for transfer in [
            manager.upload(str(p), bucket, key + name, dict(extra), progress) for name, p in files.items()
        ]:
            transfer.result()
