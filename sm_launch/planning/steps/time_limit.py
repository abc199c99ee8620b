"""How long a job may run within its budget, and how long it may wait for its instances."""

from sm_launch import costs
from sm_launch.catalog.images import RETIRED_FAMILIES
from sm_launch.catalog.model_shapes import ModelShape
from sm_launch.errors import Finding, collecting, refusal
from sm_launch.plan import Plan
from sm_launch.planning.survey import Survey
from sm_launch.spec import DAY, JobSpec

# Waiting costs nothing and often pays off, except for instances that may never come.
_RETIRED_SECONDS = 3600


def apply(plan: Plan, spec: JobSpec, survey: Survey) -> Plan:
    limits, shape = {"max_run": spec.max_run}, survey.model_shape
    upload = costs.upload_seconds(shape.parameters(with_language_head=True) if shape else None)
    given = spec.model_dump(include={"max_run", "max_wait"}, exclude_unset=True, exclude_none=True)
    plan = plan.model_copy(update={"upload_seconds": upload, "given_limits": given})
    found: list[Finding] = []
    if plan.instance and spec.budget is not None:
        with collecting(found):
            limits["max_run"] = _within(spec.budget, plan, spec)
    if spec.spot:
        limits["max_wait"] = spec.max_wait or 2 * limits["max_run"]
        if limits["max_wait"] < limits["max_run"]:
            message = f"max_wait is shorter than max_run ({limits['max_run']} s){spec._where('max_wait')}."
            found.append(Finding("error", message, "It includes the run: raise it.", "spot"))
    elif plan.hardware and plan.hardware.gpus and not spec.max_pending:
        # A spot job's max_wait covers its waiting. Without a limit, SageMaker lets any other wait without end.
        limits["max_pending"] = _RETIRED_SECONDS if plan.hardware.family in RETIRED_FAMILIES else DAY
    return plan.model_copy(update={"sagemaker": plan.sagemaker.model_copy(update=limits)}).adding(findings=found)


def for_larger_model(plan: Plan, shape: ModelShape | None) -> Plan:
    """The hub may tell of a model whose upload takes longer than was allowed for."""
    upload = costs.upload_seconds(shape.parameters(with_language_head=True)) if shape else 0
    plan = plan.model_copy(update={"upload_seconds": max(upload, plan.upload_seconds)})
    if not (plan.budget and (price := plan.dearest.price)) or plan.errors:
        return plan
    seconds = min(costs.seconds_within(plan.budget, price, plan.dearest), plan.sagemaker.max_run)
    if seconds < 1:
        message = f"a budget of {costs.dollars(plan.budget)} leaves no time to train beside this model's upload."
        return plan.with_error(message, "Raise it, or choose a cheaper instance.")
    return plan.model_copy(update={"sagemaker": plan.sagemaker.model_copy(update={"max_run": seconds})})


def _within(budget: float, plan: Plan, spec: JobSpec) -> int:
    if plan.price is None:
        region = f" in {plan.region}" if plan.region else ""
        raise refusal(
            f"the price of {plan.instance}{region} is not known, so no budget can be kept.",
            "A submission or `check --online` asks AWS, given pricing:GetProducts. Or set max_run in place of budget.",
        )
    seconds = costs.seconds_within(budget, plan.price, plan)
    if seconds < 1:
        after = costs.billed_after_limit(plan)
        raise refusal(
            f"a budget of {costs.dollars(budget)} leaves no time to train{spec._where('budget')}: the {after} s that "
            f"can be billed after the time limit cost {costs.dollars(costs.cost(plan.price, plan.nodes, after))}.",
            "Raise it, or choose a cheaper instance.",
        )
    if "max_run" in spec.model_fields_set:
        return min(seconds, spec.max_run)
    return min(seconds, spec.max_wait or seconds)
