"""Whether the account's quota or training plan allows that many instances. Other jobs' use is not counted."""

import contextlib
import json
from typing import TypedDict

from botocore.client import BaseClient
from botocore.exceptions import ClientError

from sm_launch.aws import probes
from sm_launch.errors import Finding
from sm_launch.home import home, write_atomically
from sm_launch.plan import Plan

_ON_DEMAND, _SPOT, _WARM = " for training job usage", " for spot training job usage", " for training warm pool usage"
# SageMaker's list of quotas is long and throttled, while one quota can be asked for by its code. These, as
# type/on demand/spot, are from gruntwork-io/terraform-aws-utilities (January 2026). Others are learnt from the list.
_CODES = """
    p3.2xlarge/D438008E/2D4C6493  p3.8xlarge/558F1246/0201B959  p3.16xlarge/A99E0304/D58A90BB
    p3dn.24xlarge/8DCA2E97/477D3300  p4d.24xlarge/09B4A649/09D56C4F  p4de.24xlarge/D948A761/CE8E42E7
    p5.4xlarge/C2764A80/42C5B178  p5.48xlarge/82E1C851/82733FAD  p5e.48xlarge/F573984A/8051418F
    p5en.48xlarge/1E48384D/16486321  p6-b200.48xlarge/60EA3D74/08AE20C2  g4dn.xlarge/3F53BF0F/944F78BB
    g4dn.2xlarge/C2495BC4/0496610F  g4dn.4xlarge/2908B1E9/246C5638  g4dn.8xlarge/3118B7E1/15F329FB
    g4dn.12xlarge/7BD2C9FA/199558F0  g4dn.16xlarge/57998C77/AD4C1352  g5.xlarge/B6D80D9C/DE07CBDF
    g5.2xlarge/2D6DEB3C/CAEE7DB7  g5.4xlarge/FE869B40/DB4D51CF  g5.8xlarge/43F5FC95/DD18D5D6
    g5.12xlarge/C6383286/03E19172  g5.16xlarge/9FAC65F7/E3DCB664  g5.24xlarge/ED7BD217/8345B953
    g5.48xlarge/6BC98A55/C87FF004  g6.xlarge/56AE9D73/A886A53A  g6.2xlarge/A1025C0C/BC684567
    g6.4xlarge/07B51BA0/03304C28  g6.8xlarge/FB830EC3/CDC3B509  g6.12xlarge/50B5B169/2C06E55A
    g6.16xlarge/C8B8462D/8D196E75  g6.24xlarge/B0E221DE/148FBB89  g6.48xlarge/8CCF67BD/9C33052B
    g6e.xlarge/1E3225F6/1DE24427  g6e.2xlarge/D1AFBF6F/29512C0F  g6e.4xlarge/945D83D8/5E2EB366
    g6e.8xlarge/812CA1D8/2E243138  g6e.12xlarge/F70A2467/C1031CE4  g6e.16xlarge/68515813/5E942007
    g6e.24xlarge/3AE4911A/CE130130  g6e.48xlarge/0DA2E7B0/8497E1A4
"""
_SHIPPED = {
    f"ml.{instance}{kind}": f"L-{code}"
    for instance, *codes in (row.split("/") for row in _CODES.split())
    for kind, code in zip((_ON_DEMAND, _SPOT), codes, strict=True)
}
_OTHER_PLAN = "Name another, from `aws sagemaker list-training-plans`, or drop training_plan."


class _Quota(TypedDict):
    QuotaName: str
    QuotaCode: str
    Value: float


def quota_names(plan: Plan) -> list[str]:
    kinds = [_SPOT if plan.sagemaker.use_spot_instances else _ON_DEMAND]
    if plan.sagemaker.keep_alive_period_in_seconds:
        kinds.append(_WARM)
    return [f"{plan.instance}{kind}" for kind in kinds]


def findings(client: BaseClient, name: str, nodes: int) -> list[Finding]:
    quota = _by_code(client, name) or _from_list(client, name)
    if quota["Value"] >= nodes:
        return []
    region, code = client.meta.region_name, quota["QuotaCode"]
    message = f'the quota "{name}" is {quota["Value"]:g} in {region}, and the job needs {nodes}'
    fix = (
        "Choose another instance type, or ask for more: `aws service-quotas request-service-quota-increase "
        f"--region {region} --service-code sagemaker --quota-code {code} --desired-value {nodes}`."
    )
    if name.endswith(_WARM):
        return [Finding("warning", f"{message} to be kept warm.", fix, "quota")]
    return [Finding("error", f"{message}.", fix, "quota")]


def of_training_plan(client: BaseClient, plan: Plan) -> list[Finding]:
    name = str(plan.sagemaker.training_plan).rpartition("/")[2]
    try:
        reserved = client.describe_training_plan(TrainingPlanName=name)
    except client.exceptions.ResourceNotFound:
        return [Finding("error", f"there is no training plan {name}.", _OTHER_PLAN, "quota")]
    if reserved["Status"] in ("Expired", "Failed") or "training-job" not in reserved["TargetResources"]:
        state = f"is {reserved['Status']}, and for {', '.join(reserved['TargetResources'])}"
        return [Finding("error", f"the training plan {name} takes no jobs: it {state}.", _OTHER_PLAN, "quota")]
    instance, count = reserved["ReservedCapacitySummaries"][0]["InstanceType"], reserved["TotalInstanceCount"]
    if instance == plan.instance and count >= plan.nodes:
        return []
    message = f"the training plan {name} has {count} x {instance}, and the job needs {plan.nodes} x {plan.instance}."
    return [Finding("error", message, f"Give --instance {instance}, with at most --nodes {count}.", "quota")]


def _by_code(client: BaseClient, name: str) -> _Quota | None:
    code = _learnt().get(name) or _SHIPPED.get(name)
    if not code:
        return None
    try:
        quota = client.get_service_quota(ServiceCode="sagemaker", QuotaCode=code)["Quota"]
    except ClientError:
        # The code may be stale, or the user may only be allowed to list quotas.
        return None
    return quota if quota.get("QuotaName") == name else None


def _from_list(client: BaseClient, name: str) -> _Quota:
    seen: dict[str, _Quota] = {}
    has_time = probes.time_left()
    paginator = client.get_paginator("list_service_quotas")
    try:
        for page in paginator.paginate(ServiceCode="sagemaker", PaginationConfig={"PageSize": 100}):
            seen.update((quota["QuotaName"], quota) for quota in page["Quotas"])
            if name in seen:
                return seen[name]
            if not has_time():
                raise probes.Skipped("the list of quotas is too long to wait for")
    finally:
        codes = {key: quota["QuotaCode"] for key, quota in seen.items() if key.endswith((_ON_DEMAND, _SPOT, _WARM))}
        if codes:
            with contextlib.suppress(OSError):
                write_atomically(home() / "quota-codes.json", json.dumps({**_learnt(), **codes}))
    raise probes.Skipped(f'AWS lists no quota "{name}"')


def _learnt() -> dict[str, str]:
    try:
        codes = json.loads((home() / "quota-codes.json").read_bytes())
        return {name: code for name, code in codes.items() if code.startswith("L-")}
    except (OSError, ValueError, AttributeError, RecursionError):
        return {}
