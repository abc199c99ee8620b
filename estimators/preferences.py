"""A job's fallbacks in its request. Only the newest v3 of the SDK has a setting for them."""

from typing import Any

from sm_launch.plan import Plan


def with_preferences(resources: dict[str, Any], plan: Plan) -> dict[str, Any]:
    """An estimator whose instances have been changed since it was made gets just those."""
    asked = resources.get("InstanceType"), resources.get("InstanceCount")
    if not plan.fallbacks or asked != (plan.instance, plan.nodes):
        return resources
    rest = {key: value for key, value in resources.items() if key != "InstanceType"}
    preferences: list[dict[str, object]] = [{"InstanceType": each.instance} for each in plan.choices]
    # The API takes one count for the job or one for each type, and never both.
    if any(each.nodes != plan.nodes for each in plan.fallbacks):
        del rest["InstanceCount"]
        for preference, each in zip(preferences, plan.choices, strict=True):
            preference["InstanceCount"] = each.nodes
    if reserved := rest.pop("TrainingPlanArn", None):
        preferences[0]["TrainingPlanArns"] = [reserved]
    return {"InstancePreferences": preferences, **rest}
