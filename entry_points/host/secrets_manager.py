"""Giving a job the variables that it named with ``--secret``."""

from __future__ import annotations

import json
import os

from ..manifest import Manifest
from ..shared.failure_reasons import LaunchError
from ..shared.secret_values import SECRETS_VARIABLE, own_mask


def set_secrets(manifest: Manifest, from_shell: bool) -> None:
    """Put the secrets in this process's environment, which the workers inherit, and have them masked from now on."""
    os.environ[SECRETS_VARIABLE] = " ".join(manifest.secrets)
    for name, secret_id in manifest.secrets.items():
        if not from_shell:
            os.environ[name] = _variable(name, secret_id, _fetch(name, secret_id, manifest.region))
        elif not os.environ.get(name):
            raise LaunchError(f"The secret {name} did not reach this host. Export it, and resume the run.")
    own_mask.cache_clear()


def region_in(secret_id: str) -> str | None:
    return secret_id.split(":")[3] if secret_id.startswith("arn:") else None


def _fetch(name: str, secret_id: str, job_region: str | None) -> str | None:
    what = f"The secret {secret_id}, for {name},"
    try:
        import boto3
        from botocore import config, exceptions
    except ImportError:
        raise LaunchError(f"{what} cannot be read without boto3. Add it to the image or requirements.txt.") from None
    region = region_in(secret_id) or job_region or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if not region:
        raise LaunchError(f"{what} cannot be looked up, since this host has no region. Give the secret's ARN.")
    # With botocore's own timeouts, a VPC without a way out would hold the instances for five minutes.
    patience = config.Config(connect_timeout=5, read_timeout=20, retries={"mode": "standard", "max_attempts": 4})
    try:
        client = boto3.Session().client("secretsmanager", region_name=region, config=patience)
        return client.get_secret_value(SecretId=secret_id).get("SecretString")
    except exceptions.ClientError as error:
        raise LaunchError(f"{what} {_refused(error.response.get('Error', {}), region)}") from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError):
        raise LaunchError(
            f"{what} cannot be read: Secrets Manager in {region} did not answer. "
            "A job in a VPC needs an endpoint for it or a NAT gateway, and one with network isolation cannot reach it."
        ) from None
    except exceptions.BotoCoreError as error:
        raise LaunchError(f"{what} cannot be read: {error}. A job with network isolation has no credentials.") from None


def _refused(error: dict[str, str], region: str) -> str:
    code, said = error.get("Code", ""), error.get("Message", "").rstrip(".")
    if code == "ResourceNotFoundException":
        return f"was not found in {region}. Create it there, or give the ARN of one in another region."
    if code.startswith("AccessDenied") or code == "DecryptionFailure":
        return (
            "was denied to the execution role. Allow the role secretsmanager:GetSecretValue on it, and kms:Decrypt "
            f"if it has a key of your own. AWS said: {said}."
        )
    return f"cannot be read in {region}: {code}: {said}."


def _variable(name: str, secret_id: str, value: str | None) -> str:
    if value is None or "\0" in value:
        raise LaunchError(
            f"The secret {secret_id} is binary, which the variable {name} cannot hold. Store it with --secret-string."
        )
    try:
        fields = json.loads(value)
    except ValueError:
        return value
    # AWS's console stores key/value pairs by default.
    return fields[name] if isinstance(fields, dict) and isinstance(fields.get(name), str) else value
