"""The job on SageMaker."""

from sm_launch.errors import refusal
from sm_launch.plan import Plan
from sm_launch.planning.survey import Survey
from sm_launch.spec import JobSpec
from sm_launch.traits import Traits

TRAITS = Traits("SageMaker", is_billed=True, keeps_files_in_s3=True, fetches_secrets=True)


def place(plan: Plan, spec: JobSpec, survey: Survey) -> Plan:
    if plan.backend == "sagemaker" and not spec.instance:
        raise refusal("a job on SageMaker needs an instance type.", "Add --instance, such as --instance ml.g5.xlarge.")
    return plan
