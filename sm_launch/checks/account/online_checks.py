"""The checks that need AWS. One that is denied or gets no answer is skipped, with a note."""

import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import boto3
from botocore.client import BaseClient
from botocore.exceptions import ClientError

from sm_launch import names
from sm_launch.aws import probes
from sm_launch.aws.clients import code
from sm_launch.aws.s3 import split_uri
from sm_launch.catalog.prices import DEFAULT_REGION
from sm_launch.checks import pretrained_model
from sm_launch.checks.account import buckets, quotas
from sm_launch.checks.hardware import storage
from sm_launch.checks.leaks import exposed_secrets
from sm_launch.entry_points.host.secrets_manager import region_in
from sm_launch.entry_points.shared.instances import INSTANCES
from sm_launch.errors import Finding
from sm_launch.plan import MODEL_CHANNEL
from sm_launch.planning.draft import Draft

# SageMaker takes no more channels than this, and each one costs a thread here.
_MOST_CHANNELS = 20
_REGIONAL = ("quota", "name", "secrets", "bucket-region", "hub")
_ELSEWHERE = "the role is another account's"


@dataclass(frozen=True)
class Answers:
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    # A client with short timeouts, if S3 answered.
    s3: BaseClient | None = None
    bytes_in_s3: int = 0


class _Question(NamedTuple):
    checks: tuple[str, ...]
    services: tuple[str, ...]
    # It is called with a client for each service, and then the arguments.
    ask: Callable[..., list[Finding] | buckets.Contents]
    arguments: tuple[object, ...]


def ask(job: Draft, boto_session: boto3.Session | None = None) -> Answers:
    """Never raises: without these checks a job still meets SageMaker's own."""
    region = (boto_session.region_name if boto_session else None) or job.plan.region
    region = region if names.is_region(region or "") else None
    wanted = [question for question in _questions(job, region) if set(question.checks) - set(job.plan.skip_checks)]
    questions = [question for question in wanted if region or question.checks[0] not in _REGIONAL]
    skipped = [(question.checks, "no region is set") for question in wanted if question not in questions]
    clients: dict[str, BaseClient] = {}
    try:
        if questions:
            session = probes.signed_in(boto_session)
            services = {service for question in questions for service in question.services}
            # IAM and S3 answer for all regions from any one.
            asked_in = region or session.region_name or DEFAULT_REGION
            clients = {service: probes.client(session, service, asked_in) for service in services}
    except Exception as error:
        return Answers(notes=_notes(job, [(question.checks, probes.cause(error)) for question in wanted]))
    calls = (functools.partial(q.ask, *(clients[service] for service in q.services), *q.arguments) for q in questions)
    found: list[Finding] = []
    size, s3 = 0, None
    for question, future in zip(questions, probes.side_by_side(calls), strict=True):
        try:
            answer = future.result(timeout=0)
        except Exception as error:
            skipped.append((question.checks, probes.cause(error)))
            if "data" in question.checks and isinstance(error, ClientError):
                s3 = clients["s3"]
            continue
        if isinstance(answer, buckets.Contents):
            size, s3 = size + answer.size, clients["s3"]
            if not answer.is_whole:
                skipped.append((question.checks[1:], "there are too many files in S3 to list them all"))
            answer = answer.findings
        found += answer
    found += (finding for each in job.choices for finding in _of_volume(each, size))
    kept = tuple(finding for finding in found if finding.check not in job.plan.skip_checks)
    return Answers(kept, _notes(job, skipped), s3, size)


def _questions(job: Draft, region: str | None) -> Iterator[_Question]:
    plan = job.plan
    if role := names.ROLE.fullmatch(plan.role or ""):
        yield _Question(("role",), ("iam", "sts"), _of_role, (role, job.where("role")))
    for each in plan.choices:
        if each.instance and each.sagemaker.training_plan:
            yield _Question(("quota",), ("sagemaker",), quotas.of_training_plan, (each,))
        elif each.instance in INSTANCES:
            for name in quotas.quota_names(each):
                yield _Question(("quota",), ("service-quotas",), quotas.findings, (name, each.nodes))
    # A generated name ends in the time and a random part.
    if plan.instance and names.is_job_name(plan.name) and names.unstamped(plan.name) == plan.name:
        yield _Question(("name",), ("sagemaker",), _of_name, (plan.name, job.where("name")))
    if plan.instance:
        for name, secret_id in plan.secrets.items():
            arguments = name, secret_id, job.where(f"secrets.{name}")
            yield _Question(("secrets",), ("secretsmanager",), _of_secret, arguments)
    if pretrained_model.needs_route(job):
        yield _Question(("hub",), ("ec2",), _of_routes, (job,))
    places, needs_size = _places(job), storage.holds_copy(plan)
    checks = ("data", "volume") if needs_size else ("data",)
    for place in places:
        if place.is_input:
            yield _Question(checks, ("s3",), buckets.contents, (place, needs_size))
    if plan.instance:
        for place in {split_uri(place.uri)[0]: place for place in places}.values():
            yield _Question(("bucket-region",), ("s3",), buckets.of_region, (place, region))


def _places(job: Draft) -> list[buckets.Place]:
    places: list[buckets.Place] = []
    for name, uri in job.plan.channels.items():
        is_model = name == MODEL_CHANNEL and job.plan.task
        what = f"the model{job.where('model')}" if is_model else f"the data of the channel {name}"
        if uri.startswith("s3://") and len(places) < _MOST_CHANNELS:
            places.append(buckets.Place(uri, what + job.where(f"data.{name}"), is_input=True))
    for key in ("checkpoint_s3_uri", "output_path"):
        if uri := getattr(job.plan.sagemaker, key):
            places.append(buckets.Place(uri, key + job.where(key), is_input=False))
    return places


def _of_role(iam: BaseClient, sts: BaseClient, given: re.Match[str], where: str) -> list[Finding]:
    """Whether the execution role exists, and lets SageMaker assume it."""
    name, account = given["name"], given["account"]
    try:
        role = iam.get_role(RoleName=name)["Role"]
    except iam.exceptions.NoSuchEntityException:
        # IAM looks only in the caller's account.
        if account and account != sts.get_caller_identity()["Account"]:
            raise probes.Skipped(_ELSEWHERE) from None
        fix = "Check its name: `aws iam list-roles --query Roles[].Arn` lists the account's roles."
        return [Finding("error", f"the role {given[0]} does not exist{where}.", fix, "role")]
    if account and account != role["Arn"].split(":")[4]:
        raise probes.Skipped(_ELSEWHERE)
    found = _of_trust(name, role.get("AssumeRolePolicyDocument"))
    if account and given[0].lower() != role["Arn"].lower():
        message = f"the role {name} has another path than in {given[0]}{where}."
        found.append(Finding("warning", message, f"Give it as {role['Arn']}.", "role"))
    return found


def _of_trust(name: str, policy: object) -> list[Finding]:
    statements = policy.get("Statement", []) if isinstance(policy, dict) else []
    statements = statements if isinstance(statements, list) else [statements]
    principals = [each.get("Principal", "*") for each in statements if each.get("Effect") == "Allow"]
    if not principals or re.search(r'sagemaker\.|"\*"', json.dumps(principals), re.IGNORECASE):
        return []
    names_only_services = all(set(principal) == {"Service"} for principal in principals)
    message = f"the trust policy of the role {name} does not let SageMaker assume it."
    fix = "Allow sts:AssumeRole for the service sagemaker.amazonaws.com there, or give an execution role."
    return [Finding("error" if names_only_services else "warning", message, fix, "role")]


def _of_name(sagemaker: BaseClient, name: str, where: str) -> list[Finding]:
    try:
        sagemaker.describe_training_job(TrainingJobName=name)
    except ClientError as error:
        if code(error) in ("ValidationException", "ResourceNotFound"):
            return []
        raise
    return [Finding("error", f"SageMaker already has a job named {name}{where}.", "Choose another --name.", "name")]


def _of_secret(client: BaseClient, name: str, secret_id: str, where: str) -> list[Finding]:
    """Whether Secrets Manager has the secret. Its value is not asked for."""
    region = client.meta.region_name
    if region_in(secret_id) not in (None, region):
        raise probes.Skipped("a secret is in another region")
    try:
        deleted = client.describe_secret(SecretId=secret_id).get("DeletedDate")
    except ClientError as error:
        if code(error) != "ResourceNotFoundException":
            raise
        message = f"Secrets Manager in {region} has no secret {secret_id}, which is named for {name}{where}."
        command = exposed_secrets.storing_command(name, secret_id.rpartition(":")[2], region)
        fix = f"Check the name, or store it: `{command}`."
        return [Finding("error", message, fix, "secrets")]
    if deleted:
        fix = f"Restore it: `aws secretsmanager restore-secret --region {region} --secret-id {secret_id}`."
        return [Finding("error", f"the secret {secret_id}, for {name}{where}, is being deleted.", fix, "secrets")]
    return []


def _of_routes(ec2: BaseClient, job: Draft) -> list[Finding]:
    """Whether a job in a VPC can reach the hub."""
    subnets = ec2.describe_subnets(SubnetIds=list(job.network.subnets))["Subnets"]
    in_vpcs = [{"Name": "vpc-id", "Values": sorted({subnet["VpcId"] for subnet in subnets})}]
    tables = ec2.get_paginator("describe_route_tables").paginate(Filters=in_vpcs).build_full_result()["RouteTables"]
    # A subnet without a table of its own has the main table of its VPC.
    leads_out = {
        link.get("SubnetId") or table["VpcId"]: any(map(_may_lead_out, table["Routes"]))
        for table in tables
        for link in table["Associations"]
        if link.get("SubnetId") or link.get("Main")
    }
    verdicts = {each["SubnetId"]: leads_out.get(each["SubnetId"], leads_out.get(each["VpcId"])) for each in subnets}
    if None in verdicts.values():
        raise probes.Skipped("the VPC's route tables are another account's")
    closed = [name for name, is_open in verdicts.items() if not is_open]
    if not closed:
        return []
    cause = f"no route leads from {', '.join(closed)} to a NAT gateway or another network"
    # SageMaker may choose any of the subnets.
    return [pretrained_model.unreachable(job, cause, is_sure=len(closed) == len(verdicts))]


def _may_lead_out(route: dict[str, str]) -> bool:
    """A job has no public address, so an internet gateway is of no use to it. S3's endpoint is a gateway too."""
    is_useless = route.get("GatewayId", "").startswith(("local", "igw-")) or "DestinationPrefixListId" in route
    return not is_useless and route.get("State") != "blackhole"


def _of_volume(job: Draft, in_s3: int) -> list[Finding]:
    """What the data in S3 adds to the offline check's verdict."""
    if not in_s3 or not storage.holds_copy(job.plan):
        return []
    local = storage.local_bytes(job.plan)
    said = {finding.severity for finding in storage.of_size(job, local)}
    return [finding for finding in storage.of_size(job, local + in_s3) if finding.severity not in said]


def _notes(job: Draft, skipped: Iterable[tuple[tuple[str, ...], str]]) -> tuple[str, ...]:
    by_cause: dict[str, dict[str, None]] = {}
    for checks, cause in skipped:
        by_cause.setdefault(cause, {}).update((check, None) for check in checks if check not in job.plan.skip_checks)
    return tuple(f"Not checked ({', '.join(checks)}): {cause}." for cause, checks in by_cause.items() if checks)
