"""Whether the execution role exists, and lets SageMaker assume it."""

from __future__ import annotations

import json
import re
from typing import Any

from sm_launch.aws.probes import Skipped
from sm_launch.errors import Finding

_ELSEWHERE = "the role is another account's"


def findings(iam: Any, sts: Any, given: re.Match[str], where: str) -> list[Finding]:
    name, account = given["name"], given["account"]
    try:
        role = iam.get_role(RoleName=name)["Role"]
    except iam.exceptions.NoSuchEntityException:
        # IAM looks only in the caller's account.
        if account and account != sts.get_caller_identity()["Account"]:
            raise Skipped(_ELSEWHERE) from None
        fix = "Check its name: `aws iam list-roles --query Roles[].Arn` lists the account's roles."
        return [Finding("error", f"the role {given[0]} does not exist{where}.", fix, "role")]
    if account and account != role["Arn"].split(":")[4]:
        raise Skipped(_ELSEWHERE)
    found = _of_trust(name, role.get("AssumeRolePolicyDocument"))
    if account and given[0].lower() != role["Arn"].lower():
        message = f"the role {name} has another path than in {given[0]}{where}."
        found.append(Finding("warning", message, f"Give it as {role['Arn']}.", "role"))
    return found


def _of_trust(name: str, policy: Any) -> list[Finding]:
    statements = policy.get("Statement", []) if isinstance(policy, dict) else []
    statements = statements if isinstance(statements, list) else [statements]
    principals = [each.get("Principal", "*") for each in statements if each.get("Effect") == "Allow"]
    if not principals or re.search(r'sagemaker\.|"\*"', json.dumps(principals), re.IGNORECASE):
        return []
    names_only_services = all(set(principal) == {"Service"} for principal in principals)
    message = f"the trust policy of the role {name} does not let SageMaker assume it."
    fix = "Allow sts:AssumeRole for the service sagemaker.amazonaws.com there, or give an execution role."
    return [Finding("error" if names_only_services else "warning", message, fix, "role")]
