"""A job as SageMaker would get it. A rehearsal of a job with an instance shows this too."""

import json

from sm_launch.aws.configuration import sagemaker_api
from sm_launch.backends import Request
from sm_launch.bundle.packing import Bundle
from sm_launch.checks.account import api_limits
from sm_launch.describe_plans import describe_commands, describe_cost
from sm_launch.entry_points.shared.wording import plural
from sm_launch.errors import refusal
from sm_launch.plan import Plan, without_secrets


def render(plan: Plan, contents: Bundle, briefly: bool) -> Request:
    if briefly:
        return Request(_rows(plan))
    from sm_launch.estimators import request as sdk_request

    if plan.fallbacks and "InstancePreferences" not in sagemaker_api().shape_for("ResourceConfig").members:
        raise refusal("the installed boto3 knows no lists of instance types.", "Run `pip install --upgrade boto3`.")
    request = sdk_request.render(plan)
    # The SDK adds to the request, from its defaults file too.
    plan.with_findings([*plan.findings, *api_limits.of_request(request)]).unless_refused()
    shown = without_secrets(request)
    root = request.get("TensorBoardOutputConfig", {}).get("S3OutputPath")
    tensorboard = f"{root.rstrip('/')}/{request['TrainingJobName']}/tensorboard-output" if root else ""
    return Request(
        _rows(plan, request["AlgorithmSpecification"]["TrainingImage"], tensorboard),
        f"{describe_commands(plan)}\n\nCreateTrainingJob:\n{json.dumps(shown, indent=2, ensure_ascii=False)}",
        {"request": shown},
    )


def _instances(plan: Plan) -> str:
    instance = plan.hardware
    assert instance
    gpus = f"{instance.gpus} x {instance.gpu.name}" if instance.gpu else "GPUs" if instance.gpus else "CPU"
    return f"{plan.nodes} x {plan.instance} ({gpus})"


def _rows(plan: Plan, image_uri: str = "", tensorboard: str = "") -> list[tuple[str, str]]:
    size = [_instances(plan), f"{plural(plan.workers, 'worker')} a host"]
    if plan.sagemaker.use_spot_instances:
        size.append("spot")
    if plan.smddp:
        size.append("SMDDP")
    return [
        ("SageMaker", ", ".join([*size, f"at most {plan.sagemaker.max_run / 3600:.3g} h"])),
        ("or else", ", then ".join(map(_instances, plan.choices[1:]))),
        ("reserved", plan.sagemaker.training_plan or ""),
        ("cost", describe_cost(plan)),
        ("image", "" if plan.sagemaker.image_uri else str(plan.image)),
        ("image URI", image_uri),
        ("installs", " ".join(plan.requirements)),
        ("TensorBoard", tensorboard),
        ("role", plan.role or "none yet"),
    ]
