"""Whether a job on SageMaker can get its pretrained model, and whether its Transformers can load it."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

from sm_launch.catalog import model_types
from sm_launch.catalog.model_shapes import config_of, read_config
from sm_launch.checks.options.transformers_release import release_of
from sm_launch.entry_points.hf.releases import release
from sm_launch.entry_points.shared.arguments import TRUE_WORDS
from sm_launch.entry_points.shared.tasks import TASKS
from sm_launch.errors import Finding
from sm_launch.planning.draft import Draft
from sm_launch.planning.named_model import NamedModel
from sm_launch.planning.survey import may_ask_aws

# These are known to be gated without asking the hub.
_GATED = ("meta-llama/", "google/gemma-2", "google/gemma-3", "google/gemma-7b")
_TOKENS = {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH"}
# With one of these, the job may get the model from somewhere else.
_OTHER_WAYS = {"HF_ENDPOINT", "HTTPS_PROXY", "ALL_PROXY"}
_CACHES = ("HF_HOME", "HF_HUB_CACHE", "TRANSFORMERS_CACHE")
_DOWNLOAD = "Download it with `hf download {} --local-dir model`, and give the job that folder or a copy in S3."
# Transformers 4 takes this rope_theta and this kind of scaling where it finds none.
_USUAL_ROPE = (10_000, "default")


def findings(job: Draft) -> Iterator[Finding]:
    if not (job.plan.instance and job.model):
        return
    yield from _of_release(job, job.model)
    if not _is_from_hub(job):
        return
    if job.model.name.lower().startswith(_GATED):
        yield from _without_token(job, job.model, "is gated")
    if job.network.is_isolated:
        yield unreachable(job, "the job has network isolation")
    elif job.plan.environment.get("HF_HUB_OFFLINE", "").lower() in TRUE_WORDS:
        yield unreachable(job, "the job sets HF_HUB_OFFLINE")
    elif needs_route(job) and not may_ask_aws(job.purpose, job.plan.traits):
        message = f"{job.model.name} comes from the hub, which a job in a VPC reaches only through a NAT gateway."
        yield Finding("warning", message, "`sm-launch check --online` reads the subnets' routes.", "hub")


def needs_route(job: Draft) -> bool:
    """Whether the job has to reach the hub from a VPC."""
    return _is_from_hub(job) and bool(job.network.subnets) and not job.network.is_isolated


def unreachable(job: Draft, cause: str, is_sure: bool = True) -> Finding:
    assert job.model
    message = f"{job.model.name} cannot be downloaded from the hub: {cause}."
    fix = _DOWNLOAD.format(job.model.name)
    return Finding("error" if is_sure and job.model.is_sure else "warning", message, fix, "hub")


def ask_hub(job: Draft) -> Draft:
    """The job with what the hub says of its model. No token is sent, so the answer is that of a job without one."""
    import requests

    from sm_launch.aws import probes

    model, plan = job.model, job.plan
    is_wanted = "hub" not in plan.skip_checks and os.environ.get("HF_HUB_OFFLINE", "").lower() not in TRUE_WORDS
    # The default models are open to all, and their shapes are known.
    if not (model and is_wanted and _is_from_hub(job)) or any(model.name == t.default_model for t in TASKS.values()):
        return job
    url = config_url(model.name)
    # This keeps requests from sending what ~/.netrc holds.
    (asked,) = probes.side_by_side([lambda: requests.get(url, timeout=probes.DEADLINE_SECONDS, auth=lambda r: r)])
    try:
        answer = asked.result(timeout=0)
        is_gated = answer.headers.get("X-Error-Code") == "GatedRepo"
        if is_gated or answer.status_code == 401:
            found = _without_token(job, model, "is gated" if is_gated else "is private or does not exist")
            return dataclasses.replace(job, plan=plan.adding(findings=found))
        answer.raise_for_status()
        config = answer.json()
    except Exception:
        return dataclasses.replace(job, plan=plan.adding(notes=["Not checked (hub): the hub gave no config.json."]))
    return dataclasses.replace(job, hub_config=config if isinstance(config, dict) else {})


def config_url(model: str) -> str:
    return f"{os.environ.get('HF_ENDPOINT', 'https://huggingface.co').rstrip('/')}/{model}/resolve/main/config.json"


def _is_from_hub(job: Draft) -> bool:
    """An image of the user's own may hold the model, and so may a cache that comes in a channel."""
    plan = job.plan
    has_cache = any(plan.environment.get(name, "").startswith("/opt/ml/") for name in _CACHES)
    has_other_way = has_cache or plan.sagemaker.image_uri or _OTHER_WAYS & {name.upper() for name in plan.environment}
    return bool(plan.instance and job.model and not job.model.place and not has_other_way)


def _without_token(job: Draft, model: NamedModel, state: str) -> Iterator[Finding]:
    if not _TOKENS & {*job.plan.secrets, *job.plan.environment}:
        message = f"{model.name}{job.where('model')} {state} on the hub, and the job has no token."
        fix = "Store a token that has access to it in Secrets Manager, and add --secret HF_TOKEN=SECRET_ID."
        yield Finding("error" if model.is_sure else "warning", message, fix, "hub")


def _of_release(job: Draft, model: NamedModel) -> Iterator[Finding]:
    config = job.hub_config or config_of(model.name, model.place)
    gets = release_of(job)
    kind = config.get("model_type")
    if not (gets.is_sure and gets.version in model_types.RELEASES and isinstance(kind, str)):
        return
    loading = model_types.releases_loading(kind)
    if gets.version not in loading:
        fault = f"is a {kind} model"
        # A script may bring the model's code, or use a head that the table does not cover.
        if not (loading or model.is_sure):
            return
    elif release(gets.version) < (5,) and (fault := _only_for_release_5(config, model.place)):
        loading = [each for each in loading if release(each) >= (5,)]
    else:
        return
    fix = "Choose another model, or use a script of your own with a newer Transformers in its requirements.txt."
    if loading:
        fix = f"Choose an image that has Transformers {loading[-1]}, as with --set transformers_version={loading[-1]}."
    message = f"{model.name} {fault}, which the job's Transformers {gets.version} cannot load."
    yield Finding("error" if model.is_sure else "warning", message, fix, "model")


def _only_for_release_5(config: dict[str, object], folder: str | None) -> str:
    """What Transformers 5 has saved in a form that 4 passes over in silence, or fails on."""
    rope = None if "rope_theta" in config else config.get("rope_parameters")
    if isinstance(rope, dict) and (rope.get("rope_theta"), rope.get("rope_type", "default")) != _USUAL_ROPE:
        return "was saved by Transformers 5 with rope_parameters"
    tokenizer = read_config(Path(folder, "tokenizer_config.json")) if folder else {}
    if isinstance(tokenizer.get("extra_special_tokens"), list):
        return "was saved by Transformers 5 with a list of extra_special_tokens"
    return ""
