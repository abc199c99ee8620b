"""How long a GPU job may wait for its instances. Without a limit, SageMaker lets it wait without end."""

from sm_launch.catalog.images import RETIRED_FAMILIES
from sm_launch.plan import Plan
from sm_launch.planning.survey import Survey
from sm_launch.spec import DAY, JobSpec

# Waiting costs nothing and often pays off, except for instances that may never come.
_RETIRED_SECONDS = 3600


def apply(plan: Plan, spec: JobSpec, survey: Survey) -> Plan:
    instance = plan.hardware
    # A spot job's max_wait covers its waiting.
    if spec.max_pending or spec.spot or not (instance and instance.gpus):
        return plan
    seconds = _RETIRED_SECONDS if instance.family in RETIRED_FAMILIES else DAY
    return plan.model_copy(update={"sagemaker": plan.sagemaker.model_copy(update={"max_pending": seconds})})
