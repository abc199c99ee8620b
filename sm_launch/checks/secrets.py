"""Tokens and keys given as options, which a console or a list of processes would show."""

from __future__ import annotations

import re
from collections.abc import Iterator

from sm_launch.checks.job import Job
from sm_launch.errors import Finding
from sm_launch.redaction import hide_secrets, secrets_in


def findings(job: Job) -> Iterator[Finding]:
    viewer = "each node's list of processes" if job.plan.slurm else "SageMaker's console"
    for key, value in job.plan.options.items():
        secret = next(secrets_in(key, value), None)
        if secret and key not in job.deferred:
            name = _variable(key, secret)
            yield Finding(
                "error",
                f"the hyperparameter {key} holds a token, key or password{job.where(f'hyperparameters.{key}')}, "
                f"which {viewer} and the logs would show.",
                f"Give it as --env {name}=... instead, and read it from the environment.",
                "secrets",
            )


def _variable(key: str, secret: str) -> str:
    """A name under which the value stays hidden."""
    if secret.startswith("hf_") or key in ("hub_token", "use_auth_token"):
        return "HF_TOKEN"
    name = re.sub(r"\W", "_", key, flags=re.ASCII).upper()
    return name if hide_secrets({name: secret})[name] != secret else f"{name}_SECRET"
