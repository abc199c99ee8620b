"""Tokens and keys in a job's settings, which a console or a list of processes would show, and the job's secrets."""

import re
from collections.abc import Callable, Iterator

from sm_launch.entry_points.data.charsets import decode
from sm_launch.entry_points.shared.arguments import pieces_of
from sm_launch.errors import Finding
from sm_launch.plan import Plan
from sm_launch.planning.draft import Draft
from sm_launch.redaction import secrets_in

_INSIST = "--skip-check secrets"
_FOR_PIP = f"pip runs before --secret is read, so put the package in the source folder, or insist with {_INSIST}."


def findings(job: Draft) -> Iterator[Finding]:
    needed_by_pip = _needed_by_pip(job)
    yield from of_settings(job.plan, job.where, job.deferred, needed_by_pip)
    if job.plan.instance:
        for name in sorted(needed_by_pip.intersection(job.plan.secrets)):
            yield Finding(
                "error",
                f"pip needs the secret {name}{job.where(f'secrets.{name}')}, and on SageMaker it installs "
                "requirements.txt before the job can read any secret.",
                f"Put the package in the source folder or an image, or give --env {name}=... {_INSIST}.",
                "secrets",
            )


def of_settings(
    plan: Plan,
    where: Callable[[str], str] = lambda key: "",
    deferred: frozenset[str] = frozenset(),
    needed_by_pip: frozenset[str] = frozenset(),
) -> Iterator[Finding]:
    # A command line also has words that are no option's value, such as Hydra's KEY=VALUE.
    typed = [(key or "arguments", words) for key, words in pieces_of(plan.as_typed)]
    for key, value in [*plan.options.items(), *typed]:
        secret = next(secrets_in(key, value), None)
        if secret and key not in deferred:
            name = _variable(key, secret)
            use = f"Read it from the variable {name} instead."
            if secret == value and not plan.script.endswith(".sh"):
                use = f"Give {key} the value '${name}', which reaches the script as the secret itself."
            yield Finding(
                "error",
                f"the hyperparameter {key} holds a token, key or password{where(f'hyperparameters.{key}')}, "
                f"which {plan.traits.arguments_shown_in} and the logs would show.",
                f"{use} {_how_to_give(name, plan)}",
                "secrets",
            )
    for tag in plan.sagemaker.tags:
        if any(secrets_in(tag["Key"], tag["Value"])):
            message = f"the tag {tag['Key']} holds a token, key or password{where('tags.' + tag['Key'])}."
            yield Finding("error", message, "Drop it: tags are shown in the console and on the bill.", "secrets")
    if plan.instance:
        yield from _of_environment(plan, where, needed_by_pip)


def _of_environment(plan: Plan, where: Callable[[str], str], needed_by_pip: frozenset[str]) -> Iterator[Finding]:
    for name, value in plan.environment.items():
        if not any(secrets_in(name, value)):
            continue
        message = f"the variable {name} holds a token, key or password{where(f'environment.{name}')}"
        fix = _FOR_PIP if name in needed_by_pip else f"{_how_to_give(name, plan)} To send it as it is, add {_INSIST}."
        if not plan.traits.is_rehearsal:
            yield Finding("error", f"{message}, which anyone who may describe the job could read.", fix, "secrets")
        else:
            yield Finding("warning", f"{message}. A rehearsal takes it, and a submission will not.", fix, "secrets")


def _needed_by_pip(job: Draft) -> frozenset[str]:
    content = job.contents.get("requirements.txt")
    if content is None:
        return frozenset()
    text, _ = decode(content if isinstance(content, bytes) else content.read_bytes())
    filled_in = re.findall(r"\$\{([A-Z0-9_]+)\}", re.sub(r"(?m)(^|\s)#.*", "", text))
    settings = [name for name in (*job.plan.environment, *job.plan.secrets) if name.startswith("PIP_")]
    return frozenset([*filled_in, *settings])


def _how_to_give(name: str, plan: Plan) -> str:
    secret_id = f"sm-launch/{name}"
    if not plan.instance:
        return f"Export that, and give --secret {name}={secret_id}."
    return (
        f"Store it once, with `{storing_command(name, secret_id, plan.region)}`, and give --secret {name}={secret_id}, "
        f"or in Python secrets={{'{name}': '{secret_id}'}}."
    )


def storing_command(name: str, secret_id: str, region: str | None) -> str:
    place = f" --region {region}" if region else ""
    return f'aws secretsmanager create-secret{place} --name {secret_id} --secret-string "${name}"'


def _variable(key: str, secret: str) -> str:
    if secret.startswith("hf_") or key in ("hub_token", "use_auth_token"):
        return "HF_TOKEN"
    return re.sub(r"\W", "_", key, flags=re.ASCII).upper()
